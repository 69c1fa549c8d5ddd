"""Head and soft cross-entropy in one, a chunk at a time, so that no depth keeps its logits."""

from typing import Any

import torch
from torch import Tensor

from foredraft.inference.sampling import argmax

CHUNK_LOGITS = {"cpu": 2**22}  # about what its cache holds
LARGE_CHUNK_LOGITS = 2**25
COLUMNS_GRANULE = 256


def scored_columns(frequent: Tensor, labels: Tensor) -> Tensor:
    """The head's columns that a batch's loss runs over: those that the mask `frequent` marks, and its `labels`.

    Further ones round their number up, so that few shapes occur. A label of -1 has no column.
    """
    chosen = frequent.index_fill(0, labels[labels >= 0], True)
    spare = (~chosen).cumsum(0) <= -chosen.sum() % COLUMNS_GRANULE
    return (chosen | spare).nonzero()[:, 0]


class HeadLoss:
    """Sums over any number of `add` calls. The gradients are worked out on the spot and attached in `total`."""

    def __init__(self, head: Tensor, teacher_head: Tensor, teacher: Tensor) -> None:
        """Both heads are [columns, hidden]. Products are in the dtype of the teacher's head, the rest in float32.

        Every depth learns from the same positions, so the target's distributions are made once, from `teacher`.
        """
        self.cast = head.detach().to(teacher_head.dtype)
        self.head = head
        self.grad_head = torch.zeros_like(head, dtype=torch.float32) if head.requires_grad else None
        self.value = torch.zeros((), device=head.device)
        self.zero = torch.zeros((), device=head.device)  # has the loss's gradient, but not its value
        self.chunk_size = CHUNK_LOGITS.get(head.device.type, LARGE_CHUNK_LOGITS)
        self.rows = max(1, self.chunk_size // len(head))
        self.p = teacher_head.new_empty(len(teacher), len(head))
        for states, p in zip(teacher.split(self.rows), self.p.split(self.rows), strict=True):
            p.copy_((states.to(p.dtype) @ teacher_head.T).softmax(-1, dtype=torch.float32))
        self.best = argmax(self.p)

    def add(self, hidden: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        """Rows [rows, hidden] learn from `teacher[positions]`. Returns where both have the same best token."""
        with torch.no_grad():
            parts = (part.split(self.rows) for part in (hidden.to(self.cast.dtype), positions, weights[:, None]))
            gradients, agrees = zip(*map(self._chunk, *parts), strict=True)
        self.zero = self.zero + _Given.apply(hidden, torch.cat(gradients))
        return torch.cat(agrees)

    def _chunk(self, hidden: Tensor, positions: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        log_q = (hidden @ self.cast.T).log_softmax(-1, dtype=torch.float32)
        p = self._teacher_probs(positions)
        agrees = argmax(log_q) == self.best[positions]
        self.value -= ((p * log_q).sum(-1, keepdim=True) * weights).sum()
        grad_logits = log_q.exp_().sub_(p).to(hidden.dtype)  # rounded only once the two have cancelled
        if self.grad_head is not None:
            self._add_product(self.grad_head, grad_logits.T, (hidden * weights).to(hidden.dtype))
        return (grad_logits @ self.cast).mul_(weights), agrees

    def _teacher_probs(self, positions: Tensor) -> Tensor:
        p = self.p.index_select(0, positions)
        if p.dtype == torch.float32:
            return p
        # bfloat16 stores 0.999 as 1. The small probabilities keep their precision, and the sum restores the large one.
        p = p.float()
        return p.div_(p.sum(-1, keepdim=True))

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total` is in float32, because a bfloat16 sum stops growing after a few hundred terms."""
        if left.dtype == total.dtype:
            total.addmm_(left, right)
            return
        rows = max(1, self.chunk_size // total.shape[1])  # or the product would be as large as the head
        for total_part, left_part in zip(total.split(rows), left.split(rows), strict=True):
            total_part.add_(left_part @ right)

    def total(self) -> Tensor:
        value = self.value + self.zero
        return value if self.grad_head is None else value + _Given.apply(self.head, self.grad_head)


class _Given(torch.autograd.Function):
    """Injects a precomputed gradient into autograd. Its value is zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient: Tensor) -> Tensor:
        ctx.save_for_backward(gradient)
        ctx.dtype = x.dtype
        return x.new_zeros(())

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0].to(ctx.dtype) * scale, None
