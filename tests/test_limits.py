"""An extreme setting costs what its result needs and gives the right tokens, or is refused at once by its name."""

from dataclasses import replace

import pytest
import tiny
import torch
from test_decoding import fresh_draft

from foredraft.inference import noise, sampling
from foredraft.inference.auto import timing
from foredraft.inference.engine import Engine
from foredraft.inference.loop import finished
from foredraft.inference.messages import Request, node_paths
from foredraft.inference.replay import record, replay
from foredraft.inference.runtime import kv_cache
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import WIDEST_WAVE, DecodeSettings, EvalSettings, SweepSettings
from foredraft.inference.speculator.runners.recurrent import RecurrentRows
from foredraft.models.errors import ForedraftError
from foredraft.models.settings import TargetSettings

TEXT = [2, 7, 8, 9, 3, 12]
GREEDY = [
    {"temperature": 1e-39},
    {"temperature": 5e-324, "top_p": 0.9, "top_k": 4},
    {"temperature": 1.0, "top_p": 5e-324},
    {"temperature": 1e308, "top_p": 1e-46, "top_k": 10**30},
    {"temperature": 1e39, "top_k": 1},
]


@pytest.mark.parametrize("changes", GREEDY, ids=str)
def test_sampling_at_its_limits_is_greedy(verifier, speculators, changes):
    batch, settings = tiny.requests(3, longest=12), DecodeSettings("ar", 2, budget=4, batch_size=3)
    expected = [answer.tokens for answer in tiny.run(verifier, None, batch, settings)]
    for way in (
        {"mode": "ar"},
        {"mode": "ssd", "width": 2},
        {"mode": "sd", "width": 2, "copy": False},
        {"mode": "ssd", "sampler": "rejection", "cache_aware": 5e-324},
    ):
        answers = tiny.run(verifier, speculators["eagle3"], batch, replace(settings, **changes, **way))
        assert [answer.tokens for answer in answers] == expected
        assert way["mode"] == "ar" or any(each.accepted for answer in answers for each in answer.rounds)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"temperature": 1e-39}, [0, 1 / 2, 0, 1 / 2]),
        ({"temperature": 1e-7}, [0, 1 / 2, 0, 1 / 2]),
        ({"temperature": 1e308}, [1 / 4] * 4),
        ({"temperature": 10**400, "top_p": 0.7}, [0, 1 / 3, 1 / 3, 1 / 3]),
    ],
    ids=["denormal", "tiny", "huge", "huge with top_p"],
)
def test_extreme_temperatures_give_the_limiting_distribution(changes, expected):
    logits = torch.tensor([-30.0, 40.0, 39.0, 40.0]).expand(2000, 1, 4)
    keys = noise.keys(torch.arange(2000), torch.zeros(2000, 1))
    counts = sampling.sample(logits, keys, DecodeSettings(**changes)).flatten().bincount(minlength=4)
    assert (counts / 2000).tolist() == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize("copy", [False, True])
def test_a_width_beyond_the_nodes_is_not_searched_and_changes_no_tree(verifier, speculators, monkeypatch, copy):
    def paths(settings):
        return sorted(node_paths(fresh_draft(verifier, speculators["eagle3"], TEXT, settings)))

    settings = DecodeSettings("sd", width=2000, nodes=6, copy=copy)
    assert settings.width == 6
    narrow = paths(settings)
    monkeypatch.setattr(DecodeSettings, "__post_init__", lambda _: None)
    assert paths(replace(settings, width=20)) == narrow


def test_a_wide_tree_keeps_a_state_for_each_parent_and_not_for_each_child(verifier, speculators):
    speculator = speculators["eagle3"]
    fresh_draft(verifier, speculator, TEXT, DecodeSettings("sd", 3, width=20))
    with torch.inference_mode():
        batch = speculator.batch()
        builder = batch.anchors.start(batch.paths)
        draft, states = builder.finish().get(0, 0, 0)
        assert [level.states.shape[2] for level in builder.levels] == [1, 20, 20]
        afresh = batch.anchors.glue([draft], [None])
    torch.testing.assert_close(states, afresh.state[0, draft.parents], atol=1e-4, rtol=1e-4)


