"""Each figure, defined once. Intervals are 95%, from resampling the prompts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from foredraft.inference.messages import Answer, Round
from foredraft.inference.settings import DecodeSettings

RESAMPLES = 1000
ENDING = 48  # the 8-grams at an answer's end by which a loop is known


def tokens_per_round(answers: Iterable[Answer]) -> float | None:
    """The bonus token counts. An answer's first token comes from no round, and does not."""
    rounds = [each for answer in answers for each in answer.rounds]
    return _share(sum(each.accepted + 1 for each in rounds), len(rounds))


def drafted_per_round(answers: Iterable[Answer]) -> float | None:
    rounds = [each for answer in answers for each in answer.rounds]
    return _share(sum(len(each.draft) for each in rounds), len(rounds))


def hit_rate(answers: Iterable[Answer]) -> float | None:
    """The share of outcomes that were among those chosen. An answer's last outcome is never looked up."""
    hits = [each.hit for answer in answers for each in answer.rounds if each.hit is not None]
    return _share(sum(hits), len(hits))


def tokens_per_second(answers: Sequence[Answer]) -> float:
    return sum(len(answer.tokens) for answer in answers) / sum(answer.seconds for answer in answers)


def acceptance_by_position(rounds: Sequence[Round], k: int) -> dict[str, list[float | None]]:
    """Cumulative: of all rounds. Conditional: of the rounds that drafted it, and accepted all positions before."""
    positions = range(1, k + 1)
    accepted = [sum(each.accepted >= position for each in rounds) for position in positions]
    tried = [sum(_tried(each) >= position for each in rounds) for position in positions]
    return {
        "cumulative": [_share(count, len(rounds)) for count in accepted],
        "conditional": [_share(count, before) for count, before in zip(accepted, tried, strict=True)],
    }


def _tried(each: Round) -> int:
    """How many positions of a round's draft the target judged."""
    return min(each.accepted + 1, each.longest)


def acceptance_by_depth(rounds: Sequence[Round]) -> list[dict[str, Any]]:
    """Conditional acceptance, by how far the drafter was from real taps when it chose the token."""
    tried: Counter[int] = Counter()
    accepted: Counter[int] = Counter()
    for each in rounds:
        if each.depth is not None:
            tried.update(range(each.depth, each.depth + _tried(each)))
            accepted.update(range(each.depth, each.depth + each.accepted))
    return [{"depth": depth, "rate": accepted[depth] / tried[depth], "count": tried[depth]} for depth in sorted(tried)]


def tokens_per_round_by_context(answers: Iterable[Answer]) -> list[dict[str, Any]]:
    """By the length of the text before the round, rounded up to a power of two."""
    rounds: Counter[int] = Counter()
    tokens: Counter[int] = Counter()
    for answer in answers:
        length = len(answer.request.prompt) + 1
        for each in answer.rounds:
            context = 1 << (length - 1).bit_length()
            rounds[context], tokens[context] = rounds[context] + 1, tokens[context] + each.accepted + 1
            length += each.accepted + 1
    return [{"context": c, "tokens_per_round": tokens[c] / rounds[c], "rounds": rounds[c]} for c in sorted(rounds)]


def hit_rate_by_k(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    """By the number of tokens that the outcome had accepted."""
    outcomes = Counter((before.accepted, after.hit) for answer in answers for before, after in pairwise(answer.rounds))
    counts = {k: outcomes[k, True] + outcomes[k, False] for k in sorted({k for k, _ in outcomes})}
    return [{"k": k, "rate": outcomes[k, True] / count, "count": count} for k, count in counts.items() if count]


def summarize(answers: Sequence[Answer], settings: DecodeSettings, baseline: Sequence[Answer] | None) -> dict[str, Any]:
    """A mode's entry in `results.json`. `baseline` holds ar's answers to the same prompts."""
    mode = settings.mode
    draws = np.random.default_rng(0).integers(len(answers), size=(RESAMPLES, len(answers)))

    def resampled(pairs: Iterable[tuple[float, float]]) -> np.ndarray:
        above, below = np.array(list(pairs), dtype=float).T
        with np.errstate(invalid="ignore"):
            return above[draws].sum(1) / below[draws].sum(1)

    def speeds(answers: Sequence[Answer]) -> np.ndarray:
        return resampled((len(answer.tokens), answer.seconds) for answer in answers)

    tokens = sum(len(answer.tokens) for answer in answers)
    figures: dict[str, Any] = {"tokens": tokens, "tokens_per_second": tokens_per_second(answers)}
    figures["seconds_per_token"] = sum(answer.latency for answer in answers) / tokens
    samples = {"tokens_per_second": speeds(answers)}
    if mode != "ar":
        k, rounds = settings.depth, [each for answer in answers for each in answer.rounds]
        figures |= {"k": k, "rounds": len(rounds), "tokens_per_round": tokens_per_round(answers)}
        figures["drafted_per_round"] = drafted_per_round(answers)
        figures["cutoffs"] = settings.cutoffs
        figures["acceptance_by_position"] = acceptance_by_position(rounds, k)
        figures["acceptance_by_depth"] = acceptance_by_depth(rounds)
        figures["by_context"] = tokens_per_round_by_context(answers)
        samples["tokens_per_round"] = resampled((sum(r.accepted + 1 for r in a.rounds), len(a.rounds)) for a in answers)
        if baseline:
            figures["speedup"] = tokens_per_second(answers) / tokens_per_second(baseline)
            samples["speedup"] = speeds(answers) / speeds(baseline)
    if mode == "ssd":
        figures |= {"budget": settings.budget, "hit_rate": hit_rate(answers), "hit_rate_by_k": hit_rate_by_k(answers)}
        looked_up = [[r.hit for r in answer.rounds if r.hit is not None] for answer in answers]
        samples["hit_rate"] = resampled((sum(hits), len(hits)) for hits in looked_up)
    figures["intervals"] = {
        name: np.nanpercentile(values, [2.5, 97.5]).tolist()
        for name, values in samples.items()
        if len(answers) > 1 and figures[name] is not None
    }
    return figures


def loops(tokens: Sequence[int]) -> bool:
    """Whether an answer ends by repeating itself: over half of its last 8-grams occurred in it before."""
    grams = [tuple(tokens[at : at + 8]) for at in range(len(tokens) - 7)]
    first = {gram: at for at, gram in reversed(list(enumerate(grams)))}
    return sum(first[gram] < at for at, gram in list(enumerate(grams))[-ENDING:]) > ENDING / 2


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
