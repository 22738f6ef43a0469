"""Keeps released import paths and names working, with a DeprecationWarning. Nothing in draftline uses them.

`MOVED` is the one table. Its keys and values leave out the leading `draftline.`:

    "old.module": "new.module"              The module has moved, with every name that has no row of its own.
    "old.module:name": "new.module:name"    One name has moved, or has been renamed.
    "module:Class.member": "new_member"     An attribute, a method or a constructor's argument has been renamed.

Where nothing has taken a name's place, the value is a function that returns a stand-in from the end of this file.
"""

import json
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from inspect import signature
from itertools import compress
from operator import attrgetter
from types import ModuleType
from typing import Any

MOVED: dict[str, str | Callable[[], Any]] = {
    "batch": "regeneration",
    "batch.authors": "regeneration.generators",
    "batch.authors:Author": "regeneration.generators:TurnGenerator",
    "batch.authors:ChatAuthor": "regeneration.generators:ChatGenerator",
    "batch.authors:TokenAuthor": "regeneration.generators:TokenGenerator",
    "batch.authors:Written": "regeneration.generators:GeneratedTurn",
    "batch.extract": "launch.extract",
    "batch.gpus": "launch.context",
    "batch.output": "regeneration.output",
    "batch.regenerate": "launch.regenerate",
    "batch.regenerate:FORMAT": "regeneration.output:FORMAT",
    "batch.rewriting": "regeneration.rewriting",
    "batch.threads": "system.threads",
    "bench": "evaluation.bench",
    "bench.arms": "evaluation.bench.arms",
    "bench.command": "evaluation.bench.run",
    "bench.load": "evaluation.bench.load",
    "bench.plot": "evaluation.bench.plot",
    "bench.report": "evaluation.bench.report",
    "bench.serving": "commands.serve_drafter",
    "commands.plan:Advice.gpus_a_server": "gpus_per_server",
    "config.schema:Config.has_own_server": lambda: property(_has_own_server),
    "control": "launch",
    "control.detach": "launch.supervisor",
    "control.guardian": "launch.supervisor",
    "control.guardian:guard": "launch.supervisor:supervise",
    "control.needs": "commands.needs",
    "control.stop": "launch.stop",
    "control.stop:tidy": "launch.stop:clean_up_killed_run",
    "data.corpus:Corpus.commonest_tokens": "most_common_tokens",
    "data.forms:COLUMNS": "data.layout:COLUMNS",
    "data.messages:read_tools": "data.tools:read_tools",
    "data.prepare:Generate": lambda: Callable[[Sequence[list[int]], Sequence[int]], list[list[int]]],
    "data.prepare:prepare": lambda: _prepare,
    "data.rows:Conversation": "data.conversation:Conversation",
    "data.rows:Message": "data.conversation:Message",
    "data.inspect": "commands.inspect",
    "data.corpus:Corpus.split": lambda: _seeded_split,
    "data.rows:read_conversations": lambda: _read_conversations,
    "doctor": "launch.doctor",
    "doctor.all_reduce": "launch.doctor.all_reduce",
    "doctor.command": "launch.doctor.run",
    "doctor.finding": "launch.doctor.finding",
    "doctor.gpus": "launch.doctor.gpus",
    "doctor.host": "launch.doctor.host",
    "doctor.memory": "launch.doctor.memory",
    "doctor.memory:gpus_a_server": "launch.doctor.memory:gpus_per_server",
    "doctor.model": "launch.doctor.model",
    "doctor.rank": "launch.doctor.rank",
    "drafter.acceptance:Tally": "drafter.acceptance:AcceptanceStats",
    "drafter.acceptance:follow_chain": lambda: _follow_chain,
    "drafter.anchors:labelled_slots": lambda: _labelled_slots,
    "drafter.attention:Sight": "drafter.attention:AttentionMask",
    "drafter.attention:plan_sight": "drafter.attention:plan_mask",
    "drafter.checkpoint_tensors": "drafter.store",
    "drafter.formats:StoredDrafter.width": "hidden_size",
    "drafter.formats:from_config": lambda: _from_config,
    "drafter.fp8:narrow": "drafter.fp8:quantize",
    "drafter.formats:speculation_flags": lambda: _speculation_flags,
    "drafter.head:fused_losses": lambda: _fused_losses,
    "drafter.head:loss_and_fp8_gradient": lambda: partial(_loss_and_gradient, True),
    "drafter.head:loss_and_gradient": lambda: partial(_loss_and_gradient, False),
    "drafter.head:plain_losses": lambda: _plain_losses,
    "drafter.loss": "drafter.step",
    "drafter.pack:Pack.sights": "masks",
    "drafter.spec:DrafterSpec.width": "hidden_size",
    "errors:Setback": "errors:RetryableError",
    "evaluate": "evaluation",
    "evaluate.command": "commands.evaluate",
    "evaluate.command:evaluate": lambda: _evaluate,
    "evaluate.greedy": "evaluation.trials",
    "evaluate.greedy:evaluate_greedy": lambda: _evaluate_greedy,
    "evaluate.proposer": "evaluation.proposer",
    "evaluate.results": "evaluation.results",
    "evaluate.rounds": "evaluation.trials",
    "evaluate.table": "evaluation.table",
    "evaluate.tree": "evaluation.tree",
    "evaluate.tree_decoding": "evaluation.tree_decoding",
    "evaluate.trials": "evaluation.trials",
    "export": "commands",
    "export.card": "drafter.model_card",
    "export.command": "commands.export",
    "handoff": "hidden_states",
    "handoff.client": "hidden_states.client",
    "handoff.comparison": "hidden_states.parity",
    "handoff.fetcher": "hidden_states.prefetch",
    "handoff.fetcher:Fetcher": "hidden_states.prefetch:Prefetcher",
    "handoff.fetcher:Order": "hidden_states.prefetch:StateRequest",
    "handoff.janitor": "hidden_states.volume",
    "handoff.janitor:Janitor": "hidden_states.volume:OrphanCleanup",
    "handoff.narrow": "hidden_states.fp8",
    "handoff.narrow:narrow": "hidden_states.fp8:quantize",
    "handoff.narrow:widen": "hidden_states.fp8:dequantize",
    "handoff.offline": "hidden_states.offline",
    "handoff.offline:Shelf": "hidden_states.offline:OfflineStore",
    "handoff.own_server": "hidden_states.sources",
    "handoff.pool": "hidden_states.pool",
    "handoff.pool:Supplier": "hidden_states.pool:StateClient",
    "handoff.proof": "hidden_states.parity",
    "handoff.proof:Proof": "hidden_states.parity:ParityCheck",
    "handoff.recovery": "hidden_states.recovery",
    "handoff.states": "hidden_states.files",
    "handoff.states:narrow_file": "hidden_states.files:quantize_file",
    "handoff.volume": "hidden_states.volume",
    "hidden_states.files:StateShape.width": "hidden_size",
    "hidden_states.parity:ParityCheck.prove": "check_servers",
    "hidden_states.parity:ParityCheck.unproven": "skip_reason",
    "hidden_states.pool:Pool.bench": "quarantine",
    "hidden_states.recovery:Recovery.bench": "quarantine",
    "hidden_states.recovery:Recovery.janitor": "cleanup",
    "hidden_states.prefetch:Prefetcher.orders": "state_requests",
    "hidden_states.volume:Volume.claim": lambda: _claim,
    "hidden_states.volume:Volume.has_come": "has_arrived",
    "hidden_states.volume:Volume.roll_call": "launch_id_file",
    "hidden_states.volume:Volume.show": "publish",
    "monitor": "runs.monitor",
    "monitor.history": "runs.monitor.history",
    "monitor.prometheus": "runs.monitor.prometheus",
    "monitor.snapshot": "runs.monitor.snapshot",
    "monitor.status": "commands.status",
    "monitor.web": "runs.monitor.web",
    "planning.command": "commands.plan",
    "planning.hours:Workload.tokens_a_step": "tokens_per_step",
    "planning.workload:size_up": "planning.workload:estimate_workload",
    "run": "runs",
    "run.beacon": "system.liveness",
    "run.beacon:Beacon": "system.liveness:LivenessLock",
    "run.checkpoints": "runs.checkpoints",
    "run.children": "system.processes",
    "run.diagnosis": "system.known_failures",
    "run.diagnosis:take_apart": "system.known_failures:split_explanation",
    "run.folder": "runs.folder",
    "run.folder:CHECKPOINT_FORMAT": "runs.checkpoints:CHECKPOINT_FORMAT",
    "run.gauges": "runs.gauges",
    "run.heartbeat": "runs.heartbeat",
    "run.heartbeat:beating": "runs.heartbeat:heartbeat",
    "run.job": "jobs.job",
    "run.job:local_url": "system.machine:local_url",
    "run.job:resolve": "jobs.resolve:resolve",
    "run.logs": "system.logs",
    "run.logs:Follower": "system.logs:LogFollower",
    "run.logs:last_words": "system.logs:error_excerpt",
    "run.machine": "system.machine",
    "run.metrics": "runs.metrics",
    "run.node": "system.node",
    "run.node:load": "config.load:load_for_node",
    "run.node:model_name": lambda: attrgetter("target_name"),
    "run.node:run_dir": lambda: attrgetter("run_dir"),
    "run.placement": "jobs.placement",
    "run.preflight": "jobs.preflight",
    "run.rates": "runs.rates",
    "run.status": "runs.status",
    "run.status:SAVING": lambda: "saving a checkpoint",
    "run.status:WAITING": lambda: "waiting for states",
    "run.storage": "system.storage",
    "run.storage:owning": "system.storage:locked_folder",
    "run.storage:write_whole": "system.storage:write_atomically",
    "run.threads": "system.threads",
    "run.warm_start": "jobs.warm_start",
    "serve": "commands.serve",
    "serve.app": "server.app",
    "serve.cpu_connector": "server.cpu_connector",
    "serve.gate": "server.app",
    "serve.gate:Gate": "server.app:RequestGuard",
    "serve.paired": "server.paired",
    "serve.replicas": "server.replicas",
    "serve.transformers_engine": "server.transformers_engine",
    "serve.vllm_engine": "server.vllm_engine",
    "serve.vllm_engine:AS_THE_WEIGHTS_ALONE_DECIDE": "server.vllm_engine:DETERMINISTIC_FLAGS",
    "system.liveness:LivenessLock.appears": "wait_until_held",
    "system.liveness:LivenessLock.is_lit": "is_held",
    "system.liveness:LivenessLock.lit": "held",
    "system.liveness:LivenessLock.said": "read_message",
    "system.liveness:LivenessLock.say": "write_message",
    "system.processes:Child.obituary": "exit_message",
    "target.checkpoint": "target.config",
    "target.config:Target.width": "hidden_size",
    "target.layerwise:every_state": "target.layerwise:reference_states",
    "target.model:TargetModel.next_token": lambda: _next_token,
    "target.stored_drafter": "drafter.formats",
    "target.weights": "target.files",
    "train.admission": "launch.admission",
    "train.admission:Serving": "hidden_states.sources:LaunchMode",
    "train.boards": "launch.trackers",
    "train.boards:boards": "launch.trackers:trackers",
    "train.checkpoint": "train.checkpoints",
    "train.cluster": "launch.cluster",
    "train.command": "commands.train",
    "train.display": "launch.display",
    "train.display:serve_command": "launch.summary:serve_command",
    "train.distributed:ControlGroup.anyone": "any_worker",
    "train.distributed:ControlGroup.leads": "is_rank_zero",
    "train.feed": "train.loader",
    "train.feed:Feed": "train.loader:BatchLoader",
    "train.keeper": "train.checkpoints",
    "train.keeper:Keeper": "train.checkpoints:CheckpointManager",
    "train.launch": "launch.pipeline",
    "train.launch:FOR_TEXT_ALONE": "launch.context:TEXT_ONLY",
    "train.launch:Launcher": "launch.context:StageContext",
    "train.launch:side_job": "launch.context:temporary_context",
    "train.loader:BatchLoader.narrow": "quantize",
    "train.plan:DataPlan.orders": "state_requests",
    "train.plan:DataPlan.quota_for_orders": "prefetch_quota",
    "train.plan:Plan": "train.plan:DataPlan",
    "train.plan:choose_probe": "data.corpus:choose_probe",
    "train.resume": "jobs.resume",
    "train.server": "hidden_states.sources",
    "train.server:Answer": "hidden_states.pool:Answer",
    "train.server:NoServer": "hidden_states.sources:OfflineStates",
    "train.server:OwnServer": "hidden_states.sources:ChildServer",
    "train.server:Server": "hidden_states.sources:StateSource",
    "train.supply": "train.provider",
    "train.supply:Supply": "train.provider:StateProvider",
    "train.team": "train.distributed",
    "train.team:Team": "train.distributed:ControlGroup",
    "train.verdict": "launch.summary",
    "train.verdict:verdict": "launch.summary:summary",
    "train.voice": "train.distributed",
    "train.voice:Voice": "train.distributed:RankZeroLogger",
    "train.watchdog": "launch.watchdog",
    "train.watchdog:STACKS_SIGNAL": "train.args:STACKS_SIGNAL",
    "train.workers": "launch.workers",
    "train.workers:Brief": "train.args:WorkerArgs",
    "train.workers:SERVER_S_FAULT": "train.args:SERVER_FAULT_STATUS",
    "train.zero:Learner": "train.zero:ZeroEngine",
    "train.zero:ZeroEngine.team": "group",
}
_MODULES = {old.partition(":")[0] for old in MOVED}


