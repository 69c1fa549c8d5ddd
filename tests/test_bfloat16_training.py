"""Training in bfloat16 against float64 and float32. One rounding costs up to 0.4%, and no sum may cost much more.

Where a test's inputs are exact in bfloat16, all of the error is the code's own. Chunks are made small, so that a
quick test sums as many of them as a long batch does.
"""

from functools import partial
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F

from foredraft.data.corpus import Sample
from foredraft.data.packing import pack
from foredraft.inference.settings import DecodeSettings
from foredraft.train import joint
from foredraft.train.objective import depth_weights, loss, prefix_attention
from foredraft.train.objective.unroll import Unroll


def errors(ours, reference):
    pairs = zip(ours, reference, strict=True)
    return [((mine.double() - right.double()).norm() / right.double().norm()).item() for mine, right in pairs]


def head_loss_errors(head, hidden, teacher):
    """Of the loss, the head's gradient and the states' gradient."""
    weights, inputs = torch.rand(len(hidden)), [head.requires_grad_(), hidden.requires_grad_()]
    fused = loss.HeadLoss([head], head.detach().bfloat16(), teacher)
    with torch.autocast("cpu", torch.bfloat16):
        agrees = fused.add(hidden, torch.arange(len(hidden)), weights).best
    logits, teacher_logits = hidden.double() @ head.double().T, teacher.double() @ head.detach().double().T
    plain = F.cross_entropy(logits, teacher_logits.softmax(-1), reduction="none") @ weights.double()
    for row in logits, teacher_logits:
        best, second = row.topk(2).values.T
        agrees = agrees.int().where(best > second, -1)  # a tie may go either way
    assert ((agrees == -1) | (agrees == (logits.argmax(-1) == teacher_logits.argmax(-1)))).all()
    return errors(*([value, *torch.autograd.grad(value, inputs)] for value in (fused.total(), plain)))


@pytest.mark.parametrize(
    ("vocabulary", "rows", "chunk_rows", "scale"),
    [(128_256, 24, 8, 0.25), (32_000, 96, 32, 1), (32_000, 96, 32, 4), (512, 4096, 8, 0.125)],
    ids=["flat", "peaked", "sure", "many chunks"],
)
def test_the_loss_and_its_gradients_hold_to_float64(monkeypatch, vocabulary, rows, chunk_rows, scale):
    """The drafter is near its teacher, as late in training, so the gradient is a small difference of probabilities."""
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", vocabulary * chunk_rows)
    torch.manual_seed(0)
    head = torch.randint(-2, 3, (vocabulary, 16)).float()  # small whole numbers give exact logits
    teacher = torch.randint(-3, 5, (rows, 16)) * float(scale)
    hidden = teacher + (torch.rand(rows, 16) < 0.2) * scale
    value, *gradients = head_loss_errors(head, hidden, teacher)
    assert value < 2e-4 and max(gradients) < 0.006


def test_a_teacher_that_is_all_but_sure_keeps_its_doubt():
    """Its best token has 0.9991, which bfloat16 rounds to 1. The drafter's has 0.9975."""
    torch.manual_seed(0)
    assert max(head_loss_errors(torch.eye(2), torch.tensor([[6.0, 0]]), torch.tensor([[7.0, 0]]))) < 0.01


def test_attention_over_many_tiles_holds_to_float64(monkeypatch):
    monkeypatch.setattr(prefix_attention, "QUERIES", 2)
    torch.manual_seed(0)
    rows = torch.arange(512)
    drawn = [torch.randn(512, 1, 2, 16) / 4, torch.randn(512, 1, 16), torch.randn(512, 1, 16)]
    inputs = [each.bfloat16().requires_grad_() for each in drawn]
    direction = (torch.randn(512, 1, 2, 16) + 1).bfloat16()
    q, k, v = inputs
    ours, _ = prefix_attention.PlainPrefix(SimpleNamespace(lengths=[512]), k, v)(q, torch.zeros_like(rows), rows)
    q, k, v = (each.double().flatten(1, -2).transpose(0, 1) for each in inputs)
    plain = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=1.0).transpose(0, 1)[:, None]
    assert max(errors(*([y, *torch.autograd.grad(y, inputs, direction)] for y in (ours, plain)))) < 0.008


@pytest.fixture(scope="module")
def wide_source(tmp_path_factory):
    return tiny.make_target(tmp_path_factory.mktemp("wide"), vocab_size=1024)


def loss_and_gradients(model, batch):
    value = model.to(tiny.DEVICE)(batch).loss
    gradients = torch.autograd.grad(value, [p for p in model.parameters() if p.requires_grad], allow_unused=True)
    return [value, *(each for each in gradients if each is not None and each.any())]


@pytest.mark.parametrize("kind", ["eagle3", "mtp", "medusa"])
def test_a_deep_unroll_holds_to_float32(wide_source, kind):
    """Eleven depths share the weights and the keys, and the later ones run again in the backward pass."""
    drafter, verifier = tiny.make_drafter(wide_source, kind=kind), tiny.verifier_for(wide_source)
    samples = [Sample([2] * 8, torch.randint(1024, (48,)).tolist()) for _ in range(2)]
    verifier.configure(DecodeSettings(), drafter.taps)
    rows = pack(samples, [verifier.features((prompt + answer)[:-1]) for prompt, answer in samples])
    objective = partial(depth_weights.sync, steps=11, decay=1.0)
    heads = wide_source.head().bfloat16(), wide_source.head()
    value, *gradients = errors(*(loss_and_gradients(Unroll(drafter, objective, head), rows) for head in heads))
    assert value < 1e-3 and max(gradients) < 0.02


def test_joint_training_over_many_chunks_holds_to_float32(tmp_path, monkeypatch):
    source = tiny.make_target(tmp_path, num_hidden_layers=2)
    monkeypatch.setattr(joint, "CHUNK_LOGITS", 2 * source.sizes.vocabulary)
    samples = [Sample([2] * 8, torch.randint(8, (256,)).tolist()) for _ in range(2)]
    results, heads = [], []
    for dtype in torch.bfloat16, torch.float32:
        drafter, objective = tiny.make_drafter(source, kind="mtp"), partial(depth_weights.sync, steps=2, decay=1.0)
        model = joint.Joint(Unroll(drafter, objective, source.head().to(dtype)), source, 0.3).to(tiny.DEVICE)
        value = model(samples).loss
        value.backward()
        results.append([value, *(each.grad for each in model.parameters())])
        heads.append([model.target.lm_head.weight.grad])
    assert max(errors(*heads)) < 0.006
    assert max(errors(*results)) < 0.03
