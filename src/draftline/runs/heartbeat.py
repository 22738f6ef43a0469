"""Writes a service's heartbeat, which has readings of its GPUs and the volume, to the run's folder.

Each service takes its own readings, because a container has its own GPUs and mounts, which others may not see.
"""

import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pynvml

from draftline.runs.gauges import Gauges, GpuReading
from draftline.system import machine
from draftline.system.storage import write_atomically

BEAT_SECONDS = 2


@contextmanager
def heartbeat(
    file: Path,
    gpus: Mapping[str, str],  # labels, by the GPUs' names in CUDA_VISIBLE_DEVICES
    volume: Path | None = None,
    quota: int | None = None,
) -> Iterator[None]:
    stopped = threading.Event()

    def beat() -> None:
        with ExitStack() as stack:
            with suppress(pynvml.NVMLError):
                stack.enter_context(machine.nvml())
            while not stopped.is_set():
                readings = [reading for gpu, label in gpus.items() if (reading := _read_gpu(gpu, label))]
                used = _bytes_in(volume) if volume else None
                gauges = Gauges(
                    time=time.time(), host=socket.gethostname(), gpus=readings, volume_bytes=used, quota_bytes=quota
                )
                with suppress(OSError):  # The next beat tries again, and the run itself reports a bad disk.
                    file.parent.mkdir(exist_ok=True)
                    write_atomically(file, gauges.model_dump_json(), sync=False)
                stopped.wait(BEAT_SECONDS)

    (thread := threading.Thread(target=beat, name="heartbeat", daemon=True)).start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(BEAT_SECONDS)


def gpu_labels(role: str, visible: tuple[str, ...], listed: tuple[int, ...] | None = None) -> dict[str, str]:
    """Returns a label for each visible GPU, with the host's number for it where that is known.

    A container numbers its GPUs from 0, while the config lists them by the host's numbers.
    """
    numbers = (
        sorted(listed) if listed and len(listed) == len(visible) and {*map(str, listed)} != {*visible} else visible
    )
    return {gpu: f"{number} ({role})" for gpu, number in zip(visible, numbers, strict=True)}


def _read_gpu(gpu: str, label: str) -> GpuReading | None:
    with suppress(pynvml.NVMLError):
        handle, load = machine.gpu_handle(gpu), None
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        with suppress(pynvml.NVMLError):  # A MIG slice does not report its load.
            load = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        name = pynvml.nvmlDeviceGetName(handle)
        return GpuReading(
            label=label, name=name, used_bytes=memory.used, total_bytes=memory.used + memory.free, load=load
        )
    return None


def _bytes_in(volume: Path) -> int:
    total = 0
    for path in volume.glob("*.safetensors"):
        with suppress(OSError):  # The file may have just been deleted, which NFS reports as a stale handle.
            total += path.stat().st_size
    return total
