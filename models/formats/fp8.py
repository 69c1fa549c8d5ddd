"""Block FP8, in which an MTP module is stored beside an FP8 target, and in which the runtimes want it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

FP8 = torch.float8_e4m3fn


def scales_shape(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    """One scale a block of the weight. The last row of blocks may be cut short."""
    return -(-shape[0] // block[0]), shape[1] // block[1]


def dequantise(weight: Tensor, scales: Tensor, block_rows: int) -> Tensor:
    row_scales = scales.repeat_interleave(block_rows, dim=0)[: len(weight), :, None]
    return weight.float().unflatten(1, (scales.shape[1], -1)).mul_(row_scales).flatten(1)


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
