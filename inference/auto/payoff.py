"""Under `auto`, drafting stops on a text on which it costs more than it gains."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch

from foredraft.inference.loop import Speculator
from foredraft.inference.messages import EMPTY_DRAFT, Draft, Verdict, node_paths
from foredraft.inference.settings import DecodeSettings

# In passes of ar: the loss that a new request may run up, and how much of earlier gains is carried on.
ALLOWANCE, MOST_CREDIT = 1.5, 12.0


class RoundCosts(NamedTuple):
    """In passes of ar."""

    verify: Sequence[float]  # by the size of the batch's largest draft, from 0
    first: float  # the first depth of a draft that the verifier waits for,
    further: float  # and each further one

    def of(self, drafts: list[Draft]) -> float:
        verify = self.verify[max(len(draft.tokens) for draft in drafts)]
        waited = [max(map(len, node_paths(draft))) for draft in drafts if draft.tokens and not draft.hit]
        return verify + self.first + self.further * (max(waited) - 1) if waited else verify


class PayoffGuard:
    """It counts calibrated costs, not the clock. A pause lasts until the requests that caused it have left."""

    def __init__(self, speculator: Speculator, costs: RoundCosts) -> None:
        self.speculator, self.costs, self.spans = speculator, costs, speculator.spans
        self.credit, self.owed = 2 * ALLOWANCE, 0.0
        self.drafted: set[int] = set()  # the requests that had drafts in the last round
        self.paused: set[int] = set()
        self.held: dict[int, list[Verdict]] = {}  # of those that joined during a pause

    def begin(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None) -> None:
        self.drafted, self.paused, self.held = set(), set(), {}
        self.speculator.begin(settings, rows, slots, fast_from)

    def end(self) -> None:
        self.held = {}
        self.speculator.end()

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        requests = {verdict.request for verdict in verdicts}
        if gains := [len(verdict.tokens) for verdict in verdicts if verdict.request in self.drafted]:
            self.credit = min(self.credit + fmean(gains) - self.owed, MOST_CREDIT)
            self.paused = self.drafted if self.credit < 0 else set()
        else:
            self.credit = max(self.credit, ALLOWANCE)
        self.paused = self.paused & requests
        heard = {v.request: [*self.held.get(v.request, ()), v] for v in verdicts if v.request not in self.paused}
        if self.paused:
            self.drafted, self.held = set(), heard
            return [EMPTY_DRAFT] * len(verdicts)
        self.drafted, self.held = requests, {}
        drafts = self.speculator.propose([_joined(own) for own in heard.values()])
        self.owed = self.costs.of(drafts)
        return drafts


def _joined(verdicts: list[Verdict]) -> Verdict:
    """A request's first verdict and those after it, as if its prompt had been that much longer."""
    if len(verdicts) == 1:
        return verdicts[0]
    tokens = [token for verdict in verdicts for token in verdict.tokens]
    return verdicts[0]._replace(tokens=tokens, taps=torch.cat([verdict.taps for verdict in verdicts]))
