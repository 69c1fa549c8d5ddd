"""A plan's sentences, tables and plots, for the terminal and for `plan.html`."""

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from foredraft.inference.evaluation.report import tables
from foredraft.inference.evaluation.report.pages import render
from foredraft.inference.evaluation.report.plots import COLORS, svg
from foredraft.inference.evaluation.report.result_files import Report
from foredraft.inference.evaluation.report.tables import Row, Table, make_table, printable
from foredraft.inference.planner.hardware_profile import ORIGINS
from foredraft.inference.planner.projection import NEAR_FULL_SPEED

LINES = COLORS | {"shared": "#15935b"}
COLUMNS = tables.COLUMNS | {
    "tokens_per_second": ("tokens a second", "{:,.0f}"),
    "fallback": ("fallback", "{}"),
    "devices": ("devices", "{:g}"),
    "per_device": ("per device", "{:,.1f}"),
    "verifiers": ("verifiers", "{:,}"),
    "speculators": ("speculators", "{:,}"),
    "total": ("tokens a second in all", "{:,.0f}"),
    "granted": ("granted budget", "{:.0f}"),
    "wait_ms": ("wait, ms", "{:.2f}"),
    "busy": ("speculator busy", "{:.0%}"),
    **{line: (line, "{}") for line in LINES},
}
SETTINGS = ("mode", "k", "budget", "fallback")
SPEED = (*SETTINGS, "devices", "tokens_per_second", "speedup", "per_device", "tokens_per_round", "hit_rate")
SHARING = ("verifiers", "k", "granted", "fallback", "tokens_per_second", "per_device", "hit_rate", "wait_ms", "busy")
FLEET = ("mode", "verifiers", "speculators", "total", "per_device", "seconds_per_token")
FRONTIER = ("batch_size", *SETTINGS, "verifiers", "per_device", "seconds_per_token")
FRONTIER_NOTES = {"sd": " (K={k})", "ssd": " (K={k}, B={budget}, {fallback})", "shared": " ({verifiers} verifiers)"}
SPECS = {  # the phrase for each figure of a device, and its unit
    "memory": ("{:,g} GB of memory", 1e9),
    "bandwidth": ("{:,g} GB/s of bandwidth", 1e9),
    "compute": ("{:,g} TFLOPS", 1e12),
    "link_bandwidth": ("a link of {:,g} GB/s", 1e9),
    "link_latency": ("{:,g} microseconds of link latency", 1e-6),
}


def format_plan(plan: Row) -> str:
    first, *others = map(Table.as_text, _tables(plan).values())
    notes = "\n".join(f"  {name:10}{text}" for name, text in assumptions(plan).items())
    return "\n\n".join([f"{heading(plan)}\n{notes}", first, "\n".join(findings(plan)), *others])


def render_plan(plan: Row) -> Report:
    plots = {"frontier": svg(_plot_frontier, plan, (11.6, 3.6)), "sharing": svg(_plot_sharing, plan, (11.6, 2.6))}
    sentences = {"assumptions": assumptions(plan), "findings": findings(plan)}
    report = render("plan.html", heading(plan), _tables(plan), plots, **sentences)
    # On the page a cell of the frontier holds several numbers. The CSV gets a row for each point.
    frontier = make_table("Projected frontier", plan["frontier"], *FRONTIER, columns=COLUMNS)
    return report._replace(tables=report.tables | {"frontier": frontier})


def heading(plan: Row) -> str:
    scenario = plan["scenario"]
    return printable(f"Projected, not measured: {scenario['target']['name']} on {scenario['hardware']['name']}")


def assumptions(plan: Row) -> dict[str, str]:
    scenario, batch = plan["scenario"], plan["best"]["ar"]["batch_size"]
    device, origins = scenario["hardware"]["device"], scenario["hardware"]["origins"]
    curves, devices = scenario["curves"], scenario["devices"]
    rates = ", ".join(f"{rate:.2f}" for rate in curves["acceptance"])
    blind = f", {curves['blindness']:.0%} less again after a miss" if scenario["drafter"]["block_size"] else ""
    notes = {
        "target": f"{device['itemsize']:g} bytes a weight, "
        + (f"each layer split over {devices} devices" if devices > 1 else "on one device"),
        "drafter": scenario["drafter"]["name"],
        "curves": f"{plan['curves_origin']}: acceptance {rates}, {curves['staleness']:.0%} less after a hit{blind}; "
        f"F guesses miss with probability {curves['miss']:.2f} F^-{curves['power']:.2f}",
        "requests": f"{scenario['prompt']} tokens in, {scenario['answer']} out, batch size {batch}; prefill counts",
    }
    for origin in ORIGINS:
        specs = [
            form.format(round(device[key] / unit, 2)) for key, (form, unit) in SPECS.items() if origins[key] == origin
        ]
        if origins["layer_latency"] == origin:
            specs.append("the engine's efficiency")
        if specs:
            notes[origin] = ("by the vendor: " if origin == "claimed" else "") + ", ".join(specs)
    if changed := [f"{key}={device[key]:g}" for key, origin in origins.items() if origin == "set"]:
        notes["set"] = ", ".join(changed)
    return {name: printable(text) for name, text in notes.items()}