def install() -> None:
    sys.meta_path.insert(0, _Finder())


class _Finder:
    """Gives each module that has moved a forwarding module, and adds their old names to those that have stayed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if not name.startswith("draftline.") or (short := name.removeprefix("draftline.")) not in _MODULES:
            return None
        if short in MOVED:
            is_package = any(module.startswith(f"{short}.") for module in _MODULES)
            return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]
        spec: Any = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_add_old_names(module: ModuleType) -> None:
            execute(module)
            _add_old_names(module)

        spec.loader.exec_module = execute_and_add_old_names
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        short = module.__name__.removeprefix("draftline.")
        _warn(short, f"draftline.{MOVED[short]}")
        _add_old_names(module)


def _add_old_names(module: Any) -> None:
    short = module.__name__.removeprefix("draftline.")

    def find(name: str) -> Any:
        if new := MOVED.get(f"{short}:{name}"):
            _warn(f"{short}.{name}", isinstance(new, str) and f"draftline.{new.replace(':', '.')}")
            return _get(new) if isinstance(new, str) else new()
        if short in MOVED and f"{short}.{name}" not in MOVED and name not in ("__path__", "__file__"):
            return _public_names(short) if name == "__all__" else _get(f"{MOVED[short]}:{name}")
        raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

    module.__getattr__ = find
    for old, new in MOVED.items():
        owner, _, member = old.removeprefix(f"{short}:").partition(".")
        if old.startswith(f"{short}:") and member:
            _add_old_member(getattr(module, owner), member, new, old.replace(":", "."))


def _add_old_member(owner: Any, old: str, new: str | Callable[[], Any], label: str) -> None:
    def read(self: Any) -> Any:
        _warn(label, isinstance(new, str) and new)
        return getattr(self, new) if isinstance(new, str) else new().__get__(self)

    setattr(owner, old, property(read))
    if isinstance(new, str) and new in signature(owner.__init__).parameters:
        construct = owner.__init__

        @wraps(construct)
        def construct_with_old_name(self: Any, *arguments: Any, **keywords: Any) -> None:
            if old in keywords:
                _warn(label, new)
                keywords[new] = keywords.pop(old)
            construct(self, *arguments, **keywords)

        owner.__init__ = construct_with_old_name


def _public_names(short: str) -> list[str]:
    own = [old.partition(":")[2] for old in MOVED if old.startswith(f"{short}:")]
    return [name for name in (*vars(import_module(f"draftline.{MOVED[short]}")), *own) if not name.startswith("_")]


def _get(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(import_module(f"draftline.{module}"), name)


def _warn(old: str, new: str | bool) -> None:
    advice = f" Use {new}." if new else ""
    warnings.warn(f"draftline.{old} is deprecated.{advice}", DeprecationWarning, stacklevel=3)


def _evaluate(drafter: str, model: str, prompts_file: Any, max_new_tokens: int, max_samples: int | None) -> Any:
    options = _get("evaluation.results:Options")(max_new_tokens, max_samples, temperature=0)
    return _get("commands.evaluate:compare")(drafter, model, prompts_file, options)[0]


def _evaluate_greedy(name: str, spec: Any, target: Any, prompts: Sequence[list[int]], max_new_tokens: int) -> Any:
    options = _get("evaluation.results:Options")(max_new_tokens, temperature=0)
    trials = _get("evaluation.trials:run_trials")({name: spec}, target, [("", prompt) for prompt in prompts], options)
    tokens, rounds = sum(trial.tokens for trial in trials), sum(len(trial.attempts[0].chain) for trial in trials)
    return _get("drafter.acceptance:AcceptanceStats")(tokens, rounds)


def _read_conversations(paths: Sequence[Any], limit: int | None = None, seed: int = 0) -> Iterator[Any]:
    sources = [_get("config.schema:Source")(path=str(path)) for path in paths]
    located = list(map(_get("data.sources:locate"), sources))
    chosen = _get("data.mixing:choose_rows")(sources, [source.count() for source in located], limit, seed)
    records = (compress(source.records(), flags) for source, flags in zip(located, chosen, strict=True))
    return (_get("data.forms:read_row")(row, origin) for source in records for origin, row in source)


def _prepare(job: Any, generate: Any, on_progress: Callable[[int], None]) -> Any:
    def regenerate(rows: Any) -> Iterator[Any]:
        data, renderer = job.config.data, _get("data.render:Renderer").of(job.target, job.serving)
        generator = _get("regeneration.generators:TokenGenerator")(
            renderer, lambda prompt, limit: generate([prompt], [limit])[0], data.max_tokens, data.max_new_tokens
        )
        for origin, fields, columns in rows():
            try:
                row = _get("regeneration.rewriting:rewrite")(
                    _get("data.forms:read_row")(fields, origin, columns), generator
                )
                yield origin, _get("data.generated:GeneratedRow")(fields, row[_get("data.generated:RECORD")]), columns
            except _get("data.conversation:BadRow") as refusal:
                yield origin, refusal, columns

    return _get("data.prepare:prepare_corpus")(job, regenerate, on_progress)


def _from_config(config: dict[str, Any]) -> Any:
    return _get("drafter.formats:_spec_of")(_get("drafter.formats:StoredDrafter").parse(config))


def _speculation_flags(drafter: str, tokens: int, thinking: bool | None = None) -> list[str]:
    speculation = json.dumps({"method": "dflash", "model": drafter, "num_speculative_tokens": tokens})
    return [
        "--speculative-config",
        speculation,
        *_get("target.serving:ServingSettings")(thinking=thinking).vllm_flags(),
    ]


def _seeded_split(corpus: Any, share: float, max_tokens: int, seed: int) -> Any:
    data = _get("config.schema:DataConfig")(split="seeded", validation_share=share, validation_tokens=max_tokens)
    return _get("data.split:split_corpus")(corpus, data, seed)


def _loss_for(teacher: Any) -> Any:
    return _get("drafter.losses:LOSSES")["kl" if teacher.is_floating_point() else "ce"]


def _plain_losses(hidden: Any, head: Any, teacher: Any) -> Any:
    scores = _get("drafter.head:PlainHead")(head, _loss_for(teacher))(hidden, teacher)
    return scores.losses, scores.candidates[:, 0]


def _fused_losses(hidden: Any, head: Any, teacher: Any, kernel: Any, quantised: Any = None) -> Any:
    def with_acceptance(logits: Any, wanted: Any) -> Any:  # The caller never sees that fourth result.
        return *(results := kernel(logits, wanted)), results[0].detach()

    scores = _get("drafter.head:FusedHead")(head, _loss_for(teacher), with_acceptance, quantised)(hidden, teacher)
    return scores.losses, scores.candidates[:, 0]


def _loss_and_gradient(in_fp8: bool, logits: Any, teacher: Any) -> Any:
    return _get("drafter.head:loss_kernel")(_loss_for(teacher), in_fp8)(logits, teacher)[:3]


def _labelled_slots(loss_mask: Any, anchors: Any, block_size: int) -> Any:
    return _get("drafter.anchors:label_mask")(loss_mask, anchors, block_size - 1)


def _follow_chain(anchors: Any, accepted: Any) -> int:
    return len(_get("drafter.acceptance:visit_chain")(anchors.tolist(), accepted.item))


def _has_own_server(config: Any) -> bool:
    return _get("hidden_states.sources:choose_source")(config).is_local


def _claim(volume: Any, reply_path: str, key: str) -> None:
    volume.publish(volume.await_file(reply_path), key)


def _next_token(model: Any, last_state: Any) -> int:
    return int(model.next_tokens(last_state[None]))
