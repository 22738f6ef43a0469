"""Two trainer nodes and two servers, each a host of its own: with its own network, name and /dev/shm."""

import os
import sys
from contextlib import ExitStack, contextmanager

import pytest
import torch
from safetensors.torch import load_file

from commands import (
    background,
    draftline,
    on_host,
    read_metrics,
    read_status,
    started,
    wait_until,
    write_config,
)
from engine import must, succeeds

pytestmark = pytest.mark.slow

KEY = "hush-4471"
ADDRESSES = {name: f"10.77.0.{n}" for n, name in enumerate(("server-a", "server-b", "node-0", "node-1"), 1)}
URLS = f"server.urls=[http://{ADDRESSES['server-a']}:8000,http://{ADDRESSES['server-b']}:8000]"
ENV = os.environ | {"VLLM_API_KEY": KEY}


@contextmanager
def hosts(folder):
    """Yields for each host the id of a process on it. The hosts are joined by a switch that nothing else is on."""
    if not succeeds("unshare", "--net", "--uts", "--mount", "ip", "link", "add", "switch", "type", "bridge"):
        pytest.skip("making hosts needs root and iproute2")
    names = "".join(f"{address} {name}\n" for name, address in {"localhost": "127.0.0.1", **ADDRESSES}.items())
    (folder / "hosts").write_text(names + "127.0.1.1 own-node-0 own-node-1\n")  # as Debian names a machine to itself
    with ExitStack() as stack:

        def boot(name):
            script = (
                'hostname "own-$0" && mount --bind "$1" /etc/hosts && mount -t tmpfs none /dev/shm && ip link set lo up'
            )
            command = ["unshare", "--net", "--uts", "--mount", "sh", "-c", f"{script} && echo up && exec sleep 9999"]
            host = stack.enter_context(background([*command, name, folder / "hosts"], log := folder / f"{name}.boot"))
            wait_until(lambda: log.read_text() == "up\n", host, log)
            return host.pid

        switch, pids = on_host(boot("switch")), {}
        must(*switch, "ip", "link", "add", "switch", "up", "type", "bridge")
        for name, address in ADDRESSES.items():
            pids[name] = pid = boot(name)
            must(*switch, *f"ip link add {name} up master switch type veth peer eth0 netns {pid}".split())
            must(*on_host(pid), "sh", "-c", f"ip address add {address}/24 dev eth0 && ip link set eth0 up")
        yield pids


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, dense):
    config = write_config(
        folder := tmp_path_factory.mktemp("cluster"), dense, data={"max_samples": 24}, handoff={"requests": 2}
    )
    with hosts(folder) as on, ExitStack() as stack:
        command = ["serve", config, "server.host=0.0.0.0"]
        servers = [
            stack.enter_context(started(*command, log=folder / f"{name}.log", env=ENV, host=on[name]))
            for name in ("server-a", "server-b")
        ]
        yield config, on, servers


def torchrun(node, _folder):
    options = ["--nnodes=2", f"--node-rank={node}", "--nproc-per-node=1", f"--master-addr={ADDRESSES['node-0']}"]
    return [sys.executable, "-m", "torch.distributed.run", *options, "--module", "draftline"]


def deepspeed(node, folder):
    (folder / "hostfile").write_text("node-0 slots=1\nnode-1 slots=1\n")
    options = [f"--hostfile={folder}/hostfile", "--no_ssh", f"--node_rank={node}", "--master_addr=node-0"]
    return [sys.executable, "-m", "deepspeed.launcher.runner", *options, "--module", "draftline"]


@contextmanager
def on_two_nodes(cluster, launcher, folder, *overrides):
    config, on, _ = cluster
    with ExitStack() as stack:
        arguments = ["train", config, URLS, f"run.dir={folder}/run", *overrides]
        yield [
            stack.enter_context(
                background([*on_host(on[f"node-{n}"]), *launcher(n, folder), *arguments], folder / f"{n}.log", ENV)
            )
            for n in range(2)
        ]


@pytest.mark.parametrize("launcher", [torchrun, pytest.param(deepspeed, marks=pytest.mark.long)])
def test_two_nodes_and_two_servers_make_the_update_of_one_node(tmp_path, cluster, launcher):
    config, _, servers = cluster
    with on_two_nodes(cluster, launcher, tmp_path) as nodes:
        assert [node.wait(300) for node in nodes] == [0, 0], [log.read_text()[-3000:] for log in tmp_path.glob("?.log")]
    assert all(server.io_counters().write_chars > 2e6 for server in servers)  # more than a probe's
    draftline("run", config, f"run.dir={tmp_path}/alone")

    runs = [tmp_path / "run", tmp_path / "alone"]
    assert len(list(runs[0].glob("checkpoints/*/part-*"))) == 2
    for key in ("loss", "gradient_norm"):
        ours, theirs = ([line[key] for line in read_metrics(run)] for run in runs)
        assert ours == pytest.approx(theirs, rel=1e-3)
    torch.testing.assert_close(*(load_file(run / "drafter/model.safetensors") for run in runs), rtol=0, atol=1e-4)
    written = [path for root in (tmp_path, config.parent) for path in root.rglob("*") if path.is_file()]
    assert not any(KEY.encode() in path.read_bytes() for path in written)


@pytest.mark.long
def test_a_worker_s_death_on_the_other_node_ends_both_and_is_named(tmp_path, cluster):
    with on_two_nodes(cluster, torchrun, tmp_path, "train.epochs=500") as nodes:
        wait_until(lambda: read_status(tmp_path / "run").get("step"), nodes[0], tmp_path / "0.log")
        next(child for child in nodes[1].children(recursive=True) if "draftline.train.worker" in child.cmdline()).kill()
        assert [node.wait(30) for node in nodes] == [1, 1]
    assert "On own-node-1: Worker 1 was killed by SIGKILL" in read_status(tmp_path / "run")["error"]


@pytest.mark.long
def test_a_volume_that_the_nodes_don_t_share_is_named(tmp_path, cluster):
    with on_two_nodes(cluster, torchrun, tmp_path, "handoff.dir=/dev/shm/states") as nodes:
        assert [node.wait(120) for node in nodes] == [1, 1]
    assert "On own-node-1: handoff.dir (/dev/shm/states) is not the folder" in read_status(tmp_path / "run")["error"]


def test_a_trainer_without_the_key_is_refused(tmp_path, cluster):
    config, on, _ = cluster
    log, env = tmp_path / "log", ENV | {"VLLM_API_KEY": "other"}
    with started("train", config, URLS, f"run.dir={tmp_path}/run", log=log, env=env, host=on["node-0"]) as trainer:
        assert trainer.wait(120) == 2
    assert "Export its key as VLLM_API_KEY" in log.read_text()
