"""Reads a YAML file and KEY=VALUE overrides into a validated Config."""

import difflib
import math
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from draftline.config.schema import Config, Source, TargetConfig
from draftline.errors import BadInput
from draftline.system.node import gpu_list

SECTIONS = {name: section for name, section in Config(target=TargetConfig(model="any")) if name != "recorded"}
KEYS = tuple(f"{name}.{key}" for name, section in SECTIONS.items() for key, _ in section)


def shipped_configs() -> dict[str, Path]:
    """By name. A wheel has them in the package, and a checkout at its top."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(path: Path | str, overrides: Sequence[str] = ()) -> Config:
    """`path` may be a shipped config's bare name."""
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
    for override in overrides:
        _apply(override, values)
    return parse_config(values)


def parse_config(values: dict[str, Any]) -> Config:
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        problems = [_explain(problem) for problem in error.errors()]
        raise BadInput("\n  ".join(["The config is not valid:", *problems])) from None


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
    known = list(SECTIONS if is_section else KEYS)
    misplaced = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
    return difflib.get_close_matches(key, misplaced or known, n=1, cutoff=0)[0]


def load_for_node(path: Path, overrides: Sequence[str] | None) -> Config:
    """Loads a config with the GPUs from .env, which override the file and are overridden by the command line."""
    config = load_config(path, [*_gpu_overrides(), *(overrides or ())])
    check_not_moved(path, config)
    return config


def check_not_moved(path: Path, config: Config) -> None:
    """Refuses the saved config of a run that was moved or copied, unless an override has changed `run.dir`."""
    here = path.resolve().parent
    is_saved = config.recorded and path.name == "config.yaml" and (here / "status.json").is_file()
    if is_saved and here != config.run_dir == load_config(path).run_dir:
        raise BadInput(
            f"The run in {here} was moved or copied from {config.run_dir}, which its config still names. "
            f"To use it where it is, add {shlex.quote(f'run.dir={here}')} handoff.dir=null."
        )


def _gpu_overrides() -> list[str]:
    """Each service's size then follows from its list, whatever the config says."""
    overrides = []
    for service, section, size in (("SERVER", "server", "tensor_parallel"), ("TRAINER", "train", "workers")):
        if gpus := gpu_list(service):
            overrides += [f"{section}.gpus={list(gpus)}", f"{section}.{size}=null"]
    return overrides


def as_argument(key: str, value: Any) -> str:
    """Returns a KEY=VALUE override that can be pasted into a shell."""
    text = yaml.safe_dump([value], default_flow_style=True, allow_unicode=True, width=math.inf)
    return shlex.quote(f"{key}={text.strip()[1:-1]}")
