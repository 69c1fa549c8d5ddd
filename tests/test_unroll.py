"""The training forward against plain references: step-by-step decoding, autograd, and a simulation of SSD."""

import weakref
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
import tiny
import torch

from foredraft.data.corpus import Sample
from foredraft.data.packing import pack
from foredraft.inference.evaluation.metrics import tokens_per_round
from foredraft.inference.messages import Request, Verdict
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.runners.recurrent import RecurrentRunner
from foredraft.inference.speedups.fused_backward import fused_backward
from foredraft.models.layers import Mlp, Norm
from foredraft.train.feed import with_gaps
from foredraft.train.objective import chain_attention, depth_weights, loss, loss_functions, prefix_attention
from foredraft.train.objective.unroll import Unroll

SAMPLES = [Sample([2, 5, 6], list(range(7, 21))), Sample([9], [8, 7, 12, 30]), Sample([4, 4, 4, 4, 3], [6, 1])]
DRAFTERS = [
    {},
    {"layers": 2, "norm_taps": False, "norm_output": False, "vocabulary": list(range(3, 20))},
    {"kind": "mtp"},
    {"kind": "mtp", "layers": 2},
]


def packed(verifier, drafter, samples):
    verifier.configure(DecodeSettings(), drafter.taps)
    return pack(samples, [verifier.features((prompt + answer)[:-1]) for prompt, answer in samples])


def unroll(drafter, objective):
    return Unroll(drafter, objective, drafter.source.head()[drafter.vocabulary.cpu()]).to(tiny.DEVICE)


def gradients(drafter, value):
    return torch.autograd.grad(value, [parameter for parameter in drafter.parameters() if parameter.requires_grad])


def test_the_first_chain_takes_the_last_prompt_state_and_the_first_answer_token():
    states = torch.tensor([10.0, 11, 12, 20, 21])[:, None]
    rows = pack([Sample([10, 11, 12], [20, 21, 22])], [(states, states)])
    first, second = rows.anchors.tolist()
    assert (rows.taps[first], rows.tokens[first], rows.labels[first], rows.labels[first + 1]) == (12, 20, 21, 22)
    assert (rows.teacher[first], rows.room[first], rows.room[second]) == (20, 1, 0)


