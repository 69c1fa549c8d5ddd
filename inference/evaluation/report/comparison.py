"""A comparison's tables and plots, for the terminal and for `comparison.html`."""

from typing import Any

from matplotlib.figure import Figure

from foredraft.inference.evaluation.report.pages import render
from foredraft.inference.evaluation.report.plots import COLORS, FEW_TRIALS, line_marker, rate_axes, svg
from foredraft.inference.evaluation.report.result_files import Report
from foredraft.inference.evaluation.report.tables import Row, Table, make_table, printable

COLUMNS = {
    "target": ("target", "{}"),
    "temperature": ("temperature", "{:g}"),
    "k": ("K", "{}"),
    "arm": ("arm", "{}"),
    "seeds": ("seeds", "{}"),
    "step": ("steps", "{:.0f}"),
    "seconds": ("training, s", "{:.0f}"),
    "feed_seconds": ("target's part, s", "{:.0f}"),
    "sd": ("sd", "{:.3f}"),
    "ssd": ("ssd", "{:.3f}"),
    "sd_ratio": ("sd / baseline", "{:.3f}"),
    "ssd_ratio": ("ssd / baseline", "{:.3f}"),
    "staleness": ("lost to staleness", "{:.1%}"),
    "hit_rate": ("hit rate", "{:.3f}"),
    "geometric_hit_rate": ("hit rate (geometric fan-out)", "{:.3f}"),
    "sd_speed": ("sd, tokens/s", "{:.1f}"),
    "ssd_speed": ("ssd, tokens/s", "{:.1f}"),
}
PANELS = {"tokens a round": ("sd", "ssd"), "lost to staleness": ("staleness",), "hit rate": ("hit_rate",)}


def format_comparison(comparison: dict[str, Any]) -> str:
    return "\n\n".join([_summary(comparison), *map(Table.as_text, _tables(comparison).values())])


def render_comparison(comparison: dict[str, Any]) -> Report:
    targets, points = _targets(comparison), dict[str, list[Row]]()
    for row in comparison["rows"]:
        prefix = f"target{targets.index(row['target']) + 1}-" if len(targets) > 1 else ""
        points.setdefault(f"{prefix}k{row['k']}-t{row['temperature']:g}", []).append(row)
    plots = {name: svg(_plot_point, rows, (11.6, max(3, 1 + 0.26 * len(rows)))) for name, rows in points.items()}
    return render("comparison.html", comparison["target"], _tables(comparison), plots, summary=_summary(comparison))


def _targets(comparison: dict[str, Any]) -> list[str]:
    return list(dict.fromkeys(row["target"] for row in comparison["rows"]))


def _summary(comparison: dict[str, Any]) -> str:
    looping = [f"{share:.0%} at temperature {temperature}" for temperature, share in comparison["looping"].items()]
    return printable(
        f"{' and '.join(_targets(comparison))}, {comparison['prompts']} prompts, "
        f"by replay at a budget of {comparison['budget']}. "
        f"The baseline is {comparison['baseline']}. Answers that end in a loop: {', '.join(looping)}."
    )


def _tables(comparison: dict[str, Any]) -> dict[str, Table]:
    keys = [key for key in COLUMNS if key != "target" or len(_targets(comparison)) > 1]
    rows = [_with_paired_intervals(row) for row in comparison["rows"]]
    tables = {"arms": make_table("Tokens a round (acceptance length)", rows, *keys, columns=COLUMNS)}
    if comparison["without_loops"] and any(comparison["looping"].values()):
        rows = [_with_paired_intervals(row) for row in comparison["without_loops"]]
        tables["without_loops"] = make_table("Without looping answers", rows, *keys, columns=COLUMNS)
    return tables


def _with_paired_intervals(row: Row) -> Row:
    """Only the ratios'. An arm's own is mostly the spread of the prompts, which says nothing of how arms differ."""
    return row | {"intervals": {key: bounds for key, bounds in row["intervals"].items() if key.endswith("_ratio")}}


def _plot_point(figure: Figure, rows: list[Row]) -> None:
    """The arms on one target, at one K and temperature."""
    first, arms = rows[0], [printable(row["arm"]) for row in rows]
    title = f"{printable(first['target'])}, K={first['k']}, temperature {first['temperature']:g}"
    figure.suptitle(title, x=0, ha="left", weight="bold")
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=(3, 2)).flat
    panels = left.subplots(1, len(PANELS), sharey=True)
    for axes, (label, keys) in zip(panels, PANELS.items(), strict=True):
        for key in keys:
            color = COLORS.get(key, COLORS["ssd"])
            axes.plot([row[key] for row in rows], range(len(rows)), "o", color=color, label=key)
        axes.set(xlabel=label, ylim=(len(rows) - 0.5, -0.5))
    panels[0].set_yticks(range(len(rows)), arms)
    left.legend(handles=panels[0].lines, loc="outside upper center", ncols=2)

    axes = rate_axes(right, "depth", "acceptance under ssd")
    for index, row in enumerate(rows):
        rates = {at["depth"]: at["rate"] for at in row["acceptance_by_depth"] if at["count"] >= FEW_TRIALS}
        axes.plot(list(rates), list(rates.values()), marker=line_marker(index))
    right.legend(axes.lines, arms, loc="outside right upper")
