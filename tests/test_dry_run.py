"""The dry run against known sizes, and against what real runs take."""

from dataclasses import replace
from itertools import accumulate

import pytest
import tiny
import torch
import zoo
from transformers import LlamaConfig

from foredraft import cli, stages
from foredraft.conf.schema import Config
from foredraft.data.corpus import Sample
from foredraft.data.packing import pack
from foredraft.data.settings import DataSettings
from foredraft.dry_run import needs
from foredraft.inference.planner.shapes import measured_shape
from foredraft.models.drafter import drafter_class, drafter_settings
from foredraft.models.errors import ForedraftError
from foredraft.models.settings import TargetSettings
from foredraft.train.dry_run.assumptions import AssumeSettings
from foredraft.train.dry_run.footprint import pass_bytes
from foredraft.train.objective.depth_weights import make_objective
from foredraft.train.objective.unroll import Unroll
from foredraft.train.settings import ObjectiveSettings, TrainSettings

# Width, MLP, layers and heads, and the number of weights that follows from them.
LLAMAS = {"llama-3.1-8b": (4096, 14336, 32, 32, 8.03e9), "llama-3.3-70b": (8192, 28672, 80, 64, 70.55e9)}


def config_only(folder, preset):
    keys = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    sizes = dict(zip(keys, LLAMAS[preset], strict=False))
    LlamaConfig(**sizes, vocab_size=128256, num_key_value_heads=8).save_pretrained(folder)
    return str(folder)


def parts(estimate, stage="train"):
    return {part.name: part for part in estimate.memory[stage]}


@pytest.mark.parametrize("preset", LLAMAS)
def test_the_presets_fit_their_machines_and_nothing_is_written(tmp_path, monkeypatch, capsys, preset):
    overrides = f"""preset=[{preset},ascend] target.name={config_only(tmp_path, preset)} data.path=owner/name
        dry_run=true assume.devices=8 assume.ranks=2"""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["foredraft", "run", *overrides.split()])
    cli.main()
    printed = capsys.readouterr().out
    assert all(f"Memory of {stage}" in printed for stage in ("data", "train", "evaluate"))
    assert "does not fit" not in printed
    assert [path.name for path in tmp_path.iterdir()] == ["config.json"]


@pytest.mark.parametrize(("preset", "devices"), [("llama-3.1-8b", 1), ("llama-3.3-70b", 4)])
def test_a_target_is_spread_only_if_it_must_be(tmp_path, preset, devices):
    target = TargetSettings(name=config_only(tmp_path, preset))
    weights = parts(needs(Config(target=target, assume=AssumeSettings(ranks=2, devices=8))))["Target's weights"]
    assert weights.first + (devices - 1) * weights.others == pytest.approx(2 * LLAMAS[preset][-1], rel=1e-3)
    crowded = needs(Config(target=target, assume=AssumeSettings(ranks=8, devices=8)))
    assert ("train does not fit on a device of 80 GB" in str(crowded)) == (devices > 1)


def test_the_speculator_keeps_its_device_if_the_target_fits_the_others(tmp_path):
    target = TargetSettings(name=config_only(tmp_path, "llama-3.3-70b"))
    estimate = needs(Config(target=target, assume=AssumeSettings(ranks=1, devices=4, device_gb=94)), "run")
    for stage, devices in ("train", 4), ("evaluate", 2):
        assert parts(estimate, stage)["Target's weights"].others == pytest.approx(2 * 70.55e9 / devices, rel=0.02)


def test_training_holds_what_the_data_stage_of_its_process_left(source, prompts, tmp_path):
    config = replace(tiny.config(source, tmp_path, prompts), assume=AssumeSettings(devices=0))
    before = needs(config)
    stages.data(config)
    data, both, train = (
        each["Allocator and kernels"].host for each in (parts(before, "data"), parts(before), parts(needs(config)))
    )
    assert both == data + train > train


