"""Mixtures of experts run as transformers wrote them. This is what they lack for DeepSeek's and GLM's weights."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn


class Balanced(nn.Module):
    """A mixture whose router adds a bias to its scores. Rounded, it would choose other experts: casts leave it be."""

    def __init__(self, mixture: Any) -> None:
        super().__init__()
        self.mixture = mixture
        mixture.gate.e_score_correction_bias = mixture.gate.e_score_correction_bias.float()

    def forward(self, x: Tensor) -> Tensor:
        return self.mixture(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        router = self.mixture.gate
        exact = router.e_score_correction_bias
        super()._apply(fn, recurse)
        if router.e_score_correction_bias.dtype != exact.dtype:
            router.e_score_correction_bias = exact.to(router.e_score_correction_bias.device)
        return self


def blocks_of(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    """The shape of a weight's scales. The last row of blocks may be cut short."""
    return -(-shape[0] // block[0]), shape[1] // block[1]


def dequantise(weight: Tensor, scales: Tensor, block_rows: int) -> Tensor:
    by_row = scales.repeat_interleave(block_rows, dim=0)[: len(weight), :, None]
    return weight.float().unflatten(1, (scales.shape[1], -1)).mul_(by_row).flatten(1)


class Fp8Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, block: Sequence[int]) -> None:
        super().__init__()
        self.block_rows = block[0]
        self.weight = nn.Buffer(torch.empty(outputs, inputs, dtype=FP8))
        self.weight_scale_inv = nn.Buffer(torch.empty(blocks_of(self.weight.shape, block)))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, dequantise(self.weight, self.weight_scale_inv, self.block_rows).to(x.dtype))


class Fp8Experts(nn.Module):
    """In place of transformers' `experts`. They stay as they are stored, and one at a time is widened for its rows."""

    def __init__(self, experts: Any, block: Sequence[int]) -> None:
        super().__init__()
        count, hidden, width = experts.down_proj.shape
        self.activation: Callable[[Tensor], Tensor] = experts.act_fn
        shapes = {"gate_proj": (hidden, width), "up_proj": (hidden, width), "down_proj": (width, hidden)}
        self.all = [nn.ModuleDict({name: Fp8Linear(*shapes[name], block) for name in shapes}) for _ in range(count)]
        for index, expert in enumerate(self.all):
            self.add_module(str(index), expert)

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=len(self.all)).tolist()
        outputs = [
            expert["down_proj"](self.activation(expert["gate_proj"](rows)) * expert["up_proj"](rows))
            for expert, rows in zip(self.all, x[order // chosen.shape[1]].split(counts), strict=True)
            if len(rows)
        ]
        return (torch.cat(outputs)[order.argsort()].unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(x.dtype)
