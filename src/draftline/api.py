"""The public Python API. Importing it loads no torch.

from draftline import api

done = api.run(api.load_config("smollm2-cpu", ["train.passes=2"]))
print(done.acceptance_length)
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from draftline.commands.evaluate import Names, compare
from draftline.commands.export import export
from draftline.config import Config, load_config, parse_config
from draftline.errors import BadInput, DraftlineError, RunFailed
from draftline.evaluation.results import Evaluation, Options
from draftline.runs.folder import RunFolder
from draftline.runs.status import State, Status

__all__ = [
    "BadInput",
    "Config",
    "DraftlineError",
    "Evaluation",
    "Options",
    "RunFailed",
    "State",
    "Status",
    "evaluate",
    "export",
    "load_config",
    "parse_config",
    "run",
    "status",
]


def run(config: Config) -> Status:
    """`draftline run`, to the end. It is a process of its own, so the caller's signals and threads are left alone."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(config.model_dump(mode="json", exclude_unset=True), file)
        file.flush()
        ended = subprocess.run(
            [sys.executable, "-P", "-m", "draftline", "run", file.name], stderr=subprocess.PIPE, text=True
        )
    if ended.returncode:
        raise (BadInput if ended.returncode == BadInput.exit_status else RunFailed)(ended.stderr.strip())
    return status(config.run_dir)


def evaluate(
    drafters: Names,
    target: str | Path | None = None,
    prompt_files: Names = (),
    options: Options | None = None,
    *,
    model: str | Path | None = None,
) -> list[Evaluation]:
    """Does what `draftline evaluate` does. `model` is another name for `target`."""
    if (target is None) == (model is None):
        raise BadInput("Name the target once, with target=.")
    return compare(drafters, str(target or model), prompt_files, options or Options())


def status(run_dir: Path | str) -> Status:
    return RunFolder.find(Path(run_dir)).observe()
