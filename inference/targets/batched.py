"""The `Target` that runs transformers' model on a whole batch at once, against our cache and tree masks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foredraft.inference.runtime.kv_cache import causal_rows, require_cache, row_moves
from foredraft.inference.targets.recurrent_states import RecurrentStates
from foredraft.inference.targets.slot_cache import ATTENTION, SlotCache, Step
from foredraft.inference.targets.tapped_model import TappedModel
from foredraft.models.source import Source

# Those that hold nothing but keys, values and recurrent states.
CACHE_LAYERS = (
    *("DummyLayer", "DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)


class BatchedTarget(TappedModel):
    path = "transformers"

    @torch.inference_mode()
    def __init__(self, model: Any, source: Source) -> None:
        """It takes over the model's attention. For a family that it cannot run, it raises NotImplementedError."""
        super().__init__(model, source)
        self.cache = SlotCache(self.decoder.config)
        if unknown := {type(layer).__name__ for layer in self.cache.layers}.difference(CACHE_LAYERS):
            raise NotImplementedError(f"its cache has a {min(unknown)}")
        self.decoder.set_attn_implementation(ATTENTION)
        self.chunk = 256 if self.device.type == "cpu" else 2048
        self.requests: list[int] = []
        self.prefix_length = 0
        self.prefix_states: list[Tensor] = []  # the recurrent ones. Its keys and values stay in every row

        zero = torch.zeros(1, 1, dtype=torch.long, device=self.device)
        with self.cache.stepping(Step.after(0, [0], *causal_rows(zero[0], 1))):
            self.forward(zero, zero, self.cache, ())
        self.kv_bytes_per_token = sum(tensor.nbytes for tensor in self.cache.tensors)
        self.recurrent = RecurrentStates(self.cache, self.decoder_layers)
        self.trees = not self.recurrent.tensors
        if self.trees and (not self.cache.stores or self.recurrent.modules):
            raise NotImplementedError("it keeps its past outside the cache")
        if self.recurrent.tensors and not self._reads_recurrent_states():
            raise NotImplementedError("a step of several tokens starts from an empty state")

    def _reads_recurrent_states(self) -> bool:
        """Mamba's scan does not. Rounding could hide that, but cannot hide a NaN."""
        self.reserve(1, 3)
        tokens = torch.zeros(1, 2, dtype=torch.long, device=self.device)
        self.recurrent.tensors[-1].fill_(torch.nan)
        states, _ = self.prefill(tokens, (), first_row=0, start=1)
        self.release()
        return bool(states.isnan().any())

    @torch.inference_mode()
    def reserve(self, rows: int, slots: int) -> None:
        self.requests, self.prefix_length = [], 0
        self.recurrent.settle()
        has_rows, has_slots = self.cache.shape
        if rows > has_rows or slots > has_slots:
            self.release()
            row_bytes = slots * self.kv_bytes_per_token + 2 * self.recurrent.row_bytes
            require_cache(rows * row_bytes // len(self.devices), self.device, rows, slots)
            self.cache.allocate(rows, slots)
            self.recurrent.allocate(rows)

    def release(self) -> None:
        self.cache.allocate(0, 0)
        self.recurrent.allocate(0)

    def arrange(self, requests: list[int], longest: int | None = None) -> None:
        self.recurrent.settle()
        to, source = row_moves(self.requests, requests)
        if to:
            for tensor in [stored[:, :, :longest] for stored in self.cache.tensors] + self.recurrent.tensors:
                tensor[to] = tensor[source]
        self.requests = requests

    def prefill(
        self, tokens: Tensor, taps: tuple[int, ...], first_row: int, start: int, lengths: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        rows, longest = tokens.shape
        if start in (0, self.prefix_length):  # the rows begin a text
            self.recurrent.settle()
            for index, tensor in enumerate(self.recurrent.tensors):
                tensor[first_row : first_row + rows] = self.prefix_states[index] if start else 0
        outputs = []
        for at in range(0, longest, self.chunk):
            chunk = tokens[:, at : at + self.chunk]
            nodes, settled = chunk.shape[1], [start + at] * rows
            positions, mask = causal_rows(chunk.new_full((rows,), start + at), nodes)
            outputs.append(self._run(chunk, Step.after(first_row, settled, positions, mask), taps))
            for row, length in enumerate(lengths or [longest] * rows, start=first_row):
                self._keep(row, min(max(length - at, 0), nodes))
        states, tapped = zip(*outputs, strict=True)
        return torch.cat(states, dim=1), torch.cat(tapped, dim=1)

    def share_prefix(self, length: int, rows: int) -> None:
        self.recurrent.settle()
        for tensor in self.cache.tensors:
            tensor[1:rows, :, :length] = tensor[:1, :, :length]
        self.prefix_length = length
        self.prefix_states = [tensor[0].clone() for tensor in self.recurrent.tensors]

    def score(
        self, tokens: Tensor, positions: Tensor, tree_mask: Tensor, lengths: list[int], taps: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        states, tapped = self._run(tokens, Step.after(0, lengths, positions, tree_mask), taps)
        return self.logits(states), tapped

    def roll_back(self, row: int, length: int, accepted: Sequence[int]) -> None:
        self._keep(row, len(accepted))
        if accepted[-1] >= len(accepted):  # a tree's path, with gaps to close
            for tensor in self.cache.tensors:
                nodes = tensor[row, :, length:]
                nodes[:, : len(accepted)] = nodes[:, accepted]

    def _keep(self, row: int, nodes: int) -> None:
        if self.recurrent.tensors:
            self.recurrent.kept[row] = nodes

    def _run(self, tokens: Tensor, step: Step, taps: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        with self.recurrent.stepping(step.rows, tokens.shape[1]), self.cache.stepping(step):
            states, tapped, _ = self.forward(tokens, step.positions, self.cache, taps)
        return states, tapped
