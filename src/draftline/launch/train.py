"""The training stage, as the launcher sees it: it finds the checkpoint to resume, and then runs the workers."""

from draftline.data.corpus import Corpus
from draftline.errors import RunFailed
from draftline.jobs import resume
from draftline.launch.cluster import Cluster
from draftline.launch.context import StageContext
from draftline.launch.trackers import trackers
from draftline.launch.workers import run_workers
from draftline.runs.status import Phase, State
from draftline.train.args import WorkerArgs
from draftline.train.plan import DataPlan


def train(context: StageContext, gpus: tuple[str, ...], cluster: Cluster | None = None) -> None:
    job, folder, display = context.job, context.job.folder, context.display
    corpus, report = context.prepare()
    plan = _plan(context, corpus)
    done = _rewind_to_checkpoint(context, report.fingerprint)
    display.say(
        f"{len(plan.split.training):,} documents to train on in {plan.steps:,} steps, and "
        f"{len(plan.split.validation):,} held out." + (f" Resuming after step {done:,}." if done else "")
    )
    context.await_server(or_some=True)
    folder.status.update(state=State.SERVER_READY, activity="starting the workers", step=done, steps=plan.steps)
    args = WorkerArgs(job=job, corpus=str(corpus.folder), data_fingerprint=report.fingerprint, done=done)
    with trackers(job, done):
        if cluster:
            _run_on_cluster(context, cluster, args, gpus)
        else:
            run_workers(args, gpus, context.tick, display.say)
    if (status := folder.status.read()).phase != Phase.FINISHED:
        raise KeyboardInterrupt  # One worker was signalled, and so they all stopped.
    display.show(status)


def _plan(context: StageContext, corpus: Corpus) -> DataPlan:
    plan = DataPlan(context.job, corpus)
    plan.check_quota()
    context.source.check_documents((corpus[index].input_ids for index in range(len(corpus))), context.display.say)
    if plan.passes > context.job.config.train.passes:
        context.display.say(f"Taking {plan.passes} passes over each document, to reach train.min_steps.")
    return plan


def _rewind_to_checkpoint(context: StageContext, data_fingerprint: str) -> int:
    """Returns the step of the last whole checkpoint, or 0 if there is none."""
    job, folder = context.job, context.job.folder
    context.report("checking the checkpoints")
    if checkpoint := resume.last_whole_checkpoint(folder, context.display.say):
        resume.check_settings(job, checkpoint)
        resume.check_data(job, checkpoint, data_fingerprint)
        # A checkpoint has no checksums only if its release also counted sliding windows from the anchor.
        if any(job.config.drafter.windows) and not checkpoint.checksums:
            context.display.say(
                "This run counted its windows from the anchor. It now counts from each slot, as vLLM does."
            )
    folder.write_config(job.config, data_fingerprint)
    folder.metrics.rewind(done := checkpoint.step if checkpoint else 0)
    return done


def _run_on_cluster(context: StageContext, cluster: Cluster, args: WorkerArgs, gpus: tuple[str, ...]) -> None:
    def tick() -> None:
        cluster.check_others()
        context.tick()

    try:
        run_workers(cluster.lead(args), gpus, tick, context.display.say)
    except RunFailed:
        cluster.check_others(wait_seconds=1)  # Our worker may only have lost a peer that died on another node.
        raise
