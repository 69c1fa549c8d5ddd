"""Our layers against transformers'. Covers which layer a tap reads, RoPE, and which state the head takes."""

import json
import shutil
from dataclasses import replace

import families
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from transformers import Qwen2ForCausalLM

from foredraft.inference.runtime.attention import CachedAttention
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speedups.compiling import CompiledBlock
from foredraft.inference.targets.fused import FusedTarget
from foredraft.inference.verifier import Verifier
from foredraft.models.errors import ForedraftError
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source
from foredraft.models.targets.fused import load_fused

LLAMA3 = {"rope_type": "llama3", "rope_theta": 12345.0, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 777.0, "factor": 4.0, "original_max_position_embeddings": 128}
WINDOW = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 4}
FAMILIES = [
    ("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    ("mistral", {"sliding_window": 4}),
    ("ministral", {"sliding_window": 4, "layer_types": ["full_attention", "sliding_attention"] * 4}),
    ("qwen2", WINDOW),
    ("qwen3", {"head_dim": 16, "rope_parameters": YARN}),
]


@pytest.mark.parametrize(("family", "changes"), FAMILIES)
def test_family_equals_transformers(tmp_path, family, changes):
    source = families.make_target(tmp_path, family, **changes)
    verifier, model = tiny.verifier_for(source), tiny.reference(source)
    assert verifier.target.path == "fused"
    tokens = torch.randint(32, (300,)).tolist()
    verifier.configure(DecodeSettings(), taps=(0, 2, 7))
    state, taps = verifier.features(tokens)
    expected = model(torch.tensor([tokens], device=tiny.DEVICE), output_hidden_states=True)
    torch.testing.assert_close(verifier.target.model.head(state), expected.logits[0], atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(
        taps, torch.cat([expected.hidden_states[i][0] for i in (0, 2, 7)], -1), atol=1e-3, rtol=1e-3
    )

    batch, speculator = tiny.requests(3, stops=source.stop_tokens), LocalSpeculator(tiny.make_drafter(source))
    for settings in DecodeSettings(mode="ar"), DecodeSettings(mode="ssd", width=3, k=6, budget=2, batch_size=2):
        answers = tiny.run(verifier, speculator, batch, settings)
        assert [answer.tokens for answer in answers] == [tiny.generated(model, request) for request in batch]


def test_tap_i_reads_what_enters_layer_i(source):
    class AddOne(torch.nn.Module):
        window = None

        def forward(self, x, *_):
            return x + 1

    target = load_fused(source, torch.float32, tiny.DEVICE)
    target.embedding = torch.nn.Embedding.from_pretrained(torch.zeros(32, 32, device=tiny.DEVICE))
    target.stack.blocks = torch.nn.ModuleList(AddOne() for _ in range(8))
    verifier = Verifier(FusedTarget(target))
    verifier.configure(DecodeSettings(), taps=(2, 4, 5, 8))
    assert verifier.features([7])[1][0, ::32].tolist() == [2, 4, 5, 8]


def test_mtp_reads_the_state_that_the_head_reads(source, verifier):
    drafter = tiny.make_drafter(source, kind="mtp")
    verifier.configure(DecodeSettings(), drafter.taps)
    logits = tiny.reference(source)(torch.tensor([[5, 6, 7]], device=tiny.DEVICE)).logits[0]
    torch.testing.assert_close(drafter.head(verifier.features([5, 6, 7])[1]), logits, atol=1e-4, rtol=1e-4)


def test_taps_that_collapse_or_overshoot_are_refused(tmp_path):
    shallow = tiny.make_target(tmp_path, num_hidden_layers=5)
    with pytest.raises(ForedraftError, match=r"5 layers is too shallow.*drafter\.taps"):
        tiny.make_drafter(shallow)
    with pytest.raises(ForedraftError, match="at most 5"):
        tiny.make_drafter(shallow, taps=[1, 6])
    with pytest.raises(ForedraftError, match="distinct"):
        DrafterSettings(taps=[2, 2, 3])


def test_a_target_with_a_tensor_missing_is_refused(tmp_path):
    source = tiny.make_target(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.3.mlp.up_proj.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ForedraftError, match=r"layers\.3\.mlp\.up_proj"):
        tiny.verifier_for(source)


def test_a_stored_head_counts_even_if_the_config_ties_it(tmp_path):
    head = tiny.make_target(tmp_path).head().clone()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    source, (request,) = Source(str(tmp_path)), tiny.requests(1)
    (answer,) = tiny.run(tiny.verifier_for(source), None, [request], DecodeSettings(mode="ar"))
    assert torch.equal(source.head(), head) and answer.tokens == tiny.generated(tiny.reference(source), request)


def test_a_nan_does_not_outlive_its_text(source):
    verifier = tiny.verifier_for(source)
    verifier.target.model.embedding.weight = torch.nn.Parameter(verifier.target.model.embedding.weight.clone(), False)
    verifier.target.model.embedding.weight[9] = torch.nan
    assert verifier.features([9] * 60)[0].isnan().all()
    assert verifier.features([5] * 5)[0].isfinite().all()


def test_a_pickled_target_is_not_opened(tmp_path):
    source = tiny.make_target(tmp_path)
    torch.save(load_file(tmp_path / "model.safetensors"), tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ForedraftError, match="safetensors"):
        tiny.verifier_for(source)


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("config.json", "[]"),
        ("generation_config.json", "[]"),
        ("model.safetensors.index.json", "{}"),
        ("model.safetensors.index.json", '{"weight_map": {"lm_head.weight": "../model.safetensors"}}'),
    ],
)
def test_a_targets_broken_file_is_named(source, tmp_path, file, text):
    shutil.copy(f"{source.name}/config.json", tmp_path)
    (tmp_path / file).write_text(text)
    with pytest.raises(ForedraftError, match=file):
        opened = Source(str(tmp_path))
        assert not opened.penalties and opened.fingerprint


