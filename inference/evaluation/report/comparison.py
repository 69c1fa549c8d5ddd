"""A comparison's figures, its table and its page. Intervals are 95%, from resampling both prompts and seeds."""

from collections import Counter
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from foredraft.inference.evaluation.metrics import RESAMPLES
from foredraft.inference.evaluation.report import tables
from foredraft.inference.evaluation.report.pages import render
from foredraft.inference.evaluation.report.plots import COLORS, FEW, rate_axes, svg
from foredraft.inference.evaluation.report.tables import Table, make_table, plain, printable

Row = dict[str, Any]

COLUMNS = tables.COLUMNS | {
    "target": ("target", None),
    "temperature": ("T", "{:g}"),
    "arm": ("arm", None),
    "seeds": ("seeds", "{}"),
    "step": ("steps", "{:.0f}"),
    "seconds": ("trained, s", "{:.0f}"),
    "feed_seconds": ("of it the target", "{:.0f}"),
    "sd": ("sd", "{:.3f}"),
    "ssd": ("ssd", "{:.3f}"),
    "sd_ratio": ("sd / baseline", "{:.3f}"),
    "ssd_ratio": ("ssd / baseline", "{:.3f}"),
    "staleness": ("lost to staleness", "{:.1%}"),
    "geometric_hit_rate": ("hit rate (geometric fan-out)", "{:.3f}"),
    "hit_rate": ("hit rate", "{:.3f}"),
    "sd_speed": ("sd, tokens/s", "{:.1f}"),
    "ssd_speed": ("ssd, tokens/s", "{:.1f}"),
}
FIGURES = ("sd", "ssd", "sd_ratio", "ssd_ratio", "staleness", "hit_rate", "geometric_hit_rate")


def summarize_comparison(points: list[Row], baseline: str | None) -> dict[str, Any]:
    """From `Comparison.run` on each target, what `comparison.json` holds."""
    baseline = baseline or next(iter(points[0]["counts"]))
    found: dict[str, Any] = {"baseline": baseline, "rows": [], "without_loops": []}
    looping: dict[str, list[bool]] = {}
    for point in points:
        loops, labels = np.array(point["loops"]), {key: point[key] for key in ("target", "temperature", "k")}
        looping.setdefault(f"{point['temperature']:g}", []).extend(point["loops"])
        for name, kept in ("rows", np.arange(len(loops))), ("without_loops", np.flatnonzero(~loops)):
            found[name] += [labels | row for row in _rows(point["counts"], kept, baseline)]
        for row, (arm, runs) in zip(found["rows"][-len(point["counts"]) :], point["runs"].items(), strict=True):
            row |= {key: float(np.mean([run[key] for run in runs])) for key in runs[0] if all(key in r for r in runs)}
            row["acceptance_by_depth"] = _by_depth(point["counts"][arm])
    found["looping"] = {temperature: float(np.mean(loops)) for temperature, loops in looping.items()}
    return found | {"prompts": len(points[0]["loops"])}


def _rows(arms: dict[str, list[Row]], prompts: np.ndarray, baseline: str) -> list[Row]:
    if len(prompts) == 0:
        return []
    random = np.random.default_rng(0)
    draws = _resampled(random, len(prompts))  # the same for all arms, which pairs their ratios by prompt
    arrays = {name: _figures(runs, prompts, draws, _resampled(random, len(runs))) for name, runs in arms.items()}
    rows = []
    for name, figures in arrays.items():
        if name != baseline:
            figures = figures | {f"{mode}_ratio": figures[mode] / arrays[baseline][mode] for mode in ("sd", "ssd")}
        known = {key: values for key, values in figures.items() if np.isfinite(values[0])}
        row = {"arm": name, "seeds": len(arms[name])} | dict.fromkeys(figures)
        intervals = {key: np.nanpercentile(values[1:], [2.5, 97.5]).tolist() for key, values in known.items()}
        rows.append(row | {key: float(values[0]) for key, values in known.items()} | {"intervals": intervals})
    return rows


def _resampled(random: np.random.Generator, count: int) -> np.ndarray:
    """How often each of `count` things is taken: once in the first row, and as drawn in the others."""
    return np.vstack([np.ones(count), random.multinomial(count, np.full(count, 1 / count), RESAMPLES)])


