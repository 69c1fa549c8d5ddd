"""Block drafters in the engine. Random ones will do: their drafts must be the model's, and never change an answer."""

from dataclasses import replace
from random import Random

import pytest
import tiny
import torch
from test_decoding import random_settings
from test_sampling import REJECTION, three_tokens

from foredraft import stages, study
from foredraft.conf.schema import Config
from foredraft.inference.engine import Engine
from foredraft.inference.evaluation import metrics
from foredraft.inference.evaluation.compare import CompareSettings
from foredraft.inference.messages import Draft, Request, Verdict, node_paths
from foredraft.inference.replay import record, replay
from foredraft.inference.settings import DecodeSettings, EvalSettings, SweepSettings
from foredraft.inference.speculator import branch_cache
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.models.drafter import drafter_class, drafter_settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import save_drafter
from foredraft.models.settings import TargetSettings

KINDS = {
    "dspark": {"kind": "dspark", "block_size": 5, "markov_rank": 8},
    "dflash": {"kind": "dflash", "block_size": 6},
    "sliding": {"kind": "dspark", "block_size": 5, "markov_rank": 8, "windows": [7, 0], "causal": [True, False]},
}
TEXT = [2, *Random(0).choices(range(5, 32), k=40)]


def make_drafter(source, kind, **changes):
    torch.manual_seed(1)
    settings = drafter_settings(kind, **changes)
    drafter = tiny.randomize_gains(drafter_class(kind)(settings, source, torch.arange(3, 31)))
    if kind == "dspark":
        drafter.markov_embedding.weight.data *= 50
    drafter.profile = tiny.PROFILE
    return drafter.requires_grad_(False).to(tiny.DEVICE)


@pytest.fixture(scope="module")
def blocks(source):
    return {name: LocalSpeculator(make_drafter(source, **settings)) for name, settings in KINDS.items()}


class PlainAttention:
    """A context, a spine and one block, with no cache."""

    def __init__(self, drafter, taps, spine):
        self.drafter, self.first = drafter, len(taps) + spine
        self.all = torch.arange(self.first + drafter.settings.block_size, device=tiny.DEVICE)
        self.positions = self.all[None, len(taps) :]
        self.context = drafter.context_kv(taps[None], self.all[None, : len(taps)])

    def attention(self, layer, window):
        queries = self.positions[0, :, None]
        self.layer, self.mask = layer, self.all <= queries
        if not self.drafter.causal[layer]:
            self.mask = self.mask | (queries >= self.first)
        self.mask = self.mask & (self.all > queries - (window or 10**6))
        return self

    def attend(self, q, *new):
        k, v = (torch.cat(parts, dim=1).transpose(1, 2) for parts in zip(self.context[self.layer], new, strict=True))
        output = torch.nn.functional.scaled_dot_product_attention(q.transpose(1, 2), k, v, self.mask, enable_gqa=True)
        return output.transpose(1, 2).flatten(2)

    def wanted(self, x):
        return x


def plain_block(drafter, taps, spine, first):
    """The drafting rows' states, of a block whose first row takes the token `first`."""
    tokens = torch.tensor([spine + [first] + [drafter.mask_token] * (drafter.settings.block_size - 1)])
    hidden = drafter.run(tokens.to(tiny.DEVICE), PlainAttention(drafter, taps, len(spine)))
    return drafter.drafts(hidden[0, len(spine) :])


def plain_logits(drafter, state, previous):
    bias = drafter.markov_bias(torch.tensor(previous, device=tiny.DEVICE))
    return drafter.head(state) + (0 if bias is None else bias)


def plain_draft(drafter, states, bonus):
    tokens = [bonus]
    for state in states:
        tokens.append(int(drafter.vocabulary[plain_logits(drafter, state, tokens[-1]).argmax()]))
    return tokens[1:]


def taps_of(verifier, drafter, text):
    verifier.configure(DecodeSettings(), drafter.taps)
    return verifier.features(text)[1]


@pytest.mark.parametrize(("kind", "mode"), [("dspark", "sd"), *((kind, "ssd") for kind in KINDS)])
def test_each_round_has_the_draft_of_its_layout(verifier, blocks, kind, mode):
    drafter, batch = blocks[kind].drafter, tiny.requests(3, longest=16)
    settings = DecodeSettings(mode, 4, budget=24, copy=False, batch_size=2)
    layouts = set()
    for answer in tiny.run(verifier, blocks[kind], batch, settings):
        text = answer.request.prompt + answer.tokens
        taps, bonus = taps_of(verifier, drafter, text), len(answer.request.prompt)
        for each in answer.rounds:
            context = bonus - each.depth
            first = drafter.mask_token if each.hit is False else text[bonus]
            states = plain_block(drafter, taps[:context], text[context:bonus], first)
            assert each.draft == plain_draft(drafter, states[:4], text[bonus])
            assert (each.depth == 0) == (each.hit is None)
            layouts.add(each.hit)
            bonus += each.accepted + 1
    assert layouts == ({None, True, False} if mode == "ssd" else {None})


