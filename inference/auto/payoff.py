"""Under `auto`, drafting stops on a text on which it costs more than it gains."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from foredraft.inference.messages import EMPTY_DRAFT, Draft, Verdict, merge_verdicts, node_depths
from foredraft.inference.speculator.interface import Speculator, SpeculatorWrapper

# In passes of ar: the loss that a new request may run up, and how much of earlier gains is carried on.
ALLOWANCE, MOST_CREDIT = 1.5, 12.0


class RoundCosts(NamedTuple):
    """In passes of ar."""

    verify: Sequence[float]  # by the size of the batch's largest draft, from 0
    first: float  # the first depth of a redraft,
    further: float  # and each other depth that the verifier waits for

    def of(self, drafts: list[Draft]) -> float:
        verify = self.verify[max(len(draft.tokens) for draft in drafts)]
        depths = [max(node_depths(draft)) for draft in drafts if draft.tokens and not draft.hit]
        first = self.first if any(draft.fresh for draft in drafts) else self.further
        return verify + first + self.further * (max(depths) - 1) if depths else verify


class PayoffGuard(SpeculatorWrapper):
    """It counts calibrated costs, not the clock. A pause lasts until the requests that caused it have left."""

    def __init__(self, inner: Speculator, costs: RoundCosts) -> None:
        super().__init__(inner)
        self.costs = costs
        self.credit = 2 * ALLOWANCE
        self.last_cost = 0.0
        self.drafted: set[int] = set()  # the requests that had drafts in the last round
        self.paused: set[int] = set()
        self.held: dict[int, list[Verdict]] = {}  # of those that joined during a pause

    def end(self) -> None:
        self.drafted, self.paused, self.held = set(), set(), {}
        super().end()

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        requests = {verdict.request for verdict in verdicts}
        if gains := [len(verdict.tokens) for verdict in verdicts if verdict.request in self.drafted]:
            self.credit = min(self.credit + fmean(gains) - self.last_cost, MOST_CREDIT)
            self.paused = self.drafted if self.credit < 0 else set()
        else:
            self.credit = max(self.credit, ALLOWANCE)
        self.paused = self.paused & requests
        unsent = {
            verdict.request: [*self.held.get(verdict.request, ()), verdict]
            for verdict in verdicts
            if verdict.request not in self.paused
        }
        if self.paused:
            self.drafted, self.held = set(), unsent
            return [EMPTY_DRAFT] * len(verdicts)
        self.drafted, self.held = requests, {}
        drafts = self.inner.propose([merge_verdicts(history) for history in unsent.values()])
        self.last_cost = self.costs.of(drafts)
        return drafts
