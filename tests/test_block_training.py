"""Training a block drafter, against live drafting and against the published loss written out."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from test_unroll import SAMPLES, gradients, packed, unroll

from foredraft import stages
from foredraft.conf.schema import Config
from foredraft.inference.messages import Draft, Verdict
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.runners.block import BlockRunner
from foredraft.models.drafter import drafter_class, drafter_settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.targets.architecture import LogitTransform
from foredraft.train.objective import blocks, chain_attention, prefix_attention
from foredraft.train.objective.block_attention import Backbone
from foredraft.train.objective.depth_weights import sync
from foredraft.train.objective.loss import HeadLoss
from foredraft.train.objective.loss_functions import AutogradLoss, cross_entropy
from foredraft.train.settings import ObjectiveSettings

K = 3


def block_drafter(source, kind, tokens=None, **settings):
    torch.manual_seed(1)
    settings = {"block_size": K + (kind == "dflash")} | ({"markov_rank": 8} if kind == "dspark" else {}) | settings
    vocabulary = torch.tensor(tokens or range(source.sizes.vocabulary))
    drafter = drafter_class(kind)(drafter_settings(kind, **settings), source, vocabulary)
    for name, parameter in drafter.named_parameters():
        if parameter.ndim == 2 and name not in ("embedding.weight", "head.weight"):
            parameter.data.normal_(0, 1.5 * parameter.shape[1] ** -0.5)
    drafter.profile = tiny.PROFILE
    return tiny.randomize_gains(drafter).to(tiny.DEVICE)


def training(drafter, name, **settings):
    teacher_head = drafter.source.head()[drafter.vocabulary.cpu()]
    return blocks.BlockTraining(drafter, ObjectiveSettings(name, **settings), K, teacher_head).to(tiny.DEVICE)


def backbone(drafter, rows):
    """Called as a module, it leaves the gradients to plain autograd."""
    return Backbone(drafter, rows, SimpleNamespace(stand_in=lambda tensor: tensor))


def is_accepted(anchor):
    """Of the draft for the label of a batch's nth anchor. It gives spines of every length."""
    return (anchor % 7 != 2) & (anchor % 7 != 3)


@torch.inference_mode()
def loss_of_live_drafts(drafter, text, taps, teacher, first_anchor):
    """One round of ssd and the next, from a text whose taps are known up to its bonus token. `teacher` goes on."""
    runner, known = BlockRunner(drafter), len(taps)
    answer, device = text[known + 1 :], tiny.DEVICE

    def loss(logits, at):
        return F.cross_entropy(logits, teacher[at].softmax(-1)) if at < len(answer) else 0

    def block_loss(rows, start):
        total, weight = 0, 1
        for depth, at in enumerate(range(start, min(start + K, len(answer)))):
            previous, accepted = torch.tensor([[text[known + at]]], device=device), is_accepted(first_anchor + at)
            rows = rows.extend(None, previous) if depth else rows
            total += weight * loss(rows.logits[0, 0], at)
            log_odds = drafter.confidence(drafter.drafts(rows.blocks.hidden)[:, :, depth], previous)
            if log_odds is not None:
                total -= weight * F.logsigmoid(log_odds if accepted else -log_odds).sum()
            weight *= 0.8 if accepted else 0.4
        return total

    runner.cache.reserve(1, 96)
    anchors = runner.repair([Verdict(0, 0, 0, text[: known + 1], taps)], [known + 1], DecodeSettings("ssd", K))
    total = block_loss(anchors.roots(), 0)
    node = next(n for n in range(K + 1) if n in (K, len(answer)) or not is_accepted(first_anchor + n))
    glue = anchors.glue([Draft((answer[:node] + [3] * K)[:K], list(range(K)))], [None])
    guessing = range(node + 1) if drafter.settings.sample_from_anchor else [node]
    total += blocks.GUESS_WEIGHT * sum(loss(glue.next_tokens().logits[0, at], at) for at in guessing)
    if node < len(answer):
        total += block_loss(glue.fork(*torch.tensor([[[node]], [[answer[node]]]], device=device)), node + 1)
        total += block_loss(glue.fallback.roots([0], [node], [answer[node]]), node + 1)
    return total


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("dspark", {}), ("dflash", {}), ("dspark", {"windows": [5, 9], "causal": [True, False], "attention_bias": True})],
    ids=str,
)
def test_training_scores_what_live_drafting_gives_in_every_layout(source, verifier, monkeypatch, kind, settings):
    drafter, add = block_drafter(source, kind, **settings), HeadLoss.add
    monkeypatch.setattr(HeadLoss, "add", lambda *inputs: add(*inputs)._replace(best=is_accepted(inputs[2])))
    trained = training(drafter, "ssd", stride=1, l1=0.0)(packed(verifier, drafter, SAMPLES)).loss
    live, anchor = 0, 0
    for prompt, answer in SAMPLES:
        text = prompt + answer
        states, taps = verifier.features(text[:-1])
        teacher = states @ source.head().to(states).T
        for known in range(len(prompt), len(text) - 1):
            live += loss_of_live_drafts(drafter, text, taps[:known], teacher[known:], anchor)
            anchor += 1
    assert trained.item() == pytest.approx(live.item(), rel=1e-5)


