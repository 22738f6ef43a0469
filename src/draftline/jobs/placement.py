"""Decides which GPUs each service gets."""

from dataclasses import dataclass
from typing import Self

from draftline.config import Config
from draftline.system import machine


@dataclass(frozen=True)
class Placement:
    """Holds each service's GPUs, named as in CUDA_VISIBLE_DEVICES.

    Both lists are empty on a CPU. The server's list is also empty if the run has no server on this machine.
    """

    server: tuple[str, ...]
    trainer: tuple[str, ...]
    shared: bool = False
    gpu_bytes: int | None = None  # the memory of the server's smallest GPU, if it is known

    @classmethod
    def of(cls, config: Config, together: bool) -> Self:
        """Uses the GPUs that the config lists, and chooses them for a service that has none listed.

        A service that runs alone gets every GPU. When both run together, the server gets the first GPUs and the trainer
        gets the rest. If there is only one GPU, they share it.
        """
        gpus = usable_gpus(config)
        if not gpus:
            return cls((), ())
        server, trainer = (tuple(map(str, listed or ())) for listed in (config.server.gpus, config.train.gpus))
        if together and len(gpus) > 1:
            server = server or tuple(gpu for gpu in gpus if gpu not in trainer)[: config.server.size]
            trainer = trainer or tuple(gpu for gpu in gpus if gpu not in server)
        else:
            server, trainer = server or gpus, trainer or gpus
        return cls(server, trainer, together and bool({*server} & {*trainer}), machine.gpu_memory(server))

    @classmethod
    def in_container(cls, config: Config) -> Self:
        """A container sees only its own service's GPUs, numbered from 0."""
        gpus = usable_gpus(config)
        shared = bool(gpus and {*(config.server.gpus or ())} & {*(config.train.gpus or ())})
        return cls(gpus, gpus, shared, machine.gpu_memory(gpus))


def environment(gpus: tuple[str, ...]) -> dict[str, str]:
    """Returns the variables that show a process only these GPUs.

    The order is set too, because CUDA would otherwise number the GPUs by speed, and nvidia-smi does not.
    """
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpus), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def usable_gpus(config: Config) -> tuple[str, ...]:
    return () if config.run.device == "cpu" else machine.visible_gpus()