@pytest.mark.parametrize("kind", KINDS)
@torch.inference_mode()
def test_a_block_sees_only_its_own_path_through_a_tree(verifier, blocks, kind):
    runner, drafter, settings = blocks[kind].runner, blocks[kind].drafter, DecodeSettings("ssd", 3, width=2)
    taps, tree = taps_of(verifier, drafter, TEXT[:-1]), Draft([10, 11, 12, 13, 14], [0, 0, 1, 2, 4])
    runner.cache.reserve(1, 128)
    glue = runner.repair([Verdict(0, 0, 0, TEXT, taps)], [len(TEXT)], settings).glue([tree], [None])
    nodes = torch.arange(6, device=tiny.DEVICE)[None]
    guessed, blind = glue.fork(nodes, nodes + 20).blocks, glue.fallback.prepare()
    for node, path in enumerate(node_paths(tree)):
        for found, first in (guessed, 20 + node), (blind, drafter.mask_token):
            expected = drafter.head(plain_block(drafter, taps, TEXT[-1:] + path, first)[:3])
            torch.testing.assert_close(found.logits[0, node], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@torch.inference_mode()
def test_a_known_text_gets_the_first_row_of_each_fresh_block(verifier, blocks, kind):
    drafter = blocks[kind].drafter
    taps = taps_of(verifier, drafter, TEXT[:-1])
    found = blocks[kind].runner.text_logits(TEXT, taps, 35)
    expected = [
        plain_logits(drafter, plain_block(drafter, taps[:at], [], TEXT[at])[0], TEXT[at]) for at in range(6, 41)
    ]
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(9))
def test_no_setting_changes_an_answer_and_no_timing_a_round(verifier, blocks, monkeypatch, seed):
    monkeypatch.setattr(branch_cache, "wave_size", lambda _: 18)
    random, speculator = Random(seed), blocks[[*KINDS][seed % 3]]
    settings = replace(random_settings(random), fallback=random.choice(["auto", "auto", "auto", "redraft", "fast"]))
    batch = tiny.requests(4, seed, stops=frozenset({1}))
    live = tiny.run(verifier, speculator, batch, settings, patience=lambda: random.randrange(12))
    recordings = [record(verifier, a.request.prompt, a.tokens, a.request.seed) for a in live]
    assert [answer.rounds for answer in replay(recordings, speculator, settings)] == [answer.rounds for answer in live]
    plain = tiny.run(verifier, None, batch, replace(settings, mode="ar", batch_size=4))
    assert [answer.tokens for answer in live] == [answer.tokens for answer in plain]


@pytest.mark.parametrize("kind", ["dspark", "dflash"])
@torch.inference_mode()
def test_after_the_verdict_only_the_markov_head_runs(verifier, blocks, kind):
    speculator, calls, waits = blocks[kind], [], []
    layers = speculator.drafter.fc, speculator.drafter.stack.norm, speculator.drafter.head

    class Watched(tiny.SpeculatorWrapper):
        def propose(self, verdicts):
            calls.clear()
            drafts = speculator.propose(verdicts)
            waits.append(len(calls))
            speculator.speculate(lambda: False)
            return drafts

    hooks = [layer.register_forward_hook(lambda *_: calls.append(1)) for layer in layers]
    settings, batch = DecodeSettings("ssd", 3, batch_size=3), [Request([2, token, 3], 12) for token in (7, 8, 9)]
    verifier.configure(settings, *speculator.prepare(settings))
    answers = tiny.finished(tiny.decode(batch, settings, verifier, Watched(speculator)))
    for hook in hooks:
        hook.remove()
    assert waits[0] and not any(waits[1:])
    assert 0 < metrics.hit_rate(answers) < 1 and metrics.redraft_rate(answers) == 0


def test_one_miss_makes_the_round_a_redraft_for_its_whole_batch(verifier, blocks):
    settings, batch = DecodeSettings("ssd", 3, fallback="redraft"), [Request([2, n, 3], 20) for n in (7, 8, 9)]
    alone, together = (tiny.run(verifier, blocks["dspark"], batch, replace(settings, batch_size=n)) for n in (1, 3))
    assert metrics.redraft_rate(alone) == pytest.approx(1 - metrics.hit_rate(alone))
    assert metrics.redraft_rate(alone) < metrics.redraft_rate(together)
    assert 0 < metrics.wait_share(together) < 1


