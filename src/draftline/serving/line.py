"""Builds the `vllm serve` line. A run's summary, the model card, `bench` and `serve-drafter` all take it from here."""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

from draftline.drafter.spec import DrafterSpec
from draftline.extraction.vllm_engine import device_flags
from draftline.jobs.job import Job
from draftline.serving.advice import Advice, Schedule
from draftline.serving.parsers import parser_flags
from draftline.target.serving import SampleMethod, ServingSettings

GREEDY_ONLY = "With a drafter, vLLM's CPU build writes corrupt text at any temperature but 0."


@dataclass(frozen=True)
class Arm:
    """One way to speculate: not at all, with the target's own MTP head, or with a drafter."""

    method: Literal["none", "mtp", "dflash"]
    tokens: int = 0  # vLLM's num_speculative_tokens
    drafter: str | None = None
    sample_method: SampleMethod = "greedy"
    schedule: Schedule = ()

    @classmethod
    def as_scored(cls, job: Job, tokens: int, drafter: str | None = None) -> Self:
        """Drafts as the run's validation does."""
        return cls("dflash", tokens, drafter, "probabilistic" if job.serving.draft_temperature else "greedy")

    @classmethod
    def advised(cls, advice: Advice) -> Self:
        schedule = advice.schedule if len(advice.schedule) > 1 else ()
        return cls("dflash", advice.tokens, advice.drafter, advice.sample_method, schedule)

    @property
    def name(self) -> str:
        if self.schedule:
            return "the serve line"
        name = self.drafter or {"none": "no speculation", "mtp": "the target's MTP head"}[self.method]
        return name + ", sampling its drafts" * (self.sample_method == "probabilistic")

    @property
    def options(self) -> dict[str, Any]:
        """The entries of vLLM's speculative config that differ from its defaults."""
        sampling = {"draft_sample_method": self.sample_method} if self.sample_method != "greedy" else {}
        return sampling | ({"num_speculative_tokens_per_batch_size": self.schedule} if self.schedule else {})


def serve_line(
    job: Job, arm: Arm, spec: DrafterSpec | None, *, model: str | None = None, template: str | None = None
) -> list[str]:
    """Returns the arguments of `vllm serve` that hold on any machine. `spec` describes the arm's drafter.

    `model` and `template` name the target and its chat template's file for a reader who does not have our folders.
    """
    flags, serving = [model or job.target.name], job.serving
    if job.run.device == "cpu":  # That build can only speculate greedily.
        arm = replace(arm, sample_method="greedy")
        serving = serving.model_copy(update={"temperature": serving.temperature or 0})
    if arm.method != "none":
        method = {"method": spec.architecture.vllm_method, "model": arm.drafter} if spec else {"method": arm.method}
        flags += ["--speculative-config", json.dumps(method | {"num_speculative_tokens": arm.tokens} | arm.options)]
    flags += [*_as_trained(serving, template), *parser_flags(job)]
    if job.target.hybrid:  # Each sequence needs a cache block, and vLLM won't start if its default 1,024 don't fit.
        flags.append("--max-num-seqs=64")
    return flags + ["--trust-remote-code"] * job.target.trust_remote_code


def cpu_flags(job: Job) -> list[str]:
    """Returns the flags that vLLM's CPU build needs beside the serve line."""
    # For a hybrid, that build has no fp32 kernels, and prefix caching needs Triton.
    hybrid = ["--dtype=bfloat16", "--no-enable-prefix-caching"] * job.target.hybrid
    return [*device_flags(job), *hybrid, f"--max-model-len={job.data.max_tokens}"]


def _as_trained(serving: ServingSettings, template: str | None) -> list[str]:
    """Returns the flags with which vLLM renders and samples as the drafter was trained."""
    flags = []
    if serving.revision:
        flags += ["--revision", serving.revision]
    if serving.chat_template:
        flags += ["--chat-template", template or _file_or_text(serving.chat_template_file, serving.chat_template)]
    if serving.template_arguments:
        flags += ["--default-chat-template-kwargs", json.dumps(serving.template_arguments)]
    if serving.temperature is not None:
        flags += ["--override-generation-config", json.dumps(serving.sampling.stated)]
    return flags


def _file_or_text(file: str | None, template: str) -> str:
    """vLLM takes either. A file is named only while it still holds the template."""
    with suppress(OSError, UnicodeError):
        if file and Path(file).read_text(encoding="utf-8-sig") == template:
            return file
    return template
