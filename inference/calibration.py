"""The settings left on `auto`, from the drafter's profile and from passes timed on this hardware."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from statistics import median
from time import perf_counter

import torch

from foredraft.inference.cache import Cache, Step
from foredraft.inference.settings import DecodeSettings
from foredraft.models.drafter import Profile
from foredraft.models.hardware import running_on, synchronize

KS = (1, 2, 3, 4, 5, 6, 7, 9)
BUDGETS = (4, 8, 16, 32, 64, 128)
CONTEXT = 256  # tokens of context at which passes are timed

Timer = Callable[[int, int], float]  # seconds for a pass over (requests, rows of each)


def timer(kv: Cache, step: Step, inputs: Callable[[int, int], list[torch.Tensor]], cores: list[int] | None) -> Timer:
    @cache
    @torch.inference_mode()
    def seconds(requests: int, rows: int) -> float:
        kv.reserve(requests, CONTEXT + rows)
        view, tensors, times = kv.view([CONTEXT] * requests), inputs(requests, rows), []
        with running_on(cores):
            for _ in range(7):
                start = perf_counter()
                view.run(step, view.causal(rows), *tensors)
                synchronize(kv.device)
                times.append(perf_counter() - start)
        return median(times[2:])

    return seconds


def expected_tokens(acceptance: float, k: int) -> float:
    return sum(acceptance**depth for depth in range(k + 1))


def expected_hit_rate(profile: Profile, k: int, budget: int) -> float:
    """With each guess spent where it gains most, under the profile's power law."""
    a = profile.acceptance
    ends = [a**depth * (1 - a) for depth in range(k)] + [a**k]
    missed = [1.0] + [profile.miss * guesses**-profile.power for guesses in range(1, budget + 1)]
    return sum(heapq.nlargest(budget, (end * (missed[f] - missed[f + 1]) for end in ends for f in range(budget))))


@dataclass(frozen=True)
class Costs:
    """Saguaro's speed-up formula, extended by the anytime cache."""

    profile: Profile
    verify: Timer
    draft: Timer
    wave: int

    def speed(self, settings: DecodeSettings, batch: int, fast: bool = False) -> float:
        """Tokens a second for each request."""
        k, width = settings.depth, settings.width
        tokens = expected_tokens(self.profile.acceptance, k)
        verify = self.verify(batch, settings.size + 1)
        redraft = self.draft(batch, k + 1) + (k - 1) * self.draft(batch, width)
        if settings.mode == "sd":
            return tokens / (verify + redraft)

        budget = int(settings.budget)
        glue = self.draft(batch, k + 1) + self.draft(batch, settings.size) * (k if settings.glue == "fresh" else 1)
        wave = k * self.draft(batch, min(budget, self.wave) * width)
        ready = min(budget, int(max(verify - glue, 0) / wave) * self.wave)
        hit, early = (expected_hit_rate(self.profile, k, branches) for branches in (budget, ready))
        late = min(max(glue + wave * -(-budget // self.wave) - verify, 0), redraft)
        wait = max(glue - verify, 0)
        if fast:
            tokens = hit * tokens + (1 - hit) * expected_tokens(self.profile.lookup_acceptance, k)
            return tokens / (verify + wait + (1 - (1 - hit + early) ** batch) * late)
        # A miss redrafts only its own row, but the whole batch waits for it.
        missed = max(1, round(batch * (1 - hit)))
        backup = self.draft(batch, k + 1) + (k - 1) * self.draft(missed, width)
        return tokens / (verify + wait + (1 - (1 - hit + early) ** batch) * late + (1 - hit**batch) * backup)

    def choose(self, settings: DecodeSettings) -> DecodeSettings:
        """Of all that are within 1% of the fastest, the least K and budget."""
        ks = KS if settings.k == "auto" else [settings.depth]
        budgets = [settings.budget] if settings.budget != "auto" else BUDGETS if settings.mode == "ssd" else [1]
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
