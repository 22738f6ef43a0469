"""Computes a pack's loss and its accepted tokens, with either the tuned step or the plain reference step."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from draftline.drafter import fp8
from draftline.drafter.head import FusedHead, HeadScores, PlainHead, best_tokens, loss_kernel
from draftline.drafter.losses import LOSSES
from draftline.drafter.model import Drafted, Drafter
from draftline.drafter.pack import Pack
from draftline.drafter.rejection import sampled_drafts
from draftline.target.shared import SharedWeights

_COMPILER_OPTIONS: dict[str, Any] = {
    # Inductor picks mixed-order reductions by the number of rows, and would recompile as that changes.
    "triton.mix_order_reduction": False,
    # torch caches no graph that has an autograd function, unless it is given a key. The layers have only FP8's.
    "unsafe_marked_cacheable_functions": {"torch.ops.higher_order.autograd_function_apply": inspect.getsource(fp8)},
}


@dataclass(frozen=True)
class Objective:
    """Defines the loss of each slot and its weight. A slot helps only if all the slots before it are accepted."""

    loss: str = "ce"  # a key of LOSSES
    position_weights: Literal["dpace", "decay"] = "dpace"
    decay_gamma: float = 7.0
    dpace_alpha: float = 0.5
    temperature: float | None = None  # at which the target is served

    def weights(self, labelled: Tensor, acceptance: Tensor) -> Tensor:
        """Returns each slot's weight, given its chance of being accepted. All are [anchors, speculative tokens]."""
        if self.position_weights == "decay":
            return labelled * torch.exp(-torch.arange(labelled.shape[1], device=labelled.device) / self.decay_gamma)
        # Under D-PACE, a slot's weight is the expected number of accepted tokens from that slot on.
        # The chances are smoothed, so that the late slots of a poor drafter learn too.
        reached = (self.dpace_alpha + (1 - self.dpace_alpha) * acceptance).cumprod(1) * labelled
        return reached.flip(1).cumsum(1).flip(1)


class Scores(NamedTuple):
    loss: Tensor  # a weighted sum. The caller divides by the labelled slots of the whole optimizer step.
    accepted: Tensor  # [anchors]: how many leading slots of each block the target would accept


class Step(nn.Module):
    """Runs the drafter and the head on a pack. The tuned step needs CUDA, and packs from a sparse Packer."""

    def __init__(
        self,
        drafter: Drafter,
        shared: SharedWeights,
        objective: Objective,
        draft_tokens: Tensor | None = None,  # the ids that the drafter may propose, ascending; None for all
        tuned: bool = False,
        in_fp8: bool = False,  # Only the tuned step's training uses FP8. Scoring uses the weights as they are served.
    ) -> None:
        super().__init__()
        self.drafter, self.shared, self.objective = drafter, shared, objective
        self.draft_tokens = None if draft_tokens is None else draft_tokens.to(shared.head.device)
        self.head = shared.head if draft_tokens is None else shared.head[self.draft_tokens]
        self._loss = LOSSES[objective.loss]
        self._temperature = objective.temperature if self._loss.at_serving_temperature else None
        self._cap = shared.logit_cap and shared.logit_cap / (self._temperature or 1)  # of the tempered logits
        self._exact_head: PlainHead | FusedHead = PlainHead(self.head, self._loss, self._cap)
        if tuned:
            kernel = _compiled(loss_kernel(self._loss, teacher_cap=self._cap))
            self._exact_head = FusedHead(self.head, self._loss, kernel)
            drafter.compile_with(_compiled)
        self.train_in_fp8(in_fp8)

    def train_in_fp8(self, on: bool) -> None:
        self.in_fp8, self._training_head = on, self._exact_head
        self.drafter.train_in_fp8(on)
        if on:
            kernel = _compiled(loss_kernel(self._loss, in_fp8=True, teacher_cap=self._cap))
            self._training_head = FusedHead(self.head, self._loss, kernel, fp8.Head(self.head))

    @torch.no_grad()
    def warm_up_scoring(self, blank: Pack) -> None:
        """Scoring has compiled kernels of its own, as it keeps no gradients and uses no FP8."""
        self.eval()(blank.to(self.head.device))
        self.train()

    def labels(self, last_layer: Tensor) -> Tensor:
        """Returns the target's greedy choice after each token, as a row of `head`.

        The input is the output of the target's last layer. This never uses FP8.
        """
        return best_tokens(self.shared.final_norm(last_layer), self.head)

    def forward(self, pack: Pack, draft_temperature: float = 0) -> Scores:
        """With a `draft_temperature`, it scores drafts that are sampled, and the pack must have thresholds."""
        hidden = self.drafter(pack, self.shared.embedding)
        labels = pack.labels
        if labels is None:
            labels = self.labels(pack.states[pack.teacher_rows, -1])[pack.teacher_of]
        losses, candidates, acceptance = self._score(pack, hidden, labels)
        drafted = Drafted(hidden, self.head, candidates, self.draft_tokens)
        losses = losses.view_as(pack.labelled)
        weights = self.objective.weights(pack.labelled, acceptance.view_as(losses))
        if (extra := self.drafter.extra_loss(pack, drafted, labels, acceptance)) is not None:
            losses = losses + extra.view_as(losses)
        choices = candidates[:, 0]
        if draft_temperature and pack.sampled is not None:
            choices, labels = sampled_drafts(self.drafter, pack, drafted, draft_temperature), pack.sampled
        elif not self.training:
            choices = self.drafter.propose(pack, drafted)
            if self.draft_tokens is not None:
                # Scoring compares with the target's true choice, which may be outside the draft vocabulary.
                choices = self.draft_tokens[choices]
                labels = best_tokens(self._target_head_input(pack), self.shared.head)[pack.teacher_of]
            labels = labels if pack.sampled is None else pack.sampled
        correct = (choices == labels).view_as(pack.labelled) & pack.labelled
        return Scores((losses * weights).sum(), correct.cumprod(1).sum(1))

    def _score(self, pack: Pack, hidden: Tensor, labels: Tensor) -> HeadScores:
        teacher = self._target_head_input(pack)[pack.teacher_of] if self._loss.needs_distribution else labels
        bias = self.drafter.logit_bias(pack)
        if temperature := self._temperature:
            # The logits are linear in these, so dividing them saves a pass over the logits.
            hidden, teacher = hidden / temperature, teacher / temperature
            bias = bias and bias._replace(inputs=bias.inputs / temperature)
        return (self._training_head if self.training else self._exact_head)(hidden, teacher, bias, self.drafter.top_k)

    def _target_head_input(self, pack: Pack) -> Tensor:
        return self.shared.final_norm(pack.states[pack.teacher_rows, -1])


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function once for packs of every size, by making the counts of rows and tiles symbolic."""
    compiled = torch.compile(function, fullgraph=True, options=_COMPILER_OPTIONS)

    def call(*arguments: Any) -> Any:
        for tensor in tree_leaves(arguments):
            is_tile_list = tensor.shape[:2] == (1, 1)
            for dim in range(2, tensor.ndim) if is_tile_list else [0]:
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        return compiled(*arguments)

    return call
