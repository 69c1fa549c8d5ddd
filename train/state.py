"""What a stopped run needs to go on, in one file that is replaced whole. It is the same under every strategy."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from foredraft.models.common.files import atomic, open_tensors
from foredraft.train.optim.sharded import gathered
from foredraft.train.optim.strategies import Replicated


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


def save_state(path: Path, model: Any, strategy: Replicated, progress: Progress) -> None:
    """All ranks gather one tensor after another, and the first keeps and writes them."""

    def whole() -> Iterator[tuple[str, Tensor]]:
        yield from ((name, gathered(tensor)) for name, tensor in _weights(model).items())
        for slot in strategy.slots:
            yield from ((f"{slot}/{name}", tensor) for name, tensor in strategy.moments(slot).items())

    tensors = {name: tensor.cpu().contiguous() for name, tensor in whole() if strategy.ranks.first}
    if strategy.ranks.first:
        with atomic(path) as partial:
            save_file(tensors, partial, {"progress": json.dumps(asdict(progress))})
    strategy.ranks.wait()


def load_weights(path: Path, model: Any) -> Progress:
    """Into a model that no strategy has prepared yet."""
    with open_tensors(path, "pt") as file:
        for name, tensor in _weights(model).items():
            tensor.copy_(file.get_tensor(name))
        return Progress(**json.loads(file.metadata()["progress"]))


def load_moments(path: Path, strategy: Replicated) -> None:
    with open_tensors(path, "pt") as file:
        for slot in strategy.slots:
            if keys := [key for key in file.keys() if key.startswith(f"{slot}/")]:  # noqa: SIM118
                strategy.restore(slot, {key.removeprefix(f"{slot}/"): file.get_tensor(key) for key in keys})


def _weights(model: Any) -> dict[str, Tensor]:
    weights = {f"drafter/{name}": tensor for name, tensor in model.drafter.stored().items()}
    if hasattr(model, "target"):
        weights |= {f"target/{name}": parameter.detach() for name, parameter in model.target.named_parameters()}
    return weights
