"""Attention to a run of depth-0 rows, from a query's `first` to its `last`, which ascends.

Keys and values are [rows, kv_heads, head_dim], and scaled queries [queries, kv_heads, group, head_dim]. Beside the
output comes its LSE, the log-sum-exp of the scores, by which it can be merged with attention to other rows.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from foredraft.data.packing import Packed

SCORES = 2**20  # of one head in a tile. The backward pass recomputes them, so memory stays linear
QUERIES = 256  # the most in a tile, so that early queries skip late keys
BLOCK = 128


class PlainPrefix:
    """Sample by sample, in operations that every device has."""

    def __init__(self, packed: Packed, k: Tensor, v: Tensor) -> None:
        self.starts = [0, *accumulate(packed.lengths)]
        self.tile_queries = min(QUERIES, math.ceil(SCORES / max(packed.lengths)))
        self.keys, self.values = k.transpose(0, 1).contiguous(), v.transpose(0, 1).contiguous()

    def __call__(self, q: Tensor, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        bounds, group = torch.stack([first, last]), q.shape[2]
        first_keys, last_keys = bounds.tolist()
        sample_starts = [bisect_left(last_keys, row) for row in self.starts]  # among the queries
        tiles = []
        for sample_start, sample_end in pairwise(sample_starts):
            for start in range(sample_start, sample_end, self.tile_queries):
                end = min(start + self.tile_queries, sample_end)
                keys = slice(min(first_keys[start:end]), last_keys[end - 1] + 1)
                tiles.append((slice(start * group, end * group), keys))
        # The query heads of one KV head become further rows.
        folded = q.transpose(0, 1).flatten(1, 2)
        bounds = bounds.repeat_interleave(group, 1)[..., None]
        results = _Tiled.apply(folded, self.keys, self.values, bounds, tiles)
        output, lse = (x.unflatten(1, (len(q), group)).transpose(0, 1) for x in results)
        return output, lse


class _Tiled(torch.autograd.Function):
    """Inputs are [kv_heads, rows, head_dim]. A tile is a run of queries, and the run of keys that they may see."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, tiles: list) -> tuple[Tensor, Tensor]:
        output = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(*q.shape[:2], 1, dtype=torch.float32)
        for queries, keys in tiles:
            scores = _scores(q, k, bounds, queries, keys)
            log_probs = scores.log_softmax(-1)
            lse[:, queries] = scores.amax(-1, keepdim=True) - log_probs.amax(-1, keepdim=True)
            output[:, queries] = log_probs.exp_().to(v.dtype) @ v[:, keys]
        ctx.save_for_backward(q, k, v, bounds, output, lse)
        ctx.tiles = tiles
        return output, lse

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_lse: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        q, k, v, bounds, output, lse = ctx.saved_tensors
        grad_q = torch.empty_like(q)
        # An early key's gradient is a sum over all the tiles of its sample, too many for bfloat16.
        grad_k, grad_v = torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32)
        delta = (grad_output * output).sum(-1, keepdim=True, dtype=torch.float32)  # as in FlashAttention
        shift = (grad_lse - delta).to(q.dtype)
        for queries, keys in ctx.tiles:
            probs = _scores(q, k, bounds, queries, keys).sub_(lse[:, queries]).exp_().to(q.dtype)
            grad_scores = torch.baddbmm(shift[:, queries], grad_output[:, queries], v[:, keys].mT).mul_(probs)
            grad_q[:, queries] = grad_scores @ k[:, keys]
            grad_k[:, keys].add_(grad_scores.mT @ q[:, queries])
            grad_v[:, keys].add_(probs.mT @ grad_output[:, queries])
        return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype), None, None


def _scores(q: Tensor, k: Tensor, bounds: Tensor, queries: slice, keys: slice) -> Tensor:
    rows = torch.arange(keys.start, keys.stop, device=q.device)
    first, last = bounds[:, queries]
    masked = (rows < first) | (rows > last)
    bias = torch.zeros_like(masked, dtype=q.dtype).masked_fill_(masked, -torch.inf)
    return torch.baddbmm(bias, q[:, queries], k[:, keys].mT).float()


def flex_suits(q: Tensor) -> bool:
    """FlexAttention has a backward pass only on CUDA, and its tiles are made for half precision and real heads."""
    return q.is_cuda and q.dtype == torch.bfloat16 and q.shape[-1] >= 64


@cache
def compiled(function: Callable) -> Callable:
    return torch.compile(function, dynamic=True, options={"online_softmax": False})  # it would only warn


class FlexPrefix:
    """All samples in one kernel. Rows are padded to two blocks or more, so that one compilation fits all batches."""

    def __init__(self, packed: Packed, k: Tensor, v: Tensor) -> None:
        self.keys, self.values = _heads_first(k), _heads_first(v)

    def __call__(self, q: Tensor, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        queries = _heads_first(q.flatten(1, 2))
        padding = queries.shape[2] - len(q)
        first, last = (torch.cat([rows, rows[-1:].expand(padding)]) for rows in (first, last))
        # Rows ascend, so a block of queries sees one run of blocks of keys.
        first_block, last_block = first.view(-1, BLOCK).amin(1) // BLOCK, last[BLOCK - 1 :: BLOCK] // BLOCK
        blocks = self.keys.shape[2] // BLOCK
        kv_num_blocks = last_block - first_block + 1
        kv_indices = (first_block[:, None] + torch.arange(blocks, device=q.device)) % blocks
        mask = BlockMask.from_kv_blocks(
            kv_num_blocks.int()[None, None],
            kv_indices.int()[None, None],
            BLOCK_SIZE=BLOCK,
            mask_mod=lambda _, __, query, key: (first[query] <= key) & (key <= last[query]),
        )
        output, aux = compiled(flex_attention)(
            queries,
            self.keys,
            self.values,
            block_mask=mask,
            scale=1.0,
            enable_gqa=True,
            return_aux=AuxRequest(lse=True),
        )
        output, lse = (x[0].transpose(0, 1)[: len(q)].unflatten(1, q.shape[1:3]) for x in (output, aux.lse))
        return output, lse[..., None]


def _heads_first(x: Tensor) -> Tensor:
    padding = max(-len(x) % BLOCK, 2 * BLOCK - len(x))
    return F.pad(x, (0, 0, 0, 0, 0, padding)).transpose(0, 1)[None]
