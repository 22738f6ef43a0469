"""The public Python API. Importing it loads no torch.

from draftline import api

done = api.run("smollm2-cpu", {"train.passes": 2}, prompts=["Say hello.", "Count to ten."])
print(done.acceptance_length)

Whatever starts servers or workers runs as a process of its own, so the caller's signals and threads are left alone.
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from draftline import config as configs
from draftline.config import Config, parse_config
from draftline.config.load import as_overrides, check_not_moved
from draftline.data.corpus import Corpus, Documents, PreparedDocuments
from draftline.data.split import split_corpus
from draftline.errors import BadInput, DraftlineError, RunFailed, Stopped
from draftline.evaluation import evaluate as evaluating
from draftline.evaluation.evaluate import Names
from draftline.evaluation.results import Evaluation, Options
from draftline.launch.continuation import continued_config
from draftline.monitor.compare import Comparison, compare
from draftline.publishing.export import export
from draftline.runs.folder import RunFolder
from draftline.runs.settings import DataSettings
from draftline.runs.status import State, Status
from draftline.runs.tuning import Round, TuningFolder
from draftline.serving.plugin.protocol import ServerStatus
from draftline.serving.report import Report as BenchReport
from draftline.serving.swap import swap
from draftline.system import node
from draftline.system.command import ErrorFile
from draftline.system.known_failures import explain
from draftline.system.storage import make_folder, write_atomically

__all__ = [
    "BadInput",
    "BenchReport",
    "Comparison",
    "Config",
    "DraftlineError",
    "Evaluation",
    "Options",
    "PreparedDocuments",
    "Round",
    "RunFailed",
    "ServerStatus",
    "State",
    "Status",
    "Stopped",
    "bench",
    "compare",
    "continue_run",
    "evaluate",
    "export",
    "load_config",
    "parse_config",
    "plan",
    "prepare",
    "regenerate",
    "run",
    "status",
    "swap",
    "tune",
]

AnyConfig = Config | Mapping[str, Any] | Path | str  # a config, its sections, its file, or the name of a shipped one
Overrides = Mapping[str, Any] | Sequence[str]  # values by dotted key or by section, or KEY=VALUE as on the command line
# Each is a user's message, a list of chat messages, or a row in any form that a data file may have.
Prompts = Iterable[str | Sequence[Mapping[str, Any]] | Mapping[str, Any]]


def load_config(path: AnyConfig, overrides: Overrides = ()) -> Config:
    if isinstance(path, Config):
        return parse_config(_sections(path), _as_arguments(overrides))
    if isinstance(path, Mapping):
        return parse_config({}, [*_as_arguments(path), *_as_arguments(overrides)])
    if not isinstance(path, str | PathLike):
        raise BadInput(f"A config should be a Config, a dict, a path or a shipped config's name; got {path!r:.80}.")
    return configs.load_config(path, _as_arguments(overrides))


def run(config: AnyConfig, overrides: Overrides = (), *, prompts: Prompts | None = None) -> Status:
    """Does what `draftline run` does, to the end. `prompts` take the place of data.files."""
    config = _configured(config, overrides, prompts)
    _command("run", config)
    return status(config.run_dir)


def continue_run(
    run_dir: Path | str,
    new_dir: Path | str,
    overrides: Overrides = (),
    *,
    steps: int | None = None,
    prompts: Prompts | None = None,
) -> Status:
    """Does what `draftline continue` does."""
    return run(continued_config(Path(run_dir), Path(new_dir), steps, _as_arguments(overrides)), prompts=prompts)


def prepare(config: AnyConfig, overrides: Overrides = (), *, prompts: Prompts | None = None) -> PreparedDocuments:
    """Does what `draftline prepare` does, and returns the documents that a run would train and validate on."""
    config = _configured(config, overrides, prompts)
    folders = json.loads(_command("prepare", config, "--json"))
    corpus = Corpus(Path(folders["folder"]), {name: Path(folder) for name, folder in folders["more"].items()})
    split = split_corpus(corpus, DataSettings(**folders["settings"]), config.run.seed)
    corpus = corpus.for_split(split)
    others = {name: Documents(corpus, indices) for name, indices in split.other_validation.items()}
    return PreparedDocuments(Documents(corpus, split.training), Documents(corpus, split.validation), others)


def regenerate(
    config: AnyConfig,
    overrides: Overrides = (),
    *,
    prompts: Prompts | None = None,
    out: Path | str | None = None,
    url: str | None = None,
    model: str | None = None,
    concurrency: int | None = None,
) -> Path:
    """Does what `draftline regenerate` does, and returns the file that holds the rows."""
    config = _configured(config, overrides, prompts)
    _command("regenerate", config, *_options(out=out, url=url, model=model, concurrency=concurrency))
    return node.place(out or RunFolder(config.run_dir).regenerated)


def bench(
    config: AnyConfig, overrides: Overrides = (), *, prompts: Prompts | None = None, url: str | None = None
) -> BenchReport:
    """Does what `draftline bench` does. `prompts` take the place of bench.prompts."""
    config = _configured(config, overrides, prompts, key="bench.prompts")
    _command("bench", config, *_options(url=url))
    newest = max(RunFolder(config.run_dir).bench.glob("*/bench.json"), key=lambda path: path.stat().st_mtime_ns)
    return BenchReport.model_validate_json(newest.read_bytes())


def tune(config: AnyConfig, overrides: Overrides = (), *, url: str, traffic: Path | str) -> Round | None:
    """Does what `draftline tune` does, once. Returns the last round that it worked on, or None if there was none."""
    config = _configured(config, overrides, prompts=None)
    before = (folder := TuningFolder.of(config.run_dir)).read().rounds
    _command("tune", config, *_options(url=url, traffic=traffic))
    return next((one for one in reversed(folder.read().rounds) if one not in before), None)


def plan(
    config: AnyConfig,
    overrides: Overrides = (),
    *,
    gpu: str | None = None,
    gpus: int | None = None,
    price: float | None = None,
    bandwidth: float | None = None,
    row_tokens: int | None = None,
    acceptance: float | None = None,
    from_run: Path | str | None = None,
) -> dict[str, Any]:
    """Returns what `draftline plan --json` prints."""
    options = _options(
        gpu=gpu,
        gpus=gpus,
        price=price,
        bandwidth=bandwidth,
        acceptance=acceptance,
        **{"from": from_run, "row-tokens": row_tokens},
    )
    return json.loads(_command("plan", load_config(config, overrides), "--json", *options))


def evaluate(
    drafters: Names,
    target: str | Path,
    prompt_files: Names = (),
    options: Options | None = None,
    *,
    prompts: Prompts | None = None,
) -> list[Evaluation]:
    """Does what `draftline evaluate` does."""
    files = [prompt_files] if isinstance(prompt_files, str | Path) else [*prompt_files]
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        given = [] if prompts is None else [str(_write_prompts(prompts, Path(scratch)))]
        results = evaluating.evaluate(drafters, str(target), [*files, *given], options or Options())
    for scores in (by_name for result in results for by_name in (result.by_source, result.over_first_by_source)):
        for temporary_file in scores.keys() & given:
            scores["prompts"] = scores.pop(temporary_file)
    return results


def status(run_dir: Path | str) -> Status:
    return RunFolder.find(Path(run_dir)).observe()


def _configured(config: AnyConfig, overrides: Overrides, prompts: Prompts | None, key: str = "data.files") -> Config:
    """Prompts are saved in the run's folder, because a resumed run and a later replay need them again."""
    loaded = load_config(config, overrides)
    if isinstance(config, str | PathLike):
        check_not_moved(Path(config), loaded)
    if prompts is None:
        return loaded
    return load_config(loaded, {key: [_write_prompts(prompts, loaded.run_dir / "prompts")]})


