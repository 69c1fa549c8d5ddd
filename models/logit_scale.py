"""The scale of a new drafter's logits, beside a target that scales or caps its own."""

import torch
from torch.func import functional_call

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
    norms = [child for child in source.skeleton.get_decoder().children() if "Norm" in type(child).__name__]
    name = source.stored_name(norms[-1]) if norms else None
    if name is None:
        return 1.0
    weight = source.weights[name].float()
    signs = (-1.0) ** torch.arange(len(weight))
    parameters = {key: torch.zeros_like(weight) for key, _ in norms[-1].named_parameters()} | {"weight": weight}
    return functional_call(norms[-1], parameters, signs[None]).abs().median().item()
