"""The MTP module inside a target's checkpoint: against transformers' layer, then measured and adapted."""

import copy
import json
import re
import shlex
import shutil
from dataclasses import replace
from functools import partial

import families
import pytest
import tiny
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from foredraft import stages
from foredraft.data.corpus import Corpus, Sample
from foredraft.data.packing import pack
from foredraft.inference.auto.profile import fit_profile
from foredraft.inference.evaluation.metrics import hit_rate, tokens_per_round
from foredraft.inference.replay import record
from foredraft.inference.runtime.kv_cache import KVCache
from foredraft.inference.runtime.loading import load_drafter
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speedups.apply import speed_up
from foredraft.models.common import files
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, open_checkpoint, save_drafter
from foredraft.models.formats.export import export_drafter
from foredraft.models.formats.fp8 import dequantise, quantise
from foredraft.models.formats.layouts import LAYOUTS
from foredraft.models.settings import DrafterSettings
from foredraft.train.objective.chain_attention import Chains


@pytest.fixture(scope="module", params=["deepseek_v3", "glm4_moe", "mimo", "qwen3_next"])
def target(request, tmp_path_factory):
    return families.make_with_mtp(tmp_path_factory.mktemp(request.param), request.param)


def stored(target):
    return load_file(f"{target.name}/model.safetensors")


def native(target):
    return Checkpoint(target.name).read().to(tiny.DEVICE)


def mtp_tensors(drafter):
    return LAYOUTS["mtp"].tensors(drafter, "vllm")


def plain_mtp(target, tokens, state):
    """vLLM's MTP layer, from transformers' decoder layer and the tensors under their published names."""
    tensors, mimo = {name: x.to(tiny.DEVICE) for name, x in stored(target).items()}, target.family == "mimo"
    layer, embedding_norm, state_norm, join, last_norm = families.mtp_names(target.family)
    qwen = target.family.startswith("qwen")

    def norm(name, x):
        return F.rms_norm(x, [32], tensors[name] + qwen, target.config.rms_norm_eps)

    embedded = tensors["model.embed_tokens.weight"][tokens]
    embedded[:, 0] *= qwen  # the others read no token there
    halves = [norm(embedding_norm, embedded), norm(state_norm, state)]
    x = torch.cat(halves[::-1] if mimo else halves, -1) @ tensors[join].T
    in_last_place = {name.replace(layer, "model.layers.7."): x for name, x in tensors.items() if name.startswith(layer)}
    kind = type(target.skeleton)
    model = kind.from_pretrained(None, config=target.config, state_dict=tensors | in_last_place).model.to(tiny.DEVICE)
    model.layers, model.norm = model.layers[7:], torch.nn.Identity()
    return norm(last_norm, model(inputs_embeds=x, use_cache=False).last_hidden_state)


@torch.inference_mode()
def run_cached(drafter, tokens, state):
    cache = KVCache(drafter.stack)
    cache.reserve(*tokens.shape)
    cache.chunk = 8
    return cache.fill(lambda context, *inputs: drafter(*inputs, context), 0, 0, tokens, state)[1]


@pytest.mark.parametrize("family", families.WITH_MTP)
def test_the_module_equals_transformers_layer(tmp_path, family):
    target = families.make_with_mtp(tmp_path, family)
    tokens, state = torch.randint(32, (2, 20), device=tiny.DEVICE), torch.randn(2, 20, 32, device=tiny.DEVICE)
    ours = run_cached(native(target), tokens, state)
    torch.testing.assert_close(ours, plain_mtp(target, tokens, state), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [("deepseek_v3", families.DEEPSEEK), ("mixtral", {"num_local_experts": 4, "sliding_window": 4})],
    ids=["deepseek_v3", "mixtral"],
)
def test_a_language_model_with_experts_drafts_with_its_own_logits(source, tmp_path, family, changes):
    model = families.make_target(tmp_path, family, num_hidden_layers=3, **changes)
    drafter = load_drafter(open_checkpoint(model.name, source.name), "float32", tiny.DEVICE, compile=False)
    tokens = torch.randint(32, (2, 20), device=tiny.DEVICE)
    logits = drafter.head(run_cached(drafter, tokens, tokens[..., None]))
    torch.testing.assert_close(logits, tiny.reference(model)(tokens).logits, atol=1e-4, rtol=1e-4)


