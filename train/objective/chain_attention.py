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
from foredraft.train.objective.prefix_attention import FlexPrefix, PlainPrefix, compiled, flex_suits

GRANULE = 16
# Activations are kept for this many rows an anchor. Deeper ones are recomputed, so that depth costs little memory.
KEPT_PASSES = 4.5


def pad_chains(living: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Add copies of the last chain, of no weight. A CPU builds a kernel for each new shape of a bfloat16 product."""
    extra = -len(living) % GRANULE if living.is_cpu else 0
    return torch.cat([living, living[-1:].expand(extra)]), F.pad(weights, (0, extra))


class Chains:
    """The `Context` of training. Depth 0 runs every row; deeper, there is one row for each living chain."""

    def __init__(self, packed: Packed, layers: int) -> None:
        self.packed, self.anchors, self.depth = packed, packed.anchors, 0
        self.positions = packed.positions[None]
        self.passes = len(packed.anchors)
        # How many rows of the same sample come before each. Positions do not say: they may have gaps.
        self.past_rows = torch.cat([torch.arange(rows) for rows in packed.lengths]).to(packed.positions.device)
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
            layer.chain_kv = [rows.index_select(0, living) for rows in layer.chain_kv]

    def run(self, drafter: Drafter, tokens: Tensor, state: Tensor) -> Step:
        if self.passes <= KEPT_PASSES * len(self.packed.anchors):
            return drafter(tokens, state, self)
        anchors, depth, positions = self.anchors, self.depth, self.positions
        chain_kvs = [layer.chain_kv for layer in self.layers]

        def at_this_depth(*inputs: Tensor) -> Step:
            """By the time of the backward pass, the chains have moved on."""
            self.anchors, self.depth, self.positions = anchors, depth, positions
            for layer, chain_kv in zip(self.layers, chain_kvs, strict=True):
                layer.chain_kv = chain_kv
            return drafter(*inputs, self)

        contexts = nullcontext(), fused_backward(drafter)
        return checkpoint(at_this_depth, tokens, state, use_reentrant=False, context_fn=lambda: contexts)


@dataclass
class _Layer:
    chains: Chains
    last: bool
    window: int | None = None
    prefix: Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]] = field(init=False)
    chain_kv: list[Tensor] = field(default_factory=list)  # past depth 0: [chains, kv_heads, depth, head_dim]

    def wanted(self, x: Tensor) -> Tensor:
        """Of the last layer's depth 0, the prompt's rows are needed only for their keys and values."""
        return x.index_select(1, self.chains.anchors) if self.last and self.chains.depth == 0 else x

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dtype = v.dtype
        # On a CPU each new shape of a bfloat16 product costs more to set up than these small ones take.
        compute_dtype = torch.float32 if v.is_cpu else dtype
        q, k, v = (x[0].to(compute_dtype) for x in (self.wanted(q), k, v))
        q = q.unflatten(1, (k.shape[1], -1)) * q.shape[-1] ** -0.5  # [rows, kv_heads, group, head_dim]
        with torch.autocast(q.device.type, enabled=False):
            output = self._attend_first(q, k, v) if self.chains.depth == 0 else self._attend_deeper(q, k, v, dtype)
        return output.flatten(1)[None].to(dtype)

    def _attend_first(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        prefix_class = FlexPrefix if flex_suits(q) else PlainPrefix
        self.prefix = prefix_class(self.chains.packed, k, v)
        rows = self.chains.anchors if self.last else torch.arange(len(q), device=q.device)
        output, _ = self._attend_prefix(q, rows)
        return output

    def _attend_deeper(self, q: Tensor, k: Tensor, v: Tensor, kv_dtype: torch.dtype) -> Tensor:
        chain_kv = [k[:, :, None].to(kv_dtype), v[:, :, None].to(kv_dtype)]
        if self.chain_kv:
            chain_kv = [torch.cat(pair, dim=2) for pair in zip(self.chain_kv, chain_kv, strict=True)]
        self.chain_kv = chain_kv
        prefix_output, prefix_lse = self._attend_prefix(q, self.chains.anchors)
        merge = compiled(_merge) if flex_suits(q) else _merge
        return merge(q, chain_kv[0], chain_kv[1], prefix_output, prefix_lse)

    def _attend_prefix(self, q: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        past_rows = self.chains.past_rows[rows]
        if self.window is not None:  # a window is taken to be longer than a chain
            past_rows = past_rows.clamp(max=max(self.window - 1 - self.chains.depth, 0))
        return self.prefix(q, rows - past_rows, rows)


def _merge(q: Tensor, keys: Tensor, values: Tensor, prefix_output: Tensor, prefix_lse: Tensor) -> Tensor:
    """In the softmax over a chain's own rows, all its depth-0 rows count as one key whose score is their LSE."""
    scores = (q[..., None, :] * keys[:, :, None]).sum(-1, dtype=prefix_lse.dtype)
    probs = torch.cat([prefix_lse, scores], dim=-1).softmax(-1).to(q.dtype)
    from_prefix = probs[..., :1] * prefix_output
    from_chain = (probs[..., 1:, None] * values[:, :, None]).sum(-2)
    return from_prefix + from_chain
