"""A target too large for one device: which devices hold it, and how it is split over them."""

import os
import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import nn

from foredraft.models.common.hardware import free_memory, local_ranks, pick_device
from foredraft.models.errors import ForedraftError, require
from foredraft.models.source import Source
from foredraft.models.targets.pretrained import loaded_bytes

Device = TypeVar("Device")

TENSOR_PARALLEL = "tensor-parallel"  # as the report calls it
MAX_WEIGHTS_FRACTION = 0.85  # of a device's free memory: weights that take more leave too little for a cache
# The dimension of a weight that each style in transformers' plans cuts into equal parts.
SPLIT_DIMENSIONS = {"colwise": -2, "rowwise": -1, "grouped_gemm": 0}


def choose_devices(
    source: Source, dtype: torch.dtype, home: torch.device, named: Sequence[str] | None, taken: torch.device | None
) -> list[torch.device]:
    """Where this rank keeps the target. A machine's devices are dealt to its ranks in turn.

    `home` has the target's inputs and outputs, and `taken` is the speculator's device.
    """
    rank, ranks = int(os.environ.get("LOCAL_RANK", 0)), local_ranks()
    if named is None and home.type == "cpu":
        return [home]
    weights = loaded_bytes(source, dtype, home)
    if named is not None:
        require(len(named) >= ranks, "target.devices", list(named), f"a device or more for each of {ranks} ranks")
        devices = [pick_device(name, "target.devices") for name in named[rank::ranks]]
    elif weights <= MAX_WEIGHTS_FRACTION * free_memory(home):
        return [home]
    else:
        indices = range(home.index % ranks, torch.accelerator.device_count(), ranks)
        ours = [home, *(torch.device(home.type, index) for index in indices if index != home.index)]
        devices = usable_devices(source, weights, ours, taken, min(map(free_memory, ours)))
    for device in devices:
        share = weights * devices.count(device) / len(devices)
        if device.type != "cpu" and share > free_memory(device):
            raise ForedraftError(
                f"the target takes {share / 1e9:.1f} GB of {device}, which has {free_memory(device) / 1e9:.1f} GB "
                "free: start fewer ranks on a machine, or name more devices in target.devices"
            )
    return devices


def usable_devices(
    source: Source, weights: int, devices: Sequence[Device], taken: Device | None, free_bytes: float
) -> list[Device]:
    """As many as the target divides among, and if possible without the one that is `taken`."""
    others = [device for device in devices if device != taken]

    def fits(count: int) -> bool:
        return weights <= MAX_WEIGHTS_FRACTION * count * free_bytes

    for candidates in others, list(devices):
        for count in range(len(candidates), 1, -1):
            if fits(count) and why_not_divisible(source, count) is None:
                return candidates[:count]
    return others if fits(len(others)) else list(devices)


def why_not_parallel(source: Source, devices: Sequence[torch.device]) -> str | None:
    """Why the target cannot run tensor-parallel on these devices. None if it can."""
    if len({device.type for device in devices}) > 1:
        return "its devices are of several kinds"
    if len(devices) == 1 or (devices[0].type != "cpu" and len(set(devices)) < len(devices)):
        return "its devices are not several different ones"
    return why_not_divisible(source, len(devices))


def why_not_divisible(source: Source, count: int) -> str | None:
    if source.adapter:
        return "it has an adapter"
    if source.quantisation and not source.fp8_block:
        return "it is quantised, and not as block FP8"
    if source.sizes.kv_heads % count:
        return f"its {source.sizes.kv_heads} KV heads do not divide among {count} devices"
    model, block = source.skeleton, max(source.fp8_block or [1])
    plan = model.tp_plan | (model._ep_plan if _needs_expert_plan(model) else {})
    in_layers = {parameter for layer in source.decoder_layers for parameter in layer.parameters()}
    split = 0
    for name, parameter in model.named_parameters():
        dimension = _split_dimension(name, plan)
        if parameter in in_layers and dimension is not None and parameter.ndim > 1:
            unit = 1 if dimension == 0 else block
            if parameter.shape[dimension] % (count * unit):
                return f"its {name} does not divide among {count} devices"
            split += parameter.numel()
    if split < sum(parameter.numel() for parameter in in_layers) / 2:  # each device would hold most of the weights
        return f"transformers has no plan that splits {source.family}"
    return None


def _split_dimension(name: str, plan: dict[str, str]) -> int | None:
    pattern = re.sub(r"\.\d+\.", ".*.", name)
    style = plan.get(pattern) or plan.get(pattern.rpartition(".")[0], "")
    return next((dimension for kind, dimension in SPLIT_DIMENSIONS.items() if kind in style), None)


def _needs_expert_plan(model: Any) -> bool:
    """Where the tensor-parallel plan leaves the experts whole, each device takes some of them."""
    return bool(model._ep_plan) and "moe_tp_experts" not in model.tp_plan.values()


def distributed_config(source: Source, count: int) -> dict[str, Any]:
    """For `from_pretrained`. Releases differ in which of the experts' keys they read."""
    experts = {"ep_size": count, "enable_expert_parallel": True} if _needs_expert_plan(source.skeleton) else {}
    return {"tp_size": count, **experts}


def device_map(source: Source, home: torch.device, devices: Sequence[torch.device]) -> dict[str, torch.device]:
    """For `from_pretrained`: runs of layers of about equal size, and all else on `home`."""
    layers = source.decoder_layers
    sizes = [sum(parameter.numel() for parameter in layer.parameters()) for layer in layers]
    middles = [(end - size / 2) / sum(sizes) for end, size in zip(accumulate(sizes), sizes, strict=True)]
    places = {layer: devices[int(middle * len(devices))] for layer, middle in zip(layers, middles, strict=True)}

    def place(path: str, module: nn.Module) -> dict[str, torch.device]:
        """accelerate wants no entry inside another."""
        if module in places or places.keys().isdisjoint(module.modules()):
            return {path: places.get(module, home)}
        prefix = f"{path}." if path else ""
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        found = {prefix + name: home for name, _ in own}
        for name, child in module.named_children():
            found |= place(prefix + name, child)
        return found

    return place("", source.skeleton)