@pytest.mark.parametrize(("settings", "window"), [*product(DRAFTERS, [None]), ({"layers": 2}, 12)], ids=str)
def test_the_unroll_equals_step_by_step_decoding_at_every_depth(source, verifier, settings, window):
    drafter, seen = tiny.make_drafter(source, **settings), []
    for block in drafter.stack.blocks:
        block.window = window
    rows = packed(verifier, drafter, SAMPLES)
    hook = drafter.register_forward_hook(
        lambda _, inputs, step: seen.append((inputs[2].anchors, drafter.head(step.hidden[0])))
    )
    unroll(drafter, partial(depth_weights.sync, steps=11, decay=1.0))(rows)
    hook.remove()
    unrolled = {
        (int(a), depth): row
        for depth, (anchors, logits) in enumerate(seen)
        for a, row in zip(anchors, logits, strict=True)
    }

    decoded, runner, first_row = {}, RecurrentRunner(drafter), 0
    for prompt, answer in SAMPLES:
        text = prompt + answer
        taps = verifier.features(text)[1]
        for anchor in range(len(prompt) - 1, len(text) - 2):
            runner.cache.reserve(1, 64)
            with torch.inference_mode():
                verdict = Verdict(0, 0, 0, text[: anchor + 2], taps[: anchor + 1])
                row = runner.repair([verdict], [anchor + 2], DecodeSettings())
                for depth, token in enumerate(text[anchor + 2 :][:11]):
                    decoded[first_row + anchor, depth] = row.logits[0, 0]
                    row = row.extend(None, torch.tensor([[token]], device=tiny.DEVICE))
        first_row += len(text) - 2
    assert max(depth for _, depth in decoded) == 10
    torch.testing.assert_close(unrolled, decoded, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "objective", [partial(depth_weights.sync, steps=3, decay=0.8), partial(depth_weights.ssd, k=2)]
)
def test_packing_padding_and_recomputing_change_neither_loss_nor_gradients(source, verifier, monkeypatch, objective):
    drafter = tiny.make_drafter(source, layers=2)
    monkeypatch.setattr(chain_attention, "KEPT_PASSES", 99)
    apart = sum(unroll(drafter, objective)(packed(verifier, drafter, [sample])).loss for sample in SAMPLES)
    expected = gradients(drafter, apart)
    monkeypatch.setattr(prefix_attention, "QUERIES", 3)
    monkeypatch.setattr(chain_attention, "GRANULE", 1)
    monkeypatch.setattr(chain_attention, "KEPT_PASSES", 1)
    together = unroll(drafter, objective)(packed(verifier, drafter, SAMPLES)).loss
    torch.testing.assert_close((together, gradients(drafter, together)), (apart, expected), atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(tiny.DEVICE.type != "cuda", reason="FlexAttention has no backward pass elsewhere")
def test_flex_attention_equals_the_plain_path(tmp_path, monkeypatch):
    source = tiny.make_target(tmp_path, head_dim=64)
    drafter, verifier = tiny.make_drafter(source), tiny.verifier_for(source)
    drafter.stack.blocks[0].qkv.weight.data *= 3
    samples = [
        Sample([2] * prompt, torch.randint(32, (answer,)).tolist()) for prompt, answer in [(200, 300), (1, 3), (9, 150)]
    ]
    rows, head = packed(verifier, drafter, samples), source.head().bfloat16()
    results = []
    for flex in True, False:
        monkeypatch.setattr(chain_attention, "flex_suits", lambda _, flex=flex: flex)
        value = Unroll(drafter, partial(depth_weights.sync, steps=4, decay=1.0), head).cuda()(rows).loss
        results.append([value, *gradients(drafter, value)])
    assert max((ours - plain).norm() / plain.norm() for ours, plain in zip(*results, strict=True)) < 0.03


def test_fused_backward_equals_autograd():
    torch.manual_seed(0)
    model = tiny.randomize_gains(torch.nn.Sequential(Norm(8, 0.1), Mlp(8, 12), Norm(8, 1e-6)))
    x, direction = torch.randn(2, 1, 5, 8)
    with fused_backward(model):
        ours = model(x)
    plain = model(x)
    assert ours.grad_fn.name() != plain.grad_fn.name()
    torch.testing.assert_close(*((y, gradients(model, (y * direction).sum())) for y in (ours, plain)))


def test_tiled_attention_equals_autograd(monkeypatch):
    monkeypatch.setattr(prefix_attention, "QUERIES", 2)
    torch.manual_seed(0)
    rows, samples = torch.tensor([0, 2, 3, 4, 8, 10, 10]), torch.tensor([0] * 5 + [1] * 2 + [2] * 4)
    q, k, v = inputs = [torch.randn(shape, requires_grad=True) for shape in [(7, 2, 3, 4), (11, 2, 4), (11, 2, 4)]]
    hidden = (torch.arange(11) > rows[:, None]) | (samples != samples[rows, None])
    scores = torch.einsum("qhgd,khd->qhgk", q, k).masked_fill(hidden[:, None, None], -torch.inf)
    plain = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1), v), scores.logsumexp(-1, keepdim=True)
    ours = prefix_attention.PlainPrefix(SimpleNamespace(lengths=[5, 2, 4]), k, v)(
        q, torch.tensor([0, 0, 0, 0, 7, 7, 7]), rows
    )
    directions = [torch.randn_like(part) for part in plain]
    torch.testing.assert_close(*((y, torch.autograd.grad(y, inputs, directions)) for y in (ours, plain)))


def test_the_loss_over_frequent_tokens_and_labels_is_that_of_a_drafter_with_only_those(source, verifier, monkeypatch):
    monkeypatch.setattr(loss, "COLUMNS_GRANULE", 4)
    scored = [1, 3, 4, 5, 7, 9, 12, 20]  # three that are frequent, two labels, and the first three others
    wide, narrow = (tiny.make_drafter(source, vocabulary) for vocabulary in ([1, *range(3, 30)], scored))
    rows, objective = packed(verifier, wide, SAMPLES[1:2]), partial(depth_weights.ssd, k=2)
    frequent = torch.tensor([5, 9, 20, 31], device=tiny.DEVICE)
    ours = Unroll(wide, objective, source.head()[wide.vocabulary.cpu()], 1, frequent).to(tiny.DEVICE)(rows).loss
    plain = unroll(narrow, objective)(rows).loss
    ours.backward(), plain.backward()
    torch.testing.assert_close((ours, wide.fc.weight.grad), (plain, narrow.fc.weight.grad))
    torch.testing.assert_close(wide.head.weight.grad[wide.columns()[scored]], narrow.head.weight.grad)


