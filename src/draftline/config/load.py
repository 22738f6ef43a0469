"""Reads a YAML file and KEY=VALUE overrides into a validated Config."""

import difflib
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from draftline import migrations
from draftline.config.schema import FIXED_DEFAULTS, Config, Source, by_section
from draftline.errors import BadInput
from draftline.system.node import gpu_list


def shipped_configs() -> dict[str, Path]:
    """By name. A wheel has them in the package, and a checkout at its top."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(path: Path | str, overrides: Sequence[str] = ()) -> Config:
    return parse_config(read_values(path), overrides)


def read_values(path: Path | str) -> dict[str, Any]:
    """Returns a config's file as it is written. `path` may be a shipped config's bare name."""
    path = Path(path) if Path(path).is_file() else shipped_configs().get(str(path), Path(path))
    try:
        values = _read_yaml(path.read_bytes(), str(path))
    except OSError as error:
        names = ", ".join(shipped_configs())
        raise BadInput(f"Can't read the config {path}: {error.strerror}. The shipped ones are {names}.") from error
    if values is None:
        values = {}
    if not isinstance(values, dict):
        raise BadInput(f"{path} must hold sections, such as `target: {{model: NAME}}`.")
    return migrations.run_config(values, path.parent)


def parse_config(values: dict[str, Any], overrides: Sequence[str] = ()) -> Config:
    for override in overrides:
        _apply(override, values)
    try:
        config = Config.model_validate(values)
    except ValidationError as error:
        problems = [_explain(problem) for problem in error.errors()]
        raise BadInput("\n  ".join(["The config is not valid:", *problems])) from None
    overridden = tuple(override.partition("=")[0] + "." for override in overrides)
    chosen = frozenset(key for key in config.recorded.chosen if not f"{key}.".startswith(overridden))
    return config.model_copy(update={"recorded": config.recorded.model_copy(update={"chosen": chosen})})


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would keep only the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise BadInput(f"{origin}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput(f"{origin}: not valid YAML: {error}") from None


def _apply(override: str, values: dict[str, Any]) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise BadInput(f"`{override}` is not an override. Write KEY=VALUE, such as train.lr=1e-3.")
    *parents, last = key.split(".")
    for parent in parents:
        if values.get(parent) is None:
            values[parent] = {}
        values = values[parent]
        if not isinstance(values, dict):
            raise BadInput(f"Can't set {key}: `{parent}` is a value, not a section.")
    values[last] = _read_yaml(text, f"The value of {key}")


def _explain(problem: Any) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    match problem["type"]:
        case "extra_forbidden":
            return f"{key}: unknown key. Did you mean {_nearest(key, problem['input'])}?"
        case "missing":
            return "target.model: required. Give a Hub name or a folder."
        case "value_error":
            return f"{key}: {problem['ctx']['error']}."
        case "tuple_type":
            return f"{key}: should be a list, such as [a, b]."
        case "model_type" | "dict_type":
            return f"{key}: should hold keys and values."
    return f"{key}: {problem['msg'].removeprefix('Input ')}; got {problem['input']!r}."


def _nearest(key: str, value: Any) -> str:
    if re.match(r"data\.(\w+_)?files\.", key):
        return difflib.get_close_matches(key.rpartition(".")[2], Source.model_fields, n=1, cutoff=0)[0]
    is_section = "." not in key and isinstance(value, dict)
    known = list(by_section(FIXED_DEFAULTS) if is_section else FIXED_DEFAULTS)
    misplaced = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
    return difflib.get_close_matches(key, misplaced or known, n=1, cutoff=0)[0]


def load_for_node(path: Path, overrides: Sequence[str]) -> Config:
    config = parse_for_node(read_values(path), overrides)
    check_not_moved(path, config)
    return config


def parse_for_node(values: dict[str, Any], overrides: Sequence[str]) -> Config:
    """Takes the GPUs from .env, which override the file and are overridden by the command line."""
    overridden = {override.partition("=")[0] for override in overrides}
    from_node = {key: value for key, value in _listed_gpus().items() if key not in overridden}
    config = parse_config(values, [*as_overrides(from_node), *overrides])
    return config.with_values({key: config.values()[key] for key in from_node})  # This marks them as not the user's.


def check_not_moved(path: Path, config: Config) -> None:
    """Refuses the saved config of a run that was moved or copied, unless an override has changed `run.dir`."""
    here = path.resolve().parent
    is_saved = config.recorded.format and path.name == "config.yaml" and (here / "status.json").is_file()
    if is_saved and here != config.run_dir == load_config(path).run_dir:
        raise BadInput(
            f"The run in {here} was moved or copied from {config.run_dir}, which its config still names. "
            f"To use it where it is, add {shlex.quote(f'run.dir={here}')} handoff.dir=null."
        )


def _listed_gpus() -> dict[str, Any]:
    """Each service's size then follows from its list, whatever the config says."""
    values: dict[str, Any] = {}
    for service, section, size in (("SERVER", "server", "tensor_parallel"), ("TRAINER", "train", "workers")):
        if gpus := gpu_list(service):
            values |= {f"{section}.gpus": gpus, f"{section}.{size}": None}
    return values


def as_overrides(values: Mapping[str, Any]) -> list[str]:
    """Writes values, by dotted key, as the KEY=VALUE overrides that the command line takes."""
    try:
        plain = to_jsonable_python(values)
    except PydanticSerializationError as error:
        raise BadInput(f"An override should be a number, a text, a path, a list or a dict. {error}.") from error
    return [f"{key}={_as_yaml(value)}" for key, value in plain.items()]


def as_argument(key: str, value: Any) -> str:
    """Returns a KEY=VALUE override that can be pasted into a shell."""
    return shlex.quote(f"{key}={_as_yaml(value)}")


def _as_yaml(value: Any) -> str:
    return yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=math.inf).strip()[1:-1]
