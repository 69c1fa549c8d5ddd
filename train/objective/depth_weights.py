"""An objective says how much each chain counts at each depth. A chain whose weight is zero is dropped."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.models.common.plugins import TARGET, bind, explaining_failure
from foredraft.models.errors import require
from foredraft.train.settings import ObjectiveSettings

# From each chain's acceptance at the depths so far, [chains, depth], to its weight at the next, [chains].
Objective = Callable[[Tensor], Tensor]

MAX_DEPTHS = 256  # an objective that goes on for longer is taken never to end


def ssd(accepted: Tensor, k: int, decay: float = 1.0) -> Tensor:
    """How often SSD gets to this depth, times `decay` a depth: without it, the deep steps of easy text dominate.

    The glue follows a chain for as long as it is accepted, up to depth K. Where it ends, at its first
    rejection or at depth K, a branch forks off with the bonus token and drafts K depths more.
    """
    depth = accepted.shape[1]
    reached = F.pad(accepted, (1, 0), value=1).cumprod(dim=1)  # whether all before each depth were accepted
    weight = reached[:, depth] * (depth <= k)
    for fork in range(max(depth - k, 0), min(depth, k + 1)):
        forks_here = reached[:, fork] * (1 - accepted[:, fork]) if fork < k else reached[:, k]
        branch_accepted = accepted[:, fork + 1 :].prod(dim=1)
        weight = weight + forks_here * branch_accepted
    return weight * decay**depth


def reach(accepted: Tensor, k: int, decay: float) -> Tensor:
    """How often sd gets to this depth: no fork. The control that tells what the fork is worth."""
    depth = accepted.shape[1]
    return accepted.prod(dim=1) * (decay**depth if depth < k else 0.0)


def soft_reach(accepted: Tensor, decay: float) -> Tensor:
    """For a block, whose rows run even if no draft gets to them: each rejection before a row halves its weight."""
    return ((1 + accepted) / 2).prod(dim=1) * decay ** accepted.shape[1]


def sync(accepted: Tensor, steps: int, decay: float) -> Tensor:
    """EAGLE-3's training-time test: a fixed unroll whose weights decay with depth."""
    depth = accepted.shape[1]
    return accepted.new_full((len(accepted),), decay**depth if depth < steps else 0.0)


def make_objective(settings: ObjectiveSettings, k: int) -> Objective:
    plugin = {TARGET: f"{__name__}.{settings.name}"} if settings.function is None else settings.function
    return bind(plugin, "objective", k=k, steps=settings.steps, decay=settings.decay)


def unroll_depths(objective: Objective) -> int:
    """How many depths a chain runs if all its tokens are accepted."""
    ended = (depth for depth in range(MAX_DEPTHS) if not objective(torch.ones(1, depth)).any())
    return next(ended, MAX_DEPTHS)


def check_objective(settings: ObjectiveSettings, k: int) -> None:
    """Try a user's objective on made-up chains."""
    objective, plugin = make_objective(settings, k), settings.function or {}
    key, name = f"objective.{TARGET}", plugin[TARGET]
    with explaining_failure(plugin, "objective"):
        weights = objective(torch.ones(3, 0))
        valid = isinstance(weights, Tensor) and weights.shape == (3,) and weights.is_floating_point()
        require(valid, key, name, "a function from accepted [chains, depth] to float weights [chains]")
        require(bool((weights > 0).all()), key, name, "a function whose weights are above 0 at depth 0")
        require(unroll_depths(objective) < MAX_DEPTHS, key, name, "a function whose weights are 0 from some depth on")
