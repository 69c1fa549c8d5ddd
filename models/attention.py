"""Attention against a preallocated cache. A prompt, a chain, a tree and a fan of branches differ in one mask."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.models.layers import Sizes


class CachedAttention(NamedTuple):
    kv: Tensor  # [batch, 2, kv_heads, capacity, head_dim]
    slots: Tensor  # [batch, rows]: where the new rows are stored
    bias: Tensor  # [batch, 1, rows * group, span]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, rows, kv_heads, _ = k.shape
        requests = torch.arange(batch, device=q.device)[:, None]
        self.kv[requests, :, :, self.slots] = torch.stack([k, v], dim=2)
        keys, values = self.kv[:, :, :, : self.bias.shape[-1]].unbind(1)
        # Heads that share keys go in as rows, so that the cache is read once: a third of the time of `enable_gqa`.
        folded = q.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)
        return self.mix(folded, keys, values).unflatten(2, (rows, -1)).transpose(1, 2).flatten(2)

    def mix(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, keys, values, self.bias)

    def wanted(self, x: Tensor) -> Tensor:
        return x


class ProductAttention(CachedAttention):
    """The same as two plain products. The scores are rounded to the model's dtype in between."""

    def mix(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        scores = (q @ keys.mT).float() * q.shape[-1] ** -0.5 + self.bias
        return scores.softmax(-1).to(q.dtype) @ values


class CacheContext:
    """New rows behind each request's `lengths` settled slots.

    The slots after the settled ones are the tail, and the new rows take the last of them. Each row sees all that
    is settled, and of the tail what `sight` [batch, rows, tail] allows. Slots from `span` on are never read.
    """

    def __init__(self, sizes: Sizes, kv: Tensor, span: int, lengths: Tensor, sight: Tensor) -> None:
        batch, rows, tail = sight.shape
        columns = torch.arange(span, device=kv.device)
        places = (columns - lengths[:, None] + 1).clamp(0, tail + 1)
        padded = F.pad(F.pad(sight, (1, 0), value=True), (0, 1))
        self.visible = padded.gather(2, places[:, None].expand(batch, rows, span))
        self.slots = lengths[:, None] + columns[tail - rows : tail]
        self.positions = (lengths - 1)[:, None] + sight.sum(-1)
        self.layers = kv.unbind(0)
        self.group = sizes.heads // sizes.kv_heads
        self.biases: dict[int | None, Tensor] = {}

    def attention(self, layer: int, window: int | None) -> CachedAttention:
        kv = self.layers[layer]
        if window not in self.biases:
            visible = self.visible
            if window is not None:  # a row sees just its ancestors, in order: their count gives their positions
                visible = visible & (visible.cumsum(-1) > self.positions[..., None] + 1 - window)
            bias = torch.full_like(visible, -torch.inf, dtype=kv.dtype).masked_fill_(visible, 0)
            self.biases[window] = bias.repeat_interleave(self.group, dim=1)[:, None]
        return CachedAttention(kv, self.slots, self.biases[window])
