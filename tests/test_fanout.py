"""Choosing outcomes, and the settings left on auto."""

from dataclasses import replace
from random import Random

import pytest
import torch
from tiny import PROFILE

from foredraft.inference.calibration import Costs
from foredraft.inference.fanout import Candidates, Guesses
from foredraft.inference.lookup import Lookup
from foredraft.inference.messages import Draft, lineage
from foredraft.inference.settings import DecodeSettings


def chain(logits, sent, count):
    parents = tuple(range(len(sent)))
    sight = lineage(parents, torch.device("cpu"))[None, :, 1:]
    found = Candidates(logits[None], torch.arange(logits.shape[-1])[None], torch.tensor([sent]))
    return Guesses.make(found, torch.tensor([parents]), sight, count)


def outcomes(guesses, scores, budget):
    return list(zip(*(part[0].tolist() for part in guesses.best(scores, budget)), strict=True))


def test_ranked_orders_outcomes_by_their_chance():
    guesses = chain(torch.tensor([[0.6, 0.3, 0.1], [0.15, 0.8, 0.05], [0.7, 0.1, 0.2]]).log(), [0, 1], 3)
    scores = guesses.ranked(1.0)
    assert outcomes(guesses, scores, 6) == [(2, 0), (0, 1), (0, 2), (2, 2), (1, 0), (2, 1)]
    assert scores.exp().flatten().topk(3).values.tolist() == pytest.approx([0.6 * 0.8 * 0.7, 0.3, 0.1])
    assert [float(each.exp().sum()) for each in (scores, guesses.ranked(1.7, 0.9))] == pytest.approx([1, 1])


def test_a_token_outside_the_draft_vocabulary_excludes_no_guess():
    guesses = chain(torch.tensor([[0.2, 0.3, 0.5], [0.1, 0.8, 0.1]]).log(), [-1], 3)
    assert outcomes(guesses, guesses.ranked(1.0), 3) == [(0, 2), (0, 1), (0, 0)]


def plain_chances(text, draft, own):
    """Each outcome's chance, by searching the text. `own` holds the drafter's chances at each node."""
    paths, reached, mixed = [[]], [1.0], []
    for token, parent in zip(draft.tokens, draft.parents, strict=True):
        paths.append([*paths[parent], token])
    for path, chances in zip(paths, own, strict=True):
        gains = {}
        for size, weight in (1, 0.02), (2, 0.2), (3, 1.0):
            followers = [text[at] for at in range(size, len(text)) if text[at - size : at] == (text + path)[-size:]]
            gains |= dict.fromkeys(followers[-1:], weight)
        total = 1 + sum(gains.values())
        mixed.append({token: (chances.get(token, 0) + gains.get(token, 0)) / total for token in {*chances, *gains}})
    drafted = list(zip(draft.parents, draft.tokens, strict=True))
    for parent, token in drafted:
        reached.append(reached[parent] * max(mixed[parent].get(token, 0), 1e-4))
    return {
        (node, token): reached[node] * chance
        for node, chances in enumerate(mixed)
        for token, chance in chances.items()
        if (node, token) not in drafted
    }


@pytest.mark.parametrize("seed", range(20))
def test_repeats_are_mixed_in_as_a_plain_search_would(seed):
    random, vocabulary, columns = Random(seed), [1, 2, 4], torch.tensor([-1, 0, 1, -1, 2])
    draft = Draft([*random.sample(range(5), 2), *random.choices(range(5), k=2)], [0, 0, 1, 3])
    text = Lookup()
    for count in 3, 1, random.randrange(60):  # the index grows with the text
        text.tokens += random.choices(range(5), k=count)
        repeats = torch.tensor([text.repeats(draft)])
    logits = torch.randn(1, 5, 3, generator=torch.Generator().manual_seed(seed))
    tokens, parents = torch.tensor([draft.tokens]), torch.tensor([draft.parents])
    found = Candidates(logits, torch.tensor([vocabulary]), columns[tokens])
    sight = lineage(tuple(draft.parents), torch.device("cpu"))[None, :, 1:]
    guesses = Guesses.make(found.with_repeats(repeats, columns, tokens, parents), parents, sight, 8)
    own = [dict(zip(vocabulary, row, strict=True)) for row in logits[0].softmax(-1).tolist()]
    expected, scores = plain_chances(text.tokens, draft, own), guesses.ranked(1.0)
    chances = scores.exp().flatten().topk(len(expected)).values.tolist()
    assert dict(zip(outcomes(guesses, scores, len(expected)), chances, strict=True)) == pytest.approx(expected, 1e-3, 0)


def test_geometric_follows_saguaros_series_and_uniform_is_even():
    guesses = chain(torch.randn(6, 600, generator=torch.Generator().manual_seed(0)), [0] * 5, 500)
    a, power = PROFILE.acceptance, 1 / (1 + PROFILE.power)
    series = torch.tensor([a ** (k * power) * ((1 - a) ** -power if k == 5 else 1) for k in range(6)])
    counts = guesses.best(guesses.geometric(PROFILE), 500)[0][0].bincount()
    assert counts.tolist() == pytest.approx((500 * series / series.sum()).tolist(), abs=1.5)
    chosen = outcomes(guesses, guesses.uniform(), 20)
    assert torch.tensor([node for node, _ in chosen]).bincount().tolist() == [4, 4, 3, 3, 3, 3]
    assert not any(node < 5 and column == 0 for node, column in chosen)


def costs(draft, acceptance=0.6):
    return Costs(replace(PROFILE, acceptance=acceptance), lambda _, rows: 1 + 0.01 * rows, lambda *_: draft, wave=16)


def test_k_grows_with_acceptance_and_shrinks_with_drafting_time():
    auto = DecodeSettings(mode="sd", k="auto")
    assert [each.choose(auto).k for each in (costs(0.3), costs(0.05), costs(0.05, 0.9))] == [1, 3, 9]


def test_the_budget_grows_while_drafting_stays_hidden():
    auto = DecodeSettings(budget="auto")
    assert costs(0.04).choose(auto).budget > costs(0.3).choose(auto).budget


def test_the_fast_fallback_takes_over_where_the_speeds_cross():
    settings, slow = DecodeSettings(batch_size=64), costs(0.06)
    switch = slow.fast_from(settings)
    assert slow.speed(settings, switch, fast=True) > slow.speed(settings, switch)
    assert slow.speed(settings, switch // 2, fast=True) <= slow.speed(settings, switch // 2)
    assert costs(0.001).fast_from(settings) is None