def test_sync_is_the_published_loss(source, verifier):
    drafter = block_drafter(source, "dspark", own_head=True)
    rows = packed(verifier, drafter, SAMPLES)
    hidden = backbone(drafter, rows)(blocks.fresh_groups(drafter, rows, rows.anchors))
    plain = 0
    for anchor, block in zip(rows.anchors.tolist(), hidden, strict=True):
        for depth, state in enumerate(block[: rows.room[anchor] + 1]):
            previous, teacher = rows.tokens[anchor + depth], rows.teacher[anchor + depth] @ source.head().to(state).T
            logits = drafter.head(state) + drafter.markov_bias(previous)
            distance = (logits.softmax(-1) - teacher.softmax(-1)).abs().sum()
            confidence = F.binary_cross_entropy_with_logits(
                drafter.confidence(state, previous), 1 - distance.detach() / 2
            )
            plain += 0.8**depth * (0.1 * F.cross_entropy(logits, teacher.softmax(-1)) + 0.9 * distance + confidence)
    ours = training(drafter, "sync")(rows).loss
    torch.testing.assert_close(*((each, gradients(drafter, each)) for each in (ours, plain)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_packing_and_padding_change_neither_loss_nor_gradients(source, verifier, monkeypatch, kind):
    drafter = block_drafter(source, kind, list(range(3, 20)), windows=[0, 6])
    model = training(drafter, "ssd", stride=1)
    apart = sum(model(packed(verifier, drafter, [sample])).loss for sample in SAMPLES)
    monkeypatch.setattr(prefix_attention, "QUERIES", 5)
    monkeypatch.setattr(chain_attention, "GRANULE", 1)
    together = model(packed(verifier, drafter, SAMPLES)).loss
    torch.testing.assert_close(*((each, gradients(drafter, each)) for each in (together, apart)), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(("l1", "error"), [(0.0, 0.06), (0.9, 0.2)])
def test_bfloat16_gives_nearly_the_same_gradients(source, verifier, l1, error):
    """The gradient of L1 has the signs of small differences, some of which rounding flips."""
    drafter = block_drafter(source, "dspark")
    rows, exact = packed(verifier, drafter, SAMPLES), training(drafter, "sync", l1=l1)
    rounded = training(drafter, "sync", l1=l1)
    rounded.teacher_head = rounded.teacher_head.bfloat16()
    for ours, right in zip(*(gradients(drafter, model(rows).loss) for model in (rounded, exact)), strict=True):
        assert (ours - right).norm() < error * right.norm()


def test_sampled_anchors_count_for_all_and_reach_each_equally_often(source, verifier):
    rows = packed(verifier, block_drafter(source, "dflash"), SAMPLES)
    total = torch.zeros(len(rows.tokens), device=tiny.DEVICE)
    for seed in range(300):
        anchors, counts = blocks.sample_anchors(replace(rows, seed=seed), most=3, stride=2)
        assert counts.tolist() == pytest.approx([13 / 3] * 3 + [3 / 2] * 2 + [1]) and anchors.diff().min() > 0
        total[anchors] += counts / 300
    assert total[rows.anchors].tolist() == pytest.approx([1] * len(rows.anchors), abs=0.3)


def test_a_users_loss_takes_the_place_of_ours(source, verifier):
    drafter = block_drafter(source, "dspark", confidence=False)
    rows = packed(verifier, drafter, SAMPLES)
    theirs = training(drafter, "ssd", loss={"_target_": "test_unroll.total_variation"})(rows).loss
    torch.testing.assert_close(2 * theirs, training(drafter, "ssd", l1=1.0)(rows).loss)


@pytest.mark.parametrize("kind", ["eagle3", "dflash"])
def test_the_teacher_is_the_targets_own_distribution_after_its_scale_and_cap(source, verifier, monkeypatch, kind):
    transform, seen = LogitTransform(0.5, 2.0, torch.randn(source.sizes.vocabulary)), []
    monkeypatch.setitem(vars(source), "logit_transform", transform)
    kept = list(range(3, 20))
    drafter = tiny.make_drafter(source, kept) if kind == "eagle3" else block_drafter(source, kind, kept)
    model = unroll(drafter, partial(sync, steps=1, decay=1.0)) if kind == "eagle3" else training(drafter, "sync")
    model.loss = AutogradLoss(lambda logits, teacher: seen.append(teacher) or cross_entropy(logits, teacher))
    rows = packed(verifier, drafter, SAMPLES)
    model(rows)
    first = rows.teacher[rows.anchors[0]].cpu() @ source.head().T
    torch.testing.assert_close(seen[0][0].cpu(), transform(first)[kept])


def test_a_dspark_learns_and_init_goes_on_from_it(source, tmp_path):
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", tiny.texts(96))
    config = tiny.config(source, tmp_path / "first", prompts, steps=24, validate_every=24, test_prompts=0)
    config = replace(config, drafter=drafter_settings("dspark", block_size=3, markov_rank=8), decode=DecodeSettings())
    config.data.folder = str(tmp_path / "answers")
    first = Checkpoint(str(stages.train(config)))
    assert first.figures["drafter_alone"] > 1.2 and first.settings.mask_token == tiny.TOKENS.index("<think>")

    again = replace(config, out=str(tmp_path / "second"), init=str(first.folder), train=replace(config.train, steps=1))
    second = Checkpoint(str(stages.train(again)))
    assert second.settings == first.settings and second.figures["init_speedup"] == first.figures["projected_speedup"]


def test_a_k_past_the_block_is_refused_with_the_config():
    with pytest.raises(ForedraftError, match=r"decode\.k=8 must be at most 7.*block_size=8"):
        Config(drafter=drafter_settings("dflash"), decode=DecodeSettings(k=8))
    with pytest.raises(ForedraftError, match=r"objective\.k=8 must be at most 7.*block_size=7"):
        Config(drafter=drafter_settings("dspark"), objective=ObjectiveSettings(k=8))
