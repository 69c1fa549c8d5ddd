"""`decode.mode=auto` and `decode.k=auto`, on costs that are given and not timed."""

from dataclasses import replace

import pytest
import tiny
import zoo

from foredraft.inference.auto import timing
from foredraft.inference.auto.cost_model import BlockCosts, Costs, Curves
from foredraft.inference.auto.payoff import ALLOWANCE, PayoffGuard, RoundCosts
from foredraft.inference.auto.tuner import TunedSettings, fastest, tune
from foredraft.inference.engine import Engine
from foredraft.inference.loop import decode, finished
from foredraft.inference.messages import Draft, Request
from foredraft.inference.settings import DecodeSettings
from foredraft.models.settings import TargetSettings

AR = TunedSettings(DecodeSettings("ar"), speedup=1.0)


def plan(acceptance=0.6, row=0.05, draft=0.05, trees=True, **settings):
    """A pass of ar takes 1, and each further row of a pass `row`."""
    curves = Curves.of(replace(tiny.PROFILE, acceptance=acceptance))
    costs = Costs(curves, lambda _, n: 1 + row * (n - 1), lambda *_: draft, 16)
    return tune(DecodeSettings("sd", **settings), costs, 1.0, guarded=True, trees=trees)


def test_a_token_is_drafted_if_its_probability_is_worth_its_time():
    found = plan()
    assert found.speedup == pytest.approx((1 + 0.6 + 0.6**2 + 0.6**3) / 1.3)
    assert found.settings.k == 12 and found.settings.cutoffs == pytest.approx([0.1 * found.speedup] * 11, abs=1e-3)
    assert found.settings.leaf_cutoffs == pytest.approx([0.05 * found.speedup] * 11, abs=1e-3)
    assert [*found.round_costs.verify[:3], found.round_costs.further] == pytest.approx([1, 1.05, 1.1, 0.05])


def test_in_a_batch_one_draft_goes_past_the_best_k_only_if_it_pays_for_all():
    assert plan(batch_size=2).settings.cutoffs[:3] == pytest.approx([0, 0, 0.335], abs=1e-3)
    assert plan(batch_size=8).settings.k == 3


def test_a_target_that_verifies_only_chains_gets_no_leaves():
    assert plan(trees=False).settings == replace(plan().settings, leaf_cutoffs=None)


def block_plan(layers, **settings):
    """A step of the Markov head takes 0.01, and each block `layers`."""
    curves = Curves.of(replace(tiny.PROFILE, acceptance=0.9, blindness=0.1))
    timers = {"layers": lambda _, rows: layers * max(rows / 4, 1), "verify": lambda *_: 1.0, "draft": lambda *_: 0.01}
    return tune(DecodeSettings(**settings), BlockCosts(curves, wave=8, longest=4, block_size=4, **timers), 1.0, True)


def test_a_block_is_priced_once_and_auto_stays_within_it():
    found = block_plan(0.2, mode="sd")
    assert found.settings.k == 4 and found.speedup == pytest.approx(sum(0.9**n for n in range(5)) / 1.24)
    assert found.settings.cutoffs == pytest.approx([0.01 * found.speedup] * 3, abs=1e-3)
    fresh, blind = (found.round_costs.of([Draft([7, 8], [0, 1], depth=depth, hit=False)]) for depth in (0, 1))
    assert (fresh, blind) == pytest.approx((1.22, 1.02))


def test_blocks_get_the_budget_that_stays_hidden_and_never_the_fast_fallback():
    quick, slow = (block_plan(layers, mode="ssd", batch_size=4) for layers in (0.001, 0.12))
    assert slow.settings.budget < quick.settings.budget <= 16 and slow.fast_from is None
    assert block_plan(0.12, mode="ssd", k=3).settings.budget == 16


def test_a_number_and_a_tree_keep_their_depth():
    assert [(each.settings.k, each.settings.cutoffs) for each in (plan(k=7), plan(width=2))] == [(7, None), (5, None)]


@pytest.mark.parametrize(("changes", "mode"), [({}, "sd"), ({"acceptance": 0.02}, "ar"), ({"row": 0.6}, "ar")], ids=str)
def test_ar_is_chosen_unless_drafting_pays(changes, mode):
    assert fastest([AR, plan(**changes)]).settings.mode == mode


