"""Turns a make target, with its CONFIG, SET and ARGS, into a `draftline` command and what that needs of the host."""

import os
import shlex
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

from draftline.config.load import load_config, load_for_node
from draftline.errors import BadInput
from draftline.stack.needs import HostNeeds
from draftline.system import node

_CONFIG_IN_CONTAINER = "/etc/draftline/job.yaml"
_TEST_RUN = ("data.max_samples=100", "train.epochs=1", "train.min_steps=24", "drafter.init_optional=true")


@dataclass(frozen=True)
class MakeTarget:
    device: str
    overrides: list[str]
    arguments: list[str]  # of the `draftline` command that does the target's work
    needs: HostNeeds

    @classmethod
    def resolve(cls, name: str, timestamp: str) -> Self:
        """Reads make's variables from the environment. `timestamp` is the host's local time, and names a test run."""
        path, overrides = Path(os.environ["CONFIG"]), _split("SET")
        if name == "test-run":
            # A new folder starts clean, deletes nothing, and can't be a real run's.
            overrides = [*_TEST_RUN, *overrides, f"run.dir=runs/test/{timestamp}"]
        config = load_config(path, overrides)
        device = config.run.device or "cuda"
        if device == "cuda":
            config = load_for_node(path, overrides)
        overrides.append(f"run.device={device}")
        arguments = _arguments(name, path, overrides)
        needs = HostNeeds.of(config, *_traffic_folders(name, arguments))
        if name == "tune" and not _values_of("--url", arguments):  # It is then the server of `make serve`.
            arguments.append(f"--url=http://127.0.0.1:{needs.port}")
        return cls(device, overrides, arguments, needs)

    def shell_variables(self) -> dict[str, object]:
        """Returns what scripts/stack.sh needs to know, under the names that it uses."""
        variables = {
            "device": self.device,
            "arguments": self.arguments,
            "service_overrides": shlex.join(self.overrides),
            "run_dir": self.needs.run_dir,
            "port": self.needs.port,
            "volume_size": self.needs.volume_bytes,
            "read_paths": self.needs.reads,
            "write_paths": self.needs.writes,
        }
        if self.device == "cpu":  # the GPU lists in .env don't apply to it
            variables |= {"DRAFTLINE_SERVER_GPUS": "", "DRAFTLINE_TRAINER_GPUS": ""}
        return variables


def _arguments(name: str, config: Path, overrides: list[str]) -> list[str]:
    in_docker = node.volume() is not None
    # A run's own config.yaml names the server's container as its host, and only the trainer's container can reach that.
    job = [_CONFIG_IN_CONTAINER, "server.host=127.0.0.1", *overrides] if in_docker else [str(config), *overrides]
    match name:
        case "evaluate" | "export" | "compare":
            return [name, *(_split("ARGS") or ["--help"])]
        case "serve":
            return ["serve-drafter", *job, *(["server.host=0.0.0.0"] if in_docker else []), *_split("ARGS")]
        case "tune":
            return [name, *job, *_split("ARGS")]
        case "test-run" | "train":  # in Docker, Compose starts the two services once the doctor has passed
            return ["doctor", *job] if in_docker else ["run", "--detach", *job]
    return [name, *job]


def _traffic_folders(name: str, arguments: list[str]) -> list[str]:
    """Returns the folders that `serve-drafter` records in, or that `tune` reads. Each needs a mount."""
    if name == "serve":
        return list(filter(None, (*_values_of("--record", arguments), os.environ.get("DRAFTLINE_RECORD"))))
    return _values_of("--traffic", arguments)


def _values_of(option: str, arguments: list[str]) -> list[str]:
    joined = [word.removeprefix(f"{option}=") for word in arguments if word.startswith(f"{option}=")]
    return joined + [value for word, value in pairwise(arguments) if word == option]


def _split(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError:
        raise BadInput(f"{variable} has an unmatched quote, or ends with a backslash.") from None
