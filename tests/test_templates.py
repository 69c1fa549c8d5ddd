"""A sample is what serving would show and the target would write, under small templates with jinja family's habits."""

import json
from collections import Counter

import pytest

from foredraft.data.prompts.evaluation import read_prompts
from foredraft.data.prompts.mixing import Mix
from foredraft.data.settings import DataSettings
from foredraft.inference.settings import EvalSettings
from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source


def template(answer="{{ m.content }}<end>", opening="<bot>", result="<tool>{{ m.content }}", first=""):
    return (
        first + "{% for m in messages %}{% if m.role == 'user' %}<user>{{ m.content }}"
        "{% elif m.role == 'assistant' %}<bot>" + answer + "{% else %}" + result + "{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


@pytest.fixture
def sample(source, tmp_path):
    """Gives the prompts and answers of some rows, and leaves the target, the file and the counts on itself."""

    def run(text, *rows, options=(), stops=(1,), **settings):
        run.source, run.path, run.dropped = Source(source.name), tmp_path / "rows.jsonl", Counter()
        run.source.tokenizer.chat_template, run.source.template = text, dict(options)
        run.source.stop_tokens = frozenset(stops)
        run.path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        mix = Mix(run.source, DataSettings(path=str(run.path), **{"answers": "file"} | settings))
        return [(turn.prompt, turn.answer) for turn in mix.texts(run.dropped)]

    return run


STRIPPED = "{{ m.content.split('</think>')[-1].lstrip() }}<end>"
FIELD = "{% if loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}" + STRIPPED
SWITCH = "<bot>{{ '<think></think>' if enable_thinking is false }}"
TOGGLE = "<bot>{{ '<think>' if thinking else '</think>' }}"
CHANNEL = "{% if loop.last and m.thinking %}<why>{{ m.thinking }}{% endif %}<say>{{ m.content }}<end>"
PARTS = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ '[THINK]' + p.thinking + '[/THINK]' if p.type == 'thinking' else p.text }}{% endfor %}{% endif %}<end>"
)
OPTIONAL = "{% if loop.last and m.reasoning_content %}[THINK]{{ m.reasoning_content }}[/THINK]{% endif %}"
BY_DEFAULT_OFF = template(OPTIONAL + "{{ m.content }}<end>", first="{{ 'think' if enable_thinking }}")
BY_EFFORT = template(OPTIONAL + "{{ m.content }}<end>", first="{{ reasoning_effort or 'none' }}")
UNKNOWN_EFFORT = template(FIELD, first="{{ 'low' if reasoning_effort == 'low' else 'max' }}")
# The template and its arguments, and the answer of a turn with reasoning and of one without.
MODES = {
    "a field": (template(FIELD, SWITCH), {}, "<think>why</think>yes", "<think></think>yes"),
    "closed by the prompt": (template(FIELD, SWITCH), {"enable_thinking": False}, "yes", "yes"),
    "opened by the prompt": (template(FIELD, "<bot><think>"), {}, "why</think>yes", "</think>yes"),
    "stripped": (template(STRIPPED), {}, "<think>\nwhy\n</think>\n\nyes", "yes"),
    "opened and stripped": (template(STRIPPED, "<bot><think>\n"), {}, "why\n</think>\n\nyes", "\n</think>\n\nyes"),
    "toggled on": (template("</think>" + STRIPPED, TOGGLE), {"thinking": True}, "why</think>yes", "</think>yes"),
    "toggled off": (template("</think>" + STRIPPED, TOGGLE), {}, "yes", "yes"),
    "channels": (template(CHANNEL), {}, "<why>why<say>yes", "<say>yes"),
    "a part of the content": (template(PARTS), {}, "[THINK]why[/THINK]yes", "yes"),
    "off by default": (BY_DEFAULT_OFF, {}, "yes", "yes"),
    "switched on": (BY_DEFAULT_OFF, {"enable_thinking": True}, "[THINK]why[/THINK]yes", "yes"),
    "no effort": (BY_EFFORT, {}, "yes", "yes"),
    "some effort": (BY_EFFORT, {"reasoning_effort": "high"}, "[THINK]why[/THINK]yes", "yes"),
    "always some effort": (UNKNOWN_EFFORT, {}, "<think>why</think>yes", "<think></think>yes"),
}
REASONED = [
    *(assistant("yes", **{field: "why"}) for field in ("reasoning_content", "reasoning", "thinking")),
    assistant("<think>\nwhy\n</think>\n\nyes"),
    assistant("why\n</think>\n\nyes"),
    assistant("<think>\nwhy\n</think>\n\nyes", reasoning="why"),
    assistant("[THINK]why[/THINK]yes"),
    assistant([{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "yes"}]),
]


