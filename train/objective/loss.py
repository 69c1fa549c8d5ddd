"""Head and loss in one, a chunk at a time, so that no depth keeps its logits."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foredraft.data.packing import Packed
from foredraft.inference.sampling import argmax
from foredraft.models.drafter import TrainableDrafter
from foredraft.models.targets.architecture import LogitTransform
from foredraft.train.objective.loss_functions import FUSED_CROSS_ENTROPY, ChunkLoss

CHUNK_LOGITS = {"cpu": 2**22}  # about what its cache holds
LARGE_CHUNK_LOGITS = 2**25
COLUMNS_GRANULE = 256
NO_TRANSFORM = LogitTransform()


def scored_columns(frequent: Tensor, labels: Tensor) -> Tensor:
    """The head's columns that a batch's loss runs over: those that the mask `frequent` marks, and its `labels`.

    Further ones round their number up, so that few shapes occur. A label of -1 has no column.
    """
    chosen = frequent.index_fill(0, labels[labels >= 0], True)
    missing = -chosen.sum() % COLUMNS_GRANULE
    padding = (~chosen).cumsum(0) <= missing
    return (chosen | padding).nonzero()[:, 0]


class Distillation(nn.Module):
    """The base of each `TrainingModel`: a drafter that learns the distribution of the target's head."""

    teacher_head: Tensor
    columns: Tensor
    frequent: Tensor | None

    def __init__(
        self, drafter: TrainableDrafter, teacher_head: Tensor, frequent: Tensor | None, loss: ChunkLoss
    ) -> None:
        """`teacher_head` holds the target's head for the draft vocabulary, in the dtype to compute in.

        Given the ids of `frequent` tokens, the loss runs over only those and the batch's own labels.
        """
        super().__init__()
        self.drafter, self.loss = drafter, loss
        self.transform = drafter.source.logit_transform.select(drafter.vocabulary)
        self.register_buffer("teacher_head", teacher_head, persistent=False)
        self.register_buffer("columns", drafter.columns(), persistent=False)
        mask = None if frequent is None else torch.isin(drafter.vocabulary, frequent)
        self.register_buffer("frequent", None if mask is None or mask.all() else mask, persistent=False)

    def head_loss(self, packed: Packed, labels: Tensor, *further_heads: Tensor) -> "HeadLoss":
        """`labels` are the columns of the batch's. The loss's positions count the batch's anchors."""
        scored = slice(None) if self.frequent is None else scored_columns(self.frequent, labels[packed.anchors])
        heads = [head[scored] for head in (self.drafter.head.weight, *further_heads)]
        transform = self.transform.select(scored)
        return HeadLoss(heads, self.teacher_head[scored], packed.teacher[packed.anchors], self.loss, transform)


class Agreement(NamedTuple):
    """Of each row with the teacher."""

    best: Tensor  # whether both have the same likeliest token
    overlap: Tensor  # the probability that both distributions share, if the loss works that out. If not, `best`


