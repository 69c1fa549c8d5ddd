"""What a stopped run needs to go on, in one file that is replaced whole."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch.optim import Optimizer

from foredraft.models.drafter import TrainableDrafter
from foredraft.models.files import atomic


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    best: float = 0.0  # validation's tokens a round
    skipped: int = 0
    skipped_in_a_row: int = 0
    log_bytes: int = 0  # the log beyond this belongs to steps that were not saved


def save_state(path: Path, drafter: TrainableDrafter, optimizers: list[Optimizer], progress: Progress) -> None:
    tensors = {f"drafter/{name}": tensor for name, tensor in drafter.stored().items()}
    for number, optimizer in enumerate(optimizers):
        for parameter, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{number}/{parameter}/{name}": tensor for name, tensor in state.items()}
    with atomic(path) as partial:
        save_file(
            {name: tensor.contiguous() for name, tensor in tensors.items()},
            partial,
            {"progress": json.dumps(asdict(progress))},
        )


def load_state(path: Path, drafter: TrainableDrafter, optimizers: list[Optimizer]) -> Progress:
    states: list[dict[int, dict]] = [{} for _ in optimizers]
    with safe_open(path, "pt") as file:
        drafter.load_state_dict({name: file.get_tensor(f"drafter/{name}") for name in drafter.stored()}, strict=False)
        for key in file.keys():  # noqa: SIM118
            if not key.startswith("drafter/"):
                number, parameter, name = key.split("/")
                states[int(number)].setdefault(int(parameter), {})[name] = file.get_tensor(key).clone()
        progress = Progress(**json.loads(file.metadata()["progress"]))
    for optimizer, state in zip(optimizers, states, strict=True):
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    return progress
