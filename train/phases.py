"""How a run grows. Each rise of `train.epochs`, `train.steps` or `data.limit` begins a phase at the last saved step."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foredraft.data.dataset import Dataset
from foredraft.data.extents import EXTENT_KEYS, PROMPTS, extent_stamp
from foredraft.models.common.stamps import Stamp, mismatch
from foredraft.models.errors import require

EPOCHS, STEPS = "train.epochs", "train.steps"
GROWING_KEYS = (*EXTENT_KEYS, EPOCHS, STEPS)
ONLY_GROWS = "a run can grow but not shrink, so change out, or restore the setting"


@dataclass
class Phase:
    """A stretch of training with one set of samples, and one rise and fall of the learning rate."""

    first_step: int
    shards: int
    settings: Stamp  # its values of the `GROWING_KEYS`


def plan_phases(
    folder: Path, stamped: Stamp, asked: Stamp, dataset: Dataset, saved: list[Phase], saved_step: int
) -> list[Phase]:
    """The phases so far, and a new one if more is `asked` for. Only a run that has grown has `saved` any."""
    wanted = Phase(saved_step, dataset.shards, _pick(asked, GROWING_KEYS))
    if not stamped:
        return [wanted]
    earlier = saved[-1].settings if saved else _pick(stamped, GROWING_KEYS)
    earlier_shards = _shards_of(earlier, dataset, folder)
    phases = saved or [Phase(0, earlier_shards, earlier)]
    if wanted.settings == earlier:
        return phases
    for key in EPOCHS, STEPS:
        if earlier[key] and asked[key] and asked[key] < earlier[key]:
            raise mismatch(folder, key, earlier[key], asked[key], ONLY_GROWS)
    steps = asked[STEPS]
    require(
        steps is None or steps > saved_step, STEPS, steps, f"above the {saved_step} that {folder} has, for it to grow"
    )
    return [*phases, wanted]


def describe_growth(phases: list[Phase]) -> dict[str, list[Any]]:
    """For a drafter's recipe. Each list has an entry for each phase."""
    names = {"prompts": PROMPTS, "epochs": EPOCHS, "steps": STEPS}
    settings = {name: [phase.settings[key] for phase in phases] for name, key in names.items()}
    return {"first_step": [phase.first_step for phase in phases], **settings}


def _shards_of(earlier: Stamp, dataset: Dataset, folder: Path) -> int:
    """The run's data so far must be a prefix of the `dataset`."""
    trained_on = _pick(earlier, EXTENT_KEYS)
    for count, extent in enumerate(dataset.extents, start=1):
        if extent_stamp(dataset.extents[:count]) == trained_on:
            return extent.shards
    asked = extent_stamp(dataset.extents)
    key = next(key for key in EXTENT_KEYS if trained_on.get(key) != asked.get(key))
    advice = "a run grows only by a higher data.limit in its data folder, so change out, or restore the setting"
    raise mismatch(folder, key, trained_on.get(key), asked.get(key), advice)


def _pick(stamp: Stamp, keys: tuple[str, ...]) -> Stamp:
    return {key: stamp[key] for key in keys if key in stamp}