def test_qwen3_5_as_published_has_a_vision_config_and_may_stack_its_experts(tmp_path):
    text = families.make_with_mtp(tmp_path / "target", "qwen3_5_moe_text")
    module, drafter = families.mtp_module(stored(text)), native(text)

    def publish(tensors):
        for name in list(tensors):
            tensor = tensors.pop(name)
            if not name.startswith("mtp.layers.0.mlp.experts."):
                tensors[name.replace("model.", "model.language_model.")] = tensor
        tensors |= drafter.stack.blocks[0].mlp.experts.state_dict(prefix="mtp.layers.0.mlp.experts.")

    families.edit(text.name, publish)
    config = {"model_type": "qwen3_5_moe", "text_config": text.weights.config}
    (tmp_path / "target" / "config.json").write_text(json.dumps(config))
    command = export_drafter(open_checkpoint(text.name), "vllm", tmp_path / "export")
    export = Checkpoint(str(tmp_path / "export"))
    torch.testing.assert_close(families.mtp_module(dict(export.weights)), module, atol=0, rtol=0)
    assert export.config == export.config | config | {"text_config": text.weights.config | {"mtp_num_hidden_layers": 1}}
    assert command.endswith(shlex.join(["--hf-overrides", '{"text_config": {"mtp_num_hidden_layers": 1}}']))


@pytest.mark.parametrize(
    ("family", "attention"),
    [
        ("glm4_moe", "attention_norm qkv qkv q_norm k_norm out mlp_norm"),
        (
            "deepseek_v3",
            "attention_norm mlp_norm q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm "
            "kv_b_proj o_proj",
        ),
    ],
    ids=["glm4_moe", "deepseek_v3"],
)
def test_the_parameters_keep_the_names_and_the_order_that_stored_runs_have(tmp_path, family, attention):
    """A training state knows the optimiser's moments only by their place."""
    (block,) = native(families.make_with_mtp(tmp_path, family)).stack.blocks
    shared = [f"shared_experts.{name}_proj" for name in ("gate", "up", "down")]
    mlp = [f"mlp.mixture.{name}" for name in ("experts.gate_up_proj", "experts.down_proj", "gate", *shared)]
    names = [re.sub(r"^self_attn\.|\.weight$|\.bias$", "", name) for name, _ in block.named_parameters()]
    assert names == attention.split() + mlp


@torch.no_grad()
def test_the_module_gets_and_feeds_back_the_states_that_it_does_in_vllm(target):
    """MiMo hands over its last state before the norm, the others after it. Every module feeds back its normed one."""
    drafter, verifier, text = native(target), tiny.verifier_for(target), [2, 5, 6, 7, 8]
    verifier.configure(DecodeSettings(), drafter.taps)
    normed, handed = verifier.features(text)
    assert torch.equal(verifier.target.model.stack.norm(handed) if target.family == "mimo" else handed, normed)
    rows = pack([Sample(text[:2], [*text[2:], 9])], [(normed, handed)])
    step = drafter(rows.tokens[None], rows.taps[None], Chains(rows, 1))
    assert torch.equal(step.state, step.hidden)


