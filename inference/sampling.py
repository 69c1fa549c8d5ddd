"""Choosing tokens from logits, and the one acceptance rule."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.inference import noise
from foredraft.inference.messages import Draft
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.hardware import to_device

BLOCK = 32  # `top` is fastest over a multiple of this many scores
NUCLEUS = 512  # top-p looks among this many tokens first, because sorting them all costs as much as the model
# Beyond these, float32 overflows or rounds to zero, and the distribution has long stopped changing.
TINY, HUGE = 2.0**-64, 2.0**64
COLD = 0.01  # below this temperature, scores that are not centred grow so large that they round the noise away


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`scores.topk(count)`. The CPU's is not vectorised but its `amax` is, so find the best blocks first."""
    block = math.gcd(scores.shape[-1], 4 * BLOCK if count == 1 else BLOCK)
    if not scores.is_cpu or block < 16 or scores.shape[-1] < 8 * count * block or scores.numel() < 16384:
        return _top(scores, count)
    blocks = scores.unflatten(-1, (-1, block))
    _, best = _top(blocks.amax(-1), count)
    best_blocks = blocks.gather(-2, best[..., None].expand(*best.shape, block))
    values, index = _top(best_blocks.flatten(-2), count)
    return values, best.gather(-1, index // block) * block + index % block


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return scores.max(-1, keepdim=True) if count == 1 else scores.topk(count)  # max gives a tie to the first


def argmax(scores: Tensor) -> Tensor:
    return top(scores, 1)[1][..., 0]


def temperature(settings: DecodeSettings) -> float:
    """Of sampling, within the range that float32 can work with."""
    return float(min(max(settings.temperature, TINY), HUGE))


def warp_sparse(logits: Tensor, settings: DecodeSettings) -> tuple[Tensor, Tensor | None]:
    """Logits after temperature, top-k and top-p; with their columns, unless they are still all there."""
    size = logits.shape[-1]
    columns = None
    if settings.top_k is not None and settings.top_k < size:
        logits, columns = top(logits, settings.top_k)
    scores = logits.float()
    if settings.temperature < COLD:
        scores = scores - scores.amax(-1, keepdim=True)
    scores = scores / temperature(settings)
    if settings.top_p == 1:
        return scores, columns
    lse = scores.logsumexp(-1, keepdim=True)
    if columns is None:
        best, columns = scores.topk(min(NUCLEUS, size) if scores.is_cpu else size)
        if best.shape[-1] < size and (best - lse).exp().sum(-1).min() < settings.top_p:
            best, columns = scores.topk(size)
        scores = best
    probs = (scores - lse).exp()
    outside = probs.cumsum(-1) - probs >= max(settings.top_p, TINY)
    return scores.masked_fill(outside, -torch.inf), columns


def warp(logits: Tensor, settings: DecodeSettings) -> Tensor:
    """Logits after temperature, top-k and top-p, in their own columns."""
    scores, columns = warp_sparse(logits, settings)
    if columns is None:
        return scores
    return scores.new_full(logits.shape, -torch.inf).scatter_(-1, columns, scores)


def sample(logits: Tensor, keys: Tensor, settings: DecodeSettings) -> Tensor:
    scores, columns = warp_sparse(logits, settings)
    if columns is None:
        return argmax(scores + noise.gumbel(keys, torch.arange(scores.shape[-1], device=scores.device)))
    return columns.gather(-1, argmax(scores + noise.gumbel(keys, columns))[..., None])[..., 0]


def choose(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    drafts: list[Draft],
    vocabulary: Tensor | None,
    settings: DecodeSettings,
) -> Tensor:
    """The target's sampled token after each node, from logits [requests, nodes, vocabulary].

    Against a fixed proposal that is a plain sample, which matches a drafted x with probability p(x). Against one
    drawn from q it is x with probability min(1, p(x) / q(x)), and otherwise a sample of what p has more than q.
    A copied token is a fixed proposal, and its row of q is all zeros.
    """
    keys = noise.keys(seeds, positions)
    if vocabulary is None or all(draft.probabilities is None for draft in drafts):
        return sample(logits, keys, settings)
    p = warp(logits, settings).softmax(-1)
    q = torch.zeros_like(p)
    for row, draft in enumerate(drafts):
        if draft.probabilities is not None:
            q[row, : len(draft.probabilities), vocabulary] = draft.probabilities.to(q.device)
    proposed = F.pad(to_device([draft.tokens for draft in drafts], p.device), (0, 1))[..., None]
    p_proposed, q_proposed = p.gather(-1, proposed)[..., 0], q.gather(-1, proposed)[..., 0]
    uniform = noise.uniform(noise.keys(seeds, positions, noise.ACCEPT))
    accepted = (q_proposed > 0) & (uniform * q_proposed < p_proposed)
    residual = (p - q).clamp_(min=0).add_(p, alpha=1e-12)  # rounding can reject even where p equals q
    resampled = argmax(residual.log_() + noise.gumbel(keys, torch.arange(p.shape[-1], device=p.device)))
    return torch.where(accepted, proposed[..., 0], resampled)


def accept(draft: Draft, chosen: list[int]) -> list[int]:
    """The accepted path from node 0: step to a child for as long as one holds the target's choice."""
    path = [0]
    for node, (token, parent) in enumerate(zip(draft.tokens, draft.parents, strict=True), start=1):
        if parent == path[-1] and token == chosen[parent]:
            path.append(node)
    return path
