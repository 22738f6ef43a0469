"""Runs the hidden-state server, for `draftline serve` or as a run's child. Both engines use vLLM's protocol."""

import os
import sys
from pathlib import Path

from draftline.config import Config
from draftline.data.length import with_length_if_here
from draftline.extraction.replicas import serve_replicas
from draftline.jobs import preflight
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement, environment
from draftline.jobs.resolve import resolve
from draftline.system import machine, node
from draftline.system.command import run_command
from draftline.system.stopping import until_stopped
from draftline.system.storage import make_folder

# The server's output goes to logs, which are harder to read with progress bars and colours.
_QUIET = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "NO_COLOR": "1"}


def serve(config: Config) -> None:
    """Serves until interrupted. It needs no run's folder. If the data is here, data.max_tokens follows it."""
    placement = Placement.of(config, together=False)
    preflight.check_server_machine(config, placement)
    os.environ.update(config.server.env)  # It may say how to reach the target.
    serve_job(resolve(with_length_if_here(config), placement), placement.server)


def serve_job(job: Job, gpus: tuple[str, ...]) -> None:
    os.environ.update(_QUIET | dict(os.environ) | environment(gpus) | job.server.env)
    preflight.check_server_size(job.server.replicas, job.server.tensor_parallel, gpus)
    preflight.check_engine(job)
    preflight.check_port(job)
    make_folder(job.handoff.dir, "handoff.dir", private=True)
    if not node.api_key() and not machine.is_loopback(host := job.server.host) and not node.volume():
        print(f"Anyone who can reach {host} can use this server. Export VLLM_API_KEY on both sides to stop that.")
    if job.server.replicas > 1:
        serve_replicas(job, gpus)
    elif job.server.engine == "vllm":
        from draftline.extraction.vllm_engine import serve_vllm

        serve_vllm(job)
    else:
        if job.run.device == "cpu":
            machine.reuse_freed_memory()
            # Threads that spin while they wait make decoding several times slower if other work shares the cores.
            os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch reads this when it is imported.
        elif job.has_long_documents:  # A cache that grows in pieces would otherwise fragment the GPU's memory.
            os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        from draftline.extraction.app import serve_transformers

        serve_transformers(job)


def main(job_file: Path) -> None:
    """The parent has shown this process only the server's GPUs."""
    with until_stopped():
        job = Job.read(job_file)
        serve_job(job, machine.visible_gpus() if job.run.device == "cuda" else ())


if __name__ == "__main__":
    run_command(lambda: main(Path(sys.argv[1])))
