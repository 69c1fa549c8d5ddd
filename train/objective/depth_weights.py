"""An objective says how much each chain counts at each depth. A chain that counts for nothing is dropped."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from foredraft.train.settings import ObjectiveSettings

# From each chain's acceptance at the depths so far, [chains, depth], to its weight at the next, [chains].
Objective = Callable[[Tensor], Tensor]


def ssd(accepted: Tensor, k: int, decay: float = 1.0) -> Tensor:
    """How often SSD gets to this depth, faded by `decay`: unfaded, the deep steps of easy text crowd out the first.

    The glue follows a chain for as long as it is accepted, up to depth K. Where it ends, at its first
    rejection or at depth K, a branch forks off with the bonus token and drafts K depths more.
    """
    depth = accepted.shape[1]
    clean = F.pad(accepted, (1, 0), value=1).cumprod(dim=1)
    weight = clean[:, depth] * (depth <= k)
    for fork in range(max(depth - k, 0), min(depth, k + 1)):
        forks = clean[:, fork] * (1 - accepted[:, fork]) if fork < k else clean[:, k]
        weight = weight + forks * accepted[:, fork + 1 :].prod(dim=1)
    return weight * decay**depth


def reach(accepted: Tensor, k: int, decay: float) -> Tensor:
    """How often sd gets to this depth: no fork. The control that tells what the fork is worth."""
    depth = accepted.shape[1]
    return accepted.prod(dim=1) * (decay**depth if depth < k else 0.0)


def sync(accepted: Tensor, steps: int, decay: float) -> Tensor:
    """EAGLE-3's training-time test: a fixed unroll that fades with depth."""
    depth = accepted.shape[1]
    return accepted.new_full((len(accepted),), decay**depth if depth < steps else 0.0)


def make_objective(settings: ObjectiveSettings, k: int) -> Objective:
    if settings.name == "sync":
        return partial(sync, steps=settings.steps, decay=settings.decay)
    return partial(ssd if settings.name == "ssd" else reach, k=k, decay=settings.decay)
