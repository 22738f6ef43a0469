"""A run from start to end: its stages, in their order."""

from draftline.config import Config
from draftline.hidden_states.sources import LaunchMode, StateSource, choose_source
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.launch.cluster import Cluster
from draftline.launch.context import TEXT_ONLY, open_context, temporary_context
from draftline.launch.train import train
from draftline.runs.heartbeat import gpu_labels, heartbeat
from draftline.runs.status import State


def launch(job: Job, placement: Placement, serving: LaunchMode, cluster: Cluster | None = None) -> None:
    """Runs a job that `admit` has passed."""
    config, source = job.config, choose_source(job.config, serving)(job, placement.server)
    gpus = _gpus_to_watch(job, placement, source, in_cluster=cluster is not None)
    gauges = heartbeat(job.folder.gauges("trainer"), gpus, config.handoff.dir, config.handoff.quota)
    with open_context(job, source) as context, gauges:
        job.folder.status.update(shared_device=placement.shared or (config.run.device == "cpu" and source.is_local))
        context.display.banner()
        source.start()  # It loads while the data is prepared.
        train(context, placement.trainer, cluster)
        job.folder.status.update(state=State.DONE, activity="done")
        context.display.result()


def prepare_only(config: Config) -> None:
    """This is `draftline prepare`. It leaves the run's folder alone, and starts a server only to regenerate."""
    config = config.with_values(TEXT_ONLY)
    with temporary_context(config, needs_server=config.data.regenerate) as context:
        corpus, _ = context.prepare()
        context.display.say(f"Prepared in {corpus.folder}")


def _gpus_to_watch(job: Job, placement: Placement, source: StateSource, in_cluster: bool) -> dict[str, str]:
    """The stack's server and a cluster's other ranks watch their own GPUs."""
    if not source.is_child:
        return gpu_labels("trainer", placement.trainer[:1] if in_cluster else placement.trainer, job.config.train.gpus)
    role = "shared" if placement.shared else "trainer"
    return gpu_labels("server", placement.server) | gpu_labels(role, placement.trainer)
