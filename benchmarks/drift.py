"""Lets a served model's traffic turn from mathematics to chat, tunes once, and plots the live acceptance against time.

    python benchmarks/drift.py benchmarks/middle.yaml --old gsm8k_train.jsonl --old-test gsm8k_test.jsonl \
        --new alpaca.json --out drift

It trains a drafter on `--old`, unless the folder has one, and serves it with `draftline serve-drafter`. The traffic is
first other prompts of `--old`, and then four fifths of `--new`. Once `draftline tune` has swapped its drafter in, the
traffic is the last fifth, which no drafter trains on. A drafter that is bad on purpose is then put to the loop as if
it had passed its verdict. At the end, both drafters are scored by vLLM's counters, on `--old-test` and on that fifth.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import cycle, groupby, islice, pairwise
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from safetensors.torch import load_file, save_file

from draftline import api
from draftline.data.prompts import read_prompts
from draftline.data.render import Renderer
from draftline.errors import DraftlineError
from draftline.hidden_states.client import Client
from draftline.runs.tuning import Outcome, Round, TuningFolder
from draftline.serving.load import measure
from draftline.serving.swap import server_status
from draftline.serving.trace import Request
from draftline.system.machine import free_port
from draftline.target.serving import Sampling

DRAFTLINE = [sys.executable, "-m", "draftline"]
BEFORE_THE_SWAP = (Outcome.TRAINING, Outcome.TOO_BOLD, Outcome.PASSED)
SCORED = 320  # the most prompts of each kind on which the two drafters are scored
BURST = 32  # requests
PLOTTED_ROUNDS = 300  # about the fewest in a point, so that it does not show the end of one response
Prompts = Sequence[list[int]]
Reading = tuple[float, int, int]  # the time, and vLLM's rounds and accepted tokens


class Scenario:
    def __init__(self, url: str, concurrency: int, new_tokens: int) -> None:
        self.url, self.client, self.concurrency, self.new_tokens = url, Client(url, 600), concurrency, new_tokens
        self.readings: list[Reading] = []
        self.marks: list[tuple[float, str]] = []
        self.answered: list[bool] = []

    def mark(self, label: str) -> None:
        print(f"--- {label}", flush=True)
        self.marks.append((time.time(), label))

    def read(self) -> Reading:
        counters = self.client.counters()
        return time.time(), *(counters[f"vllm:spec_decode_num_{name}_total"] for name in ("drafts", "accepted_tokens"))

    def ask(self, prompt: list[int]) -> None:
        try:
            self.client.generate(prompt, self.new_tokens, Sampling())
            self.answered.append(True)
        except DraftlineError as error:
            print(f"A request failed: {error}", flush=True)
            self.answered.append(False)

    def send(self, prompts: Prompts) -> None:
        with ThreadPoolExecutor(self.concurrency) as threads:
            list(threads.map(self.ask, prompts))

    def score(self, prompts: Prompts) -> float:
        """Returns the acceptance length by vLLM's counters, with no prefix that another drafter has cached."""
        sessions = [[Request(np.array(prompt), self.new_tokens)] for prompt in prompts]
        each = len(prompts) // self.concurrency
        return measure(self.client, sessions, self.concurrency, each, Sampling(), holds_load=False).acceptance_length

    @contextmanager
    def sending(self, prompts: Prompts, pause: float = 0) -> Iterator[None]:
        """Requests come in bursts, so a round that shares the GPU with them still gets most of its time."""
        endless = cycle(prompts)
        with repeating(lambda: self.send([*islice(endless, min(BURST, self.concurrency))]), pause):
            yield


@contextmanager
def repeating(action, pause: float) -> Iterator[None]:
    def repeat() -> None:
        while not done.wait(pause):
            action()

    done = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(repeat)
        try:
            yield
        finally:
            done.set()
        running.result()


@contextmanager
def started(*arguments: object) -> Iterator[subprocess.Popen]:
    with subprocess.Popen([*DRAFTLINE, *map(str, arguments)]) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_until(condition, process: subprocess.Popen) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(f"`draftline {process.args[3]}` ended with status {process.returncode}.")
        time.sleep(0.2)


def acceptance_length(earlier: Reading, later: Reading) -> float:
    return 1 + (later[2] - earlier[2]) / (later[1] - earlier[1])


def offer_a_bad_drafter(folder: TuningFolder, url: str, out: Path) -> None:
    """Its columns for the target's states are in the wrong order, so it is well formed and drafts badly."""
    served, history = server_status(url).drafter, folder.read()
    weights = load_file(shutil.copytree(served.path, out) / "model.safetensors")
    weights = {name: weight.flip(1) if name == "fc.weight" else weight.clone() for name, weight in weights.items()}
    save_file(weights, out / "model.safetensors", {"format": "pt"})
    bad = Round(
        number=folder.next_number(history),
        outcome=Outcome.PASSED,
        started_at=time.time(),
        cursor=history.rounds[-1].cursor,
        requests=0,
        previous=served.source,
        previous_copy=served.path,
        previous_promoted_with=served.promoted_acceptance_length,
        drafter=str(out),
    )
    history.rounds.append(bad)
    folder.write(history)


