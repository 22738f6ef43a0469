"""Recognises known error messages of other libraries, and explains their cause and what to do."""

import re
from dataclasses import dataclass

from draftline.errors import DraftlineError, Killed, NotReady


@dataclass(frozen=True)
class Failure:
    pattern: str  # It matches another program's words, and never our own.
    cause: str
    remedy: str
    kind: type[DraftlineError] = DraftlineError  # The entry applies only to errors of this class.


# One failure often causes others, so root causes are listed first. A broken pipe can follow any of them, so it is last.
KNOWN = (
    Failure(
        r"Hybrid KV cache manager is disabled|failed to convert the KV cache specs",
        "This vLLM can't return the hidden states of a hybrid model.",
        "Use the pinned vLLM (`make build`, or `make setup-vllm`), and keep --disable-hybrid-kv-cache-manager out "
        "of server.extra_args. Or set server.engine=transformers.",
    ),
    Failure(
        r"GatedRepoError|trying to access a gated repo|Cannot access gated repo",
        "The model is gated, and the Hub refused access with this token.",
        "Accept the model's terms on its Hub page, and set HF_TOKEN, in .env or in the environment.",
    ),
    Failure(
        r"contains custom code which must be executed",
        "The model includes its own Python code, which runs only if you allow it.",
        "Read that code. If you trust it, set target.trust_remote_code=true, or give --trust-remote-code.",
    ),
    Failure(
        r"No space left on device|Disk quota exceeded|Not enough free disk space",
        "A disk or the shared volume is full.",
        "Free space where the path below points, or move RUNS_DIR, MODEL_CACHE or handoff.dir. "
        "`draftline doctor` says how much each needs.",
    ),
    Failure(
        r"Too many open files",
        "A process has reached its limit of open files.",
        "Raise the hard limit that `ulimit -Hn` shows. Docker calls it `ulimits.nofile`, and systemd `LimitNOFILE`.",
    ),
    Failure(
        r"Driver/library version mismatch|NVML/RM version mismatch|unsupported display driver / cuda driver",
        "NVIDIA's driver has been upgraded, and the kernel still runs the earlier version.",
        "Reboot the machine.",
    ),
    Failure(
        r"Failed to initialize NVML: Unknown Error|NVMLError_Unknown|No CUDA GPUs are available|"
        r"no CUDA-capable device is detected",
        "The GPUs are no longer within reach. In a container, that follows a `systemctl daemon-reload` on the host.",
        "Start the container again, as `make train` does. To prevent it, give Docker the cgroup driver `cgroupfs`, "
        "or let it reach the GPUs through CDI. Outside a container, see what `nvidia-smi` says.",
    ),
    Failure(
        r"Free memory on device .* is less than desired",
        "Another process holds memory on the server's GPUs.",
        "`draftline doctor` names it. Stop that process, or choose other GPUs.",
    ),
    Failure(
        r"KV cache is needed, which is larger than|No available memory for the cache blocks",
        "The target's weights leave too little GPU memory for the longest document's states.",
        "Lower data.max_tokens, or give the server more GPUs.",
    ),
    Failure(
        r"OutOfMemoryError|CUDA (error: )?out of memory|CUBLAS_STATUS_ALLOC_FAILED",
        "A GPU ran out of memory.",
        "For a worker, lower train.pack_anchors, which does not change the update. For the server, lower "
        "server.batch_tokens. Or give that side more GPUs.",
    ),
    Failure(
        r"can't allocate memory|Cannot allocate memory|\bMemoryError\b",
        "The machine ran out of RAM.",
        "Lower handoff.quota, or put handoff.dir on a disk.",
    ),
    Failure(
        r"Watchdog caught collective operation timeout|NCCL.*(timed out|[Tt]imeout)\b|"
        r"wait timeout after \d+ms|RPC call to \w+ timed out",
        "The GPUs waited for each other until NCCL timed out.",
        "Set NCCL_P2P_DISABLE=1, in .env or in the environment: peer-to-peer copies hang on some PCIe nodes.",
    ),
    Failure(
        r"(?i:nccl).*$",  # The server's log ends with a line about NCCL.
        "The server's GPUs hung while they were connecting to each other. Waiting longer will not help.",
        "Set NCCL_P2P_DISABLE=1, in .env or in the environment. Or run a server on each GPU, with "
        "server.tensor_parallel=1.",
        NotReady,
    ),
    Failure(
        "",
        "The process was killed. If nobody killed it, the kernel did, because the machine ran out of RAM.",
        "Look for `Out of memory` in `dmesg`. If it is there, lower handoff.quota, or put handoff.dir on a disk.",
        Killed,
    ),
    Failure(
        r"BrokenPipeError|Worker proc \S+ died unexpectedly|EngineDeadError",
        "One of the server's processes died, and the others then failed with a broken pipe.",
        "The first error in the log is the real one. If there is none, look for `Out of memory` in `dmesg`. "
        "Keep --data-parallel-size out of server.extra_args: it has caused this failure when serving hidden states.",
    ),
)


def recognise(output: str, kind: type[DraftlineError] = DraftlineError) -> tuple[Failure, str] | None:
    """Returns the known failure in the output that is closest to the root cause, and the first line that shows it."""
    for failure in KNOWN:
        if issubclass(kind, failure.kind) and (match := re.search(failure.pattern, output)):
            start = output.rfind("\n", 0, match.start()) + 1
            return failure, output[start:].partition("\n")[0]
    return None


def explain(error: DraftlineError) -> DraftlineError:
    """Gives a known failure its cause and remedy, and keeps its message as the details. Others are left as they are."""
    if not (found := recognise(str(error), type(error))) or error.cause == found[0].cause:
        return error
    return error.with_parts(cause=found[0].cause, remedy=found[0].remedy, details=str(error))
