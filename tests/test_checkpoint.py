import json

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, open_checkpoint, save_drafter

BLOCK = ["attention_norm", "mlp.down", "mlp.gate_up", "mlp_norm", "out", "qkv"]
COMMON = ["embedding_norm", "stack.norm", *(f"stack.blocks.0.{name}" for name in BLOCK)]
VERSION_1 = {
    "eagle3": [*COMMON, "fc", "head", "tap_norms.0", "tap_norms.1", "tap_norms.2"],
    "mtp": [*COMMON, "join", "state_norm"],
}


@pytest.mark.parametrize("kind", VERSION_1)
def test_format_version_1_opens(source, tmp_path, kind):
    """Written out by name, so that no change of ours can change it unnoticed."""
    ours = tiny.make_drafter(source, [1, 4, 6], kind=kind).cpu().state_dict()
    tensors = {name: ours[name] for name in ["vocabulary", *(f"{name}.weight" for name in VERSION_1[kind])]}
    profile = {"temperature": 1.0, "acceptance": 0.6, "miss": 0.6, "power": 0.7, "lookup_acceptance": 0.2}
    save_file(tensors, tmp_path / "model.safetensors", {"foredraft": json.dumps({"profile": profile, "figures": {}})})
    drafter = {"kind": kind, "layers": 1, "vocabulary": 3, "taps": None, "norm_taps": True, "norm_output": True}
    target = {"name": source.name, "fingerprint": source.fingerprint, "template": {}}
    (tmp_path / "config.json").write_text(
        json.dumps({"foredraft_format": 1, "target": target, "drafter": drafter, "recipe": {}})
    )
    loaded = Checkpoint(str(tmp_path)).read()
    torch.testing.assert_close(loaded.state_dict(), ours, atol=0, rtol=0)
    assert loaded.profile == tiny.PROFILE
    assert kind == "eagle3" or not loaded.settings.blank_first
    with pytest.raises(ForedraftError, match="neither that model nor a fine-tune"):
        Checkpoint(str(tmp_path), tiny.make_target(tmp_path / "stranger", seed=1).name)


def test_with_a_tied_target_every_missing_tensor_is_named(tmp_path):
    source = tiny.make_target(tmp_path / "target", vocab_size=16, tie_word_embeddings=True)
    drafter, path = tiny.make_drafter(source, list(range(0, 16, 2))), tmp_path / "model.safetensors"
    drafter.head.weight.data += 1
    save_drafter(drafter, tmp_path, {}, {})
    torch.testing.assert_close(Checkpoint(str(tmp_path)).read().state_dict(), drafter.cpu().state_dict())
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    faults = [
        ({key: value for key, value in tensors.items() if key != name}, f"lacks the tensor {name}") for name in tensors
    ]
    faults += [
        (tensors | {"stray": torch.ones(1)}, "unknown tensor stray"),
        (tensors | {"fc.weight": torch.ones(2)}, "fc.weight of shape"),
    ]
    for stored, message in faults:
        save_file(stored, path)
        with pytest.raises(ForedraftError, match=message):
            Checkpoint(str(tmp_path)).read()


def test_a_drafter_knows_its_target(source, checkpoints, tmp_path):
    other = tiny.make_target(tmp_path / "other", seed=1)
    with pytest.raises(ForedraftError, match="made for another target"):
        open_checkpoint(checkpoints["eagle3"], other.name)
    assert open_checkpoint(checkpoints["eagle3"], tiny.make_target(tmp_path / "copy").name).target.name.endswith("copy")


def test_a_language_model_needs_a_target_with_its_tokens(source, checkpoints, tmp_path):
    with pytest.raises(ForedraftError, match=r"set target\.name"):
        open_checkpoint(checkpoints["lm"])
    other = tiny.make_target(tmp_path)
    other.tokenizer.add_tokens(["new"])
    other.tokenizer.save_pretrained(tmp_path)
    with pytest.raises(ForedraftError, match="another tokenizer"):
        open_checkpoint(other.name, source.name)


def test_a_cut_off_or_newer_checkpoint_is_refused(source, tmp_path):
    save_drafter(tiny.make_drafter(source), tmp_path, {}, {})
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ForedraftError, match=r"model\.safetensors cannot be read"):
        Checkpoint(str(tmp_path))
    (tmp_path / "config.json").write_text('{"foredraft_format": 99}')
    with pytest.raises(ForedraftError, match="version 99"):
        Checkpoint(str(tmp_path))
