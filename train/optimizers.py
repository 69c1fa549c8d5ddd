"""Muon or AdamW, and the learning rate's course."""

import torch
from torch.optim import Optimizer

from foredraft.models.drafter import Drafter
from foredraft.train.settings import TrainSettings

WARM_UP = 0.03


def make_optimizers(drafter: Drafter, settings: TrainSettings) -> list[Optimizer]:
    """Muon takes the matrices but the head. Its steps are scaled to AdamW's, so one rate serves both."""
    learning = [parameter for parameter in drafter.parameters() if parameter.requires_grad]
    gains = [parameter for parameter in learning if parameter.ndim < 2]
    head = [parameter for parameter in learning if parameter is drafter.head.weight]
    matrices = [parameter for parameter in learning if parameter.ndim == 2 and parameter is not drafter.head.weight]
    muon = settings.optimizer == "muon"
    groups: list[dict] = [{"params": head if muon else head + matrices}, {"params": gains, "weight_decay": 0.0}]
    rate, decay = settings.learning_rate, settings.weight_decay
    adamw = torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), weight_decay=decay, fused=True)
    return (
        [adamw, torch.optim.Muon(matrices, rate, decay, momentum=0.9, adjust_lr_fn="match_rms_adamw")]
        if muon
        else [adamw]
    )


def learning_rate(step: int, steps: int, settings: TrainSettings) -> float:
    """A short linear rise, then a linear fall to zero. `step` counts from 0."""
    return settings.learning_rate * min((step + 1) / max(WARM_UP * steps, 1), 1 - step / steps)
