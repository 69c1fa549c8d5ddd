"""What a drafter would give in the other runtimes, which copy nothing from the text and keep K fixed."""

import math
from collections.abc import Sequence
from typing import Any

from foredraft.inference.auto.cost_model import KS
from foredraft.inference.engine import Engine
from foredraft.inference.evaluation import metrics
from foredraft.inference.messages import Answer
from foredraft.inference.replay import BATCH_SIZE, replay
from foredraft.inference.settings import DecodeSettings

MOST_TOKENS = 2**15  # whose taps are held at once, unless one text is longer


def project_elsewhere(engine: Engine, answers: Sequence[Answer], decode: DecodeSettings) -> dict[str, Any]:
    """At the user's K, or else the best. By replaying one batch of the answers, at this engine's costs."""
    shares = len(answers) / BATCH_SIZE, sum(answer.length for answer in answers) / MOST_TOKENS
    answers = answers[:: math.ceil(max(shares))]
    recordings, best = engine.record(answers), dict[str, Any]()
    for k in KS if decode.k == "auto" else [decode.depth]:
        settings = DecodeSettings("sd", k, copy=False, batch_size=decode.batch_size)  # their drafts are greedy
        tokens = metrics.tokens_per_round(replay(recordings, engine.inline, settings))
        speedup = projected_speedup(engine, settings, tokens, None, answers)
        if best and (speedup or 0) <= (best["projected_speedup"] or 0):
            break
        best = {"k": k, "tokens_per_round": tokens, "projected_speedup": speedup, "prompts": len(answers)}
    return best


def projected_speedup(
    engine: Engine, settings: DecodeSettings, tokens: float | None, hits: float | None, answers: Sequence[Answer]
) -> float | None:
    """Over ar, from a replay's `tokens` a round and rate of `hits`. The measured `answers` give the prefill's part."""
    if tokens is None:
        return None
    batch, fast = settings.batch_size, settings.fallback == "fast"
    ar_seconds = engine.tuner.ar_seconds(batch)
    round_seconds = engine.tuner.costs(settings).seconds(settings, batch, hits or 0.0, tokens, fast)
    prefill = batch * sum(answer.prefill_seconds for answer in answers)
    decoded = sum(len(answer.tokens) - 1 for answer in answers)
    return (prefill + decoded * ar_seconds) / (prefill + decoded / tokens * round_seconds)
