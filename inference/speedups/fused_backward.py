"""Layers with a backward pass of their own, which keeps only their input and makes fewer passes over it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.models.layers import Mlp, Norm


@contextmanager
def fused_backward(model: nn.Module) -> Iterator[None]:
    """In here the model's norms and MLPs are those below. The backward pass may come later."""
    forwards = {Norm: _norm, Mlp: _mlp}
    modules = [module for module in model.modules() if type(module) in forwards]
    for module in modules:
        module.forward = partial(forwards[type(module)], module)
    try:
        yield
    finally:
        for module in modules:
            del module.forward


def _norm(norm: Any, x: Tensor) -> Tensor:
    return _Norm.apply(x, norm.weight, norm.eps)


def _mlp(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down(_Gate.apply(mlp.gate_up(x)))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight).to(torch.result_type(x, weight))

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        """LayerNorm has a fused kernel everywhere. With a mean of zero, it differs only in centring the gradient."""
        x, weight, scale, given = (part.float().contiguous() for part in (*ctx.saved_tensors, given))
        of_x, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            given, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [*ctx.needs_input_grad]
        )
        if ctx.needs_input_grad[0]:
            of_x += (given @ weight)[..., None] * (scale / len(weight))
        return of_x, of_weight, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, up = both.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, given: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        of_both = torch.empty_like(both)
        (gate, up), (of_gate, of_up) = both.chunk(2, dim=-1), of_both.chunk(2, dim=-1)
        torch.mul(given, F.silu(gate), out=of_up)
        torch.ops.aten.silu_backward(given * up, gate, grad_input=of_gate)
        return of_both
