"""From each prompt's rounds to figures, with their uncertainty."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np

_RESAMPLES = 2000


@dataclass(frozen=True)
class Options:
    max_new_tokens: int = 128
    max_samples: int | None = None
    temperature: float = 0
    tree_nodes: int | None = None
    decode: bool = False  # with the trees, rather than only count
    seed: int = 0
    dtype: Literal["bfloat16", "float32"] | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Attempt:
    """One drafter's, on one response: the drafted tokens accepted in each round."""

    chain: list[int]
    tree: list[int] | None = None
    is_exact: bool | None = None  # whether decoding with the trees gave that response


@dataclass(frozen=True)
class Trial:
    source: str
    tokens: int  # made in verification rounds: a response's first token comes from the prompt's own pass
    attempts: tuple[Attempt, ...]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None  # 95%; None from one prompt

    @classmethod
    def ratio(cls, above: Sequence[int], below: Sequence[int]) -> Self:
        """Of two sums over the prompts. Whole prompts are resampled, as the rounds of one are far from independent."""
        pairs = np.array([pair for pair in zip(above, below, strict=True) if pair[1]])
        rng = np.random.default_rng(0)
        sums = np.array([pairs[rng.integers(len(pairs), size=len(pairs))].sum(0) for _ in range(_RESAMPLES)])
        low, high = np.quantile(sums[:, 0] / sums[:, 1], [0.025, 0.975]).tolist()
        return cls(sum(above) / sum(below), (low, high) if len(pairs) > 1 else None)

    def __str__(self) -> str:
        return f"{self.value:.3f}" + (" ({:.3f} to {:.3f})".format(*self.interval) if self.interval else "")


@dataclass(frozen=True)
class TreeScore:
    nodes: int
    acceptance_length: float
    interval: tuple[float, float] | None
    over_chain: Estimate  # a ratio, on the same responses
    exact_responses: int | None  # under --decode


@dataclass(frozen=True)
class Evaluation:
    acceptance_length: float
    prompts: int
    tokens: int
    rounds: int
    drafter: str = ""
    temperature: float = 0
    interval: tuple[float, float] | None = None
    by_position: list[float] = field(default_factory=list)  # the share of the rounds in which each slot was accepted
    by_source: dict[str, Estimate] = field(default_factory=dict)
    over_first: Estimate | None = None  # the ratio to the first drafter's acceptance length, on the same responses
    tree: TreeScore | None = None

    @classmethod
    def of(cls, trials: Sequence[Trial], index: int, drafter: str, slots: int, options: Options) -> Self:
        def length(trials: Sequence[Trial]) -> Estimate:
            return Estimate.ratio([its.tokens for its in trials], [len(its.attempts[index].chain) for its in trials])

        attempts, tokens = [trial.attempts[index] for trial in trials], [trial.tokens for trial in trials]
        rounds, accepted = [len(its.chain) for its in attempts], np.array([n for its in attempts for n in its.chain])
        whole, sources, tree = length(trials), sorted({trial.source for trial in trials if trial.tokens}), None
        if options.tree_nodes:
            fewer = [len(its.tree or ()) for its in attempts]
            estimate, exact = Estimate.ratio(tokens, fewer), sum(bool(its.is_exact) for its in attempts)
            gain = Estimate.ratio(rounds, fewer)
            tree = TreeScore(
                options.tree_nodes, estimate.value, estimate.interval, gain, exact if options.decode else None
            )
        return cls(
            acceptance_length=whole.value,
            prompts=len(trials),
            tokens=sum(tokens),
            rounds=sum(rounds),
            drafter=drafter,
            temperature=options.temperature,
            interval=whole.interval,
            by_position=[float((accepted > slot).mean()) for slot in range(slots)],
            by_source={source: length([its for its in trials if its.source == source]) for source in sources},
            over_first=Estimate.ratio([len(its.attempts[0].chain) for its in trials], rounds) if index else None,
            tree=tree,
        )
