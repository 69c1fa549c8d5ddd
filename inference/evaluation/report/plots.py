"""An evaluation's plots as SVG, and the style that all plots share."""

from collections.abc import Callable
from io import StringIO
from math import nan
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator

from foredraft.inference.evaluation.report.evaluation_tables import Results
from foredraft.inference.evaluation.report.tables import COLUMNS, Row

COLORS = {"ar": "#8a94a3", "sd": "#e08a1e", "ssd": "#2563c9"}
WORK_COLORS = {
    "verify": "#44546a",
    "hit": "#15935b",
    "miss": "#d6453d",
    "join": "#8a94a3",
    "glue": "#7aa5e8",
    "branches": "#2563c9",
    "draft": "#e08a1e",
}
WAITS = ("hit", "miss", "join")
FEW_TRIALS = 20  # a rate from fewer trials than this is drawn faint
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",  # text stays text, in the page's font
    "svg.hashsalt": "foredraft",  # the same results give the same page
    "text.parse_math": False,
    "font.size": 8.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b8c0cc",
    "axes.labelcolor": "#566173",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.axisbelow": True,
    "grid.color": "#e8ebf0",
    "xtick.color": "#566173",
    "ytick.color": "#566173",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.markersize": 4,
}


def evaluation_plots(results: Results) -> dict[str, str]:
    """Those for which the results have something to show."""
    modes = {mode: results["modes"][mode] for mode in COLORS if mode in results["modes"]}
    drafting = {mode: summary for mode, summary in modes.items() if summary.get("acceptance_by_depth")}
    wanted: dict[str, tuple[Callable[[Figure, Any], None], Any, tuple[float, float]]] = {
        "timeline": (_timeline, results["timeline"], (11.6, 1.7)),
        "speed": (_speed, modes, (2.75, 2.85)),
        "position": (_position, drafting, (2.75, 2.85)),
        "depth": (_depth, drafting, (2.75, 2.85)),
        "hits": (_hits, modes.get("ssd", {}).get("hit_rate_by_k"), (2.75, 2.85)),
        "batch_sizes": (_batch_sizes, results["batch_sizes"], (11.6, 2.8)),
        "sweep": (_sweep, [row for row in results["sweep"] if row["tokens_per_round"]], (11.6, 2.8)),
    }
    return {name: svg(draw, data, inches) for name, (draw, data, inches) in wanted.items() if data}