def test_gaps_fall_inside_prompts_and_change_no_mask(source, verifier):
    drafter, samples = tiny.make_drafter(source), [Sample([2] * 9, [5, 6, 7]), *SAMPLES] * 8
    rows, run = packed(verifier, drafter, samples), unroll(drafter, partial(depth_weights.sync, steps=3, decay=1.0))
    gapped = with_gaps(rows, samples, 50, Random(0))
    jumps = (gapped.positions - rows.positions).split(rows.lengths)
    assert 1 < sum(bool(jump.any()) for jump in jumps[::4]) == sum(bool(jump.any()) for jump in jumps) < 8
    assert all(jump[0] == 0 and (jump[4:] == jump[-1]).all() and jump[-1] < 100 for jump in jumps[::4])
    assert run(gapped).loss != run(rows).loss
    drafter.stack.rope.signed = torch.zeros_like(drafter.stack.rope.signed)
    assert run(gapped).loss == run(rows).loss


def total_variation(logits, teacher_logits):
    return (logits.softmax(-1) - teacher_logits.softmax(-1)).abs().sum(-1) / 2


@pytest.mark.parametrize(
    ("chunked", "function"),
    [
        (loss_functions.FusedCrossEntropy(), loss_functions.cross_entropy),
        (loss_functions.FusedCrossEntropy(0.9), partial(loss_functions.cross_entropy_and_l1, l1=0.9)),
        (loss_functions.AutogradLoss(total_variation), total_variation),
    ],
    ids=["ours, fused", "with L1", "a user's"],
)
def test_a_chunked_loss_equals_its_plain_form(monkeypatch, chunked, function):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 150)
    torch.manual_seed(0)
    head, hidden = torch.randn(50, 8, requires_grad=True), torch.randn(11, 8, requires_grad=True)
    teacher_head, teacher, weights = torch.randn(50, 8), torch.randn(11, 8), torch.rand(11)
    fused = loss.HeadLoss([head], teacher_head, teacher, chunked)
    agrees = torch.cat(
        [fused.add(hidden[part], torch.arange(11)[part], weights[part]).best for part in (slice(7), slice(7, 11))]
    )
    logits, teacher_logits = hidden @ head.T, teacher @ teacher_head.T
    plain = (function(logits, teacher_logits) * weights).sum()
    ours, theirs = ((value, torch.autograd.grad(2 * value, [head, hidden])) for value in (fused.total(), plain))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert torch.equal(agrees, logits.argmax(-1) == teacher_logits.argmax(-1))


def test_a_users_loss_sees_a_chunk_at_a_time_in_float32(source, verifier, monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, tiny.DEVICE.type, 4 * source.sizes.vocabulary)
    drafter, objective, seen = tiny.make_drafter(source), partial(depth_weights.ssd, k=2), set()

    def watched(logits, teacher_logits):
        seen.add((len(logits) <= 4, logits.dtype, (logits @ teacher_logits.T).dtype))
        return loss_functions.cross_entropy(logits, teacher_logits)

    rows, head = packed(verifier, drafter, SAMPLES), source.head().bfloat16()
    theirs = Unroll(drafter, objective, head, loss=loss_functions.AutogradLoss(watched)).to(tiny.DEVICE)(rows).loss
    ours = Unroll(drafter, objective, head).to(tiny.DEVICE)(rows).loss
    assert seen == {(True, torch.float32, torch.float32)}
    for mine, other in zip(*([value, *gradients(drafter, value)] for value in (ours, theirs)), strict=True):
        assert (mine - other).norm() < 0.02 * mine.norm()


def depths_used(accepts, k):
    """One round of SSD and the next, played out: the glue up to the outcome, then the hit's draft."""
    fork = next((depth for depth in range(k) if not accepts[depth]), k)
    last = next((depth for depth in range(fork + 1, fork + k) if not accepts[depth]), fork + k)
    return range(last + 1)


