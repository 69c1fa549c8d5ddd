"""Published drafters are untidy. Each of these is the same drafter to vLLM or SGLang as a tidy one, and so to us."""

import families
import published
import pytest
import torch
from published import TAPS
from test_export import assert_drafts_alike

from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.export import export_drafter


def opened(source, folder, config, tensors):
    return Checkpoint(published.write(folder, config, tensors), source.name)


def assert_same_drafter(source, folder, untidy, tidy):
    first, second = opened(source, folder / "untidy", *untidy), opened(source, folder / "tidy", *tidy)
    assert first.settings == second.settings
    torch.testing.assert_close(first.read().state_dict(), second.read().state_dict(), atol=0, rtol=0)


def without(values, *keys):
    return {key: value for key, value in values.items() if key not in keys}


@pytest.mark.parametrize(
    "keys",
    [
        {"target_layer_ids": [-1, 2, 5]},
        {"dspark_target_layer_ids": [-1, 2, 5]},
        {"dflash_config": {"target_layer_ids": [-1, 2, 5]}},
        {"eagle_config": {"layer_ids": [0, 3, 6]}},
        {"eagle_config": {TAPS: [-1, 2, 5]}},
        {TAPS: [6, 0, 3], "target_layer_ids": [1, 2, 3]},
        {TAPS: None, "target_layer_ids": [-1, 2, 5], "eagle_config": {TAPS: [1, 2, 3]}},
    ],
    ids=str,
)
def test_taps_are_read_from_every_key_in_its_own_numbering(source, tmp_path, keys):
    config, tensors = published.make(source)
    assert opened(source, tmp_path, config | keys, tensors).taps == (0, 3, 6)


def test_beside_deepseek_sglangs_list_counts_outputs_only_if_it_starts_with_one(tmp_path):
    target = families.make_target(tmp_path / "target", "deepseek_v3", **families.DEEPSEEK)
    config, tensors = published.make(target)
    for ids in [1, 3, 5], [2, 4, 6]:
        assert opened(target, tmp_path / "in", config | {"eagle_config": {TAPS: ids}}, tensors).taps == (2, 4, 6)


@pytest.mark.parametrize(
    "kept",
    [
        {"model_type": "qwen3"},
        {"model_type": "qwen3_moe", "num_experts": 128},
        {"model_type": "qwen2", "attention_bias": True, "sliding_window": 4, "use_sliding_window": False},
        {"model_type": "qwen3", "layer_types": ["full_attention"] * 8, "tie_word_embeddings": True},
        {"model_type": "mistral", "sliding_window": 4},
        {"model_type": "known_only_to_its_own_code", "mlp_bias": True, "bias": True},
        {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]}},
        {"architectures": ["LlamaForCausalLM"], "model_type": "qwen3", "num_nextn_predict_layers": 1},
        {"eagle_config": {"norm_output": True, "use_last_layernorm": True}},
    ],
    ids=str,
)
def test_keys_that_were_kept_from_the_target_change_nothing(source, tmp_path, kept):
    config, tensors = published.make(source, rope_theta=500.0)
    assert_same_drafter(source, tmp_path, (config | kept, tensors), (config, tensors))


@pytest.mark.parametrize("architecture", ["Eagle3Qwen3ForCausalLM", "Qwen3Eagle3Model"])
def test_the_architecture_says_that_a_layer_is_qwen3s(source, tmp_path, architecture):
    config, tensors = published.make(source, {"model_type": "qwen3"})
    config |= {"architectures": [architecture], "model_type": "llama"}
    assert opened(source, tmp_path, config, tensors).settings.qk_norm
    assert not opened(source, tmp_path, config | {"qk_norm": False}, tensors).settings.qk_norm


def test_d2t_may_be_in_any_order(source, tmp_path):
    config, tensors = published.make(source)
    order = torch.randperm(16)
    tokens = (tensors["d2t"] + torch.arange(16))[order]
    shuffled = tensors | {"d2t": tokens - torch.arange(16), "lm_head.weight": tensors["lm_head.weight"][order]}
    assert_same_drafter(source, tmp_path, (config, shuffled), (config, tensors))
    assert_drafts_alike(opened(source, tmp_path / "in", config, shuffled), config, shuffled)


