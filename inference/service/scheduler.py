"""What the shared drafter does next: hits at once, then misses, and guesses with the time that is left."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate, count, islice

import torch
from torch import Tensor

from foredraft.inference.messages import Draft, Verdict
from foredraft.inference.service.scratch import ScratchCache, ServedRequest
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.branch_cache import BranchCache
from foredraft.inference.speculator.fanout import RULES, FanoutRule
from foredraft.inference.speculator.runner import longest_draft
from foredraft.models.drafter import Drafter

READ_AT_ONCE = 2048  # tokens


class Cap:
    """The cap on budgets halves for every 8 verdicts that come before their guesses are drafted, and doubles for
    every 32 that come after. So it settles where one in five is early."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.most_log2 = self.log2 = math.log2(most)

    def note(self, early: bool) -> None:
        self.log2 = min(max(self.log2 + (-1 / 8 if early else 1 / 32), 0), self.most_log2)

    @property
    def budget(self) -> int:
        """A power of two, so that few shapes occur."""
        return 2 ** int(self.log2) if self.log2 < self.most_log2 else self.most


class Scheduler:
    """Guesses have a scratch cache of their own, so that a miss can overtake them between any two passes."""

    def __init__(self, drafter: Drafter, settings: ServeSettings, rule: FanoutRule | None = None) -> None:
        """`rule` is the service's own fan-out rule. Without one, each client names one of ours."""
        self.drafter = drafter
        self.settings = settings
        self.rule = rule
        self.for_misses = ScratchCache(drafter)
        self.for_guesses = ScratchCache(drafter)
        self.crowded = False  # a verifier that is alone gets the rounds that a process of its own would give it
        self._cap = Cap(settings.budget)
        self._numbers = count()
        # Queues, oldest first.
        self.waiting: dict[ServedRequest, Verdict] = {}
        self.fast: set[ServedRequest] = set()  # those that prefer an n-gram draft to waiting
        self.unguessed: dict[ServedRequest, None] = {}
        self.answered: list[ServedRequest] = []
        self.branches: BranchCache | None = None  # those being drafted,
        self.branching: set[ServedRequest] = set()  # and for whom
        self.batch: list[ServedRequest] = []  # those in the latest pass

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.unguessed or self.branches)

    @property
    def shrinking(self) -> bool:
        return self.settings.shrink and self.crowded

    @property
    def cap(self) -> int:
        return self._cap.budget if self.shrinking else self.settings.budget

    def new_request(self, peer: bytes, settings: DecodeSettings, slots: int) -> ServedRequest:
        kv = self.for_misses.empty_row(slots)
        return ServedRequest(settings=settings, number=next(self._numbers), peer=peer, kv=kv)

    @torch.inference_mode()
    def warm_up(self, settings: DecodeSettings, tap_width: int) -> None:
        """Pay what only the first passes cost, before a verifier's deadline runs."""
        request = self.new_request(b"", replace(settings, k=settings.depth_within(longest_draft(self.drafter))), 4)
        self.ask({request: Verdict(request.number, 0, 0, [0, 0], torch.zeros(1, tap_width))}, fast=False)
        while self.busy:
            self.work()
        self.answered, self.batch = [], []

    def ask(self, verdicts: dict[ServedRequest, Verdict], fast: bool) -> None:
        for request in verdicts:
            if self.shrinking and request.text:
                self._cap.note(early=request in self.unguessed or request in self.branching)
        self.waiting |= verdicts
        if fast:
            self.fast.update(verdicts)
        self._answer_without_pass(verdicts)

    def forget(self, request: ServedRequest) -> None:
        self.waiting.pop(request, None)
        self.unguessed.pop(request, None)
        self.fast.discard(request)
        self._stop_branching(request)

    def work(self) -> str:
        """One batch of misses, or one pass towards branches. Says which."""
        if missed := [request for request in self.waiting if self._missed(request)]:
            # Under load a hit that is not drafted yet rides along, or a stream of misses would keep it waiting.
            self._redraft(self._next_batch(self.waiting if self.shrinking else missed))
            return "redraft"
        if self.branches is None:
            self._guess(self._next_batch(self.unguessed))
            return "glue"
        self.batch = list(self.branching)
        if self.settings.shrink and self.branching and self.branching <= self.waiting.keys():
            self._send_prepared(self.branches, self.batch)  # all verdicts are in, so the other branches are dropped
        else:
            self.branches.step()
            if self.branches.full:
                self.branches, self.branching = None, set()
            self._answer_without_pass([request for request in self.batch if request in self.waiting])
        return "branches"

    def _missed(self, request: ServedRequest) -> bool:
        if request in self.unguessed:
            return self.shrinking
        return request.branches is None or not request.branches.covers(self.waiting[request])

    def _answer_without_pass(self, requests: Iterable[ServedRequest]) -> None:
        """Those whose drafts are prepared, and misses that take the fast fallback."""
        ready: dict[BranchCache, list[ServedRequest]] = {}
        for request in requests:
            if request.branches is None:
                continue
            if request.branches.is_ready(self.waiting[request]):
                ready.setdefault(request.branches, []).append(request)
            elif request in self.fast and not request.branches.covers(self.waiting[request]):
                request.add(self.waiting.pop(request))
                self._send(request, request.text.draft(request.settings), None, hit=False)
        for branches, together in ready.items():
            self._send_prepared(branches, together)

    def _next_batch(self, due: Iterable[ServedRequest]) -> list[ServedRequest]:
        """The oldest, and those that draft in the same way."""
        first = next(iter(due)).settings
        alike = (r for r in due if r.settings == first and r.settings.drafter_alone == first.drafter_alone)
        self.batch = list(islice(alike, self.settings.batch))
        return self.batch

    def _redraft(self, requests: list[ServedRequest]) -> None:
        # Long prompts take turns, or everyone would wait for all of them.
        starts = accumulate((len(self.waiting[request].tokens) for request in requests), initial=0)
        requests = [request for request, start in zip(requests, starts, strict=False) if start < READ_AT_ONCE]
        self.batch = requests
        joins = [not request.text for request in requests]
        for request in requests:
            request.add(self.waiting.pop(request))
        batch = self.for_misses.load(requests, requests[0].settings)
        drafts = batch.redraft(list(range(len(requests))))
        for request, (draft, states), join in zip(requests, drafts, joins, strict=True):
            self._send(request, draft, states, hit=None if join else False)

    def _guess(self, requests: list[ServedRequest]) -> None:
        settings = requests[0].settings
        batch = self.for_guesses.load(requests, replace(settings, budget=min(int(settings.budget), self.cap)))
        self.branches = BranchCache(batch, batch.fan_out(self.rule or RULES[settings.fanout]))
        self.branching = set(requests)
        for request in requests:
            del self.unguessed[request]
            request.branches = self.branches
        self._answer_without_pass([request for request in requests if request in self.waiting])

    def _send_prepared(self, branches: BranchCache, requests: list[ServedRequest]) -> None:
        prepared = branches.look_up([self.waiting[request] for request in requests])
        for request in requests:
            verdict = self.waiting.pop(request)
            request.add(verdict)
            draft, states = prepared[verdict.request]
            self._send(request, draft, states, draft.hit)

    def _send(self, request: ServedRequest, draft: Draft, states: Tensor | None, hit: bool | None) -> None:
        request.draft = draft._replace(hit=hit)
        request.states = states
        request.branches = None
        self.fast.discard(request)
        self.unguessed[request] = None
        self.answered.append(request)
        if self.settings.shrink:
            self._stop_branching(request)

    def _stop_branching(self, request: ServedRequest) -> None:
        self.branching.discard(request)
        if not self.branching:
            self.branches = None
