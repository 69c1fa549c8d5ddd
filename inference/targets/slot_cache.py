"""A preallocated KV cache behind transformers' interfaces, in which each request has its own length and tree."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from foredraft.models.common.hardware import to_device

ATTENTION = "foredraft_slots"


@dataclass(frozen=True)
class Step:
    """New tokens behind the settled ones of some consecutive rows."""

    rows: slice
    lengths: list[int]  # of settled tokens
    positions: Tensor  # [rows, nodes]
    tree_mask: Tensor  # [rows, nodes, nodes]
    slots: Tensor  # [rows, nodes]: where the nodes are stored

    @classmethod
    def after(cls, first_row: int, lengths: list[int], positions: Tensor, tree_mask: Tensor) -> "Step":
        device = positions.device
        slots = to_device(lengths, device)[:, None] + torch.arange(positions.shape[1], device=device)
        return cls(slice(first_row, first_row + len(lengths)), lengths, positions, tree_mask, slots)

    @property
    def span(self) -> int:
        return max(self.lengths) + self.slots.shape[1]


class SlotCache(DynamicCache):
    """It takes its shapes from what the layers store. Recurrent states stay in the layers of the base class."""

    def __init__(self, config: Any) -> None:
        super().__init__(config=config)
        self.eager = config._attn_implementation == "eager"
        self.shape = 1, 1  # rows and slots
        self.stores: dict[int, list[Tensor]] = {}  # by layer: keys and values, each [rows, heads, slots, width]
        self.step: Step

    @contextmanager
    def stepping(self, step: Step) -> Iterator[None]:
        self.step, token = step, _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for store in self.stores.values() for tensor in store]

    def allocate(self, rows: int, slots: int) -> None:
        self.shape = rows, slots
        self.stores = {layer: self._zeros_like(store) for layer, store in self.stores.items()}

    def _zeros_like(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        rows, slots = self.shape
        return [tensor.new_zeros(rows, tensor.shape[1], slots, tensor.shape[3]) for tensor in tensors]

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if layer_idx not in self.stores:
            self.stores[layer_idx] = self._zeros_like([keys, values])
        step = self.step
        all_keys, all_values = (tensor[step.rows, :, : step.span] for tensor in self.stores[layer_idx])
        slots = step.slots.to(keys.device)[:, None, :, None]
        all_keys.scatter_(2, slots.expand_as(keys), keys)
        all_values.scatter_(2, slots.expand_as(values), values)
        return all_keys, all_values

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return self.step.span, 0

    def get_query_offset(self, *_: Any, **__: Any) -> int:
        """Only masks ask, and `_mask` goes by the positions instead."""
        return 0

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        raise NotImplementedError("it takes all texts of a batch to be of one length")


_current: ContextVar[SlotCache] = ContextVar("slot_cache")


def _mask(mask_function: Callable[..., Tensor], dtype: torch.dtype, **_: Any) -> Tensor:
    """The model's own rule, such as a sliding window, on positions in place of slots, and within the tree."""
    step = _current.get().step
    rows, nodes = step.slots.shape
    device = step.slots.device
    slots = torch.arange(step.span, device=device).expand(rows, -1)
    key_positions = slots.scatter(1, step.slots, step.positions)
    row_index = torch.arange(rows, device=device)[:, None, None]
    by_rule = mask_function(row_index, row_index[:1], step.positions[:, :, None], key_positions[:, None])
    settled = (slots < step.slots[:, :1])[:, None].expand(-1, nodes, -1)
    in_tree = settled.scatter(2, step.slots[:, None].expand(-1, nodes, -1), step.tree_mask)
    bias = torch.zeros(in_tree.shape, dtype=dtype, device=device)
    return bias.masked_fill_(~(by_rule & in_tree), torch.finfo(dtype).min)[:, None]


def _attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor, **options: Any) -> Any:
    """The attention that the model would use. `q` is [rows, heads, nodes, width]."""
    if _current.get().eager:  # sinks and caps are only in the family's own function
        family = sys.modules[type(module).__module__]
        return family.eager_attention_forward(module, q, k, v, attention_mask, **options)
    rows, heads, nodes, _ = q.shape
    group = heads // k.shape[1]
    if group == 1 or attention_mask.shape[1] > 1 or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    # Heads that share keys go in as further nodes. With a mask, transformers would copy the keys for each.
    folded = q.reshape(rows, -1, group * nodes, q.shape[-1])
    bias = attention_mask if nodes == 1 else attention_mask.repeat(1, 1, group, 1)
    output = F.scaled_dot_product_attention(folded, k, v, bias, scale=options.get("scaling"))
    return output.reshape(rows, heads, nodes, -1).transpose(1, 2).contiguous(), None


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _mask)