def test_wide_branches_are_drafted_a_few_at_a_time(verifier, speculators, monkeypatch):
    rows, extend = [], RecurrentRows.extend
    monkeypatch.setattr(RecurrentRows, "extend", lambda *a, **k: rows.append(a[2].shape[1]) or extend(*a, **k))
    settings, batch = DecodeSettings("ssd", 2, width=25, budget=16), [Request(TEXT, 6)]
    (answer,) = tiny.run(verifier, speculators["eagle3"], batch, settings)
    assert WIDEST_WAVE - 25 < max(rows) <= WIDEST_WAVE
    assert answer.tokens == tiny.run(verifier, None, batch, DecodeSettings("ar"))[0].tokens


def test_large_drafts_are_replayed_in_small_batches(verifier, speculators, monkeypatch):
    speculator, batches = speculators["eagle3"], []
    begin = speculator.begin
    monkeypatch.setattr(speculator, "begin", lambda *a: batches.append(a[1]) or begin(*a))
    verifier.configure(DecodeSettings(), speculator.drafter.taps)
    recordings = [record(verifier, TEXT, [5])] * 40
    for changes in {}, {"k": 16, "width": 16}, {"k": 16, "budget": 4096}:
        replay(recordings, speculator, DecodeSettings("ssd", **changes))
    assert batches == [32, 4, 1]


def test_a_batch_that_the_prompts_cannot_fill_is_not_timed(checkpoints, monkeypatch):
    sizes, target_pass = set(), timing._target_pass
    monkeypatch.setattr(timing, "_target_pass", lambda *a: sizes.add(a[2]) or target_pass(*a))
    monkeypatch.setattr(timing, "MOST_REPEATS", 0)
    settings = DecodeSettings("sd", dtype="float32", batch_size=10**30, max_new_tokens=10**30)
    with Engine(checkpoints["eagle3"], settings, TargetSettings(compile=False)) as engine:
        assert all(answer.done for answer in finished(engine.run(tiny.requests(3, longest=4))))
        assert engine.request("a").max_new_tokens < engine.source.context
    assert sizes == {4}


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"mode": "sd", "k": 16, "width": 16}, "verifying 257 tokens for each of 2 requests takes.*decode.nodes"),
        ({"mode": "ssd", "k": 1, "budget": 4096}, "drafting for 2 requests takes.*decode.budget"),
    ],
)
def test_a_round_that_cannot_fit_says_what_to_lower(verifier, speculators, monkeypatch, changes, told):
    for each in verifier.target.cache, speculators["eagle3"].runner.cache:
        each.reserve(2, 512)
    monkeypatch.setattr(kv_cache, "free_memory", lambda _: 100_000)
    with pytest.raises(ForedraftError, match=told):
        tiny.run(verifier, speculators["eagle3"], tiny.requests(2), DecodeSettings(batch_size=2, **changes))


@pytest.mark.parametrize(
    ("kind", "changes", "told"),
    [
        (DecodeSettings, {"width": 2000}, "decode.width=2000 must be at most 51 with decode.k=5"),
        (DecodeSettings, {"k": 32, "width": 256, "nodes": 256}, "decode.width=256 must be at most 8"),
        (DecodeSettings, {"k": 8, "width": 32, "budget": 4096}, "decode.budget=4096 must be at most 256"),
        (DecodeSettings, {"width": 2, "nodes": -1}, "decode.nodes=-1"),
        (EvalSettings, {"limit": 10**30}, "eval.limit"),
        (SweepSettings, {"k": [1] * 100, "budget": [1] * 100}, "eval.sweep has 10000 combinations"),
        (ServeSettings, {"batch": 10**30}, "serve.batch.*at most 4096"),
    ],
)
def test_a_limit_is_stated(kind, changes, told):
    with pytest.raises(ForedraftError, match=told):
        kind(**changes)