def test_the_ssd_weights_are_how_often_each_depth_is_used():
    k, probs = 3, torch.tensor([0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3])
    expected = torch.zeros(8)
    for accepts in product([False, True], repeat=7):
        expected[depths_used(accepts, k)] += torch.where(torch.tensor(accepts), probs, 1 - probs).prod()
    weights = torch.cat([depth_weights.ssd(probs[None, :depth], k) for depth in range(8)])
    torch.testing.assert_close(weights, expected)
    assert depth_weights.unroll_depths(partial(depth_weights.ssd, k=k)) == 2 * k + 1


def test_dead_chains_cost_nothing(source, verifier):
    drafter = tiny.make_drafter(source)
    rows = packed(verifier, drafter, [Sample([2], list(range(2, 32)) * 3)])
    usual, ours = (
        unroll(drafter, o)(rows).passes / len(rows.anchors)
        for o in (partial(depth_weights.sync, steps=7, decay=0.8), partial(depth_weights.ssd, k=5))
    )
    assert 1.9 < ours < 2.5 < 6.5 < usual


def test_thinning_is_unbiased(source, verifier):
    """Moving a sample by one row gives its other chains their turn."""
    drafter, objective = tiny.make_drafter(source), partial(depth_weights.sync, steps=5, decay=0.8)
    thinned = Unroll(drafter, objective, source.head(), stride=2).to(tiny.DEVICE)
    batches = [packed(verifier, drafter, [Sample([2] * rows, [5, 6]), SAMPLES[0]]) for rows in (1, 2)]
    whole, half = ([run(rows) for rows in batches] for run in (unroll(drafter, objective), thinned))
    torch.testing.assert_close(half[0].loss + half[1].loss, whole[0].loss + whole[1].loss)
    assert half[0].passes < 0.8 * whole[0].passes


def test_no_chain_crosses_into_the_next_sample(source, verifier):
    drafter, objective = tiny.make_drafter(source), partial(depth_weights.sync, steps=3, decay=1.0)
    samples = [Sample([1], [2, 3]), Sample([7], [8, 9, 10])]
    together, *apart = (
        unroll(drafter, objective)(packed(verifier, drafter, part)) for part in (samples, samples[:1], samples[1:])
    )
    assert together.passes == 1 + 2 + 1
    expected = apart[0].loss + apart[1].loss
    torch.testing.assert_close(*((value, gradients(drafter, value)) for value in (together.loss, expected)))


def test_memory_is_flat_in_vocabulary_and_depth_and_linear_in_length(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.setitem(loss.CHUNK_LOGITS, tiny.DEVICE.type, 2**15)
    monkeypatch.setattr(prefix_attention, "QUERIES", 48)
    import training_step

    def peak(**changes):
        case = replace(training_step.Case(64, 256, 2, 1, 1024, samples=1, length=640, scored=128), **changes)
        return training_step.peak_bytes(training_step.make_step(tmp_path / str(changes), case)[1])

    usual = peak()
    assert max(peak(vocabulary=2048), peak(k=10)) < 1.15 * usual
    assert peak(vocabulary=128) < 4 * peak(length=160, vocabulary=128)


def test_a_step_leaves_nothing_for_the_garbage_collector(source, verifier):
    drafter, contexts = tiny.make_drafter(source), []
    drafter.register_forward_pre_hook(lambda _, inputs: contexts.append(weakref.ref(inputs[2])))
    run, rows = unroll(drafter, partial(depth_weights.sync, steps=9, decay=1.0)), packed(verifier, drafter, SAMPLES[:1])
    run(rows).loss.backward()  # the first of all imports modules, whose frames stay
    run(rows).loss.backward()
    assert len(contexts) > 2 * 9 and contexts[-1]() is None


def test_a_drafter_decodes_far_past_its_training_length(verifier, speculators):
    requests = [Request(request.prompt * (300 // len(request.prompt)), 24) for request in tiny.requests(3)]
    plain, drafted = (
        tiny.run(verifier, speculators["eagle3"], requests, DecodeSettings(mode=mode)) for mode in ("ar", "ssd")
    )
    assert [answer.tokens for answer in drafted] == [answer.tokens for answer in plain]
    assert tokens_per_round(drafted) > 1.1
