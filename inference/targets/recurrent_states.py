"""The states of linear attention, Mamba and convolutions, one row a request.

Such a state cannot forget a token. So a step runs on a copy, and for a request that keeps only some of its tokens,
the recurrent modules alone run those again from the state before.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache

from foredraft.models.common.hardware import to_device


class _Place(NamedTuple):
    """Where a layer of transformers' cache holds one state."""

    states: dict[int, Tensor]
    index: int  # type: ignore[assignment]


class _Call(NamedTuple):
    module: nn.Module
    args: tuple
    kwargs: dict[str, Any]


class RecurrentStates:
    def __init__(self, cache: Cache, layers: list[nn.Module]) -> None:
        """The `cache` must have run a token, which gives the states their shapes."""
        self.places = [
            _Place(states, index)
            for layer in cache.layers
            for states in (getattr(layer, "conv_states", {}), getattr(layer, "recurrent_states", {}))
            for index, state in states.items()
            if state is not None
        ]
        self.tensors = self._in_cache()  # each [rows, ...]
        self.row_bytes = sum(tensor.nbytes for tensor in self.tensors)
        self.modules = [module for layer in layers for module in layer.children() if _convolves(module)]
        # Of the latest step, until it is settled.
        self.calls: list[_Call] = []
        self.nodes = 0
        self.first_row = 0
        self.kept: dict[int, int] = {}  # by row: how many of the nodes stay

    def allocate(self, rows: int) -> None:
        self.tensors = [tensor.new_zeros(rows, *tensor.shape[1:]) for tensor in self.tensors]
        self.calls, self.kept = [], {}

    @contextmanager
    def stepping(self, rows: slice, nodes: int) -> Iterator[None]:
        """Around a pass of the model. What it adds counts only once `kept` says so."""
        self.settle()
        self.nodes, self.first_row = nodes, rows.start
        self._lend([tensor[rows].clone() for tensor in self.tensors])
        with ExitStack() as hooks:
            for module in self.modules:
                hooks.enter_context(module.register_forward_pre_hook(self._record, with_kwargs=True))
            yield

    def _record(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        self.calls.append(_Call(module, args, kwargs))

    def settle(self) -> None:
        """Bring the states up to the kept nodes. Requests that keep as many run together."""
        for count in sorted(set(self.kept.values()) - {0}, reverse=True):  # all nodes first: those states are at hand
            rows = [row for row, kept in self.kept.items() if kept == count]
            in_step = [row - self.first_row for row in rows]
            if count == self.nodes:
                states = [state[in_step] for state in self._in_cache()]
            else:
                states = self._run_again(rows, in_step, count)
            for tensor, state in zip(self.tensors, states, strict=True):
                tensor.index_copy_(0, to_device(rows, tensor.device), state.to(tensor.dtype))
        self.calls, self.kept = [], {}

    def _run_again(self, rows: list[int], in_step: list[int], count: int) -> list[Tensor]:
        def cut(value: Any) -> Any:
            is_state = isinstance(value, Tensor) and value.ndim == 3
            return value[in_step, :count] if is_state else value

        self._lend([tensor[rows] for tensor in self.tensors])
        for module, args, kwargs in self.calls:
            module(*map(cut, args), **{name: cut(value) for name, value in kwargs.items()})
        return self._in_cache()

    def _lend(self, states: list[Tensor]) -> None:
        for place, state in zip(self.places, states, strict=True):
            place.states[place.index] = state

    def _in_cache(self) -> list[Tensor]:
        return [place.states[place.index] for place in self.places]


def _convolves(module: nn.Module) -> bool:
    """Every recurrent module in transformers starts with a short convolution."""
    return any(isinstance(part, torch.nn.Conv1d) for part in module.modules())