def guarded(verifier, speculator, cost, batch_size=1):
    settings, batch = DecodeSettings("sd", 2, batch_size=batch_size), [Request([2, n, 3], 40) for n in (7, 8, 9)]
    expected = tiny.run(verifier, None, batch, DecodeSettings("ar"))
    verifier.configure(settings, speculator.drafter.taps)
    answers = finished(decode(batch, settings, verifier, PayoffGuard(speculator, RoundCosts([cost] * 3, 0, 0))))
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    assert all(1 + sum(each.accepted + 1 for each in answer.rounds) == 40 for answer in answers)
    return answers


def test_drafting_stops_on_a_text_where_it_loses_and_is_tried_on_the_next(verifier, speculators):
    for answer in guarded(verifier, speculators["eagle3"], cost=3.5):
        drafted = [each for each in answer.rounds if each.draft]
        assert drafted and sum(3.5 - each.accepted - 1 for each in drafted[:-1]) <= 2 * ALLOWANCE
        assert answer.rounds[: len(drafted)] == drafted


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_a_request_that_joins_during_a_pause_gets_its_drafts_afterwards(verifier, speculators, mode):
    speculator, settings = speculators["eagle3"], DecodeSettings(mode, 2, batch_size=2)
    batch = [Request([2, 7, 3], 20), Request([2, 8, 3], 30), Request([2, 9, 3], 40)]
    verifier.configure(settings, speculator.drafter.taps)
    drafts = tiny.Ahead(speculator) if mode == "ssd" else speculator
    *_, late = finished(decode(batch, settings, verifier, PayoffGuard(drafts, RoundCosts([3.5] * 3, 0, 0))))
    waited = next(number for number, each in enumerate(late.rounds) if each.draft)
    (fresh,) = tiny.run(verifier, speculator, [Request(batch[2].prompt + late.tokens[:waited], 4)], settings)
    assert waited > 0 and late.rounds[waited].draft == fresh.rounds[0].draft


def test_drafting_goes_on_while_it_pays(verifier, speculators):
    assert all(each.draft for answer in guarded(verifier, speculators["eagle3"], cost=1) for each in answer.rounds)


@pytest.mark.parametrize(("drafter_seconds", "mode"), [(1e-4, "sd"), (0.15, "ssd"), (50, "ar")])
def test_the_engine_decodes_in_the_fastest_mode(checkpoints, monkeypatch, drafter_seconds, mode):
    monkeypatch.setattr(timing, "_target_timer", lambda *_: lambda *_: 1.0)
    for timer in "_drafter_timer", "_repair_timer":
        monkeypatch.setattr(timing, timer, lambda *_: lambda *_: drafter_seconds)
    with Engine(checkpoints["eagle3"], DecodeSettings(dtype="float32", max_new_tokens=12)) as engine:
        if mode == "ssd" and engine.placement.shared:
            pytest.skip("ssd has no hardware of its own here")
        (answer,) = engine.generate(["hello"])
        assert engine.plan(engine.settings).settings.mode == mode
        assert (bool(answer.rounds), engine.speculators.remote is not None) == (mode != "ar", mode == "ssd")
        assert answer.tokens == finished(engine.run([answer.request], DecodeSettings("ar")))[0].tokens


@pytest.mark.parametrize("family", ["qwen3_next", "jamba"])
def test_a_target_with_recurrent_states_is_timed_with_its_roll_back(tmp_path, monkeypatch, family):
    verifier, kept = tiny.verifier_for(zoo.make(tmp_path, family)[0]), set()
    roll_back = verifier.target.roll_back
    monkeypatch.setattr(verifier.target, "roll_back", lambda *a: kept.add((a[0], len(a[2]))) or roll_back(*a))
    timer = timing.Timers(verifier, (), None).target(None)
    assert timer(1, 4) > 0 and timer(2, 1) > 0 and kept == {(0, 2), (0, 1), (1, 1)}


def test_without_a_drafter_auto_is_ar(source):
    with Engine(None, DecodeSettings(max_new_tokens=3), TargetSettings(source.name)) as engine:
        assert engine.generate(["hello"])[0].tokens and engine.plan(engine.settings).settings.mode == "ar"
