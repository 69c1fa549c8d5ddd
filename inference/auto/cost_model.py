"""What a round yields and costs. `auto` feeds it timed passes, the planner projected ones, validation weight counts."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.branch_cache import branches_in_wave
from foredraft.models.drafter import Profile

KS = (1, 2, 3, 4, 5, 6, 7, 9)
BUDGETS = (1, 2, 4, 8, 16, 32, 64, 128)

Timer = Callable[[int, int], float]  # seconds for a pass over (requests, rows of each)


def free(requests: int, rows: int) -> float:
    return 0.0


@dataclass(frozen=True)
class Curves:
    """Acceptance and hit rates. A draft's `origin` is a `redraft`, a `hit`, a `blind` block or the n-gram `lookup`."""

    acceptance: tuple[float, ...]  # by position, given that those before were accepted; the last stands for the rest
    miss: float  # F guesses at one node miss the bonus token with probability miss * F ** -power
    power: float
    lookup_acceptance: float
    staleness: float = 0.0  # the share of acceptance that a hit's draft loses, by starting deeper
    blindness: float = 0.0  # the share of the rest that a blind block loses, by lacking the bonus token too

    @classmethod
    def of(cls, profile: Profile, copy: bool = True) -> "Curves":
        acceptance = profile.copying_acceptance if copy and profile.copying_acceptance else (profile.acceptance,)
        losses = profile.staleness, profile.blindness
        return cls(acceptance, profile.miss, profile.power, profile.lookup_acceptance, *losses)

    def reach_probs(self, k: int, origin: str) -> list[float]:
        """The probability that at least 0, 1, ... K tokens are accepted."""
        rates = (self.lookup_acceptance,) if origin == "lookup" else self.acceptance
        discount = 1 - self.staleness if origin in ("hit", "blind") else 1
        if origin == "blind":
            discount *= 1 - self.blindness
        probs = [1.0]
        for position in range(k):
            rate = min(discount * rates[min(position, len(rates) - 1)], 1)
            probs.append(probs[-1] * rate)
        return probs

    def tokens(self, k: int, origin: str = "redraft") -> float:
        return sum(self.reach_probs(k, origin))

    def hit_rate(self, k: int, budget: int, origin: str = "redraft") -> float:
        """With each guess spent where it gains most."""
        return _hit_rate(self, k, budget, origin)

    def steady_state(self, k: int, budget: int, fallback: str) -> tuple[float, float]:
        """The hit rate and tokens a round of ssd, where a miss gets a draft whose origin is `fallback`."""
        after_hit, after_miss = self.hit_rate(k, budget, "hit"), self.hit_rate(k, budget, fallback)
        hit = after_miss / (1 - after_hit + after_miss) if after_miss else 0.0
        return hit, hit * self.tokens(k, "hit") + (1 - hit) * self.tokens(k, fallback)


@lru_cache(4096)
def _hit_rate(curves: Curves, k: int, budget: int, origin: str) -> float:
    end_probs = [here - beyond for here, beyond in pairwise([*curves.reach_probs(k, origin), 0])]
    miss_probs = [1.0] + [curves.miss * guesses**-curves.power for guesses in range(1, budget + 1)]
    if origin == "lookup":  # the drafter's best token was not sent, so it is one more guess, and the likeliest
        best_is_wrong = min((1 - curves.acceptance[0]) / (1 - curves.lookup_acceptance), 1)
        miss_probs = [1.0] + [best_is_wrong * prob for prob in miss_probs[:-1]]
    gains = (end * (before - after) for end in end_probs for before, after in pairwise(miss_probs))
    return sum(heapq.nlargest(budget, gains))


class Expected(NamedTuple):
    """A round, on average."""

    tokens: float
    seconds: float
    hit_rate: float | None = None


