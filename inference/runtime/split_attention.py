"""Attention for few rows on a CUDA device. The keys are split, or a handful of heads would leave it nearly idle."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.library import triton_op, wrap_triton

from foredraft.inference.runtime.attention import CachedAttention

SPLITS = 16
ROWS = 16


class SplitAttention(CachedAttention):
    def mix(self, q: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        output, lse = _attend_in_parts(q.contiguous(), self.kv, bias)
        return (output * lse.softmax(-1)[..., None]).sum(-2).to(q.dtype)


@triton_op("foredraft::attend_in_parts", mutates_args=())
def _attend_in_parts(q: Tensor, kv: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """For each row and each part of the keys: the result, and the log-sum-exp of the scores."""
    batch, heads, rows, width = q.shape
    output = q.new_empty((batch, heads, rows, SPLITS, width), dtype=torch.float32)
    lse = q.new_empty((batch, heads, rows, SPLITS), dtype=torch.float32)
    wrap_triton(_kernel)[batch * heads, SPLITS, (rows + ROWS - 1) // ROWS](
        q, kv, bias, output, lse, rows, bias.shape[-1], kv.shape[3],
        HEADS=heads, WIDTH=width, PADDED=max(16, triton.next_power_of_2(width)), SPLITS=SPLITS, ROWS=ROWS, KEYS=64,
    )  # fmt: skip
    return output, lse


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    q, kv, bias, output, lse, rows, span, capacity,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):  # fmt: skip
    head, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    request = head // HEADS
    row, channel = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    real = (row < rows)[:, None] & (channel < WIDTH)
    queries = tl.load(q + (head * rows + row)[:, None] * WIDTH + channel, real, 0.0)
    keys = kv + (head + request * HEADS) * capacity * WIDTH
    values = keys + HEADS * capacity * WIDTH

    # The running maximum starts finite, so that a part with no visible key gives zeros and not NaN.
    running_max = tl.full([ROWS], -1e30, tl.float32)
    running_sum = tl.zeros([ROWS], tl.float32)
    result = tl.zeros([ROWS, PADDED], tl.float32)
    length = tl.cdiv(span, SPLITS)
    end = tl.minimum((part + 1) * length, span)
    for first in range(part * length, end, KEYS):
        slot = first + tl.arange(0, KEYS)
        places, stored = slot[:, None] * WIDTH + channel, (slot < end)[:, None] & (channel < WIDTH)
        k, v = tl.load(keys + places, stored, 0.0), tl.load(values + places, stored, 0.0)
        seen = (row < rows)[:, None] & (slot < end)[None, :]
        mask_bias = tl.load(bias + (request * rows + row)[:, None] * span + slot[None, :], seen, float("-inf"))
        scores = tl.dot(queries, tl.trans(k), input_precision="ieee") * WIDTH**-0.5 + mask_bias
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        probs, rescale = tl.exp(scores - new_max[:, None]), tl.exp(running_max - new_max)
        running_sum = running_sum * rescale + tl.sum(probs, 1)
        result = result * rescale[:, None] + tl.dot(probs.to(v.dtype), v, input_precision="ieee")
        running_max = new_max

    place = (head * rows + row) * SPLITS + part
    tl.store(output + place[:, None] * WIDTH + channel, result / tl.maximum(running_sum, 1e-30)[:, None], real)
    tl.store(lse + place, running_max + tl.log(running_sum), row < rows)
