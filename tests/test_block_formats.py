"""DFlash and DSpark in other programs' files. `benchmarks/block_parity.py` holds them to the real runtimes."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_export import saved

from foredraft.models.drafter import drafter_settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.export import export_drafter
from foredraft.models.formats.runtimes import design

KEPT = [1, 4, 6, 9]
DSPARK = {"kind": "dspark", "markov_rank": 8, "block_size": 4, "vocabulary": 4, "taps": [2, 5]}


def exported(source, folder, format, kept=KEPT, **values):
    checkpoint = saved(source, folder, kept, drafter_settings(**values))
    command = export_drafter(checkpoint, format, folder / "export")
    config = json.loads((folder / "export" / "config.json").read_text())
    del config["foredraft"]
    return checkpoint, command, config, load_file(folder / "export" / "model.safetensors")


def imported(source, folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    return Checkpoint(str(folder), source.name)


@pytest.mark.parametrize(
    ("format", "values", "words"),
    [
        ("vllm", {"windows": [0, 9], "causal": [False, True], "confidence": False}, '"num_speculative_tokens": 4'),
        ("vllm", {"vocabulary": None, "own_head": True, "attention_bias": True, "mlp": 48}, '"method": "dspark"'),
        ("speculators", {"sample_from_anchor": False, "confidence_with_markov": False}, '"num_speculative_tokens": 3'),
        ("sglang", {"vocabulary": None}, "DSPARK --speculative-draft-model-path"),
        ("llama.cpp", {"causal": [True, True]}, "draft-dspark --spec-draft-n-max 4"),
    ],
    ids=str,
)
def test_an_export_comes_back_with_the_same_settings_and_weights(source, tmp_path, format, values, words):
    kept = KEPT if values.get("vocabulary", 4) else None
    checkpoint, command, config, tensors = exported(source, tmp_path, format, kept, **DSPARK | values)
    back = imported(source, tmp_path / "back", config, tensors)
    assert back.settings == checkpoint.settings and words in command
    torch.testing.assert_close(back.read().stored(), checkpoint.read().stored())


def test_the_plain_format_has_the_published_names_and_counts_layers_by_their_outputs(source, tmp_path):
    _, _, config, tensors = exported(source, tmp_path, "vllm", **DSPARK)
    assert (config["architectures"], config["target_layer_ids"]) == (["Qwen3DSparkModel"], [1, 4])
    assert tensors["d2t"].tolist() == [1, 3, 4, 6] and "layers.1.self_attn.k_norm.weight" in tensors
    assert {name: list(tensor.shape) for name, tensor in tensors.items() if not name.startswith("layers")} == {
        **{"fc.weight": [32, 64], "hidden_norm.weight": [32], "norm.weight": [32], "lm_head.weight": [4, 32]},
        **{"markov_head.markov_w1.weight": [32, 8], "markov_head.markov_w2.weight": [4, 8], "d2t": [4], "t2d": [32]},
        **{"confidence_head.proj.weight": [1, 40], "confidence_head.proj.bias": [1]},
    }


def test_published_spellings_are_read_as_their_runtimes_read_them(source, tmp_path):
    _, _, config, tensors = exported(source, tmp_path, "vllm", None, kind="dflash", vocabulary=None, taps=[2, 5])
    ours = "sample_from_anchor", "mask_token_id", "target_layer_ids", "is_causal", "draft_vocab_size", "dflash_config"
    layer = {key: value for key, value in config.items() if key not in ours}
    stated = {"mask_token_id": 3, "target_layer_ids": [1, 4]}

    def read(config, more=()):
        return imported(source, tmp_path / "published", config, tensors | dict(more)).settings

    z_lab = drafter_settings("dflash", vocabulary=None, taps=[2, 5], mask_token=3)
    assert read(layer | {"dflash_config": stated}) == z_lab
    sliding = read(layer | {"dflash_config": stated | {"use_swa": True, "swa_window_size": 16}})
    assert (sliding.windows, sliding.causal) == ([16, 16], None)

    copies = {"embed_tokens.weight": source.embedding(), "lm_head.weight": source.head()}
    deepspec = layer | stated | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0}
    assert vars(read(deepspec, copies)) == vars(z_lab) | {"sample_from_anchor": True}
    assert read(deepspec, copies | {"lm_head.weight": source.head() + 1}).own_head

    layer |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    speculators = {"speculators_model_type": "dflash", "aux_hidden_state_layer_ids": [2, 5], "mask_token_id": 3}
    assert read(speculators | {"transformer_layer_config": layer}).causal == [True, False]

    for change, cause in [
        ({"architectures": ["DFlash2DraftModel"]}, "is a DFlash2DraftModel; supported are"),
        ({"markov_head_type": "rnn"}, "markov_head_type=rnn"),
        ({"markov_rank": 8}, "lacks the tensor markov_head.markov_w1.weight"),
        ({"mask_token_id": None}, "mask_token_id"),
        ({"target_layer_ids": None}, "layer_ids"),
    ]:
        with pytest.raises(ForedraftError, match=cause):
            read(deepspec | change)


def test_both_heads_follow_a_d2t_in_any_order(source, tmp_path):
    checkpoint, _, config, tensors = exported(source, tmp_path, "vllm", **DSPARK)
    tensors |= {name: tensors[name].flip(0) for name in ("lm_head.weight", "markov_head.markov_w2.weight")}
    tensors["d2t"] = torch.tensor(KEPT).flip(0) - torch.arange(4)
    back = imported(source, tmp_path / "back", config, tensors)
    torch.testing.assert_close(back.read().stored(), checkpoint.read().stored())


def test_what_a_runtime_cannot_run_is_refused(source, tmp_path):
    for format, values, cause in [
        ("sglang", {"vocabulary": 16}, "drafter.vocabulary=null"),
        ("sglang", {"taps": [2, 8]}, "drafter.taps=null"),
        ("llama.cpp", {"attention_bias": True}, "drafter.attention_bias=false"),
        ("speculators", {"causal": [True, True]}, "drafter.causal=null"),
        ("ssd", {}, "cannot run drafter=dspark"),
    ]:
        with pytest.raises(ForedraftError, match=cause):
            design(drafter_settings("dspark", **values), source, format)
    with pytest.raises(ForedraftError, match=r"decode\.k=5 must be at most 4"):
        export_drafter(saved(source, tmp_path, KEPT, drafter_settings(**DSPARK)), "vllm", tmp_path / "export", k=5)
