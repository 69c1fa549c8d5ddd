"""Each metric, defined once. Intervals are 95%, from a bootstrap over the prompts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from foredraft.inference.messages import Answer, Round
from foredraft.inference.settings import DecodeSettings

RESAMPLES = 1000
LOOP_WINDOW = 48  # the 8-grams at an answer's end that are checked for repeats


def all_rounds(answers: Iterable[Answer]) -> list[Round]:
    return [round_ for answer in answers for round_ in answer.rounds]


def counts_by_answer(answers: Sequence[Answer]) -> dict[str, list[int]]:
    """The numerators and denominators of tokens a round and of the hit rate."""
    return {
        "tokens": [sum(round_.accepted + 1 for round_ in answer.rounds) for answer in answers],
        "rounds": [len(answer.rounds) for answer in answers],
        "hits": [sum(round_.hit is True for round_ in answer.rounds) for answer in answers],
        "outcomes": [sum(round_.hit is not None for round_ in answer.rounds) for answer in answers],
    }


def tokens_per_round(answers: Iterable[Answer]) -> float | None:
    """The acceptance length. The bonus token counts; an answer's first token comes from no round, and does not."""
    return _mean([round_.accepted + 1 for round_ in all_rounds(answers)])


def drafted_per_round(answers: Iterable[Answer]) -> float | None:
    return _mean([len(round_.draft) for round_ in all_rounds(answers)])


def hit_rate(answers: Iterable[Answer]) -> float | None:
    """The share of outcomes that were among those guessed. An answer's last outcome is never looked up."""
    return _mean([round_.hit for round_ in all_rounds(answers) if round_.hit is not None])


def redraft_rate(answers: Sequence[Answer]) -> float | None:
    """The share of rounds, an answer's first aside, in which the verifier waited for layers to run from new taps."""
    rounds = sum(len(answer.rounds[1:]) for answer in answers)
    return sum(answer.redrafts for answer in answers) / rounds if rounds else None


def wait_share(answers: Sequence[Answer]) -> float | None:
    """Of the rounds' time, the share in which the verifier waited for drafts."""
    seconds = sum(answer.seconds - answer.prefill_seconds for answer in answers)
    return sum(answer.wait_seconds for answer in answers) / seconds if seconds else None


def tokens_per_second(answers: Sequence[Answer]) -> float:
    return sum(len(answer.tokens) for answer in answers) / sum(answer.seconds for answer in answers)


def acceptance_by_position(rounds: Sequence[Round], k: int) -> dict[str, list[float | None]]:
    """Cumulative: of all rounds. Conditional: of the rounds that drafted it, and accepted all positions before."""
    cumulative, conditional = [], []
    for position in range(1, k + 1):
        cumulative.append(_mean([round_.accepted >= position for round_ in rounds]))
        conditional.append(_mean([round_.accepted >= position for round_ in rounds if _judged(round_) >= position]))
    return {"cumulative": cumulative, "conditional": conditional}


def _judged(round_: Round) -> int:
    """How many positions of the draft the target accepted or rejected."""
    return min(round_.accepted + 1, round_.longest)


def acceptance_by_depth(rounds: Sequence[Round]) -> list[dict[str, Any]]:
    """Conditional acceptance, by how far the drafter was from real taps when it chose the token."""
    judged, accepted = Counter[int](), Counter[int]()
    for round_ in rounds:
        if round_.depth is not None:
            judged.update(range(round_.depth, round_.depth + _judged(round_)))
            accepted.update(range(round_.depth, round_.depth + round_.accepted))
    return rate_rows("depth", accepted, judged)


def hit_rate_by_k(answers: Sequence[Answer]) -> list[dict[str, Any]]:
    """By the number of tokens that the outcome had accepted."""
    outcomes, hits = Counter[int](), Counter[int]()
    for answer in answers:
        for before, after in pairwise(answer.rounds):
            if after.hit is not None:
                outcomes[before.accepted] += 1
                hits[before.accepted] += after.hit
    return rate_rows("k", hits, outcomes)


