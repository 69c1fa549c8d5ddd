"""The training loop."""

import copy
import logging
import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random
from time import perf_counter
from typing import Any

import torch
from safetensors.torch import load_file

from foredraft.data.packing import Packed
from foredraft.inference.speedups.allocator import return_freed_memory
from foredraft.models.common.hardware import DTYPES
from foredraft.models.common.progress import progress
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, save_drafter
from foredraft.train.feed import Order
from foredraft.train.optim.optimizers import learning_rate, make_optimizers, set_rate
from foredraft.train.optim.strategies import Replicated
from foredraft.train.state import STATE, Progress, load_moments, load_weights, save_state
from foredraft.train.tracking import Tracker, plot_curves
from foredraft.train.validation import Validation

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 5
PLOT_EVERY_SECONDS = 60


class Trainer:
    """Keeps its state and log in `out/train`, and the drafter that promises the most speed in `out/drafter`."""

    def __init__(
        self,
        model: Any,
        feed: Order,
        validation: Validation | None,
        strategy: Replicated,
        out: Path,
        recipe: dict[str, Any],
    ) -> None:
        """`model` is a `TrainingModel` or a `Joint`. Only the first rank has a `validation`."""
        self.model, self.feed, self.validation, self.strategy = model, feed, validation, strategy
        self.recipe, self.settings, self.ranks = recipe, feed.settings, strategy.ranks
        self.state, self.checkpoint = out / "train" / STATE, out / "drafter"
        if resumes := self.ranks.agree(self.state.exists()):
            self.ranks.wait_for(self.state)
        self.progress = load_weights(self.state, model) if resumes else Progress()
        if feed.first_step:  # the next save records a new phase, and until then the run has not grown
            self.progress.phases = feed.phases
        target = getattr(model, "target", torch.nn.Module())
        strategy.prepare(model, lambda: make_optimizers(model.drafter, self.settings, target.parameters()))
        if resumes:
            load_moments(self.state, strategy)
        self.tracker = Tracker(out / "train" / "log.jsonl", self.progress.log_bytes, strategy.accelerator)
        self._last_plot = perf_counter()

    def run(self, validate_first: bool) -> None:
        first_step, steps, done = self.feed.first_step, self.feed.steps, self.progress
        validate_every = self.settings.validate_every or min(math.ceil((steps - first_step) / 3), 2000)
        if done.step:
            log.info("Going on from step %d of %d", done.step, steps)
            self._check_kept_drafter()
        elif validate_first:
            self.validate()
        last_save, terminated = perf_counter(), threading.Event()
        with progress("train", steps, "step", done.step) as bar, on_sigterm(terminated.set):
            for batches in self.feed.from_step(done.step):
                figures = self.step(batches)
                bar.set_postfix_str(
                    f"{figures['tokens_per_second']:.0f} answer tokens/s, loss {figures['loss']:.2f}", refresh=False
                )
                bar.update()
                validates = (done.step - first_step) % validate_every == 0 or done.step == steps
                if validates:
                    self.validate()
                # Saving takes all ranks, so none goes by its own signal or clock alone.
                overdue = perf_counter() - last_save >= 60 * self.settings.save_every_minutes
                signals, clocks = zip(*self.ranks.gather((terminated.is_set(), overdue)), strict=True)
                if validates or any(signals) or any(clocks):
                    self.save()
                    last_save = perf_counter()
                if any(signals):
                    stop(f"saved step {done.step}")

    def _check_kept_drafter(self) -> None:
        """On resuming, `best_speedup` must be the score of the drafter that is on disk."""
        done = self.progress
        grows = done.step == self.feed.first_step
        if self.settings.joint or not self.ranks.agree(grows or done.best_speedup > 0):
            return
        if not self.ranks.agree(self.ranks.first and self._kept_drafter_opens()):
            if self.ranks.first and done.best_speedup:
                log.warning("%s is missing or damaged: the best from here on takes its place", self.checkpoint)
            done.best_speedup = 0.0
            self.validate()
        elif grows:
            self._score_kept_drafter()

    def _kept_drafter_opens(self) -> bool:
        if not self.checkpoint.exists():  # or its name would be taken for a hub id
            return False
        try:
            Checkpoint(str(self.checkpoint), self.model.drafter.source.name)
        except ForedraftError:
            return False
        return True

    def _score_kept_drafter(self) -> None:
        """Its stored score may be from another release or device, and so not compare with those to come."""
        drafter = self.strategy.unsharded(self.model.drafter)
        if self.validation:
            kept = copy.deepcopy(drafter, {id(shared): shared for shared in (drafter.source, drafter.embedding)})
            kept.load_state_dict(load_file(self.checkpoint / "model.safetensors"), strict=False)
            figures, _ = self.validation.run(kept, DTYPES[self.settings.dtype])
            self.progress.best, self.progress.best_speedup = figures["tokens_per_round"], figures["projected_speedup"]
        self.ranks.wait()

    def step(self, batches: list[list[int]]) -> dict[str, Any]:
        ranks, done, start = self.ranks, self.progress, perf_counter()
        anchors = self.feed.anchors(batches)
        rate = learning_rate(done.step, self.feed.first_step, self.feed.steps, self.settings.peak_rate)
        set_rate(self.strategy.optimizers, rate)
        local_batches, batch_sums = batches[ranks.index :: ranks.count], []
        # Divided by the whole step's anchors, so it does not matter how they are spread over passes and ranks.
        scale = ranks.count / anchors
        for batch in local_batches:
            sums = self.strategy.accumulate(self._packed(batch), scale, last=batch is local_batches[-1])
            batch_sums.append(torch.stack(sums).detach())
        means = self.strategy.accelerator.reduce(torch.stack(batch_sums).sum(0), "sum") / anchors
        if self.strategy.step():
            done.skipped_in_a_row = 0
        else:
            self._skip()

        names = ["acceptance" if name == "accepted" else name for name in sums._fields]
        figures = dict(zip(names, means.tolist(), strict=True)) | {"learning_rate": rate}
        seconds = perf_counter() - start
        done.step += 1
        done.seconds += seconds
        figures |= {"tokens_per_second": anchors / seconds, "seconds": done.seconds, "skipped": done.skipped}
        self.tracker.log(done.step, figures)
        return figures

    def _packed(self, batch: list[int]) -> Any:
        start = perf_counter()
        packed = self.feed.packed(batch)
        if isinstance(packed, Packed):  # a sample that is a batch by itself still gets other anchors in each epoch
            packed = replace(packed, seed=Random(repr((self.feed.seed, self.progress.step, batch))).getrandbits(63))
        self.progress.feed_seconds += perf_counter() - start
        return packed

    def _skip(self) -> None:
        done = self.progress
        done.skipped += 1
        done.skipped_in_a_row += 1
        if done.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise ForedraftError(
                f"the gradient was not finite for {MOST_SKIPS_IN_A_ROW} steps in a row, up to step {done.step + 1}: "
                "lower train.learning_rate, or check the target's weights"
            )
        if self.ranks.first:
            log.warning("Skipped step %d: its gradient is not finite", done.step + 1)

    def validate(self) -> None:
        if self.settings.joint:  # the target changes, so the stored answers are no longer its own
            return
        done, drafter = self.progress, self.strategy.unsharded(self.model.drafter)
        if self.validation:
            figures, profile = self.validation.run(drafter, DTYPES[self.settings.dtype])
            self.report(figures)
            speedup = figures["projected_speedup"]
            if done.step == 0:
                done.init_speedup = speedup
            if speedup >= done.best_speedup:
                done.best, done.best_speedup = figures["tokens_per_round"], speedup
                drafter.profile = profile
                baseline = {"init_speedup": done.init_speedup} if done.init_speedup else {}
                save_drafter(drafter, self.checkpoint, self.recipe, {"step": done.step, **figures, **baseline})
        self.ranks.wait()

    def report(self, figures: dict[str, Any]) -> None:
        step, tokens, hits = self.progress.step, figures["tokens_per_round"], figures["hit_rate"] or 0
        self.tracker.log(step, {f"validation/{name}": value for name, value in figures.items()})
        line = "Step %d: %.3f tokens a round under ssd, hit rate %.3f, projected speed-up %.2fx"
        log.info(line, step, tokens, hits, figures["projected_speedup"])

    def save(self) -> None:
        self.progress.log_bytes = self.tracker.bytes
        save_state(self.state, self.model, self.strategy, self.progress)
        if self.ranks.first and perf_counter() - self._last_plot >= PLOT_EVERY_SECONDS:
            plot_curves(self.tracker.path)
            self._last_plot = perf_counter()

    def release(self) -> None:
        """Free the model and its optimisers."""
        self.strategy.release()
        del self.model
        return_freed_memory()


@contextmanager
def on_sigterm(act: Callable[[], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: act())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def stop(kept: str) -> None:
    log.warning("Told to stop: %s. The same command goes on from there.", kept)
    raise SystemExit(128 + signal.SIGTERM)
