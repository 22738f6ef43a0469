"""Turns a config into a checked job that is ready to start. This takes seconds, and no model is loaded."""

from draftline.config import Config
from draftline.config.schema import as_source
from draftline.data.rows import check_sources
from draftline.drafter.formats import format_for
from draftline.errors import BadInput
from draftline.hidden_states.sources import LaunchMode, choose_source
from draftline.jobs import preflight, resume
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.jobs.resolve import resolve
from draftline.launch import cluster


def admit(config: Config, serving: LaunchMode) -> tuple[Job, Placement]:
    requested_workers = config.train.workers
    if cluster.is_launched():
        # torchrun or DeepSpeed's launcher has already chosen the workers and the GPUs.
        config = config.with_values({"train.workers": 1, "train.gpus": None})
    source = choose_source(config, serving)
    placement = source.place(config, serving)
    check_sources(config.data.sources)
    if other_files := (*config.data.validation_files, *(config.data.replay_files or ())):
        check_sources(list(map(as_source, other_files)))
    config = source.check_machine(config, placement)
    preflight.check_trainer_machine(config, placement)
    job = resolve(config, placement)
    if cluster.is_launched():
        job = _for_the_cluster(job, requested_workers, serving)
    source(job).check_job()
    preflight.check_trainer(job)
    format_for(job.spec, job.target)
    if checkpoint := job.folder.latest_checkpoint():
        resume.check_settings(job, checkpoint)
    return job, placement


def _for_the_cluster(job: Job, workers: int | None, serving: LaunchMode) -> Job:
    if serving != "foreign":
        raise BadInput(
            "Under torchrun or DeepSpeed's launcher, use `draftline train`, and start the servers separately."
        )
    if workers not in (None, cluster.world_size()):
        raise BadInput(f"train.workers is {workers}, and {cluster.world_size()} were launched. Set it to null.")
    return job.with_values({"train.workers": cluster.world_size()})
