"""Turns a config into a checked job that is ready to start. No model is loaded."""

import os

from draftline.config import Config
from draftline.data.inputs import Reader
from draftline.data.length import with_length, with_length_if_here
from draftline.drafter.formats import format_for
from draftline.errors import BadInput
from draftline.hidden_states.sources import LaunchMode, choose_source
from draftline.jobs import preflight, resume
from draftline.jobs.defaults import cache_dir
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement, usable_gpus
from draftline.jobs.resolve import resolve
from draftline.launch import cluster
from draftline.system.storage import make_folder


def admit(config: Config, serving: LaunchMode, reader: Reader | None = None) -> tuple[Job, Placement]:
    """A caller that goes on to start the job gives the `reader` that it will use. Only that downloads data."""
    requested_workers = config.train.workers
    if cluster.is_launched():
        # torchrun or DeepSpeed's launcher has already chosen the workers and the GPUs.
        config = config.with_values({"train.workers": 1, "train.gpus": None})
    source = choose_source(config, serving)
    placement = source.place(config, serving)
    (checker := reader or Reader(config)).check()
    config = source.check_machine(config, placement)
    preflight.check_trainer_machine(config, placement)
    gpus = placement if serving == "paired" else None  # A container can't see how the machine's GPUs are divided.
    job = resolve(with_length(config, reader, gpus) if reader else with_length_if_here(config, gpus), placement)
    checker.check_replay(job)
    if cluster.is_launched():
        job = _for_the_cluster(job, requested_workers, serving)
    source(job).check_job()
    preflight.check_trainer(job)
    format_for(job.spec, job.target)
    if checkpoint := job.folder.latest_checkpoint():
        resume.check_settings(job, checkpoint)
    return job, placement


def keep_kernels(config: Config) -> None:
    """torch keeps compiled kernels in /tmp, which a reboot empties. Call this before torch sets the variable."""
    if usable_gpus(config) and "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        make_folder(folder := cache_dir(config), "data.cache_dir", private=True)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "kernels")


def _for_the_cluster(job: Job, workers: int | None, serving: LaunchMode) -> Job:
    if serving != "foreign":
        raise BadInput(
            "Under torchrun or DeepSpeed's launcher, use `draftline train`, and start the servers separately."
        )
    if workers not in (None, cluster.world_size()):
        raise BadInput(f"train.workers is {workers}, and {cluster.world_size()} were launched. Set it to null.")
    return job.with_values({"train.workers": cluster.world_size()})
