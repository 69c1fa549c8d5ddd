"""Filling in each `auto` under `decode`, from timed passes of both models and the drafter's profile."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from foredraft.inference.auto.cost_model import Costs, Curves, free
from foredraft.inference.auto.payoff import RoundCosts
from foredraft.inference.auto.timing import Timers
from foredraft.inference.runtime.placement import Placement
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.branch_cache import wave_size
from foredraft.models.drafter import Profile
from foredraft.models.errors import ForedraftError

log = logging.getLogger(__name__)

LONGEST_AUTO_DRAFT = 12
HOPELESS_CUTOFF = 0.9  # hardly any token is this sure
LEAST_LEAF_CUTOFF = 0.04  # timings are too coarse to say that a row is free
LEAST_GAIN = 1.02  # by which a mode must be projected to beat the simpler ones


class TunedSettings(NamedTuple):
    """How to decode, with no `auto` left to choose."""

    settings: DecodeSettings
    fast_from: int | None = None  # the batch size from which a miss gets the fast fallback
    round_costs: RoundCosts | None = None  # given if drafting is to stop where it does not pay
    speedup: float | None = None  # projected, over ar


class Tuner:
    """`confined` means on just the cores that ssd's verifier has."""

    def __init__(self, timers: Timers, placement: Placement, profile: Callable[[], Profile] | None) -> None:
        """`profile` gives the drafter's, if there is a drafter. It may have to be fitted first."""
        self.timers, self.placement, self.profile = timers, placement, profile
        self.plans: dict[str, TunedSettings] = {}

    def plan(self, settings: DecodeSettings, confined: bool = False) -> TunedSettings:
        if (key := repr((settings, confined))) not in self.plans:
            plan = self._choose_mode(settings) if settings.mode == "auto" else self._tune(settings, confined=confined)
            self.plans[key] = plan
            if plan.speedup is not None:
                log.info("Calibrated: %s", _describe(plan.settings))
        return self.plans[key]

    def ar_seconds(self, batch: int, confined: bool = False) -> float:
        """For a pass."""
        return self.timers.target(self.placement.verifier_cores if confined else None)(batch, 1)

    def costs(self, settings: DecodeSettings, confined: bool = False) -> Costs:
        """Of sd or ssd, with each side on the hardware that it has in that mode."""
        place, timers = self.placement, self.timers
        if self.profile is None:
            raise ForedraftError(f"checkpoint is not set, and decode.mode={settings.mode} needs a drafter")
        curves = Curves.of(self.profile(), settings.copy)
        if settings.mode == "sd":
            cores = place.verifier_cores if confined else None
            return Costs(curves, timers.target(cores), timers.drafter(place.verifier, cores), 1, timers.repair(cores))
        if place.served:  # as if the service always kept up
            return Costs(curves, timers.target(None), free, 1)
        draft = timers.drafter(place.speculator, place.speculator_cores)
        return Costs(curves, timers.target(place.verifier_cores), draft, wave_size(place.speculator))

    def _choose_mode(self, settings: DecodeSettings) -> TunedSettings:
        ar = replace(settings, mode="ar")
        if self.profile is None:
            return TunedSettings(ar)
        if self.placement.served:
            return self._tune(replace(settings, mode="ssd"), guarded=True)
        modes = ["sd"] if self.placement.shared else ["sd", "ssd"]
        plans = [self._tune(replace(settings, mode=mode), guarded=True) for mode in modes]
        # A tree is credited with only a chain's tokens, which would favour ar. If it does lose, drafting stops.
        return fastest(plans if settings.width > 1 else [TunedSettings(ar, speedup=1.0), *plans])

    def _tune(self, settings: DecodeSettings, guarded: bool = False, confined: bool = False) -> TunedSettings:
        ssd, served, guarded = settings.mode == "ssd", self.placement.served, guarded or settings.chooses_k
        switches = ssd and settings.fallback == "auto" and settings.batch_size > 1 and not served
        if settings.mode == "ar":
            return TunedSettings(settings)
        if not (guarded or switches or (ssd and settings.budget == "auto")):
            return TunedSettings(replace(settings, k=settings.depth))
        plan = tune(settings, self.costs(settings, confined), self.ar_seconds(settings.batch_size, confined), guarded)
        return plan._replace(fast_from=None) if served else plan