@pytest.mark.parametrize("format", ["vllm", "sglang"])
@pytest.mark.parametrize("target", ["deepseek_v3", "glm4_moe", "mimo"], indirect=True)
def test_an_export_of_release_0_3_0_is_run_as_it_was_trained(target, tmp_path, format):
    export_drafter(Checkpoint(target.name), "vllm", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["foredraft"]["conventions"]
    config["foredraft"]["format"] = format
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings = Checkpoint(str(tmp_path)).settings
    assert settings.taps is None
    assert settings.norm_output == (format == "sglang" or target.family != "glm4_moe")
    assert settings.blank_first == (format == "vllm" or target.family == "mimo")


@pytest.mark.parametrize("family", ["deepseek_v3", "mimo", "qwen3_next"])
def test_beside_an_fp8_target_the_module_goes_out_in_fp8(tmp_path, family):
    families.make_with_mtp(tmp_path / "target", family)
    target, _ = families.quantise(tmp_path / "target")
    if family == "mimo":  # no runtime quantises the join
        join = "model.mtp_layers.0.input_proj.weight"
        wide = target.weights.tensor(join)
        target = families.edit(target.name, lambda x: (x.update({join: wide}), x.pop(f"{join}_scale_inv")))
    module = families.mtp_module(stored(target))
    export_drafter(Checkpoint(target.name), "vllm", tmp_path / "unchanged")
    written = load_file(tmp_path / "unchanged" / "model.safetensors")
    assert all(torch.equal(written[name].view(torch.uint8), x.view(torch.uint8)) for name, x in module.items())

    torch.manual_seed(0)
    drafter = Checkpoint(target.name).read()
    for parameter in drafter.stack.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    save_drafter(drafter, tmp_path / "trained", {}, {})
    export_drafter(Checkpoint(str(tmp_path / "trained")), "vllm", tmp_path / "export")
    export = Checkpoint(str(tmp_path / "export"))
    assert export.config["quantization_config"] == target.weights.config["quantization_config"]
    assert all(
        (export.weights[name].dtype, export.weights[name].shape) == (x.dtype, x.shape) for name, x in module.items()
    )
    # Three bits of mantissa are off by a sixteenth at most.
    torch.testing.assert_close(export.read().stored(), drafter.stored(), rtol=1 / 16, atol=1e-5)


def test_scales_are_powers_of_two_where_the_targets_are():
    weight, scales = quantise(torch.tensor([[700.0, 1, 0, 0], [2, 3, 0, 0], [56, 7, 448, 1]]), [2, 2], True)
    assert scales[:, 0].tolist() == [2, 1 / 8]
    assert dequantise(weight, scales, 2).tolist() == [[704, 1, 0, 0], [2, 3, 0, 0], [56, 7, 448, 1]]


def test_a_missing_extra_or_misshapen_tensor_is_named(target, tmp_path):
    tensors = stored(target)
    name = max(name for name in tensors if "up_proj" in name and (".8." in name or "mtp" in name))
    faults = {
        f"lacks the tensor {name}": {key: tensor for key, tensor in tensors.items() if key != name},
        f"unknown tensor {name}_scale_inv": tensors | {f"{name}_scale_inv": torch.ones(1)},
        f"{name} of shape": tensors | {name: tensors[name][:1]},
    }
    shutil.copy(f"{target.name}/config.json", tmp_path)
    for message, faulty in faults.items():
        save_file({key: tensor.clone() for key, tensor in faulty.items()}, tmp_path / "model.safetensors")
        with pytest.raises(ForedraftError, match=f"init={tmp_path} .*{message}"):
            Checkpoint(str(tmp_path), target.name, "init")


def test_a_module_in_block_fp8_is_widened(tmp_path):
    families.make_with_mtp(tmp_path, "glm4_moe")
    target, meant = families.quantise(tmp_path)
    written = mtp_tensors(native(target))
    assert all(torch.equal(tensor.cpu(), meant[name]) for name, tensor in written.items())


def test_training_runs_the_module_as_decoding_does(target):
    drafter, state = native(target), torch.randn(11, 32, device=tiny.DEVICE)
    rows = pack([Sample([2, 5, 6, 7], list(range(8, 16)))], [(state, state)])
    inputs = rows.tokens[None], rows.taps[None]
    trained = drafter(*inputs, Chains(rows, 1)).hidden
    torch.testing.assert_close(trained, run_cached(drafter, *inputs)[:, rows.anchors], atol=1e-4, rtol=1e-4)


def test_the_module_drafts_for_its_target_which_is_not_read_for_it(target, monkeypatch):
    verifier, batch, read = tiny.verifier_for(target), tiny.requests(2, longest=12), []
    monkeypatch.setattr(files, "safe_open", partial(Noting, read))
    drafter = load_drafter(open_checkpoint(target.name), "float32", tiny.DEVICE, compile=False)
    assert read and not [name for name in read if re.match(r"model\.layers\.[0-6]\.", name)]
    drafter.profile = tiny.PROFILE
    modes = [DecodeSettings(mode=mode, k=3, budget=4) for mode in ("ar", "sd", "ssd")]
    ar, sd, ssd = ([a.tokens for a in tiny.run(verifier, LocalSpeculator(drafter), batch, mode)] for mode in modes)
    assert ar == sd == ssd


class Noting:
    """`safe_open`, which notes the tensors that are asked for."""

    def __init__(self, read, *arguments):
        self.read, self.file = read, safe_open(*arguments)
        self.keys = self.file.keys

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def get_tensor(self, name):
        self.read.append(name)
        return self.file.get_tensor(name)


def test_a_module_in_bfloat16_keeps_its_routers_bias(tmp_path):
    target = families.make_with_mtp(tmp_path, "glm4_moe")
    name, drafter = "model.layers.8.mlp.gate.e_score_correction_bias", open_checkpoint(target.name)
    loaded = mtp_tensors(drafter.load(torch.bfloat16, tiny.DEVICE))
    assert torch.equal(loaded[name].cpu(), stored(target)[name])


def test_adapting_starts_at_the_source_and_moves_all_that_learns(target, prompts, tmp_path):
    config = replace(tiny.config(target, tmp_path, prompts, steps=4), init=target.name, drafter=DrafterSettings())
    config.data.max_new_tokens, config.train.weight_decay = 12, 0.0
    stages.train(config)

    start, verifier = open_checkpoint(target.name).load(torch.float32, tiny.DEVICE), tiny.verifier_for(target)
    corpus, greedy = Corpus.open(tmp_path / "data"), DecodeSettings(k=5)
    verifier.configure(greedy, start.taps)
    held_out = [corpus[index] for index in corpus.split(config.train.validation_prompts)[1]]
    rounded = copy.deepcopy(start, {id(start.source): start.source})
    speed_up(rounded, compile=False, lossy=True)  # as in validation
    _, answers, _ = fit_profile(rounded, [record(verifier, *sample[:2], 0) for sample in held_out], greedy)
    first = json.loads((tmp_path / "train" / "log.jsonl").read_text().splitlines()[0])
    assert first["step"] == 0 and first["validation/tokens_per_round"] == tokens_per_round(answers)
    assert first["validation/hit_rate"] == hit_rate(answers)

    last = load_file(tmp_path / "train" / "state.safetensors")
    still = {name for name, tensor in start.stored().items() if torch.equal(tensor.cpu(), last[f"drafter/{name}"])}
    assert {name.rpartition(".")[2] for name in still} <= {"vocabulary", "e_score_correction_bias"}
    assert Checkpoint(str(tmp_path / "drafter")).read().settings == start.settings


@pytest.mark.parametrize("family", ["glm4_moe", "mimo"])
def test_adapting_for_sglang_gives_a_module_that_goes_there(prompts, tmp_path, family):
    target = families.make_with_mtp(tmp_path / "target", family)
    config = replace(tiny.config(target, tmp_path, prompts, steps=1), init=target.name, drafter=DrafterSettings())
    config.format, config.data.max_new_tokens = "sglang", 8
    before, after = Checkpoint(target.name), Checkpoint(str(stages.train(config)))
    assert after.settings == replace(before.settings, taps=None, blank_first=family == "mimo") != before.settings
    assert export_drafter(after, "sglang", tmp_path / "export").startswith("sglang serve ")
    assert Checkpoint(str(tmp_path / "export")).settings == after.settings


def test_an_expert_without_rows_stays_as_it_is(prompts, tmp_path):
    families.make_with_mtp(tmp_path / "target", "deepseek_v3")
    bias = "model.layers.8.mlp.gate.e_score_correction_bias"
    target = families.edit(tmp_path / "target", lambda tensors: tensors[bias][4:].zero_())
    config = tiny.config(target, tmp_path, prompts, steps=2, weight_decay=0.0, dtype="bfloat16")
    config.data.max_new_tokens = 8
    stages.train(replace(config, init=target.name, drafter=DrafterSettings()))
    name = "stack.blocks.0.mlp.mixture.experts.down_proj"
    before = open_checkpoint(target.name).read().stored()[name]
    after = load_file(tmp_path / "train" / "state.safetensors")[f"drafter/{name}"]
    assert after.isfinite().all() and (after != before).flatten(1).any(1).tolist() == [True] * 4 + [False] * 4
