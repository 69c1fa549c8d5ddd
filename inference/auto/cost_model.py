"""What a round yields and costs. The engine times passes to fill in `auto`; the planner projects them."""

import heapq
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from foredraft.inference.settings import DecodeSettings
from foredraft.models.drafter import Profile

KS = (1, 2, 3, 4, 5, 6, 7, 9)
BUDGETS = (4, 8, 16, 32, 64, 128)

Timer = Callable[[int, int], float]  # seconds for a pass over (requests, rows of each)


def free(requests: int, rows: int) -> float:
    return 0.0


@dataclass(frozen=True)
class Curves:
    """How drafts and guesses fare. A drafter's `Profile` holds the simplest case."""

    acceptance: tuple[float, ...]  # by position, given that those before were accepted; the last stands for the rest
    miss: float  # F guesses at one node miss the bonus token with chance miss * F ** -power
    power: float
    lookup_acceptance: float
    staleness: float = 0.0  # the share of acceptance that a hit's draft loses, by starting deeper

    @classmethod
    def of(cls, profile: Profile, copy: bool = True) -> "Curves":
        acceptance = profile.copying_acceptance if copy and profile.copying_acceptance else (profile.acceptance,)
        return cls(acceptance, profile.miss, profile.power, profile.lookup_acceptance)

    def reached(self, k: int, origin: str) -> list[float]:
        """The chance of getting to each node, for a draft from a `redraft`, a `hit` or the `lookup`."""
        rates = (self.lookup_acceptance,) if origin == "lookup" else self.acceptance
        kept = 1 - self.staleness if origin == "hit" else 1
        return list(accumulate((kept * rates[min(place, len(rates) - 1)] for place in range(k)), mul, initial=1.0))

    def tokens(self, k: int, origin: str = "redraft") -> float:
        return sum(self.reached(k, origin))

    def hit_rate(self, k: int, budget: int, origin: str = "redraft") -> float:
        """With each guess spent where it gains most."""
        return _hit_rate(self, k, budget, origin)

    def steady(self, k: int, budget: int, fast: bool) -> tuple[float, float]:
        """The hit rate and tokens a round of ssd, where each round's draft comes from the outcome before it."""
        fallback = "lookup" if fast else "redraft"
        again, anew = self.hit_rate(k, budget, "hit"), self.hit_rate(k, budget, fallback)
        hit = anew / (1 - again + anew) if anew else 0.0
        return hit, hit * self.tokens(k, "hit") + (1 - hit) * self.tokens(k, fallback)


@lru_cache(4096)
def _hit_rate(curves: Curves, k: int, budget: int, origin: str) -> float:
    ends = [here - beyond for here, beyond in pairwise([*curves.reached(k, origin), 0])]
    missed = [1.0] + [curves.miss * guesses**-curves.power for guesses in range(1, budget + 1)]
    if origin == "lookup":  # the drafter's best token was not sent, so it is one more guess, and the likeliest
        wrong = min((1 - curves.acceptance[0]) / (1 - curves.lookup_acceptance), 1)
        missed = [1.0] + [wrong * chance for chance in missed[:-1]]
    return sum(heapq.nlargest(budget, (end * (before - after) for end in ends for before, after in pairwise(missed))))


class Expected(NamedTuple):
    """A round, on average."""

    tokens: float
    seconds: float
    hit_rate: float | None = None


