"""Muon: momentum, orthogonalised by Newton-Schulz steps. torch's own always takes those in bfloat16."""

from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from foredraft.train.optim.sharded import gathered, sharded_like

MOMENTUM = 0.9
STEPS = 5
COEFFICIENTS = 3.4445, -4.775, 2.0315  # of the quintic that moves singular values towards 1
ADAMW_RMS = 0.2  # of a typical update, so that one learning rate serves both optimisers


class Muon(Optimizer):
    """Under FSDP each update is gathered, one at a time, because it is orthogonalised whole."""

    def __init__(
        self,
        matrices: Iterable[nn.Parameter],
        lr: float,
        weight_decay: float,
        dtype: torch.dtype,
        fused: Mapping[Tensor, list[int]] | None = None,
    ) -> None:
        """`fused` gives the rows of each part of a matrix of several projections, which are orthogonalised apart."""
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})
        self.dtype, self.fused = dtype, fused or {}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for matrix in group["params"]:
                state = self.state[matrix]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(matrix.grad)
                momentum = state["momentum_buffer"].lerp_(matrix.grad, 1 - MOMENTUM)
                nesterov = gathered(matrix.grad.lerp(momentum, MOMENTUM))
                parts = nesterov.to(self.dtype).split(self.fused.get(matrix, len(nesterov)))
                update = torch.cat([orthogonalize(part) * (ADAMW_RMS * max(part.shape) ** 0.5) for part in parts])
                matrix.mul_(1 - group["lr"] * group["weight_decay"])
                matrix.add_(sharded_like(update, matrix), alpha=-group["lr"])


def orthogonalize(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    if rows > columns:
        return orthogonalize(matrix.T).T
    x = matrix / matrix.norm().clamp(min=1e-7)
    if x.dtype == torch.float32 and columns > 1.5 * rows:
        return _orthogonalize_by_gram(x)
    a, b, c = COEFFICIENTS
    for _ in range(STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _orthogonalize_by_gram(x: Tensor) -> Tensor:
    """The same steps on the small square matrix alone. That squares the condition number, so it needs float32."""
    a, b, c = COEFFICIENTS
    gram, factors = x @ x.T, []
    for step in range(STEPS):
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal().add_(a)
        factors.append(factor)
        if step < STEPS - 1:
            gram = factor @ gram @ factor
    return reduce(torch.mm, reversed(factors)) @ x
