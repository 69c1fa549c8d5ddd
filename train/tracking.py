"""A run's curves: always a local JSONL log with a plot, and wandb when the user names a project."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from accelerate import Accelerator

from foredraft.models.common.files import atomic, writing
from foredraft.models.errors import ForedraftError, first_line

CURVES = {
    "loss": "Drafter's loss",
    "target_loss": "Target's loss",
    "acceptance": "Acceptance at depth 0",
    "validation/tokens_per_round": "Validation: tokens a round",
    "validation/hit_rate": "Validation: hit rate",
    "learning_rate": "Learning rate",
    "tokens_per_second": "Answer tokens a second",
}
POINTS = 400  # a longer curve is averaged down to this many
SECRET_KEY = re.compile(r"(api_?key|secret|password|token|authorization)$", re.IGNORECASE)
URL = re.compile(r"^(\w+://)(?:[^/]*@)?([^?#]*).*", re.DOTALL)


class Tracker:
    def __init__(self, path: Path, keep_bytes: int, accelerator: Accelerator) -> None:
        self.path, self.accelerator, self.bytes = path, accelerator, keep_bytes
        if accelerator.is_main_process:
            with path.open("ab") as file:
                file.truncate(min(keep_bytes, file.tell()))

    def log(self, step: int, figures: dict[str, Any]) -> None:
        self.accelerator.log(figures, step=step)
        if self.accelerator.is_main_process:
            with writing(self.path), self.path.open("ab") as file:
                file.write(json.dumps({"step": step, **figures}).encode() + b"\n")
                self.bytes = file.tell()


@contextmanager
def wandb_run(accelerator: Accelerator, project: str | None, recipe: dict[str, Any], folder: Path) -> Iterator[None]:
    """In here, if there is a `project`, a `Tracker` also logs to wandb."""
    if project:
        import wandb

        try:
            accelerator.init_trackers(project, recipe, {"wandb": {"dir": folder}})
        except wandb.Error as error:
            raise ForedraftError(f"train.wandb={project}: {first_line(error)}") from error
    try:
        yield
    finally:
        for tracker in accelerator.trackers:  # `end_training` would also end the process group
            tracker.finish()


def plot_curves(log: Path) -> None:
    """Writes `curves.png` beside the log."""
    from matplotlib.figure import Figure  # takes a while to import

    points = defaultdict(list)
    with log.open() as file:
        for row in (json.loads(line) for line in file if line.endswith("}\n")):
            for key in CURVES:
                if row.get(key) is not None:
                    points[key].append((row["step"], row[key]))
    figure = Figure(figsize=(12, 6))
    figure.subplots_adjust(0.06, 0.08, 0.98, 0.94, wspace=0.25, hspace=0.35)
    keys = [key for key in CURVES if key in points]
    for place, key in enumerate(keys, start=1):
        bins = np.array_split(np.array(points[key]), min(len(points[key]), POINTS))
        axes = figure.add_subplot(2, -(-len(points) // 2), place, title=CURVES[key], xlabel="step")
        steps, values = np.transpose([rows.mean(0) for rows in bins])
        axes.plot(steps, values, marker="o" if len(bins) < 30 else None)
        axes.locator_params(nbins=4)
    with atomic(log.with_name("curves.png")) as partial:
        figure.savefig(partial, format="png")


def without_secrets(value: Any, key: str = "") -> Any:
    """Settings as JSON that may be published with a checkpoint: no keys, and no URL's login or query."""
    if isinstance(value, dict):
        return {name: without_secrets(item, str(name)) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, key) for item in value]
    if isinstance(value, str | Path):
        return "(hidden)" if SECRET_KEY.search(key) else URL.sub(r"\1\2", str(value))
    return value
