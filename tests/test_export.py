"""The export, read by an independent drafter that is built from transformers' own Llama layers."""

import json
import shlex
import shutil
from dataclasses import replace
from functools import partial

import families
import published
import pytest
import tiny
import torch
from published import TAPS
from safetensors.torch import load_file
from test_target import LLAMA3
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

from foredraft import stages
from foredraft.data.corpus import Sample
from foredraft.data.packing import pack
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.models.drafter import drafter_class, drafter_settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, save_drafter
from foredraft.models.formats.export import check_free, export_drafter
from foredraft.models.formats.layouts import LAYOUTS
from foredraft.models.formats.runtimes import adapt, check_exportable, design
from foredraft.train.objective.depth_weights import ssd
from foredraft.train.objective.unroll import Unroll


def saved(source, folder, vocabulary=None, settings=None, recipe=None, **values):
    settings = settings or drafter_settings(**values)
    drafter = drafter_class(settings.kind)(settings, source, torch.tensor(vocabulary or range(source.sizes.vocabulary)))
    for parameter in tiny.randomize_gains(drafter).parameters():
        if parameter.requires_grad and parameter.ndim > 1:
            parameter.data.normal_(0, 0.25)  # sharp attention, so that positions matter
    save_drafter(drafter, folder / "drafter", recipe or {}, {"tokens_per_round": 1.25})
    return Checkpoint(str(folder / "drafter"))


def exported(checkpoint, folder, format="vllm"):
    export_drafter(checkpoint, format, folder / "export")
    return published.read(folder / "export")


def assert_drafts_alike(checkpoint, config, weights):
    speculator, target = LocalSpeculator(checkpoint.load(torch.float32, tiny.DEVICE)), tiny.reference(checkpoint.target)
    request, length = Request(list(range(2, 32)), 8), 1
    (answer,) = tiny.run(
        tiny.verifier_for(checkpoint.target), speculator, [request], DecodeSettings("sd", 5, copy=False)
    )
    assert answer.rounds
    for step in answer.rounds:
        assert published.draft(config, weights, target, request.prompt + answer.tokens[:length], 5) == step.draft
        length += step.accepted + 1


@pytest.mark.parametrize(
    ("format", "settings"),
    [
        ("vllm", {}),
        ("vllm", {"layers": 2, "taps": [0, 1, 3, 7], "norm_taps": False, "norm_output": False}),
        ("speculators", {"norm_before_residual": True, "mlp": 40}),
    ],
    ids=str,
)
def test_the_export_drafts_our_tokens(tmp_path, format, settings):
    source = tiny.make_target(tmp_path / "target", rope_parameters=LLAMA3)
    checkpoint = saved(source, tmp_path, list(range(1, 32, 2)), **settings)
    config, weights = exported(checkpoint, tmp_path, format)
    assert_drafts_alike(checkpoint, config, weights)
    assert ("embed_tokens.weight" in weights) == (format == "speculators")
    layer = config.get("transformer_layer_config", config)
    assert layer["rope_parameters"] == layer["rope_scaling"] | {"rope_theta": layer["rope_theta"]} == LLAMA3
    frequencies = llama.LlamaRotaryEmbedding(LlamaConfig(**layer)).inv_freq
    assert torch.equal(frequencies, checkpoint.read().bfloat16().stack.rope.signed[4:])


def test_a_memorised_answer_is_fully_accepted_after_export(source, verifier, tmp_path):
    request, drafter = Request([2, 8, 15, 3], 37), tiny.make_drafter(source)
    answer = tiny.run(verifier, None, [request], DecodeSettings(mode="ar"))[0].tokens
    verifier.configure(DecodeSettings(), drafter.taps)
    rows = pack([Sample(request.prompt, answer)], [verifier.features(request.prompt + answer[:-1])])
    unroll, optimizer = (
        Unroll(drafter, partial(ssd, k=5), 20 * source.head()).to(tiny.DEVICE),
        torch.optim.Adam(drafter.parameters(), 0.01),
    )
    for _ in range(80):
        optimizer.zero_grad()
        unroll(rows).loss.backward()
        optimizer.step()
    save_drafter(drafter, tmp_path / "drafter", {}, {})
    config, weights = exported(Checkpoint(str(tmp_path / "drafter")), tmp_path)
    for at in range(1, 32, 6):
        assert (
            published.draft(config, weights, tiny.reference(source), request.prompt + answer[:at], 5)
            == answer[at : at + 5]
        )
    (live,) = tiny.run(verifier, LocalSpeculator(drafter), [request], DecodeSettings("ssd", copy=False))
    assert [(step.accepted, step.hit) for step in live.rounds[1:]] == [(5, True)] * 5


