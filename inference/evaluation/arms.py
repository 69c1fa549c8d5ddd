"""What a comparison holds: the drafters, grouped into arms, and the targets on which they are replayed."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from foredraft.models.common.files import flatten
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.lineage import lineage, related, same_weights
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source

SEEDS = ("seed", "train.seed", "config.", "versions.")  # the keys of a recipe in which runs of one arm may differ
GROUPS = {"drafter.kind": "drafter", "objective.name": "objective"}  # a choice of these brings other keys along
SHAPING = ("drafter.", "objective.", "train.", "data.", "target.name", "init", "decode.k", "format")


def find_arms(names: list[str], target: TargetSettings) -> dict[str, list[Checkpoint]]:
    """Runs that differ only in their seed are one arm, which is named after its folder. See also `label_arms`."""
    runs = {}
    for name in names:
        folder = Path(name).expanduser()
        found = sorted(path.parent for path in folder.glob("**/drafter/config.json"))
        if not found and folder.is_dir() and not (folder / "config.json").exists():
            raise ForedraftError(f"{name} holds no trained drafter: name the runs in compare.runs")
        for path in found or [folder]:
            runs[(path.parent if found else path).resolve()] = run = Checkpoint(str(path), target.name, "compare.runs")
            run.target.template |= target.template
            if run.target.template != (first := next(iter(runs.values()))).target.template:
                raise ForedraftError(f"{run.label} and {first.label} have different template arguments")
            if not related(run.target, lineage(first.target)):
                raise ForedraftError(f"{run.label} and {first.label} have different targets")
    recipes = {
        path: {key: value for key, value in flatten(run.recipe).items() if not key.startswith(SEEDS)}
        for path, run in runs.items()
    }
    by_digest = {run.digest: recipes[path] for path, run in runs.items()}
    alike: dict[str, list[Path]] = {}
    for path, recipe in recipes.items():
        if start := by_digest.get(recipe.get("init (weights)", "")):  # each seed may start from a run of its own
            recipe = recipe | {"init (weights)": start}
        alike.setdefault(json.dumps(recipe or str(path), sort_keys=True), []).append(path)
    root = Path(os.path.commonpath([path.parent for path in runs]))
    arms = {}
    for paths in alike.values():
        place = paths[0]  # the highest folder that holds this arm and no other
        while place.parent != root and all(path in paths for path in runs if path.is_relative_to(place.parent)):
            place = place.parent
        arms[str(place.relative_to(root))] = [runs[path] for path in paths]
    return arms


def label_arms(arms: dict[str, list[Checkpoint]]) -> dict[str, str]:
    """What tables call each arm. A sweep's folders are numbers, so its arms are named by the settings that differ."""
    numbered = [name for name in arms if Path(name).name.isdigit()]
    settings = {name: _settings(arms[name][0]) for name in numbered}
    keys = dict.fromkeys([*GROUPS.values(), *(key for each in settings.values() for key in each)])
    parts: dict[str, tuple[str, ...]] = dict.fromkeys(numbered, ())
    for key in keys:
        longer = {name: (*parts[name], f"{key}={settings[name].get(key, 'null')}") for name in numbered}
        if len(set(longer.values())) > len(set(parts.values())):  # otherwise it only follows from an earlier key
            parts = longer
    telling = len(set(parts.values())) == len(numbered) > 1
    return {name: " ".join(parts[name]) if telling and name in parts else name for name in arms}


def _settings(run: Checkpoint) -> dict[str, str]:
    """Those that shaped the drafter, as a user would type them."""
    return {
        GROUPS.get(key, key): value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        for key, value in flatten(run.recipe.get("config", {})).items()
        if key.startswith(SHAPING) and key not in ("train.seed", "data.folder")
    }


def find_targets(arms: dict[str, list[Checkpoint]]) -> list[str]:
    """Each set of weights once: a base comes beside its fine-tune. Of two names for one, the user's counts."""
    runs = [run for arm in arms.values() for run in arm]
    targets = [*_bases(runs), *(run.target for run in runs)]
    return list({json.dumps(target.identity() | {"target.template": None}): target.name for target in targets}.values())


def _bases(runs: list[Checkpoint]) -> Iterator[Source]:
    """The targets that drafters were made for, where the user has named another and they are still on this disk."""
    for run in runs:
        if run.made_for and run.target_changed:
            with suppress(ForedraftError):
                base = Source(run.made_for["name"])
                if base.weights.at_hand and same_weights(base, run.made_for):
                    yield base
