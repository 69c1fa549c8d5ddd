"""A new drafter starts in the scale of its teacher's logits."""

import families
import pytest
import tiny
import torch

from foredraft.models.drafter import drafter_class, drafter_settings
from foredraft.models.logit_scale import start_at_teachers_scale


def new_drafter(target, kind):
    drafter = drafter_class(kind)(drafter_settings(kind), target, torch.arange(32))
    start_at_teachers_scale(drafter)
    return drafter


@pytest.mark.parametrize(
    ("family", "changes", "gain"),
    [("granite", {"logits_scaling": 6.0}, 3.5), ("gemma2", {}, 22), ("llama", {}, 1)],
    ids=["scaled", "capped, with one added to its gains", "neither"],
)
def test_the_last_norm_takes_the_targets_gain_and_scale(tmp_path, family, changes, gain):
    tiny.make_target(tmp_path, family, **changes)
    target = families.edit(tmp_path, lambda tensors: tensors["model.norm.weight"][3:].fill_(21))
    for kind in "eagle3", "mtp":
        assert new_drafter(target, kind).stack.norm.weight.tolist() == pytest.approx([gain] * 32, rel=1e-4)


def test_an_untrained_medusa_repeats_the_targets_logits(tmp_path):
    target = tiny.make_target(tmp_path, "granite", logits_scaling=6.0)
    output = tiny.reference(target)(torch.arange(9, device=tiny.DEVICE)[None], output_hidden_states=True)
    drafter = new_drafter(target, "medusa").to(tiny.DEVICE)
    hidden = drafter(None, drafter.read(output.hidden_states[-1]), None).hidden
    torch.testing.assert_close(drafter.head(hidden), output.logits)
