"""The `Target` that runs our fused layers against a preallocated KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from foredraft.inference.runtime.kv_cache import KVCache
from foredraft.models.layers import Context
from foredraft.models.targets.fused import FusedModel


class FusedTarget:
    path = "fused"
    trees = True

    def __init__(self, model: FusedModel) -> None:
        self.model: nn.Module = model
        self.cache = KVCache(model.stack)
        self.sizes, self.layers = model.stack.sizes, len(model.stack.blocks)
        self.dtype, self.device = self.cache.kv.dtype, self.cache.device
        self.devices: tuple[torch.device, ...] = (self.device,)
        self.kv_bytes_per_token = 2 * self.layers * self.sizes.kv_heads * self.sizes.head_dim * self.dtype.itemsize
        self._head = model.head

    def close(self) -> None:
        """It holds only memory."""

    def reserve(self, rows: int, slots: int) -> None:
        self.cache.reserve(rows, slots)

    def release(self) -> None:
        self.cache.release()

    def arrange(self, requests: list[int], longest: int | None = None) -> None:
        self.cache.arrange(requests, longest)

    def prefill(
        self, tokens: Tensor, taps: tuple[int, ...], first_row: int, start: int, lengths: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        states, tapped = self.cache.fill(_Forward(self.model, taps, None), first_row, start, tokens)
        return states, tapped

    def share_prefix(self, length: int, rows: int) -> None:
        kv = self.cache.kv
        kv[:, 1:rows, :, :, :length] = kv[:, :1, :, :, :length]

    def logits(self, states: Tensor) -> Tensor:
        return self._head(states)

    def score(
        self, tokens: Tensor, positions: Tensor, tree_mask: Tensor, lengths: list[int], taps: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        view = self.cache.view(lengths)
        logits, tapped = view.run(_Forward(self.model, taps, self._head), positions, tree_mask, tokens)
        return logits, tapped

    def roll_back(self, row: int, length: int, accepted: Sequence[int]) -> None:
        """Rejected nodes are simply overwritten later. Only a tree's path has gaps to close."""
        if accepted[-1] >= len(accepted):
            nodes = self.cache.kv[:, row, :, :, length:]
            nodes[..., : len(accepted), :] = nodes[..., accepted, :]


@dataclass(frozen=True)
class _Forward:
    """Hashable, so that it can key CUDA graphs."""

    model: nn.Module
    taps: tuple[int, ...]
    head: nn.Module | None

    def __call__(self, context: Context, tokens: Tensor) -> tuple[Tensor, Tensor]:
        states, taps = self.model(tokens, context, self.taps)
        return states if self.head is None else self.head(states), taps