@dataclass(frozen=True)
class Costs:
    """Saguaro's speed-up formula, extended by the anytime cache."""

    curves: Curves
    verify: Timer
    draft: Timer
    wave: int
    repair: Timer | None = None  # None: it takes as long as any other pass of the drafter
    guess: Timer = free  # choosing outcomes, over (requests, nodes)
    link: Timer = free  # one message each way, over (requests, tokens)
    reads_taps: bool = True

    def repairing(self, settings: DecodeSettings, batch: int) -> float:
        return (self.repair or self.draft)(batch, settings.depth + 1)

    def redrafting(self, settings: DecodeSettings, batch: int) -> float:
        """After the repair, which gives the first token."""
        return (settings.depth - 1) * self.draft(batch, settings.width)

    def guessing(self, settings: DecodeSettings, batch: int, carried: float = 1.0) -> float:
        """The glue, and the choice of outcomes. `carried` is the chance that all drafts come with their states."""
        unrolls = self.reads_taps * (1 if settings.glue == "fresh" else 1 - carried)
        passes = 1 + unrolls * (settings.depth - 1)
        return passes * self.draft(batch, settings.size) + self.guess(batch, settings.size + 1)

    def expect(self, settings: DecodeSettings, batch: int, fast: bool = False) -> Expected:
        if settings.mode == "ar":
            return Expected(1.0, self.verify(batch, 1))
        if settings.mode == "sd":
            tokens = self.curves.tokens(settings.depth)
            return Expected(tokens, self.seconds(settings, batch, 0.0, tokens))
        hit, tokens = self.curves.steady(settings.depth, int(settings.budget), fast)
        return Expected(tokens, self.seconds(settings, batch, hit, tokens, fast), hit)

    def seconds(self, settings: DecodeSettings, batch: int, hit: float, tokens: float, fast: bool = False) -> float:
        """A round of sd or ssd, at this hit rate and these tokens a round."""
        verify, repair = self.verify(batch, settings.size + 1), self.repairing(settings, batch)
        if settings.mode == "sd":
            return verify + repair + self.redrafting(settings, batch)
        verify += self.link(batch, math.ceil(tokens))
        slack = verify - self.guessing(settings, batch, hit**batch if fast else 1)
        after_hits, after_miss = (self._wait(settings, batch, hit, left) for left in (slack - repair, slack))
        if fast:
            return verify + after_hits
        # A miss redrafts only its own row, but the whole batch waits for it. The next glue then needs no repair.
        backup = repair + self.redrafting(settings, max(1, round(batch * (1 - hit))))
        return verify + hit**batch * after_hits + (1 - hit**batch) * (backup + after_miss)

    def _wait(self, settings: DecodeSettings, batch: int, hit: float, slack: float) -> float:
        """How long a verdict that comes `slack` after the glue waits for the pass under way, and for its branch."""
        k, budget, wave = settings.depth, int(settings.budget), settings.wave(self.wave)
        step = self.draft(batch, min(budget, wave) * settings.width)
        if slack >= step * k * math.ceil(budget / wave):
            return 0.0
        waves, steps = divmod(math.ceil(max(slack, 0) / step), k)
        shares = [self.curves.hit_rate(k, min(count * wave, budget)) for count in (waves, waves + 1, budget)]
        drafted, begun = ((1 - hit + hit * share / (shares[-1] or 1)) ** batch for share in shares[:2])
        passes = (begun - drafted) * (k - steps) + (1 - begun) * k
        return (step / 2 if slack > 0 else -slack) + passes * self.draft(batch, settings.width)

    def speed(self, settings: DecodeSettings, batch: int, fast: bool = False) -> float:
        """Tokens a second for each request."""
        expected = self.expect(settings, batch, fast)
        return expected.tokens / expected.seconds

    def choose(
        self, settings: DecodeSettings, ks: Sequence[int] = KS, budgets: Sequence[int] = BUDGETS
    ) -> DecodeSettings:
        """Of all that are within 1% of the fastest, the least K and budget."""
        ks = ks if settings.k == "auto" else [settings.depth]
        budgets = [int(settings.budget)] if settings.budget != "auto" else budgets if settings.mode == "ssd" else [1]
        options = [replace(settings, k=k, budget=budget) for k in ks for budget in budgets]
        speeds = [self.speed(option, settings.batch_size, settings.fallback == "fast") for option in options]
        return next(option for option, speed in zip(options, speeds, strict=True) if speed >= 0.99 * max(speeds))

    def fast_from(self, settings: DecodeSettings) -> int | None:
        """The batch size from which answering at once beats redrafting, among powers of two and the largest."""
        sizes = sorted({2**power for power in range(1, settings.batch_size.bit_length())} | {settings.batch_size})
        switch = None
        for size in reversed(sizes):
            if self.speed(settings, size, fast=True) <= self.speed(settings, size):
                break
            switch = size
        return switch
