"""Finds this machine's GPUs, cores, memory, disks and network addresses, without importing torch."""

import ctypes
import errno
import ipaddress
import os
import platform
import secrets
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import pynvml

from draftline.errors import BadInput
from draftline.system.known_failures import explain

IDLE_GPU_BYTES = 2**30  # the memory that a display or a monitoring tool may use
_PORTS = range(20_000, 30_000)  # By default, Linux gives outgoing connections the ports from 32,768 on.
_GPUS_OUT_OF_REACH = (pynvml.NVML_ERROR_UNKNOWN, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)


def local_url(host: str, port: int) -> str:
    """Returns the URL at which this machine reaches a server that listens on that host and port."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def installed(package: str) -> str | None:
    """Returns a package's version, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


@contextmanager
def nvml() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def gpu_handle(gpu: str) -> Any:
    """Returns NVML's handle for a GPU that is named as in CUDA_VISIBLE_DEVICES."""
    return pynvml.nvmlDeviceGetHandleByIndex(int(gpu)) if gpu.isdigit() else pynvml.nvmlDeviceGetHandleByUUID(gpu)


def visible_gpus() -> tuple[str, ...]:
    """Returns the GPUs that torch could use here, named as in CUDA_VISIBLE_DEVICES.

    If the machine has GPUs that are out of reach, this raises an error, so that no job moves to the CPU by itself.
    """
    if (installed("torch") or "").endswith("+cpu"):
        return ()
    try:
        with nvml():
            count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value in _GPUS_OUT_OF_REACH:
            raise explain(BadInput(f"Failed to initialize NVML: {error}")) from error
        return ()
    present = list(map(str, range(count)))
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(present)).replace(" ", "").split(",")
    return tuple(gpu for gpu in chosen if gpu in present or gpu.startswith(("GPU-", "MIG-")))


def gpu_memory(gpus: Iterable[str]) -> int | None:
    """Returns the bytes of the smallest of these GPUs, less what the driver reserves, or None if NVML can't tell."""
    return min((reading.used + reading.free for reading in memory_readings(gpus).values()), default=None)


def memory_readings(gpus: Iterable[str]) -> dict[str, Any]:
    """Returns NVML's `used` and `free` bytes for each of these GPUs, or for none if NVML can't tell."""
    try:
        with nvml():
            return {gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu_handle(gpu), version=pynvml.nvmlMemory_v2) for gpu in gpus}
    except pynvml.NVMLError:
        return {}


def gpu_name(gpu: str) -> str:
    with nvml():
        return pynvml.nvmlDeviceGetName(gpu_handle(gpu))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def reuse_freed_memory() -> None:
    """Tells glibc to keep large freed blocks and to reuse them.

    Otherwise it maps new memory for each large tensor, and on a CPU the page faults can cost as much as the arithmetic.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)


def ram() -> int:
    """Returns the machine's RAM in bytes, or this container's limit if that is less."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def capacity(folder: Path) -> int:
    """Returns the size in bytes of the file system that holds a folder. The folder does not have to exist yet."""
    return psutil.disk_usage(str(nearest_existing(folder))).total


def nearest_existing(path: Path) -> Path:
    return next(candidate for candidate in (path, *path.parents) if candidate.exists())


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def interface_towards(host: str) -> str | None:
    """Returns the network interface through which this machine would reach a host, or None if that is loopback.

    No packet is sent.
    """
    with suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            local_address = probe.getsockname()[0]
        for name, addresses in psutil.net_if_addrs().items():
            if not is_loopback(local_address) and local_address in (entry.address for entry in addresses):
                return name
    return None


def free_port(in_a_row: int = 1) -> int:
    """Returns the first of `in_a_row` consecutive free ports.

    The kernel is not asked for one. Until the server listens there, it could give that port to any outgoing connection.
    """
    while True:
        first = secrets.choice(_PORTS[:-in_a_row])
        try:
            for port in range(first, first + in_a_row):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
        else:
            return first