def _write_prompts(prompts: Prompts, folder: Path) -> Path:
    if isinstance(prompts, str | bytes | Mapping | Path):
        raise BadInput("prompts should be a list, with a text, a list of messages or a row for each conversation.")
    lines = []
    for number, prompt in enumerate(prompts):
        row = prompt if isinstance(prompt, Mapping) else {"prompt" if isinstance(prompt, str) else "messages": prompt}
        try:
            lines.append(json.dumps(dict(row)) + "\n")
        except (TypeError, ValueError) as error:
            raise BadInput(f"prompts[{number}] can't be written as JSON: {error}.") from error
    if not lines:
        raise BadInput("prompts is empty.")
    text = "".join(lines)
    make_folder(folder, "run.dir", private=True)
    path = folder / f"prompts-{hashlib.sha256(text.encode()).hexdigest()[:12]}.jsonl"
    write_atomically(path, text, private=True)
    return path


def _as_arguments(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    dotted: dict[str, Any] = {}
    for key, value in overrides.items():
        is_section = "." not in key and isinstance(value, Mapping)
        dotted |= {f"{key}.{inner}": given for inner, given in value.items()} if is_section else {key: value}
    return as_overrides(dotted)


def _options(**values: object) -> list[str]:
    return [f"--{name}={value}" for name, value in values.items() if value is not None]


def _sections(config: Config) -> dict[str, Any]:
    return config.model_dump(mode="json", exclude_unset=True) | {"recorded": config.recorded.model_dump(mode="json")}


@contextmanager
def _saved(config: Config) -> Iterator[str]:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump(_sections(config), file)
        file.flush()
        yield file.name


def _command(name: str, config: Config, *options: str) -> str:
    """Runs a command, and raises its error. With `--json`, its output is returned and not shown."""
    error_file = ErrorFile()
    with _saved(config) as file:
        ended = subprocess.run(
            [sys.executable, "-P", "-m", "draftline", name, file, *options],
            env=os.environ | error_file.environment,
            stdout=subprocess.PIPE if "--json" in options else None,
            stderr=subprocess.PIPE,
            text=True,
        )
    print(ended.stderr, end="", file=sys.stderr)
    if not ended.returncode:
        return ended.stdout
    # A command reports nothing if it crashes, or if typer refuses an option.
    kind = BadInput if ended.returncode == BadInput.exit_status else RunFailed
    unreported = kind(f"`draftline {name}` ended with status {ended.returncode}.", details=ended.stderr.strip())
    raise explain(error_file.read() or unreported)
