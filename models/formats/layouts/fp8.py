"""Block FP8, for a module that the runtime builds with its target's quantisation."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.models.targets.experts import FP8


def quantise(weight: Tensor, block: Sequence[int], power_of_two: bool) -> tuple[Tensor, Tensor]:
    """The inverse of `dequantise`: the FP8 weight, and one scale a block. The last row of blocks may be cut short."""
    rows, columns = block
    padded = F.pad(weight.float(), (0, 0, 0, -len(weight) % rows))
    blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-12) / torch.finfo(FP8).max
    if power_of_two:
        scales = scales.log2().ceil().exp2()
    scaled = (blocks / scales).reshape(padded.shape)
    return scaled[: len(weight)].to(FP8), scales[:, 0, :, 0].contiguous()
