"""The doctor, on the reference job. The GPUs are a stand-in for NVML; test_gpu.py has the real one."""

import json
import os
import re
import socket
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import ANY

import httpx
import huggingface_hub
import psutil
import pynvml
import pytest
import torch

import targets
from commands import draftline, small_config, small_job, write_config
from draftline.config import load_config, parse_config
from draftline.drafter.modules import build_drafter
from draftline.errors import BadInput
from draftline.extraction import vllm_engine
from draftline.jobs import memory
from draftline.jobs.layout import fit_to_gpus, text_layout
from draftline.jobs.placement import Placement
from draftline.launch.admission import admit, keep_kernels
from draftline.launch.doctor import gpus, host
from draftline.launch.doctor.all_reduce import Probe, check_all_reduce, traffic_finding
from draftline.launch.doctor.run import _CHECKS, doctor
from draftline.launch.pipeline import must_start_alone
from draftline.launch.tuning.gpus import on_free_gpus
from draftline.system import machine
from draftline.system.processes import Child
from draftline.target import files

GIB = 2**30
CONFIG = Path(__file__).parents[1] / "configs/qwen3.6-27b-test.yaml"


@pytest.fixture
def node(monkeypatch):
    """The reference node, whose facts a test may change."""
    facts = SimpleNamespace(gpus=8, gpu=96 * GIB, used={}, cuda=13000, vllm="0.36.0", ram=512 * GIB, free={})

    def memory_info(index, version):
        return SimpleNamespace(used=(used := facts.used.get(index, 0)), free=facts.gpu - used)

    nvml = {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: facts.gpus,
        "nvmlDeviceGetHandleByIndex": lambda index: index,
        "nvmlDeviceGetName": lambda _: "RTX PRO 6000",
        "nvmlDeviceGetMemoryInfo": memory_info,
        "nvmlDeviceGetComputeRunningProcesses": lambda i: [SimpleNamespace(pid=os.getpid())] * (i in facts.used),
        "nvmlSystemGetDriverVersion": lambda: "570.1",
        "nvmlSystemGetCudaDriverVersion": lambda: facts.cuda,
    }
    for name, function in nvml.items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(gpus, "torch_cuda_major", lambda: 13)
    monkeypatch.setattr(machine, "installed", lambda name: facts.vllm if name == "vllm" else "1")
    monkeypatch.setattr(machine, "ram", lambda: facts.ram)
    monkeypatch.setattr(machine, "capacity", lambda _: 256 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=facts.ram))
    monkeypatch.setattr(host, "_in_memory", lambda folder: folder.name.startswith("draftline-"))
    monkeypatch.setattr(host, "_free", lambda folder: facts.free.get(folder.name.partition("-")[0], 256 * GIB))
    return facts


@pytest.fixture
def admitted(tmp_path, node):
    model = targets.save_reference_config(tmp_path / "model")
    with (model / "model.safetensors").open("w") as sparse:
        sparse.truncate(52 * GIB)
    fixed = [
        "drafter.init=null",
        f"target.model={model}",
        f"run.dir={tmp_path}/run",
        "server.port=null",
        "run.skip_checks=all_reduce",
    ]
    return lambda *overrides: admit(load_config(CONFIG, [*fixed, *overrides]), "own")


def test_a_round_of_tuning_leaves_the_served_models_gpus_and_memory_alone(tmp_path, dense, node, monkeypatch):
    sections = {"run": {"device": "cuda"}, "server": {"engine": "vllm", "gpus": [0]}, "train": {"gpus": [1, 2]}}
    config = parse_config(small_config(tmp_path, dense, **sections))
    assert on_free_gpus(config) == (config, {}, None)

    node.used = {0: 90 * GIB}
    placed = on_free_gpus(config)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", placed.environment["CUDA_VISIBLE_DEVICES"])
    assert admit(placed.config, "own")[1] == Placement(("1",), ("2",), gpu_bytes=node.gpu)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    node.used = {0: 90 * GIB, 1: 70 * GIB, 2: 90 * GIB}
    placed = on_free_gpus(config)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", placed.environment["CUDA_VISIBLE_DEVICES"])
    job, placement = admit(placed.config, "own")
    assert placement.server == placement.trainer == ("1",)
    assert memory.server_needs(job) < memory.chosen_share(job) * node.gpu < 22 * GIB - memory.trainer_bytes(job)
    assert memory.chosen_share(job.with_values({"server.text_only": True})) == memory.chosen_share(job)

    node.used[1] = 91 * GIB
    with pytest.raises(BadInput, match=r"GPU 1 can spare only 1\.0 GiB"):
        on_free_gpus(config)