@dataclass(frozen=True)
class Costs:
    """Saguaro's speed-up formula, extended to a verdict that interrupts the drafting of branches."""

    curves: Curves
    verify: Timer
    draft: Timer  # one depth more
    wave: int  # a request's rows in a pass over branches
    repair: Timer | None = None  # None: it takes as long as any other pass of the drafter
    guess: Timer = free  # choosing outcomes, over (requests, nodes)
    link: Timer = free  # one message each way, over (requests, tokens)
    reads_taps: bool = True
    longest: int | None = None  # the largest K that the drafter allows

    def fallback(self, settings: DecodeSettings, fast: bool) -> str:
        """The origin of a miss's draft."""
        return "lookup" if fast else "redraft"

    def wave_branches(self, settings: DecodeSettings) -> int:
        return branches_in_wave(settings, self.wave, branch_rows=1)

    def steps(self, settings: DecodeSettings, batch: int, roots: int) -> list[float]:
        """Each depth of the branches from `roots` outcomes of each request."""
        return [self.draft(batch, roots * settings.width)] * settings.depth

    def caching(self, settings: DecodeSettings, batch: int) -> float:
        """Updating the drafter's cache with a verdict's taps, where no draft is asked for."""
        return self.repairing(settings, batch)

    def preparing(self, settings: DecodeSettings, batch: int) -> float:
        """The work for misses that comes between the glue and the branches."""
        return 0.0

    def repairing(self, settings: DecodeSettings, batch: int) -> float:
        """From a verdict's taps to a redraft's first token."""
        return (self.repair or self.draft)(batch, settings.depth + 1)

    def redrafting(self, settings: DecodeSettings, batch: int) -> float:
        """The depths that follow the repair."""
        return (settings.depth - 1) * self.draft(batch, settings.width)

    def guessing(self, settings: DecodeSettings, batch: int, carried: float = 1.0) -> float:
        """The glue, and the choice of outcomes. `carried` is the probability that all drafts come with their states."""
        unroll_prob = self.reads_taps * (1 if settings.glue == "fresh" else 1 - carried)
        passes = 1 + unroll_prob * (settings.depth - 1)
        return passes * self.draft(batch, settings.size) + self.guess(batch, settings.size + 1)

    def expect(self, settings: DecodeSettings, batch: int, fast: bool = False) -> Expected:
        if settings.mode == "ar":
            return Expected(1.0, self.verify(batch, 1))
        if settings.mode == "sd":
            tokens = self.curves.tokens(settings.depth)
            return Expected(tokens, self.seconds(settings, batch, 0.0, tokens))
        hit, tokens = self.curves.steady_state(settings.depth, int(settings.budget), self.fallback(settings, fast))
        return Expected(tokens, self.seconds(settings, batch, hit, tokens, fast), hit)

    def seconds(self, settings: DecodeSettings, batch: int, hit: float, tokens: float, fast: bool = False) -> float:
        """A round of sd or ssd, at this hit rate and these tokens a round."""
        verify = self.verify(batch, settings.size + 1)
        if settings.mode == "sd":
            return verify + self.repairing(settings, batch) + self.redrafting(settings, batch)
        verify += self.link(batch, math.ceil(tokens))
        all_hit = hit**batch
        slack = verify - self.guessing(settings, batch, all_hit if fast else 1) - self.preparing(settings, batch)
        wait_after_hits = self._branch_wait(settings, batch, hit, slack - self.caching(settings, batch))
        fallback, misses = self.fallback(settings, fast), max(1, round(batch * (1 - hit)))
        if fallback == "lookup":
            return verify + wait_after_hits
        if fallback == "blind":
            return verify + wait_after_hits + (1 - all_hit) * settings.depth * self.draft(misses, settings.width)
        # A miss redrafts only its own row, but the whole batch waits for it. The next glue then needs no repair.
        redraft = self.repairing(settings, batch) + self.redrafting(settings, misses)
        wait_after_miss = self._branch_wait(settings, batch, hit, slack)
        return verify + all_hit * wait_after_hits + (1 - all_hit) * (redraft + wait_after_miss)

    def uninterrupted_seconds(self, k: int, hit: float) -> float:
        """A round of ssd for one chain, by Saguaro's formula alone: a hit waits until all branches are drafted."""
        settings = DecodeSettings("ssd", k)
        verify, drafting = self.verify(1, k + 1), sum(self.steps(settings, 1, 1))
        drafting_ahead = self.caching(settings, 1) + self.guessing(settings, 1) + self.preparing(settings, 1) + drafting
        miss = k * self.draft(1, 1)  # all of a redraft, or the Markov head over a blind block
        return hit * max(verify, drafting_ahead) + (1 - hit) * (verify + miss)

    def _branch_wait(self, settings: DecodeSettings, batch: int, hit: float, slack: float) -> float:
        """How long a verdict that comes `slack` after the glue waits for the pass under way, and for its branch."""
        k, budget, wave = settings.depth, int(settings.budget), self.wave_branches(settings)
        steps = self.steps(settings, batch, min(budget, wave))
        if slack >= sum(steps) * math.ceil(budget / wave):
            return 0.0

        def covered_by(waves: int) -> float:
            """The probability that no request needs a branch beyond these waves."""
            within = self.curves.hit_rate(k, min(waves * wave, budget))
            return (1 - hit + hit * within / (self.curves.hit_rate(k, budget) or 1)) ** batch

        waves_done, into_wave = divmod(max(slack, 0), sum(steps))
        steps_begun = sum(start < into_wave for start in accumulate(steps[:-1], initial=0.0))
        drafted, begun = covered_by(int(waves_done)), covered_by(int(waves_done) + 1)
        alone = self.steps(settings, batch, 1)
        # A verdict falls into a step in proportion to its length, and then waits for half of it.
        under_way = sum(step**2 for step in steps) / (2 * sum(steps)) if slack > 0 else -slack
        return under_way + (begun - drafted) * sum(alone[steps_begun:]) + (1 - begun) * sum(alone)

    def speed(self, settings: DecodeSettings, batch: int, fast: bool = False) -> float:
        """Tokens a second for each request."""
        expected = self.expect(settings, batch, fast)
        return expected.tokens / expected.seconds

    def choose(
        self, settings: DecodeSettings, ks: Sequence[int] = KS, budgets: Sequence[int] = BUDGETS
    ) -> DecodeSettings:
        """Of all that are within 1% of the fastest, the least K and budget."""
        if settings.k != "auto":
            ks = [settings.depth_within(self.longest)]
        elif self.longest:
            ks = sorted({min(k, self.longest) for k in ks})
        if settings.budget != "auto":
            budgets = [int(settings.budget)]
        elif settings.mode != "ssd":
            budgets = [1]
        options = [replace(settings, k=k, budget=budget) for k in ks for budget in budgets]
        speeds = [self.speed(option, settings.batch_size, settings.fallback == "fast") for option in options]
        return next(option for option, speed in zip(options, speeds, strict=True) if speed >= 0.99 * max(speeds))

    def fast_from(self, settings: DecodeSettings) -> int | None:
        """The batch size from which the fast fallback beats redrafting, among powers of two and the largest."""
        sizes = {2**power for power in range(1, settings.batch_size.bit_length())} | {settings.batch_size}
        switch = None
        for size in sorted(sizes, reverse=True):
            if self.speed(settings, size, fast=True) <= self.speed(settings, size):
                break
            switch = size
        return switch


