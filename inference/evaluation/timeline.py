"""What the two sides of ssd did when."""

from itertools import pairwise
from statistics import median
from typing import Any

from foredraft.inference.messages import Span

ROUNDS = 6


def timeline(trace: list[Span]) -> list[dict[str, Any]]:
    """A few rounds from inside one answer, in milliseconds from the first."""
    rounds = _rounds(trace)
    if not rounds:
        return []
    windows = [rounds[first : first + ROUNDS] for first in range(min(len(rounds), 200))]
    chosen = max(windows, key=_interest)
    start, end = chosen[0][0].start, chosen[-1][1].end
    visible = [span for span in trace if span.end > start and span.start < end]
    return [
        span._asdict() | {"start": 1000 * (max(span.start, start) - start), "end": 1000 * (min(span.end, end) - start)}
        for span in visible
    ]


def _interest(window: list[tuple[Span, Span]]) -> tuple[bool, int, int]:
    """The best window has no join, is full, and shows both hits and misses."""
    waits = {wait.work for wait, _ in window}
    return "join" not in waits, len(window), len(waits)


def handoff(trace: list[Span]) -> dict[str, float] | None:
    """On a hit: the median time from the verdict to the next draft, and its share of the round."""
    hits = [(wait.end - wait.start, verify.end - wait.start) for wait, verify in _rounds(trace) if wait.work == "hit"]
    if not hits:
        return None
    return {"seconds": median(wait for wait, _ in hits), "share": median(wait / total for wait, total in hits)}


def _rounds(trace: list[Span]) -> list[tuple[Span, Span]]:
    target = [span for span in trace if span.side == "target"]
    return [(wait, verify) for wait, verify in pairwise(target) if verify.work == "verify"]
