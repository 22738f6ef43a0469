"""What a config needs of the host when it runs in containers. Nothing here reads a file that the config names."""

import glob
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from draftline.config import Config
from draftline.config.schema import as_source, template_file
from draftline.errors import BadInput
from draftline.jobs.defaults import DEFAULT_PORT, LARGEST_DEFAULT_QUOTA, VOLUME_OVER_DEFAULT_QUOTA
from draftline.system import machine, node

_HEADROOM = 1 / 32  # The volume is this much larger than the quota, for partly filled pages and files being deleted.
# docker-compose.yml mounts these itself. A run's own config.yaml names folders in them, which the host doesn't have.
_CONTAINER_FOLDERS = ("/states", "/cache/home", "/cache/huggingface")


@dataclass(frozen=True)
class HostNeeds:
    run_dir: Path
    port: int
    volume_bytes: int
    reads: list[Path]  # A Hub name looks like a path too, so the host skips those that don't exist.
    writes: list[Path]

    @classmethod
    def of(cls, config: Config, *outputs: str) -> Self:
        """`outputs` are the folders that the command line names."""
        _check_reserved_gpus(config)
        folders = (config.run_dir, config.data.cache_dir, config.handoff.dir, config.handoff.offline, *outputs)
        reads, writes = _on_the_host(_inputs(config)), _on_the_host(map(node.place, filter(None, folders)))
        for path in map(str, (*reads, *writes)):
            if not path.isprintable():
                raise BadInput(f"The path {path!r} has a control character. Rename it.")
        size = config.handoff.quota or min(VOLUME_OVER_DEFAULT_QUOTA * LARGEST_DEFAULT_QUOTA, machine.ram())
        return cls(config.run_dir, config.server.port or DEFAULT_PORT, int(size * (1 + _HEADROOM)), reads, writes)


def _check_reserved_gpus(config: Config) -> None:
    if not node.volume() or config.run.device == "cpu":
        return
    for key, service, listed in (("server", "SERVER", config.server.gpus), ("train", "TRAINER", config.train.gpus)):
        if (reserved := node.gpu_list(service)) and reserved != listed:
            raise BadInput(f"{key}.gpus can't change what Docker reserves. Set {service}_GPUS instead.")


def _on_the_host(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if not (node.volume() and any(map(path.is_relative_to, _CONTAINER_FOLDERS)))]


def _inputs(config: Config) -> Iterator[Path]:
    yield from map(node.place, filter(None, (config.target.model, config.drafter.init, *config.bench.drafters)))
    if template := template_file(config.target.chat_template):
        yield node.place(template)
    entries = (*config.data.files, *config.data.validation_files, *(config.data.replay_files or ()))
    for name in filter(None, (*(as_source(entry).path for entry in entries), *config.bench.prompts)):
        if not name.startswith(node.SAMPLE_PREFIX):
            yield (path := node.place(name))
            if glob.has_magic(name):  # A pattern needs the folder that it searches.
                yield next(folder for folder in path.parents if not glob.has_magic(str(folder)))
