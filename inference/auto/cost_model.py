"""What a round yields and costs. `auto` feeds it timed passes, the planner projected ones, validation weight counts."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from foredraft.inference.settings import DecodeSettings
from foredraft.models.drafter import Profile

KS = (1, 2, 3, 4, 5, 6, 7, 9)
BUDGETS = (4, 8, 16, 32, 64, 128)

Timer = Callable[[int, int], float]  # seconds for a pass over (requests, rows of each)


def free(requests: int, rows: int) -> float:
    return 0.0


def one_pass_per_token(k: int) -> int:
    return k


@dataclass(frozen=True)
class Curves:
    """Acceptance and hit rates. A draft's `origin` is a `redraft`, a `hit` or the n-gram `lookup`."""

    acceptance: tuple[float, ...]  # by position, given that those before were accepted; the last stands for the rest
    miss: float  # F guesses at one node miss the bonus token with probability miss * F ** -power
    power: float
    lookup_acceptance: float
    staleness: float = 0.0  # the share of acceptance that a hit's draft loses, by starting deeper

    @classmethod
    def of(cls, profile: Profile, copy: bool = True) -> "Curves":
        acceptance = profile.copying_acceptance if copy and profile.copying_acceptance else (profile.acceptance,)
        return cls(acceptance, profile.miss, profile.power, profile.lookup_acceptance)

    def reach_probs(self, k: int, origin: str) -> list[float]:
        """The probability that at least 0, 1, ... K tokens are accepted."""
        rates = (self.lookup_acceptance,) if origin == "lookup" else self.acceptance
        discount = 1 - self.staleness if origin == "hit" else 1
        probs = [1.0]
        for position in range(k):
            rate = discount * rates[min(position, len(rates) - 1)]
            probs.append(probs[-1] * rate)
        return probs

    def tokens(self, k: int, origin: str = "redraft") -> float:
        return sum(self.reach_probs(k, origin))

    def hit_rate(self, k: int, budget: int, origin: str = "redraft") -> float:
        """With each guess spent where it gains most."""
        return _hit_rate(self, k, budget, origin)

    def steady_state(self, k: int, budget: int, fast: bool) -> tuple[float, float]:
        """The hit rate and tokens a round of ssd, where each round's draft comes from the outcome before it."""
        fallback = "lookup" if fast else "redraft"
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
    draft: Timer
    wave: int  # branches drafted as one batch
    repair: Timer | None = None  # None: it takes as long as any other pass of the drafter
    guess: Timer = free  # choosing outcomes, over (requests, nodes)
    link: Timer = free  # one message each way, over (requests, tokens)
    reads_taps: bool = True
    draft_passes: Callable[[int], int] = one_pass_per_token  # for a draft of depth K; a block drafter needs 1

    def repairing(self, settings: DecodeSettings, batch: int) -> float:
        """Updating the drafter's cache with a verdict's taps. It is also a redraft's first pass."""
        return (self.repair or self.draft)(batch, settings.depth + 1)

    def redrafting(self, settings: DecodeSettings, batch: int) -> float:
        """The passes that follow the repair."""
        return (self.draft_passes(settings.depth) - 1) * self.draft(batch, settings.width)

    def guessing(self, settings: DecodeSettings, batch: int, carried: float = 1.0) -> float:
        """The glue, and the choice of outcomes. `carried` is the probability that all drafts come with their states."""
        unroll_prob = self.reads_taps * (1 if settings.glue == "fresh" else 1 - carried)
        passes = 1 + unroll_prob * (self.draft_passes(settings.depth) - 1)
        return passes * self.draft(batch, settings.size) + self.guess(batch, settings.size + 1)

    def expect(self, settings: DecodeSettings, batch: int, fast: bool = False) -> Expected:
        if settings.mode == "ar":
            return Expected(1.0, self.verify(batch, 1))
        if settings.mode == "sd":
            tokens = self.curves.tokens(settings.depth)
            return Expected(tokens, self.seconds(settings, batch, 0.0, tokens))
        hit, tokens = self.curves.steady_state(settings.depth, int(settings.budget), fast)
        return Expected(tokens, self.seconds(settings, batch, hit, tokens, fast), hit)

    def seconds(self, settings: DecodeSettings, batch: int, hit: float, tokens: float, fast: bool = False) -> float:
        """A round of sd or ssd, at this hit rate and these tokens a round."""
        verify, repair = self.verify(batch, settings.size + 1), self.repairing(settings, batch)
        if settings.mode == "sd":
            return verify + repair + self.redrafting(settings, batch)
        verify += self.link(batch, math.ceil(tokens))
        all_hit = hit**batch
        slack = verify - self.guessing(settings, batch, all_hit if fast else 1)
        wait_after_hits = self._branch_wait(settings, batch, hit, slack - repair)
        if fast:
            return verify + wait_after_hits
        # A miss redrafts only its own row, but the whole batch waits for it. The next glue then needs no repair.
        redraft = repair + self.redrafting(settings, max(1, round(batch * (1 - hit))))
        wait_after_miss = self._branch_wait(settings, batch, hit, slack)
        return verify + all_hit * wait_after_hits + (1 - all_hit) * (redraft + wait_after_miss)

    def uninterrupted_seconds(self, k: int, hit: float) -> float:
        """A round of ssd for one chain, by Saguaro's formula alone: a hit waits until all branches are drafted."""
        verify, step, passes = self.verify(1, k + 1), self.draft(1, 1), self.draft_passes(k)
        drafting_ahead = (passes + 2) * step  # the repair and the glue come first
        return hit * max(verify, drafting_ahead) + (1 - hit) * (verify + passes * step)

    def _branch_wait(self, settings: DecodeSettings, batch: int, hit: float, slack: float) -> float:
        """How long a verdict that comes `slack` after the glue waits for the pass under way, and for its branch."""
        k, budget, wave = settings.depth, int(settings.budget), settings.wave(self.wave)
        passes = self.draft_passes(k)
        step = self.draft(batch, min(budget, wave) * settings.width)
        if slack >= step * passes * math.ceil(budget / wave):
            return 0.0

        def covered_by(waves: int) -> float:
            """The probability that no request needs a branch beyond these waves."""
            within = self.curves.hit_rate(k, min(waves * wave, budget))
            return (1 - hit + hit * within / (self.curves.hit_rate(k, budget) or 1)) ** batch

        waves_done, passes_done = divmod(math.ceil(max(slack, 0) / step), passes)
        drafted, begun = covered_by(waves_done), covered_by(waves_done + 1)
        passes_left = (begun - drafted) * (passes - passes_done) + (1 - begun) * passes
        under_way = step / 2 if slack > 0 else -slack
        return under_way + passes_left * self.draft(batch, settings.width)

    def speed(self, settings: DecodeSettings, batch: int, fast: bool = False) -> float:
        """Tokens a second for each request."""
        expected = self.expect(settings, batch, fast)
        return expected.tokens / expected.seconds

    def choose(
        self, settings: DecodeSettings, ks: Sequence[int] = KS, budgets: Sequence[int] = BUDGETS
    ) -> DecodeSettings:
        """Of all that are within 1% of the fastest, the least K and budget."""
        if settings.k != "auto":
            ks = [settings.depth]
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
