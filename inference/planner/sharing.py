"""Many verifiers at one speculator. Its queues batch and overtake, so no formula fits, and they are simulated."""

import heapq
import math
from dataclasses import dataclass
from itertools import count, islice
from random import Random
from statistics import mean
from typing import NamedTuple

from foredraft.inference.auto.cost_model import Costs, Expected
from foredraft.inference.service.scheduler import Cap
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings

ROUNDS, LEAST_ROUNDS = 1200, 12  # in all, and for each verifier. The first quarter is warm-up


class Load(NamedTuple):
    round: Expected
    wait: float  # seconds from a verdict to the next draft
    busy: float  # the share of its time that the speculator works
    budget: float  # what is left of it


class _Reply(NamedTuple):
    """The speculator's state when it has sent all of a verifier's drafts."""

    time: float
    idle: float
    budget: int


@dataclass(eq=False)
class _Request:
    verifier: int
    origin: str = "redraft"  # of the draft being verified
    guessed: bool = False
    ready_after: int | None = None  # the passes of its job that draft the branch it will need; None for a miss


class Simulation:
    """The rules of the service's scheduler, with projected times in place of passes and a seeded draw for outcomes."""

    def __init__(
        self, costs: Costs, settings: DecodeSettings, serve: ServeSettings, handoff: float, verifiers: int
    ) -> None:
        self.costs, self.settings, self.serve, self.verifiers = costs, settings, serve, verifiers
        self.rng, self.cap = Random(0), Cap(serve.budget)
        self.shrinking = serve.shrink and verifiers > 1
        batch, k = settings.batch_size, settings.depth
        self.fallback = costs.fallback(settings, fast=settings.fallback == "fast")
        self.wave = costs.wave_branches(settings)
        self.message_seconds = handoff / 2  # the speculator's half: reading one message and answering it
        self.verify_seconds = costs.verify(batch, k + 1)
        self.turnaround = self.verify_seconds + max(costs.link(batch, k // 2 + 1) - self.message_seconds, 0)
        self.now = self.idle = 0.0
        self.requests = [[_Request(verifier) for _ in range(batch)] for verifier in range(verifiers)]
        self.arrivals = sorted((self.rng.random() * self.turnaround, verifier) for verifier in range(verifiers))
        self.drafts_owed = [0] * verifiers
        # Dicts stand for ordered sets. The job is the batch of requests whose branches are being drafted.
        self.waiting: dict[_Request, None] = {}
        self.unguessed = {request: None for requests in self.requests for request in requests}
        self.job: dict[_Request, None] = {}
        self.job_size = self.job_budget = self.job_passes = 0
        self.replies: list[_Reply] = []
        self.origins: list[str] = []

    def run(self) -> Load:
        while len(self.replies) < max(ROUNDS // self.settings.batch_size, LEAST_ROUNDS * self.verifiers):
            if not self._has_work() and (next_arrival := self.arrivals[0][0]) > self.now:
                self.idle += next_arrival - self.now
                self.now = next_arrival
            for _ in range(self.verifiers + 1):
                if self.arrivals and self.arrivals[0][0] <= self.now:
                    _, verifier = heapq.heappop(self.arrivals)
                    self._receive(verifier)
            if self._has_work():
                self._work()
        return self._load()

    def _load(self) -> Load:
        # Whole turns, because verifiers that are served together stay together.
        counted = len(self.replies) * 3 // 4 // self.verifiers * self.verifiers
        replies, origins = self.replies[-1 - counted :], self.origins[len(self.origins) // 4 :]
        elapsed, idle = replies[-1].time - replies[0].time, replies[-1].idle - replies[0].idle
        shares = {origin: origins.count(origin) / len(origins) for origin in ("redraft", "hit", "blind", "lookup")}
        tokens = sum(share * self.costs.curves.tokens(self.settings.depth, origin) for origin, share in shares.items())
        seconds = max(elapsed * self.verifiers / counted, self.verify_seconds)
        budget = mean(reply.budget for reply in replies)
        return Load(Expected(tokens, seconds, shares["hit"]), seconds - self.verify_seconds, 1 - idle / elapsed, budget)

    def _has_work(self) -> bool:
        return bool(self.waiting or self.unguessed or self.job)

    def _receive(self, verifier: int) -> None:
        requests = self.requests[verifier]
        self.now += self.message_seconds
        self.drafts_owed[verifier] = len(requests)
        for request in requests:
            if self.shrinking:
                self.cap.note(early=request in self.unguessed or request in self.job)
            self.waiting[request] = None
        self._look_up(requests)

    def _work(self) -> None:
        costs, settings = self.costs, self.settings
        if missed := [request for request in self.waiting if self._needs_redraft(request)]:
            batch = list(islice(self.waiting if self.shrinking else missed, self.serve.batch))
            self.now += costs.repairing(settings, len(batch)) + costs.redrafting(settings, len(batch))
            for request in batch:
                self._send(request, "redraft")
        elif not self.job:
            self._start_job(list(islice(self.unguessed, self.serve.batch)))
        elif self.serve.shrink and self.job.keys() <= self.waiting.keys():  # all other branches are dropped
            self.now += sum(costs.steps(settings, self.job_size, 1)[self.job_passes % settings.depth :])
            for request in list(self.job):
                self._send(request, "hit")
        else:
            steps = costs.steps(settings, self.job_size, min(self.job_budget, self.wave))
            self.now += steps[self.job_passes % settings.depth]
            self.job_passes += 1
            requests = list(self.job)
            if self.job_passes == settings.depth * math.ceil(self.job_budget / self.wave):
                self.job = {}
            self._look_up(requests)

    def _needs_redraft(self, request: _Request) -> bool:
        return request.ready_after is None if request.guessed else self.shrinking

    def _granted_budget(self) -> int:
        return min(int(self.settings.budget), self.cap.budget)

    def _start_job(self, batch: list[_Request]) -> None:
        costs, settings = self.costs, self.settings
        self.job = dict.fromkeys(batch)
        self.job_size, self.job_budget, self.job_passes = len(batch), self._granted_budget(), 0
        carried = all(request.origin != "lookup" for request in batch)
        self.now += costs.caching(settings, len(batch)) + costs.guessing(settings, len(batch), carried)
        self.now += costs.preparing(settings, len(batch))
        for request in batch:
            del self.unguessed[request]
            request.guessed, request.ready_after = True, None
            draw = self.rng.random()
            if draw < costs.curves.hit_rate(settings.depth, self.job_budget, request.origin):
                rates = (costs.curves.hit_rate(settings.depth, waves * self.wave, request.origin) for waves in count(1))
                waves_needed = next(waves for waves, rate in enumerate(rates, 1) if draw < rate)
                request.ready_after = waves_needed * settings.depth
        self._look_up(batch)

    def _look_up(self, requests: list[_Request]) -> None:
        due = [request for request in requests if request in self.waiting and request.guessed]
        misses = [request for request in due if request.ready_after is None]
        if misses and self.fallback == "blind":
            self.now += self.settings.depth * self.costs.draft(len(misses), 1)
        for request in due:
            if request.ready_after is None:
                if self.fallback != "redraft":
                    self._send(request, self.fallback)
            elif request not in self.job or request.ready_after <= self.job_passes:
                self._send(request, "hit")

    def _send(self, request: _Request, origin: str) -> None:
        del self.waiting[request]
        self.unguessed[request] = None
        request.origin, request.guessed = origin, False
        self.origins.append(origin)
        if self.serve.shrink:
            self.job.pop(request, None)
        self.drafts_owed[request.verifier] -= 1
        if not self.drafts_owed[request.verifier]:
            heapq.heappush(self.arrivals, (self.now + self.turnaround, request.verifier))
            self.replies.append(_Reply(self.now, self.idle, self._granted_budget()))