def _figures(runs: list[Row], prompts: np.ndarray, draws: np.ndarray, seeds: np.ndarray) -> dict[str, np.ndarray]:
    def share(way: str, part: str = "tokens", whole: str = "rounds") -> np.ndarray:
        above, below = (np.array([run[way][key] for run in runs])[:, prompts] for key in (part, whole))
        with np.errstate(invalid="ignore"):
            return (seeds @ above * draws).sum(1) / (seeds @ below * draws).sum(1)

    return {
        "sd": share("sd"),
        "ssd": share("ssd"),
        "staleness": 1 - share("forced") / share("sd"),
        "hit_rate": share("ssd", "hits", "outcomes"),
        "geometric_hit_rate": share("geometric", "hits", "outcomes"),
    }


def _by_depth(runs: list[Row]) -> list[Row]:
    tried, accepted = Counter[int](), Counter[int]()
    for row in (row for run in runs for row in run["ssd"]["by_depth"]):
        tried[row["depth"]] += row["count"]
        accepted[row["depth"]] += round(row["count"] * row["rate"])
    return [{"depth": depth, "rate": accepted[depth] / tried[depth], "count": tried[depth]} for depth in sorted(tried)]


def format_comparison(found: dict[str, Any]) -> str:
    return "\n\n".join([_summary(found), *map(plain, _tables(found).values())])


def render_comparison(found: dict[str, Any]) -> str:
    points: dict[str, list[Row]] = {}
    for row in found["rows"]:
        target = f"{printable(row['target'])}, " if len(_targets(found)) > 1 else ""
        points.setdefault(f"{target}K={row['k']}, temperature {row['temperature']:g}", []).append(row)
    plots = {title: svg(_draw, rows, (11.6, max(2.8, 0.8 + 0.26 * len(rows)))) for title, rows in points.items()}
    return render("comparison.html", results=found, summary=_summary(found), tables=_tables(found), plots=plots)


def _targets(found: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(row["target"] for row in found["rows"]))


def _summary(found: dict[str, Any]) -> str:
    looping = ", ".join(f"{share:.0%} at temperature {temperature}" for temperature, share in found["looping"].items())
    return printable(
        f"{' and '.join(_targets(found))}, {found['prompts']} prompts, by replay at a budget of {found['budget']}. "
        f"The baseline is {found['baseline']}. Answers that end in a loop: {looping}."
    )


def _tables(found: dict[str, Any]) -> dict[str, Table]:
    def paired(rows: list[Row]) -> list[Row]:
        """An arm's own interval is mostly the spread of the prompts, which says nothing of how arms differ."""
        return [row | {"intervals": {k: v for k, v in row["intervals"].items() if "ratio" in k}} for row in rows]

    labels = ["target", "temperature", "k", "arm"] if len(_targets(found)) > 1 else ["temperature", "k", "arm"]
    more = "seeds", "step", "seconds", "feed_seconds", *FIGURES, "sd_speed", "ssd_speed"
    made = {"rows": make_table("Tokens a round", paired(found["rows"]), *labels, *more, columns=COLUMNS)}
    if found["without_loops"] and any(found["looping"].values()):
        steady = paired(found["without_loops"])
        made["without_loops"] = make_table("Without looping answers", steady, *labels, *FIGURES, columns=COLUMNS)
    return made


def _draw(figure: Figure, rows: list[Row]) -> None:
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=(3, 2)).flat
    panels = left.subplots(1, 3, sharey=True)
    for axes, keys, label in zip(
        panels, (("sd", "ssd"), ("staleness",), ("hit_rate",)), ("tokens a round", None, None), strict=True
    ):
        for key in keys:
            axes.plot(
                [row[key] for row in rows], range(len(rows)), "o", color=COLORS.get(key, COLORS["ssd"]), label=key
            )
        axes.set(xlabel=label or COLUMNS[keys[0]][0], ylim=(len(rows) - 0.5, -0.5))
    panels[0].set_yticks(range(len(rows)), [printable(row["arm"]) for row in rows])
    left.legend(handles=panels[0].lines, loc="outside upper center", ncols=2)
    axes = rate_axes(right, "depth: acceptance under ssd")
    for index, row in enumerate(rows):
        firm = [each for each in row["acceptance_by_depth"] if each["count"] >= FEW]
        depths, rates = ([each[key] for each in firm] for key in ("depth", "rate"))
        axes.plot(depths, rates, marker="os^D"[index // 10 % 4])  # the colours repeat after ten
    right.legend(axes.lines, [printable(row["arm"]) for row in rows], loc="outside right upper")
