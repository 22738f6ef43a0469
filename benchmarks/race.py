"""Races draftline against speculators on one GPU, and then scores both drafters in vLLM.

    python benchmarks/race.py benchmarks/race.yaml --out race --peer='--speculator-type dflash2 --lr 3e-3' --trial 15
    python benchmarks/race.py benchmarks/race.yaml --out race --peer='--speculator-type dflash2 --lr 3e-3'

vLLM regenerates the data and extracts its hidden states, and both trainers read those from disk. They get the same
training documents and the same drafter shape, and speculators trains for `--seconds`. Each one's clock counts its
steps, with any wait for data, and leaves out starting, compiling, validating and saving. The same code scores both
curves, on the same held-out documents. A stage whose results are in the folder is not repeated.

It also gives each side's wall clock, from the command to a drafter that can be served. Both are charged the same time
for the data. speculators' time includes its six saves.

Use `--trial` to find speculators' best settings. A small target's speed in vLLM depends on the host's CPU, and drifts,
so the servers are measured in turn, in several rounds.
"""

import argparse
import json
import shlex
import subprocess
import sys
import time
import zlib
from collections import Counter
from contextlib import ExitStack
from itertools import accumulate
from pathlib import Path

import datasets
import torch
from matplotlib.figure import Figure

from draftline.config import load_config
from draftline.data.prepare import prepare_corpus
from draftline.drafter.acceptance import measure
from draftline.drafter.pack import Example, Packer
from draftline.drafter.step import Objective, Step
from draftline.drafter.store import load_drafter
from draftline.hidden_states.files import read_unchecked
from draftline.hidden_states.offline import states_file
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.runs.drafters import read_spec
from draftline.serving.arms import Setup
from draftline.serving.bench import choose_trace, serving
from draftline.serving.options import Arm
from draftline.target.shared import load_shared
from draftline.target.taps import to_state_ids
from draftline.train.plan import DataPlan

Curve = list[tuple[float, float]]  # seconds, and the held-out acceptance length
SERVED_ROUNDS = 3


def timed(out: Path, stage: str, *arguments: str | Path) -> None:
    """Runs Python, and notes its seconds. A stage that is resumed has several lines."""
    began = time.monotonic()
    try:
        subprocess.run([sys.executable, *arguments], check=True)
    finally:
        with (out / "wall.jsonl").open("a") as clock:
            print(json.dumps({stage: time.monotonic() - began}), file=clock)


def draftline(out: Path, command: str, *arguments: str) -> None:
    timed(out, command, "-m", "draftline", command, *arguments)


def wall_clock(out: Path) -> str:
    seconds = sum((Counter(json.loads(line)) for line in (out / "wall.jsonl").open()), Counter())
    data = seconds["regenerate"] + seconds["extract"]
    return (
        f"From the command to a drafter, draftline took {data + seconds['run']:.0f} s and speculators "
        f"{data + seconds['speculators']:.0f} s. Regenerating took {seconds['regenerate']:.0f} s of each, and "
        f"extracting {seconds['extract']:.0f} s."
    )


def peer_flags(plan: DataPlan, states: Path, folder: Path) -> list[str]:
    """Returns the flags that give speculators draftline's job. It writes a data set of the training documents."""
    job, rows, data = plan.job, plan.split.training, folder / "data"
    if not data.exists():
        datasets.load_from_disk(str(states)).select(rows).save_to_disk(str(data))
        states_file(data, 0).parent.mkdir()
        for new, row in enumerate(rows):
            states_file(data, new).symlink_to(states_file(states, row))
    supervised = sum(plan.corpus[row].loss_mask.sum() for row in rows) / plan.corpus.lengths[rows].sum()
    anchors = 8 * round(job.train.batch_tokens * supervised * job.train.anchors_per_token / 8)
    settings = {
        **{
            "verifier-name-or-path": plan.job.target.name,
            "data-path": data,
            "save-path": folder,
            "on-missing": "raise",
        },
        **{"num-layers": job.drafter.layers, "block-size": job.drafter.block_size},
        **{"mask-token-id": job.drafter.mask_token_id, "train-data-ratio": 1 - 1 / len(rows)},
        **{"total-seq-len": job.train.batch_tokens, "max-anchors": anchors, "log-freq": 100},
    }
    flags = [f"--{name}={value}" for name, value in settings.items()]
    flags += ["--target-layer-ids", *to_state_ids(job.taps), "--sliding-window-non-causal"]
    if job.spec.window:
        flags += ["--sliding-window", job.spec.window]
    else:
        flags += ["--full-attention-indices", *range(job.drafter.layers)]
    return list(map(str, flags))


def peer_curve(plan: DataPlan, states: Path, folder: Path) -> Curve:
    """Scores each of speculators' saves in the way that draftline validates its own drafter."""
    train = plan.job.train
    shared, curve = load_shared(plan.job.target, torch.device("cuda"), torch.bfloat16), []
    examples = [
        Example(
            task.document.input_ids, task.document.loss_mask, read_unchecked(states_file(states, row))[1], task.anchors
        )
        for row, task in zip(plan.validated, plan.validation_tasks(), strict=True)
    ]
    for line in map(json.loads, (folder / "clock.jsonl").open()):
        spec = read_spec(name := str(folder / str(line["save"])), plan.job.target)
        step = Step(load_drafter(name, spec)[0].to(shared.head), shared, Objective(), tuned=True)
        packer = Packer(spec, train.pack_tokens, train.pack_anchors, sparse=True)
        curve.append((line["seconds"], measure(step, packer, examples).acceptance_length))
    return curve


