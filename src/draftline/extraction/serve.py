"""`draftline serve` runs the hidden-state server. Both of its engines use vLLM's protocol."""

import os

from draftline.config import Config
from draftline.extraction.replicas import serve_replicas
from draftline.jobs import preflight
from draftline.jobs.placement import Placement, environment
from draftline.jobs.resolve import resolve
from draftline.system import machine, node
from draftline.system.storage import make_folder

# The server's output goes to logs, which are harder to read with progress bars and colours.
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "NO_COLOR": "1"}


def serve(config: Config) -> None:
    """Serves until interrupted. It needs neither the data nor the run's folder."""
    placement = Placement.of(config, together=False)
    preflight.check_server_machine(config, placement)
    os.environ.update(_QUIET | dict(os.environ) | environment(placement.server) | config.server.env)
    job = resolve(config, placement)
    preflight.check_engine(job)
    preflight.check_port(job)
    make_folder(job.config.handoff.dir, "handoff.dir")
    if not node.api_key() and not machine.is_loopback(host := job.config.server.host) and not node.volume():
        print(f"Anyone who can reach {host} can use this server. Export VLLM_API_KEY on both sides to stop that.")
    if job.config.server.replicas > 1:
        serve_replicas(job, placement.server)
    elif job.config.server.engine == "vllm":
        from draftline.extraction.vllm_engine import serve_vllm

        serve_vllm(job)
    else:
        if job.config.run.device == "cpu":
            machine.reuse_freed_memory()
            # Threads that spin while they wait make decoding several times slower if other work shares the cores.
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch reads this when it is imported.
        from draftline.extraction.app import serve_transformers

        serve_transformers(job)
