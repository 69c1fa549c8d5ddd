"""Attention to the depth-0 rows of a query's own sample, up to a given row.

Keys and values are [rows, kv_heads, head_dim], and scaled queries [queries, kv_heads, group, head_dim]. Beside the
result comes its mass, the log-sum-exp of the scores, by which it can be joined with attention to other rows.
"""

from collections.abc import Callable
from functools import cache
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

from foredraft.data.packing import Packed

QUERIES = 512  # scores are made for this many rows at a time
KEPT_KEYS = 512  # with more keys than this they are made again in the backward pass: memory stays linear
BLOCK = 128


class PlainPrefix:
    """Sample by sample, in operations that every device has."""

    def __init__(self, packed: Packed, k: Tensor, v: Tensor) -> None:
        self.positions = packed.positions
        self.ends = packed.positions.new_tensor([0, *accumulate(packed.lengths)])
        self.keys, self.values = (x.transpose(0, 1).split(packed.lengths, dim=1) for x in (k, v))

    def __call__(self, q: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        counts, parts = torch.searchsorted(rows, self.ends).diff().tolist(), []
        samples = zip(q.split(counts), self.positions[rows].split(counts), self.keys, self.values, strict=True)
        for queries, positions, k, v in samples:
            for chunk in zip(queries.split(QUERIES), positions.split(QUERIES), strict=True) if len(queries) else ():
                if k.shape[1] > KEPT_KEYS:
                    parts.append(checkpoint(_attend_up_to, *chunk, k, v, use_reentrant=False))
                else:
                    parts.append(_attend_up_to(*chunk, k, v))
        mixed, mass = zip(*parts, strict=True)
        return torch.cat(mixed), torch.cat(mass)


def _attend_up_to(q: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    rows, _, group, _ = q.shape
    later = torch.arange(k.shape[1], device=q.device) > positions.repeat_interleave(group)[:, None]
    bias = torch.zeros_like(later, dtype=q.dtype).masked_fill_(later, -torch.inf)
    scores = torch.baddbmm(bias, q.transpose(0, 1).flatten(1, 2), k.mT)
    shares = scores.log_softmax(-1, dtype=torch.float32)
    mass = scores[..., :1] - shares[..., :1]  # every row sees key 0
    mixed = shares.exp().to(v.dtype) @ v
    return mixed.unflatten(1, (rows, group)).transpose(0, 1), mass.unflatten(1, (rows, group)).transpose(0, 1)


def flex_suits(q: Tensor) -> bool:
    """FlexAttention has a backward pass only on CUDA, and its tiles are made for half precision and real heads."""
    return q.is_cuda and q.dtype == torch.bfloat16 and q.shape[-1] >= 64


@cache
def fused(function: Callable) -> Callable:
    return torch.compile(function, dynamic=True, options={"online_softmax": False})  # it would only warn


class FlexPrefix:
    """All samples in one kernel. Rows are padded to two blocks or more, so that one compilation fits all batches."""

    def __init__(self, packed: Packed, k: Tensor, v: Tensor) -> None:
        self.positions = packed.positions
        self.keys, self.values = _heads_first(k), _heads_first(v)

    def __call__(self, q: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        queries = _heads_first(q.flatten(1, 2))
        last = torch.cat([rows, rows[-1:].expand(queries.shape[2] - len(rows))])
        first = last - self.positions[last]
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
        mixed, mass = (x[0].transpose(0, 1)[: len(q)].unflatten(1, q.shape[1:3]) for x in (mixed, extra.lse))
        return mixed, mass[..., None]


def _heads_first(x: Tensor) -> Tensor:
    padding = max(-len(x) % BLOCK, 2 * BLOCK - len(x))
    return F.pad(x, (0, 0, 0, 0, 0, padding)).transpose(0, 1)[None]
