"""The steps that scripts/stack.sh hands over to Python. They run in the checkout's folder, and are not public."""

import os
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from draftline.errors import BadInput
from draftline.monitor.status import show_logs, show_status
from draftline.runs.folder import RunFolder
from draftline.runs.status import State
from draftline.stack.last_start import LastStart, last_run, run_begun_since
from draftline.system.command import run_command
from draftline.system.stopping import until_stopped

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def resolve(target: str, timestamp: str, record: Annotated[tuple[str, str] | None, typer.Option()] = None) -> None:
    """Print a make target's settings as shell assignments. With `--record MODE DEVICE`, it becomes the last start."""
    from draftline.stack.targets import MakeTarget  # The other steps are quicker without the config's imports.

    resolved = MakeTarget.resolve(target, timestamp)
    variables = resolved.shell_variables()
    if record:
        start = LastStart.now(*record, resolved.needs.run_dir)
        start.write()
        variables["start_time"] = start.time
    for name, value in variables.items():
        text = f"({shlex.join(map(str, value))})" if isinstance(value, list) else shlex.quote(str(value))
        print(f"{name}={text}")


@app.command()
def is_live() -> None:
    """Exit with 0 if the last start's run is live."""
    raise typer.Exit(0 if (folder := last_run()) and folder.is_live else 1)


@app.command()
def stop(start_time: Annotated[float | None, typer.Argument()] = None) -> None:
    """Stop the last start's run, or free what it left if it was killed. With a time, stop only the start made then."""
    last, folder = LastStart.read(), last_run()
    if last and folder and start_time in (None, last.time):
        output = None if folder.is_live else subprocess.DEVNULL
        raise typer.Exit(
            subprocess.call([os.environ.get("DRAFTLINE") or "draftline", "stop", folder.path], stdout=output)
        )


@app.command()
def stopped() -> None:
    """Show the last start's run after Docker has stopped it, and exit with 1 if it failed."""
    if folder := last_run():
        show_status(folder, as_json=False)
        raise typer.Exit(int(folder.observe().state == State.FAILED))


@app.command()
def cause(run_dir: Path, start_time: float) -> None:
    """Say why a start's run ended early. Exit with 1 if it never began, as its folder then can't say."""
    if not (folder := run_begun_since(run_dir, start_time)):
        raise typer.Exit(1)
    print(f"draftline: {folder.observe().error or 'The run was stopped before the end.'}", file=sys.stderr)


@app.command()
def status() -> None:
    """Say where the last start's run stands."""
    show_status(_require_last_run(), as_json=False)


@app.command()
def logs() -> None:
    """Print the output of the last start's run, and follow it if the run is live."""
    folder = _require_last_run()
    show_logs(folder, follow=folder.is_live)


@app.command()
def monitor(port: Annotated[int, typer.Option(min=0, max=65535)], host: str = "127.0.0.1") -> None:
    """Serve the page about the last start's run."""
    from draftline.monitor.web import monitor

    with until_stopped():
        monitor(_require_last_run(), host, port)


def _require_last_run() -> RunFolder:
    if not (folder := last_run()):
        raise BadInput("No run has begun from this folder: the last start was refused, or is still being checked.")
    return folder


def main() -> None:
    run_command(app)
