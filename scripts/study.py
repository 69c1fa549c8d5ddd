"""The comparison of trained drafters, as `foredraft compare` runs it and as Python calls it."""

import logging
from typing import Any

from foredraft.conf.schema import Config
from foredraft.data.prompts import read_prompts
from foredraft.inference.comparison import Comparison, find_arms
from foredraft.inference.contrast import contrast, render_comparison
from foredraft.models.files import atomic, sole_writer, write_json
from foredraft.stages import out_folder

log = logging.getLogger(__name__)


def compare(config: Config) -> dict[str, Any]:
    """Returns what it wrote to `comparison.json`."""
    out, arms = out_folder(config), find_arms(config.compare.runs or [config.out], config.target)
    source = next(iter(arms.values()))[0].target
    prompts = read_prompts(source, config.eval)
    comparison = Comparison(arms, prompts, config.decode, config.compare, config.target, config.seed, out)
    with sole_writer(out):
        found = {"target": source.name, "budget": config.decode.budget}
        found |= contrast(comparison.run(), config.compare.baseline)
        write_json(out / "comparison.json", found)
        with atomic(out / "comparison.html") as partial:
            partial.write_text(render_comparison(found), encoding="utf-8")
    log.info("The plots are in %s", out / "comparison.html")
    return found
