"""Loads a stored drafter and computes its candidate tokens."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from draftline.drafter.model import Drafted
from draftline.drafter.pack import Example, Packer
from draftline.drafter.rejection import sampled_drafts
from draftline.drafter.spec import DrafterSpec
from draftline.drafter.store import load_drafter
from draftline.evaluation.tree import Candidates
from draftline.target.shared import SharedWeights

_ANCHORS_AT_ONCE = 128


class Proposer:
    def __init__(self, name: str, spec: DrafterSpec, shared: SharedWeights) -> None:
        drafter, tokens = load_drafter(name, spec, shared)
        self.spec, self._drafter, self._embedding = spec, drafter.to(shared.head).eval(), shared.embedding
        self._tokens = (torch.arange(len(shared.head)) if tokens is None else tokens).to(shared.head.device)
        self._head = shared.head if tokens is None else shared.head[self._tokens]
        self._packer = Packer(spec, max_tokens=0, max_anchors=_ANCHORS_AT_ONCE)

    @torch.inference_mode()
    def draft(
        self,
        input_ids: list[int],
        states: Tensor,
        anchors: np.ndarray,
        ranks: int,
        thresholds: np.ndarray | None = None,
        temperature: float = 0,
    ) -> tuple[Candidates, np.ndarray]:
        """Returns each slot's likeliest tokens, for trees, and the chain that vLLM would draft.

        `states` holds the tapped layers: [tokens, taps, hidden_size]. A block reads only the states before its anchor.
        With `thresholds`, the chain is sampled at the temperature, as in `rejection.sampled_drafts`.
        """
        example = Example(np.array(input_ids), np.ones(len(input_ids), bool), states, anchors)
        example = replace(example, is_sampled=thresholds is not None, thresholds=thresholds)
        top_tokens, chains = [], []
        for pack in self._packer.packs([example]):
            pack = pack.to(self._head.device)
            hidden = self._drafter(pack, self._embedding)
            log_q, top_k = (hidden @ self._head.T).float().log_softmax(-1), self._drafter.top_k
            best = log_q.topk(min(max(ranks, top_k), len(self._head)))
            top_tokens.append((best.indices[:, :ranks], best.values[:, :ranks]))
            drafted = Drafted(hidden, self._head, best.indices[:, :top_k], self._tokens)
            if thresholds is None:
                chains.append(self._tokens[self._drafter.propose(pack, drafted)])
            else:
                chains.append(sampled_drafts(self._drafter, pack, drafted, temperature))
        by_anchor = (len(anchors), self.spec.speculative_tokens)
        rows, scores = (torch.cat(parts).view(*by_anchor, -1) for parts in zip(*top_tokens, strict=True))
        tokens, chain = self._tokens[rows], torch.cat(chains).view(by_anchor)
        return Candidates(tokens.cpu().numpy(), scores.cpu().numpy()), chain.cpu().numpy()