@pytest.mark.parametrize("mode", MODES)
def test_reasoning_follows_the_templates_mode_whichever_field_holds_it(sample, mode):
    text, options, reasoned, plain = MODES[mode]
    rows = [[user("a"), turn, user("b"), turn] for turn in (*REASONED, assistant("yes"))]
    samples = sample(text, *rows, options=options)
    assert [answer for _, answer in samples] == [reasoned + "<end>"] * 2 * len(REASONED) + [plain + "<end>"] * 2
    later = {prompt for prompt, _ in samples[1:-2:2]}
    assert len(later) == 1 and later.pop().count("why") == (mode == "a part of the content")


def test_a_column_beside_the_answer_is_its_reasoning_unless_it_is_a_label(sample):
    rows = [{"prompt": "a", "reasoning": text, "response": "yes"} for text in ("it is so", "off")]
    samples = sample(template(FIELD), *rows)
    assert [answer for _, answer in samples] == ["<think>it is so</think>yes<end>", "<think></think>yes<end>"]


def test_to_a_template_that_knows_no_reasoning_tags_are_text(sample):
    samples = sample(template(), [user("a"), REASONED[0]], [user("a"), assistant("<think>why</think>yes")])
    assert [answer for _, answer in samples] == ["yes<end>", "<think>why</think>yes<end>"]


def test_reasoning_that_is_not_closed_is_dropped_and_an_empty_turn_has_nothing_to_draft(sample):
    samples = sample(template(FIELD), [user("a"), assistant("<think>hm")], [user("b"), assistant(" ")])
    assert samples == [("<user>b<bot>", "<end>")] and sample.dropped == {"the answer's reasoning is not closed": 1}


def call(number, arguments='{"n":7}'):
    return {"id": f"call_0123456789{number}", "type": "function", "function": {"arguments": arguments, "name": "f"}}


def calling(jinja):
    return "{{ m.content }}{% for c in m.tool_calls %}" + jinja + "{% endfor %}<end>"


ROUND_TRIP = [
    user("a"),
    assistant(None, tool_calls=[call(1)]),
    {"role": "tool", "tool_call_id": call(1)["id"], "content": {"prime": True}},
    assistant("yes"),
]
NINE = "{{ raise_exception('nine') if ID | length != 9 }}"
AS_JSON = calling("{{ c.function.name }}{{ c.function.arguments | tojson }}")
# The template, the call as the target writes it, and how the result is shown.
TOOL_FORMS = {
    "an object": (template(AS_JSON), 'f{"n": 7}', "<tool>"),
    "text": (template(calling("{{ c.function.name + c.function.arguments }}")), 'f{"n":7}', "<tool>"),
    "printed": (template(calling("{{ c.function.name }}{{ c.function.arguments }}")), 'f{"n":7}', "<tool>"),
    "short ids": (
        template(
            calling(NINE.replace("ID", "c.id") + "{{ c.function | tojson }}{{ c.id }}"),
            result=NINE.replace("ID", "m.tool_call_id") + "{{ m.tool_call_id }}{{ m.content }}",
        ),
        '{"name": "f", "arguments": {"n": 7}}234567891',
        "234567891",
    ),
    "a named result": (template(AS_JSON, result="{{ m.name + ':' + m.content }}"), 'f{"n": 7}', "f:"),
    "another role": (template(AS_JSON, result="{{ m.content if m.role == 'observation' }}"), 'f{"n": 7}', ""),
}


