"""The file's own answers, conversations of many turns, and mixes."""

import json
from collections import Counter
from dataclasses import replace

import pytest
import tiny
import torch

from foredraft import stages
from foredraft.data.corpus import Corpus, shard_path
from foredraft.data.packing import pack
from foredraft.data.prompts.mixing import Mix, encode_turns
from foredraft.data.settings import DataSettings, Part
from foredraft.data.stage import DataStage
from foredraft.inference.messages import Request
from foredraft.models.chat.prompts import encode_prompt, encode_rendered, render_prompt
from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source


def chat(*texts, **last):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    return [*messages[:-1], messages[-1] | last]


def write(path, *conversations):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    return str(path)


def with_template(source, template):
    changed = Source(source.name)
    changed.tokenizer.chat_template = template
    return changed


def turns(source, path, dropped=None, **settings):
    mix = Mix(source, DataSettings(path=path, answers="file", **settings))
    encoded = encode_turns(source, list(mix.texts(Counter() if dropped is None else dropped)))
    return [tuple(map(source.tokenizer.decode, turn[:2])) for turn in encoded]


def configure(source, out, **data):
    config = tiny.config(source, out, None, steps=2)
    return replace(config, data=replace(config.data, **data))


def test_every_turn_is_supervised_without_the_targets_weights(source, tmp_path):
    rows = chat("a", "bc", "d", "e<bot>fg"), chat("h", "i" * 30, "j"), chat("k", ""), chat("l", "m<end>n")
    path = write(tmp_path / "a.jsonl", *rows)
    plan = DataStage(source, configure(source, tmp_path, path=path, answers="file").data, 0, tmp_path)
    plan.write_shards(lambda: pytest.fail("the target was loaded"))
    plan.finish()
    corpus = Corpus.open(tmp_path)
    assert [tuple(map(source.tokenizer.decode, corpus[index])) for index in range(len(corpus))] == [
        ("<user>a<end><bot>", "bc<end>"),
        ("<user>a<end><bot>bc<end><user>d<end><bot>", "e<bot>fg<end>"),
        ("<user>h<end><bot>", "i" * 24),
    ]
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["cut"] == {"the answer reached its length limit": 1}
    assert summary["dropped"] == {
        "no answer in the file": 1,
        "the answer leaves nothing to draft": 1,
        "the answer holds a stop token": 1,
    }
    packed = pack([corpus[0]], [(torch.zeros(6, 1), torch.arange(6)[:, None])])
    first = packed.anchors[0]
    assert (packed.taps[first], packed.tokens[first], packed.labels[packed.anchors].tolist()) == (3, 6, [7, 1])


