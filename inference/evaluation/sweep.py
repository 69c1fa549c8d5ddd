"""Decode settings that are replayed and not run: `eval.sweep`, and what other runtimes would make of the drafter."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import product
from typing import Any

from foredraft.inference.auto.cost_model import KS
from foredraft.inference.engine import Engine
from foredraft.inference.evaluation import metrics
from foredraft.inference.evaluation.recorded_answers import RecordedAnswers
from foredraft.inference.messages import Answer
from foredraft.inference.replay import BATCH_SIZE
from foredraft.inference.settings import DecodeSettings, SweepSettings
from foredraft.inference.speculator.runner import longest_draft
from foredraft.models.common.plugins import TARGET
from foredraft.models.common.progress import progress
from foredraft.models.errors import ForedraftError

MOST_TOKENS = 2**15  # whose taps are held at once for `project_other_runtimes`, unless one text is longer


def settings_grid(
    base: DecodeSettings, values: dict[str, list[Any]], label: str, longest: int | None = None
) -> list[DecodeSettings]:
    """Every combination of `values`. An empty list keeps the value of `base`, and errors name `label`.

    `longest` is a block drafter's largest K.
    """
    swept = {key: options for key, options in values.items() if options}
    if "fanout" in swept:
        base = replace(base, fanout_rule=None)
    try:
        points = [replace(base, **dict(zip(swept, point, strict=True))) for point in product(*swept.values())]
        return [replace(point, k=point.depth_within(longest)) for point in points]
    except ForedraftError as error:
        raise ForedraftError(f"in {label}, {error}") from error


def sweep_points(sweep: SweepSettings, base: DecodeSettings, longest: int | None = None) -> list[DecodeSettings]:
    """The sweep around `base`, in its mode. Of the swept settings, sd has only K."""
    values = asdict(sweep)
    if not any(values.values()):
        return []
    if sweep.k:
        base = replace(base, cutoffs=None, leaf_cutoffs=None)
    points = settings_grid(base, values, "eval.sweep", longest)
    return list({point.k: point for point in points}.values()) if base.mode == "sd" else points


def replay_points(engine: Engine, answers: Sequence[Answer], points: list[DecodeSettings]) -> list[list[Answer]]:
    """For each point, the answers with its rounds. Only one batch's taps are held at a time."""
    if not points:
        return []
    replayed: list[list[Answer]] = [[] for _ in points]
    with progress("sweep", len(answers) * len(points), "answer") as bar:
        for start in range(0, len(answers), BATCH_SIZE):
            batch = RecordedAnswers(answers[start : start + BATCH_SIZE])
            for index, point in enumerate(points):
                replayed[index] += batch.replay(engine, point)
                bar.update(len(batch.answers))
    return replayed


def sweep_row(engine: Engine, point: DecodeSettings, replayed: list[Answer], measured: list[Answer]) -> dict[str, Any]:
    row: dict[str, Any] = {"mode": point.mode, "k": point.k, "tokens_per_round": metrics.tokens_per_round(replayed)}
    if point.mode == "ssd":
        fanout = point.fanout_rule[TARGET] if point.fanout_rule else point.fanout
        row |= {"budget": point.budget, "fanout": fanout, "glue": point.glue, "hit_rate": metrics.hit_rate(replayed)}
    if point.cutoffs:  # costed as drafts of the mean length
        row["cutoffs"] = point.cutoffs
        mean_length = metrics.drafted_per_round(replayed) or 1
        point = replace(point, k=max(1, round(mean_length)))
    return row | {"projected_speedup": _projected_speedup(engine, point, replayed, measured)}


def project_other_runtimes(engine: Engine, answers: list[Answer], decode: DecodeSettings) -> dict[str, Any]:
    """They draft greedily, copy nothing and keep K fixed. At the user's K, or else the best, on one batch."""
    tokens = sum(answer.length for answer in answers)
    stride = math.ceil(max(len(answers) / BATCH_SIZE, tokens / MOST_TOKENS))
    answers = answers[::stride]
    recorded, best = RecordedAnswers(answers), dict[str, Any]()
    longest = longest_draft(engine.checkpoint) or KS[-1]
    for k in sorted({min(k, longest) for k in KS}) if decode.k == "auto" else [decode.depth]:
        point = DecodeSettings("sd", k, copy=False, batch_size=decode.batch_size)
        row = sweep_row(engine, point, recorded.replay(engine, point), answers)
        if best and (row["projected_speedup"] or 0) <= (best["projected_speedup"] or 0):
            break
        best = {key: row[key] for key in ("k", "tokens_per_round", "projected_speedup")}
    return best | {"prompts": len(answers)}


def _projected_speedup(
    engine: Engine, point: DecodeSettings, replayed: list[Answer], measured: list[Answer]
) -> float | None:
    """Over ar, at this engine's costs. The `measured` answers give the time of the prefill."""
    tokens, hit_rate = metrics.tokens_per_round(replayed), metrics.hit_rate(replayed) or 0.0
    if tokens is None:
        return None
    batch, fast = point.batch_size, point.fallback == "fast"
    ar_seconds = engine.tuner.ar_seconds(batch)
    round_seconds = engine.tuner.costs(point).seconds(point, batch, hit_rate, tokens, fast)
    prefill = batch * sum(answer.prefill_seconds for answer in measured)
    decoded = sum(len(answer.tokens) - 1 for answer in measured)
    return (prefill + decoded * ar_seconds) / (prefill + decoded / tokens * round_seconds)
