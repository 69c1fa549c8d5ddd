"""A comparison's metrics, from its replays' counts. Intervals are 95%, from a bootstrap over prompts and seeds."""

from collections import Counter
from typing import Any

import numpy as np

from foredraft.inference.evaluation.metrics import RESAMPLES, interval, rate_rows

Row = dict[str, Any]


def summarize_comparison(points: list[Row], baseline: str | None) -> dict[str, Any]:
    """From `Comparison.run` on each target, what `comparison.json` holds."""
    baseline = baseline or next(iter(points[0]["counts"]))
    rows, without_loops, looping = list[Row](), list[Row](), dict[str, list[bool]]()
    for point in points:
        arms, loops = point["counts"], np.array(point["loops"])
        labels = {key: point[key] for key in ("target", "temperature", "k")}
        for row in _arm_rows(arms, np.arange(len(loops)), baseline):
            row |= _mean_over_seeds(point["runs"][row["arm"]])
            rows.append(labels | row | {"acceptance_by_depth": _acceptance_by_depth(arms[row["arm"]])})
        if not loops.all():
            without_loops += [labels | row for row in _arm_rows(arms, np.flatnonzero(~loops), baseline)]
        looping.setdefault(f"{point['temperature']:g}", []).extend(point["loops"])
    return {
        "baseline": baseline,
        "rows": rows,
        "without_loops": without_loops,
        "looping": {temperature: float(np.mean(flags)) for temperature, flags in looping.items()},
        "prompts": len(points[0]["loops"]),
    }


def _arm_rows(arms: dict[str, list[Row]], prompts: np.ndarray, baseline: str) -> list[Row]:
    rng = np.random.default_rng(0)
    prompt_weights = _bootstrap_weights(rng, len(prompts))  # the same for all arms, which pairs their ratios by prompt
    by_arm = {
        name: _samples(runs, prompts, prompt_weights, _bootstrap_weights(rng, len(runs))) for name, runs in arms.items()
    }
    rows = []
    for name, samples in by_arm.items():
        if name != baseline:
            samples |= {f"{mode}_ratio": samples[mode] / by_arm[baseline][mode] for mode in ("sd", "ssd")}
        finite = [key for key in samples if np.isfinite(samples[key][0])]
        values = {key: float(samples[key][0]) if key in finite else None for key in samples}
        intervals = {key: interval(samples[key][1:]) for key in finite}
        rows.append({"arm": name, "seeds": len(arms[name]), **values, "intervals": intervals})
    return rows


def _bootstrap_weights(rng: np.random.Generator, count: int) -> np.ndarray:
    """[1 + RESAMPLES, count]: how often each item is drawn. The first row is the sample itself, all ones."""
    return np.vstack([np.ones(count), rng.multinomial(count, np.full(count, 1 / count), RESAMPLES)])


def _samples(
    runs: list[Row], prompts: np.ndarray, prompt_weights: np.ndarray, seed_weights: np.ndarray
) -> dict[str, np.ndarray]:
    def total(variant: str, key: str) -> np.ndarray:
        counts = np.array([run[variant][key] for run in runs])[:, prompts]
        return (seed_weights @ counts * prompt_weights).sum(1)

    with np.errstate(invalid="ignore"):
        tokens = {variant: total(variant, "tokens") / total(variant, "rounds") for variant in ("sd", "ssd", "forced")}
        return {
            "sd": tokens["sd"],
            "ssd": tokens["ssd"],
            "staleness": 1 - tokens["forced"] / tokens["sd"],
            "hit_rate": total("ssd", "hits") / total("ssd", "outcomes"),
            "geometric_hit_rate": total("geometric", "hits") / total("geometric", "outcomes"),
        }


def _mean_over_seeds(runs: list[Row]) -> Row:
    shared_keys = [key for key in runs[0] if all(key in run for run in runs)]
    return {key: float(np.mean([run[key] for run in runs])) for key in shared_keys}


def _acceptance_by_depth(runs: list[Row]) -> list[Row]:
    judged, accepted = Counter[int](), Counter[int]()
    for run in runs:
        for row in run["ssd"]["by_depth"]:
            judged[row["depth"]] += row["count"]
            accepted[row["depth"]] += round(row["count"] * row["rate"])
    return rate_rows("depth", accepted, judged)
