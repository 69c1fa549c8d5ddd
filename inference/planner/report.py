"""A plan's sentences, tables and plots, for the terminal and for `plan.html`."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from foredraft.inference.evaluation.report import tables
from foredraft.inference.evaluation.report.pages import render
from foredraft.inference.evaluation.report.plots import COLORS, svg
from foredraft.inference.evaluation.report.tables import Table, make_table, plain, printable
from foredraft.inference.planner.hardware_profile import ORIGINS
from foredraft.inference.planner.projection import CLOSE, Row

LINES = COLORS | {"shared": "#15935b"}
COLUMNS = tables.COLUMNS | {
    "tokens_per_second": ("tokens a second", "{:,.0f}"),
    "fallback": ("fallback", None),
    "devices": ("devices", "{:g}"),
    "per_device": ("per device", "{:,.1f}"),
    "verifiers": ("verifiers", "{:,}"),
    "speculators": ("speculators", "{:,}"),
    "total": ("tokens a second in all", "{:,.0f}"),
    "granted": ("budget left", "{:.0f}"),
    "wait_ms": ("wait, ms", "{:.2f}"),
    "busy": ("speculator busy", "{:.0%}"),
    **{line: (line, None) for line in LINES},
}
SPEED = ("devices", "tokens_per_second", "speedup", "per_device", "tokens_per_round", "hit_rate")
CHOSEN = ("mode", "k", "budget", "fallback")
BASICS = {
    "memory": "{:,g} GB of memory",
    "bandwidth": "{:,g} GB/s of bandwidth",
    "compute": "{:,g} TFLOPS",
    "link_bandwidth": "a link of {:,g} GB/s",
    "link_latency": "{:,g} microseconds of link latency",
}
UNITS = {"compute": 1e12, "link_latency": 1e-6}


def format_plan(plan: Row) -> str:
    first, *others = map(plain, _tables(plan).values())
    notes = "\n".join(f"  {name:10}{text}" for name, text in assumptions(plan).items())
    return "\n\n".join([f"{heading(plan)}\n{notes}", first, "\n".join(verdicts(plan)), *others])


def render_plan(plan: Row) -> str:
    drawn = {"frontier": svg(_frontier, plan, (11.6, 3.6)), "sharing": svg(_sharing, plan, (11.6, 2.6))}
    parts = {"heading": heading, "assumptions": assumptions, "verdicts": verdicts, "tables": _tables}
    titled = {"target": heading(plan)}
    return render("plan.html", results=titled, plots=drawn, **{name: part(plan) for name, part in parts.items()})


def heading(plan: Row) -> str:
    scenario = plan["scenario"]
    return printable(f"Projected, not measured: {scenario['target']['name']} on {scenario['hardware']['name']}")


def assumptions(plan: Row) -> dict[str, str]:
    scenario, batch = plan["scenario"], plan["best"]["ar"]["batch_size"]
    curves, device, origins = scenario["curves"], *(scenario["hardware"][key] for key in ("device", "origins"))
    rates, devices = ", ".join(f"{rate:.2f}" for rate in curves["acceptance"]), scenario["devices"]
    notes = {
        "target": f"{device['itemsize']:g} bytes a weight, "
        + (f"each layer split over {devices} devices" if devices > 1 else "on one device"),
        "drafter": scenario["drafter"]["name"],
        "curves": f"{plan['curves_origin']}: acceptance {rates}, {curves['staleness']:.0%} less after a hit; "
        f"F guesses miss with chance {curves['miss']:.2f} F^-{curves['power']:.2f}",
        "requests": f"{scenario['prompt']} tokens in, {scenario['answer']} out, batch size {batch}; prefill counts",
    }
    for origin in ORIGINS:
        named = [
            form.format(round(device[key] / UNITS.get(key, 1e9), 2))
            for key, form in BASICS.items()
            if origins[key] == origin
        ]
        if origins["layer_latency"] == origin:
            named.append("the engine's efficiency")
        if named:
            notes[origin] = "by the vendor: " * (origin == "claimed") + ", ".join(named)
    if changed := [f"{key}={device[key]:g}" for key, origin in origins.items() if origin == "set"]:
        notes["set"] = ", ".join(changed)
    return {name: printable(text) for name, text in notes.items()}


def verdicts(plan: Row) -> list[str]:
    """What a reader must not miss."""
    (_, sd, ssd), feeds = plan["best"].values(), plan["feeds"]
    price = "on the same device" if plan["split"] else "for one more device"
    said = [f"ssd would {_against(ssd, sd, 'tokens_per_second')} for each answer, {price}."]
    speeds = {(row["mode"], row["batch_size"]): row["tokens_per_second"] for row in plan["frontier"]}
    losing = [
        size for (mode, size), speed in speeds.items() if mode == "sd" and speeds.get(("ssd", size), speed) < speed
    ]
    if losing and ssd["speedup"] > sd["speedup"]:
        said.append(f"it would lose to sd at batch size {', '.join(map(str, losing))}.")
    if min(sd["speedup"], ssd["speedup"]) < 1:
        slower = " and ".join(row["mode"] for row in (sd, ssd) if row["speedup"] < 1)
        said.append(f"{slower} would lose to ar.")
    if not plan["split"]:
        thrifty = max(plan["sharing"], key=lambda row: row["per_device"])
        said.append(f"per device, ssd would {_against(ssd, sd, 'per_device')}.")
        if (count := thrifty["verifiers"]) > 1:
            said.append(
                f"per device, with {count} verifiers to a speculator it would {_against(thrifty, sd, 'per_device')}."
            )
        if plan["fleet"][-1]["mode"] != "ssd":
            said.append(f"the target takes all {plan['fleet_devices']} devices, so ssd needs one from elsewhere.")
    beating = f", and {feeds['beating_sd']} faster than sd" * (feeds["beating_sd"] > 0)
    noun = "verifiers" if feeds["unslowed"] > 1 else "verifier"
    said.append(f"one speculator could feed {feeds['unslowed']} {noun} within {1 - CLOSE:.0%} of full speed{beating}.")
    return [f"Projected: {sentence}" for sentence in said]


def _against(ssd: Row, sd: Row, key: str) -> str:
    gain = ssd[key] / sd[key] - 1
    return f"beat sd by {gain:.1%}" if gain > 0 else f"lose to sd by {-gain:.1%}"


def _tables(plan: Row) -> dict[str, Table]:
    def projected(title: str, rows: list[Row], *keys: str) -> Table:
        kept = [key for key in keys if not (plan["split"] and key in ("devices", "per_device"))]
        return make_table(f"Projected {title}", rows, *kept, columns=COLUMNS)

    sharing = [row | {"wait_ms": 1000 * row["wait"]} for row in plan["sharing"]]
    batches: dict[int, Row] = {}
    for row in plan["frontier"]:
        batches.setdefault(row["batch_size"], {"batch_size": row["batch_size"]})[row["mode"]] = _on_frontier(row)
    queue = "verifiers", "k", "granted", "fallback", "tokens_per_second", "per_device", "hit_rate", "wait_ms", "busy"
    fleet = "mode", "verifiers", "speculators", "total", "per_device", "seconds_per_token"
    frontier = "frontier: tokens a second per device, at milliseconds a token for one answer"
    found = {
        "best": projected("speed, at the best settings", [*plan["best"].values()], *CHOSEN, *SPEED),
        "given": projected("speed, at the given decode settings", [*plan["given"].values()], *CHOSEN, *SPEED),
        "sharing": projected("speed of each verifier, when they share one speculator", sharing, *queue),
        "frontier": projected(frontier, [*batches.values()], "batch_size", *LINES),
        "fleet": projected(f"speed of {plan['fleet_devices']:,} devices", plan["fleet"], *fleet),
    }
    return {name: each for name, each in found.items() if each.rows}


def _on_frontier(row: Row) -> str:
    chosen = {
        "ar": "",
        "sd": " (K={k})",
        "ssd": " (K={k}, B={budget}, {fallback})",
        "shared": " ({verifiers} verifiers)",
    }
    return f"{row['per_device']:,.0f} at {1000 * row['seconds_per_token']:.1f}{chosen[row['mode']].format(**row)}"


def _frontier(figure: Figure, plan: Row) -> None:
    axes = figure.subplots()
    for mode, color in LINES.items():
        rows = [row for row in plan["frontier"] if row["mode"] == mode]
        points = [(1000 * row["seconds_per_token"], row["per_device"]) for row in rows]
        if points:
            axes.plot(*zip(*points, strict=True), "D" if mode == "shared" else "o-", color=color, label=mode)
        for row, point in zip(rows, points, strict=True):
            if mode != "shared":  # its points lie among the others
                axes.annotate(row["batch_size"], point, (5, -9), textcoords="offset points", color=color, size=7.5)
    axes.set(xscale="log", xlabel="projected milliseconds a token, for one answer; labels are batch sizes")
    axes.set(yscale="log", ylabel="projected tokens a second per device")
    for axis in axes.xaxis, axes.yaxis:
        axis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter())
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,g}"))
    axes.tick_params(which="minor", length=0)
    figure.legend(loc="outside right upper")


def _sharing(figure: Figure, plan: Row) -> None:
    shown = {"tokens_per_second": "for each verifier"} | ({} if plan["split"] else {"per_device": "per device"})
    panels: Any = figure.subplots(1, len(shown), squeeze=False).flat
    for axes, (key, label) in zip(panels, shown.items(), strict=True):
        _beside_sd(axes, plan, key)
        axes.set(xlabel="verifiers at one speculator", ylabel=f"projected tokens a second\n{label}", ylim=0)
    figure.legend(handles=axes.lines, loc="outside right upper")


def _beside_sd(axes: Axes, plan: Row, key: str) -> None:
    rows = plan["sharing"]
    axes.plot(
        [str(row["verifiers"]) for row in rows], [row[key] for row in rows], "o-", color=LINES["shared"], label="ssd"
    )
    for mode in "sd", "ar":
        axes.axhline(plan["best"][mode][key], color=COLORS[mode], linestyle="--", label=mode)
