"""What decoding and training ask of a target: read a text, score a draft, and roll back."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor, nn

from foredraft.models.layers import Sizes


class Target(Protocol):
    """A model with its KV cache, which has one row for each request. `taps` are the numbers of the states to return."""

    path: str  # how it is run, for the report
    trees: bool  # whether it can score trees, or only chains
    model: nn.Module
    sizes: Sizes
    layers: int
    dtype: torch.dtype
    device: torch.device  # of its inputs and outputs
    devices: tuple[torch.device, ...]  # all that hold its layers
    kv_bytes_per_token: int

    def close(self) -> None:
        """Stop its processes, if it has any."""

    def reserve(self, rows: int, slots: int) -> None:
        """Forget all requests, and make room for `rows` new ones of up to `slots` tokens."""

    def release(self) -> None:
        """Free the cache."""

    def arrange(self, requests: list[int], longest: int | None = None) -> None:
        """Give row i to `requests[i]`, moving what is already stored for it, which is at most `longest` tokens.

        `score` then takes the first rows. One after them may be in the middle of its prompt, and must stay as it is.
        """

    def prefill(
        self, tokens: Tensor, taps: tuple[int, ...], first_row: int, start: int, lengths: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Read `tokens` [rows, length] from position `start`. Returns the normed last states, and the taps.

        If the rows are padded, `lengths` says how many tokens of each are real.
        """

    def share_prefix(self, length: int, rows: int) -> None:
        """The first row has read `length` tokens. From now on, any of the first `rows` may prefill from there."""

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