class HeadLoss:
    """Sums over any number of `add` calls. Each computes its gradients at once, and `total` attaches them."""

    def __init__(
        self,
        heads: list[Tensor],
        teacher_head: Tensor,
        teacher: Tensor,
        loss: ChunkLoss = FUSED_CROSS_ENTROPY,
        transform: LogitTransform = NO_TRANSFORM,
    ) -> None:
        """All heads are [columns, width]. Products are in the dtype of the teacher's head, the rest in float32.

        The logits of the drafter's `heads` add up, and a row holds their inputs side by side.
        Every depth learns from the same positions, so their soft labels are made once, from the states `teacher`.
        Only the teacher's logits go through `transform`: no runtime applies it to a drafter's.
        """
        self.loss, self.dtype = loss, teacher_head.dtype
        head, self.heads = heads[0], heads
        self.cast_head = (torch.cat(heads, dim=1) if len(heads) > 1 else head).detach().to(self.dtype)
        self.grad_heads = [
            torch.zeros_like(each, dtype=torch.float32) if each.requires_grad else None for each in heads
        ]
        self.value = torch.zeros((), device=head.device)
        self.surrogate = torch.zeros((), device=head.device)  # has the loss's gradient, but a value of zero
        self.chunk_size = CHUNK_LOGITS.get(head.device.type, LARGE_CHUNK_LOGITS)
        self.chunk_rows = max(1, self.chunk_size // len(head))
        self.soft_labels = teacher_head.new_empty(len(teacher), len(head))
        for states, chunk in zip(teacher.split(self.chunk_rows), self.soft_labels.split(self.chunk_rows), strict=True):
            chunk.copy_(loss.soft_labels(transform(states.to(self.dtype) @ teacher_head.T)))
        self.teacher_best = argmax(self.soft_labels)

    def add(self, hidden: Tensor, positions: Tensor, weights: Tensor) -> Agreement:
        """Rows [rows, hidden] learn from `teacher[positions]`."""
        with torch.no_grad():
            chunks = [part.split(self.chunk_rows) for part in (hidden.to(self.dtype), positions, weights[:, None])]
            grad_hidden, best, overlap = map(torch.cat, zip(*map(self._add_chunk, *chunks), strict=True))
        self.surrogate = self.surrogate + _InjectGradient.apply(hidden, grad_hidden)
        return Agreement(best, overlap)

    def _add_chunk(self, hidden: Tensor, positions: Tensor, weights: Tensor) -> tuple[Tensor, ...]:
        """Returns the gradient of `hidden`, and the parts of an `Agreement`."""
        losses, grad_logits, best, overlap = self.loss.row_losses(
            hidden @ self.cast_head.T, self.soft_labels.index_select(0, positions)
        )
        self.value += (losses[:, None] * weights).sum()
        grad_logits = grad_logits.to(self.dtype)  # rounded only now: it is a difference of near-equal probabilities
        inputs = hidden.split([head.shape[1] for head in self.heads], dim=1)
        for grad_head, head_input in zip(self.grad_heads, inputs, strict=True):
            if grad_head is not None:
                self._add_product(grad_head, grad_logits.T, (head_input * weights).to(self.dtype))
        grad_hidden = (grad_logits @ self.cast_head).mul_(weights)
        agrees = best == self.teacher_best[positions]
        return grad_hidden, agrees, agrees.float() if overlap is None else overlap

    def _add_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total` is in float32, because a bfloat16 sum stops growing after a few hundred terms."""
        if left.dtype == total.dtype:
            total.addmm_(left, right)
            return
        rows = max(1, self.chunk_size // total.shape[1])  # or the product would be as large as the head
        for total_part, left_part in zip(total.split(rows), left.split(rows), strict=True):
            total_part.add_(left_part @ right)

    def take_surrogate(self) -> Tensor:
        """For a backward pass of the rows added so far, which `total` then leaves out."""
        surrogate, self.surrogate = self.surrogate, self.surrogate.detach()
        return surrogate

    def total(self) -> Tensor:
        value = self.value + self.surrogate
        for head, grad_head in zip(self.heads, self.grad_heads, strict=True):
            if grad_head is not None:
                value = value + _InjectGradient.apply(head, grad_head)
        return value


class EarlyGradients:
    """For backward passes within a forward pass. They end at stand-ins, so DDP, FSDP and DeepSpeed see none of them."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def stand_in(self, tensor: Tensor) -> Tensor:
        stand_in = tensor.detach().requires_grad_(tensor.requires_grad)
        self.pairs.append((tensor, stand_in))
        return stand_in

    def attach(self) -> Tensor | int:
        """Zero, but its gradient for each tensor is what the stand-in has gathered."""
        return sum(_InjectGradient.apply(tensor, each.grad) for tensor, each in self.pairs if each.grad is not None)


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
