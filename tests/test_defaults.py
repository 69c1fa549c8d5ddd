"""Defaults follow the target, unless the user or stored work says otherwise."""

import json
import logging
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from transformers import AutoConfig, LlamaConfig

from foredraft import cli, commands, stages
from foredraft.conf import defaults
from foredraft.conf.defaults import follow_target
from foredraft.conf.schema import Config
from foredraft.data.answers import local
from foredraft.data.corpus import Corpus
from foredraft.data.settings import DataSettings, Part
from foredraft.data.shards import answer_seed
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings
from foredraft.models.chat.prompts import user_turn_ends
from foredraft.models.chat.template import thinks
from foredraft.models.common.stamps import read_stamp
from foredraft.models.drafter import drafter_settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.settings import DrafterSettings, TargetSettings
from foredraft.models.source import Source
from foredraft.pipeline import Pipeline
from foredraft.train.settings import TrainSettings

SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
SMOLLM2, LLAMA_1B, LLAMA_8B = (576, 1536, 30, 9, 3), (2048, 8192, 16, 32, 8), (4096, 14336, 32, 32, 8)
CARD = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "top_k": 5}
THINKING = tiny.TEMPLATE + "{{ '<think></think>' if enable_thinking is false }}"


def config_only(folder, sizes, family="llama", **changes):
    AutoConfig.for_model(family, **dict(zip(SIZES, sizes, strict=True)), **changes).save_pretrained(folder)
    return Source(str(folder))


def followed(source, config=None, **sections):
    nowhere = Path(source.name) / "nowhere"
    return follow_target(config or Config(**sections), source, nowhere, nowhere)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return config_only(tmp_path_factory.mktemp("large"), LLAMA_8B)


@pytest.fixture(scope="module")
def reasoner(source, tmp_path_factory):
    folder = Path(shutil.copytree(source.name, tmp_path_factory.mktemp("reasoner"), dirs_exist_ok=True))
    (folder / "chat_template.jinja").write_text(THINKING)
    (folder / "generation_config.json").write_text(json.dumps(CARD | {"eos_token_id": 1}))
    return Source(str(folder))


def test_the_quick_start_keeps_its_values_and_larger_targets_get_more(tmp_path, large, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("foredraft"), "propagate", True)
    caplog.set_level(logging.INFO, "foredraft")
    small = followed(config_only(tmp_path, SMOLLM2))
    assert small == Config(drafter=drafter_settings(), data=DataSettings(max_new_tokens=128))
    assert small.train.head is False and not caplog.text
    medium, big = followed(config_only(tmp_path, LLAMA_1B)), followed(large)
    assert [each.data.max_new_tokens for each in (small, medium, big)] == [128, 512, 1024]
    assert [each.train.peak_rate for each in (small, medium, big)] == [6e-3, 2e-3, 1e-3]
    assert (big.drafter.layers, big.drafter.vocabulary, big.train.head) == (2, 32000, True)
    assert "drafter.layers=2" in caplog.text and "train.head=true" in caplog.text


@pytest.mark.parametrize(
    ("line", "sections"),
    [
        ("", {}),
        ("drafter=mtp", {"drafter": drafter_settings("mtp")}),
        ("preset=llama-3.1-8b train.epochs=auto", {}),
        (
            "drafter.layers=1 drafter.vocabulary=null train.epochs=3 train.head=false data.states_gb=4",
            {
                "drafter": DrafterSettings(layers=1, vocabulary=None),
                "train": TrainSettings(epochs=3, head=False),
                "data": DataSettings(states_gb=4),
            },
        ),
    ],
)
def test_the_command_gives_what_python_does_and_a_given_value_wins(large, monkeypatch, line, sections):
    configs = []
    monkeypatch.setattr(commands, "train", configs.append)
    monkeypatch.setattr("sys.argv", ["foredraft", "train", *line.split(), f"target.name={large.name}"])
    cli.main()
    typed = followed(large, configs[0])
    built = followed(large, target=TargetSettings(large.name), **sections)
    assert typed == built
    if "train" in sections:
        assert (typed.drafter.layers, typed.drafter.vocabulary, typed.data.states_gb) == (1, None, 4)
        assert (typed.train.epochs, typed.train.head, typed.train.batch_tokens) == (3, False, 8192)


def test_a_default_gives_way_to_the_runtime(large):
    drafter = followed(large, format="llama.cpp").drafter
    assert (drafter.layers, drafter.vocabulary) == (1, 32000)


@pytest.mark.parametrize(
    ("family", "sizes", "changes", "expected"),
    [
        ("llama", (4096, 14336, 8, 32, 8), {}, {}),
        ("deepseek_v3", (7168, 18432, 8, 128, 128), {}, {"kv_heads": 8}),
        ("gemma3_text", (2560, 10240, 8, 8, 4), {"head_dim": 256}, {"heads": 16, "head_dim": 128}),
        ("granitemoe", (1024, 512, 8, 16, 8), {}, {"mlp": 3072}),
        ("glm4_moe", (5120, 12288, 8, 96, 8), {"head_dim": 128}, {"heads": 32}),
    ],
)
def test_the_drafter_gets_sizes_of_its_own_only_where_it_needs_them(tmp_path, family, sizes, changes, expected):
    source = config_only(tmp_path, sizes, family, **changes)
    drafter = followed(source).drafter
    own = {key: getattr(drafter, key) for key in ("mlp", "heads", "kv_heads", "head_dim") if getattr(drafter, key)}
    assert own == expected
    layer = drafter.sizes_on(source)
    LlamaConfig(hidden_size=layer.hidden, num_attention_heads=layer.heads, head_dim=layer.head_dim)  # as vLLM reads it


