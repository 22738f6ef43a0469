"""A run from start to end: the folders, the data, the server and the workers."""

from draftline.config import Config
from draftline.hidden_states.sources import NoServer, OwnServer, PairedServer, Server
from draftline.jobs.job import Job
from draftline.jobs.placement import Placement
from draftline.launch.admission import LaunchMode
from draftline.launch.cluster import Cluster
from draftline.launch.context import FOR_TEXT_ALONE, open_context, temporary_context
from draftline.runs.heartbeat import gpu_labels, heartbeat


def launch(job: Job, placement: Placement, serving: LaunchMode, cluster: Cluster | None = None) -> None:
    """Runs a job that `admit` has passed."""
    config, server = job.config, _server_for(job, placement, serving)
    gpus = _gpus_to_watch(job, placement, server, in_cluster=cluster is not None)
    gauges = heartbeat(job.folder.gauges("trainer"), gpus, config.handoff.dir, config.handoff.quota)
    shared_device = placement.shared or (config.run.device == "cpu" and config.has_own_server)
    with open_context(job, server) as launcher, gauges:
        job.folder.status.update(shared_device=shared_device)
        launcher.display.banner()
        launcher.server.start()  # it loads while the data is prepared
        launcher.train(placement.trainer, cluster)
        launcher.display.result()


def _server_for(job: Job, placement: Placement, serving: LaunchMode) -> Server:
    if job.config.handoff.offline:
        return NoServer(job)
    if serving == "foreign" or job.config.server.urls:
        return Server(job)
    return OwnServer(job, placement.server) if serving == "own" else PairedServer(job)


def _gpus_to_watch(job: Job, placement: Placement, server: Server, in_cluster: bool) -> dict[str, str]:
    """The stack's server and a cluster's other ranks watch their own."""
    if not isinstance(server, OwnServer):
        return gpu_labels("trainer", placement.trainer[:1] if in_cluster else placement.trainer, job.config.train.gpus)
    return gpu_labels("server", placement.server) | gpu_labels(
        "shared" if placement.shared else "trainer", placement.trainer
    )


def prepare_only(config: Config) -> None:
    """`draftline prepare`. It leaves the run's folder alone, and starts a server only to regenerate."""
    config = config.with_values(FOR_TEXT_ALONE)
    with temporary_context(config, needs_server=config.data.regenerate) as launcher:
        corpus, _ = launcher.prepare()
        launcher.display.say(f"Prepared in {corpus.folder}")
