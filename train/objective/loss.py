"""Head and loss in one, a chunk at a time, so that no depth keeps its logits."""

from typing import Any

import torch
from torch import Tensor

from foredraft.inference.sampling import argmax
from foredraft.train.objective.loss_functions import FUSED_CROSS_ENTROPY, ChunkLoss

CHUNK_LOGITS = {"cpu": 2**22}  # about what its cache holds
LARGE_CHUNK_LOGITS = 2**25
COLUMNS_GRANULE = 256


def scored_columns(frequent: Tensor, labels: Tensor) -> Tensor:
    """The head's columns that a batch's loss runs over: those that the mask `frequent` marks, and its `labels`.

    Further ones round their number up, so that few shapes occur. A label of -1 has no column.
    """
    chosen = frequent.index_fill(0, labels[labels >= 0], True)
    missing = -chosen.sum() % COLUMNS_GRANULE
    padding = (~chosen).cumsum(0) <= missing
    return (chosen | padding).nonzero()[:, 0]


class HeadLoss:
    """Sums over any number of `add` calls. Each computes its gradients at once, and `total` attaches them."""

    def __init__(
        self, head: Tensor, teacher_head: Tensor, teacher: Tensor, loss: ChunkLoss = FUSED_CROSS_ENTROPY
    ) -> None:
        """Both heads are [columns, hidden]. Products are in the dtype of the teacher's head, the rest in float32.

        Every depth learns from the same positions, so their soft labels are made once, from the states `teacher`.
        """
        self.loss, self.dtype = loss, teacher_head.dtype
        self.head, self.cast_head = head, head.detach().to(self.dtype)
        self.grad_head = torch.zeros_like(head, dtype=torch.float32) if head.requires_grad else None
        self.value = torch.zeros((), device=head.device)
        self.surrogate = torch.zeros((), device=head.device)  # has the loss's gradient, but a value of zero
        self.chunk_size = CHUNK_LOGITS.get(head.device.type, LARGE_CHUNK_LOGITS)
        self.chunk_rows = max(1, self.chunk_size // len(head))
        self.soft_labels = teacher_head.new_empty(len(teacher), len(head))
        for states, chunk in zip(teacher.split(self.chunk_rows), self.soft_labels.split(self.chunk_rows), strict=True):
            chunk.copy_(loss.soft_labels(states.to(self.dtype) @ teacher_head.T))
        self.teacher_best = argmax(self.soft_labels)

    def add(self, hidden: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        """Rows [rows, hidden] learn from `teacher[positions]`. Returns where both have the same best token."""
        with torch.no_grad():
            chunks = [part.split(self.chunk_rows) for part in (hidden.to(self.dtype), positions, weights[:, None])]
            grad_hidden, best = zip(*map(self._add_chunk, *chunks), strict=True)
        self.surrogate = self.surrogate + _InjectGradient.apply(hidden, torch.cat(grad_hidden))
        return torch.cat(best) == self.teacher_best[positions]

    def _add_chunk(self, hidden: Tensor, positions: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradient of `hidden`, and each row's best column."""
        losses, grad_logits, best = self.loss.row_losses(
            hidden @ self.cast_head.T, self.soft_labels.index_select(0, positions)
        )
        self.value += (losses[:, None] * weights).sum()
        grad_logits = grad_logits.to(self.dtype)  # rounded only now: it is a difference of near-equal probabilities
        if self.grad_head is not None:
            self._add_product(self.grad_head, grad_logits.T, (hidden * weights).to(self.dtype))
        grad_hidden = (grad_logits @ self.cast_head).mul_(weights)
        return grad_hidden, best

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total` is in float32, because a bfloat16 sum stops growing after a few hundred terms."""
        if left.dtype == total.dtype:
            total.addmm_(left, right)
            return
        rows = max(1, self.chunk_size // total.shape[1])  # or the product would be as large as the head
        for total_part, left_part in zip(total.split(rows), left.split(rows), strict=True):
            total_part.add_(left_part @ right)

    def total(self) -> Tensor:
        value = self.value + self.surrogate
        return value if self.grad_head is None else value + _InjectGradient.apply(self.head, self.grad_head)


class _InjectGradient(torch.autograd.Function):
    """Injects a precomputed gradient into autograd. Its value is zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.dtype = x.dtype
        return x.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0].to(ctx.dtype) * grad_output, None
