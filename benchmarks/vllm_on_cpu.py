"""Loaded into vLLM's worker by taps.py. Its connector copies states off a GPU, and two of its calls fail on a CPU."""

import torch

_empty_like = torch.empty_like


def unpinned_empty_like(tensor, pin_memory=False, **options):
    return _empty_like(tensor, **options)


class Extension:
    """For --worker-extension-cls, which is how this module gets imported."""


if not torch.cuda.is_available():
    torch.empty_like = unpinned_empty_like
    torch.cuda.Event.query = lambda event: True
