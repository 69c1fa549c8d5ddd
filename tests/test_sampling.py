"""Both samplers keep the target's distribution, by a test that a biased one fails."""

from dataclasses import replace
from random import Random

import pytest
import tiny
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from foredraft.inference import noise, sampling, verifier
from foredraft.inference.messages import NO_PENALTIES, Draft, Penalties, Request
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator import paths
from foredraft.models.drafter import Mixture

P = torch.tensor([0.5, 0.3, 0.2])
NOISE = [1.035809, -0.416784, 0.764344]  # stored answers are sampled again by it
REJECTION = {"temperature": 1.0, "sampler": "rejection"}


def surprise(counts, probs):
    """Pearson's chi-square in standard deviations above its mean. Rare cells are pooled."""
    expected = probs * counts.sum()
    common = expected >= 8
    seen, expected = (torch.cat([x[common], x[~common].sum()[None]]).double() for x in (counts, expected))
    freedom = max(int((expected > 0).sum()) - 1, 1)
    return float((((seen - expected) ** 2 / expected.clamp(min=1e-9)).sum() - freedom) / (2 * freedom) ** 0.5)


def first_tokens(proposed, probabilities):
    count = len(proposed)
    drafts = [Draft([token], [0], probabilities) for token in proposed.tolist()]
    positions = torch.tensor([[7, 8]]).expand(count, 2)
    logits, settings = P.log().expand(count, 2, 3), DecodeSettings(**REJECTION)
    return sampling.choose(logits, torch.arange(count), positions, drafts, torch.arange(3), settings)[:, 0]


def test_a_fixed_proposal_is_a_point_mass():
    proposed = torch.arange(6000) % 3
    chosen = first_tokens(proposed, None)
    assert surprise(chosen.bincount(), P) < 4
    assert (chosen == proposed).float().mean() == pytest.approx(1 / 3, abs=0.02)
    biased = torch.where(proposed == 0, 0, chosen)  # accepts the argmax outright
    assert (biased.bincount() / 6000).tolist() == pytest.approx([0.667, 0.2, 0.133], abs=0.02)
    assert surprise(biased.bincount(), P) > 20


def test_a_sampled_proposal_is_accepted_as_often_as_can_be():
    q = torch.tensor([0.1, 0.2, 0.7])
    proposed = q.multinomial(6000, replacement=True, generator=torch.Generator().manual_seed(0))
    chosen = first_tokens(proposed, q[None])
    assert surprise(chosen.bincount(), P) < 4
    assert (chosen == proposed).float().mean() == pytest.approx(float(torch.minimum(P, q).sum()), abs=0.02)


def three_tokens(source, verifier, speculator, settings, count=1500, prompt=(2, 9, 11, 3), penalties=NO_PENALTIES):
    """The surprise at the second and third token of many answers, and at the fourth, which ssd drafts ahead."""
    prompt, model = list(prompt), tiny.reference(source)
    batch = [Request(prompt, 4, seed=seed, penalties=penalties) for seed in range(count)]
    answers = tiny.run(verifier, speculator, batch, settings)
    tokens = torch.tensor([answer.tokens for answer in answers], device=tiny.DEVICE)
    texts = torch.cat([tokens.new_tensor(prompt).expand(count, -1), tokens[:, :-1]], dim=1)
    with torch.no_grad():
        logits = model(texts).logits[:, len(prompt) :].flatten(0, 1)
    if penalties != NO_PENALTIES:
        before = [answer.tokens[:length] for answer in answers for length in (1, 2, 3)]
        logits = torch.stack([tiny.penalized(row, batch[0], own) for row, own in zip(logits, before, strict=True)])
    logits = logits / settings.temperature
    if settings.top_k:
        logits = TopPLogitsWarper(settings.top_p)(None, TopKLogitsWarper(settings.top_k)(None, logits))
    # Each token is counted by its rank under the target, given what really came before it.
    probs, order = logits.softmax(-1).sort(descending=True)
    ranks = (order == tokens[:, 1:].reshape(-1, 1)).int().argmax(-1)
    return surprise(ranks.bincount(minlength=32), probs.mean(0))


@pytest.mark.parametrize(
    "changes",
    [
        {"mode": "ar", "temperature": 1.0},
        {"mode": "ssd", "temperature": 0.7, "top_k": 6, "top_p": 0.9},
        {"mode": "sd", **REJECTION},
        {"mode": "ssd", **REJECTION, "top_k": 6, "top_p": 0.9},
        {"mode": "ssd", **REJECTION, "cache_aware": 0.2},
        {"mode": "ssd", **REJECTION, "cache_aware": 0.0, "top_k": 2},
        {"mode": "ssd", **REJECTION, "width": 2},
        {"mode": "ssd", **REJECTION, "fallback": "fast"},
    ],
    ids=str,
)
def test_answers_follow_the_target(source, verifier, speculators, changes):
    assert (
        three_tokens(source, verifier, speculators["eagle3"], DecodeSettings(k=2, budget=4, batch_size=1000, **changes))
        < 4
    )


