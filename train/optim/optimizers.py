"""Muon or AdamW, and the learning rate's course."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from foredraft.models.common.hardware import DTYPES, choose_dtype
from foredraft.models.drafter import Drafter
from foredraft.models.layers import Block
from foredraft.train.optim.muon import Muon
from foredraft.train.settings import TrainSettings

WARM_UP = 0.03


def make_optimizers(drafter: Drafter, settings: TrainSettings, target: Iterable[nn.Parameter] = ()) -> list[Optimizer]:
    """Muon takes the matrices but the head. Its steps are scaled to AdamW's, so one rate serves both.

    `target` are the parameters of a target that learns too, by AdamW at a rate of its own.
    """
    shared = dict.fromkeys(target)
    learning = [parameter for parameter in drafter.parameters() if parameter.requires_grad and parameter not in shared]
    gains = [parameter for parameter in learning if parameter.ndim < 2]
    head = [parameter for parameter in learning if parameter is drafter.head.weight]
    stacked = [parameter for parameter in learning if parameter.ndim > 2]  # a layer's experts
    matrices = [parameter for parameter in learning if parameter.ndim == 2 and parameter is not drafter.head.weight]
    muon, rate, decay = settings.optimizer == "muon", settings.peak_rate, settings.weight_decay
    groups: list[dict] = [
        {"params": head + stacked + ([] if muon else matrices)},
        {"params": gains, "weight_decay": 0.0},
        {"params": list(shared), "weight_decay": 0.0, "share": settings.target_learning_rate / rate},
    ]
    groups = [group for group in groups if group["params"]]
    optimizers: list[Optimizer] = [torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), weight_decay=decay, fused=True)]
    if muon:
        dtype = DTYPES[choose_dtype(settings.dtype, drafter.head.weight.device)]
        fused: dict[Tensor, list[int]] = {
            block.qkv.weight: [heads * block.sizes.head_dim for heads in block.sizes.qkv_heads]
            for block in drafter.modules()
            if isinstance(block, Block)
        }
        optimizers.append(Muon(matrices, rate, decay, dtype, fused))
    return optimizers


def learning_rate(step: int, steps: int, settings: TrainSettings) -> float:
    """A short linear rise, then a linear fall to zero. `step` counts from 0."""
    return settings.peak_rate * min((step + 1) / max(WARM_UP * steps, 1), 1 - step / steps)


def set_rate(optimizers: list[Optimizer], rate: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("share", 1)
