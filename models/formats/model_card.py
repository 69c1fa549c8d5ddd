"""The `README.md` of an export."""

import json
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Any

from foredraft.models.common.files import read_json
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.lineage import describe_target

FIGURES = ("k", "tokens_per_round", "hit_rate", "tokens_per_second", "speedup")


def model_card(checkpoint: Checkpoint, format: str, command: str) -> str:
    """Whatever a user wrote stands in a code block, where it stays text."""
    kind, target = checkpoint.settings.kind, checkpoint.target.name
    sections = {
        "Target": describe_target(checkpoint.target),
        "Drafter": asdict(checkpoint.settings),
        "Evaluation in Foredraft's engine": stored_evaluation(checkpoint),
        "Validation, as ssd replayed on held-out answers": {} if checkpoint.target_changed else checkpoint.figures,
        "Recipe": {key: value for key, value in checkpoint.recipe.items() if key != "config"},  # it names hosts
    }
    blocks = {"Serve it": command} | {title: json.dumps(part, indent=2) for title, part in sections.items() if part}
    metadata = {"tags": ["speculative-decoding", kind, "foredraft"]}
    if not Path(target).is_dir():
        metadata["base_model"] = [target]
    front_matter = "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items())
    body = "".join(f"\n## {title}\n\n{textwrap.indent(text, '    ')}\n" for title, text in blocks.items())
    return f"---\n{front_matter}---\n\n# A drafter ({kind}) for {format}, exported by Foredraft\n{body}"


def stored_evaluation(checkpoint: Checkpoint) -> dict[str, Any]:
    """From the `results.json` that `run` leaves beside the drafter, if it is of these very weights and target."""
    try:
        results = read_json(checkpoint.folder.parent / "results.json")
        if results["settings"]["drafter"] != checkpoint.digest or checkpoint.target_changed:
            return {}
        evaluation = {"prompts": results["prompts"], "hardware": results["settings"]["hardware"]}
        for mode, figures in results["modes"].items():
            evaluation[mode] = {key: round(figures[key], 3) for key in FIGURES if figures.get(key) is not None}
        if results.get("other_runtimes"):
            evaluation["other_runtimes"] = results["other_runtimes"]
        return evaluation
    except (OSError, LookupError, TypeError, ForedraftError):  # there is none, or it is another program's
        return {}
