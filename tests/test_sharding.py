"""A target spread over devices. Naming the CPU several times makes as many shards, each with a cache of its own."""

import psutil
import pytest
import tiny
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig

from foredraft import stages
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speedups.allocator import return_freed_memory
from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source
from foredraft.models.targets import sharding
from foredraft.models.targets.fused import load_fused, weight_bytes

DEVICES = [str(tiny.DEVICE), "cpu", str(tiny.DEVICE)]


def test_a_sharded_target_decodes_as_a_whole_one(source, verifier, speculators):
    sharded = load_verifier(source, "float32", tiny.DEVICE, False, DEVICES)
    assert [len(kv) for kv in sharded.target.cache.parts] == [3, 2, 3]
    tokens = torch.randint(32, (300,)).tolist()
    for side in verifier, sharded:
        side.configure(DecodeSettings(), taps=(0, 3, 4, 8, 9))
    torch.testing.assert_close(sharded.features(tokens), verifier.features(tokens), atol=1e-4, rtol=1e-4)
    # Requests share a prefix and leave at different times, and trees have gaps to close: all move stored keys.
    batch = tiny.requests(6)
    expected = [answer.tokens for answer in tiny.run(verifier, None, batch, DecodeSettings(mode="ar"))]
    for mode, width in ("ar", 1), ("sd", 3), ("ssd", 3):
        settings = DecodeSettings(mode=mode, width=width, k=4, budget=4, batch_size=3)
        assert [answer.tokens for answer in tiny.run(sharded, speculators["eagle3"], batch, settings)] == expected


def test_training_on_a_sharded_target_gives_the_same_drafter(source, prompts, tmp_path):
    trained = []
    for devices in None, DEVICES:
        config = tiny.config(source, tmp_path / str(len(trained)), prompts, steps=2, optimizer="adamw")
        config.target.devices, config.data.max_new_tokens = devices, 8
        trained.append(load_file(stages.train(config) / "model.safetensors"))
    torch.testing.assert_close(*trained, atol=1e-3, rtol=1e-3)


def test_windows_stay_with_their_layers(tmp_path):
    source = tiny.make_target(tmp_path, "qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=4)
    tokens = torch.randint(32, (1, 20), device=tiny.DEVICE)
    sharded = load_verifier(source, "float32", tiny.DEVICE, False, DEVICES)
    logits = sharded.target.model.head(sharded.features(tokens[0].tolist())[0])
    torch.testing.assert_close(logits, tiny.reference(source)(tokens).logits[0], atol=1e-3, rtol=1e-3)


def test_layers_are_split_by_their_size():
    assert sharding.split([1, 1, 1, 9, 6, 6], "ab") == [("a", 4), ("b", 2)]
    assert sharding.split([1, 1], "abcd") == [("b", 1), ("d", 1)]


@pytest.fixture
def machine(monkeypatch):
    """Eight devices of 80 GB. Returns the numbers of those that a rank chooses."""
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    monkeypatch.setattr(sharding, "free_memory", lambda _: 80e9)
    monkeypatch.setattr(sharding, "pick_device", lambda name, _: torch.device(name))

    def choose(weights, rank=0, ranks=1, named=None, taken=None):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        home, taken = torch.device("cuda", rank), taken and torch.device("cuda", taken)
        return [device.index for device in sharding.choose_devices(weights, home, named, taken)]

    return choose


def test_a_70b_target_is_dealt_over_eight_devices(tmp_path, machine):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    LlamaConfig(vocab_size=128256, num_hidden_layers=80, **sizes).save_pretrained(tmp_path)
    weights = weight_bytes(Source(str(tmp_path)), torch.bfloat16)
    assert round(weights / 1e9) == 141
    assert machine(16e9, rank=3, ranks=4) == [3]
    assert [machine(weights, rank, ranks=2) for rank in (0, 1)] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert machine(weights, rank=1, ranks=2, taken=3) == [1, 5, 7]
    assert machine(weights, rank=1, ranks=4, taken=5) == [1, 5]
    assert machine(weights, rank=1, ranks=2, named=[f"cuda:{index}" for index in range(2, 8)]) == [3, 5, 7]
    with pytest.raises(ForedraftError, match=r"141\.1 GB of cuda:5.*fewer ranks"):
        machine(weights, rank=5, ranks=8)
    with pytest.raises(ForedraftError, match=r"target\.devices.*each of 2 ranks"):
        machine(weights, ranks=2, named=["cuda:0"])


def test_loading_never_holds_the_target_on_the_host(tmp_path, monkeypatch):
    """The meta device stands for an accelerator. Every tensor is still read through."""
    source, process, resident = (
        tiny.make_target(tmp_path, hidden_size=256, intermediate_size=4096),
        psutil.Process(),
        [],
    )

    def read(*arguments, stored=source.weights.tensor, **options):
        tensor = stored(*arguments, **options)
        tensor.sum()
        resident.append(process.memory_info().rss)
        return tensor

    monkeypatch.setattr(source.weights, "tensor", read)
    monkeypatch.setattr(sharding, "free_memory", lambda _: 1e12)
    return_freed_memory()
    before = process.memory_info().rss
    load_fused(source, torch.float32, torch.device("cpu"), ["meta"])
    assert len(resident) > 8 * 9 and max(resident) - before < weight_bytes(source, torch.float32) / 4
