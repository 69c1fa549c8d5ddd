"""Mixtures of experts run as transformers wrote them. This is what they lack for DeepSeek's and GLM's weights."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.models.formats.fp8 import FP8, dequantise, scales_shape


class BiasedRouterMoe(nn.Module):
    """A mixture whose router adds a bias to its scores. The bias stays in float32; bfloat16 changes the top-k."""

    def __init__(self, mixture: Any) -> None:
        super().__init__()
        self.mixture = mixture
        mixture.gate.e_score_correction_bias = mixture.gate.e_score_correction_bias.float()

    def forward(self, x: Tensor) -> Tensor:
        return self.mixture(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        router = self.mixture.gate
        bias = router.e_score_correction_bias
        super()._apply(fn, recurse)
        if router.e_score_correction_bias.dtype != bias.dtype:
            router.e_score_correction_bias = bias.to(router.e_score_correction_bias.device)
        return self


class Fp8Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, block: Sequence[int]) -> None:
        super().__init__()
        self.block_rows = block[0]
        self.weight = nn.Buffer(torch.empty(outputs, inputs, dtype=FP8))
        self.weight_scale_inv = nn.Buffer(torch.empty(scales_shape(self.weight.shape, block)))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, dequantise(self.weight, self.weight_scale_inv, self.block_rows).to(x.dtype))


class Fp8Experts(nn.Module):
    """In place of transformers' `experts`. The weights stay in FP8, and each expert is dequantised as it runs."""

    def __init__(self, experts: Any, block: Sequence[int]) -> None:
        super().__init__()
        count, hidden, width = experts.down_proj.shape
        self.activation: Callable[[Tensor], Tensor] = experts.act_fn
        shapes = {"gate_proj": (hidden, width), "up_proj": (hidden, width), "down_proj": (width, hidden)}
        self.experts = [
            nn.ModuleDict({name: Fp8Linear(*shape, block) for name, shape in shapes.items()}) for _ in range(count)
        ]
        for index, expert in enumerate(self.experts):  # not a ModuleList, which would add a level to their names
            self.add_module(str(index), expert)

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        """x is [tokens, hidden], and the others [tokens, k]."""
        order = topk_ids.flatten().argsort()
        counts = topk_ids.flatten().bincount(minlength=len(self.experts)).tolist()
        inputs = x[order // topk_ids.shape[1]].split(counts)
        outputs = [
            expert["down_proj"](self.activation(expert["gate_proj"](rows)) * expert["up_proj"](rows))
            for expert, rows in zip(self.experts, inputs, strict=True)
            if len(rows)
        ]
        by_token = torch.cat(outputs)[order.argsort()].unflatten(0, topk_ids.shape)
        return (by_token * topk_weights[..., None]).sum(1).to(x.dtype)
