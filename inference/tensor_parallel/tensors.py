"""Tensors in the messages to and from the workers. A `Channel` carries only matrices, and only on the host."""

from typing import Any

import torch
from torch import Tensor

from foredraft.inference.transport.handles import mapped


def by_value(value: Any) -> Any:
    """Anything but a tensor stays as it is."""
    if not isinstance(value, Tensor):
        return value
    is_mask = value.dtype == torch.bool
    flat = value.flatten().cpu()
    return {"flat": flat.long() if is_mask else flat, "shape": value.shape, "is_mask": is_mask}


def received(value: Any, device: torch.device) -> Any:
    """The inverse of `by_value` and `by_handle`."""
    if not isinstance(value, dict):
        return value
    if "handle" in value:
        return mapped(value).to(device, copy=True)
    tensor = value["flat"].view(value["shape"]).to(device)
    return tensor.bool() if value["is_mask"] else tensor
