"""The parity check compares a server's hidden states with those that transformers computes.

It uses one document, which is called the probe. A server that batches gets it alone, and then in a full batch. If the
states differ, the check says how: shifted, reordered or normalised. A server that takes long documents in chunks gets
it that way too.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
import tenacity
import torch
from torch import Tensor
from torch.nn import functional as F

from draftline.config.load import as_argument
from draftline.drafter.excerpt import Excerpt
from draftline.errors import RetryableError, RunFailed, ServerFault
from draftline.hidden_states.client import StateClient
from draftline.hidden_states.fetch import fetch_once
from draftline.hidden_states.files import take_states
from draftline.hidden_states.sources import choose_source
from draftline.hidden_states.volume import Volume
from draftline.jobs.job import PROBE_TOKENS, Job
from draftline.jobs.memory import computes_in_fp8
from draftline.target.layerwise import reference_logits, reference_states
from draftline.target.meta import Unsupported
from draftline.target.shared import SharedWeights
from draftline.target.taps import to_state_ids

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
LIMITS = {"float32": 0.02, "bfloat16": 0.35, "float8": 0.6}
MOST_DIVERGENCE = 0.25  # in nats per token
_MOST_LOGIT_ERROR = 0.02  # relative, from the same states. Rounding to bf16 gives about 0.005.
_COMPARED_LOGITS = 256  # rows
# Each server must pass the check itself, so a failed request goes to the same server again, and not to a pool.
_RETRYING = tenacity.Retrying(
    retry=tenacity.retry_if_exception_type(RetryableError),
    stop=tenacity.stop_after_attempt(4),
    wait=tenacity.wait_exponential(multiplier=0.25, exp_base=4),  # 0.25, 1 and 4 seconds
    reraise=True,
)
_PAST_THE_WINDOW = 128  # tokens
_LONGEST_WINDOW = 4096  # The reference holds every layer's states in RAM: 1.3 MB a token for Qwen3.6-27B.
_FILE_OVERHEAD = 8192
_TRITON_DELTA_NET = "--gdn-prefill-backend=triton"
_BATCHES = 3  # how many of the server's batches the requests should fill
_AFTER_A_BRANCH = 64  # tokens. A recurrent state that is lost or stale shows only in those that follow closely.


@dataclass(frozen=True)
class ParityCheck:
    job: Job
    input_ids: list[int]
    reference: Tensor | None  # every layer's states for the checked tokens, computed by transformers
    skip_reason: str = ""  # why there is no reference

    @classmethod
    def of(cls, job: Job, input_ids: list[int], device: torch.device, on_activity: Callable[[str], None]) -> Self:
        if "states" in job.run.skip_checks:
            return cls(job, input_ids, None, "run.skip_checks has `states`")

        def on_layer(done: int) -> None:
            on_activity(f"computing the reference states: layer {min(done, job.target.layers)} of {job.target.layers}")

        try:
            return cls(job, input_ids, reference_states(job.target, _checked_ids(job, input_ids), device, on_layer))
        except Unsupported as reason:
            return cls(job, input_ids, None, f"the target can't be run a layer at a time, as {reason}")

    def check_servers(self, clients: Sequence[StateClient], shared: SharedWeights) -> str:
        """Checks every server before training starts, and returns a sentence that gives the result.

        If the check fails, the error has a diagnosis and says what to do.
        """
        self._check_teacher(shared)
        checked, errors, batched = _checked_ids(self.job, self.input_ids), [], []
        try:
            for client in clients:
                # Each server is asked twice, because a server with prefix caching is right only the first time.
                documents = (max(self.input_ids, checked, key=len), self.input_ids)
                answers = [_RETRYING(self._compare, client, ids) for ids in documents]
                errors += [error for _, error in answers]
                if "states" not in self.job.run.skip_checks:
                    alone = answers[0][0]
                    self._check_predictions(alone[: len(self.input_ids), -1], shared)
                    batched = self._check_in_batches(client, alone) if _batches(self.job) else []
                    errors += batched
                    errors += self._check_in_chunks(client, alone) if _takes_chunks(self.job) else []
        except ServerFault as fault:
            raise ServerFault(f"The hidden states failed the parity check. {fault}", self._advice()) from None
        if self.reference is None:
            return f"The hidden states were NOT compared with transformers: {self.skip_reason}."
        how = f", alone and in a batch of {len(batched)} requests" if batched else ""
        how += ", and in chunks after a reused prefix" * _takes_chunks(self.job)
        return (
            f"The states of {len(self.reference):,} tokens match transformers' within {max(errors):.2g} "
            f"(limit {self._limit}){how}."
        )

    def probe(self, client: StateClient) -> tuple[Tensor, float]:
        """Requests the probe's states once. Returns the states and their error."""
        return self._compare(client, self.input_ids)

    @property
    def _limit(self) -> float:
        return LIMITS["float8" if computes_in_fp8(self.job) else self.job.server.dtype]

    def _request(self, client: StateClient, input_ids: list[int], excerpt: Excerpt | None = None) -> Tensor:
        handoff, checked = self.job.handoff, len(_checked_ids(self.job, self.input_ids))
        volume = Volume(handoff.dir, handoff.timeout_seconds)
        if self.job.has_long_documents and not handoff.offline:  # Offline states are found by their whole document.
            input_ids = input_ids[: max(checked, self.job.data.short_tokens or 0)]
        return fetch_once(self.job, volume, input_ids, take_states, client, excerpt)[:checked].clone()

    def _compare(self, client: StateClient, input_ids: list[int]) -> tuple[Tensor, float]:
        states = self._request(client, input_ids)
        if self.reference is None:
            return states, math.nan
        comparison = Comparison(states, self.reference[: len(states)], self.job.served_layers)
        if diagnosis := comparison.diagnosis(self._limit):
            raise ServerFault(f"{client.url} gives wrong states. {diagnosis}")
        return states, comparison.error

    def _check_in_batches(self, client: StateClient, alone: Tensor) -> list[float]:
        """Loads the server as training does, checks every answer, and returns each one's error.

        A full batch takes other kernels than a lone request, and its last document is split across two batches. The
        requests are prefixes of the probe, so one reference serves them all, whichever of them are split.
        """
        job, ids, expected = self.job, _checked_ids(self.job, self.input_ids), self._expected(alone)
        count = min(2 * job.handoff.requests, max(8, 2 * _BATCHES * job.server.batch_tokens // len(ids)))
        lengths = [len(ids), *np.random.default_rng(0).integers(len(ids) // 3 + 1, len(ids) + 1, count - 1).tolist()]

        def check(length: int) -> float:
            states = _RETRYING(self._request, client, ids[:length])
            return self._error(client, states, expected, np.arange(length), "in a full batch")

        fit_the_quota = job.handoff.quota // (len(ids) * self.job.bytes_per_token + _FILE_OVERHEAD)
        with ThreadPoolExecutor(max(1, min(job.handoff.requests, fit_the_quota))) as threads:
            return list(threads.map(check, lengths))

    def _check_teacher(self, shared: SharedWeights) -> None:
        """Compares the trainer's logits with transformers'. Both start from the reference, so no server is involved."""
        if self.reference is None:
            return
        rows = self.reference[:: max(1, len(self.reference) // _COMPARED_LOGITS)]
        try:
            theirs = reference_logits(self.job.target, rows[:, -1].to(shared.head), shared.head)
        except Unsupported:  # A model's own code may not run without its layers. Its final norm is still checked.
            theirs = (rows[:, -1].to(shared.head) @ shared.head.T).float()
        ours = shared.logits(rows[:, -2].to(shared.head.device))
        if not (error := _typical_error(ours, theirs)) < _MOST_LOGIT_ERROR:
            raise RunFailed(
                f"draftline can't compute the logits of {self.job.target.name}. From the same states, it predicts "
                f"other text than transformers does: the logits are off by {error:.2g}, where the limit is "
                f"{_MOST_LOGIT_ERROR}. The server is not at fault.",
                "Report this target's config.json. Skipping the check would train the drafter on wrong labels.",
            )

    def _check_in_chunks(self, client: StateClient, alone: Tensor) -> list[float]:
        """Asks for the probe as if it were long, after another document that has left the same prefix in the cache.

        The probe goes on from that prefix, and the second time from a longer one of its own.
        """
        ids, expected = _checked_ids(self.job, self.input_ids), self._expected(alone)
        third = max(1, len(ids) // 3)
        branches, width = (third, 2 * third), max(1, min(_AFTER_A_BRANCH, third // 2))
        excerpt = Excerpt(tuple((at - width // 4, min(at + width, len(ids))) for at in branches), branches)
        _RETRYING(self._request, client, ids[:third] + ids[third:][::-1], excerpt)
        answers = [_RETRYING(self._request, client, ids, excerpt) for _ in branches]
        return [self._error(client, states, expected, excerpt.positions, "after a reused prefix") for states in answers]

    def _expected(self, alone: Tensor) -> Tensor:
        return alone.float() if self.reference is None else self.reference[:, to_state_ids(self.job.served_layers)]

    def _error(self, client: StateClient, states: Tensor, expected: Tensor, tokens: np.ndarray, how: str) -> float:
        """Returns the error of the states of these tokens. If it is over the limit, the fault says `how` they came."""
        errors = _length(states - expected[tokens]) / _length(expected[tokens])  # [tokens, served layers]
        worst, column = errors.quantile(_QUANTILE, dim=0).max(0)
        if worst > self._limit:
            wrong = tokens[(errors[:, column] > self._limit).numpy()]
            raise ServerFault(
                f"{client.url} gives other states {how} than for a document alone. Layer "
                f"{self.job.served_layers[column]} is wrong for {len(wrong)} of {len(tokens)} tokens, the first being "
                f"token {wrong[0]}."
            )
        return float(worst)

    def _check_predictions(self, last_layer: Tensor, shared: SharedWeights) -> None:
        """Checks the last layer through the trainer's own final norm and head, which also compute the labels."""
        head, rows = shared.head, slice(None, -1, max(1, len(last_layer) // _COMPARED_LOGITS))
        log_probs = shared.logits(last_layer[rows].to(head.device)).float().log_softmax(-1)
        if self.reference is None:
            text = torch.tensor(self.input_ids[1 : len(last_layer)][:: rows.step], device=head.device)
            loss, random_loss = F.nll_loss(log_probs, text).item(), math.log(len(head))
            if not loss < 0.7 * random_loss:
                raise ServerFault(
                    f"Through the head, the last layer does not predict the text: its loss is {loss:.1f}, "
                    f"and a random guess has {random_loss:.1f}. No exact check was made, because {self.skip_reason}."
                )
            return
        expected = shared.logits(self.reference[: len(last_layer)][rows, -2].to(head.device)).float().log_softmax(-1)
        if not (divergence := F.kl_div(log_probs, expected, reduction="batchmean", log_target=True)) < MOST_DIVERGENCE:
            raise ServerFault(
                "Through the final norm and the head, the last layer predicts other text than transformers does: "
                f"they diverge by {divergence:.2f} nats a token."
            )

    def _advice(self) -> str:
        advice = choose_source(self.job).parity_advice
        if self.job.target.hybrid and self.job.server.engine == "vllm" and not self.job.handoff.offline:
            kernel = as_argument("server.extra_args", [*self.job.server.extra_args, _TRITON_DELTA_NET])
            advice = f"Try vLLM's other DeltaNet kernel first, with {kernel}. {advice}"
        return f"{advice} If the difference is intended, set run.skip_checks=[states]."


def _batches(job: Job) -> bool:
    """Returns whether the source computes several documents at once. On a CPU, the transformers engine does not."""
    return not job.handoff.offline and (job.server.engine == "vllm" or job.run.device == "cuda")


def _takes_chunks(job: Job) -> bool:
    return job.has_long_documents and job.gives_excerpts and not job.handoff.offline


def _checked_ids(job: Job, input_ids: list[int]) -> list[int]:
    """Returns the tokens to compare. For a server that batches, the probe is repeated to pass the drafter's window."""
    if not _batches(job):
        return input_ids[:PROBE_TOKENS]
    window = min(_LONGEST_WINDOW, max(filter(None, job.drafter.windows), default=0))
    length = min(job.data.max_tokens, max(PROBE_TOKENS, window + _PAST_THE_WINDOW))
    return np.resize(input_ids, length).tolist()
