"""Each service's heartbeat: what it reads off its GPUs and the volume, kept in the run's folder.

The service takes the readings, as only it may see them: a container has its own GPUs and mounts.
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
    over = threading.Event()

    def beat() -> None:
        with ExitStack() as stack:
            with suppress(pynvml.NVMLError):
                stack.enter_context(machine.nvml())
            while not over.is_set():
                readings = [its for gpu, label in gpus.items() if (its := _read_gpu(gpu, label))]
                held = _bytes_in(volume) if volume else None
                gauges = Gauges(
                    time=time.time(), host=socket.gethostname(), gpus=readings, volume_bytes=held, quota_bytes=quota
                )
                with suppress(OSError):  # a full disk is for the run to report
                    file.parent.mkdir(exist_ok=True)
                    write_atomically(file, gauges.model_dump_json())
                over.wait(BEAT_SECONDS)

    (thread := threading.Thread(target=beat, name="heartbeat", daemon=True)).start()
    try:
        yield
    finally:
        over.set()
        thread.join(BEAT_SECONDS)


def gpu_labels(role: str, visible: tuple[str, ...], listed: tuple[int, ...] | None = None) -> dict[str, str]:
    """A container numbers its GPUs from 0, and the config has the host's numbers for them."""
    numbers = (
        sorted(listed) if listed and len(listed) == len(visible) and {*map(str, listed)} != {*visible} else visible
    )
    return {gpu: f"{number} ({role})" for gpu, number in zip(visible, numbers, strict=True)}


def _read_gpu(gpu: str, label: str) -> GpuReading | None:
    with suppress(pynvml.NVMLError):
        handle, load = machine.gpu_handle(gpu), None
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2)
        with suppress(pynvml.NVMLError):  # a MIG slice doesn't say
            load = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
        name = pynvml.nvmlDeviceGetName(handle)
        return GpuReading(
            label=label, name=name, used_bytes=memory.used, total_bytes=memory.used + memory.free, load=load
        )
    return None


def _bytes_in(volume: Path) -> int:
    total = 0
    for path in volume.glob("*.safetensors"):
        with suppress(OSError):  # it has just been deleted
            total += path.stat().st_size
    return total
