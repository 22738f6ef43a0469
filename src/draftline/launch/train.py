"""Runs the training stage in the launcher. It finds the checkpoint to resume from, and then runs the workers."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import numpy as np

from draftline.data.corpus import MAIN, REPLAY, Corpus
from draftline.data.held_out import write_held_out
from draftline.data.trained_prompts import record_trained_prompts, trained_prompts
from draftline.drafter.estimate import FEWEST_CONVERSATIONS
from draftline.errors import RunFailed
from draftline.jobs import resume
from draftline.launch.cluster import Cluster
from draftline.launch.context import StageContext
from draftline.launch.fitting import fit_to_data
from draftline.launch.prepare import PreparedData
from draftline.launch.trackers import trackers
from draftline.launch.workers import Standby, run_workers
from draftline.runs.folder import RunFolder
from draftline.runs.metrics import by_other_set, estimate_in
from draftline.runs.status import Phase, State
from draftline.target.files import read_json
from draftline.train.args import WorkerArgs
from draftline.train.plan import DataPlan


def train(
    context: StageContext,
    data: PreparedData,
    gpus: tuple[str, ...],
    cluster: Cluster | None,
    is_server_first: bool,  # whether the workers may start only once the server is ready
    standby: Standby | None,
) -> DataPlan:
    plan = _plan(context, data.corpus)
    job, folder, display = context.job, context.job.folder, context.display
    done = _rewind_to_checkpoint(context, data.fingerprint)
    display.say(
        f"{len(plan.split.training):,} documents to train on in {plan.steps:,} steps, and "
        f"{len(plan.split.held_out):,} held out." + (f" Resuming after step {done:,}." if done else "")
    )
    notes = chain(_length_notes(plan), _overlap_notes(plan), _warm_start_notes(plan) if job.drafter.init else ())
    for note in () if done else notes:
        display.say(note)
    # The other ranks of a cluster wait for their workers' arguments, so there the workers always start.
    if done == plan.steps and not cluster and _restore_finished_training(folder, done):
        return plan
    _forget_results(folder)
    trained_on = data.corpus.grouping.record(plan.schedule.document[plan.schedule.last_step > 0])
    record_trained_prompts(folder, np.union1d(trained_on, plan.known_to_start))
    write_held_out(folder.held_out, (plan.corpus[index] for index in plan.split.comparison[MAIN]))
    longest = int(data.corpus.lengths.max())

    def await_server(tick: Callable[[], None]) -> None:
        context.source.wait_until_ready(tick, or_some=True, tokens=longest)
        folder.status.update(state=State.SERVER_READY)

    if is_server_first:
        await_server(partial(context.report, job.waiting_for_server))
    folder.status.update(activity="starting the workers", step=done, steps=plan.steps)
    args = WorkerArgs(
        run_dir=folder.path,
        corpus=data.corpus.folder,
        more_corpora=data.corpus.more,
        data_fingerprint=data.fingerprint,
        done=done,
    )
    with trackers(job, done):
        if job.server.take_turns:
            from draftline.launch.turns import train_in_turns  # It imports torch, which takes seconds.

            train_in_turns(context, plan, args, gpus)
        elif cluster:
            _run_on_cluster(context, cluster, args, gpus)
        elif is_server_first:
            run_workers(args, gpus, context.tick, display.say)
        else:
            run_workers(args, gpus, context.tick, display.say, await_server=await_server, standby=standby)
    if (status := folder.status.read()).phase != Phase.FINISHED:
        raise KeyboardInterrupt  # One worker was signalled, and so they all stopped.
    display.show(status)
    return plan


def _length_notes(plan: DataPlan) -> Iterator[str]:
    job, excerpts, whole = plan.job, plan.excerpts, int(plan.corpus.lengths.sum())
    kept, distinct = int(excerpts.lengths.sum()), round(excerpts.new_tokens.sum())
    if kept < whole:
        yield f"Of the documents' {whole:,} tokens, the drafter needs the states of the {kept:,} near the responses."
    if 2 * distinct < whole and job.server.engine == "vllm" and not job.handoff.offline:
        yield (
            f"WARNING: Only {distinct:,} of the documents' {whole:,} tokens are not in a shared prefix, and vLLM "
            "computes them all. With server.engine=transformers, each prefix is computed about once."
        )


def _overlap_notes(plan: DataPlan) -> Iterator[str]:
    split = plan.split
    if len(documents := plan.corpus.grouping.responses.document[split.left_out]):
        scored = np.isin(documents, split.held_out).sum()
        yield (
            f"Some responses are both in the training data and held out, so {scored:,} copies are not scored, and "
            f"{len(documents) - scored:,} are not trained on."
        )
    for name in split.repeated:
        yield f"WARNING: Every held-out response of {_data_name(name)} is also trained on, so its score is too high."


def _data_name(name: str) -> str:
    return "data.files" if name == MAIN else name


def _warm_start_notes(plan: DataPlan) -> Iterator[str]:
    """Says before training what will weaken the verdict. The old data may also be too small for the replay share."""
    corpus, data = plan.corpus, plan.job.data
    known_groups = corpus.grouping.known(plan.known_to_start)
    for name, part in corpus.parts.items():
        if known := len(np.intersect1d(corpus.groups[np.intersect1d(part, plan.split.held_out)], known_groups)):
            yield (
                f"The starting drafter was trained on {known:,} of the held-out conversations of {_data_name(name)}. "
                "The validation scores on that data are therefore too high. "
                "The verdict leaves those conversations out, so its scores differ."
            )
    if (judged := corpus.conversations(plan.split.comparison[MAIN])) < FEWEST_CONVERSATIONS:
        yield (
            f"WARNING: A verdict needs {FEWEST_CONVERSATIONS} held-out conversations of data.files, and this run has "
            f"{judged}."
        )
    if REPLAY in corpus.parts:
        share = np.isin(plan.split.training, corpus.parts[REPLAY]).mean()
        note = f"Replay gives {share:.0%} of the training documents, for a data.replay_share of {data.replay_share:g}."
        if share < 0.9 * data.replay_share:
            note += " The old data is too small for more. The verdict will show any forgetting."
        yield note


def _restore_finished_training(folder: RunFolder, steps: int) -> bool:
    """Returns whether an earlier start has finished training and saved the drafter.

    If so, its results are put in the status.
    """
    line = folder.metrics.validations().get(steps)
    if not line or read_json(str(folder.drafter), "config.json").get("draftline_step") != steps:
        return False
    folder.status.update(
        step=steps,
        steps=steps,
        resumed_after=steps,
        loss=next((other["loss"] for other in reversed(folder.metrics.tail()) if "loss" in other), None),
        acceptance_length=line["acceptance_length"],
        acceptance_interval=estimate_in(line).interval,
        other_acceptance=by_other_set(line),
        validated_step=steps,
    )
    return True


def _forget_results(folder: RunFolder) -> None:
    """Deletes the earlier comparison and its best step, which are out of date once training continues."""
    shutil.rmtree(folder.best, ignore_errors=True)
    for path in (folder.verdict, folder.comparison.path):
        path.unlink(missing_ok=True)


def _plan(context: StageContext, corpus: Corpus) -> DataPlan:
    init = context.job.drafter.init
    plan = fit_to_data(context.job, corpus, trained_prompts(init) if init else ())
    plan.check_quota()
    context.job = plan.job
    plan.job.write(plan.job.folder.job)
    context.source.check_documents((corpus[index].input_ids for index in range(len(corpus))), context.display.say)
    if plan.passes > context.job.train.passes:
        context.display.say(f"Taking {plan.passes} passes over each document, to reach train.min_steps.")
    return plan


def _rewind_to_checkpoint(context: StageContext, data_fingerprint: str) -> int:
    """Returns the step of the last whole checkpoint, or 0 if there is none."""
    job, folder = context.job, context.job.folder
    context.report("checking the checkpoints")
    if checkpoint := resume.last_whole_checkpoint(folder, context.display.say):
        resume.check_settings(job, checkpoint)
        resume.check_data(job, checkpoint, data_fingerprint)
    folder.write_config(job.settings, job.chosen, data_fingerprint)
    folder.metrics.rewind(done := checkpoint.step if checkpoint else 0)
    return done


def _run_on_cluster(context: StageContext, cluster: Cluster, args: WorkerArgs, gpus: tuple[str, ...]) -> None:
    try:
        run_workers(cluster.lead(args), gpus, context.tick, context.display.say, cluster.failure)
    except RunFailed as error:  # Our worker may only have lost a peer that died on another node.
        raise cluster.failure(wait_seconds=1) or error from None
