"""Choosing outcomes, and the settings left on auto."""

from dataclasses import replace
from random import Random

import pytest
import tiny
import torch
from tiny import PROFILE

from foredraft.inference.auto.cost_model import Costs, Curves
from foredraft.inference.messages import Draft
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.fanout import RULES, Guesses, geometric, load_rule, ranked, uniform
from foredraft.inference.speculator.mixture import Candidate
from foredraft.models.errors import ForedraftError

CPU = torch.device("cpu")
GREEDY, SAMPLED = DecodeSettings(), DecodeSettings(temperature=1.0, sampler="rejection")


def chain(probs, sent, count):
    found = [sorted((Candidate(prob, token) for token, prob in enumerate(row)), reverse=True) for row in probs]
    return Guesses.make([Draft(sent, list(range(len(sent))))], found, count, CPU)


def outcomes(guesses, scores, budget):
    return list(zip(*(part[0].tolist() for part in guesses.best(scores, budget)), strict=True))


def test_ranked_orders_outcomes_by_their_probability():
    guesses = chain([[0.6, 0.3, 0.1], [0.15, 0.8, 0.05], [0.7, 0.1, 0.2]], [0, 1], 3)
    scores = ranked(guesses, PROFILE, GREEDY)
    assert outcomes(guesses, scores, 6) == [(2, 0), (0, 1), (0, 2), (2, 2), (1, 0), (2, 1)]
    assert scores.exp().flatten().topk(3).values.tolist() == pytest.approx([0.6 * 0.8 * 0.7, 0.3, 0.1])
    sampled = ranked(guesses, replace(PROFILE, acceptance=0.9), SAMPLED)
    assert [float(each.exp().sum()) for each in (scores, sampled)] == pytest.approx([1, 1])


def test_a_token_outside_the_draft_vocabulary_excludes_no_guess():
    guesses = chain([[0.2, 0.3, 0.5], [0.1, 0.8, 0.1]], [7], 3)
    assert outcomes(guesses, ranked(guesses, PROFILE, GREEDY), 3) == [(0, 2), (0, 1), (0, 0)]


@pytest.mark.parametrize("fanout", ["ranked", "geometric", "uniform"])
def test_a_longer_neighbour_changes_no_guess(fanout):
    random = Random(0)
    found = [sorted((Candidate(random.random() / 4, token) for token in range(4)), reverse=True) for _ in range(8)]
    short, long = Draft([1], [0]), Draft([2, 0, 3], [0, 1, 2])

    def best(drafts, candidates):
        guesses = Guesses.make(drafts, candidates, 4, CPU)
        return outcomes(guesses, RULES[fanout](guesses, PROFILE, SAMPLED), 8)

    assert best([short, long], found) == best([short], found[:2])


def test_geometric_follows_saguaros_series_and_uniform_is_even():
    guesses = chain(torch.rand(6, 600, generator=torch.Generator().manual_seed(0)).tolist(), [0] * 5, 500)
    a, power = PROFILE.acceptance, 1 / (1 + PROFILE.power)
    series = torch.tensor([a ** (k * power) * ((1 - a) ** -power if k == 5 else 1) for k in range(6)])
    counts = guesses.best(geometric(guesses, PROFILE, GREEDY), 500)[0][0].bincount()
    assert counts.tolist() == pytest.approx((500 * series / series.sum()).tolist(), abs=1.5)
    chosen = outcomes(guesses, uniform(guesses, PROFILE, GREEDY), 20)
    assert torch.tensor([node for node, _ in chosen]).bincount().tolist() == [4, 4, 3, 3, 3, 3]
    assert not any(node < 5 and column == 0 for node, column in chosen)


@pytest.mark.parametrize("name", RULES)
def test_our_rules_are_the_same_by_either_key(verifier, speculators, name):
    by_name = DecodeSettings("ssd", 3, budget=4, batch_size=3, fanout=name)
    by_target = replace(by_name, fanout="uniform", fanout_rule={"_target_": f"{ranked.__module__}.{name}"})
    named, loaded = (tiny.run(verifier, speculators["eagle3"], tiny.requests(3), way) for way in (by_name, by_target))
    assert [answer.rounds for answer in named] == [answer.rounds for answer in loaded]


@pytest.mark.parametrize(
    ("rule", "told"),
    [
        ("tiny.only_node", "decode.fanout_rule=.* a mapping"),
        ({"_target_": "tiny.absent"}, "cannot be imported"),
        ({"_target_": "tiny.only_node"}, "missing a required argument: 'node'"),
    ],
)
def test_a_rule_that_cannot_be_called_is_refused_at_once(rule, told):
    with pytest.raises(ForedraftError, match=told):
        load_rule(DecodeSettings(fanout_rule=rule))


def costs(draft, acceptance=0.6):
    return Costs(
        Curves.of(replace(PROFILE, acceptance=acceptance)), lambda _, rows: 1 + 0.01 * rows, lambda *_: draft, wave=16
    )


def test_k_grows_with_acceptance_and_shrinks_with_drafting_time():
    auto = DecodeSettings(mode="sd", k="auto")
    assert [each.choose(auto).k for each in (costs(0.3), costs(0.05), costs(0.05, 0.9))] == [1, 3, 9]


def test_the_budget_grows_while_drafting_stays_hidden():
    auto = DecodeSettings("ssd", 5, budget="auto")
    assert costs(0.04).choose(auto).budget > costs(0.3).choose(auto).budget


def test_the_fast_fallback_takes_over_where_the_speeds_cross():
    settings, slow = DecodeSettings("ssd", batch_size=64), costs(0.06)
    switch = slow.fast_from(settings)
    assert slow.speed(settings, switch, fast=True) > slow.speed(settings, switch)
    assert slow.speed(settings, switch // 2, fast=True) <= slow.speed(settings, switch // 2)
    assert costs(0.001).fast_from(settings) is None
