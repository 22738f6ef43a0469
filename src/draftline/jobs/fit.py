"""Says whether a job fits in its GPUs' memory, by the estimates of `jobs.memory`."""

from collections.abc import Iterator

from draftline.jobs import memory, prefix_cache
from draftline.jobs.finding import Finding, gib, judge
from draftline.jobs.job import Job
from draftline.jobs.kv_cache import kv_bytes

_SHORT_TURN_BYTES = 256 * 2**30  # A large target fills this many bytes in minutes, and takes as long to start.


def memory_findings(job: Job, server_gpu: int | None, trainer_gpu: int, shared: bool) -> Iterator[Finding]:
    """Takes the bytes of each service's smallest GPU. The server has none if it runs elsewhere."""
    take_turns, vllm, taken = job.server.take_turns, job.server.engine == "vllm", 0.0
    if server_gpu:
        needed, room = memory.server_needs(job), server_gpu * memory.server_share(job)
        cache_bytes = kv_bytes(job) if vllm else prefix_cache.device_bytes(job)
        cache = f", {gib(cache_bytes)} of KV cache for data.max_tokens" if cache_bytes else ""
        weights = gib(memory.weight_bytes(job))
        yield judge(
            needed <= room,
            f"The server needs about {gib(needed)} of {gib(room)} on each GPU: {weights} of weights{cache}.",
            "Give the server more GPUs, use the target's FP8 checkpoint, or lower data.max_tokens."
            + " For long documents, server.engine=transformers needs less." * (vllm and job.has_long_documents),
        )
        fills_its_room = vllm and not memory.fixed_cache_bytes(job)
        taken = (room if fills_its_room else needed) if shared else 0
    left = max(0, trainer_gpu - taken)
    needed, room = memory.trainer_bytes(job), trainer_gpu if take_turns else left
    yield judge(
        needed <= room,
        f"The trainer needs about {gib(needed)} of {gib(room)} on each GPU.",
        "Lower train.pack_anchors, which leaves the update as it is, or give the trainer more GPUs."
        + " Or set server.take_turns=true." * (shared and not take_turns),
    )
    if not take_turns:
        return
    if needed := memory.comparison_bytes(job):
        yield judge(
            needed <= left,
            f"The compare stage needs about {gib(needed)} of the {gib(left)} that the server leaves.",
            "Lower train.pack_anchors to under 256, lower data.max_tokens, or use the target's FP8 checkpoint.",
        )
    yield judge(
        job.handoff.quota >= _SHORT_TURN_BYTES,
        f"The services take turns, and both start again after at most {gib(job.handoff.quota)} of states.",
        "For fewer starts, put handoff.dir on a fast disk, and raise handoff.quota to 1TiB or so.",
        fatal=False,
    )
