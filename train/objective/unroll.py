"""The training forward of a recurrent drafter: a chain starts at every anchor and runs on the drafter's own states."""

import torch
from torch import Tensor

from foredraft.data.packing import Packed
from foredraft.inference.speedups.fused_backward import fused_backward
from foredraft.models.drafter import Step, TrainableDrafter
from foredraft.train.objective.chain_attention import Chains, pad_chains
from foredraft.train.objective.depth_weights import Objective
from foredraft.train.objective.interface import BatchSums
from foredraft.train.objective.loss import Distillation
from foredraft.train.objective.loss_functions import FUSED_CROSS_ENTROPY, ChunkLoss

THINNED_DEPTH = 2


class Unroll(Distillation):
    """The `TrainingModel` of drafters that take one row a depth."""

    def __init__(
        self,
        drafter: TrainableDrafter,
        objective: Objective,
        teacher_head: Tensor,
        stride: int = 1,
        frequent: Tensor | None = None,
        loss: ChunkLoss = FUSED_CROSS_ENTROPY,
    ) -> None:
        """From `THINNED_DEPTH` on, only every `stride`-th chain goes on, and counts for those that do not."""
        super().__init__(drafter, teacher_head, frequent, loss)
        self.objective, self.stride = objective, stride

    def forward(self, packed: Packed) -> BatchSums:
        device, dtype = packed.taps.device, self.teacher_head.dtype
        chains = Chains(packed, len(self.drafter.stack.blocks))
        labels = self.columns[packed.labels]
        loss = self.head_loss(packed, labels)
        accepted = torch.ones(len(packed.anchors), 0, device=device)  # [chains, depths so far]
        weights = self.objective(accepted)
        passes = len(packed.anchors)

        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32), fused_backward(self.drafter):
            step = self._first_step(packed, chains)
            while True:
                rows = chains.anchors + chains.depth
                draftable = labels[rows] >= 0  # a token outside the draft vocabulary is a sure rejection
                teacher_rows = torch.searchsorted(packed.anchors, rows)
                agrees = loss.add(step.hidden[0], teacher_rows, weights * draftable).best & draftable
                accepted = torch.cat([accepted, agrees[:, None]], dim=1)
                if chains.depth == 0:
                    first_accepted = agrees.sum()

                weights = self._next_weights(chains, accepted, weights)
                living = weights.nonzero()[:, 0]
                if len(living) == 0:
                    return BatchSums(loss.total(), first_accepted, first_accepted.new_tensor(passes))
                passes += len(living)
                living, weights = pad_chains(living, weights[living])
                accepted = accepted[living]
                chains.deepen(living)
                step = self._next_step(chains, step.state.index_select(1, living), agrees[living])

    def _first_step(self, packed: Packed, chains: Chains) -> Step:
        # A prompt's rows only give keys and values, so a drafter without attention skips them.
        rows = slice(None) if self.drafter.stack.blocks else packed.anchors
        state = self.drafter.read(packed.taps[None, rows]).float()
        return self.drafter(packed.tokens[None, rows], state, chains)

    def _next_weights(self, chains: Chains, accepted: Tensor, weights: Tensor) -> Tensor:
        has_next_row = chains.packed.room[chains.anchors + chains.depth] > 0
        is_real = weights > 0  # not padding
        weights = self.objective(accepted) * has_next_row * is_real
        if chains.depth + 1 >= THINNED_DEPTH:
            weights *= (chains.anchors % self.stride == 0) * self.stride
        return weights

    def _next_step(self, chains: Chains, state: Tensor, agrees: Tensor) -> Step:
        """Every chain is fed the answer's token. Where the drafter would have drafted another, it forks."""
        tokens = chains.packed.tokens[None, chains.anchors + chains.depth]
        state = state.where(agrees[:, None], self.drafter.fork(tokens, state))
        return chains.run(self.drafter, tokens, state)
