"""A loss compares the drafter's logits with the teacher's, row by row. `HeadLoss` runs it a chunk at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.inference.sampling import argmax
from foredraft.models.common.plugins import TARGET, bind, explaining_failure
from foredraft.models.errors import require

# From the drafter's and the teacher's logits, both [rows, columns] in float32, to each row's loss, [rows].
LossFunction = Callable[[Tensor, Tensor], Tensor]

TRIAL_COLUMNS = 4096  # as many as the loss usually runs over


def cross_entropy(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """The default loss. Training runs it as `FusedCrossEntropy`."""
    return F.cross_entropy(logits, teacher_logits.softmax(-1), reduction="none")


def cross_entropy_and_l1(logits: Tensor, teacher_logits: Tensor, l1: float) -> Tensor:
    """DSpark's loss, which has this share of the L1 distance between the two distributions."""
    distance = (logits.softmax(-1) - teacher_logits.softmax(-1)).abs().sum(-1)
    return (1 - l1) * cross_entropy(logits, teacher_logits) + l1 * distance


class RowLosses(NamedTuple):
    losses: Tensor  # [rows]
    grad_logits: Tensor  # [rows, columns], in float32
    best: Tensor  # [rows]: the drafter's likeliest column
    overlap: Tensor | None = None  # [rows]: the probability that both distributions share


class ChunkLoss(Protocol):
    """A loss with its gradient, for one chunk of rows."""

    def soft_labels(self, teacher_logits: Tensor) -> Tensor:
        """What to keep of the teacher's logits for all depths: of the same shape, and with the same argmax."""

    def row_losses(self, logits: Tensor, soft_labels: Tensor) -> RowLosses:
        """Both come in the dtype of training."""


class AutogradLoss:
    """Any `LossFunction`. Its graph lives only as long as one chunk."""

    def __init__(self, function: LossFunction) -> None:
        self.function = function

    def soft_labels(self, teacher_logits: Tensor) -> Tensor:
        return teacher_logits

    def row_losses(self, logits: Tensor, soft_labels: Tensor) -> RowLosses:
        logits = logits.float().requires_grad_()
        with torch.enable_grad(), torch.autocast(logits.device.type, enabled=False):
            losses = self.function(logits, soft_labels.float())
            (grad_logits,) = torch.autograd.grad(losses.sum(), logits)
        return RowLosses(losses.detach(), grad_logits, argmax(logits.detach()))


class FusedCrossEntropy:
    """`cross_entropy_and_l1` with its gradient by hand, and with the teacher's softmax taken once for all depths."""

    def __init__(self, l1: float = 0.0) -> None:
        self.l1 = l1

    def soft_labels(self, teacher_logits: Tensor) -> Tensor:
        return teacher_logits.softmax(-1, dtype=torch.float32)

    def row_losses(self, logits: Tensor, soft_labels: Tensor) -> RowLosses:
        teacher_probs = soft_labels.float()
        if soft_labels.dtype != torch.float32:
            # bfloat16 stores 0.999 as 1. Small probabilities keep their precision, and their sum restores the large.
            teacher_probs.div_(teacher_probs.sum(-1, keepdim=True))
        log_probs = logits.log_softmax(-1, dtype=torch.float32)
        del logits, soft_labels  # each is as large as the chunk
        losses = -(teacher_probs * log_probs).sum(-1)
        best = argmax(log_probs)
        probs = log_probs.exp_()
        if not self.l1:
            return RowLosses(losses, probs.sub_(teacher_probs), best)
        difference = teacher_probs.neg_().add_(probs)
        distance = difference.abs().sum(-1)
        signed_probs = difference.sign().mul_(probs)
        grad_distance = signed_probs.addcmul_(probs, signed_probs.sum(-1, keepdim=True), value=-1)
        overlap = (1 - distance / 2).clamp_(0, 1)
        return RowLosses(losses.lerp_(distance, self.l1), difference.lerp_(grad_distance, self.l1), best, overlap)


FUSED_CROSS_ENTROPY = FusedCrossEntropy()


def make_loss(plugin: dict[str, Any] | None, l1: float = 0.0) -> ChunkLoss:
    return FusedCrossEntropy(l1) if plugin is None else AutogradLoss(bind(plugin, "loss"))


def check_loss(plugin: dict[str, Any]) -> None:
    """Try a user's loss on made-up logits."""
    function, key, name = bind(plugin, "loss"), f"loss.{TARGET}", plugin[TARGET]
    logits = torch.linspace(-1, 1, TRIAL_COLUMNS).repeat(3, 1)
    with explaining_failure(plugin, "loss"), torch.enable_grad():
        losses = function(logits.clone().requires_grad_(), -logits)
    valid = isinstance(losses, Tensor) and losses.shape == (3,)
    require(valid, key, name, "a function from logits and teacher_logits [rows, columns] to losses [rows]")
    require(losses.requires_grad, key, name, "differentiable in its first argument, the drafter's logits")
    require(bool(losses.isfinite().all()), key, name, "finite on finite logits: check the keys under loss")
