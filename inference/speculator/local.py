"""The speculator that runs a drafter in the calling process: in line under sd, and in the worker under ssd."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter

from torch import Tensor

from foredraft.inference.messages import Draft, Span, Verdict
from foredraft.inference.runtime.kv_cache import require_memory
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.batch import DraftBatch, RequestState
from foredraft.inference.speculator.branch_cache import BranchCache, roots_at_once
from foredraft.inference.speculator.fanout import Outcomes, load_rule
from foredraft.inference.speculator.interface import DrafterSpec, ProfileSource
from foredraft.inference.speculator.runner import longest_draft, make_runner
from foredraft.models.drafter import Drafter
from foredraft.models.errors import require


class LocalSpeculator:
    """`propose` answers the verifier. Under ssd, `speculate` follows it and runs while the target verifies.

    Where nobody calls `speculate`, as in replay, the drafts are the same: `propose` then guesses the outcomes
    itself, and drafts only the branches that are needed.
    """

    lost = 0

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.runner = make_runner(drafter)
        self.spans: list[Span] = []
        # For one run.
        self.settings = DecodeSettings()
        self.rule = load_rule(self.settings)
        self.fast_from: int | None = None
        self.requests: dict[int, RequestState] = {}
        # For one round.
        self.verdicts: list[Verdict] = []
        self.branches: BranchCache | None = None
        self._batch: DraftBatch | None = None

    def prepare(self, settings: DecodeSettings, profile: ProfileSource | None = None) -> DrafterSpec:
        if profile and (settings.mode == "ssd" or not settings.drafter_alone):
            self.drafter.profile = profile()
        return self.drafter.taps, self.drafter.vocabulary

    def begin(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None = None) -> None:
        fits = settings.width <= len(self.drafter.vocabulary)
        require(fits, "decode.width", settings.width, "within the draft vocabulary")
        settings = replace(settings, k=settings.depth_within(longest_draft(self.drafter)))
        self.end()
        self.settings = settings
        self.rule = load_rule(settings)
        self.fast_from = 1 if settings.fallback == "fast" else fast_from

        runner, device = self.runner, self.runner.cache.device
        roots = roots_at_once(settings, runner)
        runner.cache.reserve(rows, slots + runner.scratch_slots(settings, roots))
        needed = runner.pass_bytes(settings, roots)
        if settings.mode == "ssd":
            needed += runner.branch_bytes(settings)
        require_memory(rows * needed, device, f"drafting for {rows} requests")

    def propose(self, verdicts: list[Verdict], await_taps: Callable[[], object] = tuple) -> list[Draft]:
        """The verdicts' taps may still be on their way. Only a redraft needs them here, and calls `await_taps`."""
        self.guess()
        guessed = set(self.requests) if self.branches else set()
        prepared = self.branches.look_up(verdicts) if self.branches else {}
        self._start_round(verdicts)

        fast = self.fast_from is not None and len(verdicts) >= self.fast_from
        fast_misses = guessed - prepared.keys() if fast else set()
        if unprepared := self.requests.keys() - prepared.keys() - fast_misses:
            await_taps()
        drafts = prepared | self._redraft(unprepared)
        for number, request in self.requests.items():
            if number in fast_misses:
                draft, request.states = request.text.draft(self.settings), None
            else:
                draft, request.states = drafts[number]
            request.draft = draft._replace(hit=bool(draft.hit) if number in guessed else None)
        return [request.draft for request in self.requests.values()]

    def speculate(self, answered: Callable[[], bool]) -> None:
        """Draft ahead until all outcomes have their branches, or the verifier has `answered`."""
        self.guess()
        with self._timed("branches"):
            while self.branches and not self.branches.full and not answered():
                self.branches.step()

    def guess(self, choose: Callable[[DraftBatch], Outcomes] | None = None) -> None:
        """Under ssd, once a round: pick outcomes of the drafts just sent. `choose` stands in for the fan-out."""
        if self.settings.mode == "ssd" and self.requests and not self.branches:
            with self._timed("glue"):
                batch = self.batch()
                self.branches = BranchCache(batch, choose(batch) if choose else batch.fan_out(self.rule))

    def batch(self) -> DraftBatch:
        """Repaired on first use, so that a round of hits is answered before any pass."""
        if self._batch is None:
            self._batch = DraftBatch(self.runner, self.settings, list(self.requests.values()), self.verdicts)
        return self._batch

    def end(self) -> None:
        self._start_round([])

    def close(self) -> None:
        """It holds only memory."""

    def _start_round(self, verdicts: list[Verdict]) -> None:
        before, self.requests = self.requests, {}
        for verdict in verdicts:
            request = before.get(verdict.request) or RequestState(settings=self.settings)
            request.text.extend(verdict.tokens)
            self.requests[verdict.request] = request
        self.verdicts = verdicts
        self.branches = self._batch = None

    def _redraft(self, numbers: set[int]) -> dict[int, tuple[Draft, Tensor]]:
        rows = {number: row for row, number in enumerate(self.requests) if number in numbers}
        if not rows:
            return {}
        with self._timed("draft"):
            return dict(zip(rows, self.batch().redraft(list(rows.values())), strict=True))

    @contextmanager
    def _timed(self, work: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self.spans.append(Span("drafter", work, start, perf_counter()))
