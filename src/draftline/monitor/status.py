"""Implements `draftline status` and `draftline logs`."""

import json
import math
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ByteSize

from draftline.errors import BadInput, RunFailed, Stopped
from draftline.monitor.snapshot import Snapshot
from draftline.runs.folder import RunFolder
from draftline.runs.status import Phase, State
from draftline.serving.advice import Advice
from draftline.system.logs import LogFollower

_STATE_ORDER = [State.LOADING, State.REGENERATING, State.SERVER_READY, State.TRAINING, State.DONE]
_START_TIMEOUT_SECONDS = 60
_WARNING = "WARNING: "


def show_status(folder: RunFolder, as_json: bool) -> None:
    snapshot = Snapshot.of(folder, _advice)
    if as_json:
        print(json.dumps(snapshot.as_json(), separators=(",", ":")))
        return
    lines = [_headline(folder, snapshot), *filter(None, [snapshot.status.error])]
    lines += [f"  {label:9}{text}" for label, text in _details(snapshot)]
    if snapshot.status.state.is_final:
        lines += folder.metrics.warnings()
    lines += folder.checkpoint_warnings()
    lines += [f"\n{snapshot.advice}\n"] * bool(snapshot.advice)
    lines += [f"{step.purpose}: {step.command}" for step in snapshot.next_steps]
    print("".join(letter if letter.isprintable() or letter == "\n" else " " for letter in "\n".join(lines)))


def _advice(folder: RunFolder) -> Advice | None:
    """A run that has moved, or has stored no advice, gets it anew. That reads its target, and takes seconds."""
    if stored := Advice.current(folder):
        return stored
    from draftline.serving.adviser import advice_on_run

    try:
        return advice_on_run(folder)
    except BadInput as error:
        print(f"There is no advice on serving this run's drafter. {error}", file=sys.stderr)
        return None


def wait_for(run_dir: Path | None, wanted: State, timeout_seconds: float | None = None) -> RunFolder:
    """Waits until the run reaches the wanted state, or a later one without failing. Raises if it ends otherwise."""
    began = time.monotonic()
    accepted = _STATE_ORDER[_STATE_ORDER.index(wanted) :] if wanted in _STATE_ORDER else [wanted]
    limit = math.inf if timeout_seconds is None else timeout_seconds
    folder = _await_start(run_dir, min(limit, _START_TIMEOUT_SECONDS))
    while (status := folder.observe()).state not in accepted:
        if status.state.is_final:
            kind = Stopped if status.state == State.STOPPED else RunFailed
            raise kind(f"The run is {status.state}, and will not be {wanted}. {status.error or ''}".strip())
        if time.monotonic() - began > limit:
            raise RunFailed(f"After {limit:g} s the run is {status.state}, and not yet {wanted}.")
        time.sleep(0.2)
    return folder


def _await_start(run_dir: Path | None, seconds: float) -> RunFolder:
    """Waits for the run to appear, because a script may ask for it before it has created its folder."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(BadInput):
            return RunFolder.find(run_dir)
        time.sleep(0.2)
    return RunFolder.find(run_dir)


def _headline(folder: RunFolder, snapshot: Snapshot) -> str:
    status = snapshot.status
    facts = [f"{folder.path}: {status.state}"]
    if status.stage in status.stages and status.state != State.DONE:
        facts.append(f"stage {status.stages.index(status.stage) + 1} of {len(status.stages)} ({status.stage})")
    if status.state == State.STALLED:
        facts.append(f"no sign of life for {format_duration(snapshot.silent_seconds)} after `{status.activity}`")
    elif not status.state.is_final and status.phase != Phase.STEPPING:
        facts.append(status.activity)
    if (progress := status.stage_progress) and status.state != State.DONE:
        facts.append(str(progress))
    elif status.steps:
        facts.append(f"step {status.step:,} of {status.steps:,}")
    if snapshot.seconds_left is not None:
        facts.append(f"about {format_duration(snapshot.seconds_left)} left")
    return ", ".join(facts)


def _details(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    status, rates = snapshot.status, snapshot.rates
    if snapshot.loading:
        yield "loading", snapshot.loading
    if status.loss is not None:
        yield "loss", f"{status.loss:.3f}"
    if status.acceptance_length is not None:
        interval = " ({:.2f} to {:.2f})".format(*status.acceptance_interval) if status.acceptance_interval else ""
        yield (
            "held out",
            f"acceptance length {status.acceptance_length:.2f} at step {status.validated_step or 0:,}{interval}",
        )
    for name, length in status.other_acceptance.items():
        yield "", f"{length:.2f} on {name}"
    if best := snapshot.best:
        yield "best", f"acceptance length {best.acceptance_length:.2f}, in the checkpoint of step {best.step:,}"
    if status.verdict_text:
        yield "score" if status.is_own_text is False else "verdict", status.verdict_text
    if rates:
        if rates.server:
            yield "server", f"{rates.server:,.0f} tokens/s while it has work"
        waiting = f"waiting {rates.waiting:.0%}: the {rates.bottleneck} is the bottleneck {rates.span}"
        yield "trainer", f"{rates.trainer:,.0f} tokens/s, {'in its own turns' if status.takes_turns else waiting}"
    if status.skipped_documents or status.skipped_steps:
        yield "skipped", f"{status.skipped_documents:,} documents and {status.skipped_steps:,} steps"
    for fault in snapshot.faults:
        yield "warning" if fault.startswith(_WARNING) else "fault", fault.removeprefix(_WARNING)
    if snapshot.volume_bytes is not None and snapshot.quota_bytes:
        yield "volume", _share(snapshot.volume_bytes, snapshot.quota_bytes)
    for gpu in snapshot.gpus:
        load = "" if gpu.load is None else f", {gpu.load:.0%} busy"
        yield "GPU", f"{gpu.label}: {_share(gpu.used_bytes, gpu.total_bytes)}{load}"


def _share(used: int, total: int) -> str:
    return f"{ByteSize(used).human_readable(separator=' ')} of {ByteSize(total).human_readable(separator=' ')}"


def format_duration(seconds: float, in_seconds_below: float = 90) -> str:
    if seconds < in_seconds_below:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def show_logs(folder: RunFolder, follow: bool) -> None:
    """Prints the run's log. With `follow`, continues until the run ends, and exits with the run's exit status."""
    follower = LogFollower(folder.log("run"))
    while True:
        live = follow and folder.is_live
        for line in follower.new_lines():
            print(line, flush=True)
        if not live:
            break
        time.sleep(0.2)
    status = folder.observe()
    if follow and status.state != State.DONE:
        if status.error_is_logged:
            sys.exit(status.exit_status)
        raise status.exception or Stopped("Stopped before the end.")
