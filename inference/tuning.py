"""Filling in each `auto` under `decode`, from timed passes of both models and the drafter's profile."""

from dataclasses import replace
from typing import NamedTuple

from foredraft.inference.calibration import Costs
from foredraft.inference.payoff import RoundCosts
from foredraft.inference.settings import DecodeSettings

LONGEST_AUTO_DRAFT = 12
HOPELESS_CUTOFF = 0.9  # hardly any token is this sure
LEAST_GAIN = 1.02  # by which a mode must be projected to beat the simpler ones


class Plan(NamedTuple):
    """How to decode, with no `auto` left to choose."""

    settings: DecodeSettings
    fast_from: int | None = None  # the batch size from which a miss gets the fast fallback
    round_costs: RoundCosts | None = None  # given if drafting is to stop where it does not pay
    speedup: float | None = None  # projected, over ar


def tune(settings: DecodeSettings, costs: Costs, ar_seconds: float, guarded: bool) -> Plan:
    """For sd or ssd. `ar_seconds` is a pass of ar at this batch size."""
    batch = settings.batch_size
    fixed = costs.choose(settings if settings.chooses_k else replace(settings, k=settings.depth))
    # The fast fallback copies, so without copying it is used only if it is asked for.
    switches = settings.mode == "ssd" and settings.fallback == "auto" and batch > 1 and settings.copy
    fast_from = costs.fast_from(fixed) if switches else None
    fast = settings.fallback == "fast" or fast_from is not None
    cutoffs = _cutoffs(fixed, costs) if settings.chooses_k else None
    chosen = replace(fixed, k=len(cutoffs) + 1, cutoffs=cutoffs) if cutoffs else fixed
    round_costs = _round_costs(chosen, costs, ar_seconds, fast) if guarded else None
    return Plan(chosen, fast_from, round_costs, costs.speed(fixed, batch, fast) * ar_seconds)


def fastest(plans: list[Plan]) -> Plan:
    """`plans` go from the simplest mode on."""
    best = plans[0]
    for plan in plans[1:]:
        if (plan.speedup or 1) > LEAST_GAIN * (best.speedup or 1):
            best = plan
    return best


def _cutoffs(fixed: DecodeSettings, costs: Costs) -> list[float]:
    """One more token pays if its chance is above the tokens that its time would yield otherwise.

    `fixed` has the best K for all rounds alike. A batch is verified at the length of its longest draft, so up to that K
    its rows cost nothing, and beyond it one draft has to pay for all.
    """
    batch, expected = fixed.batch_size, costs.expect(fixed, fixed.batch_size)
    tokens_per_second = batch * expected.tokens / expected.seconds
    waited_for = 1 - (expected.hit_rate or 0) ** batch
    cutoffs: list[float] = []
    for length in range(1, LONGEST_AUTO_DRAFT):
        one_more_row = max(costs.verify(batch, length + 2) - costs.verify(batch, length + 1), 0)
        cutoff = tokens_per_second * (one_more_row + waited_for * costs.draft(batch, 1))
        if batch > 1 and length < fixed.depth:
            cutoff = 0.0
        if cutoff > HOPELESS_CUTOFF:
            break
        cutoffs.append(round(cutoff, 3))
    return cutoffs


def _round_costs(settings: DecodeSettings, costs: Costs, ar_seconds: float, fast: bool) -> RoundCosts:
    batch, drafted, hit = settings.batch_size, [], []
    for length in range(1, settings.size + 1):
        own = replace(settings, k=length) if settings.cutoffs else settings
        verify = costs.verify(batch, own.size + 1)
        drafting = 0 if fast and settings.mode == "ssd" else costs.repairing(own, batch) + costs.redrafting(own, batch)
        drafted.append((verify + drafting) / ar_seconds)
        hit.append(verify / ar_seconds)
    return RoundCosts(drafted, hit)