def test_the_vocabulary_goes_out_as_offsets_and_a_mask(tmp_path):
    config, weights = exported(
        saved(tiny.make_target(tmp_path / "target", vocab_size=8), tmp_path, [1, 4, 6]), tmp_path
    )
    assert weights["d2t"].tolist() == [1, 3, 4]
    assert weights["t2d"].nonzero()[:, 0].tolist() == [1, 4, 6]
    assert (config["draft_vocab_size"], config["tie_word_embeddings"]) == (3, False)


def test_sglang_gets_its_own_numbering_and_norm_names(source, tmp_path):
    config, weights = exported(saved(source, tmp_path, layers=2, taps=[1, 3, 6]), tmp_path, "sglang")
    assert config["eagle_config"][TAPS] == [0, 2, 5]
    assert "layers.1.hidden_norm.weight" in weights
    assert "layers.1.input_layernorm.weight" not in weights


def test_mtp_goes_out_in_mimos_layout(source, tmp_path):
    checkpoint = saved(source, tmp_path, kind="mtp", vocabulary=None)
    config, weights = exported(checkpoint, tmp_path)
    embedding, state = checkpoint.read().join.weight.chunk(2, dim=1)
    assert torch.equal(weights["model.mtp_layers.0.input_proj.weight"], torch.cat([state, embedding], dim=1))
    assert weights["model.mtp_layers.0.self_attn.k_proj.bias"].tolist() == [0] * 16
    assert config["architectures"] == ["MiMoForCausalLM"]


def test_a_large_mtp_goes_out_in_shards_which_replace_an_earlier_single_file(source, tmp_path, monkeypatch):
    checkpoint, out = saved(source, tmp_path, kind="mtp", vocabulary=None), tmp_path / "export"
    whole = {name: tensor.clone() for name, tensor in exported(checkpoint, tmp_path)[1].items()}
    monkeypatch.setattr(LAYOUTS["mtp"], "max_shard_bytes", 20_000)
    export_drafter(checkpoint, "vllm", out, k=2)
    files = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 1 and not (out / "model.safetensors").exists()
    torch.testing.assert_close({name: load_file(out / files[name])[name] for name in files}, whole, atol=0, rtol=0)


def test_a_cut_off_export_is_written_again(source, tmp_path):
    checkpoint, file = saved(source, tmp_path), tmp_path / "export" / "model.safetensors"
    export_drafter(checkpoint, "vllm", file.parent)
    whole = file.read_bytes()
    file.write_bytes(whole[:-100])
    export_drafter(checkpoint, "vllm", file.parent)
    assert file.read_bytes() == whole


def test_medusa_goes_out_with_a_whole_head_that_drafts_only_its_vocabulary(source, tmp_path):
    checkpoint = saved(source, tmp_path, [1, 4, 6], kind="medusa", heads=2)
    command = export_drafter(checkpoint, "vllm", tmp_path / "export")
    config, weights = published.read(tmp_path / "export")
    layers = {f"blocks.{head}.layers.0.{part}" for head in range(2) for part in ("weight", "bias")}
    assert weights.keys() == {*layers, "lm_heads.0.weight", "token_map"}
    states, head = torch.randn(100, 32), checkpoint.read().head
    assert torch.equal(
        (states @ weights["lm_heads.0.weight"].T).argmax(1), weights["token_map"][head(states).argmax(1)]
    )
    assert config["num_heads"] == 2
    assert json.loads(shlex.split(command)[-1])["num_speculative_tokens"] == 2
    assert command.startswith("uvx --from vllm==0.32.0 vllm serve ")  # later releases have no Medusa
    del config["medusa_fc_bias"]  # without it, vLLM drops the biases
    unbiased = Checkpoint(published.write(tmp_path / "unbiased", config, weights)).read().blocks[0].layers[0]
    assert unbiased.weight.any() and not unbiased.bias.any()


