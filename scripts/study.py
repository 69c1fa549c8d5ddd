"""The comparison of trained drafters, as `foredraft compare` runs it and as Python calls it."""

from dataclasses import replace
from typing import Any

from foredraft.conf.defaults import decoding_for
from foredraft.conf.schema import Config
from foredraft.data.prompts.evaluation import read_prompts
from foredraft.inference.evaluation.arm_metrics import summarize_comparison
from foredraft.inference.evaluation.arms import find_arms, find_targets, label_arms, on_target
from foredraft.inference.evaluation.compare import Comparison
from foredraft.inference.evaluation.report.comparison import render_comparison
from foredraft.inference.evaluation.report.result_files import ResultFiles
from foredraft.models.common.files import sole_writer
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.stages import out_folder

FILES = ResultFiles("comparison", "comparison.html")


def compare(config: Config) -> dict[str, Any]:
    """Returns what it wrote to `comparison.json`."""
    out, runs = out_folder(config), config.compare.runs or [config.out]
    arms = find_arms(runs, config.target)
    labels, baseline = label_arms(arms), config.compare.baseline
    if baseline in labels:  # named by its folder
        config = replace(config, compare=replace(config.compare, baseline=labels[baseline]))
    labelled = {labels[name]: arm for name, arm in arms.items()}
    comparisons = [_comparison(config, labelled, target) for target in config.compare.targets or find_targets(arms)]
    with sole_writer(out):
        points = [point for comparison in comparisons for point in comparison.run()]
        results = {"target": comparisons[-1].source.name, "budget": config.decode.budget}
        results |= summarize_comparison(points, config.compare.baseline)
        FILES.write(out, results, render_comparison)
    return results


def _comparison(config: Config, arms: dict[str, list[Checkpoint]], target: str) -> Comparison:
    arms = {label: on_target(arm, replace(config.target, name=target)) for label, arm in arms.items()}
    source = next(iter(arms.values()))[0].target
    prompts, decode = read_prompts(source, config.eval), decoding_for(config, source)
    return Comparison(arms, prompts, decode, config.compare, config.target, config.seed, out_folder(config))
