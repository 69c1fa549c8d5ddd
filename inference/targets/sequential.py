"""The `Target` for families whose cache we cannot share out: each request runs alone, on transformers' own cache."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from foredraft.inference.runtime.kv_cache import row_moves
from foredraft.inference.settings import LONGEST_DRAFT
from foredraft.inference.targets.tapped_model import TappedModel
from foredraft.models.source import Source


@dataclass
class _Text:
    cache: Any = None
    length: int = 0


class SequentialTarget(TappedModel):
    path = "transformers, one request at a time"
    trees = False

    def __init__(self, model: Any, source: Source) -> None:
        super().__init__(model, source)
        sizes = self.sizes
        self.kv_bytes_per_token = 2 * self.layers * sizes.kv_heads * sizes.head_dim * self.dtype.itemsize  # roughly
        self.texts: list[_Text] = []  # by row
        self.requests: list[int] = []
        self.prefix = _Text()
        self.nodes = 0  # of the drafts just scored

    def reserve(self, rows: int, slots: int) -> None:
        self.texts = [_Text() for _ in range(rows)]
        self.requests, self.prefix = [], _Text()

    def release(self) -> None:
        self.reserve(0, 0)

    def arrange(self, requests: list[int], longest: int | None = None) -> None:
        before = list(self.texts)
        for to, source in zip(*row_moves(self.requests, requests), strict=True):
            self.texts[to] = before[source]
        self.requests = requests

    def prefill(
        self, tokens: Tensor, taps: tuple[int, ...], first_row: int, start: int, lengths: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        outputs = []
        for index, length in enumerate(lengths or [tokens.shape[1]] * len(tokens)):
            if start in (0, self.prefix.length):  # the row begins a text
                self.texts[first_row + index] = copy.deepcopy(self.prefix) if start else _Text()
            outputs.append(self._read(self.texts[first_row + index], tokens[index, :length], taps))
        states, tapped = (pad_sequence(list(parts), batch_first=True) for parts in zip(*outputs, strict=True))
        return states, tapped

    def _read(self, text: _Text, tokens: Tensor, taps: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Mamba goes on from its state only over tokens that may be taken back, and stores a state for each."""
        stepwise = text.cache is not None and _is_recurrent(text.cache)
        outputs = []
        for piece in tokens.split(LONGEST_DRAFT if stepwise else len(tokens)):
            outputs.append(self._extend(text, piece, taps, revocable=len(piece) if stepwise else 0))
            _drop(text, 0)
        states, tapped = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        return states, tapped

    def share_prefix(self, length: int, rows: int) -> None:
        self.prefix = self.texts[0]

    def score(
        self, tokens: Tensor, positions: Tensor, tree_mask: Tensor, lengths: list[int], taps: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        """Each draft is a chain, and its padding runs as more of that."""
        self.nodes = tokens.shape[1]
        outputs = [self._extend(self.texts[row], chain, taps, revocable=len(chain)) for row, chain in enumerate(tokens)]
        states, tapped = (torch.stack(parts) for parts in zip(*outputs, strict=True))
        return self.logits(states), tapped

    def roll_back(self, row: int, length: int, accepted: Sequence[int]) -> None:
        _drop(self.texts[row], self.nodes - len(accepted))

    def _extend(self, text: _Text, tokens: Tensor, taps: tuple[int, ...], revocable: int) -> tuple[Tensor, Tensor]:
        """Up to `revocable` of the tokens may be taken back."""
        if text.cache is not None:
            _record_past(text.cache, revocable)
        positions = torch.arange(text.length, text.length + len(tokens), device=tokens.device)
        states, tapped, text.cache = self.forward(tokens[None], positions[None], text.cache, taps)
        if text.cache is None:
            raise NotImplementedError("it keeps its past outside the cache")
        text.length += len(tokens)
        return states[0], tapped[0]


def _drop(text: _Text, tokens: int) -> None:
    """Even if no token goes, this frees what was recorded for taking them back."""
    if tokens == 0:
        _record_past(text.cache, 0)
    text.cache.crop(-tokens)
    text.length -= tokens


def _record_past(cache: Any, tokens: int) -> None:
    if not _is_recurrent(cache):
        cache.activate_past_recording()
    elif hasattr(cache, "get_recurrent_states_to_keep"):
        cache.activate_past_recording(recurrent_states_to_keep=tokens)
    else:
        raise NotImplementedError("this transformers keeps no earlier recurrent states")


def _is_recurrent(cache: Any) -> bool:
    return any(hasattr(layer, "recurrent_states") for layer in cache.layers)
