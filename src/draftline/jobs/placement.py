"""Which GPUs each service gets."""

from dataclasses import dataclass
from typing import Self

from draftline.config import Config
from draftline.system import machine


@dataclass(frozen=True)
class Placement:
    """GPUs as CUDA_VISIBLE_DEVICES names them. Both lists are empty on a CPU, and the server's if the run has none."""

    server: tuple[str, ...]
    trainer: tuple[str, ...]
    shared: bool = False

    @classmethod
    def of(cls, config: Config, together: bool) -> Self:
        """Where the config lists none: a service alone gets every GPU. Together, the server gets the first
        and the trainer the rest, and a lone GPU is shared."""
        gpus = _usable(config)
        if not gpus:
            return cls((), ())
        server, trainer = (tuple(map(str, listed or ())) for listed in (config.server.gpus, config.train.gpus))
        if together and len(gpus) > 1:
            server = server or tuple(gpu for gpu in gpus if gpu not in trainer)[: config.server.size]
            trainer = trainer or tuple(gpu for gpu in gpus if gpu not in server)
        else:
            server, trainer = server or gpus, trainer or gpus
        return cls(server, trainer, shared=together and bool({*server} & {*trainer}))

    @classmethod
    def in_container(cls, config: Config) -> Self:
        """A container sees only its own service's GPUs, numbered from 0."""
        gpus = _usable(config)
        return cls(gpus, gpus, shared=bool(gpus and {*(config.server.gpus or ())} & {*(config.train.gpus or ())}))


def environment(gpus: tuple[str, ...]) -> dict[str, str]:
    """Shows a process these GPUs alone. CUDA would otherwise number them by speed, unlike nvidia-smi."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def _usable(config: Config) -> tuple[str, ...]:
    return () if config.run.device == "cpu" else machine.visible_gpus()