@pytest.mark.parametrize(
    ("devices", "shares"),
    [(["cuda:1", "cuda:2"], (0, 0.5, 0)), (["cuda:0", "cuda:1", "cuda:1", "cpu"], (0.25, 0.5, 0.25))],
)
def test_named_devices_hold_their_shares(tmp_path, devices, shares):
    target = TargetSettings(name=config_only(tmp_path, "llama-3.1-8b"), devices=devices)
    _, *held = parts(needs(Config(target=target, assume=AssumeSettings(ranks=1, devices=8))))["Target's weights"]
    assert [size / (2 * 8.03e9) for size in held] == pytest.approx(shares, abs=0.001)


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3", "gemma4_text", "gpt_oss", "phi3", "qwen3_next"])
def test_any_family_is_sized_from_its_config_alone(tmp_path, family):
    source, model = zoo.make(tmp_path, family)
    (tmp_path / "model.safetensors").unlink()
    config = Config(target=TargetSettings(name=source.name), assume=AssumeSettings(devices=1))
    assert parts(needs(config, "run"))["Target's weights"].first == 2 * model.num_parameters()
    cache = model(torch.ones(1, 2, dtype=torch.long, device=tiny.DEVICE), use_cache=True).past_key_values
    keys_and_values = [getattr(layer, name, None) for layer in cache.layers for name in ("keys", "values")]
    shape = measured_shape(source)
    assert 2 * shape.kv_per_token == sum(tensor.numel() for tensor in keys_and_values if tensor is not None)
    assert (shape.state > 0) == (family == "qwen3_next")
    assert (shape.active < shape.experts) == (family in ("deepseek_v3", "gpt_oss", "qwen3_next"))


def test_strategies_share_out_the_optimiser(tmp_path):
    target, assume = TargetSettings(name=config_only(tmp_path, "llama-3.1-8b")), AssumeSettings(2, 8, 8)
    ddp, zero1, zero2, fsdp = (
        parts(needs(Config(target=target, assume=assume, train=TrainSettings(strategy=name, optimizer="adamw"))))
        for name in ("ddp", "zero1", "zero2", "fsdp")
    )
    assert ddp["Optimiser"].first == 2 * ddp["Weights that learn"].first == 16 * fsdp["Optimiser"].first
    assert ddp["Total"].first > zero1["Total"].first >= zero2["Total"].first


@pytest.mark.parametrize("kind", ["eagle3", "mtp", "medusa"])
def test_the_disk_is_what_a_run_writes(tmp_path, prompts, kind):
    source = tiny.make_target(tmp_path / "target", hidden_size=128, intermediate_size=256)
    config = tiny.config(source, tmp_path / "out", prompts, steps=4, cache=str(tmp_path / "cache"), test_prompts=0)
    config = replace(config, drafter=drafter_settings(kind))
    config.data.folder, config.data.states_gb = str(tmp_path / "answers"), 1.0 if kind == "eagle3" else 0.0
    assert needs(config).texts.number == 20
    stages.train(config)
    disk = list(needs(config).disk.values())
    files = "out/train/state.safetensors", "out/drafter/*.safetensors", "cache/**/*.safetensors"
    state, drafter, cache = (sum(path.stat().st_size for path in tmp_path.glob(each)) for each in files)
    stored = [sum(path.stat().st_size for path in tmp_path.glob("answers/states/*"))] * (kind == "eagle3")
    assert disk[1:] == pytest.approx([*stored, 2 * state, drafter, cache], rel=0.06)


@pytest.mark.parametrize(("kind", "name"), [("eagle3", "ssd"), ("mtp", "sync"), ("medusa", "ssd")])
def test_a_pass_takes_the_memory_foretold(tmp_path, kind, name):
    sizes = {"hidden_size": 128, "intermediate_size": 448, "head_dim": 32, "vocab_size": 1000}
    source, objective = tiny.make_target(tmp_path, **sizes), ObjectiveSettings(name, k=5)
    drafter = drafter_class(kind)(drafter_settings(kind), source, torch.arange(1000))
    # No chain dies, as the estimate assumes.
    weigh = make_objective(objective, 5)
    unroll = Unroll(drafter, lambda a: weigh(torch.ones_like(a)), source.head(), 2 if name == "ssd" else 1)
    samples = [Sample([2] * 32, [5] * 96)] * 4
    features = [(torch.randn(127, 128), torch.randn(127, 128 * len(drafter.taps))) for _ in samples]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        unroll(pack(samples, features)).loss.backward()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    peak = max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    assert 0.85 < pass_bytes(drafter, objective, 4, 512, 384, cpu=True) / peak < 1.4


@pytest.mark.parametrize(
    ("changes", "command", "message"),
    [
        ({}, "export", "dry_run=true"),
        ({"init": "some/drafter"}, "train", "init=some/drafter"),
        ({"train": TrainSettings(joint=True)}, "train", "unless drafter=mtp"),
        ({"assume": AssumeSettings(ranks=4, devices=2)}, "train", "assume.ranks=4"),
        ({"data": DataSettings(path="./absent.jsonl", limit=5)}, "data", "absent.jsonl"),
    ],
)
def test_what_cannot_be_sized_is_refused(source, tmp_path, changes, command, message):
    with pytest.raises(ForedraftError, match=message):
        needs(Config(out=str(tmp_path), target=TargetSettings(name=source.name), **changes), command)
