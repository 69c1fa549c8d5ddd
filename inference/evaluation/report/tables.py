"""An evaluation's tables and sentences, built once for both the terminal and the page."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tabulate import tabulate

from foredraft.inference.settings import MODES

Results = dict[str, Any]

# For each key of a row: its heading, and its format if it is a number.
COLUMNS = {
    "category": ("category", None),
    "context": ("context, up to", "{}"),
    "rounds": ("rounds", "{}"),
    "prompts": ("prompts", "{}"),
    "batch_size": ("batch size", "{}"),
    "mode": ("mode", None),
    "k": ("K", "{}"),
    "budget": ("budget", "{}"),
    "fanout": ("fan-out", None),
    "glue": ("glue", None),
    "hardware": ("hardware", None),
    "tokens_per_second": ("tokens a second", "{:.1f}"),
    "seconds_per_token": ("seconds a token", "{:.4f}"),
    "speedup": ("speed-up", "{:.2f}x"),
    "projected_speedup": ("projected speed-up", "{:.2f}x"),
    "tokens_per_round": ("tokens a round", "{:.2f}"),
    "drafted_per_round": ("drafted a round", "{:.1f}"),
    "hit_rate": ("hit rate", "{:.2f}"),
}
FIGURES = ("mode", "tokens_per_second", "speedup", "tokens_per_round", "hit_rate")


class Cell(NamedTuple):
    value: str
    interval: str = ""


@dataclass
class Table:
    title: str
    headings: list[str]
    rows: list[list[Cell]]


def tables(results: Results) -> dict[str, Table]:
    """Those that have rows, the two that every evaluation has first."""
    hardware, steady = results["settings"]["hardware"], results["without_loops"]
    placed = [row | {"hardware": hardware[row["mode"]]} for row in _rows(results["modes"])]
    categories = [
        row
        for name, group in results["categories"].items()
        for row in _rows(group["modes"], category=name, prompts=group["prompts"])
    ]
    batches = [row for group in results["batch_sizes"] for row in _rows(group["modes"], batch_size=group["batch_size"])]
    contexts = [{"mode": mode["mode"], **row} for mode in placed for row in mode.get("by_context", [])]
    found = {
        "modes": make_table("Speed, with 95% intervals" if results["prompts"] > 1 else "Speed", placed, *FIGURES),
        "setup": make_table("Setup", placed, "mode", "k", "drafted_per_round", "budget", "hardware"),
        "categories": make_table("By category", categories, "category", "prompts", *FIGURES),
        "without_loops": make_table(
            f"Without looping answers ({steady['prompts']} of {results['prompts']} prompts)",
            _rows(steady["modes"]) if steady["prompts"] < results["prompts"] else [],
            *FIGURES,
        ),
        "verifier_share": make_table(
            "With ar and sd on only the cores that ssd's verifier has", _rows(results["verifier_share"]), *FIGURES
        ),
        "contexts": make_table("By length of context", contexts, "mode", "context", "rounds", "tokens_per_round"),
        "batch_sizes": make_table("By batch size", batches, "batch_size", *FIGURES, "seconds_per_token", "k", "budget"),
        "sweep": make_table("Sweep, by replay", results["sweep"], *COLUMNS),
    }
    return {name: table for name, table in found.items() if table.rows}


def conditions(results: Results) -> str:
    decode, prompts = results["settings"]["decode"], results["prompts"]
    copying = "" if decode["copy"] else ", no copying"
    sampling = f"temperature {decode['temperature']:g}" if decode["temperature"] else "greedy"
    trees = f", trees of width {decode['width']}" if decode["width"] > 1 else ""
    return (
        f"{prompts} {'prompt' if prompts == 1 else 'prompts'}, max_new_tokens={decode['max_new_tokens']}, "
        f"{sampling}, {results['settings']['dtype']}, batch size {decode['batch_size']}{trees}{copying}"
    )


def cautions(results: Results) -> list[str]:
    """What a reader must not miss."""
    said = []
    if results["speculator_lost"]:
        said.append(
            "Warning: the speculator was lost during the run, so the ssd figures include rounds decoded without it."
        )
    if results.get("compile_failed"):
        said.append("Warning: compiling failed, so these speeds are those of uncompiled layers.")
    if seen := results.get("prompts_trained_on"):
        said.append(f"Warning: {seen} of these prompts are also in the training data, which flatters the drafter.")
    if trained_for := results.get("trained_for"):
        said.append(f"The drafter was trained for other weights, those of {printable(trained_for)}. init= adapts it.")
    return said


def remarks(results: Results) -> list[str]:
    said = [f"Loading and compiling took {results['setup_seconds']:.1f} s, which the speeds leave out."]
    if " + " in results["settings"]["hardware"].get("ssd", ""):
        said.append("The hardware of ssd is the target's + the drafter's.")
    if looping := results["prompts"] - results["without_loops"]["prompts"]:
        said.append(f"Answers that end in a loop, which is easy to draft: {looping} of {results['prompts']}.")
    return said


def printable(text: str) -> str:
    """Spell out what a terminal would obey, or UTF-8 could not encode."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _rows(modes: Results, **labels: object) -> list[dict[str, Any]]:
    """A row a mode. Only the first has the labels, so that the group stands out."""
    rows = [{"mode": mode, **modes[mode]} for mode in MODES if mode in modes]
    return [row | labels for row in rows[:1]] + rows[1:]


def make_table(title: str, rows: list[dict[str, Any]], *keys: str, columns: dict[str, Any] = COLUMNS) -> Table:
    used = [key for key in keys if any(key in row for row in rows)]
    cells = [[_cell(row, key, columns[key][1]) for key in used] for row in rows]
    return Table(title, [columns[key][0] for key in used], cells)


def _cell(row: dict[str, Any], key: str, form: str | None) -> Cell:
    """Blank where a figure does not apply, and n/a where there was nothing to measure it on."""
    if key not in row:
        return Cell("")
    if row[key] is None:
        return Cell("n/a")
    if key == "k" and row.get("cutoffs"):
        return Cell(f"up to {row[key]}")
    if not form:
        return Cell(printable(str(row[key])))
    ends = [form.removesuffix("x").format(end) for end in row.get("intervals", {}).get(key, [])]
    return Cell(form.format(row[key]), f"[{', '.join(ends)}]" if ends else "")


def plain(table: Table) -> str:
    rows = [[" ".join(cell) for cell in row] for row in table.rows]
    return f"{table.title}\n{tabulate(rows, table.headings, disable_numparse=True)}"