@pytest.mark.parametrize("form", TOOL_FORMS)
def test_calls_and_results_take_the_templates_form(sample, form):
    text, written, result = TOOL_FORMS[form]
    later = f'<user>a<bot>{written}<end>{result}{{"prime": true}}<bot>'
    assert sample(text, ROUND_TRIP) == [("<user>a<bot>", written + "<end>"), (later, "yes<end>")]


def test_sharegpts_words_and_calls_are_one_turn_and_results_find_their_calls(sample):
    calls = [("function_call", json.dumps({"name": name, "arguments": {}})) for name in "fg"]
    turns = [("human", "a"), ("gpt", "wait"), *calls, ("observation", "1"), ("observation", "2"), ("gpt", "yes")]
    row = {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": [{"name": "f"}]}
    text = template(AS_JSON, result="{{ m.name }}={{ m.content }}", first="{{ tools[0].function.name if tools }}")
    assert sample(text, row) == [
        ("f<user>a<bot>", "waitf{}g{}<end>"),
        ("f<user>a<bot>waitf{}g{}<end>f=1g=2<bot>", "yes<end>"),
    ]


def test_the_target_answers_tool_calls_by_default(sample):
    row = [user("hi"), assistant("hello"), *ROUND_TRIP]
    by_default, last = (sample(template(AS_JSON), row, answers="target", turns=turns) for turns in (None, "last"))
    assert by_default == [("<user>hi<bot>hello<end><user>a<bot>", None), *last] and len(last) == 1


def test_without_a_closing_token_a_turn_ends_with_the_next_roles_marker(sample):
    text = template(AS_JSON.removesuffix("<end>"), result="<unk>{{ m.content }}")
    assert [answer for _, answer in sample(text, ROUND_TRIP, stops=(0, 1, 2))] == ['f{"n": 7}<unk>', "yes<user>"]
    assert [answer for _, answer in sample(text, ROUND_TRIP)] == ['f{"n": 7}<end>', "yes<end>"]


def test_a_call_ends_with_its_own_stop_token(sample):
    text = template(AS_JSON.replace("<end>", "{{ '<unk>' if m.tool_calls else '<end>' }} "))
    assert [answer for _, answer in sample(text, ROUND_TRIP, stops=(0, 1))] == ['f{"n": 7}<unk>', "yes<end>"]


def test_the_space_before_an_answer_is_kept_where_the_template_moves_the_system_prompt(sample):
    text = template(" {{ m.content }}<end>", result="{{ m.content if messages[-1].role == 'user' }}")
    row = [{"role": "system", "content": "s"}, user("a"), assistant("yes")]
    assert sample(text, row) == [("s<user>a<bot>", " yes<end>")]


STRICT = template(first="{{ raise_exception('the user starts') if messages[0].role != 'user' }}")
REFUSED = [assistant("hi"), user("a"), assistant("b")]
FIRST_CALL = "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}<end>"
UNSERVABLE = {
    "the chat template refuses it": (STRICT, REFUSED),
    "the chat template leaves out the answer's text": (template("{{ m.content if not loop.last }}<end>"), REFUSED),
    "the chat template leaves out a tool's result": (template(AS_JSON, result=""), ROUND_TRIP),
    "the chat template leaves out the tool call": (
        template(FIRST_CALL),
        [user("a"), assistant("", tool_calls=[call(1), call(2)])],
    ),
    "a tool call's arguments are no JSON object": (
        template(AS_JSON),
        [user("a"), assistant("", tool_calls=[call(1, '{"n":')])],
    ),
    "written in another model's chat template": (template(), "<s>[INST] a [/INST] b</s>"),
}


@pytest.mark.parametrize("reason", UNSERVABLE)
def test_a_turn_that_cannot_be_served_is_counted_by_its_cause(sample, reason):
    sample(*UNSERVABLE[reason])
    assert sample.dropped == {reason: 1}


def test_evaluation_takes_the_prompts_that_can_be_served(sample, caplog):
    sample(STRICT, REFUSED, "a" * 600, "<user>b<bot>c<end>", "d", "e")
    prompts = read_prompts(sample.source, EvalSettings(path=str(sample.path), limit=2))
    assert [sample.source.tokenizer.decode(prompt.tokens) for prompt in prompts] == ["<user>b<bot>", "<user>d<bot>"]
    assert "line 1: the target's chat template refuses it: the user starts" in caplog.text
    sample(STRICT, REFUSED)
    with pytest.raises(ForedraftError, match=r"No usable prompt in eval\.path.*the user starts"):
        read_prompts(sample.source, EvalSettings(path=str(sample.path)))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (
            "<user>a<bot>b<end><user>c<bot>d<end>\n",
            [("<user>a<bot>", "b<end>"), ("<user>a<bot>b<end><user>c<bot>", "d<end>")],
        ),
        ("<user>a<bot>b", [("<user>a<bot>", "b<end>")]),
        ({"prompt": "<user>a<bot>", "completion": "b<end>"}, [("<user>a<bot>", "b<end>")]),
        ({"text": "<user>a<bot>b", "output": "b"}, [("<user>a<bot>", "b<end>")]),
        ({"prompt": "<user>a<bot>b", "completion": "c"}, [("<user>a<bot>", "bc<end>")]),
        ({"text": "<user>be brief a<bot>b<end>", "system": "be brief"}, [("<user>be brief a<bot>", "b<end>")]),
        ({"prompt": "<user>a", "completion": "b"}, [("<user>a<bot>", "b<end>")]),
        (
            {"prompt": "is <user> or <bot> a tag", "completion": "b"},
            [("<user>is <user> or <bot> a tag<bot>", "b<end>")],
        ),
    ],
)
def test_a_templated_row_is_not_wrapped_again(sample, row, expected):
    assert sample(template(), row) == expected
    assert sample(template(), row, answers="target") == [(expected[-1][0], None)]


