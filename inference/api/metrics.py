"""The endpoint's Prometheus metrics. They count, and hold nothing of any request."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from foredraft.inference.api.call import Call
from foredraft.inference.engine import Engine

SECONDS = [0.005 * 2**power for power in range(16)]
OUTCOMES = {True: "hit", False: "miss", None: "unguessed"}


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        common: dict[str, Any] = {"namespace": "foredraft", "registry": self.registry}
        self.requests = Counter("requests", "Requests, by how they ended", ["result"], **common)
        self.first_token = Histogram("time_to_first_token_seconds", "Queueing included", buckets=SECONDS, **common)
        self.prompt_tokens = Counter("prompt_tokens", "Tokens of the prompts that were read", **common)
        self.tokens = Counter("generated_tokens", "Tokens of answers", **common)
        self.drafted = Counter("drafted_tokens", "Tokens of drafts", **common)
        self.accepted = Counter("accepted_tokens", "Tokens of drafts that were accepted", **common)
        rounds = Counter("rounds", "Drafts verified", ["outcome"], **common)
        self.rounds = {hit: rounds.labels(name) for hit, name in OUTCOMES.items()}
        for name, meaning, read in (
            ("running_requests", "Answers that have a row", lambda: engine.scheduler.running),
            ("waiting_requests", "Answers that wait for a row", lambda: engine.scheduler.waiting),
            ("lost_drafts", "Drafts that a failed speculator did not give", lambda: engine.drafts_lost),
        ):
            Gauge(name, meaning, **common).set_function(read)

    def count(self, call: Call) -> None:
        """Once, when it has ended."""
        if call.first_token_seconds is not None:
            self.first_token.observe(call.first_token_seconds)
        answers = [answer for answer in call.answers if answer.tokens]
        rounds = [each for answer in answers for each in answer.rounds]
        self.prompt_tokens.inc(sum(len(answer.request.prompt) for answer in answers))
        self.tokens.inc(sum(len(answer.tokens) for answer in answers))
        self.drafted.inc(sum(len(each.draft) for each in rounds))
        self.accepted.inc(sum(each.accepted for each in rounds))
        for hit, counter in self.rounds.items():
            counter.inc(sum(each.hit is hit for each in rounds))
