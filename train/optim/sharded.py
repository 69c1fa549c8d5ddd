"""Between whole tensors and FSDP's shards."""

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(full: Tensor, parameter: Tensor) -> Tensor:
    """A copy of this rank's part of a tensor that every rank has. A scalar, such as a step count, stays whole."""
    full = full.to(parameter.device)
    if isinstance(parameter, DTensor) and full.ndim:
        full = distribute_tensor(full, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return full.clone()
