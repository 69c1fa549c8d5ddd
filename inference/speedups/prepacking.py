"""Frozen linear layers for the CPU, with their weights prepacked for a library's kernels."""

from functools import cached_property

import torch
from torch import Tensor, nn

# A weight counts as unchanged by float16 if its error is below what float32 loses in summing a product.
NEGLIGIBLE_ERROR = 2**-22


class PackedLinear(nn.Module):
    """A weight in oneDNN's own layout, which a core reads at twice the rate of the plain one."""

    packed: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.register_buffer("packed", torch.ops.mkldnn._reorder_linear_weight(linear.weight, 16))
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")

    @cached_property
    def weight(self) -> Tensor:
        """For the few of transformers' layers that look at it."""
        return self.packed.to_dense()


class HalfLinear(nn.Module):
    """A float32 product that reads half the bytes: its weight is stored in float16, and FBGEMM widens it."""

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.out_features, self.in_features = linear.weight.shape
        self.bias = linear.bias
        self.packed = torch.ops.quantized.linear_prepack_fp16(linear.weight, linear.bias)
        # Without the Python wrapper, whose checks of the arguments take as long as a small product.
        self.product = torch.ops.quantized.linear_dynamic_fp16.default._op

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.packed)

    @cached_property
    def weight(self) -> Tensor:
        return torch.ops.quantized.linear_unpack_fp16(self.packed)[0]


def prepack(linear: nn.Linear, lossy: bool) -> nn.Module:
    """The fastest form of a layer. Unless it may be `lossy`, that computes what the layer does."""
    weight = linear.weight
    if not weight.is_cpu:
        return linear
    if weight.dtype == torch.float32 and torch.backends.quantized.engine in ("x86", "fbgemm"):
        error = torch.dist(weight.half().float(), weight)
        if error.isfinite() and (lossy or error <= NEGLIGIBLE_ERROR * weight.norm()):
            return HalfLinear(linear)
    if not torch.backends.mkldnn.is_available():
        return linear
    packs = weight.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return PackedLinear(linear) if packs else linear
