"""Decides which sampled drafts vLLM's rejection sampling would have accepted, given text that the target has sampled.

With `draft_sample_method: probabilistic`, vLLM samples a draft from the drafter's distribution q, which has only the
request's temperature. It keeps a draft x with the chance min(1, p(x) / q(x)), where the target's p has every sampling
parameter. So if the text has x, that token came from an accepted draft with the chance min(1, q(x) / p(x)). An
accepted draft equals the text, so q may be computed from the text's earlier tokens.
"""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from draftline.drafter.model import Drafted, Drafter
from draftline.drafter.pack import Example, Pack
from draftline.target.sampler import limited, penalized, tempered
from draftline.target.serving import Sampling
from draftline.target.shared import SharedWeights

_LOGITS_AT_ONCE = 2**24  # Sorting them for top-p takes about 0.5 GiB.


def thresholds(example: Example, shared: SharedWeights, sampling: Sampling) -> np.ndarray:
    """Returns log(u p(x)) for each token x of a document. A draft is accepted there if log q(x) is larger.

    The uniform draws u depend only on the document and the position, so every drafter and worker gets the same ones.
    """
    ids = example.whole.input_ids.astype(np.int64)
    result = np.log1p(-np.random.default_rng(zlib.crc32(ids.tobytes())).random(len(ids)))[example.whole.positions]
    positions = np.flatnonzero(example.loss_mask[:-1] & example.loss_mask[1:]) + 1
    count = math.ceil(len(positions) * max(len(shared.head), len(ids)) / _LOGITS_AT_ONCE)
    chunks = [_likelihoods(example, part, shared, sampling) for part in np.array_split(positions, count) if len(part)]
    log_p, mean, variance = torch.cat(chunks, 1).cpu().numpy()
    # In another model's text, p(x) is often tiny, and an untrained drafter would seem to be accepted everywhere. There
    # a draft must simply equal the text. The margin allows for chance, and for rounding at the edge of top-p.
    if (mean - log_p).sum() < 4 * math.sqrt(variance.sum()) + 0.1 * len(positions) + 10:
        result[positions] += log_p
    return result.astype(np.float32)


def _likelihoods(example: Example, positions: np.ndarray, shared: SharedWeights, sampling: Sampling) -> Tensor:
    """Returns log p of the text's tokens at these positions, and the mean and variance of log p: [3, positions]."""
    device = shared.head.device
    ids, places = (torch.tensor(values, device=device).long() for values in example.whole)
    at = places[positions, None]
    logits = shared.logits(example.states[positions - 1, -1].to(device))
    if sampling.has_penalties:
        columns = torch.arange(len(ids), device=device)
        prompt_ends = columns.index_fill(0, places[torch.tensor(example.loss_mask, device=device)], 0).cummax(0).values
        is_earlier = columns < at
        logits = penalized(logits, ids.where(is_earlier, ids[0]), is_earlier & (columns > prompt_ends[at]), sampling)
    logits, text = tempered(logits, sampling.temperature), ids[at]
    # The server rounds differently, so its top-p or top-k may have kept a token that is just outside ours.
    log_p = limited(logits, sampling).scatter(1, text, logits.gather(1, text)).log_softmax(-1)
    p, finite = log_p.exp(), log_p.clamp(min=-1e4)
    mean = (p * finite).sum(-1)
    return torch.stack([log_p.gather(1, text)[:, 0], mean, (p * (finite - mean[:, None]) ** 2).sum(-1)])


def sampled_drafts(drafter: Drafter, pack: Pack, drafted: Drafted, temperature: float) -> Tensor:
    """Returns each slot's token as the target's id: the text's own where a sampled draft is accepted, and else -1."""
    assert pack.sampled is not None and pack.thresholds is not None
    text = rows = pack.sampled.long()
    if drafted.tokens is not None:
        rows = torch.searchsorted(drafted.tokens, text).clamp(max=len(drafted.tokens) - 1)
    proposed = rows if drafted.tokens is None else drafted.tokens[rows]
    return text.where((proposed == text) & (drafter.log_q(pack, drafted, rows, temperature) > pack.thresholds), -1)
