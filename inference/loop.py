"""The one loop. Without a speculator it is ar; with one in line, sd; with one that works ahead, ssd."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from itertools import islice
from time import perf_counter
from typing import Protocol

import torch

from foredraft.inference.messages import NO_DRAFT, Answer, Draft, Request, Round, Span, Verdict, node_depths
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.interface import Speculator

JOINING_AT_ONCE = 16  # requests, so that the first tokens of a large batch do not wait for all its prompts


class Verifies(Protocol):
    """The target's `Verifier`, or a recording of it."""

    def begin(self, requests: Sequence[Request], rows: int, slots: int) -> None: ...
    def join(self, active: list[Answer], joining: list[Answer]) -> list[Verdict]: ...
    def verify(self, active: list[Answer], drafts: list[Draft]) -> list[Verdict]: ...


class Proposes(Protocol):
    """What a round needs of a `Speculator`."""

    spans: list[Span]

    def propose(self, verdicts: list[Verdict]) -> list[Draft]: ...
    def end(self) -> None: ...


def next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def cache_shape(requests: Sequence[Request], settings: DecodeSettings, drafts: bool) -> tuple[int, int]:
    """The rows and slots of cache that the requests need."""
    longest = max(request.longest for request in requests)
    return min(settings.batch_size, len(requests)), longest + (settings.size + 1 if drafts else 0)


def decode(
    requests: Sequence[Request],
    settings: DecodeSettings,
    verifier: Verifies,
    speculator: Speculator | None = None,
    fast_from: int | None = None,
    trace: list[Span] | None = None,
) -> Generator[Answer, None, None]:
    """For requests that are all known at the start: yield an answer each time it has grown."""
    if not requests:
        return
    waiting = deque(Answer(index, request) for index, request in enumerate(requests))
    rows, slots = cache_shape(requests, settings, speculator is not None)
    with torch.inference_mode():
        verifier.begin(requests, rows, slots)
        if speculator:
            speculator.begin(settings, rows, slots, fast_from)
    with closing(steps(waiting, rows, verifier, speculator, trace)) as loop:
        for served in loop:
            yield from served


@torch.inference_mode()
def steps(
    waiting: deque[Answer],
    rows: int,
    verifier: Verifies,
    speculator: Proposes | None,
    trace: list[Span] | None = None,
) -> Generator[list[Answer], None, None]:
    """Each step reads prompts or runs a round, and yields the answers that grew. They join in order, as others leave.

    Between two steps the caller may change `waiting`, and free a running answer's row by marking it as done.
    """
    clock = perf_counter()
    active: list[Answer] = []
    latest: dict[int, Verdict] = {}
    round_due = False  # prompts that take several steps let a round run between them
    try:
        while waiting or active:
            room = min(rows - len(active), len(waiting), JOINING_AT_ONCE)
            if room and not (round_due and active):
                verdicts = verifier.join(active, list(islice(waiting, room)))
                served = [waiting.popleft() for _ in verdicts]
                for answer, verdict in zip(served, verdicts, strict=True):
                    _extend(answer, verdict.tokens[-1:])
                active += served
                round_due = len(served) < room
            else:
                served = active
                verdicts = _round(active, [latest[answer.index] for answer in active], verifier, speculator, trace)
                round_due = False

            latest |= {verdict.request: verdict for verdict in verdicts}
            elapsed = perf_counter() - clock
            clock += elapsed
            for answer in active:
                answer.latency += elapsed
            for answer in served:
                answer.seconds += elapsed / len(served)
                answer.prefill_seconds = answer.prefill_seconds or answer.seconds
            yield served
            active = _close_gaps(active)
            latest = {answer.index: latest[answer.index] for answer in active}
    finally:
        if speculator:
            speculator.end()


def _round(
    active: list[Answer],
    previous: list[Verdict],
    verifier: Verifies,
    speculator: Proposes | None,
    trace: list[Span] | None,
) -> list[Verdict]:
    """Trade the `previous` verdicts for drafts, verify those, and add what is accepted to the answers."""
    asked = perf_counter()
    drafts = speculator.propose(previous) if speculator else [NO_DRAFT] * len(active)
    drafted = perf_counter()
    verdicts = verifier.verify(active, drafts)
    _note_wait(active, drafts, drafted - asked)
    for answer, draft, verdict in zip(active, drafts, verdicts, strict=True):
        added = _extend(answer, verdict.tokens)
        if draft is not NO_DRAFT:
            answer.rounds.append(Round(draft.tokens, added - 1, draft.depth, draft.hit, max(node_depths(draft))))
    if speculator:
        if trace is not None and drafts[0].tokens:
            hits = {draft.hit for draft in drafts}
            wait = "join" if None in hits else "miss" if False in hits else "hit"
            trace += speculator.spans
            trace.append(Span("target", wait, asked, drafted))
            trace.append(Span("target", "verify", drafted, perf_counter()))
        speculator.spans.clear()
    return verdicts


def _note_wait(active: list[Answer], drafts: list[Draft], seconds: float) -> None:
    """One request's redraft stalls the whole batch. A request's first draft is part of its prefill."""
    running = [(answer, draft) for answer, draft in zip(active, drafts, strict=True) if answer.rounds]
    redrafted = any(draft.fresh for _, draft in running)
    for answer, draft in running:
        if redrafted and draft is not NO_DRAFT:
            answer.redrafts += 1
        if len(running) == len(active):
            answer.wait_seconds += seconds / len(active)


def finished(answers: Iterable[Answer]) -> list[Answer]:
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
