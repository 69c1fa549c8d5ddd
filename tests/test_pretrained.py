"""Targets as people have them: quantised, as an adapter, with their own code, or not a language model at all."""

import json
import shutil

import families
import pytest
import tiny
import torch
import zoo
from transformers import AutoConfig

from foredraft import stages
from foredraft.inference.engine import Engine
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.settings import DecodeSettings
from foredraft.models.errors import ForedraftError
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source
from foredraft.models.targets import pretrained, remote_code
from foredraft.models.targets.fused import why_not_fused

TOKENS = list(range(32))
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def assert_same_logits(source, model):
    """Both those that decoding gets and the teacher's."""
    verifier = tiny.verifier_for(source)
    state, _ = verifier.features(TOKENS)
    expected = model(torch.tensor([TOKENS], device=tiny.DEVICE)).logits[0]
    torch.testing.assert_close(verifier.target.logits(state), expected, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        source.logit_transform(state.cpu() @ source.head().T), expected.cpu(), atol=1e-3, rtol=1e-3
    )


def copied(source, folder, tensors=lambda tensors: None, **config):
    shutil.copytree(source.name, folder)
    return families.edit(folder, tensors, **config)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"tensors": lambda tensors: tensors.update({"model.layers.0.self_attn.sinks": torch.ones(4)})}, "sinks"),
        ({"is_llama_config": True, "pretraining_tp": 2, "attention_dropout": 0.1}, None),
    ],
)
def test_what_the_fused_layer_would_ignore_goes_to_transformers(source, tmp_path, changes, reason):
    edited = copied(source, tmp_path / "target", **changes)
    assert reason in why_not_fused(edited) if reason else why_not_fused(edited) is None
    (request,) = tiny.requests(1)
    (answer,) = tiny.run(tiny.verifier_for(edited), None, [request], DecodeSettings(mode="ar"))
    if reason != "sliding_window":  # transformers' Llama has none in its masks, and one in its cache
        assert answer.tokens == tiny.generated(tiny.reference(edited), request)


def test_block_fp8_equals_the_weights_that_it_stands_for(tmp_path):
    plain = families.make_target(tmp_path / "plain", "deepseek_v3", **families.DEEPSEEK | {"v_head_dim": 8})
    source, meant = families.quantise(copied(plain, tmp_path / "fp8").name, rows=8)
    plain = families.edit(plain.name, lambda tensors: tensors.update(meant))
    assert source.fingerprint == plain.fingerprint
    if tiny.DEVICE.type == "cpu":  # elsewhere the activations are rounded too
        assert_same_logits(source, tiny.reference(plain))
        assert pretrained.loaded_bytes(source, torch.float32, tiny.DEVICE) == plain.weight_bytes(torch.float32)


@pytest.mark.parametrize("adapted", [["q_proj", "down_proj"], ["q_proj", "lm_head", "embed_tokens"]])
def test_an_adapters_folder_is_a_target(source, tmp_path, adapted):
    import peft

    model = peft.get_peft_model(
        tiny.reference(source), peft.LoraConfig(target_modules=adapted, init_lora_weights=False)
    )
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    adapter = Source(str(tmp_path))
    assert_same_logits(adapter, model)
    embedding = model.get_input_embeddings()(torch.arange(32, device=tiny.DEVICE))
    torch.testing.assert_close(adapter.embedding(), embedding.cpu())
    assert adapter.name == str(tmp_path) and adapter.tokenizer.encode("ab") == [5, 6]
    assert adapter.fingerprint != source.fingerprint and adapter.digest != source.digest

    config = json.loads((tmp_path / "adapter_config.json").read_text())
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"lora_alpha": 1}))
    assert Source(str(tmp_path)).identity() != adapter.identity()
    (tmp_path / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": "/no/such/base"}))
    with pytest.raises(ForedraftError, match="set base_model_name_or_path"):
        Source(str(tmp_path))


def test_remote_code_runs_only_if_the_user_asks(source, tmp_path, monkeypatch):
    monkeypatch.setenv(remote_code.VARIABLE, "[]")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, code = tmp_path / "own", {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    with pytest.raises(ForedraftError, match="trust_remote_code=true"):
        copied(source, folder, model_type="own", auto_map=code)
    with pytest.raises(ForedraftError, match=r"target\.name"):
        TargetSettings(trust_remote_code=True)
    (folder / "own.py").write_text(OWN_CODE)
    settings = DecodeSettings(mode="ar", dtype="float32", max_new_tokens=6)
    with Engine(None, settings, TargetSettings(str(folder), trust_remote_code=True)) as engine:
        (answer,) = engine.generate(["abc"])
        assert type(engine.verifier.target.model).__name__ == "OwnForCausalLM"
    assert answer.tokens == tiny.generated(tiny.reference(source), answer.request)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "bert"}, "not a decoder-only language model"),
        ({"model_type": "t5"}, "not a decoder-only language model"),
        ({"model_type": "clip"}, "not a decoder-only language model"),
        ({"model_type": "llama9"}, "not in transformers: upgrade"),
        (
            {"model_type": "llama", "quantization_config": {"quant_method": "hqq", "quant_config": {}}},
            "(?i)install.*hqq",
        ),
        ({"model_type": "llama", "quantization_config": {"quant_method": "other"}}, "quantised with other"),
    ],
)
def test_a_target_that_cannot_run_is_refused_before_its_weights_are_needed(source, prompts, tmp_path, config, message):
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = tiny.config(source, tmp_path / "out", prompts)
    settings.target.name = str(tmp_path)
    for start in lambda: stages.run(settings), lambda: Engine(None, DecodeSettings(mode="ar"), settings.target):
        with pytest.raises(ForedraftError, match=message) as refusal:
            start()
        assert "\n" not in str(refusal.value)


