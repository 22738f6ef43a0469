"""Proves that a server's states are the ones that the drafter will be served, on one document: the probe."""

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

from draftline.errors import ServerFault, Setback
from draftline.handoff.comparison import Comparison
from draftline.handoff.pool import Supplier
from draftline.handoff.states import StateShape, read_states
from draftline.handoff.volume import Volume
from draftline.run.job import PROBE_TOKENS, Job
from draftline.target.layerwise import Unsupported, every_state
from draftline.target.shared import SharedWeights

# docs/performance.md has the noise that these were measured against.
LIMITS = {"float32": 0.02, "bfloat16": 0.35}
MOST_DIVERGENCE = 0.25  # nats a token
_FIRST_TRIES = (0.2, 1, 4)  # seconds between them


@dataclass(frozen=True)
class Proof:
    job: Job
    input_ids: list[int]
    reference: Tensor | None  # every state of the first tokens, by transformers
    unproven: str = ""  # why there is none

    @classmethod
    def of(cls, job: Job, input_ids: list[int], device: torch.device, on_activity: Callable[[str], None]) -> Self:
        if "states" in job.config.run.skip_checks:
            return cls(job, input_ids, None, "run.skip_checks has `states`")

        def on_layer(done: int) -> None:
            on_activity(f"proving the states: layer {min(done, job.target.layers)} of {job.target.layers}")

        try:
            return cls(job, input_ids, every_state(job.target, input_ids[:PROBE_TOKENS], device, on_layer))
        except Unsupported as reason:
            return cls(job, input_ids, None, f"the target can't be run a layer at a time, as {reason}")

    def prove(self, clients: Sequence[Supplier], shared: SharedWeights) -> str:
        """At the start. Returns what was shown, and raises with a diagnosis and the ways out."""
        try:
            # Twice, as a server with prefix caching gets only the first time right.
            answers = [self._insist(client) for client in clients for _ in range(2)]
            if "states" not in self.job.config.run.skip_checks:
                for states, _ in answers[::2]:
                    self._check_predictions(states[:, -1], shared)
        except ServerFault as fault:
            raise ServerFault(f"The states failed their proof. {fault}\nWhat to do: {self._ways_out()}") from None
        if self.reference is None:
            return f"The states were NOT held against transformers: {self.unproven}."
        error, limit = max(error for _, error in answers), LIMITS[self.job.config.server.dtype]
        return f"The states of {len(self.reference):,} tokens match transformers' within {error:.2g} (limit {limit})."

    def probe(self, client: Supplier) -> tuple[Tensor, float]:
        """Asks once. Returns the states, and their error."""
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

    def _insist(self, client: Supplier) -> tuple[Tensor, float]:
        for pause in _FIRST_TRIES:
            with suppress(Setback):
                return self.probe(client)
            time.sleep(pause)
        return self.probe(client)

    def _check_predictions(self, last_layer: Tensor, shared: SharedWeights) -> None:
        """Through our own final norm and head, as the labels will go."""
        head, rows = shared.head, slice(None, -1, max(1, len(last_layer) // 256))
        ours = (shared.final_norm(last_layer[rows].to(head.device)) @ head.T).float().log_softmax(-1)
        if self.reference is None:
            text = torch.tensor(self.input_ids[1 : len(last_layer)][:: rows.step], device=head.device)
            loss, guessing = F.nll_loss(ours, text).item(), math.log(len(head))
            if not loss < 0.7 * guessing:
                raise ServerFault(
                    f"Through the head, the last layer does not predict the text: its loss is {loss:.1f}, "
                    f"and that of guessing {guessing:.1f}."
                )
            return
        expected = (self.reference[rows, -1].to(head) @ head.T).float().log_softmax(-1)
        if not (divergence := F.kl_div(ours, expected, reduction="batchmean", log_target=True)) < MOST_DIVERGENCE:
            raise ServerFault(
                "Through the final norm and the head, the last layer predicts other text than transformers does: "
                f"they diverge by {divergence:.2f} nats a token."
            )

    def _ways_out(self) -> str:
        if self.job.config.handoff.offline:
            ways = "Extract the states again, with this target and these target.layers."
        else:
            ways = (
                "Check that the server runs this target with these target.layers. If it is vLLM, try its other model "
                "runner, with 'server.env={VLLM_USE_V2_MODEL_RUNNER: 0}', or do without it: server.engine=transformers."
            )
        return f"{ways} If the difference is meant, as under quantisation, set run.skip_checks=[states]."
