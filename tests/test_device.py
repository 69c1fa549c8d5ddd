"""The logic of a GPU's paths, and of a device that has only plain PyTorch. `check_device.py` runs on a real one."""

import sys
import threading
import weakref
from contextlib import contextmanager, suppress
from dataclasses import replace

import check_device
import graphs
import pytest
import tiny
import torch

from foredraft import stages
from foredraft.data.answers.local import LocalTarget
from foredraft.inference.auto import timing
from foredraft.inference.engine import Engine
from foredraft.inference.loop import decode, finished
from foredraft.inference.messages import Request
from foredraft.inference.runtime import warm_up
from foredraft.inference.runtime.loading import load_drafter
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator import branch_cache, local
from foredraft.inference.speedups import apply
from foredraft.inference.transport import child, process, tap_buffer, worker
from foredraft.inference.transport.shared_memory import Channel, endpoints
from foredraft.models.common import hardware
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.settings import TargetSettings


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


@pytest.fixture
def emulated(monkeypatch):
    graphs.emulate(monkeypatch)


@pytest.mark.parametrize("changes", [{"copy": False}, {"width": 2, "temperature": 0.8}])
def test_graphs_change_no_draft_and_partial_misses_share_theirs(source, verifier, speculators, monkeypatch, changes):
    settings = DecodeSettings("ssd", 3, budget=2, batch_size=3, fallback="redraft", **changes)
    batch = [replace(request, max_new_tokens=20) for request in tiny.requests(3)]
    expected = tiny.run(verifier, speculators["eagle3"], batch, settings)
    graphs.emulate(monkeypatch)
    speculator = local.LocalSpeculator(speculators["eagle3"].drafter)
    found = tiny.run(tiny.verifier_for(source), speculator, batch, settings)
    assert [(each.tokens, each.rounds) for each in found] == [(each.tokens, each.rounds) for each in expected]
    cache = speculator.runner.cache
    assert cache.graphs.captures
    assert {key[0][1] for key in cache.graphs.known} == {cache.kv.data_ptr(), cache.spare.data_ptr()}


def test_graphs_share_their_logits_and_go_with_the_data_stage(source, prompts, tmp_path, emulated, monkeypatch):
    close, held = LocalTarget.close, []

    def closing(answers):
        cache = answers.verifier.target.cache
        logits = [graph.outputs[0] for graph in cache.graphs.known.values() if hasattr(graph, "replay")]
        assert len({each.data_ptr() for each in logits}) < len(logits)
        held.append((cache, [weakref.ref(each) for each in logits]))
        close(answers)

    monkeypatch.setattr(LocalTarget, "close", closing)
    stages.data(tiny.config(source, tmp_path, prompts))
    ((cache, logits),) = held
    assert not cache.graphs.known and not cache.graphs.buffers and not any(each() is not None for each in logits)


@pytest.mark.parametrize("settings", [DecodeSettings("ar"), DecodeSettings("sd", 2, cutoffs=[0.3])])
def test_after_the_warm_up_the_target_captures_nothing(checkpoints, emulated, monkeypatch, settings):
    monkeypatch.setattr(warm_up, "DEVICE_GRANULE", 16)  # the CPU's
    monkeypatch.setattr(warm_up, "SHORT_ANSWER", 3)
    settings = replace(settings, batch_size=2, dtype="float32")
    batch = [Request([2, 5, 9], 12), Request([2, 6, 7, 8], 32)]
    with Engine(checkpoints["eagle3"], settings, TargetSettings(compile=False)) as engine:
        engine.warm_up(batch, settings)
        known = engine.verifier.target.cache.graphs.known
        before = dict(known)
        finished(engine.run(batch, settings))
        assert known.keys() == before.keys() and all(known[key] is before[key] for key in known)


def test_calibration_makes_the_timed_device_current(monkeypatch):
    current, seen = [], set()

    @contextmanager
    def device_index(index):
        current.append(index)
        yield
        current.pop()

    monkeypatch.setattr(torch.accelerator, "device_index", device_index)
    monkeypatch.setattr(timing, "synchronize", lambda device: None)
    timing._seconds(lambda: seen.add(tuple(current)), torch.device("cuda", 1), None)
    assert seen == {(1,)} and not current


@pytest.fixture
def threaded(source, checkpoints, monkeypatch):
    """ssd's speculator with a thread for its process, and with a buffer for taps as between two GPUs."""
    near, far = map(Channel, endpoints())

    def serve():
        with suppress(ConnectionError):
            worker.serve(far, **far.receive()[-1])

    def start(self, module):
        self.channel, self.stop = near, weakref.finalize(self, near.close)

    monkeypatch.setattr(child.Child, "__init__", start)
    monkeypatch.setattr(process, "can_map", lambda *devices: True)
    monkeypatch.setattr(tap_buffer, "ROWS", 12)  # too few for some prompts
    receive = Channel.receive
    monkeypatch.setattr(Channel, "receive", lambda self, timeout=None, spin=0: receive(self, timeout))
    setup = {"checkpoint": checkpoints["eagle3"], "target": source.name, "dtype": "float32", "device": "cpu"}
    speculator = process.ProcessSpeculator(**setup, cores=None, compile=False)
    thread = threading.Thread(target=serve)
    thread.start()
    yield speculator
    speculator.close()
    thread.join()
    far.close()


@pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="a process cannot map its own device memory")
@pytest.mark.parametrize(("rows", "maps"), [(1, True), (3, True), (3, False)])
def test_hits_are_answered_before_their_taps_are_sent(verifier, speculators, threaded, monkeypatch, rows, maps):
    settings, batch = DecodeSettings("ssd", 3, budget=4, batch_size=rows, fallback="redraft"), tiny.requests(3)
    write, propose, all_hits, early = tap_buffer.TapWriter.write, local.LocalSpeculator.propose, [], []

    def recording(self, *arguments):
        drafts = propose(self, *arguments)
        all_hits.append(all(draft.hit for draft in drafts))
        return drafts

    def late(self, channel):
        self.buffer[self.half] = torch.nan
        early.append(bool(channel.poller.poll(30_000 if all_hits[len(early)] else 5)))
        write(self, channel)

    def unmappable(handle):
        raise RuntimeError("CUDA error: invalid resource handle")

    with monkeypatch.context() as patch:
        patch.setattr(local.LocalSpeculator, "propose", recording)
        expected = tiny.run(verifier, speculators["eagle3"], batch, settings)
    monkeypatch.setattr(tap_buffer.TapWriter, "write", late)
    if not maps:
        monkeypatch.setattr(worker, "mapped", unmappable)
    verifier.configure(settings, *threaded.prepare(settings))
    found = finished(decode(batch, settings, verifier, threaded))
    assert [answer.rounds for answer in found] == [answer.rounds for answer in expected]
    assert early == (all_hits if maps else []) and set(all_hits) == {True, False}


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