def test_rejection_sampling_keeps_the_penalized_distribution(source, verifier, speculators, monkeypatch):
    settings = DecodeSettings("ssd", 2, budget=2, batch_size=1000, temperature=0.6, sampler="rejection")
    arguments = source, verifier, speculators["eagle3"], settings, 1000
    assert three_tokens(*arguments, penalties=Penalties(1.5, 1.0, 1.0)) < 4
    monkeypatch.setattr("foredraft.inference.verifier.penalize", lambda logits, *_: logits)
    assert three_tokens(*arguments, penalties=Penalties(1.5, 1.0, 1.0)) > 8


@pytest.mark.parametrize("seed", range(2))
def test_copies_and_varying_lengths_keep_the_distribution(source, verifier, speculators, monkeypatch, seed):
    """Every token occurs in the prompt, and eager weights make copies and long matches common."""
    random, speculator, drafts = Random(seed), speculators["eagle3"], []
    mixture = Mixture(copy=(random.uniform(-0.45, -0.35), 1, 0, 0, 0, -1, 0, 0.3))
    monkeypatch.setattr(speculator.drafter, "profile", replace(tiny.PROFILE, acceptance=0.3, mixture=mixture))
    monkeypatch.setattr(paths, "LONG_MATCH", 2)
    propose = speculator.propose
    monkeypatch.setattr(speculator, "propose", lambda verdicts: drafts.extend(sent := propose(verdicts)) or sent)
    cutoffs = [random.uniform(0.1, 0.11), random.uniform(0.05, 0.06)]
    settings = DecodeSettings(["sd", "ssd"][seed % 2], 3, budget=2, batch_size=1000, cutoffs=cutoffs, **REJECTION)
    prompt = [2, *random.sample(range(5, 32), 27), 3]
    assert three_tokens(source, verifier, speculator, settings, 2000, prompt) < 4
    copied = torch.cat([draft.probabilities.sum(-1) == 0 for draft in drafts]).float().mean()
    assert 0.1 < copied < 0.9 and len({len(draft.tokens) for draft in drafts}) > 1


@pytest.mark.parametrize("fault", ["verifies against other probabilities", "noise is too weak"])
def test_a_biased_sampler_fails(source, speculators, monkeypatch, fault):
    settings = DecodeSettings(mode="sd", k=2, batch_size=1000, temperature=1.0)
    if fault == "noise is too weak":
        gumbel = noise.gumbel
        monkeypatch.setattr(noise, "gumbel", lambda *arguments: 0.8 * gumbel(*arguments))
    else:
        settings.sampler = "rejection"

        def choose(logits, seeds, positions, drafts, *rest):
            halved = [d._replace(probabilities=d.probabilities / 2) if d.tokens else d for d in drafts]
            return sampling.choose(logits, seeds, positions, halved, *rest)

        monkeypatch.setattr(verifier, "choose", choose)
    assert three_tokens(source, tiny.verifier_for(source), speculators["eagle3"], settings) > 4


def test_noise_is_a_fixed_function_of_seed_position_and_token():
    def draw(device, ids):
        keys = noise.keys(torch.tensor([1], device=device), torch.tensor([[2]], device=device))
        return noise.gumbel(keys, torch.tensor(ids, device=device))[0, 0].tolist()

    assert draw(tiny.DEVICE, [0, 3, 100000]) == pytest.approx(NOISE, abs=1e-5)
    assert draw("cpu", [100000, 3]) == pytest.approx([NOISE[2], NOISE[1]], abs=1e-5)


@pytest.mark.parametrize("count", [1, 4, 16])
def test_top_equals_topk(count):
    scores = torch.randn(2, 3, 8192, generator=torch.Generator().manual_seed(count))
    torch.testing.assert_close(sampling.top(scores, count), tuple(scores.topk(count)))
    assert torch.equal(sampling.argmax(scores.round()), scores.round().argmax(-1))


@pytest.mark.parametrize("scale", [0.5, 8.0], ids=["flat", "peaked"])
def test_top_p_equals_transformers(scale):
    logits = scale * torch.randn(4, 4096, generator=torch.Generator().manual_seed(0))
    ours = sampling.warp(logits, DecodeSettings(temperature=0.8, top_p=0.9))
    torch.testing.assert_close(ours, TopPLogitsWarper(0.9)(None, logits / 0.8))
