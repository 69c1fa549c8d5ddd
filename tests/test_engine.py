"""The engine with its speculator in a real process."""

import signal
from dataclasses import replace

import psutil
import pytest
import tiny
import torch

from foredraft.inference.engine import Engine
from foredraft.inference.loop import finished
from foredraft.inference.messages import Request
from foredraft.inference.replay import replay
from foredraft.inference.settings import DecodeSettings, Sampling
from foredraft.inference.transport.shared_memory import Channel, endpoints
from foredraft.models.errors import ForedraftError
from foredraft.models.settings import TargetSettings

SETTINGS = DecodeSettings("ssd", 5, dtype="float32", budget=6, fallback="redraft", max_new_tokens=30)
SAMPLED = replace(SETTINGS, temperature=0.9)


@pytest.fixture(scope="module", params=["eagle3", "mtp", "lm"])
def engine(request, source, checkpoints):
    with Engine(checkpoints[request.param], SETTINGS, TargetSettings(name=source.name)) as engine:
        yield engine


@pytest.mark.parametrize("mode", ["ar", "sd", "ssd"])
def test_greedy_tokens_equal_transformers(source, engine, mode):
    batch, model = tiny.requests(5, stops=source.stop_tokens), tiny.reference(source)
    answers = finished(engine.run(batch, replace(SETTINGS, mode=mode)))
    assert [answer.tokens for answer in answers] == [tiny.generated(model, request) for request in batch]
    assert not engine.speculator_lost


@pytest.mark.parametrize("changes", [{}, {"temperature": 0.9, "batch_size": 3, "width": 2, "budget": 40}], ids=str)
def test_replay_equals_the_live_engine_round_for_round(engine, changes):
    settings = replace(SETTINGS, **changes)
    live = finished(engine.run(tiny.requests(6), settings))
    assert [a.rounds for a in replay(engine.record(live), engine.inline, settings)] == [a.rounds for a in live]
    assert any(each.hit for answer in live for each in answer.rounds)


def test_sampled_drafts_cross_the_process_boundary(engine):
    settings, batch = replace(SETTINGS, temperature=1.0, sampler="rejection", cache_aware=0.5), tiny.requests(3)
    live = finished(engine.run(batch, settings))
    assert [a.rounds for a in tiny.run(engine.verifier, engine.inline, batch, settings)] == [a.rounds for a in live]


def test_a_users_fan_out_rule_runs_in_the_process_and_in_replay(engine):
    """The worker finds `tiny` only through the `sys.path` that pytest has given us."""
    settings = replace(SETTINGS, fanout_rule={"_target_": "tiny.only_node", "node": 1}, batch_size=3)
    live = finished(engine.run(tiny.requests(6), settings))
    assert tiny.hit_nodes(live) == {1}
    assert [a.rounds for a in replay(engine.record(live), engine.inline, settings)] == [a.rounds for a in live]


def test_a_rule_with_wrong_scores_is_an_error_that_the_process_outlives(engine):
    request = Request([2, 7, 3], 20)
    with pytest.raises(ForedraftError, match=r"must return a float tensor of shape \[1, 6, 6\]"):
        finished(engine.run([request], replace(SETTINGS, fanout_rule={"_target_": "tiny.node_scores"})))
    assert finished(engine.run([request]))[0].rounds and not engine.speculator_lost


def test_the_drafter_works_while_the_target_verifies(engine):
    trace = []
    finished(engine.run([Request([2, 7, 3], 100)], trace=trace))
    ahead, verifying = ([span for span in trace if span.work == work] for work in ("glue", "verify"))
    assert any(a.start < v.end and v.start < a.end for a in ahead for v in verifying)


def test_auto_settings_are_chosen_and_change_no_answer(engine):
    auto, batch = (
        replace(SETTINGS, mode="auto", k="auto", budget="auto", fallback="auto", batch_size=2),
        tiny.requests(3),
    )
    assert engine.plan(auto).settings.mode in ("ar", "sd", "ssd")
    chosen = engine.plan(replace(auto, mode="ssd")).settings
    assert isinstance(chosen.k, int) and isinstance(chosen.budget, int)
    assert [a.tokens for a in finished(engine.run(batch, auto))] == [a.tokens for a in finished(engine.run(batch))]


def test_streaming_gives_the_text_and_may_be_abandoned(engine):
    next(left := engine.run([Request([2, 7, 3], 30)]))
    (answer,) = engine.generate(["hello"])
    with pytest.raises(ForedraftError, match="one run at a time"):
        next(left)
    assert "".join(text for text, _ in engine.stream("hello")) == engine.text(answer)
    assert not engine.speculator_lost


@pytest.mark.parametrize(("fate", "told"), [(signal.SIGKILL, "died"), (signal.SIGSTOP, "gave no answer")])
def test_the_answer_is_finished_without_a_lost_speculator(checkpoints, caplog, fate, told):
    request = Request([2, 7, 8, 3], 60)
    with Engine(checkpoints["eagle3"], replace(SETTINGS, timeout=2.0)) as engine:
        (expected,) = finished(engine.run([request], replace(SETTINGS, mode="ar")))
        worker = psutil.Process(engine.speculators.remote.worker.process.pid)
        for answer in engine.run([request]):
            if len(answer.rounds) == 3 and worker.is_running():
                worker.send_signal(fate)
        assert answer.tokens == finished(engine.run([request]))[0].tokens == expected.tokens
        assert engine.speculator_lost and not worker.is_running()
        if fate == signal.SIGKILL:  # it is started again, and a request's own sampling reaches it
            engine.speculators.remote.worker.channel.poller.poll(120_000)
            (sampled,) = finished(engine.run([replace(request, sampling=Sampling(0.9))]))
            assert sampled.rounds == replay(engine.record([sampled]), engine.inline, SAMPLED)[0].rounds
    assert told in caplog.text


def test_ssd_works_again_after_an_interrupt(checkpoints, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with Engine(checkpoints["eagle3"], SETTINGS) as engine:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Channel, "receive", interrupt)
            engine.generate(["hello"])
        assert finished(engine.run([Request([2, 7, 3], 9)]))[0].rounds


def test_messages_of_any_size_arrive_whole():
    near, far = map(Channel, endpoints())
    for rows in 0, 3, 100_000, 2:
        tensor = torch.randn(rows, 7).bfloat16()
        near.send(["propose", tensor, None])
        kind, received, nothing = far.receive(timeout=1)
        assert (kind, nothing) == ("propose", None) and torch.equal(received, tensor)
    near.close()
    with pytest.raises(ConnectionError):
        far.receive(timeout=1)
    far.close()
