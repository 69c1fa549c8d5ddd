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
        l2_norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        inverse_rms = l2_norm.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        return (x * inverse_rms).mul_(weight).to(torch.result_type(x, weight))

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        """LayerNorm has a fused kernel everywhere. With a mean of zero, it differs only in centring the gradient."""
        x, weight, inverse_rms, grad_output = (part.float().contiguous() for part in (*ctx.saved_tensors, grad_output))
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad_output,
            x,
            weight.shape,
            torch.zeros_like(inverse_rms),
            inverse_rms,
            weight,
            None,
            [*ctx.needs_input_grad],
        )
        if ctx.needs_input_grad[0]:
            grad_x += (grad_output @ weight)[..., None] * (inverse_rms / len(weight))
        return grad_x, grad_weight, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        (gate_up,) = ctx.saved_tensors
        grad_gate_up = torch.empty_like(gate_up)
        (gate, up), (grad_gate, grad_up) = gate_up.chunk(2, dim=-1), grad_gate_up.chunk(2, dim=-1)
        torch.mul(grad_output, F.silu(gate), out=grad_up)
        torch.ops.aten.silu_backward(grad_output * up, gate, grad_input=grad_gate)
        return grad_gate_up
