"""Muon or AdamW, and the learning rate's schedule."""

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
    """Muon takes the matrices but the tables. Its steps are scaled to AdamW's, so one rate serves both.

    `target` are the parameters of a target that learns too, by AdamW at a rate of its own.
    """
    shared = dict.fromkeys(target)
    trainable = [parameter for parameter in drafter.parameters() if parameter.requires_grad and parameter not in shared]
    vectors = [parameter for parameter in trainable if parameter.ndim < 2]
    tables = dict.fromkeys(drafter.tables())
    by_token = [parameter for parameter in trainable if parameter in tables]
    experts = [parameter for parameter in trainable if parameter.ndim > 2]
    matrices = [parameter for parameter in trainable if parameter.ndim == 2 and parameter not in tables]
    muon = settings.optimizer == "muon"
    rate, decay = settings.peak_rate, settings.weight_decay
    groups: list[dict] = [
        {"params": by_token + experts + ([] if muon else matrices)},
        {"params": vectors, "weight_decay": 0.0},
        {"params": list(shared), "weight_decay": 0.0, "rate_scale": settings.target_learning_rate / rate},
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


def learning_rate(step: int, first_step: int, steps: int, peak: float) -> float:
    """A short linear warm-up from `first_step`, then a linear decay to zero at `steps`. Steps count from 0.

    A run that grows warms up only to the rate that a run of the new length would have there. So the more a drafter
    has learnt beside what is to come, the less it is disturbed.
    """
    warm_up = (step - first_step + 1) / max(WARM_UP * (steps - first_step), 1)
    return peak * min(warm_up * (1 - first_step / steps), 1 - step / steps)


def set_rate(optimizers: list[Optimizer], rate: float) -> None:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = rate * group.get("rate_scale", 1)
