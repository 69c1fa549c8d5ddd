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

SEED_KEYS = ("seed", "train.seed", "growth.first_step", "config.", "versions.")  # in which one arm's recipes may differ
# Hydra's config groups, by the key that holds the choice. They come first in a name, since they bring other keys along.
GROUPS = {"drafter.kind": "drafter", "objective.name": "objective", "loss._target_": "loss"}
TRAINING_KEYS = ("drafter.", "objective.", "train.", "data.", "target.name", "init", "decode.k", "format")
UNNAMED_KEYS = ("train.seed", "data.folder", "objective.loss", "objective.function")


def find_arms(names: list[str], target: TargetSettings) -> dict[str, list[Checkpoint]]:
    """Runs that differ only in their seed are one arm, which is named after its folder. See also `label_arms`."""
    runs = _open_runs(names, target)
    recipes = {
        path: {key: value for key, value in flatten(run.recipe).items() if not key.startswith(SEED_KEYS)}
        for path, run in runs.items()
    }
    by_digest = {run.digest: recipes[path] for path, run in runs.items()}
    by_recipe: dict[str, list[Path]] = {}
    for path, recipe in recipes.items():
        if init := by_digest.get(recipe.get("init (weights)", "")):  # each seed may start from a run of its own
            recipe = recipe | {"init (weights)": init}
        by_recipe.setdefault(json.dumps(recipe or str(path), sort_keys=True), []).append(path)
    root = Path(os.path.commonpath([path.parent for path in runs]))
    arms = {}
    for paths in by_recipe.values():
        folder = paths[0]  # becomes the highest that holds this arm and no other
        while folder.parent != root and all(path in paths for path in runs if path.is_relative_to(folder.parent)):
            folder = folder.parent
        arms[str(folder.relative_to(root))] = [runs[path] for path in paths]
    return arms


def _open_runs(names: list[str], target: TargetSettings) -> dict[Path, Checkpoint]:
    """By the run's folder, or by the drafter's where that is what was named."""
    runs = {}
    for name in names:
        folder = Path(name).expanduser()
        drafters = sorted(path.parent for path in folder.glob("**/drafter/config.json"))
        if not drafters and folder.is_dir() and not (folder / "config.json").exists():
            raise ForedraftError(f"{name} holds no trained drafter: name the runs in compare.runs")
        for path in drafters or [folder]:
            run = _open_run(str(path), target)
            runs[(path.parent if drafters else path).resolve()] = run
            first = next(iter(runs.values()))
            if run.target.template != first.target.template:
                raise ForedraftError(f"{run.label} and {first.label} have different template arguments")
            if not related(run.target, lineage(first.target)):
                raise ForedraftError(f"{run.label} and {first.label} have different targets")
    return runs


def _open_run(name: str, target: TargetSettings) -> Checkpoint:
    run = Checkpoint(name, target.name, "compare.runs")
    run.target.template |= target.template
    return run


def on_target(arm: list[Checkpoint], target: TargetSettings) -> list[Checkpoint]:
    """A drafter borrows its target's tensors, so only those that were opened with another target are opened again."""
    return [run if run.target.name == target.name else _open_run(run.weights.name, target) for run in arm]


def label_arms(arms: dict[str, list[Checkpoint]]) -> dict[str, str]:
    """What tables call each arm. A sweep's folders are numbers, so its arms are named by the settings that differ."""
    numbered = [name for name in arms if Path(name).name.isdigit()]
    settings = {name: _settings(arms[name][0]) for name in numbered}
    keys = dict.fromkeys([*GROUPS.values(), *(key for values in settings.values() for key in values)])
    parts: dict[str, tuple[str, ...]] = dict.fromkeys(numbered, ())
    for key in keys:
        longer = {name: (*parts[name], f"{key}={settings[name].get(key, 'null')}") for name in numbered}
        if len(set(longer.values())) > len(set(parts.values())):  # otherwise it only follows from an earlier key
            parts = longer
    distinct = len(set(parts.values())) == len(numbered) > 1
    return {name: " ".join(parts[name]) if distinct and name in parts else name for name in arms}


def _settings(run: Checkpoint) -> dict[str, str]:
    """Those that the drafter was trained with, as a user would type them."""
    typed = {"loss": "cross_entropy"}  # the default is stored as null
    for key, value in flatten(run.recipe.get("config", {})).items():
        if key.startswith(TRAINING_KEYS) and key not in UNNAMED_KEYS:
            key = key.replace("objective.loss.", "loss.").replace("objective.function.", "objective.")
            typed[GROUPS.get(key, key)] = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return typed


def find_targets(arms: dict[str, list[Checkpoint]]) -> list[str]:
    """Each set of weights once: a base comes beside its fine-tune. Of two names for one, the user's counts."""
    runs = [run for arm in arms.values() for run in arm]
    targets = [*_bases(runs), *(run.target for run in runs)]
    by_weights = {json.dumps(target.identity() | {"target.template": None}): target.name for target in targets}
    return list(by_weights.values())


def _bases(runs: list[Checkpoint]) -> Iterator[Source]:
    """The targets that drafters were made for, where the user has named another and they are still on this disk."""
    for run in runs:
        if run.made_for and run.target_changed:
            with suppress(ForedraftError):
                base = Source(run.made_for["name"])
                if base.weights.at_hand and same_weights(base, run.made_for):
                    yield base
