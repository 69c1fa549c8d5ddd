"""A model's preallocated keys and values, one row a request."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.inference.runtime.attention import CacheContext
from foredraft.inference.runtime.cuda_graphs import CudaGraphs, has_graphs
from foredraft.models.common.hardware import free_memory, to_device
from foredraft.models.errors import ForedraftError
from foredraft.models.layers import Stack

Step = Callable[..., tuple[Tensor, ...]]  # (context, *inputs [requests, rows, ...]) to outputs of that form
DEVICE_GRANULE = 256
ROUND_REMEDY = "lower batch_size under `decode` or `data`, or else decode.k, decode.nodes or decode.budget"


def require_memory(needed: int, device: torch.device, what: str, remedy: str = ROUND_REMEDY) -> None:
    """On a CPU an allocation that is too large seldom fails. The system kills the process later instead."""
    if needed > 0.9 * (free := free_memory(device)):
        raise ForedraftError(f"{what} takes {needed / 1e9:.1f} GB, and {device} has {free / 1e9:.1f} GB free: {remedy}")


def require_cache(needed: int, device: torch.device, rows: int, slots: int) -> None:
    remedy = "lower batch_size or max_new_tokens, under `decode` or `data`"
    require_memory(needed, device, f"a cache for {rows} requests of {slots} tokens", remedy)


def row_moves(before: list[int], after: list[int]) -> tuple[list[int], list[int]]:
    """The new rows and the old ones of those requests that change their row."""
    old_rows = {request: row for row, request in enumerate(before)}
    moved = [row for row, request in enumerate(after) if old_rows.get(request, row) != row]
    return moved, [old_rows[after[row]] for row in moved]


def causal_rows(lengths: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """The positions and the mask of `rows` new tokens that follow each other, after `lengths` settled ones."""
    positions = lengths[:, None] + torch.arange(rows, device=lengths.device)
    mask = torch.ones(rows, rows, dtype=torch.bool, device=lengths.device).tril_()
    return positions, mask.expand(len(lengths), rows, rows)


class KVCache:
    def __init__(self, stack: Stack) -> None:
        self.stack, self.sizes = stack, stack.sizes
        self.device = stack.norm.weight.device
        self.kv = stack.norm.weight.new_zeros(self._shape(0, 0))
        self.requests: list[int] = []
        # Spans and prompts are rounded up, so that few shapes occur: each costs a kernel choice or a graph.
        on_cpu = self.device.type == "cpu"
        self.granule, self.padding, self.chunk = (16, 8, 256) if on_cpu else (DEVICE_GRANULE, 64, 2048)
        if self.sizes.heads > 16 * self.sizes.kv_heads:  # a chunk's mask has a row for each head that shares keys
            self.chunk //= 8
        self.graphs = CudaGraphs(self.device) if has_graphs(self.device) and stack.capturable else None
        self.spare: Tensor | None = None  # for `copy_of`, with graphs

    def _shape(self, rows: int, slots: int) -> tuple[int, ...]:
        return len(self.stack.blocks), rows, 2, self.sizes.kv_heads, slots, self.sizes.head_dim

    def round_up(self, slots: int) -> int:
        return -(-slots // self.granule) * self.granule

    def release(self) -> None:
        """The graphs go too: they hold the cache's address, and memory of their own."""
        self.kv, self.spare = self.kv.new_zeros(self._shape(0, 0)), None
        if self.graphs:
            self.graphs.clear()

    @torch.inference_mode()
    def reserve(self, rows: int, slots: int) -> None:
        """Forget all requests, and make room for `rows` new ones."""
        self.requests = []
        if rows <= self.kv.shape[1] and slots + self.padding <= self.kv.shape[4]:
            return
        shape = self._shape(rows, self.round_up(slots + self.padding))
        self.release()
        require_cache(math.prod(shape) * self.kv.itemsize, self.device, rows, slots)
        self.kv = self.kv.new_zeros(shape)

    def arrange(self, requests: list[int], longest: int | None = None) -> None:
        """Give row i to `requests[i]`, moving what is already stored for it, which is at most `longest` slots."""
        if requests != self.requests:
            to, source = row_moves(self.requests, requests)
            if to:
                self.kv[:, to, :, :, :longest] = self.kv[:, source, :, :, :longest]
            self.requests = requests

    def view(self, lengths: list[int], first_row: int = 0) -> "KVView":
        kv = self.kv[:, first_row : first_row + len(lengths)]
        return KVView(self, kv, to_device(lengths, self.device), max(lengths))

    def fill(self, step: Step, first_row: int, start: int, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run long inputs in order from slot `start`. In chunks: memory stays flat, and early rows skip late keys."""
        requests, length = inputs[0].shape[:2]
        outputs = []
        for at in range(0, length, self.chunk):
            parts = [tensor[:, at : at + self.chunk] for tensor in inputs]
            parts = [F.pad(part, (0, 0) * (part.ndim - 2) + (0, -part.shape[1] % self.padding)) for part in parts]
            view = self.view([start + at] * requests, first_row)
            outputs.append(view.run_once(step, *view.causal(parts[0].shape[1]), *parts))
        return tuple(torch.cat(parts, dim=1)[:, :length] for parts in zip(*outputs, strict=True))


@dataclass(frozen=True)
class KVView:
    """Some rows of a cache, each with its number of settled slots. `CacheContext` explains positions and masks."""

    cache: KVCache
    kv: Tensor
    lengths: Tensor
    longest: int

    def run(self, step: Step, positions: Tensor, tree_mask: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        """For the steps of a round, whose shapes repeat."""

        def work(view: KVView, *tensors: Tensor) -> tuple[Tensor, ...]:
            return view.run_once(step, *tensors)

        return self.repeatable(step, tree_mask.shape[-1], work, positions, tree_mask, *inputs)

    def run_once(self, step: Step, positions: Tensor, tree_mask: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        cache = self.cache
        span = cache.round_up(self.longest + tree_mask.shape[-1])
        return step(CacheContext(cache.sizes, self.kv, span, self.lengths, positions, tree_mask), *inputs)

    def repeatable(self, name: Hashable, tail: int, work: Callable[..., tuple], *inputs: Tensor) -> tuple:
        """`work(view, *inputs)`, which uses at most `tail` slots, as one CUDA graph where that is possible."""
        if self.cache.graphs is None:
            return work(self, *inputs)
        span = self.cache.round_up(self.longest + tail)
        kv = self.kv
        key = name, kv.data_ptr(), kv.shape, kv.stride(), span

        def at_any_length(lengths: Tensor, *rest: Tensor) -> tuple:
            return work(KVView(self.cache, kv, lengths, span - tail), *rest)

        return self.cache.graphs.run(key, at_any_length, self.lengths, *inputs)

    def causal(self, rows: int) -> tuple[Tensor, Tensor]:
        return causal_rows(self.lengths, rows)

    def copy_of(self, rows: Tensor, tail: int) -> "KVView":
        """A scratch copy of some rows, so that work on them costs nothing for the others. Valid until the next."""
        cache = self.cache
        stored = self.kv[:, :, :, :, : cache.round_up(self.longest + tail)]
        out = None
        if cache.graphs:  # they are keyed by its address, so that must stay the same
            if cache.spare is None:
                cache.spare = cache.kv.new_empty(cache.kv.numel())
            shape = stored[:, : len(rows)].shape
            out = cache.spare[: shape.numel()].view(shape)
        return KVView(cache, torch.index_select(stored, 1, rows, out=out), self.lengths[rows], self.longest)
