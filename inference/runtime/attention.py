"""Attention against a preallocated cache. A prompt, a chain, a tree and a fan of branches differ in one mask."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.models.layers import Sizes


class CachedAttention(NamedTuple):
    kv: Tensor  # [batch, 2, kv_heads, capacity, head_dim]
    slots: Tensor  # [batch, rows]: where the new rows are stored
    bias: Tensor  # [batch, rows, heads that share keys, span]

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, rows, kv_heads, _ = k.shape
        requests = torch.arange(batch, device=q.device)[:, None]
        self.kv[requests, :, :, self.slots] = torch.stack([k, v], dim=2)
        keys, values = self.kv[:, :, :, : self.bias.shape[-1]].unbind(1)
        # Heads that share keys go in as rows, so that the cache is read once: a third of the time of `enable_gqa`.
        folded = q.unflatten(2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)
        output = self.mix(folded, keys, values, self.bias.flatten(1, 2)[:, None])
        return output.unflatten(2, (rows, -1)).transpose(1, 2).flatten(2)

    def mix(self, q: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, keys, values, bias)

    def wanted(self, x: Tensor) -> Tensor:
        return x


class ProductAttention(CachedAttention):
    """The same as two plain products. The scores are rounded to the model's dtype in between."""

    def mix(self, q: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        scores = (q @ keys.mT).float() * q.shape[-1] ** -0.5 + bias
        return scores.softmax(-1).to(q.dtype) @ values


class CacheContext:
    """New rows behind each request's `lengths` settled slots, at `positions` [batch, rows] in their texts.

    The slots after the settled ones are the tail, and the new rows take the last of them. Each row sees all that
    is settled, and of the tail what `tree_mask` [batch, rows, tail] allows. Slots from `span` on are never read.
    """

    def __init__(
        self, sizes: Sizes, kv: Tensor, span: int, lengths: Tensor, positions: Tensor, tree_mask: Tensor
    ) -> None:
        batch, rows, tail = tree_mask.shape
        group = sizes.heads // sizes.kv_heads
        last_settled = lengths[:, None] - 1
        # The bias has only tail + 2 distinct columns: one for all settled slots, the tail's, and one for all beyond.
        columns = kv.new_full((batch, rows, group, tail + 2), -torch.inf)
        columns[..., 0].zero_()
        columns[..., 1:-1].masked_fill_(tree_mask[:, :, None], 0)
        column_of_slot = (torch.arange(span, device=kv.device) - last_settled).clamp_(0, tail + 1)
        bias = columns.gather(3, column_of_slot[:, None, None].expand(-1, rows, group, -1))
        self.biases: dict[int | None, Tensor] = {None: bias}  # by sliding window
        self.slots = last_settled + torch.arange(tail - rows + 1, tail + 1, device=kv.device)
        self.positions = positions
        self.layers = kv.unbind(0)

    def attention(self, layer: int, window: int | None) -> CachedAttention:
        if window is not None and window not in self.biases:
            # The slots that a row sees hold consecutive positions, so counting them finds the window's start.
            visible_so_far = (self.biases[None] == 0).cumsum(-1)
            before_window = visible_so_far <= self.positions[..., None, None] + 1 - window
            self.biases[window] = self.biases[None].masked_fill(before_window, -torch.inf)
        return CachedAttention(self.layers[layer], self.slots, self.biases[window])
