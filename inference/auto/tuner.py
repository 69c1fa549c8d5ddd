"""Filling in each `auto` under `decode`, from timed passes of both models and the drafter's profile."""

import logging
from dataclasses import replace
from typing import NamedTuple

from foredraft.inference.auto.cost_model import BUDGETS, BlockCosts, Costs, Curves, free
from foredraft.inference.auto.payoff import RoundCosts
from foredraft.inference.auto.timing import Timers
from foredraft.inference.runtime.placement import Placement
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.branch_cache import wave_size
from foredraft.inference.speculator.interface import ProfileSource
from foredraft.inference.speculator.runner import block_settings, longest_draft
from foredraft.models.drafter import ASSUMED_PROFILE, Profile
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, LanguageModelCheckpoint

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

    def __init__(
        self,
        timers: Timers,
        placement: Placement,
        checkpoint: Checkpoint | LanguageModelCheckpoint | None,
        profile: ProfileSource,
    ) -> None:
        self.timers = timers
        self.placement = placement
        self.checkpoint = checkpoint
        self.profile = profile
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
        placement, timers = self.placement, self.timers
        curves = Curves.of(self._profile(settings.mode), settings.copy)
        if settings.mode == "ssd" and placement.served:  # as if the service always kept up
            return Costs(curves, timers.target(None), free, wave=1, longest=longest_draft(self.checkpoint))
        if settings.mode == "sd":
            device, cores = placement.verifier, placement.verifier_cores if confined else None
            verify, repair = timers.target(cores), timers.repair(cores)
        else:
            device, cores = placement.speculator, placement.speculator_cores
            verify, repair = timers.target(placement.verifier_cores), None
        draft = timers.drafter(device, cores)
        if (block := block_settings(self.checkpoint)) is None:
            return Costs(curves, verify, draft, wave_size(device), repair)
        return BlockCosts(
            curves,
            verify,
            draft,
            wave_size(device),
            repair,
            longest=block.drafts,
            layers=timers.layers(device, cores),
            block_size=block.block_size,
            context=draft,  # it reads about as many weights as the Markov head
        )

    def _profile(self, mode: str) -> Profile:
        if self.placement.served:  # fitting one would load the drafter here
            return (self.checkpoint and self.checkpoint.profile) or ASSUMED_PROFILE
        if self.checkpoint is None:
            raise ForedraftError(f"checkpoint is not set, and decode.mode={mode} needs a drafter")
        return self.profile()

    def _choose_mode(self, settings: DecodeSettings) -> TunedSettings:
        if self.placement.served:
            return self._tune(replace(settings, mode="ssd"), guarded=True)
        ar = replace(settings, mode="ar")
        if self.checkpoint is None:
            return TunedSettings(ar)
        modes = ["sd"] if self.placement.shared else ["sd", "ssd"]
        plans = [self._tune(replace(settings, mode=mode), guarded=True) for mode in modes]
        # A tree is credited with only a chain's tokens, which would favour ar. If it does lose, drafting stops.
        return fastest(plans if settings.width > 1 else [TunedSettings(ar, speedup=1.0), *plans])

    def _tune(self, settings: DecodeSettings, guarded: bool = False, confined: bool = False) -> TunedSettings:
        if settings.mode == "ar":
            return TunedSettings(settings)
        ssd, served = settings.mode == "ssd", self.placement.served
        guarded = guarded or settings.chooses_k
        if not settings.chooses_k:
            settings = replace(settings, k=settings.depth_within(longest_draft(self.checkpoint)))
        chooses_fallback = ssd and settings.fallback == "auto" and settings.batch_size > 1 and not served
        chooses_budget = ssd and settings.budget == "auto"
        if not (guarded or chooses_fallback or chooses_budget):
            return TunedSettings(settings)
        costs, ar_seconds = self.costs(settings, confined), self.ar_seconds(settings.batch_size, confined)
        plan = tune(settings, costs, ar_seconds, guarded, trees=self.timers.verifier.target.trees)
        return plan._replace(fast_from=None) if served else plan


def _describe(settings: DecodeSettings) -> str:
    if settings.mode == "ar":
        return "ar, because drafting would not pay"
    length = f"drafts of up to {settings.k} tokens" if settings.cutoffs else f"k={settings.k}"
    budget = f", budget={settings.budget}" if settings.mode == "ssd" else ""
    return f"{settings.mode}, {length}{budget}"


