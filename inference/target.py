"""What decoding and training ask of a target: read a text, score a draft, and roll back."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from foredraft.models.layers import Sizes


class Target(Protocol):
    """A model with its KV cache, which has one row for each request. `taps` are the numbers of the states to return."""

    model: nn.Module
    sizes: Sizes
    layers: int
    dtype: torch.dtype
    device: torch.device  # of its inputs and outputs
    devices: tuple[torch.device, ...]  # all that hold its layers
    kv_bytes_per_token: int

    def reserve(self, rows: int, slots: int) -> None:
        """Forget all requests, and make room for `rows` new ones of up to `slots` tokens."""

    def release(self) -> None:
        """Free the cache."""

    def arrange(self, requests: list[int]) -> None:
        """Give row i to `requests[i]`, moving what is already stored for it."""

    def prefill(self, tokens: Tensor, taps: tuple[int, ...], first_row: int, start: int) -> tuple[Tensor, Tensor]:
        """Read `tokens` [rows, length] from position `start`. Returns the normed last states, and the taps."""

    def share_prefix(self, length: int, rows: int) -> None:
        """Give the first `rows` rows what the first has read of its first `length` tokens."""

    def logits(self, states: Tensor) -> Tensor:
        """Of normed last states."""

    def score(
        self, tokens: Tensor, positions: Tensor, tree_mask: Tensor, lengths: list[int], taps: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """The logits and the taps at each node of a draft, whose `tokens` and `positions` are [rows, nodes].

        A node sees its row's `lengths` settled tokens, and the nodes that `tree_mask` [rows, nodes, nodes] allows.
        """

    def roll_back(self, row: int, length: int, accepted: Sequence[int]) -> None:
        """Of the nodes just scored after `length` settled tokens, keep only the `accepted`."""