def rate_rows(key: str, successes: Counter[int], trials: Counter[int]) -> list[dict[str, Any]]:
    return [{key: value, "rate": successes[value] / count, "count": count} for value, count in sorted(trials.items())]


def tokens_per_round_by_context(answers: Iterable[Answer]) -> list[dict[str, Any]]:
    """By the length of the text before the round, rounded up to a power of two."""
    by_context: dict[int, list[int]] = {}
    for answer in answers:
        length = len(answer.request.prompt) + 1
        for round_ in answer.rounds:
            context = 1 << (length - 1).bit_length()
            by_context.setdefault(context, []).append(round_.accepted + 1)
            length += round_.accepted + 1
    return [
        {"context": context, "tokens_per_round": _mean(tokens), "rounds": len(tokens)}
        for context, tokens in sorted(by_context.items())
    ]


def summarize(answers: Sequence[Answer], settings: DecodeSettings, baseline: Sequence[Answer] | None) -> dict[str, Any]:
    """A mode's entry in `results.json`. `baseline` holds ar's answers to the same prompts."""
    tokens, rounds = sum(len(answer.tokens) for answer in answers), all_rounds(answers)
    summary: dict[str, Any] = {
        "tokens": tokens,
        "tokens_per_second": tokens_per_second(answers),
        "seconds_per_token": sum(answer.latency for answer in answers) / tokens,
    }
    if settings.mode != "ar":
        summary |= {
            "k": settings.depth,
            "rounds": len(rounds),
            "tokens_per_round": tokens_per_round(answers),
            "drafted_per_round": drafted_per_round(answers),
            "wait_share": wait_share(answers),
            "cutoffs": settings.cutoffs,
            "acceptance_by_position": acceptance_by_position(rounds, settings.depth),
            "acceptance_by_depth": acceptance_by_depth(rounds),
            "by_context": tokens_per_round_by_context(answers),
        }
        if baseline:
            summary["speedup"] = tokens_per_second(answers) / tokens_per_second(baseline)
    if settings.mode == "ssd":
        summary |= {"budget": settings.budget, "hit_rate": hit_rate(answers), "hit_rate_by_k": hit_rate_by_k(answers)}
        summary["redraft_rate"] = redraft_rate(answers)
    samples = _bootstrap(answers, baseline or answers) if len(answers) > 1 else {}
    summary["intervals"] = {name: interval(samples[name]) for name in samples if summary.get(name) is not None}
    return summary


def _bootstrap(answers: Sequence[Answer], baseline: Sequence[Answer]) -> dict[str, np.ndarray]:
    """All metrics use the same draws, which pairs the speed-up by prompt."""
    draws = np.random.default_rng(0).integers(len(answers), size=(RESAMPLES, len(answers)))

    def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            return np.array(numerators)[draws].sum(1) / np.array(denominators)[draws].sum(1)

    def speed(answers: Sequence[Answer]) -> np.ndarray:
        return ratio([len(answer.tokens) for answer in answers], [answer.seconds for answer in answers])

    counts = counts_by_answer(answers)
    return {
        "tokens_per_second": speed(answers),
        "tokens_per_round": ratio(counts["tokens"], counts["rounds"]),
        "speedup": speed(answers) / speed(baseline),
        "hit_rate": ratio(counts["hits"], counts["outcomes"]),
    }


def interval(samples: np.ndarray) -> list[float]:
    return np.nanpercentile(samples, [2.5, 97.5]).tolist()


def loops(tokens: Sequence[int]) -> bool:
    """Whether an answer ends by repeating itself: over half of its last 8-grams occurred in it before."""
    seen, repeated = set(), []
    for start in range(len(tokens) - 7):
        ngram = tuple(tokens[start : start + 8])
        repeated.append(ngram in seen)
        seen.add(ngram)
    return sum(repeated[-LOOP_WINDOW:]) > LOOP_WINDOW / 2


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
