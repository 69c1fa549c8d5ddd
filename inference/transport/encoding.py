"""A message as bytes: its tensors as raw buffers, then JSON that refers to them."""

import json
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

ALIGNMENT = 64
TYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "int64": torch.int64}


def encode(message: Any, allocate: Callable[[int], Any]) -> tuple[int, int]:
    """Write into the buffer that `allocate(size)` gives. Returns where the JSON starts and ends."""
    tensors: dict[int, Tensor] = {}
    used = 0

    def refer(tensor: Tensor) -> dict[str, Any]:
        nonlocal used
        start = used
        used += math.ceil(tensor.nbytes / ALIGNMENT) * ALIGNMENT
        tensors[start] = tensor
        return {"tensor": [start, str(tensor.dtype).removeprefix("torch."), tensor.shape]}

    text = json.dumps(message, default=refer).encode()
    buffer = allocate(used + len(text))
    for start, tensor in tensors.items():
        _view(buffer, start, tensor.dtype, list(tensor.shape)).copy_(tensor)
    buffer[used : used + len(text)] = text
    return used, used + len(text)


def decode(buffer: memoryview, start: int) -> Any:
    """The JSON runs from `start` to the end. The tensors share the buffer's memory."""

    def load(value: dict[str, Any]) -> Any:
        if "tensor" not in value:
            return value
        offset, dtype, shape = value["tensor"]
        if offset % ALIGNMENT or len(shape) > 2:
            raise ValueError("a tensor is misaligned, or has more than two dimensions")
        return _view(buffer[:start], offset, TYPES[dtype], shape)

    return json.loads(str(buffer[start:], "utf-8"), object_hook=load)


def _view(buffer: Any, start: int, dtype: torch.dtype, shape: list[int]) -> Tensor:
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError("a tensor's shape is not made of sizes")
    if (count := math.prod(shape)) == 0:
        return torch.empty(shape, dtype=dtype)
    if not 0 <= start <= len(buffer) - count * dtype.itemsize:
        raise ValueError("a tensor reaches outside its message")
    return torch.frombuffer(buffer, dtype=dtype, count=count, offset=start).view(shape)
