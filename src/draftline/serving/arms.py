"""Defines the benchmark's arms, which serve the target alone, with its own MTP head, or with a drafter."""

import os
from dataclasses import dataclass
from itertools import product
from typing import Self

from draftline.config import Config
from draftline.drafter.architectures.dflash import DFlash
from draftline.drafter.spec import DrafterSpec
from draftline.errors import BadInput
from draftline.extraction import vllm_engine
from draftline.jobs import placement, preflight
from draftline.jobs.job import Job
from draftline.jobs.resolve import resolve
from draftline.runs.drafters import drafter_in, read_spec
from draftline.runs.folder import RunFolder
from draftline.runs.tuning import TuningFolder
from draftline.serving.advice import Advice
from draftline.serving.adviser import deployment_on
from draftline.serving.deployment import Deployment
from draftline.serving.line import serve_line
from draftline.serving.options import Arm
from draftline.serving.speed import has_mtp_head
from draftline.system import node
from draftline.target.files import read_weights
from draftline.target.serving import SampleMethod


@dataclass(frozen=True)
class Setup:
    """Describes how the benchmark runs vLLM. It starts one instance, on as many of the server's GPUs as it needs."""

    job: Job
    gpus: tuple[str, ...]
    deployment: Deployment
    drafters: dict[str, DrafterSpec]  # by name
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Config, needs_drafter: bool = True) -> Self:
        init = config.drafter.init
        config = config.with_values(
            {"server.engine": "vllm", "server.urls": (), "handoff.offline": None, "drafter.init": None}
        )
        # A run's own config.yaml has the values that were chosen for its training, perhaps with another engine.
        config = config.with_values(dict.fromkeys({"server.dtype", "bench.temperature"} - config.asked().keys()))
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
        if needs_drafter and not specs:
            raise BadInput(f"{job.folder.path} has no drafter yet. Train or export one, and name it in bench.drafters.")
        if not names:
            notes.append(f"{job.folder.path} has no drafter yet.")
        for name, spec in specs.items():
            if job.run.device == "cpu" and spec.architecture.name != DFlash.name:
                raise BadInput(f"{name} is a {spec.architecture.title} drafter, which vLLM's CPU build can't serve.")
            if job.run.device == "cpu" and len({layer.window for layer in spec.layers}) > 1:
                raise BadInput(f"{name} mixes sliding and full layers, which vLLM's CPU build can't serve.")
        known = stored.deployment if (stored := Advice.read(job.folder)) else None
        deployment = deployment_on(job, next(iter(specs.values()), job.spec), where.server, known)
        if (size := deployment.tensor_parallel) > max(1, len(where.server)):
            raise BadInput(f"Serving {job.target.name} takes {size} of these GPUs. List as many in server.gpus.")
        job = job.with_values({"server.tensor_parallel": size, "server.replicas": 1})
        return cls(job, where.server[:size], deployment, specs, tuple(notes))

    def arms(self) -> list[Arm]:
        bench, arms = self.job.bench, [Arm("none")]
        if has_mtp_head(self.job.target):
            arms += [Arm("mtp", tokens) for tokens in sorted({*bench.mtp_tokens})]
        methods: tuple[SampleMethod, ...] = ("greedy", "probabilistic") if bench.temperature else ("greedy",)
        for (name, spec), method in product(self.drafters.items(), methods):
            most = spec.speculative_tokens
            counts = {min(most, tokens) for tokens in bench.speculative_tokens or (3, 7, most)}
            arms += [Arm("dflash", tokens, name, method) for tokens in sorted(counts)]
        return arms

    def arguments(self, arm: Arm, *own: str) -> list[str]:
        """Returns the serve line, with the flags of a server that draftline starts on this machine."""
        spec = self.drafters[arm.drafter] if arm.drafter else next(iter(self.drafters.values()), self.job.spec)
        flags = [*vllm_engine.machine_flags(self.job), *own]
        return [*serve_line(self.job, arm, spec, self.deployment, own=flags).arguments]

    def environment(self) -> dict[str, str]:
        inherited = {"NO_COLOR": "1", **os.environ, **placement.environment(self.gpus), **self.job.server.env}
        return vllm_engine.environment(self.job, inherited)


def _trained_drafters(folder: RunFolder) -> list[str]:
    return [drafter] if (drafter := TuningFolder.of(folder.path).drafter_to_start_with()) else []
