"""Tunes a drafter with `draftline continue`, and kills that command once in each stage.

    python benchmarks/tuning.py runs/base runs/tuned 'data.files=[traffic.jsonl]'

Its arguments are that command's own. Each kill ends all the run's processes at once, and the same command is then given
again. counters.py scores the result in vLLM.
"""

import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from draftline.runs.folder import RunFolder
from draftline.runs.status import Stage, Status


def is_partly_done(status: Status) -> bool:
    return bool((progress := status.stage_progress) and 0 < progress.done < progress.total)


# A stage is killed when it has work to lose.
MOMENTS: dict[Stage, Callable[[Status], bool]] = {
    Stage.REGENERATE: is_partly_done,
    Stage.TRAIN: lambda status: bool(status.checkpoint_step and status.step > status.checkpoint_step),
    Stage.COMPARE: is_partly_done,
    Stage.EXPORT: lambda _: True,
}


def kill_in(stage: Stage, command: list[str], folder: RunFolder) -> Status:
    began, launcher = time.time(), psutil.Popen(command)
    while not ((status := folder.status.read()).started > began and status.stage == stage and MOMENTS[stage](status)):
        if launcher.poll() is not None:
            sys.exit(f"The run ended before it could be killed in the {stage} stage.")
        time.sleep(0.01)
    family = [launcher, *launcher.children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):  # All are stopped first, so that none can react.
        for process in family:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    launcher.wait()
    while folder.is_live:
        time.sleep(0.1)
    return status


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    command, folder = [sys.executable, "-m", "draftline", "continue", *sys.argv[1:]], RunFolder(Path(sys.argv[2]))
    for stage in MOMENTS:
        status = kill_in(stage, command, folder)
        done = f"{progress.done} of {progress.total} {progress.unit}" if (progress := status.stage_progress) else ""
        print(f"KILLED in the {stage} stage, at step {status.step}. {done}", flush=True)
    subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
