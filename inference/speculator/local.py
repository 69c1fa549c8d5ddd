"""The drafter's side of a round."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter

from torch import Tensor

from foredraft.inference.messages import Draft, Span, Verdict, node_paths, padded
from foredraft.inference.runtime.kv_cache import require_memory
from foredraft.inference.runtime.memory import branch_bytes, logit_bytes
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.branch_cache import BranchCache, wave_size
from foredraft.inference.speculator.fanout import Guesses
from foredraft.inference.speculator.lookup import Lookup
from foredraft.inference.speculator.paths import DraftPath
from foredraft.inference.speculator.runner import DraftBatch, DraftRows, DraftRunner
from foredraft.inference.speculator.tree import build_trees
from foredraft.models.drafter import Drafter
from foredraft.models.errors import require


class LocalSpeculator:
    """`propose` answers the verifier. Under ssd, `speculate` follows it and runs while the target verifies."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter, self.runner = drafter, DraftRunner(drafter)
        self.vocabulary = drafter.vocabulary
        self.spans: list[Span] = []
        self._repaired: tuple[DraftBatch, DraftRows] | None = None

    def begin(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None = None) -> None:
        """With `fast_from` or more requests in the batch, a miss gets the fast fallback."""
        require(settings.width <= len(self.vocabulary), "decode.width", settings.width, "within the draft vocabulary")
        self.settings = settings
        self.fast_from = 1 if settings.fallback == "fast" else fast_from
        self.runner.cache.reserve(rows, slots + self.scratch())
        require_memory(rows * self._round_bytes(), self.runner.device, f"drafting for {rows} requests")
        self.texts: dict[int, Lookup] = {}
        self.ahead: BranchCache | None = None

    def scratch(self) -> int:
        """The slots that one request's branches take."""
        return self._roots() * self.settings.depth * self.settings.width

    def _roots(self) -> int:
        """How many drafts grow at once for one request."""
        if self.settings.mode != "ssd":
            return 1
        return min(int(self.settings.budget), self.settings.wave(wave_size(self.runner.device)))

    def _round_bytes(self) -> int:
        """For one request."""
        settings = self.settings
        growing = logit_bytes(self._roots() * settings.width, len(self.vocabulary), sampled=settings.temperature > 0)
        return growing + (self.held_bytes(settings) if settings.mode == "ssd" else 0)

    def held_bytes(self, settings: DecodeSettings) -> int:
        """What ssd keeps of one request between two rounds, apart from its cache."""
        return branch_bytes(settings, len(self.vocabulary), self.runner.state_width * self.runner.cache.kv.itemsize)

    def end(self) -> None:
        self.texts, self.ahead = {}, None

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        """`verdicts` has one entry for each request in the batch. Those that it lacks have left."""
        guessed = self.texts.keys() if self.ahead else ()
        hits = self.ahead.look_up(verdicts) if self.ahead else {}
        self.texts = {verdict.request: self.texts.get(verdict.request) or Lookup() for verdict in verdicts}
        for verdict in verdicts:
            self.texts[verdict.request].extend(verdict.tokens)
        self.verdicts, self._repaired = verdicts, None
        self.cutoffs = [self.settings.cutoffs] * len(verdicts)

        fast = self.fast_from is not None and len(verdicts) >= self.fast_from
        requests = [verdict.request for verdict in verdicts]
        rows = [
            row for row, request in enumerate(requests) if request not in hits and not (fast and request in guessed)
        ]
        found = hits | self.redraft(rows)

        self.sent: list[Draft] = []
        self.states: list[Tensor | None] = []
        for request in requests:
            draft, states = found.get(request) or (self.texts[request].draft(self.settings), None)
            self.sent.append(draft._replace(hit=request in hits if request in guessed else None))
            self.states.append(states)
        return self.sent

    def speculate(self, answered: Callable[[], bool]) -> None:
        """Draft ahead until all outcomes are drafted, or the verifier has `answered`."""
        with self.timed("glue"):
            self.ahead = self.guess()
        with self.timed("branches"):
            while not self.ahead.full and not answered():
                self.ahead.step()

    def guess(self) -> BranchCache:
        """The likeliest outcomes of the drafts just sent, none of them drafted yet."""
        batch, anchors = self._repair()
        saved = [states if self.settings.glue == "carried" else None for states in self.states]
        glue = batch.glue(anchors, self.sent, saved)
        texts = [text if self.settings.fanout == "ranked" else None for text in self.texts.values()]
        drafts = zip(texts, padded(self.sent), strict=True)
        paths = [DraftPath(text, before=tokens) for text, draft in drafts for tokens in node_paths(draft)]
        count = self.guess_count()
        found = self.runner.candidates(batch.foresee(glue), paths, count + self.settings.width)
        guesses = Guesses.make(self.sent, found, count, self.runner.device)
        outcomes = guesses.best(self.score(guesses), int(self.settings.budget))
        return BranchCache(batch, dict(zip(self.texts, self.sent, strict=True)), glue, *outcomes)

    def guess_count(self) -> int:
        """Guesses at each node: one node may get the whole budget."""
        return int(self.settings.budget)

    def score(self, guesses: Guesses) -> Tensor:
        profile = self.runner.profile
        if self.settings.fanout == "uniform":
            return guesses.uniform()
        if self.settings.fanout == "geometric":
            return guesses.geometric(profile)
        return guesses.ranked(profile.acceptance if self.settings.samples_drafts else 0.0)

    def _repair(self) -> tuple[DraftBatch, DraftRows]:
        if self._repaired is None:
            texts = zip(self.texts.values(), self.cutoffs, strict=True)
            paths = [DraftPath(text if self.settings.copy else None, cutoffs) for text, cutoffs in texts]
            self._repaired = self.runner.repair(self.verdicts, [*map(len, self.texts.values())], paths, self.settings)
        return self._repaired

    def redraft(self, rows: list[int]) -> dict[int, tuple[Draft, Tensor]]:
        if not rows:
            return {}
        with self.timed("draft"):
            batch, anchors = self._repair()
            batch, anchors = batch.only(rows, anchors)
            drafts = build_trees(batch, anchors, batch.paths)
            return {self.verdicts[row].request: drafts.get(place, 0, 0) for place, row in enumerate(rows)}

    @contextmanager
    def timed(self, work: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.spans.append(Span("drafter", work, start, perf_counter()))
