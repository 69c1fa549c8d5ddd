"""Attention to a run of depth-0 rows, from a query's `first` to its `last`. Both ascend.

Keys and values are [rows, kv_heads, head_dim], and scaled queries [queries, kv_heads, group, head_dim]. Beside the
result comes its mass, the log-sum-exp of the scores, by which it can be joined with attention to other rows.
"""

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

SCORES = 2**20  # a head's are made this many at a time, and again in the backward pass: memory stays linear
QUERIES = 256  # at most, so that early ones skip late keys
BLOCK = 128


class PlainPrefix:
    """Sample by sample, in operations that every device has."""

    def __init__(self, packed: Packed, k: Tensor, v: Tensor) -> None:
        self.starts = [0, *accumulate(packed.lengths)]
        self.queries = min(QUERIES, -(-SCORES // max(packed.lengths)))
        self.keys, self.values = k.transpose(0, 1).contiguous(), v.transpose(0, 1).contiguous()

    def __call__(self, q: Tensor, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        runs, group, tiles = torch.stack([first, last]), q.shape[2], []
        lowest, highest = runs.tolist()
        for start, end in pairwise(bisect_left(highest, row) for row in self.starts):
            for low, high in pairwise([*range(start, end, self.queries), end]):
                tiles.append((slice(low * group, high * group), slice(lowest[low], highest[high - 1] + 1)))
        folded = q.transpose(0, 1).flatten(1, 2)
        results = _Tiled.apply(folded, self.keys, self.values, runs.repeat_interleave(group, 1)[..., None], tiles)
        mixed, lse = (x.unflatten(1, (len(q), group)).transpose(0, 1) for x in results)
        return mixed, lse


class _Tiled(torch.autograd.Function):
    """Inputs are [kv_heads, rows, head_dim]. A tile is a run of queries, and the run of keys that they may see."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, runs: Tensor, tiles: list) -> tuple[Tensor, Tensor]:
        mixed, lse = q.new_empty(*q.shape[:2], v.shape[2]), q.new_empty(*q.shape[:2], 1, dtype=torch.float32)
        for queries, keys in tiles:
            scores = _scores(q, k, runs, queries, keys)
            shares = scores.log_softmax(-1)
            lse[:, queries] = scores.amax(-1, keepdim=True) - shares.amax(-1, keepdim=True)
            mixed[:, queries] = shares.exp_().to(v.dtype) @ v[:, keys]
        ctx.save_for_backward(q, k, v, runs, mixed, lse)
        ctx.tiles = tiles
        return mixed, lse

    @staticmethod
    def backward(ctx: Any, of_mixed: Tensor, of_mass: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        q, k, v, runs, mixed, lse = ctx.saved_tensors
        of_q = torch.empty_like(q)
        # An early key's gradient is a sum over all the tiles of its sample, too many for bfloat16.
        of_k, of_v = torch.zeros_like(k, dtype=torch.float32), torch.zeros_like(v, dtype=torch.float32)
        shift = (of_mass - (of_mixed * mixed).sum(-1, keepdim=True, dtype=torch.float32)).to(q.dtype)
        for queries, keys in ctx.tiles:
            shares = _scores(q, k, runs, queries, keys).sub_(lse[:, queries]).exp_().to(q.dtype)
            of_scores = torch.baddbmm(shift[:, queries], of_mixed[:, queries], v[:, keys].mT).mul_(shares)
            of_q[:, queries] = of_scores @ k[:, keys]
            of_k[:, keys].add_(of_scores.mT @ q[:, queries])
            of_v[:, keys].add_(shares.mT @ of_mixed[:, queries])
        return of_q, of_k.to(k.dtype), of_v.to(v.dtype), None, None


def _scores(q: Tensor, k: Tensor, runs: Tensor, queries: slice, keys: slice) -> Tensor:
    rows, (first, last) = torch.arange(keys.start, keys.stop, device=q.device), runs[:, queries]
    unseen = (rows < first) | (rows > last)
    bias = torch.zeros_like(unseen, dtype=q.dtype).masked_fill_(unseen, -torch.inf)
    return torch.baddbmm(bias, q[:, queries], k[:, keys].mT).float()


def flex_suits(q: Tensor) -> bool:
    """FlexAttention has a backward pass only on CUDA, and its tiles are made for half precision and real heads."""
    return q.is_cuda and q.dtype == torch.bfloat16 and q.shape[-1] >= 64


@cache
def fused(function: Callable) -> Callable:
    return torch.compile(function, dynamic=True, options={"online_softmax": False})  # it would only warn


class FlexPrefix:
    """All samples in one kernel. Rows are padded to two blocks or more, so that one compilation fits all batches."""

    def __init__(self, packed: Packed, k: Tensor, v: Tensor) -> None:
        self.keys, self.values = _heads_first(k), _heads_first(v)

    def __call__(self, q: Tensor, first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        queries = _heads_first(q.flatten(1, 2))
        first, last = (torch.cat([rows, rows[-1:].expand(queries.shape[2] - len(q))]) for rows in (first, last))
        # Rows ascend, so a block of queries sees one run of blocks of keys.
        lowest, highest = first[::BLOCK] // BLOCK, last[BLOCK - 1 :: BLOCK] // BLOCK
        blocks = self.keys.shape[2] // BLOCK
        mask = BlockMask.from_kv_blocks(
            (highest - lowest + 1).int()[None, None],
            ((lowest[:, None] + torch.arange(blocks, device=q.device)) % blocks).int()[None, None],
            BLOCK_SIZE=BLOCK,
            mask_mod=lambda _, __, query, key: (first[query] <= key) & (key <= last[query]),
        )
        mixed, extra = fused(flex_attention)(
            queries,
            self.keys,
            self.values,
            block_mask=mask,
            scale=1.0,
            enable_gqa=True,
            return_aux=AuxRequest(lse=True),
        )
        mixed, lse = (x[0].transpose(0, 1)[: len(q)].unflatten(1, q.shape[1:3]) for x in (mixed, extra.lse))
        return mixed, lse[..., None]


def _heads_first(x: Tensor) -> Tensor:
    padding = max(-len(x) % BLOCK, 2 * BLOCK - len(x))
    return F.pad(x, (0, 0, 0, 0, 0, padding)).transpose(0, 1)[None]
