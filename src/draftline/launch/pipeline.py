"""Runs the stages of a run in order."""

import sys
from contextlib import nullcontext

from draftline.config import Config
from draftline.data.inputs import Inputs, Reader
from draftline.data.length import with_length
from draftline.evaluation.verdict import Verdict
from draftline.hidden_states.sources import LaunchMode, StateSource, choose_source
from draftline.jobs.defaults import regenerates
from draftline.jobs.job import Job
from draftline.jobs.layout import text_layout
from draftline.jobs.memory import fixed_cache_bytes
from draftline.jobs.placement import Placement
from draftline.jobs.preflight import check_logits
from draftline.jobs.resolve import resolve
from draftline.jobs.warm_start import is_local_start
from draftline.launch.cluster import Cluster
from draftline.launch.context import TEXT_ONLY, StageContext, on_every_gpu, open_context, temporary_context
from draftline.launch.divergence import recovering_from_divergence
from draftline.launch.finish import best_step, compare_with_start, export_best, planned_deployment
from draftline.launch.prepare import PreparedData, keep_data, prepare_data
from draftline.launch.regenerate import Regenerator
from draftline.launch.restart import Restart, finished_notice
from draftline.launch.summary import summary
from draftline.launch.train import train
from draftline.launch.workers import on_standby
from draftline.runs.folder import RunFolder
from draftline.runs.heartbeat import gpu_labels, heartbeat
from draftline.runs.status import Stage, State
from draftline.serving.adviser import advise
from draftline.system.printable import printable


def launch(inputs: Inputs, placement: Placement, serving: LaunchMode, cluster: Cluster | None = None) -> None:
    """Runs a job that `admit` has passed."""
    restart, job, folder = Restart.check(inputs), inputs.job, inputs.job.folder
    if restart.is_finished and not cluster:  # The other ranks of a cluster wait for their workers to be started.
        _report_finished(job, inputs.notice)
        return
    source = choose_source(job, serving)(job, placement.server)
    gpus = _gpus_to_watch(job, placement, source, in_cluster=cluster is not None)
    gauges = heartbeat(folder.gauges("trainer"), gpus, job.handoff.dir, job.handoff.quota)
    stages = [Stage.REGENERATE, Stage.TRAIN] if inputs.regenerates else [Stage.TRAIN]
    stages += [Stage.COMPARE, Stage.EXPORT] if job.drafter.init else [Stage.EXPORT]
    with open_context(job, source, **restart.progress) as context, gauges:
        shared_device = placement.shared or (job.run.device == "cpu" and source.is_local)
        folder.status.update(
            stages=tuple(stages),
            stage=stages[0],
            shared_device=shared_device,
            takes_turns=job.server.take_turns,
            launch_mode=serving,
        )
        context.display.banner()
        must_regenerate = inputs.regenerates and not restart.data
        is_server_first = bool(cluster) or must_start_alone(job)
        # A run that has its drafter may need no workers.
        trains_soon = not (must_regenerate or is_server_first or folder.drafter.exists())
        with on_standby(job, placement.trainer) if trains_soon else nullcontext() as standby:
            check_logits(job)
            _report_damage(context)
            data = _prepare(context, placement, inputs, restart.data, must_regenerate)
            context.enter_stage(Stage.TRAIN)
            with recovering_from_divergence(job):
                plan = train(context, data, placement.trainer, cluster, is_server_first, standby)
        folder.diverged.unlink(missing_ok=True)
        if plan.has_compare_stage and Stage.COMPARE not in stages:
            folder.status.update(stages=(*stages[:-1], Stage.COMPARE, Stage.EXPORT))
        deployment = planned_deployment(job, plan, placement.server or placement.trainer)
        verdict = compare_with_start(context, plan, placement.trainer[:1], deployment)
        context.enter_stage(Stage.EXPORT)
        source.stop()
        if verdict:
            verdict.write(folder.verdict)
        export_best(context, best_step(folder, plan.steps))
        folder.record_drafters()
        advise(job, str(folder.trained_drafter()), deployment).write(folder)
        folder.status.update(state=State.DONE, activity="done", **verdict.as_status() if verdict else {})
        context.display.result(verdict)


