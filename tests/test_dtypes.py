"""What `auto` means for dtypes, and the fast paths that float32 has on a CPU."""

import json
from dataclasses import replace

import pytest
import tiny
import torch
from torch import nn

from foredraft import pipeline, stages
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speedups import apply
from foredraft.inference.speedups.compiling import StagedBlock
from foredraft.inference.speedups.prepacking import HalfLinear, prepack
from foredraft.models.common import hardware
from foredraft.models.drafters.eagle3 import Eagle3, Eagle3Settings
from foredraft.train.optim import muon

CPU = torch.device("cpu")
fbgemm = pytest.mark.skipif(torch.backends.quantized.engine not in ("x86", "fbgemm"), reason="needs FBGEMM")


@pytest.mark.parametrize(
    ("flags", "onednn", "dtype"),
    [
        ("avx2", False, "float32"),
        ("avx2 avx512f avx512bw", True, "float32"),
        ("avx512f avx512_bf16", True, "bfloat16"),
        ("avx512f amx_bf16", False, "float32"),  # held to AVX2 by ONEDNN_MAX_CPU_ISA
    ],
)
def test_bfloat16_is_chosen_only_where_it_is_native(monkeypatch, flags, onednn, dtype):
    monkeypatch.setattr(hardware.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(hardware, "cpu_info", lambda _: flags)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn, raising=False)
    assert [hardware.choose_dtype(name, CPU) for name in ("auto", "bfloat16")] == [dtype, "bfloat16"]


def test_a_stored_run_goes_on_in_its_dtype(source, prompts, tmp_path, monkeypatch):
    config = tiny.config(source, tmp_path, prompts, steps=2, dtype="auto")
    config.data.dtype = "auto"
    for fast in "float32", "bfloat16":
        monkeypatch.setattr(pipeline, "choose_dtype", lambda name, _, fast=fast: fast if name == "auto" else name)
        stages.train(config)
        stamped = json.loads((tmp_path / "train/settings.json").read_text())
        assert stamped["data.dtype"] == stamped["train.dtype"] == "float32"
        (tmp_path / "train/summary.json").unlink()


def test_a_run_of_release_0_3_goes_on_under_its_own_defaults(source, prompts, tmp_path):
    config = tiny.config(source, tmp_path, prompts, steps=2, test_prompts=0)
    stages.train(replace(config, objective=replace(config.objective, stride=2, vocabulary=8192)))
    stamped = json.loads((tmp_path / "train/settings.json").read_text())
    del stamped["train.test_prompts"]
    (tmp_path / "train/settings.json").write_text(json.dumps(stamped))
    config = tiny.config(source, tmp_path, prompts, steps=2)
    for _ in range(2):  # stopped, and resumed
        (tmp_path / "train/summary.json").unlink()
        stages.train(config)
    config.eval.modes, config.eval.limit = ["ar"], 1
    assert not stages.run(config).results["settings"]["held_out"]  # it has trained on all but its validation prompts


@fbgemm
@pytest.mark.parametrize(
    ("change", "lossy", "half"),
    [
        (lambda w: w.bfloat16().float(), False, True),
        (lambda w: w, False, False),
        (lambda w: w, True, True),
        (lambda w: (w * 1e-5).bfloat16().float(), False, False),  # below float16's range,
        (lambda w: (w * 1e7).bfloat16().float(), True, False),  # and above it
    ],
)
def test_a_targets_weight_is_never_rounded(change, lossy, half):
    torch.manual_seed(0)
    linear, x = nn.Linear(96, 40).requires_grad_(False), torch.randn(2, 7, 96)
    linear.weight.data = change(linear.weight)
    packed, expected = prepack(linear, lossy), linear(x)
    assert isinstance(packed, HalfLinear) == half
    assert (packed(x) - expected).abs().max() <= (1e-3 if lossy else 1e-6) * expected.abs().max()


@fbgemm
@pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="only a CPU compiles in stages")
def test_a_layer_compiled_in_stages_equals_transformers(tmp_path, monkeypatch):
    """Qwen3 has norms on its heads, and the drafter reads an embedding beside its state."""
    monkeypatch.setattr(apply, "NARROWEST_COMPILED", 0)
    source = tiny.make_target(tmp_path, "qwen3")
    tiny.reference(source).bfloat16().save_pretrained(tmp_path)
    source = tiny.Source(str(tmp_path))
    verifier, model = tiny.load_verifier(source, "float32", CPU, compile=True), tiny.reference(source)
    assert all(isinstance(block, StagedBlock) for block in verifier.target.model.stack.blocks)
    for text in [2, 7, 3], list(range(5, 30)) * 2:  # few rows, and many
        with torch.no_grad():
            expected = model.model(torch.tensor([text])).last_hidden_state[0]
        torch.testing.assert_close(verifier.features(text)[0], expected, atol=1e-4, rtol=1e-4)

    def rounds(compile):
        torch.manual_seed(0)
        drafter = Eagle3(Eagle3Settings(qk_norm=True), source, torch.arange(32))
        tiny.randomize_gains(drafter).requires_grad_(False)
        apply.speed_up(drafter, compile, lossy=True)
        assert isinstance(drafter.stack.blocks[0], StagedBlock) == compile
        answers = tiny.run(verifier, LocalSpeculator(drafter), tiny.requests(3), DecodeSettings("ssd", batch_size=3))
        return [answer.rounds for answer in answers]

    assert rounds(compile=True) == rounds(compile=False)


@pytest.mark.parametrize("shape", [(24, 24), (16, 80), (80, 16), (1, 4)], ids=str)
def test_muon_takes_torchs_steps_in_either_dtype(shape):
    def trained(optimizer):
        generator = torch.Generator().manual_seed(0)
        matrix = torch.randn(shape, generator=generator) / 10
        stepping = optimizer([matrix])
        for _ in range(3):
            matrix.grad = torch.randn(shape, generator=generator)
            stepping.step()
        return matrix

    theirs = trained(lambda each: torch.optim.Muon(each, 0.1, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw"))
    plain = trained(lambda each: muon.Muon(each, 0.1, 0.1, torch.float64))  # never by the Gram matrix
    torch.testing.assert_close(trained(lambda each: muon.Muon(each, 0.1, 0.1, torch.float32)), plain, atol=1e-4, rtol=0)
    torch.testing.assert_close(
        trained(lambda each: muon.Muon(each, 0.1, 0.1, torch.bfloat16)), theirs, atol=4e-3, rtol=0
    )
    torch.testing.assert_close(plain, theirs, atol=6e-3, rtol=0)