def findings(plan: Row) -> list[str]:
    sd, ssd = plan["best"]["sd"], plan["best"]["ssd"]
    price = "on the same device" if plan["split"] else "for one more device"
    lines = [f"ssd would {_against(ssd, sd, 'tokens_per_second')} for each answer, {price}."]
    sd_speeds = {row["batch_size"]: row["tokens_per_second"] for row in plan["frontier"] if row["mode"] == "sd"}
    ssd_speeds = {row["batch_size"]: row["tokens_per_second"] for row in plan["frontier"] if row["mode"] == "ssd"}
    losing = [str(size) for size, speed in ssd_speeds.items() if speed < sd_speeds.get(size, 0)]
    if losing and ssd["speedup"] > sd["speedup"]:
        lines.append(f"it would lose to sd at batch size {', '.join(losing)}.")
    if slower := [row["mode"] for row in (sd, ssd) if row["speedup"] < 1]:
        lines.append(f"{' and '.join(slower)} would lose to ar.")
    if not plan["split"]:
        lines.append(f"per device, ssd would {_against(ssd, sd, 'per_device')}.")
        shared = max(plan["sharing"], key=lambda row: row["per_device"])
        if (count := shared["verifiers"]) > 1:
            lines.append(
                f"per device, with {count} verifiers to a speculator it would {_against(shared, sd, 'per_device')}."
            )
        if plan["fleet"][-1]["mode"] != "ssd":
            lines.append(f"the target takes all {plan['fleet_devices']} devices, so ssd needs one from elsewhere.")
    unslowed, beating_sd = plan["feeds"]["unslowed"], plan["feeds"]["beating_sd"]
    verifiers = f"{unslowed} verifiers" if unslowed > 1 else f"{unslowed} verifier"
    also = f", and {beating_sd} faster than sd" if beating_sd else ""
    lines.append(f"one speculator could feed {verifiers} within {1 - NEAR_FULL_SPEED:.0%} of full speed{also}.")
    return [f"Projected: {line}" for line in lines]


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
        batch = batches.setdefault(row["batch_size"], {"batch_size": row["batch_size"]})
        note = FRONTIER_NOTES.get(row["mode"], "").format(**row)
        batch[row["mode"]] = f"{row['per_device']:,.0f} at {1000 * row['seconds_per_token']:.1f}{note}"
    frontier = "frontier: tokens a second per device, at milliseconds a token for one answer"
    by_name = {
        "best": projected("speed, at the best settings", [*plan["best"].values()], *SPEED),
        "given": projected("speed, at the given decode settings", [*plan["given"].values()], *SPEED),
        "sharing": projected("speed of each verifier, when they share one speculator", sharing, *SHARING),
        "frontier": projected(frontier, [*batches.values()], "batch_size", *LINES),
        "fleet": projected(f"speed of {plan['fleet_devices']:,} devices", plan["fleet"], *FLEET),
    }
    return {name: table for name, table in by_name.items() if table.rows}


def _plot_frontier(figure: Figure, plan: Row) -> None:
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


def _plot_sharing(figure: Figure, plan: Row) -> None:
    labels = {"tokens_per_second": "for each verifier"} | ({} if plan["split"] else {"per_device": "per device"})
    verifiers = [str(row["verifiers"]) for row in plan["sharing"]]
    panels = figure.subplots(1, len(labels), squeeze=False).flat
    for axes, (key, label) in zip(panels, labels.items(), strict=True):
        axes.plot(verifiers, [row[key] for row in plan["sharing"]], "o-", color=LINES["shared"], label="ssd")
        for mode in "sd", "ar":
            axes.axhline(plan["best"][mode][key], color=COLORS[mode], linestyle="--", label=mode)
        axes.set(xlabel="verifiers at one speculator", ylabel=f"projected tokens a second\n{label}", ylim=0)
    figure.legend(handles=axes.lines, loc="outside right upper")
