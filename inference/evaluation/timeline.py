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
    # Of the first stretches that have no join in them, one with both hits and misses shows the most.
    stretches = [rounds[at : at + ROUNDS] for at in range(min(len(rounds), 200))]
    chosen = max(
        stretches, key=lambda s: (all(wait.work != "join" for wait, _ in s), len(s), len({wait.work for wait, _ in s}))
    )
    start, end = chosen[0][0].start, chosen[-1][1].end
    return [
        {
            "side": side,
            "work": work,
            "start": 1000 * (max(began, start) - start),
            "end": 1000 * (min(ended, end) - start),
        }
        for side, work, began, ended in trace
        if ended > start and began < end
    ]


def handoff(trace: list[Span]) -> dict[str, float] | None:
    """On a hit: the median time from the verifier's answer to its having the next draft, and its share of the round."""
    hits = [(wait.end - wait.start, verify.end - wait.start) for wait, verify in _rounds(trace) if wait.work == "hit"]
    if not hits:
        return None
    return {"seconds": median(wait for wait, _ in hits), "share": median(wait / whole for wait, whole in hits)}


def _rounds(trace: list[Span]) -> list[tuple[Span, Span]]:
    target = [span for span in trace if span.side == "target"]
    return [(wait, verify) for wait, verify in pairwise(target) if verify.work == "verify"]
