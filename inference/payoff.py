"""Under `auto`, drafting stops on a text on which it costs more than it gains."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from foredraft.inference.loop import Speculates
from foredraft.inference.messages import EMPTY_DRAFT, Draft, Verdict, node_paths
from foredraft.inference.settings import DecodeSettings

# In passes of ar: the loss that a new request may run up, and how much of earlier gains is carried on.
ALLOWANCE, MOST_CREDIT = 1.5, 12.0


class RoundCosts(NamedTuple):
    """In passes of ar."""

    verify: Sequence[float]  # by the size of the batch's largest draft, from 0
    first: float  # the first depth of a draft that the verifier waits for,
    further: float  # and each further one


class PayoffGuard:
    """It counts calibrated costs, not the clock. The drafter cannot catch up with a text, so a pause lasts until all
    of the batch's requests are new."""

    def __init__(self, speculator: Speculates, costs: RoundCosts) -> None:
        self.speculator, self.costs, self.spans = speculator, costs, speculator.spans
        self.credit = 2 * ALLOWANCE
        self.requests: set[int] = set()
        self.paused, self.owed = False, 0.0

    def begin(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None) -> None:
        self.requests = set()
        self.speculator.begin(settings, rows, slots, fast_from)

    def end(self) -> None:
        self.speculator.end()

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        gains = [len(verdict.tokens) for verdict in verdicts if verdict.request in self.requests]
        self.requests = {verdict.request for verdict in verdicts}
        if not gains:
            self.credit, self.paused = max(self.credit, ALLOWANCE), False
        elif not self.paused:
            self.credit = min(self.credit + fmean(gains) - self.owed, MOST_CREDIT)
            self.paused = self.credit < 0
        if self.paused:
            return [EMPTY_DRAFT] * len(verdicts)
        drafts = self.speculator.propose(verdicts)
        waited = [max(map(len, node_paths(draft))) for draft in drafts if draft.tokens and not draft.hit]
        self.owed = self.costs.verify[max(len(draft.tokens) for draft in drafts)]
        if waited:
            self.owed += self.costs.first + self.costs.further * (max(waited) - 1)
        return drafts
