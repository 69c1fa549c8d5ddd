"""CUDA graphs: a step whose shapes keep coming back is launched as one piece."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

MOST_SHAPES = 512


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: tuple[Tensor | None, ...]


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()
        self.known: OrderedDict[Hashable, _Graph | None] = OrderedDict()
        self.busy = False

    def run(self, key: Hashable, step: Callable[..., tuple], *inputs: Tensor) -> tuple:
        """`key` must cover all that `step` depends on, apart from `inputs`. Running it twice must be harmless."""
        if self.busy:  # a step inside a step is part of the outer graph
            return step(*inputs)
        self.busy = True
        try:
            return self._run((key, *(tensor.shape for tensor in inputs)), step, inputs)
        finally:
            self.busy = False

    def _run(self, key: Hashable, step: Callable[..., tuple], inputs: tuple[Tensor, ...]) -> tuple:
        if key not in self.known:
            self.known[key] = None
            if len(self.known) > MOST_SHAPES:
                self.known.popitem(last=False)
            return step(*inputs)
        self.known.move_to_end(key)
        captured = self.known[key] = self.known[key] or self._capture(step, inputs)
        for static, tensor in zip(captured.inputs, inputs, strict=True):
            static.copy_(tensor)
        captured.graph.replay()
        # Copies, because the graphs share their memory.
        return tuple(None if tensor is None else tensor.clone() for tensor in captured.outputs)

    def _capture(self, step: Callable[..., tuple], inputs: tuple[Tensor, ...]) -> _Graph:
        static = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            step(*static)  # libraries set up their workspaces for each stream, which a capture does not allow
            graph.capture_begin(self.pool)
            outputs = step(*static)
            graph.capture_end()
        current.wait_stream(self.stream)
        return _Graph(graph, static, outputs)