def test_a_shallow_target_gets_taps_that_are_stored(tmp_path, prompts):
    shallow = tiny.make_target(tmp_path / "target", num_hidden_layers=4)
    assert Checkpoint(str(stages.train(tiny.config(shallow, tmp_path, prompts, steps=1)))).settings.taps == [1, 2, 3]


def test_a_stored_run_goes_on_with_the_values_that_it_began_with(source, tmp_path, monkeypatch):
    for module in "foredraft.data.prompts.mixing", "foredraft.conf.defaults":
        monkeypatch.setattr(f"{module}.OWN_PROMPTS", 6)
    monkeypatch.setattr("foredraft.data.settings.NEW_TOKENS", 8)
    config = Config(out=str(tmp_path), target=TargetSettings(source.name), train=TrainSettings(epochs=1))
    stages.train(config)
    stages.train(replace(config, train=TrainSettings(epochs=2)))
    monkeypatch.setattr(defaults, "LARGE_FROM", 0)
    config = replace(config, train=TrainSettings())
    assert Pipeline(config).train_stage().finished()
    assert Pipeline(replace(config, out=str(tmp_path / "new"))).config.data.max_new_tokens == 1024
    with pytest.raises(ForedraftError, match=r"train\.learning_rate=0\.006, not 0\.001"):
        Pipeline(replace(config, train=TrainSettings(scratch_learning_rate=1e-3))).train_stage()


def test_no_default_cuts_a_files_answers(source, tmp_path, monkeypatch):
    monkeypatch.setitem(defaults.LARGE, "data.max_new_tokens", 4)
    rows = [{"prompt": text, "response": "abcdefgh"} for text in tiny.texts(4)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    data = DataSettings(mix=[Part(str(tmp_path / "rows.json"), answers="file"), Part()])
    config = Config(out=str(tmp_path / "out"), defaults_for="large", target=TargetSettings(source.name), data=data)
    lengths = sorted(Corpus.open(stages.data(config)).answer_lengths.tolist())
    assert lengths[-4:] == [9] * 4 and lengths[-5] <= 4
    assert Pipeline(replace(config, defaults_for="auto")).dataset.new_tokens == 4


def test_a_reasoning_target_answers_as_its_card_says_and_is_replayed_so(reasoner, verifier, prompts, tmp_path):
    assert followed(reasoner).data.max_new_tokens == 8192
    config = tiny.config(reasoner, tmp_path, prompts)
    corpus = Corpus.open(stages.data(config))
    card = DecodeSettings("ar", temperature=0.6, top_p=0.9, top_k=5)
    samples = [corpus[index] for index in range(len(corpus))]
    requests = [Request(prompt, 24, reasoner.stop_tokens, answer_seed(0, prompt)) for prompt, _ in samples]
    again = tiny.run(verifier, None, requests, replace(card, batch_size=32))
    assert [answer.tokens for answer in again] == [answer for _, answer in samples]
    for each in config, replace(config, data=DataSettings(path=str(tmp_path / "data"))):
        assert Pipeline(each).train_stage().decoding == replace(card, mode="auto", k=5)
    with pytest.raises(ForedraftError, match=r"data\.top_p=0\.9, not 1"):
        stages.data(replace(config, data=replace(config.data, top_p=1.0)))


def test_with_thinking_off_answers_are_greedy_and_short(reasoner, prompts, tmp_path):
    target = TargetSettings(reasoner.name, template={"enable_thinking": False})
    data = Pipeline(Config(out=str(tmp_path), target=target, data=DataSettings(path=prompts))).config.data
    assert (data.temperature, data.max_new_tokens) == (0, 128)


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_answers_of_release_0_4_are_not_held_to_the_card(reasoner, prompts, tmp_path, temperature):
    config = tiny.config(reasoner, tmp_path, prompts)
    stages.data(replace(config, data=replace(config.data, limit=4, temperature=temperature, top_k=0, top_p=1.0)))
    stamp = {key: value for key, value in read_stamp(tmp_path / "data").items() if ".top_" not in key}
    (tmp_path / "data/settings.json").write_text(json.dumps(stamp))
    pipeline = Pipeline(replace(config, data=replace(config.data, limit=4)))
    assert pipeline.data.finished() and pipeline.dataset.replay_sampling == DecodeSettings(temperature=temperature)


def test_long_answers_share_rows_and_stay_the_same(verifier, monkeypatch):
    requests = [replace(request, max_new_tokens=20) for request in tiny.requests(8, stops=frozenset([1, 7]))]
    sampling = DecodeSettings("ar", temperature=1.0)
    together = dict(local.LocalTarget(verifier, 8).complete(requests, sampling))
    monkeypatch.setattr(local, "SLOTS_PER_ROW", 12)
    target = local.LocalTarget(verifier, 8)
    batch, rows = next(target._batches(requests))
    assert len(batch) > rows and dict(target.complete(requests, sampling)) == together


def test_a_users_turn_may_end_in_a_token_that_ends_no_answer(source):
    source = Source(source.name)
    assert user_turn_ends(source) == {1} and not thinks(source)
    source.tokenizer.chat_template = "{% for m in messages %}<user>{{ m.content }}{% endfor %}<bot>"
    assert user_turn_ends(source) == {1, 3}