def plot(readings: Sequence[Reading], marks: Sequence[tuple[float, str]], title: str, path: Path) -> None:
    """The round's training takes most of the time and changes nothing, so the axis has a gap there."""
    began, figure = readings[0][0], Figure(figsize=(9, 3.6), layout="constrained")
    steps = list(pairwise(next(alike) for _, alike in groupby(readings, lambda one: one[1] // PLOTTED_ROUNDS)))
    moments = {label: moment - began for moment, label in sorted(marks)}
    spans = (-2, moments["draftline tune"] + 22), (moments["swap"] - 12, readings[-1][0] - began + 4)
    panels = figure.subplots(1, 2, sharey=True, width_ratios=[end - start for start, end in spans])
    for axes, (start, end) in zip(panels, spans, strict=True):
        axes.plot([later[0] - began for _, later in steps], [acceptance_length(*step) for step in steps], lw=1.6)
        for index, (label, moment) in enumerate(moments.items()):
            if start <= moment <= end:
                height = 0.98 - 0.08 * (index % 3)
                axes.axvline(moment, ymax=height - 0.05, color="grey", lw=0.8, ls="--")
                axes.text(moment, height, label, transform=axes.get_xaxis_transform(), va="top", fontsize=9)
        axes.set_xlim(start, end)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="live acceptance length", ylim=(1, 1.3 * panels[0].get_ylim()[1] - 0.3))
    panels[1].spines["left"].set_visible(False)
    panels[1].tick_params(left=False)
    figure.supxlabel("seconds, with a gap while the round trains", fontsize="medium")
    figure.suptitle(title)
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    for name in ("--old", "--old-test", "--new", "--out"):
        parser.add_argument(name, type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--trained", type=int, default=3600, help="Rows of --old for the first drafter.")
    parser.add_argument("--served", type=int, default=400, help="Further rows of --old, as traffic.")
    parser.add_argument("--concurrency", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=20, help="How long a drafter is served before the next event.")
    given = parser.parse_args()
    out, lines, port = given.out, given.old.read_text().splitlines(keepends=True), free_port()
    out.mkdir(parents=True, exist_ok=True)
    (out / "trained.jsonl").write_text("".join(lines[: given.trained]))
    (out / "served.jsonl").write_text("".join(lines[given.trained :][: given.served]))
    job = [given.config, *given.overrides, f"run.dir={out / 'run'}", f"data.files=[{out / 'trained.jsonl'}]"]
    subprocess.run([*DRAFTLINE, "run", *job], check=True)

    config = api.load_config(job[0], job[1:])
    folder, traffic, url = TuningFolder.of(config.run_dir), out / "traffic", f"http://127.0.0.1:{port}"
    for earlier in (folder.path, traffic, out / "bad", config.run_dir / "served"):
        shutil.rmtree(earlier, ignore_errors=True)
    renderer, longest = Renderer(config.target_name), config.data.max_tokens - config.data.max_new_tokens
    old, old_test, new = (
        [prompt for _, prompt in read_prompts([str(file)], renderer, longest, None)]
        for file in (out / "served.jsonl", given.old_test, given.new)
    )
    random.Random(0).shuffle(new)
    recorded, unseen = new[len(new) // 5 :], new[: len(new) // 5]
    scenario, tests = Scenario(url, given.concurrency, config.data.max_new_tokens), (unseen, old_test)
    tune = ["tune", *job, "--url", url, "--traffic", traffic]

    with started("serve-drafter", *job, f"server.port={port}", "--record", traffic) as server:
        wait_until(scenario.client.is_ready, server)
        first = server_status(url).drafter.source
        scenario.readings.append(scenario.read())
        with repeating(lambda: scenario.readings.append(scenario.read()), pause=given.seconds / 10):
            scenario.mark("mathematics")
            scenario.send(old)
            scenario.mark("chat")
            scenario.send(recorded)
            scenario.mark("draftline tune")
            with started(*tune) as tuning:
                with scenario.sending(recorded, pause=given.seconds / 2):
                    wait_until(lambda: folder.read().rounds, tuning)
                    wait_until(lambda: folder.read().rounds[-1].outcome not in BEFORE_THE_SWAP, tuning)
                with scenario.sending(unseen, pause=given.seconds / 10):
                    if tuning.wait() or folder.read().rounds[-1].outcome != Outcome.KEPT:
                        sys.exit("The tuned drafter was not kept.")
                    time.sleep(given.seconds)
                    offer_a_bad_drafter(folder, url, out / "bad")
                    subprocess.run([*DRAFTLINE, *map(str, tune)], check=True)
                    time.sleep(given.seconds)
        swaps = server_status(url).swaps[-3:]
        scenario.marks += zip((one.swapped_at for one in swaps), ("swap", "a bad drafter", "rolled back"), strict=True)
        scored = [prompts[: min(SCORED, len(prompts)) // given.concurrency * given.concurrency] for prompts in tests]
        tuned = list(map(scenario.score, scored))
        api.swap(first, url)
        untuned = list(map(scenario.score, scored))

    title = f"{Path(config.target_name).name}, served by vLLM throughout"
    plot(scenario.readings, scenario.marks, title, out / "drift.png")
    results = {"readings": scenario.readings, "marks": scenario.marks, "untuned": untuned, "tuned": tuned}
    (out / "drift.json").write_text(json.dumps(results))
    print("| by vLLM's counters | prompts | the first drafter | the tuned one | change |\n|---|---|---|---|---|")
    for name, prompts, before, after in zip(("chat", "mathematics"), scored, untuned, tuned, strict=True):
        print(f"| {name} | {len(prompts):,} | {before:.3f} | {after:.3f} | {after / before - 1:+.1%} |")
    print(f"{scenario.answered.count(False)} of {len(scenario.answered):,} requests failed.")
    print(f"The rounds: {', '.join(one.outcome for one in folder.read().rounds)}.")
    print(f"The bad drafter was served for {swaps[2].swapped_at - swaps[1].swapped_at:.1f} s.")


if __name__ == "__main__":
    main()
