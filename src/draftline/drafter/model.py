"""The forward pass that all architectures share. Parameters have the names under which vLLM loads them.

Every layer attends from the slots of the blocks to the slots themselves, and to the same context. The context is the
target's tapped hidden states, projected to one vector for each token.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from draftline.drafter import fp8, rope
from draftline.drafter.attention import AttentionMask, attend
from draftline.drafter.head import LowRankBias, log_probabilities
from draftline.drafter.pack import Pack
from draftline.drafter.spec import DrafterSpec

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]


class Drafted(NamedTuple):
    """What the step knows about each slot that drafts a token. Tokens are given as rows of `head`."""

    hidden: Tensor  # [slots, hidden_size], from `Drafter.forward`
    head: Tensor  # [vocabulary, hidden_size]
    candidates: Tensor  # [slots, top_k]: the likeliest tokens, best first
    tokens: Tensor | None  # the target's id for each row of `head`, if the drafter has a smaller vocabulary


class Drafter(nn.Module):
    """This class implements DFlash, and is the base of the other architectures.

    Another architecture adds its modules in a subclass, and overrides any of `top_k`, `build_layer`, `forward`,
    `logit_bias`, `extra_loss`, `propose`, `log_q` and `compile_with`. Its modules should start out changing nothing, so
    that a DFlash drafter can be upgraded to it. A training step may be captured in a CUDA graph, so it must never wait
    for the GPU, as `.item()` does.
    """

    top_k = 1  # how many candidates the head finds for each slot

    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.spec, self.options = spec, spec.architecture
        self.fc = _Linear(len(spec.taps) * spec.hidden_size, spec.hidden_size)
        self.hidden_norm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
        self.layers = nn.ModuleList(self.build_layer() for _ in spec.layers)
        self.norm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)

    def forward(self, pack: Pack, embedding: Tensor) -> Tensor:
        """Returns the head's input for each slot that drafts a token: [anchors * speculative tokens, hidden_size]."""
        spec = self.spec
        taps = pack.states[:, : len(spec.taps)].flatten(1).to(embedding.dtype)
        context = self.hidden_norm(self.fc(taps))  # [rows, hidden_size]
        slots = F.embedding(pack.tokens, embedding)  # [anchors * block_size, hidden_size]
        # The inputs of the later layers require a gradient. If this one does too, all layers share one compilation.
        slots.requires_grad_(torch.is_grad_enabled())
        rotation = rope.rotation(pack.positions, spec)
        for layer, mask in zip(self.layers, pack.masks, strict=True):
            slots = layer(slots, context, rotation, mask)
        return self.norm(slots.view(-1, spec.block_size, spec.hidden_size)[:, -spec.speculative_tokens :].flatten(0, 1))

    def build_layer(self) -> "Layer":
        return Layer(self.spec)

    def logit_bias(self, pack: Pack) -> LowRankBias | None:
        """Returns a term to add to the logits, or None. It may depend on `pack.previous`."""
        return None

    def extra_loss(self, pack: Pack, drafted: Drafted, labels: Tensor, acceptance: Tensor) -> Tensor | None:
        """Returns a loss to add to each slot's, or None. `acceptance` is each slot's chance of being accepted."""
        return None

    def propose(self, pack: Pack, drafted: Drafted) -> Tensor:
        """Returns the row of the head that vLLM would draft in each slot. It must not read `pack.previous`."""
        return drafted.candidates[:, 0]

    def log_q(self, pack: Pack, drafted: Drafted, rows: Tensor, temperature: float) -> Tensor:
        """Returns the log of the chance that vLLM samples this row of the head in each slot, after `pack.previous`."""
        return log_probabilities(drafted.hidden, drafted.head, self.logit_bias(pack), rows, temperature)

    def compile_with(self, compiled: Compiler) -> None:
        """Replaces the costly functions with compiled ones. The first dimension of their arguments may vary."""
        for layer in self.layers:
            layer.forward = compiled(layer.forward)

    def hidden_matrices(self) -> set[str]:
        """Returns the names of the matrices that map between hidden vectors, which are those that Muon updates."""
        return {
            f"{name}.weight"
            for name, module in self.named_modules()
            if isinstance(module, nn.Linear) and module.out_features > 1
        }

    def added_weights(self) -> set[str]:
        """Returns the names of the weights that a DFlash drafter does not have."""
        with torch.device("meta"):
            return self.state_dict().keys() - Drafter(self.spec).state_dict().keys()

    def train_in_fp8(self, on: bool) -> None:
        """Turns FP8 training on or off in the layers.

        `fc` never uses FP8, because a target's hidden states have outliers that a single scale can't cover.
        """
        for module in self.layers.modules():
            if isinstance(module, _Linear):
                module.trains_in_fp8 = on


class Layer(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
        self.self_attn = Attention(spec)
        self.post_attention_layernorm = nn.RMSNorm(spec.hidden_size, spec.norm_eps)
        self.mlp = FeedForward(spec)

    def forward(self, slots: Tensor, context: Tensor, rotation: Tensor, mask: AttentionMask) -> Tensor:
        slots = slots + self.self_attn(self.input_layernorm(slots), context, rotation, mask)
        return slots + self.mlp(self.post_attention_layernorm(slots))


class Attention(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.head_dim = spec.head_dim
        self.q_proj = _Linear(spec.hidden_size, spec.heads * spec.head_dim)
        self.k_proj = _Linear(spec.hidden_size, spec.kv_heads * spec.head_dim)
        self.v_proj = _Linear(spec.hidden_size, spec.kv_heads * spec.head_dim)
        self.o_proj = _Linear(spec.heads * spec.head_dim, spec.hidden_size)
        self.q_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps)
        self.k_norm = nn.RMSNorm(spec.head_dim, spec.norm_eps)

    def forward(self, slots: Tensor, context: Tensor, rotation: Tensor, mask: AttentionMask) -> Tensor:
        by_head = (-1, self.head_dim)
        query = self.q_proj(slots).unflatten(1, by_head)
        key = torch.cat([self.k_proj(context), self.k_proj(slots)]).unflatten(1, by_head)
        value = torch.cat([self.v_proj(context), self.v_proj(slots)]).unflatten(1, by_head)
        query = rope.rotate(self.q_norm(query), rotation[context.shape[0] :])
        key = rope.rotate(self.k_norm(key), rotation)
        return self.o_proj(attend(query, key, value, mask).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, spec: DrafterSpec) -> None:
        super().__init__()
        self.gate_proj = _Linear(spec.hidden_size, spec.ffn_size)
        self.up_proj = _Linear(spec.hidden_size, spec.ffn_size)
        self.down_proj = _Linear(spec.ffn_size, spec.hidden_size)

    def forward(self, slots: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(slots)) * self.up_proj(slots))


class _Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.trains_in_fp8 = False

    def forward(self, inputs: Tensor) -> Tensor:
        return (fp8.linear if self.trains_in_fp8 and self.training else F.linear)(inputs, self.weight)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=0.02)
