"""Choosing tokens from logits, and the one acceptance rule."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.inference import noise
from foredraft.inference.messages import Draft
from foredraft.inference.settings import Sampling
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


def temperature(sampling: Sampling) -> float:
    """Within the range that float32 can work with."""
    return float(min(max(sampling.temperature, TINY), HUGE))


def warp_sparse(logits: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor | None]:
    """Logits after temperature, top-k and top-p; with their columns, unless they are still all there."""
    size = logits.shape[-1]
    columns = None
    if sampling.top_k is not None and sampling.top_k < size:
        logits, columns = top(logits, sampling.top_k)
    scores = logits.float()
    if sampling.temperature < COLD:
        scores = scores - scores.amax(-1, keepdim=True)
    scores = scores / temperature(sampling)
    if sampling.top_p == 1:
        return scores, columns
    lse = scores.logsumexp(-1, keepdim=True)
    if columns is None:
        best, columns = scores.topk(min(NUCLEUS, size) if scores.is_cpu else size)
        if best.shape[-1] < size and (best - lse).exp().sum(-1).min() < sampling.top_p:
            best, columns = scores.topk(size)
        scores = best
    probs = (scores - lse).exp()
    outside = probs.cumsum(-1) - probs >= max(sampling.top_p, TINY)
    return scores.masked_fill(outside, -torch.inf), columns


def warp(logits: Tensor, sampling: Sampling) -> Tensor:
    """Logits after temperature, top-k and top-p, in their own columns."""
    scores, columns = warp_sparse(logits, sampling)
    if columns is None:
        return scores
    return scores.new_full(logits.shape, -torch.inf).scatter_(-1, columns, scores)


def alike(samplings: Sequence[Sampling]) -> Iterator[tuple[Sampling, slice]]:
    """Each stretch of a batch's requests that sample in the same way. Slices, which a CUDA graph can hold."""
    start = 0
    for sampling, stretch in groupby(samplings):
        end = start + len(list(stretch))
        yield sampling, slice(start, end)
        start = end


def warp_each(logits: Tensor, samplings: Sequence[Sampling]) -> Tensor:
    """`warp`, with one sampling for each request of `logits` [requests, rows, vocabulary]."""
    return _joined([warp(logits[requests], sampling) for sampling, requests in alike(samplings)])


def with_shared_noise(
    logits: Tensor, seeds: Tensor, positions: Tensor, vocabulary: Tensor, samplings: Sequence[Sampling]
) -> Tensor:
    """A drafter's `logits` [requests, rows, draft vocabulary], with the noise that the target will add at `positions`.

    Those of greedy requests stay as they are.
    """
    parts = []
    for sampling, requests in alike(samplings):
        part = logits[requests]
        if sampling.temperature > 0:
            gumbel_noise = noise.gumbel(noise.keys(seeds[requests], positions[requests]), vocabulary)
            part = (warp(part, sampling) + gumbel_noise) * temperature(sampling)
        parts.append(part)
    return _joined(parts)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def sample(logits: Tensor, keys: Tensor, sampling: Sampling) -> Tensor:
    scores, columns = warp_sparse(logits, sampling)
    if columns is None:
        return argmax(scores + noise.gumbel(keys, torch.arange(scores.shape[-1], device=scores.device)))
    return columns.gather(-1, argmax(scores + noise.gumbel(keys, columns))[..., None])[..., 0]


def choose(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    drafts: list[Draft],
    vocabulary: Tensor | None,
    sampling: Sampling,
) -> Tensor:
    """The target's sampled token after each node, from logits [requests, nodes, vocabulary].

    Against a fixed proposal that is a plain sample, which matches a drafted x with probability p(x). Against one
    drawn from q it is x with probability min(1, p(x) / q(x)), and otherwise a sample of what p has more than q.
    A copied token is a fixed proposal, and its row of q is all zeros.
    """
    keys = noise.keys(seeds, positions)
    if vocabulary is None or all(draft.probabilities is None for draft in drafts):
        return sample(logits, keys, sampling)
    p = warp(logits, sampling).softmax(-1)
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
