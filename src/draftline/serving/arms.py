"""Defines the benchmark's arms, which serve the target alone, with its own MTP head, or with a drafter."""

import os
from dataclasses import dataclass
from itertools import product
from typing import Self

from draftline.config import Config
from draftline.drafter.architectures.dflash import DFlash
from draftline.errors import BadInput
from draftline.extraction import vllm_engine
from draftline.jobs import placement, preflight
from draftline.jobs.job import Job
from draftline.jobs.resolve import resolve
from draftline.runs.drafters import drafter_in, read_spec
from draftline.runs.folder import RunFolder
from draftline.serving.line import Arm, serve_line
from draftline.system import node
from draftline.target.files import read_weights
from draftline.target.serving import SampleMethod


@dataclass(frozen=True)
class Setup:
    """Describes how the benchmark runs vLLM. It starts one instance, on the GPUs of one of the job's servers."""

    job: Job
    gpus: tuple[str, ...]
    drafters: dict[str, int]  # each drafter's name, and the most tokens that it proposes
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Config) -> Self:
        init = config.drafter.init
        config = config.with_values(
            {"server.engine": "vllm", "server.urls": (), "handoff.offline": None, "drafter.init": None}
        )
        # A run's own config.yaml has the values that were chosen for its training, perhaps with another engine.
        config = config.with_values(dict.fromkeys({"server.dtype", "bench.temperature"} - config.asked().keys()))
        if not config.server.tensor_parallel:  # Only one server is started, so it takes all the listed GPUs.
            config = config.with_values({"server.replicas": config.server.replicas or 1})
        where = placement.Placement.of(config, together=False)
        preflight.check_server_machine(config, where)
        job, notes = resolve(config, where), []
        if job.run.device == "cpu":
            job = job.with_values({"data.temperature": 0})
        if job.target.hybrid:  # vLLM has no fp32 kernels for DeltaNet.
            job = job.with_values({"server.dtype": "bfloat16"})
        names = [drafter_in(node.placed_model(name)) for name in config.bench.drafters] or _trained_drafters(job.folder)
        specs = {name: read_spec(name, job.target) for name in names}
        if init and not config.bench.drafters:
            try:
                spec = read_spec(init := drafter_in(node.placed_model(init)), job.target)
                if refusal := read_weights(init).refusal:
                    raise BadInput(refusal)
                specs[init] = spec
            except BadInput as error:
                notes.append(f"Leaving out drafter.init: {error}")
        if not specs:
            raise BadInput(f"{job.folder.path} has no drafter yet. Train or export one, and name it in bench.drafters.")
        if not names:
            notes.append(f"{job.folder.path} has no drafter yet.")
        for name, spec in specs.items():
            if job.run.device == "cpu" and spec.architecture.name != DFlash.name:
                raise BadInput(f"{name} is a {spec.architecture.title} drafter, which vLLM's CPU build can't serve.")
            if job.run.device == "cpu" and len({layer.window for layer in spec.layers}) > 1:
                raise BadInput(f"{name} mixes sliding and full layers, which vLLM's CPU build can't serve.")
        drafters = {name: spec.speculative_tokens for name, spec in specs.items()}
        return cls(job, where.server[: job.server.tensor_parallel], drafters, tuple(notes))

    def arms(self) -> list[Arm]:
        bench, arms = self.job.bench, [Arm("none")]
        if self.job.target.mtp_layers:
            arms += [Arm("mtp", tokens) for tokens in sorted({*bench.mtp_tokens})]
        methods: tuple[SampleMethod, ...] = ("greedy", "probabilistic") if bench.temperature else ("greedy",)
        for (name, most), method in product(self.drafters.items(), methods):
            counts = {min(most, tokens) for tokens in bench.speculative_tokens or (3, 7, most)}
            arms += [Arm("dflash", tokens, name, method) for tokens in sorted(counts)]
        return arms

    def arguments(self, arm: Arm, *own: str) -> list[str]:
        """Adds this machine's flags to the serve line. bench.extra_args come last, so they override the others."""
        job, flags = self.job, vllm_engine.machine_flags(self.job)
        # For a hybrid, prefix caching needs Triton, which the CPU build lacks.
        caches = job.bench.prefix_caching and not (job.run.device == "cpu" and job.target.hybrid)
        flags.append("--enable-prefix-caching" if caches else "--no-enable-prefix-caching")
        spec = read_spec(arm.drafter, job.target) if arm.drafter else None
        return [*serve_line(job, arm, spec), *flags, *own, *job.bench.extra_args]

    def serving_arguments(self, arm: Arm) -> list[str]:
        """Returns the arguments for real requests, which may have any length."""
        length = "auto" if self.job.run.device == "cuda" else self.job.data.max_tokens
        return self.arguments(arm, f"--max-model-len={length}")

    def environment(self) -> dict[str, str]:
        # server.env may choose the other model runner as a workaround for extracting hidden states.
        # That runner can't serve a drafter with mixed layers, so the variable is left out here.
        env = {name: value for name, value in self.job.server.env.items() if name != "VLLM_USE_V2_MODEL_RUNNER"}
        return vllm_engine.environment(
            self.job, {"NO_COLOR": "1", **os.environ, **placement.environment(self.gpus), **env}
        )


def _trained_drafters(folder: RunFolder) -> list[str]:
    return [str(drafter)] if (drafter := folder.trained_drafter()) else []
