"""The parity check compares a server's hidden states with those that transformers computes.

It uses one document, which is called the probe. If the states differ, it says how: shifted, reordered or normalised.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from draftline.errors import RetryableError, ServerFault
from draftline.hidden_states.files import StateShape, read_states
from draftline.hidden_states.pool import StateClient
from draftline.hidden_states.sources import choose_source
from draftline.hidden_states.volume import Volume
from draftline.jobs.job import PROBE_TOKENS, Job
from draftline.target.layerwise import Unsupported, reference_states
from draftline.target.shared import SharedWeights

_QUANTILE = 0.95  # This share of the tokens must be within the limit. Rounding gives a few tokens a large error.


class Comparison:
    def __init__(
        self,
        states: Tensor,  # [tokens, served layers, hidden_size]
        reference: Tensor,  # [tokens, the target's layers + 2, hidden_size], from `reference_states`
        layers: Sequence[int],
    ) -> None:
        self._states, self._reference, self._layers = states.float(), reference, tuple(layers)
        distances = torch.cdist(self._states, reference, compute_mode="donot_use_mm_for_euclid_dist")
        self._errors = distances / _length(reference)[:, None]  # [tokens, served layers, reference's states]

    @property
    def error(self) -> float:
        return max(float(self._errors[:, i, layer + 1].quantile(_QUANTILE)) for i, layer in enumerate(self._layers))

    def diagnosis(self, limit: float) -> str | None:
        """Returns a description of the first wrong layer, or None if every layer is right."""
        return next(filter(None, (self._diagnose(i, layer, limit) for i, layer in enumerate(self._layers))), None)

    def _diagnose(self, column: int, layer: int, limit: float) -> str | None:
        errors, typical = self._errors[:, column, layer + 1], self._errors[:, column].median(0).values
        # A deep layer differs from its neighbours by less than any limit that allows for bf16. So the nearest layer
        # is checked too, because noise can't bring the states nearer to a neighbour than to the right layer.
        nearest = int(typical.argmin()) - 1
        if typical.min() < min(limit, 0.95 * float(typical[layer + 1])):
            return f"In place of layer {layer}'s output it has {self._name(nearest)}."
        if errors.quantile(_QUANTILE) <= limit:
            return None
        given, expected = self._states[:, column], self._reference[:, layer + 1]
        if typical[layer + 1] <= limit:
            wrong = (errors > limit).nonzero()[:, 0]
            return f"Layer {layer} is wrong for {len(wrong)} of {len(errors)} tokens, the first being token {wrong[0]}."
        for shift, side in ((1, "after"), (-1, "before")):
            if _typical_error(given.roll(shift, 0), expected) <= limit:
                return f"Layer {layer} is shifted: each token has the state of the one {side} it."
        if _typical_error(F.normalize(given, dim=-1), F.normalize(expected, dim=-1)) <= limit:
            scale = (_length(given) / _length(expected)).median()
            return f"Layer {layer} has been normalised or scaled: its states are {scale:.3g} times their size."
        return (
            f"Layer {layer} is off by {typical[layer + 1]:.2f}, where the limit is {limit}, and is like no layer of "
            "the target. The server has other weights, or computes them wrongly."
        )

    def _name(self, layer: int) -> str:
        if layer == self._reference.shape[1] - 2:
            return "the last layer's after the final norm, and so is wrongly normalised"
        if layer in self._layers:
            return f"layer {layer}'s: the layers are reordered"
        return f"{f'the output of layer {layer}' if layer >= 0 else 'the embedding'}: the taps are shifted"


def _length(states: Tensor) -> Tensor:
    return states.norm(dim=-1).clamp(min=1e-20)


def _typical_error(given: Tensor, expected: Tensor) -> float:
    return float((_length(given - expected) / _length(expected)).median())


# These limits come from the measured noise, which docs/performance.md lists.
LIMITS = {"float32": 0.02, "bfloat16": 0.35}
MOST_DIVERGENCE = 0.25  # in nats per token
_RETRY_SECONDS = (0.2, 1, 4)  # the pause before each new try


@dataclass(frozen=True)
class ParityCheck:
    job: Job
    input_ids: list[int]
    reference: Tensor | None  # every layer's states for the first tokens, computed by transformers
    skip_reason: str = ""  # why there is no reference

    @classmethod
    def of(cls, job: Job, input_ids: list[int], device: torch.device, on_activity: Callable[[str], None]) -> Self:
        if "states" in job.config.run.skip_checks:
            return cls(job, input_ids, None, "run.skip_checks has `states`")

        def on_layer(done: int) -> None:
            on_activity(f"computing the reference states: layer {min(done, job.target.layers)} of {job.target.layers}")

        try:
            return cls(job, input_ids, reference_states(job.target, input_ids[:PROBE_TOKENS], device, on_layer))
        except Unsupported as reason:
            return cls(job, input_ids, None, f"the target can't be run a layer at a time, as {reason}")

    def check_servers(self, clients: Sequence[StateClient], shared: SharedWeights) -> str:
        """Checks every server before training starts, and returns a sentence that gives the result.

        If the check fails, the error has a diagnosis and says what to do.
        """
        try:
            # Each server is asked twice, because a server with prefix caching is right only the first time.
            answers = [self._retry(client) for client in clients for _ in range(2)]
            if "states" not in self.job.config.run.skip_checks:
                for states, _ in answers[::2]:
                    self._check_predictions(states[:, -1], shared)
        except ServerFault as fault:
            raise ServerFault(
                f"The hidden states failed the parity check. {fault}\nWhat to do: {self._advice()}"
            ) from None
        if self.reference is None:
            return f"The hidden states were NOT compared with transformers: {self.skip_reason}."
        error, limit = max(error for _, error in answers), LIMITS[self.job.config.server.dtype]
        return f"The states of {len(self.reference):,} tokens match transformers' within {error:.2g} (limit {limit})."

    def probe(self, client: StateClient) -> tuple[Tensor, float]:
        """Requests the probe's states once. Returns the states and their error."""
        handoff = self.job.config.handoff
        written = Volume(handoff.dir, handoff.timeout_seconds).await_file(client.request_states(self.input_ids))
        try:
            states = read_states(written, np.array(self.input_ids), StateShape.of(self.job))[:PROBE_TOKENS].clone()
        finally:
            written.unlink(missing_ok=True)
        if self.reference is None:
            return states, math.nan
        comparison = Comparison(states, self.reference, self.job.served_layers)
        if diagnosis := comparison.diagnosis(LIMITS[self.job.config.server.dtype]):
            raise ServerFault(f"{client.url} gives wrong states. {diagnosis}")
        return states, comparison.error

    def _retry(self, client: StateClient) -> tuple[Tensor, float]:
        for pause in _RETRY_SECONDS:
            with suppress(RetryableError):
                return self.probe(client)
            time.sleep(pause)
        return self.probe(client)

    def _check_predictions(self, last_layer: Tensor, shared: SharedWeights) -> None:
        """Checks the last layer through the trainer's own final norm and head, which also compute the labels."""
        head, rows = shared.head, slice(None, -1, max(1, len(last_layer) // 256))
        log_probs = (shared.final_norm(last_layer[rows].to(head.device)) @ head.T).float().log_softmax(-1)
        if self.reference is None:
            text = torch.tensor(self.input_ids[1 : len(last_layer)][:: rows.step], device=head.device)
            loss, random_loss = F.nll_loss(log_probs, text).item(), math.log(len(head))
            if not loss < 0.7 * random_loss:
                raise ServerFault(
                    f"Through the head, the last layer does not predict the text: its loss is {loss:.1f}, "
                    f"and a random guess has {random_loss:.1f}."
                )
            return
        expected = (self.reference[rows, -1].to(head) @ head.T).float().log_softmax(-1)
        if not (divergence := F.kl_div(log_probs, expected, reduction="batchmean", log_target=True)) < MOST_DIVERGENCE:
            raise ServerFault(
                "Through the final norm and the head, the last layer predicts other text than transformers does: "
                f"they diverge by {divergence:.2f} nats a token."
            )

    def _advice(self) -> str:
        advice = choose_source(self.job.config).parity_advice
        return f"{advice} If the difference is intended, as under quantization, set run.skip_checks=[states]."
