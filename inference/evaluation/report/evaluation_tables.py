"""The tables of an evaluation."""

from typing import Any

from foredraft.inference.evaluation.report.tables import COLUMNS, Row, Table, make_table
from foredraft.inference.settings import MODES

Results = dict[str, Any]  # what `results.json` holds

METRICS = ("mode", "tokens_per_second", "speedup", "tokens_per_round", "hit_rate")
WAITS = ("redraft_rate", "wait_share")


def evaluation_tables(results: Results) -> dict[str, Table]:
    """Those that have rows. The first two always do."""
    hardware, prompts, loop_free = results["settings"]["hardware"], results["prompts"], results["without_loops"]
    modes = [row | {"hardware": hardware[row["mode"]]} for row in _mode_rows(results["modes"])]
    categories = [
        row | {"category": name, "prompts": group["prompts"]}
        for name, group in results["categories"].items()
        for row in _mode_rows(group["modes"])
    ]
    batches = [
        row | {"batch_size": group["batch_size"]}
        for group in results["batch_sizes"]
        for row in _mode_rows(group["modes"])
    ]
    contexts = [row | {"mode": mode["mode"]} for mode in modes for row in mode.get("by_context", [])]
    tables = {
        "modes": make_table("Speed, with 95% intervals" if prompts > 1 else "Speed", modes, *METRICS, *WAITS),
        "setup": make_table("Setup", modes, "mode", "k", "drafted_per_round", "budget", "hardware"),
        "categories": make_table("By category", categories, "category", "prompts", *METRICS),
        "without_loops": make_table(
            f"Without looping answers ({loop_free['prompts']} of {prompts} prompts)",
            _mode_rows(loop_free["modes"]) if loop_free["prompts"] < prompts else [],
            *METRICS,
        ),
        "verifier_share": make_table(
            "With ar and sd on only the cores that ssd's verifier has", _mode_rows(results["verifier_share"]), *METRICS
        ),
        "contexts": make_table("By length of context", contexts, "mode", "context", "rounds", "tokens_per_round"),
        "batch_sizes": make_table(
            "By batch size", batches, "batch_size", *METRICS, *WAITS, "seconds_per_token", "k", "budget"
        ),
        "sweep": make_table("Sweep, by replay", results["sweep"], *COLUMNS),
    }
    return {name: table for name, table in tables.items() if table.rows}


def _mode_rows(modes: dict[str, Row]) -> list[Row]:
    return [{"mode": mode, **modes[mode]} for mode in MODES if mode in modes]