def test_d2t_alone_decides_the_vocabulary(source, tmp_path):
    config, tensors = published.make(source)
    stale = tensors | {"t2d": torch.ones(32, dtype=torch.bool)}
    assert_same_drafter(source, tmp_path, (without(config, "draft_vocab_size"), stale), (config, tensors))
    unmapped = opened(source, tmp_path / "in", config, without(tensors, "d2t", "t2d"))
    assert unmapped.manifest.vocabulary.tolist() == list(range(16))


@pytest.mark.parametrize("size", [32, None])
def test_without_a_head_it_has_the_targets(source, tmp_path, size):
    config, tensors = published.make(source, draft_vocab_size=32)
    headless = config | {"draft_vocab_size": size}, without(tensors, "lm_head.weight")
    assert_same_drafter(source, tmp_path, headless, (config, tensors | {"lm_head.weight": source.head()}))
    export_drafter(opened(source, tmp_path / "in", *headless), "sglang", tmp_path / "out")
    assert torch.equal(published.read(tmp_path / "out")[1]["lm_head.weight"], source.head())


def test_a_logit_scale_goes_into_the_head(source, tmp_path):
    config, tensors = published.make(source)
    scaled = tensors | {"lm_head.weight": tensors["lm_head.weight"] / 4}
    assert_same_drafter(source, tmp_path, (config | {"logit_scale": 0.25}, tensors), (config, scaled))


def test_sglangs_older_names_are_read(source, tmp_path):
    config, tensors = published.make(source, fc_norm=True, embedding="own")
    older = {f"fc_norm.{tap}.weight": f"aux_norm_{word}.weight" for tap, word in enumerate(["low", "mid", "high"])}
    renamed = {f"model.{older.get(name, name)}".replace("model.lm_", "lm_"): x for name, x in tensors.items()}
    untidy = without(config, "fc_norm") | {"use_aux_norm": True}, renamed
    assert_same_drafter(source, tmp_path, untidy, (config, tensors))


def test_tensors_that_the_config_switches_off_are_passed_over(source, tmp_path, caplog):
    config, tensors = published.make(source)
    extra = {"input_norm.weight": torch.rand(96), "mask_hidden": torch.rand(96)}
    extra["layers.0.self_attn.rotary_emb.inv_freq"] = torch.rand(8)
    assert_same_drafter(source, tmp_path, (config, tensors | extra), (config, tensors))
    assert "does not use: input_norm.weight, mask_hidden" in caplog.text


@pytest.mark.parametrize(("trained", "idle"), [("input_layernorm", "hidden_norm"), ("hidden_norm", "input_layernorm")])
def test_of_a_later_layers_two_norms_the_trained_one_counts(source, tmp_path, trained, idle):
    config, tensors = published.make(source, {"num_hidden_layers": 2})
    gains = tensors["layers.1.input_layernorm.weight"]
    both = tensors | {f"layers.1.{trained}.weight": gains, f"layers.1.{idle}.weight": torch.ones(32)}
    assert_same_drafter(source, tmp_path, (config, both), (config, tensors))


def test_queries_keys_and_values_may_have_biases_alone(source, tmp_path):
    config, tensors = published.make(source, {"attention_bias": True})
    bias, config_of_qkv = "layers.0.self_attn.o_proj.bias", config | {"attention_bias": False, "qkv_bias": True}
    zero = tensors | {bias: torch.zeros(32)}
    assert_same_drafter(source, tmp_path, (config_of_qkv, without(tensors, bias)), (config, zero))
    with pytest.raises(ForedraftError, match=r"lacks the tensor layers\.0\.self_attn\.k_proj\.bias"):
        opened(source, tmp_path / "in", config, without(tensors, "layers.0.self_attn.k_proj.bias"))


def test_speculators_norm_before_residual_is_on_unless_it_says_otherwise(source, tmp_path):
    config, tensors = published.make(source, speculators=True)
    assert_same_drafter(source, tmp_path, (config, tensors), (config | {"norm_before_residual": True}, tensors))


@pytest.mark.parametrize(
    "keys", [{"partial_rotary_factor": 0.5}, {"rope_parameters": {"rope_type": "default", "rope_dim": 8}}], ids=str
)
def test_a_partial_rope_is_followed_in_each_spelling(source, tmp_path, keys):
    config, tensors = published.make(source)
    assert len(opened(source, tmp_path, config | keys, tensors).read().stack.rope.signed) == 8