USER = "{% for m in messages %}{% if m.role != 'assistant' %}<user>{{ m.content }}<end>{% else %}<bot>"
OPEN = "{% endif %}{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
REASONS = "{% if loop.last and m.reasoning_content %}{{ m.reasoning_content }}<think>{% endif %}"
CALLS = "{% for c in m.tool_calls %} {{ c.function.name }} {{ c.function.arguments.city }}{% endfor %}"
TEMPLATES = {
    "drops earlier reasoning": (USER + REASONS + "{{ m.content }}<end>" + OPEN, "<bot>", "why<think>d<end>"),
    "goes on past the stop": (USER + "{{ m.content }}<end>{{ ' x' if loop.last }}" + OPEN, "<bot>", "d<end>"),
    "always opens a turn": (USER + "{{ m.content }}<end>{% endif %}{% endfor %}<bot>", "<bot>", "d<end>"),
    "ends with no stop token": (USER + "{{ m.content }}<unk>{{ ' ' if loop.last }}" + OPEN, "<bot>", "d<unk>"),
    "opens with words of its own": (USER + "{{ m.content }}<end>" + OPEN.replace("<bot>", "<bot>so "), "so ", "d<end>"),
    "moves the system prompt": ("{{ 's' if add_generation_prompt }}" + tiny.TEMPLATE, "<bot>", "d<end>"),
    "none": (None, "c", "<unk>d<end>"),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_answer_follows_the_prompt_that_is_served(source, tmp_path, name):
    template, opening, answer = TEMPLATES[name]
    source = with_template(source, template)
    messages = chat("a", "b", "c", "d", reasoning_content="why")
    messages[1]["reasoning_content"] = "old"
    path = write(tmp_path / "a.jsonl", messages)
    served = source.tokenizer.decode(encode_prompt(source, messages[:3]))
    assert served.endswith(opening) and "old" not in served
    assert turns(source, path)[1:] == turns(source, path, turns="last") == [(served, answer)]


@pytest.mark.parametrize("answer", [{"content": "<think>\nwhy\n</think>\n\nb"}, {"reasoning_content": "why"}])
def test_reasoning_that_only_the_prompt_opens_is_kept(source, tmp_path, answer):
    template = USER + "{{ m.content.split('</think>')[-1] }}<end>" + OPEN.replace("<bot>", "<bot><think>")
    source, path = with_template(source, template), write(tmp_path / "a.jsonl", chat("a", "b", **answer))
    expected = source.tokenizer.decode(source.tokenizer.encode("why\n</think>\n\nb<end>"))
    assert turns(source, path) == [("<user>a<end><bot><think>", expected)]


@pytest.mark.parametrize("lead", ["", "{{ 's' if add_generation_prompt }}"])
def test_a_tool_call_is_supervised_and_its_result_is_not(source, tmp_path, lead):
    call = {"function": {"name": "weather", "arguments": '{"city": "rome"}'}}
    messages = [*chat("a", None, tool_calls=[call]), {"role": "tool", "content": "sun"}, chat("", "warm")[1]]
    source = with_template(source, lead + USER + "{{ m.content }}" + CALLS + "<end>" + OPEN)
    first, second = turns(source, write(tmp_path / "a.jsonl", messages))
    assert (first[1], second[1]) == (" weather rome<end>", "warm<end>")
    assert second[0].endswith(" weather rome<end><user>sun<end><bot>")
    dropped = Counter()
    assert len(turns(with_template(source, tiny.TEMPLATE), str(tmp_path / "a.jsonl"), dropped)) == 1
    assert dropped == {"the chat template leaves out the tool call": 1}


def test_a_rows_tools_replace_those_of_the_templates_arguments(source):
    source = with_template(source, "{{ tools[0].name }}")
    source.template = {"tools": [{"name": "usual"}]}
    assert [render_prompt(source, chat("a"), tools) for tools in (None, [{"name": "own"}])] == ["usual", "own"]


def test_turns_past_the_context_are_counted(source, tmp_path):
    path, dropped = write(tmp_path / "a.jsonl", chat(*["a" * 98] * 4000)), Counter()
    assert len(turns(source, path, dropped)) == 3
    assert dropped == {"a later turn lies past the target's context": 1997}


def test_the_target_answers_every_turn_after_the_files_earlier_ones(source, tmp_path):
    path = write(tmp_path / "a.jsonl", chat("a", "b", "c", "d"), chat("", "hello", "e", "f", "g")[1:])
    corpus = Corpus.open(stages.data(configure(source, tmp_path, path=path, turns="all")))
    samples, model = [corpus[index] for index in range(len(corpus))], tiny.reference(source)
    assert sorted(source.tokenizer.decode(prompt).replace("<end>", "") for prompt, _ in samples) == [
        "<bot>hello<user>e<bot>",
        "<bot>hello<user>e<bot>f<user>g<bot>",
        "<user>a<bot>",
        "<user>a<bot>b<user>c<bot>",
    ]
    assert all(answer == tiny.generated(model, Request(prompt, 24, source.stop_tokens)) for prompt, answer in samples)


def test_a_conversation_is_on_one_side_of_the_split(source, tmp_path):
    rows = [chat(text, *["ab"] * (1 + 2 * (index % 4))) for index, text in enumerate(tiny.texts(60))]
    config = configure(source, tmp_path, path=write(tmp_path / "a.jsonl", *rows), answers="file", batch_size=7)
    assert (stages.train(config) / "model.safetensors").exists()
    corpus = Corpus.open(tmp_path / "data")
    for size in range(1, 20):
        sides = [[corpus[index].prompt for index in side] for side in corpus.split(size, test=size // 2)]
        training, validation, test = ({tuple(prompt[: prompt.index(1)]) for prompt in side} for side in sides)
        assert validation and not training & validation and len(sides[1]) <= size
        assert not test & (training | validation) and (size > 1) <= len(sides[2]) <= size // 2
        assert sum(map(len, sides)) == 150


def test_one_conversation_is_too_few(source, tmp_path):
    config = configure(source, tmp_path, path=write(tmp_path / "a.jsonl", chat("a", "bb", "c", "dd")), answers="file")
    with pytest.raises(ForedraftError, match="gave 1 usable"):
        stages.data(config)
    config.data.path = tiny.write_prompts(tmp_path / "b.jsonl", ["a", "b"])
    with pytest.raises(ForedraftError, match=r"b\.jsonl gave 0 usable.*2 \(no answer in the file"):
        stages.data(config)


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_prompts_get_the_same_tokens_in_a_batch(source, template):
    source, chats = with_template(source, template), [chat(text) for text in tiny.texts(9)]
    source.tokenizer.backend_tokenizer.enable_truncation(4)
    batch = encode_rendered(source, [render_prompt(source, messages, None) for messages in chats])
    assert batch == [encode_prompt(source, messages) for messages in chats]


@pytest.fixture
def parts(tmp_path):
    asked = tiny.write_prompts(tmp_path / "asked.jsonl", [f"xx {text}" for text in tiny.texts(30)])
    kept = write(tmp_path / "kept.jsonl", *(chat(f"yy {text}", "fine") for text in tiny.texts(6)))
    return [Part(asked, 3), Part(None, 2), Part(kept, 1, answers="file")]


@pytest.mark.parametrize(("limit", "rows"), [(12, [6, 4, 2]), (None, [18, 12, 6]), (999, [18, 12, 6])])
def test_a_mix_keeps_its_shares_and_ends_with_its_shortest_source(source, parts, limit, rows):
    mix = Mix(source, DataSettings(mix=parts, limit=limit))
    starts = Counter(text.prompt.removeprefix("<user>")[:2] for text in mix.texts(Counter()))
    assert [starts["xx"], mix.own_prompts, starts["yy"]] == rows
    assert ("kept.jsonl has no more" in mix.describe()) == (limit != 12)


def test_a_mix_resumes_to_the_same_samples_and_other_weights_are_refused(source, parts, tmp_path):
    config = configure(source, tmp_path, mix=parts, batch_size=5)
    folder = stages.data(config)
    whole = list(map(Corpus.open(folder).__getitem__, range(len(Corpus.open(folder)))))
    assert sum(source.tokenizer.decode(answer) == "fine<end>" for _, answer in whole) == 6 and len(whole) > 30
    for path in shard_path(folder, 1), shard_path(folder, 4), shard_path(folder, 7), folder / "summary.json":
        path.unlink()
    assert list(map(Corpus.open(stages.data(config)).__getitem__, range(len(whole)))) == whole
    parts[0].weight, parts[1].weight = 2, 3
    with pytest.raises(ForedraftError, match="was made with data"):
        stages.data(config)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"answers": "file"}, "data.answers=file"),
        ({"turns": "first"}, "data.turns=first"),
        ({"path": "a.txt", "mix": [Part()]}, "data.path=a.txt"),
        ({"mix": [Part(), Part("a.txt", 0)]}, r"data.mix\[1\].weight=0"),
        ({"mix": [Part(), Part("missing.txt")]}, r"data.mix\[1\].path=missing.txt: no such file"),
    ],
)
def test_bad_settings_are_named(source, tmp_path, settings, message):
    with pytest.raises(ForedraftError, match=message):
        DataStage(source, DataSettings(**settings), 0, tmp_path)
