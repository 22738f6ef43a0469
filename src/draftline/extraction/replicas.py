"""Runs several independent servers on one machine. Each has its own GPUs and port."""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

from draftline.hidden_states.client import Client
from draftline.hidden_states.sources import hang_report
from draftline.jobs import placement
from draftline.jobs.job import Job
from draftline.system import node
from draftline.system.processes import Child, Service


def serve_replicas(job: Job, gpus: tuple[str, ...]) -> None:
    """Serves until it is interrupted, a replica fails to start, or all replicas have ended and will not restart.

    The replicas write to this process's output.
    """
    size, say = job.server.tensor_parallel, partial(print, flush=True)
    services: list[Service] = []
    with tempfile.TemporaryDirectory(prefix="draftline-") as scratch:
        try:
            for index, port in enumerate(job.ports):
                replica_gpus = gpus[index * size : (index + 1) * size]
                # Two vLLMs that compile at once would write the same files.
                cache = Path(os.environ.get("VLLM_CACHE_ROOT", "~/.cache/vllm"), f"replica-{index}").expanduser()
                env = node.without_settings(os.environ) | placement.environment(replica_gpus)
                env["VLLM_CACHE_ROOT"] = str(cache)
                if volume := node.volume():  # By this, a replica knows that it is inside the stack.
                    env["DRAFTLINE_VOLUME"] = str(volume)
                replica = job.with_values({"server.replicas": 1, "server.port": port})
                replica.write(file := Path(scratch, f"{port}.json"))
                command = ["draftline.extraction.serve", str(file)]
                start, client = partial(Child, f"The server on port {port}", command, env), Client(job.own_url(port), 5)
                report = hang_report(job, port)
                services.append(Service(start, client.is_ready, job.server.restarts, say, report))
            while True:
                for service in [service for service in services if service.has_ended()]:
                    if not service.has_served or len(services) == 1:
                        raise service.child.failure()
                    say(f"{service.child.ending} The others go on.")
                    service.child.stop(grace_seconds=0)
                    services.remove(service)
                time.sleep(0.2)
        finally:
            for service in services:  # All are asked first, so that they shut down in parallel.
                service.child.ask_to_stop()
            for service in services:
                service.child.stop(grace_seconds=18)
