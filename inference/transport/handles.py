"""A tensor that another of our processes maps, as with a queue of `torch.multiprocessing`."""

import pickle
from multiprocessing.reduction import ForkingPickler

from torch import Tensor


def by_handle(tensor: Tensor) -> dict[str, str]:
    return {"handle": ForkingPickler.dumps(tensor).hex()}


def mapped(value: dict[str, str]) -> Tensor:
    """It shares the sender's memory. Only for what our own parent or child has sent."""
    return pickle.loads(bytes.fromhex(value["handle"]))