def test_the_reference_job_suits_the_reference_node(admitted, capsys):
    doctor(*admitted(), verbose=True)
    report = capsys.readouterr().out
    assert "0,1 for the server and 2,3,4,5,6,7 for the trainer, all free" in report
    assert len(re.findall(r"^ok ", report, re.M)) == 10
    assert "warn all_reduce     Not checked." in report


@pytest.mark.parametrize(
    ("facts", "overrides", "finding", "fix"),
    [
        ({"gpus": 4}, ["train.gpus=[2,3,4,5]"], "names GPU 4,5, and this machine offers 0,1,2,3", "TRAINER_GPUS"),
        ({"gpus": 0}, ["train.gpus=[2]"], "none is usable here", "make demo"),
        ({}, ["server.gpus=[0,1]", "train.gpus=[1,2]"], "both have GPU 1", "its own"),
        ({}, ["server.gpus=[0,1,2]", "server.tensor_parallel=2"], "lists more than server.tensor_parallel", "null"),
        ({"used": {3: 40 * GIB}}, [], r"GPU 3 has 40.0 GiB in use, by process \d+ \(.+\)", "End that"),
        ({"cuda": 12080}, [], "runs CUDA 12, and torch is built for CUDA 13", "driver 580"),
        ({"vllm": "0.35.1+cu130"}, [], "needs vLLM 0.36 or later", "make build"),
        ({"vllm": "0.31.0+cpu"}, [], "needs vLLM 0.32 or later", "make build"),
        ({}, ["server.gpus=[0,1,2]", "server.tensor_parallel=3"], "do not split over 3", "GPUs: 1, 2, 4, 8."),
        ({"gpu": 32 * GIB}, [], "server needs about .* 26.0 GiB of weights", "more GPUs"),
        ({"gpu": 48 * GIB}, ["data.max_tokens=32000"], "GiB of KV cache for data.max_tokens", "lower data.max_tokens"),
        ({}, ["train.pack_anchors=16384"], "trainer needs about", "Lower train.pack_anchors"),
        ({"ram": 64 * GIB}, [], "64.0 GiB of it for states", "Lower handoff.quota"),
        ({"free": {"draftline": GIB}}, [], "for a quota of 64.0 GiB", "on a fast disk"),
        ({"free": {"shm": 2**26}}, [], "NCCL needs", "--shm-size"),
        ({"free": {"run": 50 * GIB}}, [], "50.0 GiB free; .* is needed for checkpoints", "RUNS_DIR"),
    ],
)
def test_each_fault_is_found_with_its_fix(node, admitted, facts, overrides, finding, fix):
    vars(node).update(facts)
    with pytest.raises(BadInput, match=finding) as caught:
        doctor(*admitted(*overrides), verbose=False)
    assert fix in str(caught.value)