def _describe(settings: DecodeSettings) -> str:
    if settings.mode == "ar":
        return "ar, because drafting would not pay"
    length = f"drafts of up to {settings.k} tokens" if settings.cutoffs else f"k={settings.k}"
    budget = f", budget={settings.budget}" if settings.mode == "ssd" else ""
    return f"{settings.mode}, {length}{budget}"


def tune(settings: DecodeSettings, costs: Costs, ar_seconds: float, guarded: bool) -> TunedSettings:
    """For sd or ssd. `ar_seconds` is a pass of ar at this batch size."""
    batch = settings.batch_size
    fixed = costs.choose(settings if settings.chooses_k else replace(settings, k=settings.depth))
    # The fast fallback copies, so without copying it is used only if it is asked for.
    switches = settings.mode == "ssd" and settings.fallback == "auto" and batch > 1 and settings.copy
    fast_from = costs.fast_from(fixed) if switches else None
    fast = settings.fallback == "fast" or fast_from is not None
    chosen = _varying(fixed, costs) if settings.chooses_k else fixed
    round_costs = _round_costs(chosen, costs, fast) if guarded else None
    return TunedSettings(chosen, fast_from, round_costs, costs.speed(fixed, batch, fast) * ar_seconds)


def fastest(plans: list[TunedSettings]) -> TunedSettings:
    """`plans` go from the simplest mode on."""
    best = plans[0]
    for plan in plans[1:]:
        if (plan.speedup or 1) > LEAST_GAIN * (best.speedup or 1):
            best = plan
    return best


def _varying(fixed: DecodeSettings, costs: Costs) -> DecodeSettings:
    """One more token pays if its chance is above the tokens that its time would yield otherwise.

    `fixed` has the best K for all rounds alike. A batch is verified at the length of its longest draft, so up to that K
    its rows cost nothing, and beyond it one draft has to pay for all.
    """
    batch, expected = fixed.batch_size, costs.expect(fixed, fixed.batch_size)
    tokens_per_second = batch * expected.tokens / expected.seconds
    waited_for = 1 - (expected.hit_rate or 0) ** batch
    cutoffs, leaf_cutoffs = list[float](), list[float]()
    for size in range(1, LONGEST_AUTO_DRAFT):
        one_more_row = max(costs.verify(batch, size + 2) - costs.verify(batch, size + 1), 0)
        cutoff = tokens_per_second * (one_more_row + waited_for * costs.draft(batch, 1))
        if batch > 1 and size < fixed.depth:
            cutoff = 0.0
        if cutoff > HOPELESS_CUTOFF:
            break
        cutoffs.append(round(cutoff, 3))
        leaf_cutoffs.append(round(min(max(tokens_per_second * one_more_row, LEAST_LEAF_CUTOFF), 1), 3))
    if not cutoffs:
        return fixed
    leaves = batch == 1 and fixed.service is None and not fixed.samples_drafts
    return replace(fixed, k=len(cutoffs) + 1, cutoffs=cutoffs, leaf_cutoffs=leaf_cutoffs if leaves else None)


def _round_costs(settings: DecodeSettings, costs: Costs, fast: bool) -> RoundCosts:
    batch, waits = settings.batch_size, not (fast and settings.mode == "ssd")
    plain = costs.verify(batch, 1)  # on the verifier's hardware, where a paused request goes on
    sizes = range(settings.size + 1)
    if settings.cutoffs:
        verify = [costs.verify(batch, size + 1) / plain for size in sizes]
    else:  # nearly all drafts have the full size, so the others are not timed
        verify = [1 + (costs.verify(batch, settings.size + 1) / plain - 1) * size / settings.size for size in sizes]
    first, further = costs.repairing(settings, batch), costs.draft(batch, settings.width)
    return RoundCosts(verify, waits * first / plain, waits * further / plain)
