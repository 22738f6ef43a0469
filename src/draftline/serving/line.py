"""Builds the `vllm serve` line. A run, `status`, `plan`, the model card, `bench` and `serve-drafter` all use it."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from draftline.drafter.architectures.dflash2 import DFlash2
from draftline.drafter.spec import DrafterSpec
from draftline.extraction import vllm_engine
from draftline.jobs.job import Job
from draftline.serving.advice import Line
from draftline.serving.deployment import Deployment
from draftline.serving.options import Arm
from draftline.serving.parsers import parser_flags
from draftline.serving.speed import SpeedModel, replays
from draftline.target import files
from draftline.target.serving import ServingSettings

GREEDY_ONLY = "With a drafter, vLLM's CPU build writes corrupt text at any temperature but 0."

_OLDEST_VLLM, _OLDEST_WITH_REPLAYSSM = "0.32", "0.35"
_DEFAULT_SEQUENCES = 1024  # vLLM's --max-num-seqs on a large GPU


def is_for_cpu(job: Job) -> bool:
    """A drafter that was trained on a CPU for sampling can only be served that way on a GPU."""
    return job.run.device == "cpu" and not job.serving.temperature


def as_scored(job: Job, drafter: str | None, tokens: int = 0) -> Arm:
    """Returns the arm that drafts as the run's validation does."""
    return Arm("dflash", tokens, drafter, "probabilistic" if job.serving.draft_temperature else "greedy")


def serve_line(
    job: Job,
    arm: Arm,
    spec: DrafterSpec,
    deployment: Deployment,
    *,
    own: Sequence[str] = (),
    template: str | None = None,
) -> Line:
    """`spec` describes the drafter. `own` are the flags of a server that draftline starts itself.

    `template` names the chat template's file for a reader who does not have our folders.
    """
    on_cpu, serving = is_for_cpu(job), job.serving
    job = job.with_values(
        {"run.device": "cpu" if on_cpu else "cuda", "server.tensor_parallel": deployment.tensor_parallel}
    )
    if on_cpu:
        arm, serving = replace(arm, sample_method="greedy"), serving.model_copy(update={"temperature": 0})
    has_replayssm = replays(job, arm) and not on_cpu
    speculation = [*_speculation(arm, spec), *["--use-replayssm"] * has_replayssm]
    limit = _sequence_limit(job, arm, SpeedModel(job, spec, deployment))
    flags = [
        job.target.name,
        *speculation,
        *_as_trained(serving, template),
        *parser_flags(job),
        *["--trust-remote-code"] * job.target.trust_remote_code,
        *_resources(job),
        *limit,
        *own,
        *job.bench.extra_args,  # These come last, so they override the others.
    ]
    oldest = _OLDEST_WITH_REPLAYSSM if has_replayssm else _OLDEST_VLLM
    additions = (*speculation, *limit, *_default_sampling(serving) * on_cpu)
    return Line(arguments=tuple(flags), additions=additions, environment=_variables(job), oldest_vllm=oldest)


def _speculation(arm: Arm, spec: DrafterSpec) -> list[str]:
    if arm.method == "none":
        return []
    method = (
        {"method": "mtp"} if arm.method == "mtp" else {"method": spec.architecture.vllm_method, "model": arm.drafter}
    )
    flags = ["--speculative-config", json.dumps(method | {"num_speculative_tokens": arm.tokens} | arm.options)]
    if arm.method == "dflash" and isinstance(spec.architecture, DFlash2):
        # Its compiled graph depends on the length, which vLLM leaves out of the cache's key (vllm#53366).
        flags += ["--additional-config", json.dumps({"num_speculative_tokens": arm.tokens})]
    return flags


def _resources(job: Job) -> list[str]:
    """Returns the flags with which the line starts on its device."""
    target, on_cpu = job.target, job.run.device == "cpu"
    flags = ["--max-model-len=auto"]  # the longest context for which the cache has room
    if on_cpu:  # For a hybrid, that build has no fp32 kernels.
        flags.append(f"--dtype={'bfloat16' if target.hybrid else job.server.dtype}")
    if not job.bench.prefix_caching or (on_cpu and target.hybrid):  # A hybrid's prefix cache needs Triton.
        flags.append("--no-enable-prefix-caching")
    if job.server.tensor_parallel > 1:
        flags.append(f"--tensor-parallel-size={job.server.tensor_parallel}")
    if target.multimodal and not any(files.find(target.locator, name) for name in files.PROCESSOR_FILES):
        flags.append("--language-model-only")  # vLLM can't start the vision tower without its processor.
    return flags + vllm_engine.device_flags(job)


def _sequence_limit(job: Job, arm: Arm, model: SpeedModel) -> list[str]:
    """vLLM won't start a hybrid unless the cache has a block for each sequence.

    A request takes several blocks, so this limit is above the number of requests that fit, and it still leaves room
    for an error of the model.
    """
    if not model.state_bytes:
        return []
    block_bytes = model.state_bytes * job.target.attention_layers / (job.target.layers - job.target.attention_layers)
    sequences = int(model.cache_bytes(arm) / block_bytes / 2)
    return [f"--max-num-seqs={max(8, sequences)}"] * (sequences < _DEFAULT_SEQUENCES)


def _variables(job: Job) -> dict[str, str]:
    """The user's other variables stay out of the line, because they may hold secrets."""
    given = {name: value for name, value in (os.environ | job.server.env).items() if name == "NCCL_P2P_DISABLE"}
    return vllm_engine.device_variables(job) | (given if job.server.tensor_parallel > 1 else {})


def _as_trained(serving: ServingSettings, template: str | None) -> list[str]:
    """Returns the flags with which vLLM renders and samples as the drafter was trained."""
    flags = []
    if serving.revision:
        flags += ["--revision", serving.revision]
    if serving.chat_template:
        flags += ["--chat-template", template or _file_or_text(serving.chat_template_file, serving.chat_template)]
    if serving.template_arguments:
        flags += ["--default-chat-template-kwargs", json.dumps(serving.template_arguments)]
    return flags + _default_sampling(serving)


def _default_sampling(serving: ServingSettings) -> list[str]:
    return ["--override-generation-config", json.dumps(serving.sampling.stated)] * (serving.temperature is not None)


def _file_or_text(file: str | None, template: str) -> str:
    """vLLM takes either. A file is named only while it still holds the template."""
    with suppress(OSError, UnicodeError):
        if file and Path(file).read_text(encoding="utf-8-sig") == template:
            return file
    return template