@dataclass(frozen=True, kw_only=True)
class BlockCosts(Costs):
    """Of a block drafter. `draft` is a step of the Markov head, and `repair` includes the fresh block."""

    layers: Timer  # a pass of the layers and the head
    block_size: int
    context: Timer = free  # storing new taps

    def fallback(self, settings: DecodeSettings, fast: bool) -> str:
        return "blind" if settings.fallback == "auto" else super().fallback(settings, fast)

    def wave_branches(self, settings: DecodeSettings) -> int:
        return branches_in_wave(settings, self.wave, self.block_size)

    def steps(self, settings: DecodeSettings, batch: int, roots: int) -> list[float]:
        first, *further = super().steps(settings, batch, roots)
        return [self.layers(batch, roots * self.block_size) + first, *further]

    def caching(self, settings: DecodeSettings, batch: int) -> float:
        return self.context(batch, settings.depth + 1)

    def preparing(self, settings: DecodeSettings, batch: int) -> float:
        return self.layers(batch, (settings.size + 1) * self.block_size) if settings.fallback == "auto" else 0.0

    def repairing(self, settings: DecodeSettings, batch: int) -> float:
        if self.repair:
            return super().repairing(settings, batch)
        return self.caching(settings, batch) + self.steps(settings, batch, 1)[0]

    def guessing(self, settings: DecodeSettings, batch: int, carried: float = 1.0) -> float:
        nodes = settings.size + 1
        return self.layers(batch, nodes) + self.draft(batch, nodes) + self.guess(batch, nodes)

    def fast_from(self, settings: DecodeSettings) -> int | None:
        """A blind block takes the place of the fast fallback, at any batch size."""
        return None
