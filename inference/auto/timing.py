"""Timing passes of the target and of the drafter on this hardware."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from time import perf_counter

import torch

from foredraft.inference.auto.cost_model import Timer
from foredraft.inference.messages import Verdict
from foredraft.inference.runtime.kv_cache import causal_rows, require_memory
from foredraft.inference.runtime.memory import logit_bytes
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.lookup import Lookup
from foredraft.inference.speculator.paths import DraftPath
from foredraft.inference.speculator.runner import DraftRunner
from foredraft.inference.speculator.runners.block import BlockRunner
from foredraft.inference.verifier import Verifier
from foredraft.models.common.hardware import running_on, synchronize, working_on

CONTEXT = 256  # tokens of context at which passes are timed
TEXT = Lookup([0, 1] * (CONTEXT // 2))
TIMED_ROWS = (1, 2, 4, 6, 9, 13)  # the target's passes in between are interpolated
TIMED_BLOCKS = 4  # a block drafter's passes are on a line through this many blocks and one
REPAIRED_ROWS = 2  # about what a round gives
LEAST_REPEATS, MOST_REPEATS = 3, 7  # the third pass is the first that a CUDA graph replays
PATIENCE = 0.4  # seconds for one shape


class Timers:
    """Each shape of pass is timed once, when it is first asked for. That empties the model's KV cache."""

    def __init__(
        self, verifier: Verifier, taps: tuple[int, ...], runner: Callable[[torch.device], DraftRunner]
    ) -> None:
        """`runner` gives the drafter on a device."""
        self.verifier, self.taps, self.runner = verifier, taps, runner
        self.timers: dict[str, Timer] = {}

    def target(self, cores: list[int] | None) -> Timer:
        return self.timers.setdefault(f"target {cores}", _target_timer(self.verifier, self.taps, cores))

    def drafter(self, device: torch.device, cores: list[int] | None) -> Timer:
        return self.timers.setdefault(f"drafter {device} {cores}", _drafter_timer(self.runner(device), cores))

    def layers(self, device: torch.device, cores: list[int] | None) -> Timer:
        """Of a block drafter."""
        runner = self.runner(device)
        assert isinstance(runner, BlockRunner)
        return self.timers.setdefault(f"layers {device} {cores}", _layers_timer(runner, cores))

    def repair(self, cores: list[int] | None) -> Timer:
        """Under sd."""
        timer = _repair_timer(self.runner(self.verifier.device), self.verifier, self.taps, cores)
        return self.timers.setdefault(f"repair {cores}", timer)


def _target_pass(verifier: Verifier, taps: tuple[int, ...], requests: int, rows: int) -> Callable[[], tuple]:
    target, lengths = verifier.target, [CONTEXT] * requests
    target.reserve(requests, CONTEXT + rows)
    verifier.require_pass(requests, rows)
    tokens = torch.zeros(requests, rows, dtype=torch.long, device=target.device)
    target.prefill(tokens[:, :1], taps, first_row=0, start=0)  # transformers' own cache cannot roll back a first pass
    positions, tree_mask = causal_rows(torch.tensor(lengths, device=target.device), rows)

    def verify() -> tuple:
        scored = target.score(tokens, positions, tree_mask, lengths, taps)
        for row in range(requests):  # recurrent states pay for this in the next pass
            target.roll_back(row, CONTEXT, range((rows + 1) // 2))
        return scored

    return verify


def _target_timer(verifier: Verifier, taps: tuple[int, ...], cores: list[int] | None) -> Timer:
    @cache
    @torch.inference_mode()
    def timed(requests: int, rows: int) -> float:
        return _seconds(_target_pass(verifier, taps, requests, rows), verifier.device, cores)

    def interpolated(requests: int, rows: int) -> float:
        if rows in TIMED_ROWS or rows > TIMED_ROWS[-1]:
            return timed(requests, rows)
        above = bisect_left(TIMED_ROWS, rows)
        fewer, more = TIMED_ROWS[above - 1 : above + 1]
        low, high = timed(requests, fewer), timed(requests, more)
        return low + (high - low) * (rows - fewer) / (more - fewer)

    return interpolated


def _drafter_timer(runner: DraftRunner, cores: list[int] | None) -> Timer:
    """One depth, and the choice of tokens after it."""

    @cache
    @torch.inference_mode()
    def timed(requests: int, rows: int) -> float:
        device = runner.cache.device
        forward = runner.dummy_step(requests, rows, CONTEXT)
        needed = logit_bytes(requests * rows, len(runner.drafter.vocabulary))
        require_memory(needed, device, f"drafting for {requests} requests")

        def step() -> None:
            logits = forward()
            runner.scorer.candidates(logits, [DraftPath(TEXT).matches for _ in range(requests * rows)], 1)

        return _seconds(step, device, cores)

    return timed


def _layers_timer(runner: BlockRunner, cores: list[int] | None) -> Timer:
    @cache
    @torch.inference_mode()
    def timed(requests: int, blocks: int) -> float:
        needed = logit_bytes(requests * blocks * runner.block_size, len(runner.drafter.vocabulary))
        require_memory(needed, runner.device, f"drafting for {requests} requests")
        return _seconds(runner.dummy_blocks(requests, blocks, CONTEXT), runner.device, cores)

    def on_line(requests: int, rows: int) -> float:
        one = timed(requests, 1)
        if rows <= runner.block_size:
            return one
        each = max(timed(requests, TIMED_BLOCKS) - one, 0) / (TIMED_BLOCKS - 1)
        return one + each * (rows / runner.block_size - 1)

    return on_line


def _repair_timer(runner: DraftRunner, verifier: Verifier, taps: tuple[int, ...], cores: list[int] | None) -> Timer:
    """From a verdict to a draft's first token. The target has just emptied the processor's caches."""

    @cache
    @torch.inference_mode()
    def timed(requests: int) -> float:
        verify = _target_pass(verifier, taps, requests, REPAIRED_ROWS)
        _, tapped = verify()
        verdicts = [Verdict(row, 0, 0, [0] * REPAIRED_ROWS, tapped[row]) for row in range(requests)]
        runner.cache.reserve(requests, CONTEXT + REPAIRED_ROWS)
        settings = DecodeSettings("sd", 1)

        def repair() -> None:
            anchors = runner.repair(verdicts, [CONTEXT] * requests, settings)
            anchors.draft([DraftPath(TEXT) for _ in verdicts])

        return _seconds(repair, runner.cache.device, cores, before=verify)

    return lambda requests, _: timed(requests)


def _seconds(
    work: Callable[[], object], device: torch.device, cores: list[int] | None, before: Callable[[], object] = tuple
) -> float:
    """The shortest time, since kernels, CUDA graphs and other programs can only add to it."""
    times: list[float] = []
    deadline = perf_counter() + PATIENCE
    with running_on(cores), working_on(device):
        while len(times) < LEAST_REPEATS or (len(times) < MOST_REPEATS and perf_counter() < deadline):
            before()
            synchronize(device)
            start = perf_counter()
            work()
            synchronize(device)
            times.append(perf_counter() - start)
    return min(times)
