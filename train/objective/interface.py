"""What the trainer asks of a way to train a drafter: given a packed batch, give the loss."""

from typing import NamedTuple, Protocol

from torch import Tensor

from foredraft.data.packing import Packed
from foredraft.models.drafter import TrainableDrafter


class BatchSums(NamedTuple):
    """Sums over a batch. The trainer divides them by its anchors, and logs each under its name."""

    loss: Tensor
    accepted: Tensor  # anchors whose first draft token is the target's
    passes: Tensor  # rows that the drafter ran


class TrainingModel(Protocol):
    """An `nn.Module` that holds the drafter, so that DDP, FSDP and DeepSpeed can wrap it."""

    teacher_head: Tensor  # the target's head for the draft vocabulary; joint training replaces it at each step

    @property
    def drafter(self) -> TrainableDrafter: ...

    def __call__(self, packed: Packed) -> BatchSums: ...
