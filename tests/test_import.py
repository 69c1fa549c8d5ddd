"""Other programs' drafters: read, run, adapted, and written back."""

import json
import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import families
import published
import pytest
import tiny
import torch
from huggingface_hub import constants
from published import TAPS
from safetensors.torch import load_file
from test_export import assert_drafts_alike

from foredraft import stages
from foredraft.inference.engine import Engine
from foredraft.inference.settings import DecodeSettings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats import weights
from foredraft.models.formats.checkpoint import Checkpoint, open_checkpoint
from foredraft.models.formats.export import export_drafter
from foredraft.models.settings import DrafterSettings, TargetSettings

SCALED = {"rope_theta": 12345.0, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}
WINDOWED = {"use_sliding_window": True, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
# The format that gives the same tensors back, how the files are written, and the drafter.
CASES = {
    "original": ("sglang", {"file": "pytorch_model.bin"}, {"prefix": "midlayer", "dtype": torch.float16}),
    "narrow": (
        "sglang",
        {"file": "pytorch_model.bin", "shards": 2},
        {"prefix": "midlayer", "layer": {"hidden_size": 24}, "target_hidden_size": 32, "embedding": "own"},
    ),
    "specforge": (
        "sglang",
        {"shards": 3},
        {"prefix": "midlayer", "layer": SCALED, "eagle_config": {TAPS: [0, 2, 6]}, "embedding": "target's"},
    ),
    "plain": (
        "vllm",
        {},
        {"layer": {"attention_bias": True}, TAPS: [0, 7], "fc_norm": True, "draft_vocab_size": 32, "embedding": "own"},
    ),
    "last state": (
        "vllm",
        {},
        {"layer": {"mlp_bias": True}, "eagle_config": {TAPS: [], "use_aux_hidden_state": False}},
    ),
    "speculators": (
        "speculators",
        {},
        {"layer": {"model_type": "qwen3", "num_hidden_layers": 2, **WINDOWED}, "speculators": True}
        | {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True, "embedding": "target's"},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_an_import_drafts_the_same_tokens_and_goes_back_unchanged(source, tmp_path, case):
    format, files, drafter = CASES[case]
    config, tensors = published.make(source, **drafter)
    checkpoint = open_checkpoint(published.write(tmp_path / "in", config, tensors, **files), source.name)
    assert_drafts_alike(checkpoint, config, tensors)
    assert checkpoint.settings.own_embedding == (drafter.get("embedding") == "own")
    export_drafter(checkpoint, format, tmp_path / "out")
    exported, written = published.read(tmp_path / "out")
    torch.testing.assert_close(written, tensors, atol=0, rtol=0)
    assert_drafts_alike(checkpoint, exported, written)


def test_a_bias_in_fc_is_computed_and_goes_back_to_sglang(source, tmp_path):
    config, tensors = published.make(source, prefix="midlayer", bias=True)
    checkpoint = Checkpoint(published.write(tmp_path / "in", config, tensors), source.name)
    assert_drafts_alike(checkpoint, config, tensors)
    export_drafter(checkpoint, "sglang", tmp_path / "out")
    torch.testing.assert_close(published.read(tmp_path / "out")[1], tensors, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["mimo", "deepseek_v3", "glm4_moe", "qwen3_next"])
def test_native_mtp_goes_back_unchanged(tmp_path, family):
    target = families.make_with_mtp(tmp_path / "target", family)
    export_drafter(open_checkpoint(target.name), "vllm", tmp_path / "out")
    stored, written = load_file(tmp_path / "target" / "model.safetensors"), published.read(tmp_path / "out")[1]
    shared = ("model.embed_tokens.", "lm_head.") if family in ("mimo", "qwen3_next") else ()
    module = families.mtp_module(stored) | {name: x for name, x in stored.items() if name.startswith(shared)}
    torch.testing.assert_close(written, module, atol=0, rtol=0)


def test_an_import_decodes_under_ssd_with_default_settings(source, verifier, tmp_path):
    name = published.write(tmp_path, *published.make(source, **CASES["narrow"][2]))
    with Engine(
        name, DecodeSettings("ssd", 5, dtype="float32", max_new_tokens=12), TargetSettings(source.name)
    ) as engine:
        (answer,) = engine.generate(["hello"])
    assert answer.tokens == tiny.generated(tiny.reference(source), answer.request)


@pytest.mark.parametrize("case", ["narrow", "speculators"])
def test_adapting_starts_from_the_import_and_keeps_its_architecture(source, prompts, tmp_path, case):
    name = published.write(tmp_path / "in", *published.make(source, **CASES[case][2]))
    config = replace(tiny.config(source, tmp_path / "out", prompts, steps=2), init=name, drafter=DrafterSettings())
    before, after = Checkpoint(name, source.name), Checkpoint(str(stages.train(config)))
    assert after.settings == before.settings
    for tensor in ("vocabulary", "embedding.weight"):
        assert torch.equal(after.read().state_dict()[tensor], before.read().state_dict()[tensor])
    torch.testing.assert_close(after.read().state_dict(), before.read().state_dict(), atol=0.1, rtol=0)


def test_a_hub_id_is_read_from_the_hubs_cache(source, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--drafter", "a" * 40
    (repository / "snapshots").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    config, tensors = published.make(source, speculators=True)
    published.write(repository / "snapshots" / commit, config, tensors, "pytorch_model.bin", shards=2)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(weights, "cached_file", ask := Mock(wraps=weights.cached_file))
    assert torch.equal(Checkpoint("someone/drafter").read().fc.weight, tensors["fc.weight"])
    asked = [call.args for call in ask.call_args_list]
    assert len(asked) == len(set(asked))  # online, each is a request
    with pytest.raises(ForedraftError, match="checkpoint=someone/other does not exist"):
        open_checkpoint("someone/other")


def test_every_missing_extra_or_misshapen_tensor_is_named(source, tmp_path):
    config, tensors = published.make(source, prefix="midlayer", norm_before_fc=True)
    faults = [({key: x for key, x in tensors.items() if key != name}, f"lacks the tensor {name}") for name in tensors]
    faults = [fault for fault in faults if not fault[1].endswith("t2d")]  # d2t says the same
    faults += [(tensors | {name: tensor[1:]}, name) for name, tensor in tensors.items() if name != "t2d"]
    faults += [(tensors | {"midlayer.post_norm.weight": torch.ones(1)}, "unknown tensor midlayer.post_norm")]
    faults += [(tensors | {"d2t": -torch.arange(16)}, "draft vocabulary")]
    for stored, message in faults:
        with pytest.raises(ForedraftError, match=message):
            Checkpoint(published.write(tmp_path, config, stored), source.name)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 64}, "another target: one with vocab_size 64"),
        ({"target_hidden_size": 64}, "another target: one with hidden_size 64"),
        ({TAPS: [2, 16, 29]}, "another target: its taps"),
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"is_causal": False}, "is_causal=False"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style=False"),
        ({"logit_scale": -1}, "logit_scale=-1"),
        ({"architectures": ["Eagle3DeepseekV3ForCausalLM"], "model_type": "deepseek_v3"}, "type Eagle3DeepseekV3"),
        ({"speculators_model_type": "peagle"}, "no known format"),
        ({"num_hidden_layers": 10**5}, "too few tensors"),
        ({"num_attention_heads": "two"}, "config.json that cannot be used"),
        ({"eagle_config": [1]}, "config.json that cannot be used"),
    ],
    ids=str,
)
def test_a_config_that_we_cannot_follow_gets_one_line(source, tmp_path, changes, message):
    config, tensors = published.make(source)
    with pytest.raises(ForedraftError, match=message) as refusal:
        open_checkpoint(published.write(tmp_path, config | changes, tensors), source.name)
    assert "\n" not in str(refusal.value)