@pytest.mark.parametrize(("kind", "format"), [(kind, name) for kind in LAYOUTS for name in LAYOUTS[kind].formats])
def test_naming_the_runtime_gives_a_drafter_that_it_takes(tmp_path, kind, format):
    source, out = tiny.make_target(tmp_path / "target", rope_parameters=LLAMA3), tmp_path / "it's out"
    settings = design(drafter_settings(kind), source, format)
    command = export_drafter(saved(source, tmp_path, settings=settings, recipe={"objective": {"k": 20}}), format, out)
    assert any(str(out) in word for word in shlex.split(command))
    assert ('"num_speculative_tokens": 15' in command) == (format == "vllm-ascend" and kind != "medusa")
    card = (out / "README.md").read_text()
    assert all(part in card for part in (command, source.name, '"k": 20', '"tokens_per_round": 1.25'))


@pytest.mark.parametrize(
    ("format", "settings", "advice"),
    [
        ("sglang", {"norm_before_residual": True}, "norm_before_residual=false"),
        ("sglang", {"own_embedding": True}, "own_embedding=false"),
        ("sglang", {"taps": [2, 4, 8]}, "taps=null"),
        ("sglang", {"layers": 1, "windows": [64]}, "windows=null"),
        ("speculators", {"norm_before_fc": True, "norm_taps": True}, "norm_taps=false"),
        ("llama.cpp", {"norm_output": True}, "norm_output=false"),
        ("ssd", {"layers": 2}, "layers=1"),
        ("ssd", {"rope": LLAMA3}, "rope={rope_type:default,rope_theta:10000.0}"),
        ("sglang", {"rope": LLAMA3 | {"partial_rotary_factor": 0.5}}, "rope={rope_type:default"),
        ("vllm-ascend", {"rope": LLAMA3}, "rope=null"),
        ("vllm", {"token_residual": True}, "token_residual=false"),
        ("vllm", {"layers": 2, "windows": [64, 0]}, "windows=null"),
        ("vllm", {"qk_norm": True, "attention_bias": True}, "attention_bias=false"),
        ("vllm", {"fc_bias": True}, "fc_bias=false"),
        ("sglang", {"mlp_bias": True}, "mlp_bias=false"),
        ("speculators", {"use_aux_hidden_state": False}, "use_aux_hidden_state=true"),
        ("vllm", {"kind": "mtp", "taps": [8]}, "taps=null"),
        ("vllm", {"heads": 6}, "heads=4"),
        ("vllm", {"kind": "mtp", "layers": 2}, "layers=1"),
        ("vllm", {"kind": "mtp", "vocabulary": 8}, "vocabulary=null"),
        ("vllm", {"kind": "mtp", "norm_output": False}, "norm_output=true"),
        ("vllm", {"kind": "mtp", "blank_first": False}, "blank_first=true"),
    ],
    ids=str,
)
def test_what_a_runtime_would_compute_differently_is_refused(source, format, settings, advice):
    with pytest.raises(ForedraftError) as refusal:
        check_exportable(drafter_settings(**settings), source, format)
    assert f"drafter.{advice}" in str(refusal.value).partition("train one with")[2]


def test_the_runtime_is_named_before_training(source, prompts, tmp_path):
    config = replace(tiny.config(source, tmp_path / "out", prompts, steps=1), format="ssd")
    for drafter, message in [({"layers": 3}, r"drafter\.layers=1"), ({"kind": "medusa"}, "cannot run drafter=medusa")]:
        with pytest.raises(ForedraftError, match=message):
            stages.train(replace(config, drafter=drafter_settings(**drafter)))
    assert not (tmp_path / "out" / "data").exists()
    assert "use_eagle=True" in export_drafter(Checkpoint(str(stages.train(config))), "ssd", tmp_path / "eagle")


def test_the_card_names_none_of_the_users_hosts(source, tmp_path):
    recipe = {"seed": 41, "config": {"data": {"server": {"url": "http://answers.invalid"}}}}
    export_drafter(saved(source, tmp_path, recipe=recipe), "vllm", tmp_path / "export")
    assert '"seed": 41' in (tmp_path / "export" / "README.md").read_text()
    assert not any(b"answers.invalid" in path.read_bytes() for path in (tmp_path / "export").iterdir())


