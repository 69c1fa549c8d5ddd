"""The `Target` that runs our fused layers against a preallocated KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from foredraft.inference.runtime.kv_cache import KVCache
from foredraft.models.layers import Context
from foredraft.models.targets.fused import FusedModel


class FusedTarget:
    def __init__(self, model: FusedModel) -> None:
        self.model: nn.Module = model
        self.cache = KVCache(model.stack)
        self.sizes, self.layers = model.stack.sizes, len(model.stack.blocks)
        self.dtype, self.device = self.cache.kv.dtype, self.cache.device
        self.devices = tuple(shard.device for shard in self.cache.shards)
        self.kv_bytes_per_token = 2 * self.layers * self.sizes.kv_heads * self.sizes.head_dim * self.dtype.itemsize
        self._head = model.head

    def reserve(self, rows: int, slots: int) -> None:
        self.cache.reserve(rows, slots)

    def release(self) -> None:
        self.cache.release()

    def arrange(self, requests: list[int]) -> None:
        self.cache.arrange(requests)

    def prefill(self, tokens: Tensor, taps: tuple[int, ...], first_row: int, start: int) -> tuple[Tensor, Tensor]:
        states, tapped = self.cache.fill(_Forward(self.model, taps, None), first_row, start, tokens)
        return states, tapped

    def share_prefix(self, length: int, rows: int) -> None:
        for kv in self.cache.parts:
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
            for kv in self.cache.parts:
                nodes = kv[:, row, :, :, length:]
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