def must_start_alone(job: Job) -> bool:
    """vLLM sizes its cache by the memory that is left while it starts, and would count a worker's as its own."""
    sizes_its_cache = job.server.engine == "vllm" and not fixed_cache_bytes(job)
    status = job.folder.status.read()  # Where the user has started the server, its GPUs are not known.
    may_share = status.shared_device or status.launch_mode == "foreign" or bool(job.server.urls)
    return job.server.take_turns or (sizes_its_cache and may_share)


def _report_finished(job: Job, notice: str | None) -> None:
    job.folder.note_idle_start()
    verdict = Verdict.read(job.folder.verdict) if job.folder.status.read().verdict else None
    print(printable("\n".join(summary(job, verdict))), end="\n\n", flush=True)
    for text in filter(None, (notice, finished_notice(job))):
        print(printable(text), file=sys.stderr)  # `--detach` passes on only this stream.


def _report_damage(context: StageContext) -> None:
    folder = context.job.folder
    for warning in folder.metrics.warnings():
        context.display.say(warning)
    for problem in folder.discard_damaged_drafters():
        context.display.say(f"WARNING: {problem} It will be written again from its checkpoint.")


def _prepare(
    context: StageContext, placement: Placement, inputs: Inputs, data: PreparedData | None, must_regenerate: bool
) -> PreparedData:
    job, source = context.job, context.source
    if not job.folder.checkpoints():
        inputs.keep(job.folder.rows)
    if inputs.notice:
        context.display.say(inputs.notice)
    if not must_regenerate:
        source.start()  # The server loads while the data is prepared.
    if data:
        for report in data.reports:
            context.display.say(report)
    else:
        servers = source.text_servers(text_layout(job), placement.trainer) if must_regenerate else []
        data = prepare_data(context, Regenerator(context, servers, job.folder), inputs)
    keep_data(inputs, data)
    return data


def prepare_only(config: Config) -> tuple[Job, PreparedData]:
    """This is `draftline prepare`. It leaves the run's folder alone, and starts servers only to regenerate."""
    (reader := Reader(config, resumes=False)).check()
    init, folder = config.drafter.init if is_local_start(config) else None, RunFolder(config.run_dir)
    config = with_length(config, reader).with_values(
        TEXT_ONLY | {"drafter.init": init, "data.regenerate": regenerates(config)}
    )
    if checkpoint := folder.latest_checkpoint():  # A run that has begun keeps its split, which no config can state.
        keys = ("split", "fewest_held_out", "held_out_for_verdict", "short_tokens")
        kept = {f"data.{key}": getattr(checkpoint.settings.data, key) for key in keys}
        recorded = config.recorded.model_copy(update={"settings": config.recorded.settings | kept})
        config = config.model_copy(update={"recorded": recorded})
    needs_server = reader.read(resolve(config, Placement.of(config, together=True))).regenerates
    with temporary_context(on_every_gpu(config) if needs_server else config, needs_server) as context:
        inputs = reader.read(context.job)
        data = prepare_data(context, Regenerator(context, [context.source], folder), inputs)
        context.display.say(f"Prepared in {data.corpus.folder}")
    return inputs.job, data


def _gpus_to_watch(job: Job, placement: Placement, source: StateSource, in_cluster: bool) -> dict[str, str]:
    """Returns the GPUs that this process monitors.

    The Compose stack's server and the other ranks of a cluster monitor their own GPUs.
    """
    if not source.is_child:
        return gpu_labels("trainer", placement.trainer[:1] if in_cluster else placement.trainer, job.train.gpus)
    role = "shared" if placement.shared else "trainer"
    return gpu_labels("server", placement.server) | gpu_labels(role, placement.trainer)