def test_a_plain_drafter_asks_for_its_target(source, tmp_path):
    with pytest.raises(ForedraftError, match=r"does not name its target: set target\.name"):
        open_checkpoint(published.write(tmp_path, *published.make(source)))


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_a_cut_off_or_absent_file_is_named(source, tmp_path, file):
    name, shard = published.write(tmp_path, *published.make(source), file, shards=2), tmp_path / f"1-{file}"
    for size in (shard.stat().st_size - 100, 20, 0):
        os.truncate(shard, size)
        with pytest.raises(ForedraftError, match=f"1-{file} cannot be read"):
            Checkpoint(name, source.name)
    shard.unlink()
    with pytest.raises(ForedraftError, match=f"lacks the file 1-{file}"):
        Checkpoint(name, source.name)
    (tmp_path / f"{file}.index.json").write_text(json.dumps({"weight_map": {"fc.weight": f"../{file}"}}))
    with pytest.raises(ForedraftError, match="a file beside it"):
        Checkpoint(name, source.name)


def test_a_pickle_with_other_objects_is_not_loaded(source, tmp_path):
    config, tensors = published.make(source)
    with pytest.raises(ForedraftError, match="other than named tensors"):
        Checkpoint(published.write(tmp_path, config, tensors | {"x": Path()}, "pytorch_model.bin"), source.name)
