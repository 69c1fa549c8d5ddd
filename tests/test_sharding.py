"""A target on several devices. Naming the CPU twice makes two processes, which all tests here share."""

from types import SimpleNamespace

import forked
import psutil
import pytest
import tiny
import torch
import zoo
from safetensors.torch import load_file
from test_families import PartlyRight
from transformers import AutoConfig

from foredraft import stages
from foredraft.inference.engine import Engine
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.runtime.placement import Placement
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.targets.choice import transformers_target
from foredraft.inference.tensor_parallel import target as tensor_parallel
from foredraft.inference.tensor_parallel.group import WorkerError, WorkerGroup
from foredraft.inference.verifier import Verifier
from foredraft.models.errors import ForedraftError
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source
from foredraft.models.targets import sharding
from foredraft.models.targets.pretrained import load_pretrained

CPU = torch.device("cpu")
TWO = ["cpu", "cpu"]
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
LLAMA_70B |= {"vocab_size": 128256, "num_hidden_layers": 80}

pytestmark = forked.on_cpu


@pytest.fixture(scope="module")
def workers():
    """Each target is loaded into these. They start as those of a launcher's second rank would."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "4", "GLOO_SOCKET_IFNAME": "absent"}.items():
            patch.setenv(name, value)
        group = WorkerGroup([CPU, CPU])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_parallel, "WorkerGroup", lambda _: group)
        yield group
    group.stop()


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def family(request, tmp_path_factory):
    return zoo.make(tmp_path_factory.mktemp(request.param), request.param)[0]


def assert_decodes_as_one_process(split, source):
    whole, text = tiny.verifier_for(source), list(range(32))
    for verifier in whole, split:
        verifier.configure(DecodeSettings(), taps=(0, 2, source.layers, source.layers + 1))
    torch.testing.assert_close(split.features(text), whole.features(text), atol=1e-4, rtol=1e-4)
    # Requests share a prefix and leave at different times, and trees have gaps to close: all move stored keys.
    batch = tiny.requests(3, seed=1, longest=8)
    expected = [answer.tokens for answer in tiny.run(whole, None, batch, DecodeSettings(mode="ar"))]
    speculator = LocalSpeculator(tiny.make_drafter(source, taps=[1, 2, 4]))
    for mode in "ar", "sd", "ssd":
        settings = DecodeSettings(mode=mode, width=2, k=3, budget=2, batch_size=2, copy=False)
        drafts = PartlyRight(speculator, batch, expected) if mode == "sd" else speculator
        answers = tiny.run(split, drafts, batch, settings)
        assert [answer.tokens for answer in answers] == expected


def test_two_ranks_decode_as_one_process(workers, family):
    split = load_verifier(family, "float32", CPU, False, TWO)
    assert split.target.path == "transformers, tensor-parallel"
    assert split.target.kv_bytes_per_token == tiny.verifier_for(family).target.kv_bytes_per_token  # half in each
    assert_decodes_as_one_process(split, family)


def test_two_ranks_train_the_same_drafter(workers, family, prompts, tmp_path):
    trained = []
    for devices in None, TWO:
        config = tiny.config(family, tmp_path / str(len(trained)), prompts, steps=2, optimizer="adamw")
        config.target.devices, config.drafter.taps = devices, [1, 2, 3]
        config.data.max_new_tokens, config.data.states_gb = 4, 0
        trained.append(load_file(stages.train(config) / "model.safetensors"))
    torch.testing.assert_close(*trained, atol=1e-3, rtol=1e-3)


def test_a_refusal_keeps_the_workers_and_a_stop_brings_new_ones(workers, source, verifier):
    split = load_verifier(source, "float32", CPU, False, TWO)
    with pytest.raises(ForedraftError, match=r"^a cache for 1000000 requests"):
        split.target.reserve(10**6, 10**6)
    assert workers.running
    split.target.group = SimpleNamespace(running=False)
    split.target.release()
    torch.testing.assert_close(split.features([2, 5, 7])[0], verifier.features([2, 5, 7])[0], atol=1e-4, rtol=1e-4)


def test_a_plan_that_fails_in_the_workers_leaves_the_layers_to_take_turns(source, monkeypatch, caplog):
    def refuse(calls):
        raise WorkerError("no such plan")

    monkeypatch.setattr(tensor_parallel, "WorkerGroup", lambda _: SimpleNamespace(call=refuse, stop=lambda: None))
    assert load_verifier(source, "float32", CPU, False, TWO).target.path == "transformers"
    assert "no speed: no such plan" in caplog.text


def test_workers_use_only_the_loopback(workers):
    sockets = [each for worker in workers.workers for each in psutil.Process(worker.process.pid).net_connections()]
    assert {each.laddr.ip for each in sockets} in ({"127.0.0.1"}, {"::1"})


def test_a_dead_worker_gives_one_line_and_ends_the_others(workers, source):
    """The last test with these workers."""
    settings = DecodeSettings(mode="ar", dtype="float32")
    with Engine(settings=settings, target=TargetSettings(source.name, devices=TWO)) as engine:
        assert engine.placement.describe("ar").endswith("with the target tensor-parallel over 2 processes")
        stream = engine.stream("abc")
        next(stream)
        workers.workers[1].process.kill()
        with pytest.raises(ForedraftError, match=r"^the target's process 1, on cpu, has died: [^\n]*$"):
            list(stream)
        assert all(worker.process.poll() is not None for worker in workers.workers)


def test_three_devices_take_turns(source, caplog, tmp_path):
    assert load_verifier(source, "float32", CPU, False, ["cpu"] * 3).target.path == "transformers"
    assert "2 KV heads do not divide among 3 devices" in caplog.text
    # The disk stands for a second device: accelerate puts its hooks between the two.
    places = sharding.device_map(source, "cpu", ["cpu", "cpu", "cpu", "disk"])
    assert [places[f"model.layers.{layer}"] for layer in range(8)] == ["cpu"] * 6 + ["disk"] * 2
    model = load_pretrained(source, torch.float32, CPU, device_map=places, offload_folder=tmp_path)
    assert hasattr(model.model.layers[7], "_hf_hook")
    assert_decodes_as_one_process(Verifier(transformers_target(model, source)), source)


def config_only(folder, family, **values):
    AutoConfig.for_model(family, **values).save_pretrained(folder)
    return Source(str(folder))


FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


@pytest.mark.parametrize(
    ("model_type", "values", "devices", "reason"),
    [
        ("llama", {}, "cuda:0 cuda:1", None),
        ("llama", FP8, "cuda:0 cuda:1", None),
        ("llama", FP8, "cuda:0 cuda:1 cuda:2 cuda:3", "gate_proj.weight does not divide among 4"),
        ("llama", {}, "cuda:0 cuda:0", "not several different"),
        ("llama", {}, "cuda:0 cpu", "several kinds"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "cpu cpu", "quantised"),
        ("gpt_oss", {"num_local_experts": 3}, "cpu cpu", "experts.gate_up_proj does not divide"),
        ("gpt2", {}, "cpu cpu", "no plan that splits gpt2"),
    ],
)
def test_what_cannot_run_tensor_parallel_is_named(tmp_path, model_type, values, devices, reason):
    source = config_only(tmp_path, model_type, num_hidden_layers=1, **values)
    found = sharding.why_not_parallel(source, [torch.device(name) for name in devices.split()])
    assert reason in found if reason else found is None


def test_a_70b_target_is_dealt_over_eight_devices(tmp_path, monkeypatch, source):
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 8)
    monkeypatch.setattr(sharding, "free_memory", lambda _: 80e9)
    monkeypatch.setattr(sharding, "pick_device", lambda name, _: torch.device(name))
    large = config_only(tmp_path, "llama", **LLAMA_70B)

    def choose(rank=0, ranks=1, named=None, taken=None, target=large):
        monkeypatch.setenv("LOCAL_RANK", str(rank))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
        home, taken = torch.device("cuda", rank), taken and torch.device("cuda", taken)
        return [device.index for device in sharding.choose_devices(target, torch.bfloat16, home, named, taken)]

    assert choose(rank=3, ranks=4, target=source) == [3]
    assert choose() == list(range(8))
    assert choose(taken=1) == [0, 2, 3, 4]  # seven do not divide the heads
    assert [choose(rank, ranks=2) for rank in (0, 1)] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert choose(rank=1, ranks=2, taken=3) == [1, 3, 5, 7]  # two of the others are too few
    assert choose(rank=0, ranks=3) == [0, 3, 6]  # by layers
    assert choose(rank=1, ranks=2, named=[f"cuda:{index}" for index in range(2, 8)]) == [3, 5, 7]
    with pytest.raises(ForedraftError, match=r"141\.1 GB of cuda:5.*fewer ranks"):
        choose(rank=5, ranks=8)
    with pytest.raises(ForedraftError, match=r"target\.devices.*each of 2 ranks"):
        choose(ranks=2, named=["cuda:0"])


def test_a_speculator_on_one_of_the_targets_devices_shares_it():
    first, second, third = (torch.device("cuda", index) for index in range(3))
    target = SimpleNamespace(devices=(first, second), path="transformers, tensor-parallel")
    assert Placement(first, second).after_loading(target).shared
    assert not Placement(first, third).after_loading(target).shared
