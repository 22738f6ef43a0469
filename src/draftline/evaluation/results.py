"""Computes acceptance lengths and their confidence intervals from the rounds of each prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from draftline.drafter.estimate import Estimate, band_label, context_band
from draftline.target.serving import SampleMethod, ServingSettings


@dataclass(frozen=True)
class Options:
    max_new_tokens: int = 128
    max_samples: int | None = None
    temperature: float | None = None  # This, top_p and top_k default to what the first drafter was trained for.
    tree_nodes: int | None = None
    decode: bool = False  # whether to really decode with the trees, and not only count their rounds
    seed: int = 0
    dtype: Literal["bfloat16", "float32"] | None = None
    trust_remote_code: bool = False
    top_p: float | None = None
    top_k: int | None = None


@dataclass(frozen=True)
class Attempt:
    """Holds one drafter's result on one response, which is the number of drafted tokens accepted in each round."""

    chain: list[int]
    tree: list[int] | None
    is_exact: bool | None  # whether decoding with the trees gave that response


@dataclass(frozen=True)
class Trial:
    source: str
    tokens: int  # The first token of a response is not counted, because it comes from the prefill and not from a round.
    attempts: tuple[Attempt, ...]
    prompt_tokens: int

    def by_context(self, index: int) -> dict[int, tuple[int, int]]:
        """Returns one drafter's tokens and rounds in each band of context lengths. The key is the band's upper end."""
        bands: dict[int, tuple[int, int]] = {}
        generated = 0
        for accepted in self.attempts[index].chain:
            band = context_band(self.prompt_tokens + generated)
            tokens, rounds = bands.get(band, (0, 0))
            bands[band] = (tokens + min(accepted + 1, self.tokens - generated), rounds + 1)
            generated += accepted + 1
        return bands


@dataclass(frozen=True)
class TreeScore:
    nodes: int
    acceptance_length: float
    interval: tuple[float, float] | None
    over_chain: Estimate  # the ratio to the chain's acceptance length, on the same responses
    exact_responses: int | None  # with --decode, how many responses equal the greedy text


@dataclass(frozen=True)
class Evaluation:
    acceptance_length: float
    prompts: int
    tokens: int
    rounds: int
    drafter: str
    temperature: float
    interval: tuple[float, float] | None
    by_position: list[float]  # the share of the rounds in which each slot was accepted
    by_source: dict[str, Estimate]
    over_first: Estimate | None  # the ratio to the first drafter's acceptance length, on the same responses
    tree: TreeScore | None
    over_first_by_source: dict[str, Estimate]
    by_context: dict[str, Estimate]  # by the length of the context, in tokens
    over_first_by_context: dict[str, Estimate]
    trained_prompts: int  # how many of the prompts the drafter's run is known to have trained on
    bad_rows: int  # how many rows were left out
    top_p: float
    top_k: int
    extra_sampling: dict[str, float]  # min_p and the penalties
    draft_sample_method: SampleMethod

    @classmethod
    def of(
        cls,
        trials: Sequence[Trial],
        index: int,
        drafter: str,
        slots: int,
        options: Options,
        serving: ServingSettings,
        trained_prompts: int,
        bad_rows: int,
    ) -> Self:
        def chain_rounds(trials: Sequence[Trial], drafter_index: int) -> list[int]:
            return [len(trial.attempts[drafter_index].chain) for trial in trials]

        def length(trials: Sequence[Trial]) -> Estimate:
            return Estimate.ratio([trial.tokens for trial in trials], chain_rounds(trials, index))

        def over_first(trials: Sequence[Trial]) -> Estimate:
            return Estimate.ratio(chain_rounds(trials, 0), chain_rounds(trials, index))

        attempts, tokens = [trial.attempts[index] for trial in trials], [trial.tokens for trial in trials]
        rounds = chain_rounds(trials, index)
        accepted = np.array([n for attempt in attempts for n in attempt.chain])
        overall, sources, tree = length(trials), sorted({trial.source for trial in trials if trial.tokens}), None
        if options.tree_nodes:
            tree_rounds = [len(attempt.tree or ()) for attempt in attempts]
            estimate, exact = Estimate.ratio(tokens, tree_rounds), sum(bool(attempt.is_exact) for attempt in attempts)
            gain = Estimate.ratio(rounds, tree_rounds)
            tree = TreeScore(
                options.tree_nodes, estimate.value, estimate.interval, gain, exact if options.decode else None
            )
        by_source = {source: [trial for trial in trials if trial.source == source] for source in sources}
        by_context, over_first_by_context = _by_context(trials, index)
        return cls(
            acceptance_length=overall.value,
            prompts=len(trials),
            tokens=sum(tokens),
            rounds=sum(rounds),
            drafter=drafter,
            temperature=serving.sampling.temperature,
            top_p=serving.sampling.top_p,
            top_k=serving.sampling.top_k,
            extra_sampling=serving.sampling.extra,
            draft_sample_method="probabilistic" if serving.draft_temperature else "greedy",
            interval=overall.interval,
            by_position=[float((accepted > slot).mean()) for slot in range(slots)],
            by_source={source: length(subset) for source, subset in by_source.items()},
            over_first_by_source={source: over_first(subset) for source, subset in by_source.items() if index},
            by_context=by_context,
            over_first_by_context=over_first_by_context,
            over_first=over_first(trials) if index else None,
            tree=tree,
            trained_prompts=trained_prompts,
            bad_rows=bad_rows,
        )


def _by_context(trials: Sequence[Trial], index: int) -> tuple[dict[str, Estimate], dict[str, Estimate]]:
    """Returns a drafter's acceptance length in each band of context lengths, and its ratio to the first drafter's."""
    first, own = ([trial.by_context(i) for trial in trials] for i in (0, index))
    lengths, ratios = {}, {}
    for band in sorted({band for bands in own for band in bands}):
        label = band_label(band)
        lengths[label] = Estimate.ratio(*zip(*(bands[band] for bands in own if band in bands), strict=True))
        # In one response both drafters make the same tokens within a band, up to a round at either end.
        rounds = [(a[band][1], b[band][1]) for a, b in zip(first, own, strict=True) if band in a and band in b]
        if index and rounds:
            ratios[label] = Estimate.ratio(*zip(*rounds, strict=True))
    return lengths, ratios
