"""The penalties of a target's generation config count for every token, whatever drafts it."""

import json
import shutil
from collections import Counter
from dataclasses import replace
from random import Random

import pytest
import tiny
import torch
from test_decoding import KINDS, random_settings

from foredraft import stages
from foredraft.data.corpus import Corpus
from foredraft.inference.engine import Engine, make_request
from foredraft.inference.loop import finished
from foredraft.inference.messages import Answer, Draft, Penalties, Request, node_paths, padded, tree_masks
from foredraft.inference.penalties import penalize
from foredraft.inference.replay import record, replay
from foredraft.inference.settings import DecodeSettings
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source

ALL_THREE = Penalties(1.2, 0.4, 0.3)
MIXED = [ALL_THREE, Penalties(0.8), Penalties(presence_penalty=1.5), Penalties(frequency_penalty=-0.2), Penalties()]


@pytest.fixture(scope="module")
def penalized(source, tmp_path_factory):
    """The shared target, with a repetition penalty."""
    folder = shutil.copytree(source.name, tmp_path_factory.mktemp("penalized") / "target")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 1, "repetition_penalty": 1.3}))
    return Source(str(folder))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_node_is_penalized_for_its_own_path(dtype):
    random, answers, drafts = Random(0), [], []
    for penalties in MIXED * 2:
        prompt, tokens, drafted = (random.choices(range(9), k=random.randint(least, 6)) for least in (1, 0, 0))
        answers.append(Answer(0, Request(prompt, 9, penalties=penalties), tokens))
        drafts.append(Draft(drafted, [random.randint(0, node) for node in range(len(drafted))]))
    drafts = padded(drafts)
    tree_mask = tree_masks(drafts, tiny.DEVICE)
    logits = torch.randn(*tree_mask.shape[:2], 12, generator=torch.Generator().manual_seed(0)).to(tiny.DEVICE, dtype)
    found = penalize(logits.clone(), answers, drafts, tree_mask)
    for row, (answer, draft) in enumerate(zip(answers, drafts, strict=True)):
        for node, path in enumerate(node_paths(draft)):
            expected = tiny.penalized(logits[row, node], answer.request, answer.tokens + path)
            torch.testing.assert_close(found[row, node], expected)


def test_greedy_tokens_equal_transformers_in_every_mode(source, penalized, checkpoints):
    batch = [make_request(penalized, each.prompt, 24, 0, "a prompt") for each in tiny.requests(4)]
    model, plain = tiny.reference(penalized), tiny.reference(source)
    expected = [tiny.generated(model, request) for request in batch]
    assert expected != [tiny.generated(plain, request) for request in batch]
    settings = DecodeSettings("ssd", 3, dtype="float32", fallback="redraft", batch_size=3)
    with Engine(checkpoints["eagle3"], settings, TargetSettings(name=penalized.name, compile=False)) as engine:
        for mode in "ar", "sd", "ssd":
            answers = finished(engine.run(batch, replace(settings, mode=mode)))
            assert [answer.tokens for answer in answers] == expected
            assert mode == "ar" or any(each.accepted > 1 for answer in answers for each in answer.rounds)


def test_the_data_stage_writes_the_penalized_answers(penalized, tmp_path):
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", tiny.texts(6))
    corpus, model = Corpus.open(stages.data(tiny.config(penalized, tmp_path, prompts))), tiny.reference(penalized)
    assert len(corpus) > 3
    for prompt, answer in (corpus[index] for index in range(len(corpus))):
        assert answer == tiny.generated(model, Request(prompt, 24, penalized.stop_tokens))


@pytest.mark.parametrize("seed", range(9))
def test_no_draft_or_neighbour_changes_a_penalized_answer(verifier, speculators, seed):
    settings, speculator = random_settings(Random(seed)), speculators[KINDS[seed % 3]]
    batch = [replace(request, penalties=own) for request, own in zip(tiny.requests(5, seed), MIXED, strict=True)]
    answers = tiny.run(verifier, speculator, batch, settings)
    recordings = [record(verifier, a.request.prompt, a.tokens, a.request.seed) for a in answers]
    assert [a.rounds for a in replay(recordings, speculator, settings)] == [a.rounds for a in answers]
    alone = tiny.run(verifier, None, batch, replace(settings, mode="ar", batch_size=1))
    assert [a.tokens for a in answers] == [a.tokens for a in alone]


def test_presence_and_frequency_equal_a_plain_reference(source, verifier, speculators):
    batch = [replace(request, penalties=own) for request, own in zip(tiny.requests(5, 1), MIXED, strict=True)]
    model, settings = tiny.reference(source), DecodeSettings("sd", 3, width=3, batch_size=3)
    answers = tiny.run(verifier, speculators["eagle3"], batch, settings)
    assert max(count for answer in answers for count in Counter(answer.tokens).values()) > 2
    for answer in answers:
        request, tokens = answer.request, answer.tokens
        with torch.no_grad():
            logits = model(torch.tensor([request.prompt + tokens[:-1]], device=tiny.DEVICE)).logits[0, -len(tokens) :]
        assert tokens == [int(tiny.penalized(row, request, tokens[:at]).argmax()) for at, row in enumerate(logits)]


def test_without_penalties_none_are_worked_out(source, verifier, monkeypatch):
    monkeypatch.setattr("foredraft.inference.verifier.penalize", None)
    (answer,) = tiny.run(verifier, None, [make_request(source, [2, 7, 3], 3, 0, "a prompt")], DecodeSettings("ar"))
    assert answer.done
