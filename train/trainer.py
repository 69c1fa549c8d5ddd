"""The training loop."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from accelerate import Accelerator

from foredraft.inference.progress import progress
from foredraft.models.checkpoint import save_drafter
from foredraft.models.drafter import TrainableDrafter
from foredraft.models.errors import ForedraftError
from foredraft.models.hardware import DTYPES
from foredraft.train.feed import Feed
from foredraft.train.optimizers import learning_rate, make_optimizers
from foredraft.train.state import Progress, load_state, save_state
from foredraft.train.tracking import Tracker
from foredraft.train.unroll import Unroll
from foredraft.train.validation import Validation

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 5


class Trainer:
    """Keeps its state and log in `out/train`, and the drafter that validates best in `out/drafter`."""

    def __init__(
        self,
        drafter: TrainableDrafter,
        unroll: Unroll,
        feed: Feed,
        validation: Validation,
        accelerator: Accelerator,
        out: Path,
        recipe: dict[str, Any],
    ) -> None:
        self.drafter, self.feed, self.validation, self.accelerator = drafter, feed, validation, accelerator
        self.out, self.recipe, self.settings = out, recipe, feed.settings
        self.unroll = accelerator.prepare_model(unroll, device_placement=False)
        self.optimizers = make_optimizers(drafter, self.settings)
        self.state = out / "train" / "state.safetensors"
        self.progress = load_state(self.state, drafter, self.optimizers) if self.state.exists() else Progress()
        self.tracker = Tracker(out / "train" / "log.jsonl", self.progress.log_bytes, accelerator)

    def run(self, validate_first: bool) -> None:
        steps, done = self.feed.steps, self.progress
        every = self.settings.validate_every or min(-(-steps // 3), 2000)
        if done.step:
            log.info("Going on from step %d of %d", done.step, steps)
        elif validate_first:
            self.validate()
        saved = perf_counter()
        with progress("train", steps, "step", done.step) as bar, _noting_sigterm() as terminated:
            for groups in self.feed.from_step(done.step):
                figures = self.step(groups)
                bar.set_postfix_str(
                    f"{figures['tokens_per_second']:.0f} answer tokens/s, loss {figures['loss']:.2f}", refresh=False
                )
                bar.update()
                validates = done.step % every == 0 or done.step == steps
                if validates:
                    self.validate()
                stops = (
                    self.accelerator.reduce(
                        torch.tensor(float(terminated.is_set()), device=self.accelerator.device), "sum"
                    )
                    > 0
                )
                if validates or stops or perf_counter() - saved >= 60 * self.settings.save_every_minutes:
                    self.save()
                    saved = perf_counter()
                if stops:
                    log.warning("Told to stop: saved step %d. The same command goes on from there.", done.step)
                    raise SystemExit(128 + signal.SIGTERM)

    def step(self, groups: list[list[int]]) -> dict[str, Any]:
        accelerator, done, start = self.accelerator, self.progress, perf_counter()
        anchors, ranks = self.feed.anchors(groups), accelerator.num_processes
        mine, sums = groups[accelerator.process_index :: ranks], []
        for group in mine:
            with nullcontext() if group is mine[-1] else accelerator.no_sync(self.unroll):
                unrolled = self.unroll(self.feed.packed(group))
                # Divided by the whole step's anchors, so their spread over passes and ranks is of no account.
                accelerator.backward(unrolled.loss * (ranks / anchors))
            sums.append(torch.stack(unrolled).detach())
        loss, accepted, passes = (accelerator.reduce(torch.stack(sums).sum(0), "sum") / anchors).tolist()

        rate = learning_rate(done.step, self.feed.steps, self.settings)
        norm = accelerator.clip_grad_norm_(self.drafter.parameters(), self.settings.clip)
        if norm.isfinite():  # the gradients are the same on all ranks, so they skip together
            done.skipped_in_a_row = 0
            for optimizer in self.optimizers:
                for parameters in optimizer.param_groups:
                    parameters["lr"] = rate
                optimizer.step()
        else:
            self._skip()
        self.drafter.zero_grad()

        seconds = perf_counter() - start
        done.step, done.seconds = done.step + 1, done.seconds + seconds
        figures = {"loss": loss, "acceptance": accepted, "passes": passes, "learning_rate": rate}
        figures |= {"tokens_per_second": anchors / seconds, "seconds": done.seconds, "skipped": done.skipped}
        self.tracker.log(done.step, figures)
        return figures

    def _skip(self) -> None:
        done = self.progress
        done.skipped, done.skipped_in_a_row = done.skipped + 1, done.skipped_in_a_row + 1
        if done.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise ForedraftError(
                f"the gradient was not finite for {MOST_SKIPS_IN_A_ROW} steps in a row, up to step {done.step + 1}: "
                "lower train.learning_rate, or check the target's weights"
            )
        log.warning("Skipped step %d: its gradient is not finite", done.step + 1)

    def validate(self) -> None:
        if not self.accelerator.is_main_process:
            return
        done = self.progress
        figures, profile = self.validation.run(self.drafter, DTYPES[self.settings.dtype])
        self.tracker.log(done.step, {f"validation/{name}": value for name, value in figures.items()})
        log.info(
            "Step %d: %.3f tokens a round under ssd, hit rate %.3f",
            done.step,
            figures["tokens_per_round"],
            figures["hit_rate"] or 0,
        )
        if figures["tokens_per_round"] >= done.best:
            done.best, self.drafter.profile = figures["tokens_per_round"], profile
            save_drafter(self.drafter, self.out / "drafter", self.recipe, {"step": done.step, **figures})
            self.drafter.profile = None  # or a resumed run, which starts without it, would validate differently

    def save(self) -> None:
        if self.accelerator.is_main_process:
            self.progress.log_bytes = self.tracker.bytes
            save_state(self.state, self.drafter, self.optimizers, self.progress)


@contextmanager
def _noting_sigterm() -> Iterator[threading.Event]:
    noted = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield noted
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: noted.set())
    try:
        yield noted
    finally:
        signal.signal(signal.SIGTERM, previous)
