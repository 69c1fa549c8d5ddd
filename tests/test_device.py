"""The paths of a device that has only plain PyTorch, such as an NPU. `check_device.py` runs them on a real one."""

import sys

import check_device
import pytest
import tiny
import torch

from foredraft import stages
from foredraft.inference.runtime.loading import load_drafter
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator import branch_cache, local
from foredraft.inference.speedups import apply
from foredraft.models.common import hardware
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint


@pytest.mark.skipif(tiny.DEVICE.type == "cuda", reason="CUDA has faster paths")
def test_training_and_ssd_need_no_triton_compiler_or_packed_weights(source, prompts, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(torch, "compile", None)
    monkeypatch.setattr(apply, "prepack", lambda linear, _: linear)
    monkeypatch.setattr(branch_cache, "wave_size", lambda _: 64)
    checkpoint = Checkpoint(stages.train(tiny.config(source, tmp_path, prompts, steps=2, dtype="bfloat16")))
    drafter = local.LocalSpeculator(load_drafter(checkpoint, "float32", tiny.DEVICE, compile=False))
    verifier, batch, model = tiny.verifier_for(source), tiny.requests(3), tiny.reference(source)
    for cache in verifier.target.cache, drafter.runner.cache:
        cache.granule, cache.padding, cache.chunk = 256, 64, 2048  # an accelerator's
    answers = tiny.run(verifier, drafter, batch, DecodeSettings("ssd", k=3, width=2, budget=70, batch_size=2))
    assert [answer.tokens for answer in answers] == [tiny.generated(model, request) for request in batch]


def test_a_device_without_a_number_is_the_ranks_own(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: torch.device("hpu"))
    for name, meant in (None, "hpu:3"), ("hpu", "hpu:3"), ("hpu:1", "hpu:1"), ("absent", "absent"):
        with pytest.raises(ForedraftError, match=f"target.device={meant} cannot be used"):
            hardware.pick_device(name, "target.device")


@pytest.mark.parametrize(
    ("found", "verdict"),
    [([1, 10.05], "ok"), ([1.2, 10], "FAILED"), ([1, float("nan")], "FAILED"), ([1], "FAILED"), ("Error", "FAILED")],
)
def test_the_check_fails_a_device_that_differs(found, verdict):
    assert check_device.compare([1, 10], found, 0.01)[1].startswith(verdict)