def test_a_small_holder_only_warns_and_a_check_can_be_passed_over(node, admitted, capsys):
    node.used, node.cuda, node.vllm = {0: GIB // 4}, 12080, "0.32.0"
    doctor(*admitted("run.skip_checks=[driver,vllm,all_reduce]"), verbose=False)
    assert "warn gpus           GPU 0 has 0.2 GiB in use" in capsys.readouterr().out


def test_gpus_of_unknown_size_get_a_warning(admitted, monkeypatch, capsys):
    monkeypatch.setattr(machine, "gpu_memory", lambda _: None)
    doctor(*admitted(), verbose=False)
    assert "warn gpu_memory     Not checked." in capsys.readouterr().out


@pytest.mark.slow
def test_both_groups_of_gpus_are_probed_and_leave_nothing_behind(admitted, tmp_path, monkeypatch):
    """No machine has GPUs of these numbers, so the real ranks fail."""
    job, _ = admitted("train.workers=1")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    findings = check_all_reduce(job, Placement(("98",), ("99",)))
    assert [finding.text.partition(".")[0] for finding in findings] == [
        f"An all-reduce on GPU {gpu} failed" for gpu in (98, 99)
    ]
    assert not list(tmp_path.glob("draftline-*"))


@pytest.mark.parametrize(
    ("trainer", "starts_next", "is_probed"), [("[1]", True, False), ("[1]", False, True), ("[1,2]", True, True)]
)
def test_a_start_waits_for_an_all_reduce_only_if_it_has_links(admitted, monkeypatch, trainer, starts_next, is_probed):
    probed = []
    monkeypatch.setitem(_CHECKS, "all_reduce", lambda *_: probed.append(True) or [])
    gpus = ["server.gpus=[0]", "server.tensor_parallel=1", f"train.gpus={trainer}", "train.workers=null"]
    doctor(*admitted(*gpus, "run.skip_checks=gpu_memory"), verbose=False, starts_next=starts_next)
    assert bool(probed) == is_probed


def test_the_transformers_engine_is_a_way_out_on_the_reference_node(admitted):
    job, placement = admitted("server.engine=transformers", "server.gpus=[0,1]", "server.tensor_parallel=null")
    doctor(job, placement, verbose=False)
    assert (job.server.tensor_parallel, job.train.workers) == (1, 6)


@pytest.mark.parametrize(
    ("gpu", "overrides", "layout"),
    [
        (96, [], (2, 1, 6)),
        (96, ["data.max_tokens=16384"], (2, 1, 6)),
        (96, ["server.gpus=[0,1,2]"], (3, 1, 5)),
        (96, ["server.replicas=1"], (1, 2, 6)),
        (64, ["server.gpus=[0,1,2,3]"], (2, 2, 4)),
        (64, ["server.extra_args=[--quantization=fp8]"], (2, 1, 6)),
        (96, ["server.extra_args=[--kv-cache-memory-bytes=9G,--gpu-memory-utilization=0.1]"], (2, 1, 6)),
    ],
)
def test_each_server_takes_the_fewest_gpus_that_hold_it(node, admitted, gpu, overrides, layout):
    node.gpu = gpu * GIB
    job, placement = admitted(*overrides)
    doctor(job, placement, verbose=False)
    assert (job.server.replicas, job.server.tensor_parallel, job.train.workers) == layout


@pytest.mark.parametrize(
    ("count", "gpu", "workers", "take_turns"),
    [(1, 96, 1, True), (1, 140, 1, False), (2, 96, 1, False), (4, 96, 3, False)],
)
def test_the_reference_job_suits_one_two_and_four_gpus(node, admitted, capsys, count, gpu, workers, take_turns):
    node.gpus, node.gpu = count, gpu * GIB
    job, placement = admitted("server.gpus=[0]")
    doctor(job, placement, verbose=False)
    assert (job.train.workers, job.server.take_turns) == (workers, take_turns)
    assert ("raise handoff.quota" in capsys.readouterr().out) == take_turns
    flags = [flag for flag in vllm_engine.arguments(job) if flag.startswith("--gpu-memory")]
    assert flags == [ANY if gpu == 140 else "--gpu-memory-utilization=0.92"]
    assert "--gpu-memory" not in str(vllm_engine.arguments(job.with_values(text_layout(job))))


def test_on_one_gpu_the_server_leaves_room_for_the_comparison_and_turns_can_be_refused(node, admitted):
    node.gpus = 1
    job, placement = admitted("server.gpus=[0]", "drafter.block_size=16")
    asked = job.with_values({"server.gpu_memory_utilization": None, "drafter.init": "owner/drafter"})
    warm = fit_to_gpus(asked, set(), placement)
    doctor(warm, placement, verbose=False)
    assert 0.7 < warm.server.gpu_memory_utilization < 0.8
    with pytest.raises(BadInput, match=r"(?s)The trainer needs .* server\.take_turns=true"):
        doctor(*admitted("server.gpus=[0]", "server.take_turns=false"), verbose=False)


@pytest.mark.parametrize("own", [None, "/mine"])
def test_compiled_kernels_are_kept_in_the_cache_unless_the_user_has_a_folder(node, tmp_path, dense, monkeypatch, own):
    monkeypatch.setenv(name := "TORCHINDUCTOR_CACHE_DIR", own or "")
    if not own:
        monkeypatch.delenv(name)
    keep_kernels(parse_config(small_config(tmp_path, dense, run={"device": "cuda"})))
    assert own or (tmp_path / "cache").stat().st_mode & 0o077 == 0
    assert os.environ[name] == (own or str(tmp_path / "cache/kernels"))


@pytest.mark.parametrize(
    ("server", "status", "expected"),
    [
        ({"engine": "vllm"}, {"shared_device": True}, True),
        ({"engine": "vllm"}, {}, False),
        ({"engine": "vllm"}, {"launch_mode": "foreign"}, True),
        ({"engine": "vllm", "extra_args": ["--kv-cache-memory-bytes=4G"]}, {"shared_device": True}, False),
        ({"engine": "transformers"}, {"shared_device": True}, False),
        ({"engine": "transformers", "take_turns": True}, {"shared_device": True}, True),
    ],
)
def test_no_worker_starts_while_vllm_sizes_its_cache_on_the_same_gpu(tmp_path, dense, server, status, expected):
    (job := small_job(tmp_path, dense, server=server)).folder.path.mkdir()
    job.folder.status.update(**{"launch_mode": "own"} | status)
    assert must_start_alone(job) == expected


def test_a_small_target_keeps_its_share_of_one_gpu_in_every_stage_if_its_cache_is_fixed(node, tmp_path, dense):
    node.gpus, server = 1, {"engine": "vllm", "extra_args": ["--kv-cache-memory-bytes=4G"]}
    job, _ = admit(parse_config(small_config(tmp_path, dense, run={"device": "cuda"}, server=server)), "own")
    assert not job.server.take_turns
    for stage in (job, job.with_values(text_layout(job))):
        assert "--gpu-memory-utilization=0.4" in vllm_engine.arguments(stage)


def test_a_measured_bandwidth_becomes_the_time_of_a_step_s_traffic(admitted):
    """The drafter's weights take 3.84 GB in bf16. All are reduced, and each of six workers gathers five sixths."""
    assert "adds about 0.47 s to each step" in traffic_finding(admitted()[0], 15e9).text


def test_the_disk_is_checked_for_the_checkpoints_that_exist_at_once(node, admitted):
    """Two are kept, the best is kept too, and a new one is written before the oldest is deleted."""
    job, placement = admitted("train.keep_checkpoints=2")
    with torch.device("meta"):
        parameters = sum(weight.numel() for weight in build_drafter(job.spec).parameters())
    checkpoint, drafter = parameters * 3 * 4, parameters * 2  # The weights and AdamW's two moments are in fp32.
    node.free = {"run": 4 * checkpoint + drafter}
    doctor(job, placement, verbose=False)
    node.free["run"] -= 1
    with pytest.raises(BadInput, match="is needed for checkpoints"):
        doctor(job, placement, verbose=False)


def test_gated_and_missing_weights(tmp_path, monkeypatch):
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "part-1.safetensors"}}))
    assert "lacks part-1.safetensors" in files.read_weights(str(tmp_path)).refusal

    def refuse(url, **_):
        response = httpx.Response(403, request=httpx.Request("HEAD", url))
        raise huggingface_hub.errors.GatedRepoError("no", response=response)

    monkeypatch.setattr(files, "read_json", lambda *_: {})
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)
    assert "HF_TOKEN" in files.read_weights("some/gated-model").remedy


