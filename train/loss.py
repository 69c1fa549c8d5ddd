"""Head and soft cross-entropy in one, a chunk at a time, so that no depth keeps its logits."""

import torch
from torch import Tensor

from foredraft.inference.sampling import argmax

CHUNK_LOGITS = {"cpu": 2**22}  # about what its cache holds
LARGE_CHUNK_LOGITS = 2**25


class HeadLoss:
    """Sums over any number of `add` calls. The gradients are worked out on the spot and attached in `total`."""

    def __init__(self, head: Tensor, teacher_head: Tensor, teacher: Tensor) -> None:
        """Both heads are [draft vocabulary, hidden]. The work is done in the dtype of the teacher's head.

        Every depth learns from the same positions, so the target's distributions are made once, from `teacher`.
        """
        self.head, self.cast = head, head.detach().to(teacher_head.dtype)
        self.head_gradient = torch.zeros_like(self.cast) if head.requires_grad else None
        self.value = torch.zeros((), device=head.device)
        self.linear = torch.zeros((), device=head.device)  # has the loss's gradient, but not its value
        self.rows = max(1, CHUNK_LOGITS.get(head.device.type, LARGE_CHUNK_LOGITS) // len(head))
        self.p = teacher_head.new_empty(len(teacher), len(head))
        for states, p in zip(teacher.split(self.rows), self.p.split(self.rows), strict=True):
            p.copy_((states.to(p.dtype) @ teacher_head.T).softmax(-1, dtype=p.dtype))
        self.best = argmax(self.p)

    def add(self, hidden: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        """Rows [rows, hidden] learn from `teacher[positions]`. Returns where both have the same best token."""
        with torch.no_grad():
            parts = (part.split(self.rows) for part in (hidden.to(self.cast.dtype), positions, weights[:, None]))
            gradients, best = zip(*map(self._chunk, *parts), strict=True)
        self.linear = self.linear + (hidden * torch.cat(gradients)).sum()
        return torch.cat(best) == self.best[positions]

    def _chunk(self, hidden: Tensor, positions: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        log_q, p = (hidden @ self.cast.T).log_softmax(-1, dtype=hidden.dtype), self.p.index_select(0, positions)
        best = argmax(log_q)
        self.value -= ((p * log_q).sum(-1, keepdim=True) * weights).sum()
        error = log_q.exp_().sub_(p)
        if self.head_gradient is not None:
            self.head_gradient.addmm_(error.T, (hidden * weights).to(error.dtype))
        return (error @ self.cast) * weights, best

    def total(self) -> Tensor:
        linear = self.linear
        if self.head_gradient is not None:
            linear = linear + torch.dot(self.head.flatten(), self.head_gradient.flatten().float())
        return self.value + (linear - linear.detach())
