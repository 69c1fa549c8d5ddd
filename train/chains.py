"""Attention for many chains at once. A chain sees its sample's depth-0 rows up to its anchor, and its own rows."""

from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from foredraft.data.packing import Packed

QUERIES = 512  # scores are made for this many rows at a time
KEPT_KEYS = 512  # with more keys than this they are made again in the backward pass: memory stays linear


class Chains:
    """The `Context` of training. Depth 0 runs every row; deeper, there is one row for each living chain."""

    def __init__(self, packed: Packed, layers: int) -> None:
        self.packed, self.anchors, self.depth = packed, packed.anchors, 0
        self.positions = packed.positions[None]
        self.layers = [_Layer(self, last=layer == layers - 1) for layer in range(layers)]

    def attention(self, layer: int, window: int | None) -> "_Layer":
        return self.layers[layer]

    def deepen(self, living: Tensor) -> None:
        """Go one depth on, with the chains that `living` lists."""
        self.anchors, self.depth = self.anchors[living], self.depth + 1
        self.positions = self.packed.positions[self.anchors][None] + self.depth
        for layer in self.layers:
            layer.own = [rows.index_select(0, living) for rows in layer.own]


@dataclass
class _Layer:
    chains: Chains
    last: bool
    samples: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # each one's keys and values at depth 0
    own: list[Tensor] = field(default_factory=list)  # keys and values [chains, kv_heads, depth, head_dim]

    def wanted(self, x: Tensor) -> Tensor:
        """Of the last layer's depth 0, the prompt's rows are needed only for their keys and values."""
        return x.index_select(1, self.chains.anchors) if self.last and self.chains.depth == 0 else x

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        chains, dtype = self.chains, v.dtype
        # On a CPU each new shape of a bfloat16 product costs more to set up than these small ones take.
        working = torch.float32 if v.is_cpu else dtype
        q, k, v = (x[0].to(working) for x in (self.wanted(q), k, v))
        q = q.unflatten(1, (k.shape[1], -1)) * q.shape[-1] ** -0.5  # [rows, kv_heads, group, head_dim]
        with torch.autocast(q.device.type, enabled=False):
            if chains.depth == 0:
                by_sample = (x.transpose(0, 1).split(chains.packed.lengths, dim=1) for x in (k, v))
                self.samples = list(zip(*by_sample, strict=True))
                rows = chains.anchors if self.last else torch.arange(len(q), device=q.device)
                mixed, _ = self._attend_to_samples(q, rows)
            else:
                mixed = self._attend_deeper(q, k[:, :, None], v[:, :, None])
        return mixed.flatten(1)[None].to(dtype)

    def _attend_deeper(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.own = [torch.cat(pair, dim=2) for pair in zip(self.own, (k, v), strict=True)] if self.own else [k, v]
        keys, values = (rows[:, :, None] for rows in self.own)
        mixed, mass = self._attend_to_samples(q, self.chains.anchors)
        # In the softmax, all the depth-0 rows together count as one key whose score is their log-mass.
        scores = torch.cat([mass, (q[..., None, :] * keys).sum(-1, dtype=mass.dtype)], dim=-1)
        shares = scores.softmax(-1).to(q.dtype)
        return shares[..., :1] * mixed + (shares[..., 1:, None] * values).sum(-2)

    def _attend_to_samples(self, q: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        packed = self.chains.packed
        ends = torch.searchsorted(rows, rows.new_tensor(list(accumulate(packed.lengths))))
        counts = ends.diff(prepend=ends.new_zeros(1)).tolist()
        parts = []
        for (k, v), queries, positions in zip(
            self.samples, q.split(counts), packed.positions[rows].split(counts), strict=True
        ):
            for chunk in zip(queries.split(QUERIES), positions.split(QUERIES), strict=True) if len(queries) else ():
                if k.shape[1] > KEPT_KEYS:
                    parts.append(checkpoint(_attend_up_to, *chunk, k, v, use_reentrant=False))
                else:
                    parts.append(_attend_up_to(*chunk, k, v))
        mixed, mass = zip(*parts, strict=True)
        return torch.cat(mixed), torch.cat(mass)


def _attend_up_to(q: Tensor, positions: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the log-sum-exp of the scores, for keys and values [kv_heads, keys, head_dim]."""
    rows, _, group, _ = q.shape
    later = torch.arange(k.shape[1], device=q.device) > positions.repeat_interleave(group)[:, None]
    bias = torch.zeros_like(later, dtype=q.dtype).masked_fill_(later, -torch.inf)
    scores = torch.baddbmm(bias, q.transpose(0, 1).flatten(1, 2), k.mT)
    shares = scores.log_softmax(-1, dtype=torch.float32)
    mass = scores[..., :1] - shares[..., :1]  # every row sees key 0
    mixed = shares.exp().to(v.dtype) @ v
    return mixed.unflatten(1, (rows, group)).transpose(0, 1), mass.unflatten(1, (rows, group)).transpose(0, 1)
