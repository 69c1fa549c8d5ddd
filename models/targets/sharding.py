"""A target too large for one device: each of several holds a run of its layers, with their keys and values."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor

from foredraft.models.common.hardware import free_memory, local_ranks, pick_device
from foredraft.models.errors import ForedraftError, require
from foredraft.models.layers import Attention, Context, Rope, Shard, Sizes, Stack

log = logging.getLogger(__name__)

MAX_WEIGHTS_FRACTION = 0.85  # of a device's free memory: weights that take more leave too little for a cache


def choose_devices(
    weights: int, home: torch.device, named: Sequence[str] | None, taken: torch.device | None
) -> list[torch.device]:
    """Where this rank keeps a target of `weights` bytes. A machine's devices are dealt to its ranks in turn.

    `taken` is the speculator's device, which is left out if the others are enough.
    """
    rank, ranks = int(os.environ.get("LOCAL_RANK", 0)), local_ranks()
    if named is not None:
        require(len(named) >= ranks, "target.devices", list(named), f"a device or more for each of {ranks} ranks")
        devices = [pick_device(name, "target.devices") for name in named[rank::ranks]]
    elif home.type == "cpu" or weights <= MAX_WEIGHTS_FRACTION * free_memory(home):
        return [home]
    else:
        indices = range(home.index % ranks, torch.accelerator.device_count(), ranks)
        devices = [torch.device(home.type, index) for index in indices]
        others = [device for device in devices if device != taken]
        if others and weights <= MAX_WEIGHTS_FRACTION * len(others) * min(map(free_memory, others)):
            devices = others
    for device in devices:
        share = weights * devices.count(device) / len(devices)
        if device.type != "cpu" and share > free_memory(device):
            raise ForedraftError(
                f"the target takes {share / 1e9:.1f} GB of {device}, which has {free_memory(device) / 1e9:.1f} GB "
                "free: start fewer ranks on a machine, or name more devices in target.devices"
            )
    if len(devices) > 1:
        log.info("The target's %.1f GB are spread over %s", weights / 1e9, ", ".join(map(str, devices)))
    return devices


def split(layers: Sequence[int], devices: Sequence[torch.device]) -> list[Shard]:
    """Runs of about equal size. `layers` has the bytes of each, and a layer goes where its middle falls."""
    middles = [end - size / 2 for end, size in zip(accumulate(layers), layers, strict=True)]
    runs = groupby(int(middle / sum(layers) * len(devices)) for middle in middles)
    return [Shard(devices[index], len(list(run))) for index, run in runs]


def working_on(device: torch.device) -> AbstractContextManager[Any]:
    """Compiled code runs on the current device's stream, wherever its tensors are."""
    return nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


class ShardedStack(Stack):
    """The state goes from device to device, and comes back to the norm's."""

    def __init__(self, sizes: Sizes, blocks: Sequence[Any], rope: Rope, shards: list[Shard]) -> None:
        super().__init__(sizes, blocks, rope)
        self._shards, self.capturable = shards, False

    def shards(self) -> list[Shard]:
        return self._shards

    def states(self, x: Tensor, context: Context, token_embeds: Tensor | None = None) -> Iterator[Tensor]:
        home, blocks = x.device, enumerate(self.blocks)
        cos, sin = self.rope(context.positions.to(home), x.dtype)
        for device, layers in self._shards:
            x, cos, sin = x.to(device), cos.to(device), sin.to(device)
            for _ in range(layers):
                yield x
                layer, block = next(blocks)
                with working_on(device):
                    x = block(x, cos, sin, context.attention(layer, block.window), None)
        yield x
        yield self.norm(x.to(home))


class ShardedContext:
    """One context for each shard, as one."""

    def __init__(self, contexts: Sequence[Context], shards: Sequence[Shard]) -> None:
        self.positions = contexts[0].positions
        pairs = zip(contexts, shards, strict=True)
        self.layers = [(context, layer) for context, shard in pairs for layer in range(shard.layers)]

    def attention(self, layer: int, window: int | None) -> Attention:
        context, local_layer = self.layers[layer]
        return context.attention(local_layer, window)
