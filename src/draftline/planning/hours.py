"""Models how long a job takes, and which passes and anchors use that time best. This module does only arithmetic."""

from dataclasses import dataclass, replace

from draftline.drafter.spec import DrafterSpec
from draftline.jobs.job import Job
from draftline.jobs.traffic import crossings

MOST_PASSES = 6  # Up to this many passes were measured to train as well as the same number of epochs.


@dataclass(frozen=True)
class Costs:
    """How many seconds each unit of work takes."""

    served_token: float  # on one of the server's GPUs
    flop: float  # one useful FLOP on one worker
    step: float  # the part of a step that is the same for any number of workers, such as the bookkeeping
    validated_anchor: float = 0  # on one worker
    checkpoint: float = 0
    startup: float = 0
    shared: bool = False  # whether the server and the trainer take turns on one device
    generated_token: float = 0  # while all GPUs regenerate
    generation_startup: float = 0  # 0 if the job does not regenerate
    traffic: float = 0  # for all the weights to cross one link. No traffic overlaps with computing.
    optimizer: float = 0  # a step of the optimizer, which the workers divide
    checked_token: float = 0  # Worker 0 checks every new token's states, however many servers there are.
    turn_token: float = 0  # the starts and the checkpoints of taking turns, for each served token
    comparison: float = 0  # the whole compare stage


@dataclass(frozen=True)
class Workload:
    spec: DrafterSpec
    tokens: float  # the total length of the documents to train on, or of their excerpts if they are long
    supervised: float  # the share of tokens that can be anchors
    documents: float
    tokens_per_step: float
    held_out_tokens: float = 0
    max_steps: int | None = None
    validate_every: int = 500
    checkpoint_every: int = 500
    generated_tokens: float = 0  # the tokens that the target must generate before training
    read: float = 1  # for each of `tokens`, how many the whole documents have
    computed: float = 1  # and how many the target computes. It may reuse a shared prefix.

    @property
    def document_tokens(self) -> float:
        return self.tokens * self.read / self.documents


@dataclass(frozen=True)
class Setup:
    server_gpus: int
    workers: int
    epochs: int
    passes: int
    anchors_per_token: float


@dataclass(frozen=True)
class Forecast:
    setup: Setup
    steps: int
    hours: float
    waiting: float  # the share of its time in which the trainer waits for states
    regeneration_hours: float = 0  # These are part of `hours`, and so are the next.
    comparison_hours: float = 0
    traffic: float = 0  # the share of its time in which the trainer waits for the traffic between its workers

    @property
    def stages(self) -> dict[str, float]:
        """The hours of each stage. An export takes seconds."""
        training = self.hours - self.regeneration_hours - self.comparison_hours
        return {"regenerate": self.regeneration_hours, "train": training, "compare": self.comparison_hours}


def forecast(costs: Costs, work: Workload, setup: Setup) -> Forecast:
    steps = work.tokens * setup.epochs * setup.passes / work.tokens_per_step
    steps = min(steps, work.max_steps or steps)
    trained = steps * work.tokens_per_step
    # Each document's count of anchors is rounded up.
    anchors = trained * (work.supervised * setup.anchors_per_token + work.documents / work.tokens / 2)
    traffic = steps * costs.traffic * crossings(setup.workers)
    divided = steps * costs.optimizer + work.spec.flops(anchors, trained) * costs.flop
    training = steps * costs.step + traffic + divided / setup.workers
    served = trained / setup.passes
    serving = served * (max(costs.served_token / setup.server_gpus, costs.checked_token) + costs.turn_token)
    validation = work.held_out_tokens * work.supervised * costs.validated_anchor / setup.workers
    pauses = (steps // work.validate_every + 1) * validation + (steps // work.checkpoint_every + 1) * costs.checkpoint
    busy = training + serving if costs.shared else max(training, serving)
    regeneration = costs.generation_startup + work.generated_tokens * costs.generated_token
    seconds = regeneration + costs.startup + busy + pauses + costs.comparison
    return Forecast(
        setup,
        round(steps),
        hours=seconds / 3600,
        waiting=1 - training / busy,
        regeneration_hours=regeneration / 3600,
        comparison_hours=costs.comparison / 3600,
        traffic=traffic / busy,
    )


def turn_seconds_per_token(job: Job, work: Workload, seconds_a_turn: float) -> float:
    """Spreads the fixed cost of a turn over the new tokens that it brings. It is 0 if the services take no turns."""
    if not job.server.take_turns:
        return 0
    room = job.handoff.quota / job.held_bytes_per_token - job.train.window_tokens - work.held_out_tokens
    return seconds_a_turn / max(room, work.tokens_per_step / job.train.passes)


def with_replay(setup: Setup) -> Setup:
    """Replaces epochs with passes, which cost the server nothing. Each document is trained on as often as before."""
    visits = setup.epochs * setup.passes
    passes = max(n for n in range(setup.passes, max(MOST_PASSES, setup.passes) + 1) if visits % n == 0)
    return replace(setup, epochs=visits // passes, passes=passes)


def use_idle_time(costs: Costs, work: Workload, start: Forecast) -> Forecast:
    """Adds training to fill the time in which the trainer would wait for states.

    Passes are added first, because more steps improve the drafter more than more anchors do. Anchors are added next.
    """
    best = start
    while best.setup.passes < MOST_PASSES:
        more = forecast(costs, work, replace(best.setup, passes=best.setup.passes + 1))
        if not more.waiting or work.max_steps:
            break
        best = more
    while (anchors := best.setup.anchors_per_token + 1 / 32) <= 1:
        if not (more := forecast(costs, work, replace(best.setup, anchors_per_token=anchors))).waiting:
            break
        best = more
    return best
