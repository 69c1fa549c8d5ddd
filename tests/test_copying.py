"""Drafts that copy from the text, and drafts of varying length."""

import json
import math
from dataclasses import asdict, replace
from random import Random

import pytest
import tiny
import torch

from foredraft.inference.evaluation import metrics
from foredraft.inference.messages import Draft, Verdict
from foredraft.inference.replay import record, replay
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.lookup import LONGEST_MATCH, Lookup, Match
from foredraft.inference.speculator.mixture import Candidate, Evidence, fit_mixture, mix
from foredraft.inference.speculator.paths import DraftPath
from foredraft.models.drafter import Mixture, Profile


def plain_matches(text):
    """For each length, the token after the latest earlier occurrence of the text's end. A token keeps its longest."""
    found = {}
    for length in range(1, LONGEST_MATCH + 1):
        for end in [end for end in range(length, len(text)) if text[end - length : end] == text[-length:]][-1:]:
            found[text[end]] = text[end], length, len(text) - end
    return sorted(found.values(), key=lambda match: -match[1])


@pytest.mark.parametrize("seed", range(20))
def test_matches_equal_a_plain_search(seed):
    random = Random(seed)
    ids = random.sample([0, 10, 255, 256, 0xD800, 0xFFFF, 262143], random.randint(1, 4))  # every width of character
    text, path = random.choices(ids, k=random.randint(1, 80)), random.choices(ids, k=random.randrange(4))
    lookup = Lookup(text[:1])
    lookup.extend(text[1:])
    assert [(each.token, each.length, each.distance) for each in lookup.matches(path)] == plain_matches(text + path)
    assert lookup.tokens == text


def test_a_match_counts_how_often_it_held():
    assert Lookup([1, 7, 1, 8, 1, 7, 1, 7, 9, 1]).matches() == [Match(7, length=1, times=3, rivals=1, distance=3)]


def test_the_fast_fallback_continues_the_longest_match():
    text = Lookup([1, 2, 3, 4, 9, 3, 5, 2, 3])
    assert text.draft(DecodeSettings(k=3, width=2, nodes=5)) == Draft([4, 9, 3], [0, 1, 2])
    assert text.draft(DecodeSettings(k=9, cutoffs=[0.1])).tokens == [4, 9]
    text.extend([7, 8, 7, 8])
    assert text.continuation(5) == [7, 8, 7, 8, 7]


def test_a_copy_takes_its_share_from_the_drafters_tokens():
    mixture = Mixture(copy=(math.log(3), 0, 0, 0, 0, 0, 0, 0), own=(0, 1))
    found = mix(mixture, Evidence([Match(5, 2, 1, 0, 9)], [0.2], [1, 5, 2], [0.6, 0.2, 0.2]))
    assert [(each.token, each.copied) for each in found] == [(5, True), (1, False), (2, False)]
    assert [each.prob for each in found] == pytest.approx([0.75, 0.25 * 0.75, 0.25 * 0.25], abs=1e-3)


def test_the_fit_finds_the_weights_that_made_the_tokens():
    random, truth, seen = Random(0), Mixture((-1.0, 1.5, 0.3, -0.6, -0.2, 0.0, -1.0, 0.4), (-0.7, 0.6)), []
    for _ in range(6000):
        match = Match(0, random.randint(1, 12), random.randint(1, 5), random.randrange(6), random.randint(1, 300))
        evidence = Evidence([match], [random.choice([None, random.random() / 2])], [1], [random.random() / 2])
        found = mix(truth, evidence)
        weights = [each.prob for each in found]
        seen.append((evidence, random.choices([each.token for each in found] + [2], [*weights, 1 - sum(weights)])[0]))
    fitted = fit_mixture(seen)
    assert fitted.copy[1:5] + fitted.copy[6:] == pytest.approx(truth.copy[1:5] + truth.copy[6:], abs=0.25)
    assert fitted.own == pytest.approx(truth.own, abs=0.15)
    assert fit_mixture([]) == Mixture()


def test_a_profile_comes_back_from_json(speculators):
    profile = speculators["eagle3"].drafter.profile
    assert profile.mixture != Mixture() and len(profile.copying_acceptance) == 5
    assert Profile.read(json.loads(json.dumps(asdict(profile)))) == profile


