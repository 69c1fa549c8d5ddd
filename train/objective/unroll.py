"""The training forward: a chain starts at every anchor and runs on the drafter's own states."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from foredraft.data.packing import Packed
from foredraft.inference.speedups.fused_backward import fused_backward
from foredraft.models.drafter import Drafter
from foredraft.train.objective.chain_attention import Chains, padded
from foredraft.train.objective.depth_weights import Objective
from foredraft.train.objective.loss import HeadLoss, scored_columns

THINNED_DEPTH = 2


class Unrolled(NamedTuple):
    """Sums over the batch. Divide by its anchors."""

    loss: Tensor
    accepted: Tensor  # at depth 0
    passes: Tensor  # chains that were run, over all depths


class Unroll(nn.Module):
    teacher_head: Tensor
    columns: Tensor
    frequent: Tensor | None

    def __init__(
        self,
        drafter: Drafter,
        objective: Objective,
        teacher_head: Tensor,
        stride: int = 1,
        frequent: Tensor | None = None,
    ) -> None:
        """`teacher_head` holds the target's head for the draft vocabulary, in the dtype to compute in.

        From `THINNED_DEPTH` on, only every `stride`-th chain goes on, and counts for those that do not.
        Given the ids of `frequent` tokens, the loss runs over only those and the batch's own labels.
        """
        super().__init__()
        self.drafter, self.objective, self.stride = drafter, objective, stride
        self.register_buffer("teacher_head", teacher_head, persistent=False)
        self.register_buffer("columns", drafter.columns(), persistent=False)
        marked = None if frequent is None else torch.isin(drafter.vocabulary, frequent)
        self.register_buffer("frequent", None if marked is None or marked.all() else marked, persistent=False)

    def forward(self, packed: Packed) -> Unrolled:
        drafter, dtype = self.drafter, self.teacher_head.dtype
        autocast = torch.autocast(packed.taps.device.type, dtype, enabled=dtype != torch.float32)
        chains = Chains(packed, len(drafter.stack.blocks))
        labels = self.columns[packed.labels]
        scored = slice(None) if self.frequent is None else scored_columns(self.frequent, labels[packed.anchors])
        loss = HeadLoss(drafter.head.weight[scored], self.teacher_head[scored], packed.teacher[packed.anchors])
        accepted = torch.ones(len(packed.anchors), 0, device=packed.taps.device)
        weights, passes = self.objective(accepted), len(accepted)

        with autocast, fused_backward(drafter):
            needed = slice(None) if drafter.stack.blocks else packed.anchors  # the others only give keys and values
            step = drafter(packed.tokens[None, needed], drafter.read(packed.taps[None, needed]).float(), chains)
            while True:
                rows = chains.anchors + chains.depth
                known = labels[rows] >= 0  # a token outside the draft vocabulary is a sure rejection
                agrees = loss.add(step.hidden[0], torch.searchsorted(packed.anchors, rows), weights * known) & known
                accepted = torch.cat([accepted, agrees[:, None]], dim=1)
                if chains.depth == 0:
                    first = agrees.sum()

                weights = self.objective(accepted) * (packed.room[rows] > 0) * (weights > 0)
                if chains.depth + 1 >= THINNED_DEPTH:
                    weights *= (chains.anchors % self.stride == 0) * self.stride
                living = weights.nonzero()[:, 0]
                if len(living) == 0:
                    return Unrolled(loss.total(), first, first.new_tensor(passes))
                passes += len(living)
                living, weights = padded(living, weights[living])
                chains.deepen(living)
                accepted = accepted[living]
                tokens, state = packed.tokens[rows[living] + 1][None], step.state.index_select(1, living)
                step = chains.run(drafter, tokens, state.where(agrees[living, None], drafter.fork(tokens, state)))
