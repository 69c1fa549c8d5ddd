"""What a stopped run needs to go on, in one file that is replaced whole. It is the same under every strategy."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from foredraft.models.common.files import atomic, open_tensors, read_json
from foredraft.models.errors import ForedraftError
from foredraft.train.optim.sharded import gathered
from foredraft.train.optim.strategies import Replicated
from foredraft.train.phases import Phase

STATE = "state.safetensors"


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    feed_seconds: float = 0.0  # of those, making batches: the target's pass, which in a sweep only the first run pays
    best: float = 0.0  # the kept drafter's tokens a round in validation
    best_speedup: float = 0.0  # its projected speed-up, by which it was chosen
    init_speedup: float | None = None  # that of `init`
    skipped: int = 0
    skipped_in_a_row: int = 0
    log_bytes: int = 0  # the log beyond this belongs to steps that were not saved
    phases: list[Phase] = field(default_factory=list)  # empty unless the run has grown

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Progress":
        phases = [Phase(**phase) for phase in stored.get("phases", [])]
        return replace(cls(**stored), phases=phases)


def read_progress(folder: Path) -> Progress:
    """As of the last save. A finished run needs only its summary, so its large state may have been deleted."""
    summary = folder / "summary.json"
    if (folder / STATE).exists():
        try:
            with open_tensors(folder / STATE, "pt") as file:
                return _progress_in(file)
        except ForedraftError:
            if not summary.exists():
                raise
    return Progress.from_json(read_json(summary) if summary.exists() else {})


def save_state(path: Path, model: Any, strategy: Replicated, progress: Progress) -> None:
    """All ranks gather one tensor after another, and the first keeps and writes them."""

    def gather() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in _weights(model).items():
            yield name, gathered(tensor)
        for slot in strategy.slots:
            for name, tensor in strategy.moments(slot).items():
                yield f"{slot}/{name}", tensor

    tensors = {name: tensor.cpu().contiguous() for name, tensor in gather() if strategy.ranks.first}
    if strategy.ranks.first:
        _write(path, tensors, progress)
    strategy.ranks.wait()


def state_from_drafter(path: Path, drafter: Path, progress: Progress) -> None:
    """Replaces a deleted state by the kept drafter's weights, without optimiser state."""
    weights = load_file(drafter / "model.safetensors")
    _write(path, {f"drafter/{name}": tensor for name, tensor in weights.items()}, progress)


def load_weights(path: Path, model: Any) -> Progress:
    """Into a model that no strategy has prepared yet."""
    with open_tensors(path, "pt") as file:
        for name, tensor in _weights(model).items():
            tensor.copy_(file.get_tensor(name))
        return _progress_in(file)


def load_moments(path: Path, strategy: Replicated) -> None:
    with open_tensors(path, "pt") as file:
        names = file.keys()
        for slot in strategy.slots:
            prefix = f"{slot}/"
            moments = {name.removeprefix(prefix): file.get_tensor(name) for name in names if name.startswith(prefix)}
            if moments:
                strategy.restore(slot, moments)


def _write(path: Path, tensors: dict[str, Tensor], progress: Progress) -> None:
    with atomic(path) as partial:
        save_file(tensors, partial, {"progress": json.dumps(asdict(progress))})


def _progress_in(file: Any) -> Progress:
    return Progress.from_json(json.loads(file.metadata()["progress"]))


def _weights(model: Any) -> dict[str, Tensor]:
    weights = {f"drafter/{name}": tensor for name, tensor in model.drafter.stored().items()}
    if hasattr(model, "target"):
        weights |= {f"target/{name}": parameter.detach() for name, parameter in model.target.named_parameters()}
    return weights
