"""Races draftline against speculators on one GPU, and then scores all the drafters in vLLM.

    python benchmarks/race.py benchmarks/middle.yaml --out race

vLLM regenerates the data and extracts its hidden states, and both trainers read those from disk. They get the same
training documents and the same drafter shape. speculators first has a short trial with each of several settings, and
then trains for `--seconds` with the best. draftline has its defaults, and runs once for each number of `--steps`.

Each one's clock counts its steps, with any wait for data, and leaves out starting, compiling, validating and saving.
draftline goes on fetching states during its first validation. The same code scores both, on the same held-out
documents. The wall clock runs from the command to a drafter that can be served. It charges both the same time for the
data, and charges speculators nothing for its trials.

A stage whose results are in the folder is not repeated. A small target's speed in vLLM depends on the host's CPU, and
drifts, so the servers are measured in turn, in several rounds.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
import time
import zlib
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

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
from draftline.launch.admission import keep_kernels
from draftline.runs.drafters import read_spec
from draftline.runs.folder import RunFolder
from draftline.serving.arms import Setup
from draftline.serving.bench import choose_trace, serving
from draftline.serving.options import Arm
from draftline.target.shared import load_shared
from draftline.target.taps import to_state_ids
from draftline.train.plan import DataPlan

Curve = list[tuple[float, float]]  # seconds, and the held-out acceptance length
DRAFTLINE = ("-m", "draftline")
PEER_SAVES = 3
_DPACE = "--per-position-loss-weight dpace --loss-fn ce"
_AS_OURS = "--muon-lr 3e-3 --lr 1.5e-2 --muon-momentum 0.85"
TRIALS = [
    "--lr 3e-3",
    f"{_AS_OURS} --dflash-decay-gamma 7",
    *(f"{rates} {_DPACE}" for rates in ("--lr 1.5e-3", "--lr 3e-3", "--lr 6e-3", _AS_OURS)),
]


class Result(NamedTuple):
    trainer: str
    seed: int
    curve: Curve
    folder: Path
    drafter: Path


def timed(folder: Path, *arguments: str | Path) -> None:
    """Runs Python, and notes its seconds beside what it makes. A stage that is resumed has several lines."""
    began = time.monotonic()
    try:
        subprocess.run([sys.executable, *arguments], check=True)
    finally:
        with folder.with_suffix(".seconds").open("a") as clock:
            print(time.monotonic() - began, file=clock)


def wall_seconds(folder: Path) -> float:
    return sum(map(float, folder.with_suffix(".seconds").read_text().split()))


def peer_flags(plan: DataPlan, states: Path, folder: Path) -> list[str]:
    """Returns the flags that give speculators draftline's job. It writes a data set of the training documents."""
    job, rows, data = plan.job, plan.split.training, folder.with_name("training-data")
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
            "speculator-type": job.drafter.architecture,
            "seed": job.run.seed,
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


def plot(results: list[Result], path: Path) -> None:
    """Each of draftline's points is the end of a run. The later seeds are dotted."""
    axes = (figure := Figure(figsize=(7, 3.6), layout="constrained")).subplots()
    for (trainer, seed), runs in groupby(results, lambda result: (result.trainer, result.seed)):
        points = [(0, 1), *(point for run in runs for point in run.curve)]
        style = {"label": trainer} if seed == results[0].seed else {"linestyle": ":"}
        axes.plot(*zip(*points, strict=True), marker="o", color="C0" if trainer == "draftline" else "C1", **style)
    axes.set(xlabel="Seconds of training on one GPU", ylabel="Held-out acceptance length", xlim=0, ylim=1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=120)


def report(theirs: Result, ours: list[Result]) -> None:
    text, states = (wall_seconds(theirs.folder.with_name(name)) for name in ("regenerated", "states"))
    print(f"Seed {theirs.seed}. Regenerating took {text:.0f} s, and extracting {states:.0f} s.")
    for result in (theirs, *ours):
        (seconds, length), whole = result.curve[-1], text + states + wall_seconds(result.folder)
        print(f"  {result.folder.name}: {length:.2f} after {seconds:.1f} s of steps, and {whole:.0f} s in all")
    their_seconds, goal = theirs.curve[-1]
    if passed := [seconds for result in ours for seconds, length in result.curve if length >= goal]:
        print(f"  draftline had passed speculators' final score in {min(passed) / their_seconds:.2f} of its time.")


def serve_in_turn(setup: Setup, drafters: dict[str, str], folder: Path, rounds: int) -> None:
    """Starts a vLLM for each arm side by side, and prints each one's speed in every round."""
    arms = {"no speculation": Arm("none")}
    arms |= {name: Arm("dflash", setup.drafters[path].speculative_tokens, path) for name, path in drafters.items()}
    trace = choose_trace(setup.job)
    with ExitStack() as stack:
        servers = {n: stack.enter_context(serving(setup, arm, trace, folder / f"{n}.log")) for n, arm in arms.items()}
        for measure_at in servers.values():  # No server may still be compiling while another is timed.
            measure_at(1)
        for concurrency in setup.job.bench.concurrency * rounds:
            results = {name: measure_at(concurrency) for name, measure_at in servers.items()}
            alone = results.pop("no speculation").tokens_per_second
            print(f"{concurrency} at a time: {alone:,.0f} tokens/s with no speculation")
            for name, result in results.items():
                print(f"  {name}: {result.tokens_per_second / alone:.2f}x, acceptance {result.acceptance_length:.2f}")