def test_a_templated_row_gets_the_targets_mode_and_its_stripped_turns_are_only_context(sample):
    row, prompt = "<user>a<bot>b<end><user>c<bot><think>why</think>d<end>", "<user>a<bot>b<end><user>c<bot>"
    assert sample(template(FIELD, "<bot><think>"), row) == [(prompt + "<think>", "why</think>d<end>")]
    off = sample(template(FIELD, SWITCH), row, options={"enable_thinking": False})
    assert off == [(prompt + "<think></think>", "d<end>")]


REQUEST = {"model": "m", "messages": [user("a"), assistant("b"), user("c")]}
RESPONSE = {"choices": [{"message": assistant("d", reasoning="why"), "finish_reason": "stop"}]}


@pytest.mark.parametrize(
    "row",
    [
        {"request": REQUEST, "response": RESPONSE},
        {"request": json.dumps(REQUEST), "response": json.dumps(RESPONSE)},
        {"request": {"body": REQUEST}, "response": {"status_code": 200, "body": RESPONSE}},
        {"request": REQUEST, "response": "<think>why</think>d"},
        {
            "request": {"prompt": "<user>a<bot>b<end><user>c<bot>"},
            "response": {"choices": [{"text": "<think>why</think>d"}]},
        },
    ],
)
def test_a_log_gives_the_turn_that_was_served(sample, row):
    assert sample(template(FIELD), row) == [("<user>a<bot>b<end><user>c<bot>", "<think>why</think>d<end>")]


def test_a_logged_request_keeps_its_instructions_as_the_system_prompt(sample):
    row = {"request": {"instructions": "be brief", "input": "a"}, "response": {"object": "response"}}
    assert sample(template(), row, answers="target") == [("<tool>be brief<user>a<bot>", None)]


def test_a_logged_request_keeps_its_own_mode_and_a_failed_one_is_counted(sample):
    rows = [
        {"request": REQUEST | {"chat_template_kwargs": {"enable_thinking": False}}, "response": RESPONSE},
        {"request": REQUEST, "response": {"error": "busy"}},
        {"request": REQUEST, "response": '{"error": "busy"}'},
        {"request": REQUEST, "response": 'data: {"choices": []}'},
        {"request": REQUEST, "response": {"choices": [{"message": assistant("d"), "finish_reason": "length"}]}},
    ]
    assert sample(template(FIELD, SWITCH), *rows) == [("<user>a<bot>b<end><user>c<bot><think></think>", "d<end>")]
    assert sample.dropped == {"no answer in the file": 3, "the logged answer was cut off": 1}
