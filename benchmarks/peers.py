"""Runs the training steps of speculators and SpecForge on the reference workload, each through its own package."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from transformers import Qwen3Config

from draftline.drafter.formats import to_config
from draftline.drafter.pack import Example
from draftline.drafter.spec import DrafterSpec
from reference import DOCUMENTS, TARGET, TOKENS

RATE = 1e-4


class Contender(NamedTuple):
    run: Callable[[], object]
    clear: Callable[[], None]  # It drops the gradients, and is not timed.


def speculators(spec: DrafterSpec, examples: list[Example], update: bool) -> Contender:
    """Builds speculators' step with its fastest settings.

    It is compiled and uses its fused loss, and the time to choose anchors and build masks is not counted.
    """
    from speculators import SpeculatorModel, SpeculatorModelConfig
    from speculators.losses import resolve_loss_config
    from speculators.models.dflash import core
    from speculators.train.config.schema import OptimizerArgs
    from speculators.train.optimizers import build_optimizers

    config = SpeculatorModelConfig.from_dict(to_config(spec, TARGET, "bfloat16"))
    with torch.device("cuda"):
        model = SpeculatorModel.registered_model_class_from_config(config)(config).to(torch.bfloat16)
    for frozen in (model.embed_tokens, model.lm_head, model.verifier_lm_head):
        frozen.weight.data.normal_(std=0.02)

    def joined(parts: list) -> torch.Tensor:
        return torch.cat([torch.as_tensor(part) for part in parts])[None].cuda()

    states = joined([example.states for example in examples])
    anchors = joined([example.anchors + i * TOKENS for i, example in enumerate(examples)])[0]
    inputs = {
        "hidden_states": states[:, :, :-1].flatten(2).contiguous(),
        "verifier_last_hidden_states": states[:, :, -1].contiguous(),
        "input_ids": joined([example.input_ids for example in examples]),
        "loss_mask": joined([example.loss_mask for example in examples]),
        "document_ids": joined([np.full(TOKENS, i) for i in range(DOCUMENTS)]),
        "position_ids": joined([np.arange(TOKENS)] * DOCUMENTS),
    }
    model._create_mask_fn = core.create_block_mask  # Compiling this takes minutes, and it is called only here.
    masks = [
        model._create_attention_mask(inputs["document_ids"], DOCUMENTS * TOKENS, anchors, anchors.device, window, True)
        for window in (None, 2048)
    ]
    planned = (*masks, anchors, torch.ones_like(anchors, dtype=torch.bool))
    model._build_attention_mask = torch.compiler.disable(lambda *_: planned)
    ce, tv = (torch.compiler.disable(resolve_loss_config(name, "fused")[name][0]) for name in ("ce", "tv"))
    settings = {"loss_config": {"ce": (ce, 1.0)}, "max_anchors": len(anchors), "per_position_loss_weight": "dpace"}
    if spec.architecture.name != "dflash":
        settings["tv_loss_fn"] = tv
    optimizers = build_optimizers(model, OptimizerArgs(lr=RATE, muon_lr=RATE)) if update else []

    def run() -> None:
        model(**inputs, **settings)[1].backward()
        if update:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer in optimizers:
            optimizer.step()

    return Contender(run, model.zero_grad)


def specforge(spec: DrafterSpec, examples: list[Example], _update: bool) -> Contender:
    """Builds SpecForge's step for DFlash, with its defaults.

    It uses the text's own tokens as labels, so it computes none, and it samples its own anchors.
    """
    from specforge.algorithms.common.dflash_family_model import OnlineDFlashModel
    from specforge.modeling.draft.dflash import DFlashDraftModel

    config = Qwen3Config(
        hidden_size=spec.hidden_size,
        intermediate_size=spec.ffn_size,
        num_hidden_layers=len(spec.layers),
        num_attention_heads=spec.heads,
        num_key_value_heads=spec.kv_heads,
        head_dim=spec.head_dim,
        vocab_size=spec.vocab_size,
        layer_types=["sliding_attention" if layer.window else "full_attention" for layer in spec.layers],
        use_sliding_window=True,
        sliding_window=spec.layers[0].window,
        attn_implementation="flex_attention",
    )
    config.update({"block_size": spec.block_size, "num_target_layers": TARGET.layers})
    with torch.device("cuda"):
        head = torch.nn.Linear(spec.hidden_size, spec.vocab_size, bias=False).requires_grad_(False)
        embedding = torch.nn.Embedding(spec.vocab_size, spec.hidden_size).requires_grad_(False)
        options = {"num_anchors": len(examples[0].anchors), "loss_type": "dpace"}
        model = OnlineDFlashModel(DFlashDraftModel(config), head, embedding, spec.mask_token_id, **options)
    model.to(torch.bfloat16)
    input_ids = torch.tensor(np.stack([example.input_ids for example in examples])).cuda()
    loss_mask = torch.tensor(np.stack([example.loss_mask for example in examples])).float().cuda()
    taps = torch.stack([example.states[:, :-1].flatten(1) for example in examples]).cuda()
    return Contender(lambda: model(input_ids, taps, loss_mask)[0].backward(), model.zero_grad)
