"""The one loop. Without a speculator it is ar; with one in line, sd; with one that works ahead, ssd."""

import logging
from collections import deque
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Protocol

import torch

from foredraft.inference.messages import NO_DRAFT, Answer, Draft, Request, Round, Span, Verdict, node_depths
from foredraft.inference.settings import DecodeSettings

log = logging.getLogger(__name__)

JOINING_AT_ONCE = 16  # requests, so that the first tokens of a large batch do not wait for all its prompts


class SpeculatorLost(Exception):
    """The speculator died or hangs. The answers do not depend on it."""


class Verifies(Protocol):
    def begin(self, requests: Sequence[Request], rows: int, slots: int) -> None: ...
    def join(self, active: list[Answer], joining: list[Answer]) -> list[Verdict]: ...
    def verify(self, active: list[Answer], drafts: list[Draft]) -> list[Verdict]: ...


class Speculator(Protocol):
    spans: list[Span]

    def begin(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None) -> None: ...
    def propose(self, verdicts: list[Verdict]) -> list[Draft]: ...
    def end(self) -> None: ...


def cache_shape(requests: Sequence[Request], settings: DecodeSettings, drafts: bool) -> tuple[int, int]:
    """The rows and slots of cache that the requests need."""
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    return min(settings.batch_size, len(requests)), longest + (settings.size + 1 if drafts else 0)


@torch.inference_mode()
def decode(
    requests: Sequence[Request],
    settings: DecodeSettings,
    verifier: Verifies,
    speculator: Speculator | None = None,
    fast_from: int | None = None,
    trace: list[Span] | None = None,
) -> Iterator[Answer]:
    """Yield an answer each time it has grown. Requests join in order, as others leave the batch."""
    if not requests:
        return
    clock = perf_counter()
    waiting = deque(Answer(index, request) for index, request in enumerate(requests))
    rows, slots = cache_shape(requests, settings, speculator is not None)
    verifier.begin(requests, rows, slots)
    if speculator:
        speculator.begin(settings, rows, slots, fast_from)
    active: list[Answer] = []
    latest: dict[int, Verdict] = {}
    try:
        while waiting or active:
            if waiting and len(active) < rows:
                served = [waiting.popleft() for _ in range(min(rows - len(active), len(waiting), JOINING_AT_ONCE))]
                verdicts = verifier.join(active, served)
                active += served
                for answer, verdict in zip(served, verdicts, strict=True):
                    _extend(answer, verdict.tokens[-1:])
            else:
                served, asked, drafts = active, perf_counter(), [NO_DRAFT] * len(active)
                try:
                    if speculator:
                        drafts = speculator.propose([latest[answer.index] for answer in active])
                except SpeculatorLost as lost:
                    log.warning("The drafter's process %s. Going on without it, at the speed of ar.", lost)
                    speculator = None
                drafted = perf_counter()
                verdicts = verifier.verify(active, drafts)
                for answer, draft, verdict in zip(active, drafts, verdicts, strict=True):
                    given = _extend(answer, verdict.tokens)
                    if draft is not NO_DRAFT:
                        longest = max(node_depths(draft))
                        answer.rounds.append(Round(draft.tokens, given - 1, draft.depth, draft.hit, longest))
                if speculator:
                    if trace is not None and drafts[0].tokens:
                        hits = {draft.hit for draft in drafts}
                        wait = "join" if None in hits else "miss" if False in hits else "hit"
                        trace += [*speculator.spans, Span("target", wait, asked, drafted)]
                        trace.append(Span("target", "verify", drafted, perf_counter()))
                    speculator.spans.clear()

            latest |= {verdict.request: verdict for verdict in verdicts}
            elapsed = perf_counter() - clock
            for answer in active:
                answer.latency += elapsed
            for answer in served:
                answer.seconds += elapsed / len(served)
                answer.prefill_seconds = answer.prefill_seconds or answer.seconds
                if answer.done:
                    del latest[answer.index]
            clock += elapsed
            yield from served
            active = _close_gaps(active)
    finally:
        if speculator:
            speculator.end()


def finished(answers: Iterator[Answer]) -> list[Answer]:
    """Run a `decode` to its end. The answers come in the order of their requests."""
    return sorted((answer for answer in answers if answer.done), key=lambda answer: answer.index)


def _extend(answer: Answer, tokens: list[int]) -> int:
    """Add tokens up to a stop token or the length limit, and say how many that was."""
    for count, token in enumerate(tokens, start=1):
        answer.tokens.append(token)
        if token in answer.request.stop_tokens or len(answer.tokens) >= answer.request.max_new_tokens:
            answer.done = True
            return count
    return len(tokens)


def _close_gaps(active: list[Answer]) -> list[Answer]:
    """The last rows take the places of those that are done, so that few cache rows have to move."""
    staying = sum(not answer.done for answer in active)
    movers = [answer for answer in active[staying:] if not answer.done]
    return [movers.pop() if answer.done else answer for answer in active[:staying]]
