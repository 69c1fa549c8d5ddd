"""Attention for many chains at once. A chain sees its sample's depth-0 rows up to its anchor, and its own rows."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from foredraft.data.packing import Packed
from foredraft.inference.speedups.fused_backward import fused_backward
from foredraft.models.drafter import Drafter, Step
from foredraft.train.objective.prefix_attention import FlexPrefix, PlainPrefix, flex_suits, fused

GRANULE = 16
KEPT_PASSES = 4.5  # for each anchor. Later ones run again in the backward pass, so that depth costs little memory


def padded(living: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Add copies of the last chain, of no weight. A CPU builds a kernel for each new shape of a bfloat16 product."""
    extra = -len(living) % GRANULE if living.is_cpu else 0
    return torch.cat([living, living[-1:].expand(extra)]), F.pad(weights, (0, extra))


class Chains:
    """The `Context` of training. Depth 0 runs every row; deeper, there is one row for each living chain."""

    def __init__(self, packed: Packed, layers: int) -> None:
        self.packed, self.anchors, self.depth = packed, packed.anchors, 0
        self.positions, self.passes = packed.positions[None], len(packed.anchors)
        # How many rows of the same sample come before each. Positions do not say: they may have gaps.
        self.earlier = torch.cat([torch.arange(rows) for rows in packed.lengths]).to(packed.positions.device)
        # Weakly, or a step's keys and values would stay until the next garbage collection.
        self.layers = [_Layer(weakref.proxy(self), last=layer == layers - 1) for layer in range(layers)]

    def attention(self, layer: int, window: int | None) -> "_Layer":
        self.layers[layer].window = window
        return self.layers[layer]

    def deepen(self, living: Tensor) -> None:
        """Go one depth on, with the chains that `living` lists."""
        self.anchors, self.depth = self.anchors[living], self.depth + 1
        self.positions = self.packed.positions[self.anchors][None] + self.depth
        self.passes += len(living)
        for layer in self.layers:
            layer.own = [rows.index_select(0, living) for rows in layer.own]

    def run(self, drafter: Drafter, tokens: Tensor, state: Tensor) -> Step:
        if self.passes <= KEPT_PASSES * len(self.packed.anchors):
            return drafter(tokens, state, self)
        standing, owns = (self.anchors, self.depth, self.positions), [layer.own for layer in self.layers]

        def from_here(*inputs: Tensor) -> Step:
            self.anchors, self.depth, self.positions = standing
            for layer, own in zip(self.layers, owns, strict=True):
                layer.own = own
            return drafter(*inputs, self)

        contexts = nullcontext(), fused_backward(drafter)
        return checkpoint(from_here, tokens, state, use_reentrant=False, context_fn=lambda: contexts)


@dataclass
class _Layer:
    chains: Chains
    last: bool
    window: int | None = None
    prefix: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = field(init=False)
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
                self.prefix = (FlexPrefix if flex_suits(q) else PlainPrefix)(chains.packed, k, v)
                mixed, _ = self._look_back(q, chains.anchors if self.last else torch.arange(len(q), device=q.device))
            else:
                new = [k[:, :, None].to(dtype), v[:, :, None].to(dtype)]
                self.own = [torch.cat(pair, dim=2) for pair in zip(self.own, new, strict=True)] if self.own else new
                join = fused(_join) if flex_suits(q) else _join
                mixed = join(q, self.own[0], self.own[1], *self._look_back(q, chains.anchors))
        return mixed.flatten(1)[None].to(dtype)

    def _look_back(self, q: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        earlier = self.chains.earlier[rows]
        if self.window is not None:  # a window is taken to be longer than a chain
            earlier = earlier.clamp(max=max(self.window - 1 - self.chains.depth, 0))
        return self.prefix(q, rows - earlier, rows)


def _join(q: Tensor, keys: Tensor, values: Tensor, mixed: Tensor, lse: Tensor) -> Tensor:
    """In the softmax over a chain's own rows, all its depth-0 rows count as one key whose score is their mass."""
    scores = (q[..., None, :] * keys[:, :, None]).sum(-1, dtype=lse.dtype)
    shares = torch.cat([lse, scores], dim=-1).softmax(-1).to(q.dtype)
    return shares[..., :1] * mixed + (shares[..., 1:, None] * values[:, :, None]).sum(-2)
