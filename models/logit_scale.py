"""The scale of a new drafter's logits, beside a target that scales or caps its own."""

import torch

from foredraft.models.drafter import TrainableDrafter
from foredraft.models.source import Source


@torch.no_grad()
def start_at_teachers_scale(drafter: TrainableDrafter) -> None:
    """The scale goes into weights that are trained and exported anyway, so a runtime needs to know nothing of it."""
    transform = drafter.source.logit_transform
    if transform.scale == 1 and transform.cap is None:
        return
    if drafter.stack.blocks:
        drafter.stack.norm.weight.mul_(transform.scale * _last_gain(drafter.source))
    elif "head.weight" not in drafter.borrowed:  # as Medusa's, it reads the target's own normed state
        drafter.head.weight.mul_(transform.scale)


def _last_gain(source: Source) -> float:
    """The median gain of the target's last norm, which may outweigh the scale: Granite 3.1 1B has 22 against 1/6.

    It is measured on a vector that norming leaves as it is, because some families add one to the stored weights.
    """
    if (norm := source.outer.final_norm()) is None:
        return 1.0
    signs = (-1.0) ** torch.arange(source.sizes.hidden)
    gains = norm(signs[None]) - norm(torch.zeros_like(signs[None]))
    return gains.abs().median().item()