def test_a_missing_peft_is_named(source, tmp_path, monkeypatch):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": source.name}))
    monkeypatch.setattr(pretrained, "find_spec", lambda _: None)
    with pytest.raises(ForedraftError, match="pip install peft"):
        Engine(None, DecodeSettings(mode="ar"), TargetSettings(str(tmp_path)))


def test_a_missing_or_misshapen_tensor_is_named(tmp_path):
    source, _ = zoo.make(tmp_path, "granite")
    name = "model.layers.3.input_layernorm.weight"
    with pytest.raises(ForedraftError, match=rf"{name} of shape \[1\], not \[32\]"):
        tiny.verifier_for(families.edit(source.name, lambda tensors: tensors.update({name: torch.ones(1)})))
    with pytest.raises(ForedraftError, match=f"lacks the tensor {name}"):
        tiny.verifier_for(families.edit(source.name, lambda tensors: tensors.pop(name)))


@pytest.mark.parametrize("scheme", [None, {"quant_method": "fp8", "activation_scheme": "dynamic"}])
def test_scales_that_transformers_would_drop_are_refused(source, tmp_path, scheme):
    def to_fp8(tensors):
        name = "model.layers.0.mlp.up_proj.weight"
        tensors |= {name: (64 * tensors[name]).to(torch.float8_e4m3fn), f"{name}_scale": torch.tensor(1 / 64)}

    quantised = copied(source, tmp_path / "fp8", to_fp8, **{"quantization_config": scheme} if scheme else {})
    with pytest.raises(ForedraftError, match=r"up_proj\.weight_scale, of a quantisation"):
        tiny.verifier_for(quantised)


def test_a_config_cannot_name_a_pickle(tmp_path):
    source, model = zoo.make(tmp_path, "granite")
    torch.save({name: 2 * tensor for name, tensor in model.state_dict().items()}, tmp_path / "adapter_model.bin")
    assert_same_logits(families.edit(source.name, transformers_weights="adapter_model.bin"), model)


def test_an_adapter_of_unclear_effect_is_refused(source, tmp_path):
    config = {"base_model_name_or_path": source.name, "alora_invocation_tokens": [5]}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(ForedraftError, match="only some positions"):
        Source(str(tmp_path))
    shutil.copy(f"{source.name}/config.json", tmp_path)
    with pytest.raises(ForedraftError, match="both a model and an adapter"):
        Source(str(tmp_path))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_state_that_cannot_be_rolled_back_is_refused(tmp_path, dtype):
    source, _ = zoo.make(tmp_path, "recurrent_gemma")
    with pytest.raises(ForedraftError, match="recurrent_gemma, whose cache cannot be rolled back exactly"):
        load_verifier(source, dtype, tiny.DEVICE, compile=False)


def test_longrope_ends_texts_where_its_keys_would_change(tmp_path):
    AutoConfig.for_model("phi3", **tiny.SIZES | zoo.TEXT["phi3"]).save_pretrained(tmp_path)
    assert Source(str(tmp_path)).context == 320
