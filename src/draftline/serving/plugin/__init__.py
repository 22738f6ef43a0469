"""Runs inside stock vLLM, where it records the traffic, swaps the drafter, and reports the live acceptance.

This code runs in other people's production servers. So it imports only vLLM's own dependencies, and nothing else of
draftline's but `draftline.recorded`.
"""

import os

NAME = "draftline"


def extend_workers() -> None:
    """vLLM calls this in each of its processes, even where nobody has asked for the plugin."""
    if NAME in os.environ.get("VLLM_PLUGINS", "").split(","):
        from vllm.v1.worker.worker_base import WorkerBase

        from draftline.serving.plugin import worker

        for method in worker.METHODS:
            setattr(WorkerBase, method.__name__, method)
