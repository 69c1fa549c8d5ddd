"""Between whole tensors and FSDP's shards."""

from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor


def gathered(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def sharded_like(whole: Tensor, parameter: Tensor) -> Tensor:
    """A copy of this rank's part of a tensor that every rank has. A step count is not cut."""
    whole = whole.to(parameter.device)
    if isinstance(parameter, DTensor) and whole.ndim:
        whole = distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return whole.clone()