def test_the_command_on_this_machine(tmp_path, dense):
    config = write_config(tmp_path, dense)
    assert re.findall(r"^ok +(\w+)", draftline("doctor", config).stdout, re.M)[:2] == ["access", "ram"]
    with socket.create_server(("127.0.0.1", 0)) as busy:
        refused = draftline("doctor", config, f"server.port={busy.getsockname()[1]}", status=2)
    assert "FAIL port" in refused.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "size", "device", "text"), [(2, 2, "cpu", "right sum"), (1, 2, "cpu", "hung"), (1, 1, "no", "failed")]
)
def test_a_real_all_reduce_passes_hangs_or_fails(tmp_path, ranks, size, device, text):
    """A rank whose peer is never started waits for ever."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = [["draftline.launch.doctor.rank", str(tmp_path), device, str(rank), str(size)] for rank in range(ranks)]
    probe = Probe("the group", tmp_path, [Child("", c, env, tmp_path / f"{i}.log") for i, c in enumerate(commands)])
    try:
        finding = probe.finding(seconds=1 if text == "hung" else 60)
    finally:
        probe.stop()
    assert text in finding.text
    assert bool(re.search(r"at [\d.]+ GB/s", finding.text)) == (text == "right sum")
    assert ("NCCL_P2P_DISABLE=1" in finding.fix) == (text != "right sum")
