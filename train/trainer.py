"""The training loop."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from foredraft.inference.speedups.allocator import return_freed_memory
from foredraft.models.common.hardware import DTYPES
from foredraft.models.common.progress import progress
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, save_drafter
from foredraft.train.feed import Order
from foredraft.train.optim.optimizers import learning_rate, make_optimizers, set_rate
from foredraft.train.optim.strategies import Replicated
from foredraft.train.state import Progress, load_moments, load_weights, save_state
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
        """`model` is an `Unroll` or a `Joint`. Only the first rank has a `validation`."""
        self.model, self.feed, self.validation, self.strategy = model, feed, validation, strategy
        self.out, self.recipe, self.settings, self.ranks = out, recipe, feed.settings, strategy.ranks
        self.state = out / "train" / "state.safetensors"
        if resumes := self.ranks.agree(self.state.exists()):
            self.ranks.see(self.state)
        self.progress = load_weights(self.state, model) if resumes else Progress()
        target = getattr(model, "target", torch.nn.Module())
        strategy.prepare(model, lambda: make_optimizers(model.drafter, self.settings, target.parameters()))
        if resumes:
            load_moments(self.state, strategy)
        self.tracker = Tracker(out / "train" / "log.jsonl", self.progress.log_bytes, strategy.accelerator)
        self._plotted = perf_counter()

    def run(self, validate_first: bool) -> None:
        steps, done = self.feed.steps, self.progress
        every = self.settings.validate_every or min(-(-steps // 3), 2000)
        if done.step:
            log.info("Going on from step %d of %d", done.step, steps)
            if self.ranks.agree(done.best_speedup > 0 and not self._kept_drafter_opens()):
                log.warning("%s is missing or damaged: the best from here on takes its place", self.out / "drafter")
                done.best_speedup = 0.0
                self.validate()
        elif validate_first:
            self.validate()
        saved, terminated = perf_counter(), threading.Event()
        with progress("train", steps, "step", done.step) as bar, on_sigterm(terminated.set):
            for groups in self.feed.from_step(done.step):
                figures = self.step(groups)
                bar.set_postfix_str(
                    f"{figures['tokens_per_second']:.0f} answer tokens/s, loss {figures['loss']:.2f}", refresh=False
                )
                bar.update()
                validates = done.step % every == 0 or done.step == steps
                if validates:
                    self.validate()
                # Saving takes all ranks, so none goes by its own signal or clock alone.
                mine = terminated.is_set(), perf_counter() - saved >= 60 * self.settings.save_every_minutes
                stops, due = map(any, zip(*self.ranks.gather(mine), strict=True))
                if validates or stops or due:
                    self.save()
                    saved = perf_counter()
                if stops:
                    stop(f"saved step {done.step}")

    def _kept_drafter_opens(self) -> bool:
        try:
            Checkpoint(str(self.out / "drafter"), self.model.drafter.source.name)
        except ForedraftError:
            return False
        return True

    def step(self, groups: list[list[int]]) -> dict[str, Any]:
        ranks, done, start = self.ranks, self.progress, perf_counter()
        anchors, rate = self.feed.anchors(groups), learning_rate(done.step, self.feed.steps, self.settings)
        set_rate(self.strategy.optimizers, rate)
        mine, passes = groups[ranks.index :: ranks.count], []
        for group in mine:
            # Divided by the whole step's anchors, so their spread over passes and ranks is of no account.
            sums = self.strategy.accumulate(self._packed(group), ranks.count / anchors, last=group is mine[-1])
            passes.append(torch.stack(sums).detach())
        means = self.strategy.accelerator.reduce(torch.stack(passes).sum(0), "sum") / anchors
        if self.strategy.step():
            done.skipped_in_a_row = 0
        else:
            self._skip()

        names = ["acceptance" if name == "accepted" else name for name in sums._fields]
        figures = dict(zip(names, means.tolist(), strict=True)) | {"learning_rate": rate}
        seconds = perf_counter() - start
        done.step, done.seconds = done.step + 1, done.seconds + seconds
        figures |= {"tokens_per_second": anchors / seconds, "seconds": done.seconds, "skipped": done.skipped}
        self.tracker.log(done.step, figures)
        return figures

    def _packed(self, group: list[int]) -> Any:
        start = perf_counter()
        packed = self.feed.packed(group)
        self.progress.feed_seconds += perf_counter() - start
        return packed

    def _skip(self) -> None:
        done = self.progress
        done.skipped, done.skipped_in_a_row = done.skipped + 1, done.skipped_in_a_row + 1
        if done.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise ForedraftError(
                f"the gradient was not finite for {MOST_SKIPS_IN_A_ROW} steps in a row, up to step {done.step + 1}: "
                "lower train.learning_rate, or check the target's weights"
            )
        if self.ranks.first:
            log.warning("Skipped step %d: its gradient is not finite", done.step + 1)

    def validate(self) -> None:
        if self.settings.joint:  # the recorded answers are soon not the target's
            return
        done, drafter = self.progress, self.strategy.whole(self.model.drafter)
        if self.validation:
            figures, profile = self.validation.run(drafter, DTYPES[self.settings.dtype])
            self.report(figures)
            speedup = figures["projected_speedup"]
            if done.step == 0:
                done.init_speedup = speedup
            if speedup >= done.best_speedup:
                done.best, done.best_speedup, drafter.profile = figures["tokens_per_round"], speedup, profile
                start = {"init_speedup": done.init_speedup} if done.init_speedup else {}
                save_drafter(drafter, self.out / "drafter", self.recipe, {"step": done.step, **figures, **start})
        self.ranks.wait()

    def report(self, figures: dict[str, Any]) -> None:
        step, tokens, hits = self.progress.step, figures["tokens_per_round"], figures["hit_rate"] or 0
        self.tracker.log(step, {f"validation/{name}": value for name, value in figures.items()})
        line = "Step %d: %.3f tokens a round under ssd, hit rate %.3f, projected speed-up %.2fx"
        log.info(line, step, tokens, hits, figures["projected_speedup"])

    def save(self) -> None:
        self.progress.log_bytes = self.tracker.bytes
        save_state(self.state, self.model, self.strategy, self.progress)
        if self.ranks.first and perf_counter() - self._plotted >= PLOT_EVERY_SECONDS:
            plot_curves(self.tracker.path)
            self._plotted = perf_counter()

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
