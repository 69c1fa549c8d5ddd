"""What the service costs, and what it withstands. Each measure starts its own service, on loopback. Needs Linux.

    python benchmarks/service.py MEASURE --checkpoint runs/quickstart/drafter

hit        the wait for a hit, beside that with the engine's own process
load       rounds a second and waits, by the number of verifiers; --batch 1 32 also serves them one at a time
soak       64 verifiers for 10 minutes: are the answers right, and is memory flat?
malformed  10,000 malformed messages, while other verifiers are served
restart    the service is killed and started again in the middle of answers
"""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import psutil
import torch
from fleet import CORES, Played, play, service
from malformed import send_malformed

from foredraft.data.prompts.built_in import GENERAL_PROMPTS
from foredraft.inference.engine import Engine
from foredraft.inference.evaluation import metrics
from foredraft.inference.evaluation.timeline import handoff
from foredraft.inference.loop import finished
from foredraft.inference.messages import Answer, Request, Span
from foredraft.inference.replay import replay
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.hardware import running_on
from foredraft.models.settings import TargetSettings

Json = dict[str, Any]

PROMPTS = [text for texts in zip(*GENERAL_PROMPTS.values(), strict=False) for text in texts][:16]
PATIENT = 600  # seconds: a measure of load must not turn into one of going on alone
SETTLING = 0.25  # of a load's time is left out: all verifiers join at once, and budgets have yet to shrink


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        exact = arguments.measure not in ("hit", "load")  # the others compare drafts or tokens
        self.settings = DecodeSettings(
            "ssd", arguments.k, fallback="redraft", dtype="float32" if exact else "auto", service_timeout=PATIENT
        )
        self.target = TargetSettings(name=arguments.target, compile=not exact and not arguments.eager)
        self.keys = {"checkpoint": arguments.checkpoint, "target.name": arguments.target or "null"}
        self.keys |= {"decode.dtype": self.settings.dtype, "target.compile": self.target.compile, "serve.idle": PATIENT}

    def engine(self, **changes: Any) -> Engine:
        return Engine(self.arguments.checkpoint, replace(self.settings, **changes), self.target)

    def record(self) -> None:
        """Answers to replay, and the rounds that the engine's own speculator gives them."""
        with self.engine(mode="ar", batch_size=len(PROMPTS)) as engine:
            recorded = engine.record(engine.generate(PROMPTS))
            self.source = engine.source
            self.recordings = [recording._replace(taps=recording.taps.cpu()) for recording in recorded]
            if self.arguments.measure != "load":
                self.expected = replay(recorded, engine.inline, replace(self.settings, budget=self.arguments.budget[0]))
        torch.set_num_threads(1)

    def play(self, address: str, verifiers: int, seconds: float, budget: int | None = None) -> Played:
        settings = replace(self.settings, service=address, budget=budget or self.arguments.budget[0])
        return play(self.source, self.recordings, settings, verifiers, self.arguments.verify_ms / 1000, seconds)

    def judge(self, played: Played, fixed: bool) -> Json:
        """Only with `fixed` budgets are the drafts free of timing."""
        pairs = [(answer, self.expected[index]) for index, answer in played.answers]
        figures = {"answers": sum(answer.done for answer, _ in pairs), "rounds": len(played.waits)}
        figures["wrong_answers"] = sum(a.tokens != e.tokens[: len(a.tokens)] for a, e in pairs)
        if fixed:
            figures["answers_with_other_drafts"] = sum(a.rounds != e.rounds[: len(a.rounds)] for a, e in pairs)
        return figures | {"rounds_without_a_draft": played.lost}

    def hit(self) -> Iterator[Json]:
        """The real target, on the cores that it has under ssd. The two take turns, so that drift hits both."""
        with (
            service(**self.keys) as (address, _),
            self.engine() as alone,
            self.engine(service=address) as served,
        ):
            requests = [alone.request(prompt) for prompt in PROMPTS[:4]]
            for budget in self.arguments.budget:
                traces: dict[Engine, list[Span]] = {alone: [], served: []}
                for turn, request in enumerate([replace(requests[0], max_new_tokens=16), *requests]):
                    for engine, trace in traces.items():
                        with running_on(alone.placement.verifier_cores):
                            settings = replace(engine.settings, budget=budget)
                            finished(engine.run([request], settings, trace if turn else None))
                local, remote = (handoff(trace) for trace in traces.values())
                added = remote["seconds"] - local["seconds"]
                yield {
                    "budget": budget,
                    "own_process_ms": 1000 * local["seconds"],
                    "service_ms": 1000 * remote["seconds"],
                    "added_ms": 1000 * added,
                    "added_share_of_round": added * local["share"] / local["seconds"],
                }

    def load(self) -> Iterator[Json]:
        self.record()
        arguments, seconds = self.arguments, self.arguments.seconds or 4
        for shrink, batch in product(arguments.shrink, arguments.batch):
            with service(**self.keys, **{"serve.shrink": shrink, "serve.batch": batch}) as (address, _):
                for budget, verifiers in product(arguments.budget, arguments.verifiers or [1, 2, 4, 8, 16]):
                    with running_on(CORES[:1]):
                        played = self.play(address, verifiers, seconds, budget)
                    waits = [w for w in played.waits if SETTLING * seconds < w.end - played.start <= seconds]
                    milliseconds = [1000 * (wait.end - wait.start) for wait in waits]
                    outcomes = Counter(wait.work for wait in waits)
                    yield {"shrink": shrink, "batch": batch, "budget": budget, "verifiers": verifiers} | {
                        "rounds_per_second": len(waits) / ((1 - SETTLING) * seconds),
                        "mean_wait_ms": np.mean(milliseconds),
                        "median_wait_ms": np.median(milliseconds),
                        "p99_wait_ms": np.percentile(milliseconds, 99),
                        "hit_rate": outcomes["hit"] / max(outcomes["hit"] + outcomes["miss"], 1),
                        "tokens_per_round": metrics.tokens_per_round(answer for _, answer in played.answers),
                    }

    def soak(self) -> Iterator[Json]:
        self.record()
        verifiers, seconds = (self.arguments.verifiers or [64])[0], self.arguments.seconds or 600
        for shrink in self.arguments.shrink:
            with service(**self.keys, **{"serve.shrink": shrink}) as (address, process), ThreadPoolExecutor() as pool:
                playing, memory = pool.submit(self.play, address, verifiers, seconds), []
                while not playing.done():
                    time.sleep(seconds / 10)
                    memory.append(round(psutil.Process(process.pid).memory_info().rss / 1e6))
                yield {"shrink": shrink, **self.judge(playing.result(), shrink == "false"), "service_mb": memory}

    def malformed(self) -> Iterator[Json]:
        self.record()
        with service(**self.keys, **{"serve.shrink": False}) as (address, process), ThreadPoolExecutor() as pool:
            senders = [pool.submit(Counter, send_malformed(address, self.source, 2500, seed)) for seed in range(4)]
            figures: Counter[str] = Counter()
            while not all(sender.done() for sender in senders):
                figures.update(self.judge(self.play(address, 2, 10), fixed=True))
            replies = sum((sender.result() for sender in senders), Counter())
            yield {"replies": replies, "still_up": process.poll() is None, "other_verifiers": figures}

    def restart(self) -> Iterator[Json]:
        """The real target, with the usual deadline. Its answers pause while the service loads, to outlast that."""
        with ExitStack() as stack:
            address, process = stack.enter_context(service(**self.keys))
            usual = DecodeSettings().service_timeout
            engine = stack.enter_context(self.engine(service=address, batch_size=4, service_timeout=usual))
            for temperature in 0.0, 0.8:
                settings = replace(engine.settings, temperature=temperature)
                requests = [Request(engine.request(prompt).prompt, 64, seed=7) for prompt in PROMPTS[:4]]
                expected = finished(engine.run(requests, replace(settings, mode="ar")))
                answers: dict[int, Answer] = {}
                for grown, answer in enumerate(engine.run(requests, settings)):
                    answers[answer.index] = answer
                    if grown == 4 * 5:
                        process.kill()
                    if grown == 4 * 10:
                        _, process = stack.enter_context(service(**self.keys, **{"serve.address": address}))
                yield {
                    "temperature": temperature,
                    "answers": len(requests),
                    "unchanged": sum(answers[plain.index].tokens == plain.tokens for plain in expected),
                    "joined_again": sum([r.hit for r in a.rounds].count(None) > 1 for a in answers.values()),
                }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["hit", "load", "soak", "malformed", "restart"])
    parser.add_argument("--checkpoint", required=True)
    parser.add_argument("--target", help="if it is not where the checkpoint says")
    parser.add_argument("--eager", action="store_true", help="do not compile")
    parser.add_argument("--k", type=int, default=5)
    parser.add_argument("--budget", type=int, nargs="+", default=[16])
    parser.add_argument("--verifiers", type=int, nargs="+")
    parser.add_argument("--verify-ms", type=float, default=10, help="what a replaying verifier takes for a round")
    parser.add_argument("--batch", type=int, nargs="+", default=[32], help="serve.batch")
    parser.add_argument("--shrink", nargs="+", choices=["true", "false"], default=["true"], help="serve.shrink")
    parser.add_argument("--seconds", type=float)
    arguments = parser.parse_args()
    for row in getattr(Bench(arguments), arguments.measure)():
        rounded = {key: round(value, 3) if isinstance(value, float) else value for key, value in row.items()}
        print(json.dumps(rounded), flush=True)


if __name__ == "__main__":
    main()
