"""An evaluation in two or three plain lines, for the terminal and the top of the report."""

from foredraft.inference.evaluation.report.tables import Results, cautions, conditions, plain, printable, tables

ASKED_FOR = ("sweep", "batch_sizes", "verifier_share", "modes")  # the main table comes last, next to the conclusion
LEAST_ADAPTATION = 1.01  # a smaller gain over `init` is within validation's noise


def format_results(results: Results) -> str:
    """For the terminal. The other tables are left to the report."""
    found = tables(results)
    shown = [plain(found[name]) for name in ASKED_FOR if name in found]
    return "\n\n".join([printable(results["target"]), *shown, *cautions(results), "\n".join(conclusion(results))])


def conclusion(results: Results) -> list[str]:
    lines = [f"Measured on {_prompts(results)}: {conditions(results)}.", _best_mode(results), _elsewhere(results)]
    validated = results.get("validation", {})
    if (start := validated.get("init_speedup")) and validated["projected_speedup"] < LEAST_ADAPTATION * start:
        lines.append("Training did not help: in validation this drafter is no better than its init.")
    return [line for line in lines if line]


def _prompts(results: Results) -> str:
    settings = results["settings"]
    if settings.get("held_out"):
        return "prompts held out of your data, which neither trained the drafter nor chose its checkpoint"
    return printable(settings["eval"]["path"] or "the built-in general prompts")


def _best_mode(results: Results) -> str:
    modes = results["modes"]
    speeds = {mode: figures["tokens_per_second"] for mode, figures in modes.items()}
    drafting = max(speeds.keys() - {"ar"}, key=speeds.__getitem__, default=None)
    if drafting is None:
        return f"Only ar was measured: {speeds['ar']:.1f} tokens a second."
    if "ar" not in modes:
        return f"{drafting} gives {speeds[drafting]:.1f} tokens a second. For its speed-up, add ar to eval.modes."
    speedup, against = modes[drafting]["speedup"], f"{speeds[drafting]:.1f} tokens a second against {speeds['ar']:.1f}"
    if speedup <= 1:
        return f"Nothing beats plain decoding (ar) here: {drafting} comes closest, at {speedup:.2f}x, {against}."
    low, _ = modes[drafting]["intervals"].get("speedup", (speedup, speedup))
    noise = " That is within the noise." if low <= 1 else ""
    return f"The best mode is {drafting}: {speedup:.2f}x the speed of plain decoding (ar), {against}.{noise}"


def _elsewhere(results: Results) -> str:
    found = results.get("other_runtimes")
    if not found or found["tokens_per_round"] is None:
        return ""
    speedup = found["projected_speedup"]
    gain = f"{speedup:.2f}x" if speedup > 1 else f"no gain ({speedup:.2f}x)"
    return (
        f"In other runtimes, with no copying and a fixed K={found['k']}, expect {found['tokens_per_round']:.2f} tokens "
        f"a round (acceptance length), and {gain} if passes cost what they do here."
    )
