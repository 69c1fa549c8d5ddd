"""Whatever the speculator does, the answer is the target's."""

from dataclasses import replace
from random import Random

import pytest
import tiny
import torch

from foredraft.inference.evaluation import metrics
from foredraft.inference.messages import Draft, Request, Verdict
from foredraft.inference.replay import record, replay
from foredraft.inference.sampling import accept
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator import branch_cache
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speculator.tree import TreeBuilder
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import open_checkpoint

KINDS = ["eagle3", "mtp", "lm"]


@pytest.fixture
def small_waves(monkeypatch):
    monkeypatch.setattr(branch_cache, "wave_size", lambda _: 3)


def random_settings(random):
    k, width = random.randint(1, 5), random.choice([1, 1, 1, 2, 3])
    varies = width == 1 and random.random() < 0.7
    return DecodeSettings(
        mode=random.choice(["sd", "ssd", "ssd", "ssd"]),
        k=k,
        width=width,
        nodes=random.randint(k, width + (k - 1) * width**2),
        budget=random.choice([1, 4, 10]),
        fanout=random.choice(["ranked", "ranked", "drafter", "geometric", "uniform"]),
        glue=random.choice(["carried", "fresh"]),
        fallback=random.choice(["redraft", "fast", "auto"]),
        batch_size=random.choice([1, 2, 5]),
        copy=random.random() < 0.75,
        cutoffs=[random.random() / 3 for _ in range(3)] if varies else None,
        leaf_cutoffs=[random.random() / 10 for _ in range(4)] if varies and random.random() < 0.7 else None,
        **random.choice([{}, {"temperature": 0.8}, {"temperature": 1.0, "top_k": 5, "top_p": 0.8}]),
    )


@pytest.mark.parametrize("seed", range(24))
def test_no_setting_or_arrival_order_changes_an_answer(verifier, speculators, small_waves, seed):
    random = Random(seed)
    settings, batch = random_settings(random), tiny.requests(6, seed, stops=frozenset({1, 9}))
    expected = [answer.tokens for answer in tiny.run(verifier, None, batch, replace(settings, mode="ar", batch_size=1))]
    order = random.sample(range(6), 6)
    shuffled, drafter = [batch[index] for index in order], speculators[KINDS[seed % 3]]
    answers = tiny.run(
        verifier, drafter, shuffled, settings, random.choice([None, 2]), patience=lambda: random.randrange(12)
    )
    assert [answer.tokens for answer in answers] == [expected[index] for index in order]


@pytest.mark.parametrize("seed", range(12))
def test_timing_and_neighbours_change_no_round(verifier, speculators, small_waves, seed):
    """A miss redrafts its own row alone, nothing leaks between requests, and an early answer only saves work."""
    random = Random(seed)
    settings = replace(random_settings(random), mode="ssd", budget=10, sampler=random.choice(["shared", "rejection"]))
    batch, drafter = tiny.requests(5, seed), speculators[KINDS[seed % 3]]
    alone = tiny.run(verifier, drafter, batch, replace(settings, batch_size=1))
    together = tiny.run(
        verifier, drafter, batch[::-1], replace(settings, batch_size=3), patience=lambda: random.randrange(12)
    )
    assert [(a.tokens, a.rounds) for a in together[::-1]] == [(a.tokens, a.rounds) for a in alone]


@pytest.mark.parametrize("kind", KINDS)
def test_drafters_are_accepted_hit_and_missed(verifier, speculators, kind):
    answers = tiny.run(verifier, speculators[kind], tiny.requests(12), DecodeSettings("ssd", budget=4, batch_size=4))
    assert metrics.tokens_per_round(answers) > 1.25
    assert 0.2 < metrics.hit_rate(answers) < 0.98
    for answer in answers:
        assert 1 + sum(each.accepted + 1 for each in answer.rounds) == len(answer.tokens)
        for before, after in zip(answer.rounds, answer.rounds[1:], strict=False):
            assert after.depth == (before.accepted + 1 if after.hit else 0)


def test_stop_token_and_limit_hold_in_the_middle_of_a_round(source, verifier):
    itself = LocalSpeculator(open_checkpoint(source.name, source.name).load(torch.float32, tiny.DEVICE))
    request, settings = Request([2, 7, 8, 3], 13), DecodeSettings(mode="sd", temperature=2.0, copy=False)
    (whole,) = tiny.run(verifier, itself, [request], settings)
    assert [each.accepted for each in whole.rounds] == [5, 5]
    stop = next(token for token in whole.tokens[2:5] if token not in whole.tokens[:2])
    cut, stopped = tiny.run(
        verifier, itself, [replace(request, max_new_tokens=9), replace(request, stop_tokens={stop})], settings
    )
    assert cut.tokens == whole.tokens[:9]
    assert stopped.tokens == whole.tokens[: whole.tokens.index(stop) + 1]


