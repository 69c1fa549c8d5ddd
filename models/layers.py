"""The decoder layers that targets and drafters share. The caller's `Context` says what each row attends to."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class Sizes:
    vocabulary: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float

    @property
    def qkv_heads(self) -> list[int]:
        return [self.heads, self.kv_heads, self.kv_heads]


class Attention(Protocol):
    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Inputs are [batch, rows, heads, head_dim]; the result is [batch, rows, heads * head_dim]."""

    def wanted(self, x: Tensor) -> Tensor:
        """The rows of `x` that `attend` answers for. The others only give keys and values."""


class Context(Protocol):
    """Where a batch of rows stands and what each may see: a cache when decoding, an unroll when training."""

    @property
    def positions(self) -> Tensor: ...

    def attention(self, layer: int, window: int | None) -> Attention: ...


class Norm(nn.Module):
    """RMSNorm that rounds as transformers' does."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if x.dtype == self.weight.dtype == torch.float32:  # nothing is rounded, and one call is quicker than seven
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
        wide = x.float()
        return self.weight * (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + self.eps)).to(x.dtype)


class Rope(nn.Module):
    def __init__(self, frequencies: Tensor, gain: float) -> None:
        super().__init__()
        # Not a buffer, because casting a model to bfloat16 must not round the frequencies.
        self.signed = torch.cat([-frequencies, frequencies]).float()
        self.gain = gain

    def forward(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        self.signed = self.signed.to(positions.device)
        angles = positions[..., None, None] * self.signed
        cos, sin = angles.cos(), angles.sin()
        if self.gain != 1:
            cos, sin = cos * self.gain, sin * self.gain
        return cos.to(dtype), sin.to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    width = cos.shape[-1]
    if width < x.shape[-1]:  # GLM rotates only the first part of a head
        return torch.cat([rotate(x[..., :width], cos, sin), x[..., width:]], dim=-1)
    return x * cos + x.unflatten(-1, (2, -1)).flip(-2).flatten(-2) * sin


class SwiGlu(nn.Module):
    def forward(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up


class Mlp(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_up = nn.Linear(hidden, 2 * width, bias=False)
        self.activation = SwiGlu()
        self.down = nn.Linear(width, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate_up(x)))


class Block(nn.Module):
    """A Llama layer with fused projections. Attention also reads `token_embeds`, if given: EAGLE's embedding."""

    def __init__(self, sizes: Sizes, token_embeds: int = 0, window: int | None = None) -> None:
        super().__init__()
        self.sizes, self.window = sizes, window
        self.attention_norm = Norm(sizes.hidden, sizes.eps)
        self.qkv = nn.Linear(token_embeds + sizes.hidden, sum(sizes.qkv_heads) * sizes.head_dim, bias=False)
        self.q_norm: nn.Module = nn.Identity()
        self.k_norm: nn.Module = nn.Identity()
        self.out = nn.Linear(sizes.heads * sizes.head_dim, sizes.hidden, bias=False)
        self.mlp_norm = Norm(sizes.hidden, sizes.eps)
        self.mlp: nn.Module = Mlp(sizes.hidden, sizes.mlp)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, attention: Attention, token_embeds: Tensor | None = None
    ) -> Tensor:
        normed = self.attention_norm(x)
        if token_embeds is not None:
            normed = torch.cat([token_embeds, normed], dim=-1)
        attended = self.attend(self.qkv(normed), cos, sin, attention)
        x = attention.wanted(x) + self.out(attended)
        return x + self.mlp(self.mlp_norm(x))

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> Tensor:
        heads = qkv.unflatten(-1, (-1, self.sizes.head_dim))
        q, k, v = heads.split(self.sizes.qkv_heads, dim=-2)
        return attention.attend(rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin), v)


class Stack(nn.Module):
    def __init__(self, sizes: Sizes, blocks: Iterable[nn.Module], rope: Rope) -> None:
        super().__init__()
        self.sizes = sizes
        self.blocks: Any = nn.ModuleList(blocks)
        self.rope = rope
        self.norm = Norm(sizes.hidden, sizes.eps)
        # Routing to experts depends on the data, which rules out CUDA graphs.
        self.capturable = all(isinstance(block.mlp, Mlp) for block in self.blocks)

    def states(self, x: Tensor, context: Context, token_embeds: Tensor | None = None) -> Iterator[Tensor]:
        """For L blocks, states 0 to L-1 enter them, state L leaves the last, and state L+1 is that, normed."""
        cos, sin = self.rope(context.positions, x.dtype)
        for layer, block in enumerate(self.blocks):
            yield x
            x = block(x, cos, sin, context.attention(layer, block.window), None if layer else token_embeds)
        yield x
        yield self.norm(x)
