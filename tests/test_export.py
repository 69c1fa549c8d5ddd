"""The export, read by an independent drafter that is built from transformers' own Llama layers."""

import json
from functools import partial

import pytest
import tiny
import torch
from safetensors.torch import load_file
from test_target import LLAMA3
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama as llama

from foredraft.data.corpus import Sample
from foredraft.data.packing import pack
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator import Speculator
from foredraft.models.checkpoint import Checkpoint, save_drafter
from foredraft.models.errors import ForedraftError
from foredraft.models.export import export_drafter
from foredraft.train.objectives import ssd
from foredraft.train.unroll import Unroll


def exported(drafter, folder):
    save_drafter(drafter, folder / "drafter", {}, {})
    export_drafter(Checkpoint(str(folder / "drafter")), "vllm", folder / "export")
    return json.loads((folder / "export" / "config.json").read_text()), load_file(
        folder / "export" / "model.safetensors"
    )


@torch.no_grad()
def runtime_draft(config, weights, target, text, k):
    """EAGLE-3 as the runtimes define it, from the exported files alone. Every step runs all rows again."""
    sizes, target = LlamaConfig(**config, attn_implementation="eager"), target.cpu()

    def norm(name, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], sizes.rms_norm_eps)

    def module(built, prefix):
        for name, linear in built.named_children():
            if isinstance(linear, torch.nn.Linear):
                linear.weight.data = weights[f"{prefix}.{name}.weight"]
        return built

    states = target(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
    taps = [states[layer] for layer in config["eagle_aux_hidden_state_layer_ids"]]
    taps = [norm(f"fc_norm.{i}", tap) if config["fc_norm"] else tap for i, tap in enumerate(taps)]
    features, tokens = torch.cat(taps, -1) @ weights["fc.weight"].T, text[1:]
    for _ in range(k):
        x, rows = features, len(tokens)
        rope, mask = (
            llama.LlamaRotaryEmbedding(sizes)(x, torch.arange(rows)[None]),
            torch.full((rows, rows), -1e9).triu(1),
        )
        for layer in (f"layers.{n}" for n in range(sizes.num_hidden_layers)):
            if layer == "layers.0":
                embedded = norm(f"{layer}.input_layernorm", target.model.embed_tokens(torch.tensor([tokens])))
                entering = torch.cat([embedded, norm(f"{layer}.hidden_norm", x)], -1)
            else:
                entering = norm(f"{layer}.input_layernorm", x)
            x = x + module(llama.LlamaAttention(sizes, 0), f"{layer}.self_attn")(entering, rope, mask)[0]
            x = x + module(llama.LlamaMLP(sizes), f"{layer}.mlp")(norm(f"{layer}.post_attention_layernorm", x))
        column = int((norm("norm", x)[0, -1] @ weights["lm_head.weight"].T).argmax())
        tokens = [*tokens, column + int(weights["d2t"][column])]
        features = torch.cat([features, (norm("norm", x) if config["norm_output"] else x)[:, -1:]], 1)
    return tokens[-k:]


@pytest.mark.parametrize(
    "settings", [{}, {"layers": 2, "taps": [0, 1, 3, 7], "norm_taps": False, "norm_output": False}], ids=str
)
def test_the_export_drafts_our_tokens(tmp_path, settings):
    source = tiny.make_target(tmp_path / "target", rope_parameters=LLAMA3)
    drafter = tiny.make_drafter(source, list(range(1, 32, 2)), **settings)
    for block in drafter.stack.blocks:
        block.qkv.weight.data *= 4  # sharp attention, so that positions matter
    config, weights = exported(drafter, tmp_path)
    assert config["rope_parameters"] == config["rope_scaling"] | {"rope_theta": config["rope_theta"]} == LLAMA3
    frequencies = llama.LlamaRotaryEmbedding(LlamaConfig(**config)).inv_freq
    assert torch.equal(frequencies, drafter.bfloat16().stack.rope.signed[4:].cpu())

    speculator, target = (
        Speculator(Checkpoint(str(tmp_path / "drafter")).load(torch.float32, tiny.DEVICE)),
        tiny.reference(source),
    )
    (answer,) = tiny.run(
        tiny.verifier_for(source), speculator, [Request(list(range(2, 32)), 12)], DecodeSettings(mode="sd")
    )
    length = 1
    for each in answer.rounds:
        assert runtime_draft(config, weights, target, answer.request.prompt + answer.tokens[:length], 5) == each.draft
        length += each.accepted + 1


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
    config, weights = exported(drafter, tmp_path)
    for at in range(1, 32, 6):
        assert (
            runtime_draft(config, weights, tiny.reference(source), request.prompt + answer[:at], 5)
            == answer[at : at + 5]
        )
    (live,) = tiny.run(verifier, Speculator(drafter), [request], DecodeSettings())
    assert [(each.accepted, each.hit) for each in live.rounds[1:]] == [(5, True)] * 5


def test_the_vocabulary_goes_out_as_offsets_and_a_mask(tmp_path):
    config, weights = exported(
        tiny.make_drafter(tiny.make_target(tmp_path / "target", vocab_size=8), [1, 4, 6]), tmp_path
    )
    assert weights["d2t"].tolist() == [1, 3, 4]
    assert weights["t2d"].nonzero()[:, 0].tolist() == [1, 4, 6]
    assert (config["draft_vocab_size"], config["tie_word_embeddings"]) == (3, False)


def test_an_export_overwrites_nothing(checkpoints, tmp_path):
    checkpoint = Checkpoint(checkpoints["eagle3"])
    assert export_drafter(checkpoint, "vllm", tmp_path) == export_drafter(checkpoint, "vllm", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]
    with pytest.raises(ForedraftError, match="holds files other than this export"):
        export_drafter(checkpoint, "vllm", checkpoint.folder)
    with pytest.raises(ForedraftError, match="not drafter=mtp"):
        export_drafter(Checkpoint(checkpoints["mtp"]), "vllm", tmp_path / "mtp")