def svg(draw: Callable[[Figure, Any], None], data: Any, inches: tuple[float, float]) -> str:
    with style.context(["default", STYLE]):  # whatever the user's matplotlibrc says
        figure, file = Figure(inches, layout="constrained"), StringIO()
        draw(figure, data)
        figure.savefig(file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return file.getvalue()


def _timeline(figure: Figure, spans: list[Row]) -> None:
    axes, total = figure.subplots(), max(span["end"] for span in spans)
    for span in spans:
        work, lane, length = span["work"], int(span["side"] == "target"), span["end"] - span["start"]
        middle, color = span["start"] + length / 2, WORK_COLORS[work]
        axes.barh(lane, length, 0.74, span["start"], color=color)
        if work in WAITS:  # a hit is too thin to hold its name
            axes.text(middle, 1.45, work, color=color, ha="center", va="bottom", weight="bold")
        elif length / total > 0.0055 * len(work):
            axes.text(middle, lane, work, color="white", ha="center", va="center", size=8)
    axes.set(xlim=(0, total), ylim=(-0.55, 1.85), xlabel="milliseconds")
    axes.set_yticks([0, 1], ["drafter", "target"], size=9.5)
    axes.grid(False)
    axes.spines.left.set_visible(False)


def _speed(figure: Figure, modes: dict[str, Row]) -> None:
    axes = figure.subplots()
    for mode, summary in modes.items():
        speed = summary["tokens_per_second"]
        low, high = summary["intervals"].get("tokens_per_second", (speed, speed))
        axes.bar(mode, speed, 0.62, color=COLORS[mode])
        axes.vlines(mode, low, high, color="#1b2432")
        axes.annotate(f"{speed:.1f}", (mode, high), (0, 3), textcoords="offset points", ha="center")
    axes.margins(x=0.08 if len(modes) > 1 else 1, y=0.14)
    axes.set(xlabel="mode", ylabel="tokens a second")


def _position(figure: Figure, modes: dict[str, Row]) -> None:
    axes = rate_axes(figure, "position in the draft", "acceptance")
    for mode, summary in modes.items():
        for kind, line in ("cumulative", "o-"), ("conditional", ".:"):
            rates = summary["acceptance_by_position"][kind]
            axes.plot(range(1, len(rates) + 1), rates, line, color=COLORS[mode], label=f"{mode} {kind}", clip_on=False)
    figure.legend(loc="outside upper center", ncols=2, columnspacing=0.8, handlelength=1.8, borderpad=0)


def _depth(figure: Figure, modes: dict[str, Row]) -> None:
    axes = rate_axes(figure, "depth", "acceptance")
    for mode, summary in modes.items():
        rows = summary["acceptance_by_depth"]
        depths, rates = [row["depth"] for row in rows], [row["rate"] for row in rows]
        reliable = [row["rate"] if row["count"] >= FEW_TRIALS else nan for row in rows]
        axes.plot(depths, rates, "o-", color=COLORS[mode], alpha=0.3, clip_on=False)
        axes.plot(depths, reliable, "o-", color=COLORS[mode], label=mode, clip_on=False)
    figure.legend(loc="outside upper center", ncols=2, borderpad=0)


def _hits(figure: Figure, rows: list[Row]) -> None:
    axes = rate_axes(figure, "k, the tokens accepted", "hit rate")
    for row in rows:
        axes.bar(row["k"], row["rate"], 0.7, color=COLORS["ssd"], alpha=1 if row["count"] >= FEW_TRIALS else 0.3)


def _batch_sizes(figure: Figure, groups: list[Row]) -> None:
    axes = figure.subplots()
    for mode in groups[0]["modes"]:
        runs = [group["modes"][mode] for group in groups]
        points = [(1000 * run["seconds_per_token"], run["tokens_per_second"]) for run in runs]
        axes.plot(*zip(*points, strict=True), "o-", color=COLORS[mode], label=mode)
        for group, point in zip(groups, points, strict=True):
            size = str(group["batch_size"])
            axes.annotate(size, point, (-3, 4), textcoords="offset points", ha="right", color=COLORS[mode])
    axes.margins(y=0.12)
    axes.set(xlabel="latency: milliseconds a token, for one answer", ylabel="throughput: tokens a second")
    figure.legend(loc="outside right upper")


def _sweep(figure: Figure, rows: list[Row]) -> None:
    """Along the first setting that varies, with a line for each combination of the others."""
    ssd = [row for row in rows if row["mode"] == "ssd"]
    varied = [key for key in ("budget", "k", "fanout", "glue") if len({row.get(key) for row in ssd or rows}) > 1]
    along, *others = varied or ["k"]
    lines: dict[str, list[Row]] = {}
    for row in sorted((row for row in rows if along in row), key=lambda row: row[along]):
        names = [f"K={row[key]}" if key == "k" else row[key] for key in ("mode", *others) if key in row]
        lines.setdefault(", ".join(names), []).append(row)
    keys = [key for key in ("hit_rate", "tokens_per_round", "projected_speedup") if any(row.get(key) for row in rows)]
    for key, axes in zip(keys, figure.subplots(1, len(keys), squeeze=False).flat, strict=True):
        for index, (label, line) in enumerate(lines.items()):
            ticks, values = [str(row[along]) for row in line], [row.get(key) for row in line]
            axes.plot(ticks, values, marker=line_marker(index), label=label)
        axes.set(xlabel=COLUMNS[along][0], ylabel=COLUMNS[key][0])
    if 1 < len(lines) <= 40:  # any more would look alike, and the table has them all
        figure.legend(handles=axes.lines, loc="outside right upper", ncols=1 + len(lines) // 15)


def line_marker(index: int) -> str:
    return "os^D"[index // 10 % 4]  # the colours repeat after ten


def rate_axes(figure: FigureBase, xlabel: str, ylabel: str) -> Axes:
    axes = figure.subplots()
    axes.set(xlabel=xlabel, ylabel=ylabel, ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return axes