def test_weights_that_are_not_finite_are_not_exported(source, tmp_path):
    drafter = tiny.make_drafter(source)
    drafter.head.weight.data[-1, -1] = torch.inf
    save_drafter(drafter, tmp_path / "drafter", {}, {})
    with pytest.raises(ForedraftError, match=r"not finite, .* lm_head\.weight"):
        export_drafter(Checkpoint(str(tmp_path / "drafter")), "vllm", tmp_path / "export")


def test_an_export_overwrites_nothing(source, tmp_path):
    checkpoint, out = saved(source, tmp_path), tmp_path / "export"
    assert export_drafter(checkpoint, "vllm", out) == export_drafter(checkpoint, "vllm", out)
    assert sorted(path.name for path in out.iterdir()) == ["README.md", "config.json", "model.safetensors"]
    for format, folder in [("vllm", checkpoint.folder), ("vllm", tmp_path), ("sglang", out)]:
        with pytest.raises(ForedraftError, match="holds files other than this export"):
            export_drafter(checkpoint, format, folder)
    with pytest.raises(ForedraftError, match="made for another target"):
        Checkpoint(str(out), tiny.make_target(tmp_path / "other", seed=1).name)


def test_a_folder_is_free_if_it_is_empty_or_holds_this_export(source, tmp_path):
    checkpoint, other, out = saved(source, tmp_path), saved(source, tmp_path / "other"), tmp_path / "export"
    check_free(out, None, None)
    export_drafter(checkpoint, "vllm", out)
    check_free(out, checkpoint, None)
    for drafter, format in [(None, "vllm"), (other, "vllm"), (checkpoint, "sglang")]:
        with pytest.raises(ForedraftError, match="holds files other than this export"):
            check_free(out, drafter, format)


def test_an_export_for_a_fine_tune_takes_neither_the_bases_folder_nor_its_figures(source, tmp_path):
    checkpoint = saved(source, tmp_path)
    export_drafter(checkpoint, "vllm", tmp_path / "base")
    tuned = families.edit(shutil.copytree(source.name, tmp_path / "tuned"), lambda x: x["model.norm.weight"].add_(0.1))
    checkpoint = Checkpoint(str(checkpoint.folder), tuned.name)
    with pytest.raises(ForedraftError, match="holds files other than this export"):
        export_drafter(checkpoint, "vllm", tmp_path / "base")
    export_drafter(checkpoint, "vllm", tmp_path / "export")
    assert "tokens_per_round" not in (tmp_path / "export" / "README.md").read_text()


@pytest.mark.parametrize("format", ["vllm", "speculators"])
def test_a_repeated_export_names_the_target_where_it_is_now(tmp_path, format):
    checkpoint, out = saved(tiny.make_target(tmp_path / "before"), tmp_path), tmp_path / "export"
    export_drafter(checkpoint, format, out)
    moved = str((tmp_path / "before").rename(tmp_path / "after"))
    command = export_drafter(Checkpoint(str(checkpoint.folder), moved), format, out)
    for text in (out / "config.json").read_text(), (out / "README.md").read_text():
        assert moved in text and str(tmp_path / "before") not in text
    assert command in (out / "README.md").read_text()
    assert Checkpoint(str(out)).target.name == moved


@pytest.mark.parametrize("wrong", [{"norm_output": False}, {"rope_parameters": LLAMA3}, {TAPS: [1, 4, 5]}], ids=str)
def test_an_export_that_reloads_differently_leaves_nothing(source, tmp_path, monkeypatch, wrong):
    checkpoint, config = saved(source, tmp_path, norm_output=True), LAYOUTS["eagle3"].config
    monkeypatch.setattr(LAYOUTS["eagle3"], "config", lambda *arguments: config(*arguments) | wrong)
    with pytest.raises(ForedraftError, match=r"does not (give the logits|read the taps)"):
        export_drafter(checkpoint, "vllm", tmp_path / "export")
    assert [path.name for path in tmp_path.iterdir()] == ["drafter"]


def test_an_mtp_that_is_trained_on_takes_the_runtimes_conventions(source):
    older = drafter_settings("mtp", layers=1, vocabulary=None, blank_first=False)
    assert adapt(older, source, "vllm") == replace(older, blank_first=True)
    with pytest.raises(ForedraftError, match=r"drafter\.layers=1"):
        adapt(replace(older, layers=2), source, "vllm")