def test_sharding_and_dtype_leave_the_fingerprint_alone(tmp_path, source):
    tiny.reference(source).bfloat16().save_pretrained(tmp_path, max_shard_size="20KB")
    assert Source(str(tmp_path)).fingerprint == source.fingerprint
    tuned = tiny.reference(source)
    tuned.model.layers[-1].mlp.down_proj.weight.data *= 1.1
    tuned.save_pretrained(tmp_path / "tuned")
    assert Source(str(tmp_path / "tuned")).fingerprint != source.fingerprint


def test_compiled_layers_equal_plain_ones(tmp_path):
    source = tiny.make_target(tmp_path, "qwen3", hidden_size=256, head_dim=32, initializer_range=0.02)
    fast, plain = (
        load_verifier(source, "float32", tiny.DEVICE, compile=True),
        Verifier(FusedTarget(load_fused(source, torch.float32, tiny.DEVICE))),
    )
    assert all(isinstance(block, CompiledBlock) for block in fast.target.model.stack.blocks)
    for length in 3, 300:
        tokens = torch.randint(32, (length,)).tolist()
        torch.testing.assert_close(fast.features(tokens), plain.features(tokens), atol=1e-4, rtol=1e-4)
    batch, speculator = tiny.requests(9), LocalSpeculator(tiny.make_drafter(source))
    expected = [answer.tokens for answer in tiny.run(plain, None, batch, DecodeSettings(mode="ar"))]
    for settings in DecodeSettings(mode="ar"), DecodeSettings(mode="sd"):
        for size in 1, 8:
            assert [a.tokens for a in tiny.run(fast, speculator, batch, replace(settings, batch_size=size))] == expected


@pytest.mark.skipif(tiny.DEVICE.type != "cuda", reason="a Triton kernel")
@pytest.mark.parametrize(("rows", "span", "width"), [(1, 256, 128), (21, 2304, 80)])
def test_split_attention_equals_the_plain_one(rows, span, width):
    from foredraft.inference.runtime.split_attention import SplitAttention

    kv, q = torch.randn(2, 2, 3, span + 256, width, device="cuda"), torch.randn(2, 3, rows, width, device="cuda")
    bias = torch.zeros(2, 1, rows, span, device="cuda").masked_fill(
        torch.rand(2, 1, rows, span, device="cuda") < 0.3, -torch.inf
    )
    bias[0, ..., 40:] = -torch.inf
    ours, plain = (
        kind(kv, None, bias).mix(q, *kv[:, :, :, :span].unbind(1), bias) for kind in (SplitAttention, CachedAttention)
    )
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


def logits_of(source, tokens):
    verifier = tiny.verifier_for(source)
    return verifier.target.logits(verifier.features(tokens)[0])


def test_mimo_runs_as_qwen2_and_its_code_does_not(tmp_path):
    source, tokens = families.make_with_mtp(tmp_path, "mimo"), list(range(32))
    assert source.family == "mimo" and source.tokenizer.encode("ab") == [5, 6]
    model = Qwen2ForCausalLM.from_pretrained(tmp_path).to(tiny.DEVICE)
    expected = model(torch.tensor([tokens], device=tiny.DEVICE)).logits[0]
    torch.testing.assert_close(logits_of(source, tokens), expected, atol=1e-3, rtol=1e-3)


def test_a_misshapen_tensor_is_named(tmp_path):
    name = "model.layers.3.input_layernorm.weight"
    source = families.edit(tiny.make_target(tmp_path).name, lambda tensors: tensors.update({name: torch.ones(1)}))
    with pytest.raises(ForedraftError, match=rf"{name} of shape \[1\], not \[32\]"):
        tiny.verifier_for(source)