def test_the_confidence_head_sets_the_length(source, verifier):
    speculator, lengths = LocalSpeculator(make_drafter(source, **KINDS["dspark"])), []
    for log_odds in -20, 20:
        speculator.drafter.confidence_head.bias.fill_(log_odds)
        answers = tiny.run(
            verifier, speculator, [Request(TEXT, 6)], DecodeSettings("sd", 4, copy=False, cutoffs=[1e-6])
        )
        lengths.append(metrics.drafted_per_round(answers))
    assert lengths == [1, 4]


@pytest.mark.parametrize("changes", [{"mode": "sd", "cutoffs": [0.3, 0.1]}, {"mode": "ssd", "copy": False}], ids=str)
def test_rejection_sampling_keeps_the_distribution(source, verifier, blocks, changes):
    settings = DecodeSettings(k=3, budget=2, batch_size=1000, **REJECTION, **changes)
    assert three_tokens(source, verifier, blocks["dspark"], settings, 600) < 4


class FirstClosures:
    """Like CUDA graphs, it keeps the first step of each key and shape, and gives it only the new inputs."""

    def __init__(self):
        self.steps, self.replays = {}, 0

    def run(self, key, step, *inputs):
        first = self.steps.setdefault((key, *(tensor.shape for tensor in inputs)), step)
        self.replays += first is not step
        return first(*inputs)


@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_a_graph_depends_only_on_its_key_and_its_inputs(verifier, blocks, monkeypatch, mode):
    speculator, batch, graphs = blocks["sliding"], tiny.requests(3, longest=10), FirstClosures()
    runs = [DecodeSettings(mode, k, k - 1, copy=False, batch_size=2, temperature=1.0) for k in (2, 3)]
    expected = [tiny.run(verifier, speculator, batch, settings, patience=lambda: 0) for settings in runs]
    monkeypatch.setattr(speculator.runner.cache, "graphs", graphs)
    for settings, answers in zip(runs, expected, strict=True):
        found = tiny.run(verifier, speculator, batch, settings, patience=lambda: 0)
        assert [answer.rounds for answer in found] == [answer.rounds for answer in answers]
    assert graphs.replays


@pytest.fixture(scope="module")
def checkpoint(source, tmp_path_factory):
    """With a block that is shorter than the usual K, and no profile."""
    folder, drafter = tmp_path_factory.mktemp("blocks") / "drafter", make_drafter(source, "dspark", block_size=3)
    drafter.profile = None
    save_drafter(drafter, folder, {}, {})
    return str(folder)


def test_the_worker_never_redrafts_and_gives_the_rounds_of_replay(checkpoint, tmp_path):
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", tiny.texts(8))
    config = Config(
        out=str(tmp_path),
        checkpoint=checkpoint,
        decode=DecodeSettings(k=3, dtype="float32", max_new_tokens=10, batch_size=2),
        eval=EvalSettings(prompts, modes=["sd", "ssd"], sweep=SweepSettings(budget=[16])),
        compare=CompareSettings([checkpoint]),
    )
    results = stages.evaluate(config)
    (compared,) = study.compare(replace(config, decode=replace(config.decode, k="auto")))["rows"]
    live = results["modes"]
    assert live["ssd"]["redraft_rate"] == 0 and live["ssd"]["hit_rate"] < 1
    assert results["target_path"] == "fused" and "redraft rate" in (tmp_path / "report.html").read_text()
    assert results["sweep"][-1]["hit_rate"] == live["ssd"]["hit_rate"] == pytest.approx(compared["hit_rate"])
    assert [compared[mode] for mode in live] == pytest.approx([each["tokens_per_round"] for each in live.values()])


def test_auto_stays_within_the_block_and_a_larger_k_is_refused(checkpoint, tmp_path):
    with Engine(checkpoint, DecodeSettings("sd", dtype="float32"), TargetSettings(compile=False)) as engine:
        for changes in {}, {"width": 2}, {"mode": "ssd", "budget": "auto"}:
            assert engine.plan(replace(engine.settings, **changes)).settings.depth <= 3
    config, told = Config(out=str(tmp_path), checkpoint=checkpoint), "decode.k=4 must be auto, or at most the 3 tokens"
    with pytest.raises(ForedraftError, match=told):
        Engine(checkpoint, DecodeSettings(k=4))
    with pytest.raises(ForedraftError, match=f"eval.sweep, {told}"):
        stages.evaluate(replace(config, eval=EvalSettings(sweep=SweepSettings(k=[2, 4]))))
    with pytest.raises(ForedraftError, match=f"compare.k .*{told}"):
        study.compare(replace(config, compare=CompareSettings([checkpoint], k=[4])))
