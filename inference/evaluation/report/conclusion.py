"""An evaluation in sentences, for the terminal and the top of the report."""

from foredraft.inference.evaluation.report.evaluation_tables import Results, evaluation_tables
from foredraft.inference.evaluation.report.tables import printable

TERMINAL_TABLES = ("sweep", "batch_sizes", "verifier_share", "modes")  # the main one last, next to the conclusion
FUSED = "fused"  # the path of the drafter's layers, and of the targets that we run ourselves
LEAST_ADAPTATION = 1.01  # a smaller gain over `init` is within validation's noise


def format_results(results: Results) -> str:
    """For the terminal. The other tables are left to the report."""
    tables = evaluation_tables(results)
    shown = [tables[name].as_text() for name in TERMINAL_TABLES if name in tables]
    return "\n\n".join([printable(results["target"]), *shown, *cautions(results), "\n".join(conclusion(results))])


def conclusion(results: Results) -> list[str]:
    lines = [f"Measured on {_prompts(results)}: {_conditions(results)}.", _best_mode(results)]
    if (projected := results.get("other_runtimes")) and projected["tokens_per_round"] is not None:
        speedup = projected["projected_speedup"]
        gain = f"{speedup:.2f}x" if speedup > 1 else f"no gain ({speedup:.2f}x)"
        lines.append(
            f"In other runtimes, with no copying and a fixed K={projected['k']}, expect "
            f"{projected['tokens_per_round']:.2f} tokens a round, and {gain} if passes cost what they do here."
        )
    validation = results.get("validation", {})
    if (start := validation.get("init_speedup")) and validation["projected_speedup"] < LEAST_ADAPTATION * start:
        lines.append("Training did not help: in validation this drafter is no better than its init.")
    return lines


def cautions(results: Results) -> list[str]:
    lines = []
    if results["speculator_lost"]:
        lines.append(
            "Warning: the speculator was lost during the run, so the ssd figures include rounds decoded without it."
        )
    if results.get("compile_failed"):
        lines.append("Warning: compiling failed, so these speeds are those of uncompiled layers.")
    if (path := results.get("target_path", FUSED)) != FUSED and results["modes"].keys() - {"ar"}:
        lines.append(
            f"The target ran on a slower path than the drafter ({path}), "
            "so an engine with a faster ar may gain less from drafting."
        )
    if seen := results.get("prompts_trained_on"):
        lines.append(f"Warning: {seen} of these prompts are also in the training data, which flatters the drafter.")
    if trained_for := results.get("trained_for"):
        lines.append(f"The drafter was trained for other weights, those of {printable(trained_for)}. init= adapts it.")
    return lines


def footnotes(results: Results) -> list[str]:
    """For under the report's main table."""
    lines = ["Tokens a round is the acceptance length."] if results["modes"].keys() - {"ar"} else []
    lines.append(f"Loading and compiling took {results['setup_seconds']:.1f} s, which the speeds leave out.")
    if " + " in results["settings"]["hardware"].get("ssd", ""):
        lines.append("The hardware of ssd is the target's + the drafter's.")
    if looping := results["prompts"] - results["without_loops"]["prompts"]:
        lines.append(f"Answers that end in a loop, which is easy to draft: {looping} of {results['prompts']}.")
    return lines


def _prompts(results: Results) -> str:
    settings = results["settings"]
    if settings.get("held_out"):
        return "prompts held out of your data, which neither trained the drafter nor chose its checkpoint"
    return printable(settings["eval"]["path"] or "the built-in general prompts")


def _conditions(results: Results) -> str:
    decode, prompts = results["settings"]["decode"], results["prompts"]
    copying = "" if decode["copy"] else ", no copying"
    sampling = f"temperature {decode['temperature']:g}" if decode["temperature"] else "greedy"
    trees = f", trees of width {decode['width']}" if decode["width"] > 1 else ""
    return (
        f"{prompts} {'prompt' if prompts == 1 else 'prompts'}, max_new_tokens={decode['max_new_tokens']}, "
        f"{sampling}, {results['settings']['dtype']}, batch size {decode['batch_size']}{trees}{copying}"
    )


def _best_mode(results: Results) -> str:
    modes = results["modes"]
    speeds = {mode: summary["tokens_per_second"] for mode, summary in modes.items()}
    best = max(speeds.keys() - {"ar"}, key=speeds.__getitem__, default=None)
    if best is None:
        return f"Only ar was measured: {speeds['ar']:.1f} tokens a second."
    if "ar" not in modes:
        return f"{best} gives {speeds[best]:.1f} tokens a second. For its speed-up, add ar to eval.modes."
    speedup, against = modes[best]["speedup"], f"{speeds[best]:.1f} tokens a second against {speeds['ar']:.1f}"
    if speedup <= 1:
        return f"Nothing beats plain decoding (ar) here: {best} comes closest, at {speedup:.2f}x, {against}."
    low, _ = modes[best]["intervals"].get("speedup", (speedup, speedup))
    noise = " That is within the noise." if low <= 1 else ""
    return f"The best mode is {best}: {speedup:.2f}x the speed of plain decoding (ar), {against}.{noise}"