def fresh_draft(verifier, drafter, text, settings):
    """What a speculator with no past drafts for this text."""
    verifier.configure(settings, drafter.drafter.taps)
    drafter.begin(replace(settings, mode="sd"), 1, 128)
    with torch.inference_mode():
        return drafter.propose([Verdict(0, 0, 0, text, verifier.features(text[:-1])[1])])[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_miss_is_repaired_before_it_is_redrafted(verifier, speculators, kind):
    request, settings = Request([2, 7, 8, 9, 3], 40, seed=0), DecodeSettings("ssd", budget=1, temperature=1.0)
    (answer,) = tiny.run(verifier, speculators[kind], [request], settings)
    length, misses = 1, 0
    for each in answer.rounds:
        if not each.hit or kind == "lm":  # a language model has nothing to go stale, so its hits are fresh too
            misses += each.hit is False
            assert (
                fresh_draft(verifier, speculators[kind], request.prompt + answer.tokens[:length], settings).tokens
                == each.draft
            )
        length += each.accepted + 1
    assert misses > 0


def test_a_tree_holds_the_likeliest_paths(verifier, speculators):
    text, drafter = [2, 7, 8, 9, 3, 12], speculators["eagle3"]
    vocabulary = drafter.drafter.vocabulary
    tree = fresh_draft(verifier, drafter, text, DecodeSettings("ssd", k=2, width=6, nodes=6, copy=False))
    with torch.inference_mode():
        anchor = drafter.batch().anchors
        first = anchor.logits[0, 0].log_softmax(-1)
        paths = {}
        for column in first.topk(6).indices.tolist():
            token = int(vocabulary[column])
            second = anchor.extend(None, torch.tensor([[token]], device=tiny.DEVICE)).logits[0, 0].log_softmax(-1)
            paths[token,] = float(first[column])
            paths |= {(token, int(t)): float(first[column] + s) for t, s in zip(vocabulary, second, strict=True)}
    held = [
        (tree.tokens[parent - 1], token) if parent else (token,)
        for token, parent in zip(tree.tokens, tree.parents, strict=True)
    ]
    assert set(held) == set(sorted(paths, key=paths.get)[-6:])


def test_acceptance_walks_the_tree():
    tree = Draft([10, 11, 12, 13, 12], [0, 0, 1, 2, 2])
    assert accept(tree, [11, 12, 12, 0, 0, 0]) == [0, 2, 5]
    assert accept(tree, [12, 12, 12, 0, 0, 0]) == [0]


def test_an_early_answer_leaves_only_the_needed_branch(verifier, speculators, monkeypatch):
    widths, step = [], TreeBuilder.step
    monkeypatch.setattr(TreeBuilder, "step", lambda builder: (widths.append(builder.shape[1]), step(builder)))
    (answer,) = tiny.run(
        verifier, speculators["eagle3"], [Request([2, 7, 3], 20)], DecodeSettings("ssd", budget=150), patience=lambda: 2
    )
    assert metrics.hit_rate([answer]) > 0.5
    assert sum(width > 1 for width in widths) == len(answer.rounds)
    assert sum(width == 1 for width in widths) <= 4 * len(answer.rounds)


def test_the_fast_fallback_starts_at_its_batch_size(verifier, speculators):
    batch = [Request([2, token, 3], 30) for token in (7, 8, 9)]
    for size, fast in (2, False), (3, True):
        answers = tiny.run(
            verifier, speculators["eagle3"], batch, DecodeSettings("ssd", budget=1, batch_size=size), fast_from=3
        )
        assert any(each.depth is None for answer in answers for each in answer.rounds) == fast


def test_a_repeated_token_outside_the_draft_vocabulary_is_guessed(verifier, speculators):
    drafter = speculators["eagle3"]
    unknown = (drafter.drafter.columns() < 0).nonzero()[:3, 0].tolist()
    verifier.configure(DecodeSettings("ssd"), drafter.drafter.taps)
    looping = [record(verifier, [2, *unknown * 2], unknown * 4)]
    rates = [
        metrics.hit_rate(replay(looping, drafter, DecodeSettings("ssd", fanout=name, copy=False)))
        for name in ("ranked", "drafter")
    ]
    assert rates == [1, 0]


@pytest.mark.parametrize("seed", range(9))
def test_replay_equals_decoding(verifier, speculators, seed):
    settings, drafter = random_settings(Random(seed)), speculators[KINDS[seed % 3]]
    live = tiny.run(verifier, drafter, tiny.requests(5, seed), settings)
    recordings = [record(verifier, a.request.prompt, a.tokens, a.request.seed) for a in live]
    assert [answer.rounds for answer in replay(recordings, drafter, settings)] == [answer.rounds for answer in live]


def test_a_batch_that_cannot_fit_says_what_to_lower(source):
    with pytest.raises(ForedraftError, match="lower batch_size or max_new_tokens"):
        tiny.verifier_for(source).target.reserve(10**6, 10**5)


@pytest.mark.parametrize(
    ("changes", "keys"),
    [
        ({"k": 0}, "decode.k=0"),
        ({"budget": "many"}, "decode.budget=many"),
        ({"cache_aware": 0.5}, "decode.cache_aware.*decode.sampler"),
        ({"nodes": 9}, "decode.nodes=9.*decode.k=5.*decode.width=1"),
        ({"k": 3, "width": 2, "cutoffs": [0.1]}, "decode.cutoffs.*decode.width"),
        ({"k": 3, "cutoffs": [float("nan")]}, "decode.cutoffs"),
        ({"temperature": float("nan")}, "decode.temperature"),
    ],
)
def test_impossible_settings_name_their_keys(changes, keys):
    with pytest.raises(ForedraftError, match=keys):
        DecodeSettings(**changes)
