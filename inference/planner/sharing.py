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

ROUNDS, LEAST_ROUNDS = 1200, 12  # in all, and for each verifier. The first quarter is not counted


class Load(NamedTuple):
    round: Expected
    wait: float  # seconds from a verdict to the next draft
    busy: float  # the share of its time that the speculator works
    budget: float  # what is left of it


@dataclass(eq=False)
class _Request:
    verifier: int
    origin: str = "redraft"  # of the draft being verified
    guessed: bool = False
    passes: int | None = None  # of its job, after which the branch that it will need is drafted; None for a miss


class Simulation:
    """The rules of the service's scheduler, with projected times in place of passes and a seeded draw for outcomes."""

    def __init__(self, costs: Costs, settings: DecodeSettings, serve: ServeSettings, handoff: float) -> None:
        """Half of the `handoff` is the speculator's: reading one message and answering it."""
        self.costs, self.settings, self.serve, self.message = costs, settings, serve, handoff / 2
        self.random, self.cap = Random(0), Cap(serve.budget)
        self.now = self.idle = 0.0
        self.waiting: dict[_Request, None] = {}
        self.unguessed: dict[_Request, None] = {}
        self.members: dict[_Request, None] = {}  # of the job: the guesses being drafted
        self.rows = self.budget = self.passes = 0
        self.log: list[tuple[float, float, int]] = []  # for each round: its end, the idle time until then, the budget
        self.origins: list[str] = []

    def run(self, verifiers: int) -> Load:
        batch, k = self.settings.batch_size, self.settings.depth
        self.shrinking = self.serve.shrink and verifiers > 1
        self.verify = self.costs.verify(batch, k + 1)
        self.away = self.verify + max(self.costs.link(batch, k // 2 + 1) - self.message, 0)
        self.owed = [0] * verifiers
        self.arrivals = sorted((self.random.random() * self.away, verifier) for verifier in range(verifiers))
        requests = [[_Request(verifier) for _ in range(batch)] for verifier in range(verifiers)]
        self.unguessed = {request: None for own in requests for request in own}
        while len(self.log) < max(ROUNDS // batch, LEAST_ROUNDS * verifiers):
            if not (self.waiting or self.unguessed or self.members) and self.arrivals[0][0] > self.now:
                self.idle, self.now = self.idle + self.arrivals[0][0] - self.now, self.arrivals[0][0]
            for _ in range(verifiers + 1):
                if self.arrivals and self.arrivals[0][0] <= self.now:
                    self._ask(requests[heapq.heappop(self.arrivals)[1]])
            if self.waiting or self.unguessed or self.members:
                self._work()

        # Whole turns, because verifiers that are served together stay together.
        log = self.log[-1 - len(self.log) * 3 // 4 // verifiers * verifiers :]
        origins, elapsed = self.origins[len(self.origins) // 4 :], log[-1][0] - log[0][0]
        tokens = sum(self.costs.curves.tokens(k, each) * origins.count(each) for each in set(origins)) / len(origins)
        seconds = max(elapsed * verifiers / (len(log) - 1), self.verify)
        expected = Expected(tokens, seconds, origins.count("hit") / len(origins))
        return Load(
            expected, seconds - self.verify, 1 - (log[-1][1] - log[0][1]) / elapsed, mean(row[2] for row in log)
        )

    def _ask(self, requests: list[_Request]) -> None:
        self.now += self.message
        self.owed[requests[0].verifier] = len(requests)
        for request in requests:
            if self.shrinking:
                self.cap.note(early=request in self.unguessed or request in self.members)
            self.waiting[request] = None
        self._look_up(requests)

    def _work(self) -> None:
        costs, settings = self.costs, self.settings
        if missed := [each for each in self.waiting if (each.passes is None if each.guessed else self.shrinking)]:
            batch = list(islice(self.waiting if self.shrinking else missed, self.serve.batch))
            self.now += costs.repairing(settings, len(batch)) + costs.redrafting(settings, len(batch))
            for request in batch:
                self._send(request, "redraft")
        elif not self.members:
            self._guess(list(islice(self.unguessed, self.serve.batch)))
        elif self.serve.shrink and self.members.keys() <= self.waiting.keys():  # all other branches are dropped
            self.now += (settings.depth - self.passes % settings.depth) * costs.draft(self.rows, 1)
            for request in list(self.members):
                self._send(request, "hit")
        else:
            self.now += costs.draft(self.rows, min(self.budget, costs.wave))
            self.passes, members = self.passes + 1, list(self.members)
            if self.passes == settings.depth * math.ceil(self.budget / costs.wave):
                self.members = {}
            self._look_up(members)

    def _granted(self) -> int:
        return min(int(self.settings.budget), self.cap.budget)

    def _guess(self, batch: list[_Request]) -> None:
        costs, k = self.costs, self.settings.depth
        self.members, self.rows, self.budget, self.passes = dict.fromkeys(batch), len(batch), self._granted(), 0
        carried = all(request.origin != "lookup" for request in batch)
        self.now += costs.repairing(self.settings, self.rows) + costs.guessing(self.settings, self.rows, carried)
        for request in batch:
            del self.unguessed[request]
            luck, request.guessed, request.passes = self.random.random(), True, None
            if luck < costs.curves.hit_rate(k, self.budget, request.origin):
                rates = (costs.curves.hit_rate(k, waves * costs.wave, request.origin) for waves in count(1))
                request.passes = k * next(waves for waves, rate in enumerate(rates, 1) if luck < rate)
        self._look_up(batch)

    def _look_up(self, requests: list[_Request]) -> None:
        for request in requests:
            if request in self.waiting and request.guessed:
                if request.passes is None and self.settings.fallback == "fast":
                    self._send(request, "lookup")
                elif request.passes is not None and (request not in self.members or request.passes <= self.passes):
                    self._send(request, "hit")

    def _send(self, request: _Request, origin: str) -> None:
        del self.waiting[request]
        request.origin, request.guessed, self.unguessed[request] = origin, False, None
        self.origins.append(origin)
        if self.serve.shrink:
            self.members.pop(request, None)
        self.owed[request.verifier] -= 1
        if not self.owed[request.verifier]:
            heapq.heappush(self.arrivals, (self.now + self.away, request.verifier))
            self.log.append((self.now, self.idle, self._granted()))
