"""Trains a round's drafter. The round is an ordinary run, in a process of its own."""

import os
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from draftline.config import Config
from draftline.config.load import load_config, parse_config
from draftline.config.schema import Source, by_section
from draftline.data.report import Report
from draftline.data.sources import local_files
from draftline.errors import BadInput, RunFailed, Stopped
from draftline.jobs.defaults import CAUTIOUS_REPLAY_SHARE, replays_enough
from draftline.jobs.resolve import placed
from draftline.jobs.resume import HARMLESS_KEYS
from draftline.launch.tuning.gpus import on_free_gpus
from draftline.runs.drafters import read_drafter
from draftline.runs.folder import RunFolder
from draftline.runs.status import STOP_GRACE_SECONDS
from draftline.runs.tuning import TRAFFIC, Round, TuningFolder
from draftline.system import machine
from draftline.system.processes import Child
from draftline.system.storage import write_atomically
from draftline.target.config import Target

_NODE_GPUS = ("DRAFTLINE_SERVER_GPUS", "DRAFTLINE_TRAINER_GPUS")
_OPEN_TO_A_WARM_START = ("architecture", "block_size", "windows", "causal")


def round_config(config: Config, target: Target, folder: TuningFolder, this: Round) -> Config:
    """Asks for what the config does, with the round's traffic as the data and the served drafter as the start."""
    values: dict[str, Any] = {f"data.{key}": this.sampling.get(key) for key in ("temperature", "top_p", "top_k")}
    values |= config.asked()
    if this.previous and this.start:  # A swap can change only the weights, so the shape stays and is not upgraded.
        values = {key: value for key, value in values.items() if not key.startswith(("drafter.", "target.layers"))}
        served = read_drafter(this.start, target)
        values |= {f"drafter.{key}": getattr(served, key) for key in _OPEN_TO_A_WARM_START}
    if this.speculative_tokens:
        values["bench.speculative_tokens"] = (this.speculative_tokens,)
    if this.start:
        values["drafter.init"] = this.start
    if this.start and not RunFolder.containing(this.start):  # Otherwise the rows that its run has kept are replayed.
        values.setdefault("data.replay_files", _data_here(config) or None)
    if may_be_bold(config, this.start):  # Even with little old data it is bold, as a cautious round can follow.
        values |= {"train.optimizer": "muon"} if this.is_bold else {"data.replay_share": CAUTIOUS_REPLAY_SHARE}
    values |= {
        "run.dir": folder.run(this.number).path,
        "data.files": (str(folder.traffic(this.number)),),
        "server.host": "127.0.0.1",
        "server.port": machine.free_port(config.server.size),  # The config's own port may be the served model's.
        "server.gpus": config.server.gpus,
        "train.gpus": config.train.gpus,
        "handoff.offline": None,
    }
    return parse_config(by_section(values))


def may_be_bold(config: Config, start: str | None) -> bool:
    """The bold recipe needs old data to replay, and does not take the place of one of the user's own."""
    has_own_recipe = config.asked().keys() & {"train.optimizer", "train.lr"}
    if not start or has_own_recipe or not replays_enough(config.data.replay_share):
        return False
    return bool(RunFolder.containing(start) or config.data.replay_files or _data_here(config))


def _data_here(config: Config) -> tuple[Source, ...]:
    return tuple(source for source in config.data.sources if local_files(placed(source)))


def train(config: Config) -> None:
    """Runs or resumes the round's run. If this process is killed, the run stops with a checkpoint."""
    run = RunFolder(config.run_dir)
    deadline = time.monotonic() + STOP_GRACE_SECONDS
    while run.is_live and time.monotonic() < deadline:  # The run of a killed command may still be saving.
        time.sleep(0.2)
    config, gpus, notice = on_free_gpus(config)
    if notice:
        print(notice, flush=True)
    file = write_request(config)
    inherited = {name: value for name, value in os.environ.items() if name not in _NODE_GPUS}
    child = Child("The round's run", ["draftline", "run", str(file)], inherited | gpus)
    try:
        if status := child.process.wait():
            kind = next((kind for kind in (BadInput, Stopped) if kind.exit_status == status), RunFailed)
            raise kind((failure := child.failure()).cause, failure.remedy)  # The run has printed the details.
    finally:
        child.stop(STOP_GRACE_SECONDS)


def write_request(config: Config) -> Path:
    """Stores the config for the round's run. That could not resume with another recipe, so it then starts again."""
    run, request = RunFolder(config.run_dir), to_jsonable_python(config.given())
    file = run.path / "request.yaml"
    if run.checkpoints() and file.exists():
        earlier = to_jsonable_python(load_config(file).given())
        changed = [key for key in request | earlier if request.get(key) != earlier.get(key)]
        if keys := [key for key in changed if not key.startswith(HARMLESS_KEYS)]:
            print(f"The round starts again, because {', '.join(keys)} changed after it was interrupted.", flush=True)
            for path in set(run.path.iterdir()) - {run.path / TRAFFIC}:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
    write_atomically(file, yaml.safe_dump(by_section(request)))
    return file


def clear_cache(folder: TuningFolder, run: RunFolder) -> None:
    """Deletes the tokenised traffic from the data's cache, where nothing else would use it or ever delete it."""
    if not run.config.is_file():
        return
    for path in run.read_settings().data.cache_dir.glob("*/report.json"):
        with suppress(OSError, ValueError):  # It may be another user's, or damaged.
            sources = Report.model_validate_json(path.read_bytes()).sources
            if any(Path(source.name).is_relative_to(folder.path) for source in sources):
                shutil.rmtree(path.parent)
