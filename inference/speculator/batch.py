"""The steps of one round on the drafter's side, for the engine's own speculator and for the service alike."""

from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from foredraft.inference.messages import NO_DRAFT, Draft, Verdict, node_paths, padded
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.fanout import FanoutRule, Guesses, Outcomes, guesses_copies
from foredraft.inference.speculator.lookup import Lookup
from foredraft.inference.speculator.paths import DraftPath
from foredraft.inference.speculator.runner import DraftRunner, Glue


@dataclass(eq=False, kw_only=True)
class RequestState:
    """What a speculator holds of one request, beside its KV cache."""

    settings: DecodeSettings
    text: Lookup = field(default_factory=Lookup)
    draft: Draft = NO_DRAFT  # the latest that was sent
    states: Tensor | None = None  # that its nodes took in drafting, for the glue


class DraftBatch:
    """Making one repairs the drafter's cache with the `verdicts`, which the requests' texts must already hold."""

    def __init__(
        self, runner: DraftRunner, settings: DecodeSettings, requests: list[RequestState], verdicts: list[Verdict]
    ) -> None:
        self.runner = runner
        self.settings = settings
        self.requests = requests
        self.ids = [verdict.request for verdict in verdicts]
        self.paths = [
            DraftPath(request.text if settings.copy else None, request.settings.cutoffs) for request in requests
        ]
        self.anchors = runner.repair(verdicts, [len(request.text) for request in requests], settings)

    def redraft(self, rows: list[int]) -> list[tuple[Draft, Tensor]]:
        """For some of the requests, a draft from the anchor, with its states."""
        trees = self.anchors.select(rows).draft([self.paths[row] for row in rows])
        return [trees.get(index, root=0, depth=0) for index in range(len(rows))]

    @cached_property
    def glue(self) -> Glue:
        """The nodes of the requests' drafts, which must have been sent by now."""
        carried = self.settings.glue == "carried"
        states = [request.states if carried else None for request in self.requests]
        return self.anchors.glue([request.draft for request in self.requests], states)

    def guesses(self, count: int, copies: bool) -> Guesses:
        """The likeliest `count` bonus tokens at each node."""
        drafts = [request.draft for request in self.requests]
        paths = [
            DraftPath(request.text if copies else None, before=accepted)
            for request, draft in zip(self.requests, padded(drafts), strict=True)
            for accepted in node_paths(draft)
        ]
        candidates = self.glue.candidates(paths, count + self.settings.width)  # a node's children will drop out
        return Guesses.make(drafts, candidates, count, self.runner.cache.device)

    def fan_out(self, rule: FanoutRule) -> Outcomes:
        budget = int(self.settings.budget)
        guesses = self.guesses(budget, guesses_copies(rule))  # one node may get the whole budget
        return guesses.best(rule(guesses, self.runner.scorer.profile, self.settings), budget)
