import json
from dataclasses import replace

import forked
import pytest
import tiny
import torch
import torch.nn.functional as F
import zoo
from forked import launch, needs_deepspeed, stopping, succeed, tensors
from transformers import AutoModelForCausalLM, AutoTokenizer

from foredraft import stages
from foredraft.data.corpus import Corpus, Sample
from foredraft.inference.messages import Request
from foredraft.inference.settings import EvalSettings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.settings import DrafterSettings
from foredraft.train.joint import Joint
from foredraft.train.objective.depth_weights import make_objective
from foredraft.train.objective.unroll import Unroll
from foredraft.train.settings import ObjectiveSettings

SAMPLES = [Sample([2, 7, 9, 3], [11, 12, 8, 20, 1]), Sample([2, 30, 3], [6, 6, 14])]


def jointly(source, out, prompts, **train):
    train = {"joint": True, "steps": 4, "batch_tokens": 128, "target_learning_rate": 1e-3} | train
    config = tiny.config(source, out, prompts, **train)
    config.data.temperature = 1.0  # a tied toy would only repeat itself
    return replace(config, drafter=DrafterSettings(kind="mtp", vocabulary=None))


def shallow(folder, tied):
    return tiny.make_target(
        folder, num_hidden_layers=2, tie_word_embeddings=tied, initializer_range=0.008 if tied else 0.08
    )


def pair(source, weight):
    drafter = tiny.make_drafter(source, kind="mtp")
    unroll = Unroll(drafter, make_objective(ObjectiveSettings(name="sync", steps=2), 3), source.head().clone())
    return Joint(unroll, source, weight).to(tiny.DEVICE)


def gradients(model, loss):
    loss.backward()
    by_name = {name: each.grad for name, each in model.named_parameters()}
    model.zero_grad()
    return by_name


def next_token_loss(model, samples):
    loss = 0
    for prompt, answer in samples:
        text = torch.tensor(prompt + answer, device=model.device)
        logits = model(text[None]).logits[0, len(prompt) - 1 : -1]
        loss = loss + F.cross_entropy(logits, text[len(prompt) :], reduction="sum")
    return loss


@pytest.mark.parametrize("family", ["granite", "lfm2", "glm_moe_dsa"])
def test_the_targets_loss_is_its_own_in_any_family(tmp_path, family):
    source, model = zoo.make(tmp_path, family)
    torch.testing.assert_close(pair(source, 0.3)(SAMPLES).target_loss, next_token_loss(model, SAMPLES))


def test_without_the_mtp_loss_the_target_learns_as_in_transformers(source):
    joint, plain = pair(source, 0.0), tiny.reference(source)
    loss = next_token_loss(plain, SAMPLES)
    sums = joint(SAMPLES)
    torch.testing.assert_close(sums.target_loss, loss)
    torch.testing.assert_close(gradients(joint.target, sums.loss), gradients(plain, loss), atol=1e-4, rtol=1e-4)


def test_the_mtp_loss_reaches_all_of_the_target_in_proportion_to_its_weight(source):
    none, some, more = (gradients(each.target, each(SAMPLES).loss) for each in (pair(source, w) for w in (0, 1, 3)))
    for name, gradient in none.items():
        assert (some[name] - gradient).abs().max() > 1e-4, name
        torch.testing.assert_close(more[name] - gradient, 3 * (some[name] - gradient), atol=1e-3, rtol=1e-3)


def test_a_grown_run_keeps_its_earlier_pair(prompts, tmp_path):
    source, out = shallow(tmp_path / "old", tied=False), tmp_path / "run"
    stages.train(jointly(source, out, prompts, steps=1))
    first = (out / "target/model.safetensors").read_bytes()
    stages.train(jointly(source, out, prompts, steps=2))
    assert (out / "earlier/1/target/model.safetensors").read_bytes() == first
    assert (out / "target/model.safetensors").read_bytes() != first
    assert not Checkpoint(str(out / "earlier/1/drafter"), str(out / "earlier/1/target")).target_changed


@pytest.mark.parametrize("tied", [False, True])
def test_a_run_saves_a_new_target_that_its_drafter_names(prompts, tmp_path, tied):
    source = shallow(tmp_path / "old", tied=tied)
    before, out = tensors(tmp_path), tmp_path / "run"
    config = jointly(source, out, prompts, steps=10, dtype="bfloat16")
    config.eval = EvalSettings(path=prompts, limit=2, modes=["ar", "sd"])
    outcome = stages.run(config)
    torch.testing.assert_close(tensors(tmp_path), before, atol=0, rtol=0)

    checkpoint = Checkpoint(str(outcome.checkpoint))
    assert checkpoint.target.name == outcome.results["target"] == str(out / "target")
    assert checkpoint.profile and checkpoint.figures["step"] == 10
    assert Checkpoint(str(outcome.checkpoint), source.name).target_changed
    old, new = tiny.reference(source).cpu(), AutoModelForCausalLM.from_pretrained(out / "target")
    assert not any(torch.equal(*both) for both in zip(old.parameters(), new.parameters(), strict=True))
    corpus = Corpus.open(out / "data")
    trained_on = [corpus[index] for index in corpus.split(64)[0]]
    assert next_token_loss(new, trained_on) < next_token_loss(old, trained_on)

    tokenizer = AutoTokenizer.from_pretrained(out / "target")
    for row in map(json.loads, (out / "generations.jsonl").read_text().splitlines()):
        turn = [{"role": "user", "content": row["prompt"]}]
        request = Request(tokenizer.apply_chat_template(turn, add_generation_prompt=True)["input_ids"], 24, {1})
        assert row["token_ids"] == tiny.generated(new.to(tiny.DEVICE), request)


@forked.on_cpu
@pytest.mark.parametrize("strategy", ["ddp", "fsdp", pytest.param("zero2", marks=needs_deepspeed)])
def test_two_ranks_that_stop_and_go_on_match_one_process(prompts, tmp_path, strategy):
    source = shallow(tmp_path / "old", tied=strategy == "fsdp")
    stages.train(jointly(source, tmp_path / "one", prompts, accumulation=2, optimizer="adamw"))
    config = jointly(source, tmp_path / "two", prompts, strategy=strategy, optimizer="adamw")
    ended = launch(2, stopping, config, 2)
    assert [each.status for each in ended] == [143, 143], ended
    succeed(2, stages.train, config)
    torch.testing.assert_close(tensors(tmp_path / "two"), tensors(tmp_path / "one"), **forked.CLOSE)


def test_what_cannot_be_trained_jointly_is_refused_before_any_work(source, prompts, tmp_path):
    config = jointly(source, tmp_path, prompts)
    with pytest.raises(ForedraftError, match="unless drafter=mtp"):
        stages.train(replace(config, drafter=DrafterSettings()))
    with pytest.raises(ForedraftError, match=r"drafter\.vocabulary=8 must be null"):
        stages.train(replace(config, drafter=DrafterSettings(kind="mtp", vocabulary=8)))
    tiny.make_target(tmp_path / "target")
    with pytest.raises(ForedraftError, match="target holds files that this run did not write"):
        stages.train(config)
    assert [path.name for path in tmp_path.iterdir()] == ["target"]
