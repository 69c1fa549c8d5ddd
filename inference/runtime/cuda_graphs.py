"""CUDA graphs: a step whose shapes keep coming back is launched as one piece."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

MOST_SHAPES = 512


class Recorder:
    """All that needs a GPU. Its graphs share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def works_on(device: torch.device) -> bool:
        return device.type == "cuda"

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Returns what replays it."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            work()  # libraries set up their workspaces for each stream, which a capture does not allow
            graph.capture_begin(self.pool)
            work()
            graph.capture_end()
        current.wait_stream(self.stream)
        return graph.replay

    def release(self) -> None:
        """Once all its graphs are gone. A pool cannot be used again after that."""
        self.pool = torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()


class _Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Tensor]
    outputs: list[Tensor | None]


class _Seen(NamedTuple):
    """A step that has run once."""

    outputs: list[Tensor | None]  # on the meta device


def has_graphs(device: torch.device) -> bool:
    return Recorder.works_on(device)


class CudaGraphs:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.recorder = Recorder(device)
        self.known: OrderedDict[Hashable, _Graph | _Seen] = OrderedDict()
        # All graphs write their n-th output to the same place, or else each would hold logits of its own.
        self.buffers: dict[tuple[int, torch.dtype], Tensor] = {}
        self.busy = False
        self.captures = 0

    def run(self, key: Hashable, step: Callable[..., tuple], *inputs: Tensor) -> tuple:
        """`key` must cover all that `step` depends on, apart from `inputs`. Running it twice must be harmless."""
        if self.busy:  # a step inside a step is part of the outer graph
            return step(*inputs)
        self.busy = True
        try:
            return self._run((key, *(tensor.shape for tensor in inputs)), step, inputs)
        finally:
            self.busy = False

    def clear(self) -> None:
        """Drop all graphs, and free their memory."""
        if self.known:
            self.known.clear()
            self.buffers.clear()
            self.recorder.release()

    def _run(self, key: Hashable, step: Callable[..., tuple], inputs: tuple[Tensor, ...]) -> tuple:
        if key not in self.known:
            outputs = step(*inputs)
            self.known[key] = _Seen([None if tensor is None else tensor.to("meta") for tensor in outputs])
            if len(self.known) > MOST_SHAPES:
                self.known.popitem(last=False)
            return outputs
        self.known.move_to_end(key)
        graph = self.known[key]
        if isinstance(graph, _Seen):
            graph = self.known[key] = self._capture(step, inputs, graph)
        for static, tensor in zip(graph.inputs, inputs, strict=True):
            static.copy_(tensor)
        graph.replay()
        return tuple(None if tensor is None else tensor.clone() for tensor in graph.outputs)

    def _capture(self, step: Callable[..., tuple], inputs: tuple[Tensor, ...], seen: _Seen) -> _Graph:
        static = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
        outputs = [None if like is None else self._output(index, like) for index, like in enumerate(seen.outputs)]

        def work() -> None:
            for output, tensor in zip(outputs, step(*static), strict=True):
                if output is not None:
                    output.copy_(tensor)

        self.captures += 1
        return _Graph(self.recorder.record(work), static, outputs)

    def _output(self, index: int, like: Tensor) -> Tensor:
        """A buffer at least doubles when it grows, since earlier graphs keep the old one."""
        key, size = (index, like.dtype), like.numel()
        held = len(self.buffers[key]) if key in self.buffers else -1
        if size > held:
            self.buffers[key] = like.new_empty(max(size, 2 * held), device=self.device)
        return self.buffers[key][:size].view(like.shape)
