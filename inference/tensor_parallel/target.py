"""The `Target` that passes each call to a worker on each device."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.inference.tensor_parallel.group import WorkerGroup
from foredraft.inference.tensor_parallel.tensors import by_value, received
from foredraft.models.source import Source
from foredraft.models.targets.sharding import TENSOR_PARALLEL, distributed_config


class TensorParallelTarget:
    """If its workers have ended, by an error, Ctrl-C or `close`, the next `reserve` starts new ones."""

    def __init__(self, source: Source, dtype: torch.dtype, device: torch.device, devices: list[torch.device]) -> None:
        self.model: nn.Module = source.skeleton
        self.sizes, self.layers, self.dtype = source.sizes, source.layers, dtype
        self.device, self.devices = device, tuple(devices)
        self._load = ["load", source.name, str(dtype).removeprefix("torch."), distributed_config(source, len(devices))]
        self._deferred: list[list] = []  # calls without a result go with the next one, so a round is one message
        shard = self._start()
        self.path = f"{shard['path']}, {TENSOR_PARALLEL}"
        self.trees: bool = shard["trees"]
        self.kv_bytes_per_token: int = shard["kv_bytes_per_token"] * len(devices)

    def _start(self) -> dict[str, Any]:
        self.group = WorkerGroup(self.devices)
        try:
            return self.group.call([self._load])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.group.stop()

    def reserve(self, rows: int, slots: int) -> None:
        self._deferred = []
        if not self.group.running:
            self._start()
        self._call("reserve", rows, slots)

    def release(self) -> None:
        self._deferred = []
        if self.group.running:
            self._call("release")

    def arrange(self, requests: list[int], longest: int | None = None) -> None:
        self._deferred.append(["arrange", list(requests), longest])

    def share_prefix(self, length: int, rows: int) -> None:
        self._deferred.append(["share_prefix", length, rows])

    def roll_back(self, row: int, length: int, accepted: Sequence[int]) -> None:
        self._deferred.append(["roll_back", row, length, list(accepted)])

    def prefill(
        self, tokens: Tensor, taps: tuple[int, ...], first_row: int, start: int, lengths: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        states, tapped = self._call("prefill", tokens, taps, first_row, start, lengths)
        return states, tapped

    def logits(self, states: Tensor) -> Tensor:
        (logits,) = self._call("logits", states)
        return logits

    def score(
        self, tokens: Tensor, positions: Tensor, tree_mask: Tensor, lengths: list[int], taps: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        logits, tapped = self._call("score", tokens, positions, tree_mask, lengths, taps)
        return logits, tapped

    def _call(self, name: str, *arguments: Any) -> list[Tensor]:
        calls, self._deferred = [*self._deferred, [name, *map(by_value, arguments)]], []
        return [received(output, self.device) for output in self.group.call(calls)]