def own_curve(plan: DataPlan) -> Curve:
    metrics = plan.job.folder.metrics
    clock = [0.0, *accumulate(line["seconds"] for line in metrics.read() if "seconds" in line)]
    return [(clock[step], line["acceptance_length"]) for step, line in metrics.validations().items()]


def plot(curves: dict[str, Curve], path: Path) -> None:
    axes = (figure := Figure(figsize=(7, 3.6), layout="constrained")).subplots()
    for name, curve in curves.items():
        axes.plot(*zip(*curve, strict=True), marker=".", label=name)
    axes.set(xlabel="Seconds of training on one GPU", ylabel="Held-out acceptance length", xlim=0, ylim=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=120)


def serve_in_turn(setup: Setup, drafters: dict[str, str], folder: Path) -> None:
    """Starts a vLLM for each arm side by side, and prints each one's speed in every round."""
    arms = {"no speculation": Arm("none")}
    arms |= {name: Arm("dflash", setup.drafters[path].speculative_tokens, path) for name, path in drafters.items()}
    trace = choose_trace(setup.job)
    with ExitStack() as stack:
        servers = {n: stack.enter_context(serving(setup, arm, trace, folder / f"{n}.log")) for n, arm in arms.items()}
        for measure_at in servers.values():  # No server may still be compiling while another is timed.
            measure_at(1)
        for concurrency in setup.job.bench.concurrency * SERVED_ROUNDS:
            results = {name: measure_at(concurrency) for name, measure_at in servers.items()}
            alone = results.pop("no speculation").tokens_per_second
            print(f"{concurrency} at a time: {alone:,.0f} tokens/s with no speculation")
            for name, result in results.items():
                print(f"  {name}: {result.tokens_per_second / alone:.2f}x, acceptance {result.acceptance_length:.2f}")


def train_peer(plan: DataPlan, folder: Path, seconds: float, flags: str) -> Curve:
    states, script = plan.job.handoff.offline, Path(__file__).with_name("race_peer.py")
    if not (folder / "clock.jsonl").exists():
        timed(folder.parent, folder.name, script, str(seconds), *peer_flags(plan, states, folder), *shlex.split(flags))
    return peer_curve(plan, states, folder)


def plan_of(config: str, settings: list[str]) -> DataPlan:
    job = resolve(load_config(config, settings), Placement((), ("0",)))
    return DataPlan(job, prepare_corpus(job, None, lambda _: None)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--out", type=Path, required=True, help="with room for all the hidden states")
    parser.add_argument("--peer", default="", help="further flags for speculators' trainer")
    parser.add_argument("--seconds", type=float, default=90, help="for speculators")
    parser.add_argument("--trial", type=float, metavar="SECONDS", help="only train speculators, and print its curve")
    parser.add_argument("--until", choices=("states", "curves"), help="stop after this stage")
    given = parser.parse_intermixed_args()
    (out := given.out.resolve()).mkdir(parents=True, exist_ok=True)
    text, states, peer = out / "regenerated.jsonl", out / "states", out / "speculators"
    settings = [*given.overrides, f"run.dir={out}/draftline", f"handoff.offline={states}", f"data.files=[{text}]"]
    settings.append("data.regenerate=false")  # Both trainers get the same text.
    if not (states / "draftline.json").exists() or (states / ".incoming").exists():
        draftline(out, "regenerate", given.config, *given.overrides, f"--out={text}")
        draftline(out, "extract", given.config, *settings)
    if given.trial:
        folder = out / f"trial-{zlib.crc32(given.peer.encode()):08x}"
        print(given.peer, train_peer(plan_of(given.config, settings), folder, given.trial, given.peer))
    if given.trial or given.until == "states":
        return

    if not (plan := plan_of(given.config, settings)).job.folder.drafter.exists():
        draftline(out, "run", given.config, *settings)
    ours = own_curve(plan)
    theirs = train_peer(plan, peer, given.seconds, given.peer)
    plot(curves := {"draftline": ours, "speculators 0.9.0": [(0, 1), *theirs]}, out / "race.png")
    print(json.dumps(curves), wall_clock(out), sep="\n", flush=True)
    if caught_up := next((seconds for seconds, length in ours if length >= theirs[-1][1]), None):
        print(
            f"draftline passed speculators' final {theirs[-1][1]:.2f} in {caught_up / theirs[-1][0]:.2f} of its time."
        )
    if not given.until:
        drafters = {"draftline": str(plan.job.folder.drafter), "speculators": str(peer / str(len(theirs) - 1))}
        config = load_config(given.config, settings).with_values({"bench.drafters": tuple(drafters.values())})
        serve_in_turn(Setup.of(config), drafters, out)


if __name__ == "__main__":
    main()
