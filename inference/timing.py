"""Timing passes of the target and of the drafter on this hardware."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from time import perf_counter

import torch

from foredraft.inference.calibration import Timer
from foredraft.inference.drafting import DraftRunner
from foredraft.inference.lookup import Lookup
from foredraft.inference.paths import Path
from foredraft.inference.verifier import Verifier
from foredraft.models.hardware import running_on, synchronize

CONTEXT = 256  # tokens of context at which passes are timed
TIMED_ROWS = (1, 2, 4, 6, 9, 13)  # the target's passes in between are interpolated
REPEATS, PATIENCE = 7, 0.4  # a pass is timed this often, or for about this many seconds


class Timers:
    """Each shape of pass is timed once, when it is first asked for. That empties the model's KV cache."""

    def __init__(self, verifier: Verifier, taps: tuple[int, ...], verifier_cores: list[int] | None) -> None:
        self._whole = _target_timer(verifier, taps, None)
        self._confined = _target_timer(verifier, taps, verifier_cores) if verifier_cores else self._whole
        self._drafters: dict[tuple[DraftRunner, str], Timer] = {}

    def target(self, confined: bool) -> Timer:
        """`confined` to the cores that ssd's verifier has."""
        return self._confined if confined else self._whole

    def drafter(self, runner: DraftRunner, cores: list[int] | None) -> Timer:
        return self._drafters.setdefault((runner, repr(cores)), _drafter_timer(runner, cores))


def _target_timer(verifier: Verifier, taps: tuple[int, ...], cores: list[int] | None) -> Timer:
    @cache
    @torch.inference_mode()
    def timed(requests: int, rows: int) -> float:
        verifier.configure(verifier.settings, taps)
        verifier.cache.reserve(requests, CONTEXT + rows)
        view = verifier.cache.view([CONTEXT] * requests)
        tokens = torch.zeros(requests, rows, dtype=torch.long, device=verifier.device)
        return _seconds(lambda: view.run(verifier.judge, view.causal(rows), tokens), verifier.device, cores)

    def interpolated(requests: int, rows: int) -> float:
        if rows in TIMED_ROWS or rows > TIMED_ROWS[-1]:
            return timed(requests, rows)
        above = bisect_left(TIMED_ROWS, rows)
        fewer, more = TIMED_ROWS[above - 1 : above + 1]
        low, high = timed(requests, fewer), timed(requests, more)
        return low + (high - low) * (rows - fewer) / (more - fewer)

    return interpolated


def _drafter_timer(runner: DraftRunner, cores: list[int] | None) -> Timer:
    """A pass, and the choice of tokens after it."""

    @cache
    @torch.inference_mode()
    def timed(requests: int, rows: int) -> float:
        runner.cache.reserve(requests, CONTEXT + rows)
        view, text = runner.cache.view([CONTEXT] * requests), Lookup([0, 1] * (CONTEXT // 2))
        tokens = torch.zeros(requests, rows, dtype=torch.long, device=runner.device)
        states = runner.cache.kv.new_ones(requests, rows, runner.state_width)

        def step() -> None:
            _, logits = view.run(runner.step, view.causal(rows), tokens, states)
            runner.candidates(logits, [Path(text) for _ in range(requests * rows)], 1)

        return _seconds(step, runner.device, cores)

    return timed


def _seconds(work: Callable[[], object], device: torch.device, cores: list[int] | None) -> float:
    """The shortest time, since kernels, CUDA graphs and other programs can only add to it."""
    times: list[float] = []
    with running_on(cores):
        while len(times) < REPEATS and (len(times) < 3 or sum(times[1:]) < PATIENCE):
            start = perf_counter()
            work()
            synchronize(device)
            times.append(perf_counter() - start)
    return min(times)
