"""What a config needs of the host, for scripts/stack.sh, which has no YAML parser. It reads no other file."""

import glob
from collections.abc import Iterator

from draftline.config import Config
from draftline.errors import BadInput
from draftline.jobs.job import DEFAULT_PORT, LARGEST_DEFAULT_QUOTA
from draftline.system import machine, node

_SPARE = 1 / 32  # of the volume, for pages that are partly filled and files on their way out


def print_needs(config: Config) -> None:
    """Lines of `KIND VALUE`: the run's folder, its port, the volume's size, and paths to `read` and to `write`."""
    for kind, value in list(_needs(config)):
        if not str(value).isprintable():
            raise BadInput(f"The path {str(value)!r} has a control character. Rename it.")
        print(kind, value)


def _needs(config: Config) -> Iterator[tuple[str, object]]:
    for key, service, listed in (("server", "SERVER", config.server.gpus), ("train", "TRAINER", config.train.gpus)):
        if node.volume() and (reserved := node.gpu_list(service)) and reserved != listed:
            raise BadInput(f"{key}.gpus can't change what Docker reserves. Set {service}_GPUS instead.")
    yield "run", config.run_dir
    yield "port", config.server.port or DEFAULT_PORT
    # With no quota given, a run takes half of its volume.
    quota = config.handoff.quota or min(2 * LARGEST_DEFAULT_QUOTA, machine.ram())
    yield "volume", int(quota * (1 + _SPARE))
    yield "read", node.place(config.target.model)  # a Hub name is no path on the host, and is passed over
    for name in filter(None, (config.drafter.init, *config.bench.drafters)):
        yield "read", node.place(name)
    for name in filter(None, (*(source.path for source in config.data.sources), *config.bench.prompts)):
        if not name.startswith(node.SAMPLE_PREFIX):
            yield "read", (path := node.place(name))
            if glob.has_magic(name):  # the folder in which it looks
                yield "read", next(folder for folder in path.parents if not glob.has_magic(str(folder)))
    for folder in (config.run_dir, config.data.cache_dir, config.handoff.dir, config.handoff.offline):
        if folder:
            yield "write", node.place(folder)