def train_peer(plan: DataPlan, out: Path, seconds: float, flags: str, saves: int) -> Result:
    folder = out / f"speculators-{zlib.crc32(f'{seconds} {saves} {flags}'.encode()):08x}-seed-{plan.job.run.seed}"
    states, script, last = plan.job.handoff.offline, Path(__file__).with_name("race_peer.py"), folder / str(saves - 1)
    if not (scores := folder / "curve.json").exists():
        shutil.rmtree(folder, ignore_errors=True)  # It can't resume, so it is not charged for an earlier try.
        folder.with_suffix(".seconds").unlink(missing_ok=True)
        timed(folder, script, str(seconds), str(saves), *peer_flags(plan, states, folder), *shlex.split(flags))
        scores.write_text(json.dumps(peer_curve(plan, states, folder)))
        torch.cuda.empty_cache()
    return Result("speculators 0.9.0", plan.job.run.seed, json.loads(scores.read_text()), folder, last)


def best_flags(plan: DataPlan, out: Path, candidates: list[str], seconds: float) -> str:
    def trial(flags: str) -> float:
        _, length = train_peer(plan, out, seconds, flags, 1).curve[-1]
        print(f"speculators reached {length:.2f} in {seconds:g} s with {flags}", flush=True)
        return length

    return max(candidates, key=trial) if len(candidates) > 1 else candidates[0]


def train_ours(config: str, settings: list[str], out: Path, seed: int, steps: int) -> Result:
    """The run makes as many passes as its steps need, and pauses only at its end."""
    lengths = [f"train.{key}={steps}" for key in ("min_steps", "max_steps", "validate_every", "checkpoint_every")]
    run = RunFolder(out / f"draftline-{steps}-seed-{seed}")
    if not run.drafter.exists():
        timed(run.path, *DRAFTLINE, "run", config, *settings, f"run.dir={run.path}", "train.passes=1", *lengths)
    seconds = sum(line.get("seconds", 0) for line in run.metrics.read())
    length = run.metrics.validations()[steps]["acceptance_length"]
    return Result("draftline", seed, [(seconds, length)], run.path, run.drafter)


def plan_of(config: str, settings: list[str]) -> DataPlan:
    job = resolve(load_config(config, settings), Placement((), ("0",)))
    return DataPlan(job, prepare_corpus(job, None, lambda _: None)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--out", type=Path, required=True, help="with room for all the hidden states")
    parser.add_argument("--peer", action="append", metavar="FLAGS", help="settings for speculators, in place of ours")
    parser.add_argument("--trial", type=float, default=20, metavar="SECONDS", help="for each of those")
    parser.add_argument("--seconds", type=float, default=81, help="for speculators")
    parser.add_argument("--steps", type=int, nargs="+", default=[250, 880], help="for draftline")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--rounds", type=int, default=3, help="in vLLM; 0 for none")
    given = parser.parse_intermixed_args()
    (out := given.out.resolve()).mkdir(parents=True, exist_ok=True)
    config, text, states = given.config, out / "regenerated.jsonl", out / "states"
    settings = ["run.skip_checks=[gpus]", *given.overrides]  # This process scores speculators' drafters on the GPU.
    settings += [f"run.dir={out}/run", f"handoff.offline={states}", f"data.files=[{text}]"]
    settings.append("data.regenerate=false")  # Both trainers get the same text.
    keep_kernels(load_config(config, settings))  # Otherwise scoring would give the later runs another, empty cache.
    if not (is_begun := (states / "draftline.json").exists()):
        timed(text, *DRAFTLINE, "regenerate", config, *given.overrides, f"--out={text}")
    if not is_begun or (states / ".incoming").exists():
        timed(states, *DRAFTLINE, "extract", config, *settings)

    flags, results = best_flags(plan_of(config, settings), out, given.peer or TRIALS, given.trial), []
    for seed in given.seeds:
        seeded = [*settings, f"run.seed={seed}"]
        ours = [train_ours(config, seeded, out, seed, steps) for steps in given.steps]
        theirs = train_peer(plan_of(config, seeded), out, given.seconds, flags, PEER_SAVES)
        report(theirs, ours)
        results += [*ours, theirs]
    plot(results, out / "race.png")
    for seed in given.seeds if given.rounds else ():  # All the seeds' servers would not fit on one GPU.
        drafters = {result.folder.name: str(result.drafter) for result in results if result.seed == seed}
        served = load_config(config, settings).with_values({"bench.drafters": tuple(drafters.values())})
        serve_in_turn(Setup.of(served), drafters, out, given.rounds)


if __name__ == "__main__":
    main()