def tune(settings: DecodeSettings, costs: Costs, ar_seconds: float, guarded: bool, trees: bool = True) -> TunedSettings:
    """For sd or ssd. `ar_seconds` is a pass of ar at this batch size, and `trees` whether the target verifies them."""
    batch = settings.batch_size
    fixed = _best_fixed(settings, costs)
    # The fast fallback copies, so without copying it is used only if it is asked for.
    chooses_fallback = settings.mode == "ssd" and settings.fallback == "auto" and batch > 1 and settings.copy
    fast_from = costs.fast_from(fixed) if chooses_fallback else None
    fast = settings.fallback == "fast" or fast_from is not None
    chosen = _with_cutoffs(fixed, costs, trees) if settings.chooses_k else fixed
    round_costs = _round_costs(chosen, costs, fast) if guarded else None
    return TunedSettings(chosen, fast_from, round_costs, costs.speed(fixed, batch, fast) * ar_seconds)


def _best_fixed(settings: DecodeSettings, costs: Costs) -> DecodeSettings:
    if not settings.chooses_k:
        return costs.choose(replace(settings, k=settings.depth))
    if isinstance(costs, BlockCosts) and settings.mode == "ssd" and settings.budget != "auto":
        # A miss costs blocks next to nothing, and a late branch costs a pass. So the budget is only a limit.
        most = int(settings.budget)
        return costs.choose(replace(settings, budget="auto"), budgets=sorted({min(each, most) for each in BUDGETS}))
    return costs.choose(settings)


def fastest(plans: list[TunedSettings]) -> TunedSettings:
    """`plans` go from the simplest mode on."""
    best = plans[0]
    for plan in plans[1:]:
        if (plan.speedup or 1) > LEAST_GAIN * (best.speedup or 1):
            best = plan
    return best


def _with_cutoffs(fixed: DecodeSettings, costs: Costs, trees: bool) -> DecodeSettings:
    """One more token pays if its probability is above the tokens that its time would yield otherwise.

    `fixed` has the best K for all rounds alike. A batch is verified at the length of its longest draft, so up to that K
    its rows cost nothing, and beyond it one draft has to pay for all.
    """
    batch = fixed.batch_size
    expected = costs.expect(fixed, batch)
    tokens_per_second = batch * expected.tokens / expected.seconds
    wait_prob = 1 - (expected.hit_rate or 0) ** batch
    cutoffs, leaf_cutoffs = list[float](), list[float]()
    for size in range(1, min(LONGEST_AUTO_DRAFT, costs.longest or LONGEST_AUTO_DRAFT)):
        one_more_row = max(costs.verify(batch, size + 2) - costs.verify(batch, size + 1), 0)
        cutoff = tokens_per_second * (one_more_row + wait_prob * costs.draft(batch, 1))
        if batch > 1 and size < fixed.depth:
            cutoff = 0.0
        if cutoff > HOPELESS_CUTOFF:
            break
        cutoffs.append(round(cutoff, 3))
        leaf_cutoff = max(tokens_per_second * one_more_row, LEAST_LEAF_CUTOFF)
        leaf_cutoffs.append(round(min(leaf_cutoff, 1), 3))
    if not cutoffs:
        return fixed
    leaves = trees and batch == 1 and fixed.service is None and not fixed.samples_drafts
    return replace(fixed, k=len(cutoffs) + 1, cutoffs=cutoffs, leaf_cutoffs=leaf_cutoffs if leaves else None)


def _round_costs(settings: DecodeSettings, costs: Costs, fast: bool) -> RoundCosts:
    batch = settings.batch_size
    ar_pass = costs.verify(batch, 1)  # on the verifier's hardware, where a paused request goes on
    sizes = range(settings.size + 1)
    if settings.cutoffs:
        verify = [costs.verify(batch, size + 1) / ar_pass for size in sizes]
    else:  # nearly all drafts have the full size, so the others are not timed
        verify = [1 + (costs.verify(batch, settings.size + 1) / ar_pass - 1) * size / settings.size for size in sizes]
    if fast and settings.mode == "ssd":  # the verifier never waits for the drafter
        return RoundCosts(verify, 0.0, 0.0)
    return RoundCosts(verify, costs.repairing(settings, batch) / ar_pass, costs.draft(batch, settings.width) / ar_pass)