def test_a_draft_ends_where_its_next_token_would_be_too_unlikely():
    path = DraftPath(None, [0.2, 0.3]).then(Candidate(0.4, 7))
    assert tiny.PROFILE.acceptance == 0.6 and path.goes_on(tiny.PROFILE, 5) and not path.goes_on(tiny.PROFILE, 1)
    assert not path.then(Candidate(0.9, 8)).goes_on(tiny.PROFILE, 5)


def test_runners_up_join_as_leaves_while_they_pay():
    path = DraftPath(None).then(Candidate(0.5, 1), Candidate(0.3, 2), Candidate(0.1, 3))
    path = path.then(Candidate(0.6, 4), Candidate(0.3, 5))
    assert path.tree([0.9, 0.2, 0.12, 0.12], size=9) == ([1, 4, 2, 5], [0, 1, 0, 1])
    assert path.tree([0.0] * 8, size=3) == ([1, 4, 2], [0, 1, 0])


def test_a_leaf_carries_the_state_that_a_fresh_glue_gives_it(verifier, speculators):
    """After a miss the carried states are fresh, so the two glues must guess and draft alike."""
    speculator, text, found = speculators["eagle3"], [2, 7, 8, 9, 3, 12], []
    verifier.configure(DecodeSettings(), speculator.drafter.taps)
    for glue in "carried", "fresh":
        speculator.begin(DecodeSettings("ssd", 8, glue=glue, cutoffs=[0, 0, 1], leaf_cutoffs=[0] * 7), 1, 64)
        with torch.inference_mode():
            (draft,) = speculator.propose([Verdict(0, 0, 0, text, verifier.features(text[:-1])[1])])
            found.append(speculator.batch().glue.logits)
    assert len(draft.tokens) == 8 and max(draft.parents) == 2
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("kind", ["eagle3", "mtp", "lm"])
@pytest.mark.parametrize("changes", [{"mode": "sd"}, {"mode": "ssd"}, {"mode": "ssd", "width": 2}], ids=str)
def test_a_repeated_passage_is_copied(verifier, speculators, monkeypatch, kind, changes):
    speculator, passage = speculators[kind], Random(0).sample(range(32), 32)  # also tokens that the drafter lacks
    monkeypatch.setattr(speculator.drafter, "profile", replace(tiny.PROFILE, mixture=Mixture(own=(-1, 0.3))))
    verifier.configure(DecodeSettings(), speculator.drafter.taps)
    recordings = [record(verifier, passage + passage[:12], passage[12:31])]
    copying, alone = (replay(recordings, speculator, DecodeSettings(k=5, copy=c, **changes)) for c in (True, False))
    assert metrics.tokens_per_round(copying) >= 4.5 and metrics.tokens_per_round(alone) < 1.5


def test_a_long_match_takes_no_pass_of_the_drafter(verifier, speculators, monkeypatch):
    speculator, passage = speculators["eagle3"], list(range(5, 32))
    monkeypatch.setattr(speculator.drafter, "profile", replace(tiny.PROFILE, mixture=Mixture(own=(-9, 0.1))))
    monkeypatch.setattr(speculator.runner, "step", None)
    verifier.configure(DecodeSettings(), speculator.drafter.taps)
    recording = record(verifier, passage + passage[:10], passage[10:20])
    (answer,) = replay([recording], speculator, DecodeSettings("sd", 8, cutoffs=[0.01]))
    assert [each.draft for each in answer.rounds] == [passage[11:19]]


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_a_number_means_exactly_that_many_and_cutoffs_mean_fewer(verifier, speculators, mode):
    def lengths(**changes):
        settings = DecodeSettings(mode, 4, batch_size=3, **changes)
        answers = tiny.run(verifier, speculators["eagle3"], tiny.requests(6), settings)
        return {len(each.draft) for answer in answers for each in answer.rounds}

    assert lengths() == lengths(cutoffs=[0.0]) == {4}
    assert lengths(cutoffs=[1.0]) == {1}
    assert len(lengths(cutoffs=[0.1])) > 2


def test_the_host_and_the_device_choose_the_drafters_own_tokens_alike(verifier, speculators):
    settings, batch = DecodeSettings("ssd", 4, copy=False, temperature=0.7), tiny.requests(4)
    with torch.inference_mode():
        plain = tiny.run(verifier, speculators["eagle3"], batch, settings)
        hosted = tiny.run(verifier, speculators["eagle3"], batch, replace(settings, cutoffs=[0.0]))
    assert [answer.rounds for answer in hosted] == [answer.rounds for answer in plain]
