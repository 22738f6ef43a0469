"""Holds the plan's model of the traffic between workers to real ZeRO-2 updates over slow links. It needs root.

    python benchmarks/traffic.py [--workers 2 4 6] [--megabytes-a-second 10]

Each worker has a network namespace of its own, on a switch that nothing else is on. The workers time their updates at
the links' full speed, and again after `tc` has limited what each one sends. The difference is the time spent on
traffic. The model gets the bandwidth from the doctor's own probe, as it would on a real node.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import distributed

from draftline.config.schema import TrainConfig
from draftline.drafter.modules import build_drafter
from draftline.drafter.step import Objective, Step
from draftline.jobs.traffic import crossings
from draftline.launch.doctor.rank import measure_bandwidth
from draftline.optimizers.muon_settings import FOR_A_WARM_START
from draftline.runs.settings import TrainSettings
from draftline.target.shared import SharedWeights
from reference import SPEC

SMALL = replace(SPEC, hidden_size=384, ffn_size=768, heads=3, kv_heads=1, mask_token_id=0, vocab_size=16)
UPDATES = 3


def run(command: str) -> None:
    subprocess.run(command.split(), check=True)


def work(rendezvous: str, megabytes_a_second: float) -> None:
    from draftline.train.zero import ZeroEngine, join_workers  # It imports DeepSpeed, which only the workers need.

    rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    join_workers(torch.device("cpu"), rank, workers, rendezvous, patience_seconds=600)
    table = torch.zeros(SMALL.vocab_size, SMALL.hidden_size)
    shared = SharedWeights(table, table, torch.ones(SMALL.hidden_size), SMALL.norm_eps)
    engine = ZeroEngine(
        Step(build_drafter(SMALL), shared, Objective()),
        TrainSettings.model_construct(**dict(TrainConfig(optimizer="adamw", lr=1e-3)), muon=FOR_A_WARM_START),
    )

    def update_seconds() -> float:
        distributed.barrier()
        engine.update([], slots=1, lr=0.0)
        return float(engine.gather(engine.updating_seconds).max())

    unlimited = statistics.median(update_seconds() for _ in range(UPDATES))
    run(f"tc qdisc add dev eth0 root tbf rate {megabytes_a_second * 8:g}mbit burst 32kb latency 1s")
    distributed.barrier()
    bandwidth = float(engine.gather(measure_bandwidth(torch.zeros(2**24), workers)).min())
    measured = statistics.median(update_seconds() for _ in range(UPDATES)) - unlimited
    modelled = crossings(workers) * SMALL.parameters * table.element_size() / bandwidth
    if rank == 0:
        print(
            f"{workers} workers at {bandwidth / 1e6:.1f} MB/s: {measured:.2f} s of traffic in a step, "
            f"which is {measured / modelled:.2f} of the modelled {modelled:.2f} s.",
            flush=True,
        )
    distributed.barrier()


def launch(workers: int, megabytes_a_second: float) -> None:
    with ExitStack() as stack:

        def namespace(name: str) -> str:
            run(f"ip netns add {(name := f'draftline-{os.getpid()}-{name}')}")
            stack.callback(run, f"ip netns delete {name}")
            return name

        switch, scratch, processes = namespace("switch"), stack.enter_context(tempfile.TemporaryDirectory()), []
        run(f"ip -n {switch} link add switch up type bridge")
        for rank in range(workers):
            host = namespace(str(rank))
            run(f"ip -n {switch} link add port{rank} up master switch type veth peer eth0 netns {host}")
            run(f"ip -n {host} address add 10.77.0.{rank + 1}/24 dev eth0")
            run(f"ip -n {host} link set eth0 up")
            run(f"ip -n {host} link set lo up")
            variables = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(workers), "DS_ACCELERATOR": "cpu"}
            variables |= {"GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
            options = [f"--rendezvous=file://{scratch}/meet", f"--megabytes-a-second={megabytes_a_second}"]
            command = ["ip", "netns", "exec", host, sys.executable, __file__, *options]
            processes.append(process := subprocess.Popen(command, env=os.environ | variables))
            stack.callback(process.kill)
        if any(process.wait() for process in processes):
            sys.exit("A worker failed. Its error is above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--workers", type=int, nargs="+", default=[2, 4, 6])
    parser.add_argument("--megabytes-a-second", type=float, default=10, help="what each worker may send")
    parser.add_argument("--rendezvous", help=argparse.SUPPRESS)  # The script gives this to its own workers.
    given = parser.parse_args()
    if given.rendezvous:
        work(given.rendezvous, given.megabytes_a_second)
    else:
        for workers in given.workers:
            launch(workers, given.megabytes_a_second)


if __name__ == "__main__":
    main()
