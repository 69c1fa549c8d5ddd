"""A plan for each size of batch: long drafts pay for one request, short ones for several, and none for many."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from foredraft.inference.auto.tuner import TunedSettings
from foredraft.inference.messages import NO_DRAFT, Draft, Span, Verdict, merge_verdicts
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.interface import Speculator

# After a change of plan the drafter reads all texts again. So a batch that has shrunk keeps its plan for some rounds,
# and for one more for every so many tokens of its texts.
PATIENCE, TOKENS_A_ROUND = 4, 256


def plans_by_size(
    plan: Callable[[DecodeSettings], TunedSettings], settings: DecodeSettings, rows: int
) -> list[TunedSettings]:
    """For batches of up to 1, 2, 4, ... `rows` requests. Each serves up to its own `batch_size`."""
    plans: list[TunedSettings] = []
    for size in sorted({*(2**power for power in range(rows.bit_length())), rows}):
        tuned = plan(replace(settings, batch_size=size))
        loses = settings.mode == "auto" and settings.width == 1 and (tuned.speedup or 1) < 1
        if loses or tuned.settings.mode == "ar":  # drafting will not pay for more requests either
            return [*plans, TunedSettings(replace(settings, mode="ar", batch_size=rows))]
        if plans and repr(plans[-1]._replace(settings=replace(plans[-1].settings, batch_size=size))) == repr(tuned):
            plans.pop()
        plans.append(tuned)
    return plans


class Rung(NamedTuple):
    plan: TunedSettings
    speculator: Speculator | None  # prepared for it. None under ar


class Ladder:
    """Stands in the loop for the speculator of the rung that suits the batch."""

    def __init__(self, rungs: Sequence[Rung], rows: int, context: int, requests: int) -> None:
        """The batch has room for `rows` texts of `context` tokens, and starts with `requests`."""
        self.rungs, self.rows = rungs, rows
        self.slots = context + max((rung.plan.settings.size + 1 for rung in rungs if rung.speculator), default=0)
        self.spans: list[Span] = []  # stays empty
        self.histories: dict[int, list[Verdict]] = {}  # by request, for the speculator of another rung
        self.rounds_below = 0  # in a row, in which a lower rung would have suited
        self.level = self._level_for(requests)

    @property
    def rung(self) -> Rung:
        return self.rungs[self.level]

    def begin(self) -> None:
        plan, speculator = self.rung
        if speculator:
            speculator.begin(plan.settings, self.rows, self.slots, plan.fast_from)

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        if len(self.rungs) > 1:
            self._remember(verdicts)
            if self._climb(self._level_for(len(verdicts))):
                verdicts = [merge_verdicts(history) for history in self.histories.values()]
        if (speculator := self.rung.speculator) is None:
            return [NO_DRAFT] * len(verdicts)
        speculator.spans.clear()
        return speculator.propose(verdicts)

    def end(self) -> None:
        if self.rung.speculator:
            self.rung.speculator.end()

    def _level_for(self, requests: int) -> int:
        return sum(rung.plan.settings.batch_size < requests for rung in self.rungs[:-1])

    def _remember(self, verdicts: list[Verdict]) -> None:
        self.histories = {verdict.request: self.histories.get(verdict.request, []) for verdict in verdicts}
        for verdict in verdicts:
            # A copy, because a view would keep the taps of all rows and rejected nodes.
            self.histories[verdict.request].append(verdict._replace(taps=verdict.taps.clone()))

    def _climb(self, level: int) -> bool:
        """Go up at once, and down with patience. Says whether the rung has changed."""
        self.rounds_below = self.rounds_below + 1 if level < self.level else 0
        if level == self.level:
            return False
        if level < self.level:
            tokens = sum(len(verdict.tokens) for history in self.histories.values() for verdict in history)
            if self.rounds_below <= PATIENCE + tokens / TOKENS_A_ROUND:
                return False
        self.end()
        self.level, self.rounds_below = level, 0
        self.begin()
        return True
