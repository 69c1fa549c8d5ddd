"""Medusa against its plain definition, and what holds for any drafter."""

from dataclasses import replace
from functools import partial
from random import Random

import pytest
import tiny
import torch
import torch.nn.functional as F

from foredraft import stages
from foredraft.data.corpus import Sample
from foredraft.data.packing import pack
from foredraft.inference.evaluation import metrics
from foredraft.inference.messages import Request
from foredraft.inference.runtime.loading import load_drafter
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.models.drafter import drafter_class, drafter_settings
from foredraft.models.drafters.eagle3 import Eagle3
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.train.objective import depth_weights
from foredraft.train.objective.unroll import Unroll
from foredraft.train.settings import ObjectiveSettings


def random_medusa(source, **settings):
    torch.manual_seed(0)
    drafter = drafter_class("medusa")(drafter_settings("medusa", **settings), source, torch.arange(32))
    for name, parameter in drafter.named_parameters():
        if name.startswith(("blocks", "bonus")):
            parameter.data.normal_(std=0.15)
    drafter.profile = tiny.PROFILE
    return drafter.to(tiny.DEVICE)


def heads(drafter, state, count):
    """Each head's output for one state, by vLLM's definition. The last head stands for those beyond."""
    outputs, state = [], state.clone()
    for head in range(count):
        x = state
        for layer in drafter.blocks[min(head, drafter.settings.heads - 1)].layers:
            x = x + F.silu(layer.weight @ x + layer.bias)
        outputs.append(x)
    return torch.stack(outputs)


def after_bonus(drafter, outputs, token):
    """`outputs` are those of the heads still to come."""
    queue = outputs[: drafter.settings.heads].flatten()
    forked = drafter.fork(torch.tensor(token, device=tiny.DEVICE), queue).view(drafter.settings.heads, -1)
    return torch.cat([forked, forked[-1:].expand(len(outputs), -1)])


@pytest.mark.parametrize("settings", [{}, {"heads": 2, "layers": 2}, {"heads": 7, "bonus": False}], ids=str)
@pytest.mark.parametrize("mode", ["sd", "ssd"])
def test_medusa_drafts_from_the_anchor_and_on_a_hit_from_later_heads(source, verifier, mode, settings):
    drafter, request = random_medusa(source, **settings), Request([2, 7, 8, 9, 3], 60)
    decoding = DecodeSettings(mode=mode, k=3, budget=24, glue="fresh", fallback="redraft", copy=False)
    (answer,) = tiny.run(verifier, LocalSpeculator(drafter), [request], decoding)
    text, length, anchor = request.prompt + answer.tokens, len(request.prompt) + 1, None
    states = verifier.features(text)[0]
    for each in answer.rounds:
        if each.hit:
            outputs = after_bonus(drafter, heads(drafter, states[anchor], 12)[each.depth :], text[length - 1])
        else:
            outputs = heads(drafter, states[length - 2], 3)
        assert each.draft == drafter.head(outputs[:3]).argmax(-1).tolist()
        anchor, length = length - 2, length + each.accepted + 1
    assert mode == "sd" or 0.1 < metrics.hit_rate([answer]) < 0.95


def test_medusa_learns_from_the_rows_that_it_drafts_with(source, verifier):
    drafter, (prompt, answer) = random_medusa(source, heads=3), Sample([2, 5, 6], list(range(7, 21)))
    verifier.configure(DecodeSettings(), drafter.taps)
    text, head = prompt + answer, source.head().to(tiny.DEVICE)
    states, taps = verifier.features(text[:-1])
    unroll = Unroll(drafter, partial(depth_weights.sync, steps=4, decay=1.0), head).to(tiny.DEVICE)
    expected = 0
    for anchor in range(len(prompt) - 1, len(text) - 2):
        outputs = heads(drafter, states[anchor], 8)
        for row in range(anchor + 1, min(anchor + 5, len(text) - 1)):
            logits, p, outputs = drafter.head(outputs[0]), (head @ states[row]).softmax(-1), outputs[1:]
            expected += F.cross_entropy(logits, p)
            if logits.argmax() != p.argmax():
                outputs = after_bonus(drafter, outputs, text[row + 1])
    torch.testing.assert_close(unroll(pack([Sample(prompt, answer)], [(states, taps)])).loss, expected)


@pytest.fixture(scope="module", params=["ssd", "sync"])
def trained(request, source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("medusa")
    config = tiny.config(source, folder, tiny.write_prompts(folder / "prompts.jsonl", tiny.texts(96)), steps=30)
    config = replace(config, drafter=drafter_settings("medusa", heads=4), objective=ObjectiveSettings(request.param))
    return LocalSpeculator(load_drafter(Checkpoint(stages.train(config)), "float32", tiny.DEVICE, compile=False))


@pytest.mark.parametrize("mode", ["sd", "ssd"])
@pytest.mark.parametrize("shape", [{}, {"k": 3, "width": 3, "nodes": 8}, {"temperature": 0.7}], ids=str)
def test_a_trained_medusa_is_accepted_and_changes_no_answer(verifier, trained, mode, shape):
    batch, settings, random = tiny.requests(8), DecodeSettings(mode=mode, batch_size=3, **shape), Random(0)
    answers = tiny.run(verifier, trained, batch, settings, patience=lambda: random.randrange(8))
    plain = tiny.run(verifier, None, batch, replace(settings, mode="ar"))
    assert [each.tokens for each in answers] == [each.tokens for each in plain]
    assert metrics.tokens_per_round(answers) > 1.1


@pytest.mark.parametrize("setting", [{"heads": 0}, {"taps": [2]}, {"norm_output": False}, {"native": True}], ids=str)
def test_medusa_refuses_what_it_cannot_do(setting):
    with pytest.raises(ForedraftError, match=f"drafter.{next(iter(setting))}="):
        drafter_settings("medusa", **setting)


def test_a_parameter_outside_any_submodule_is_validated_in_bfloat16(source, prompts, tmp_path, monkeypatch):
    build, read, seen = Eagle3.__init__, Eagle3.read, set()

    def with_offset(drafter, *arguments):
        build(drafter, *arguments)
        drafter.offset = torch.nn.Parameter(torch.zeros(source.sizes.hidden))

    def shifted(drafter, taps):
        seen.add((drafter.offset.requires_grad, drafter.offset.dtype))
        return read(drafter, taps) + drafter.offset

    monkeypatch.setattr(Eagle3, "__init__", with_offset)
    monkeypatch.setattr(Eagle3, "read", shifted)
    config = tiny.config(source, tmp_path, prompts, steps=1)
    config.train.dtype = "bfloat16"
    stages.train(config)
    assert seen == {(True, torch.float32), (False, torch.bfloat16)}
