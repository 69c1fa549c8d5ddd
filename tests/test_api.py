"""`foredraft api` on loopback, through the real openai client."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from threading import Event, Thread

import httpx2
import openai
import pytest
import tiny
from forked import free_port
from prometheus_client.parser import text_string_to_metric_families

from foredraft import commands
from foredraft.conf.schema import Config
from foredraft.inference.api import server as server_module
from foredraft.inference.api.call import Update
from foredraft.inference.api.server import Server
from foredraft.inference.api.settings import KEY_VARIABLE, ApiSettings
from foredraft.inference.engine import Engine
from foredraft.inference.service.server import Service
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.verifier import Verifier
from foredraft.models.errors import ForedraftError
from foredraft.models.settings import TargetSettings

pytestmark = [
    pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="two engines in threads cannot both capture graphs"),
    pytest.mark.filterwarnings("ignore:deprecated"),  # the client says so of /v1/completions
]

DECODE = DecodeSettings("sd", 3, dtype="float32", budget=4, fallback="redraft", service_timeout=60)
API = ApiSettings("127.0.0.1:0", "tiny", batch=3, context=120, queue=3, body_mb=0.01)
TARGET = TargetSettings(compile=False)
HELLO = [{"role": "user", "content": "hello"}]
FULL_LENGTH = {"extra_body": {"ignore_eos": True}}


@contextmanager
def serving(checkpoint, decode=DECODE, key="unused"):
    with Server(checkpoint, API, decode, TARGET) as server:
        thread = Thread(target=server.run)
        thread.start()
        try:
            with openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0) as server.client:
                yield server
        finally:
            server.stop()
            thread.join()


@pytest.fixture(scope="module")
def server(checkpoints):
    with serving(checkpoints["eagle3"]) as server:
        yield server


@pytest.fixture(scope="module")
def plain(source):
    with Engine(None, replace(DECODE, mode="ar"), replace(TARGET, name=source.name)) as engine:
        yield engine


def chat(server, messages=HELLO, **fields):
    return server.client.chat.completions.create(**{"model": "tiny", "messages": messages, "max_tokens": 12} | fields)


def streamed(chunks):
    return "".join(choice.delta.content for chunk in chunks for choice in chunk.choices)


def metrics(server):
    families = text_string_to_metric_families(httpx2.get(f"{server.url}/metrics").text)
    return {(s.name.removeprefix("foredraft_"), *s.labels.values()): s.value for each in families for s in each.samples}


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def held_rounds(monkeypatch):
    """Rounds crawl until this ends."""
    released, verify = Event(), Verifier.verify
    monkeypatch.setattr(Verifier, "verify", lambda *arguments: (released.wait(0.5), verify(*arguments))[1])
    try:
        yield
    finally:
        released.set()


def overlapping_requests_get_their_own_answers(server, plain):
    def ask(number):
        own = {"temperature": [0, 0.7, 1.2][number % 3], "top_p": [1, 0.8][number % 2], "seed": number}
        messages = [{"role": "user", "content": tiny.texts(6)[number]}]
        reply = chat(server, messages, max_tokens=8 + 3 * number, stream=number < 3, **own, **FULL_LENGTH)
        return streamed(reply) if number < 3 else reply.choices[0].message.content, messages, own

    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(ask, range(6)))
    for number, (text, messages, own) in enumerate(replies):
        assert text == plain.text(*plain.generate([messages], max_new_tokens=8 + 3 * number, ignore_eos=True, **own))


def test_overlapping_requests_get_their_own_answers_and_are_counted(server, plain):
    before = metrics(server)
    overlapping_requests_get_their_own_answers(server, plain)
    eventually(lambda: server.endpoint.admitted == 0)
    grown = {name: value - before.get(name, 0) for name, value in metrics(server).items()}
    assert grown["generated_tokens_total",] == 93
    assert grown["time_to_first_token_seconds_count",] == grown["requests_total", "finished"] == 6
    assert grown["accepted_tokens_total",] + grown["rounds_total", "unguessed"] == 93 - 6
    assert grown["drafted_tokens_total",] == 3 * grown["rounds_total", "unguessed"]


def test_they_do_so_with_the_speculator_behind_a_service(checkpoints, plain):
    with Service(checkpoints["eagle3"], ServeSettings("127.0.0.1:0", metrics=None), DECODE, TARGET) as service:
        thread = Thread(target=service.run)
        thread.start()
        try:
            with serving(checkpoints["eagle3"], replace(DECODE, mode="ssd", service=service.address)) as server:
                overlapping_requests_get_their_own_answers(server, plain)
                assert metrics(server)["rounds_total", "hit"] > 0 and metrics(server)["lost_drafts",] == 0
        finally:
            service.stopping = True
            thread.join()


def test_a_stream_has_a_role_a_reason_and_the_usage(server):
    whole = chat(server, **FULL_LENGTH)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **FULL_LENGTH)
    assert streamed(chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].delta.role for chunk in chunks] == ["assistant"] + [None] * (len(chunks) - 1)
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert not last.choices and last.usage == whole.usage
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (8, 12, 20)
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("tiny").id] == ["tiny"]


def test_completions_take_text_or_ids_and_end_at_a_stop_string(server, plain):
    def complete(prompt, **fields):
        return server.client.completions.create(model="tiny", prompt=prompt, temperature=1, **fields, **FULL_LENGTH)

    text = plain.text(*plain.generate([[5, 6, 7]], 3, temperature=1, max_new_tokens=16, ignore_eos=True))
    assert complete("abc", seed=3).choices[0].text == complete([5, 6, 7], seed=3).choices[0].text == text
    *_, last = chunks = list(complete("abc", seed=3, stop=text[5:8], stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == text[: text.index(text[5:8])]
    assert last.choices[0].finish_reason == "stop"
    several = complete(["abc", "de"], n=2, seed=3)
    assert [choice.index for choice in several.choices] == [0, 1, 2, 3] and several.choices[0].text == text
    assert len({choice.text for choice in several.choices}) == 4
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (5, 64)
    assert complete("abc").choices[0].text != complete("abc").choices[0].text  # each gets a seed of its own


def test_parts_tools_and_arguments_reach_the_template(server, monkeypatch):
    tools = [{"type": "function", "function": {"name": "abcd"}}]
    with pytest.raises(openai.BadRequestError, match="takes no tools"):
        chat(server, tools=tools)
    template = "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}{{ extra }}" + tiny.TEMPLATE
    monkeypatch.setattr(server.engine.source.tokenizer, "chat_template", template)
    parts = [{"role": "user", "content": [{"type": "text", "text": "hello"}]}]
    replies = [
        chat(server, parts, n=1, logprobs=False, user="me"),
        chat(server, tools=tools),
        chat(server, tools=tools, tool_choice="none", extra_body={"chat_template_kwargs": {"extra": "xy"}}),
    ]
    assert [reply.usage.prompt_tokens for reply in replies] == [8, 12, 10]


CALL = '{"name": "add", "arguments": {"a": 1}}'


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (f"Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Let me see.", 2),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f" [{CALL}]", "", 1),
        (CALL.replace("add", "other"), None, 0),
        (f"<tool_call>{CALL[:-1]}", None, 0),
        ("a <tool is {no} call ", None, 0),
    ],
)
def test_calls_of_tools_are_read_from_the_answer(server, monkeypatch, text, content, calls):
    async def written(call):
        for end, character in enumerate(text if call.streams else [text], start=1):
            done = end == len(text) or not call.streams
            yield Update(character, replace(call.answers[0], index=0, done=done), done)

    monkeypatch.setattr(server.engine.scheduler, "follow_async", written)
    monkeypatch.setattr(server.engine.source.tokenizer, "chat_template", "{{ tools is none }}" + tiny.TEMPLATE)
    tools = [{"type": "function", "function": {"name": "add"}}]
    with server.client.chat.completions.stream(model="tiny", messages=HELLO, tools=tools) as stream:
        choices = [*stream.get_final_completion().choices, *chat(server, tools=tools).choices]
    for choice in choices:
        assert (choice.message.content or "") == (text if content is None else content)
        functions = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []]
        assert functions == [("add", '{"a": 1}')] * calls
        assert choice.finish_reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize(
    ("fields", "status", "code", "param"),
    [
        ({"logprobs": True}, 400, "unsupported_parameter", "logprobs"),
        ({"response_format": {"type": "json_object"}}, 400, "unsupported_parameter", "response_format"),
        ({"extra_body": {"min_p": 0.1}}, 400, "unsupported_parameter", "min_p"),
        ({"tool_choice": "required"}, 400, "invalid_value", "tool_choice"),
        ({"temperature": -1}, 400, "invalid_value", "temperature"),
        ({"max_tokens": "3"}, 400, "invalid_value", "max_tokens"),
        ({"messages": []}, 400, "invalid_value", "messages"),
        ({"messages": [HELLO[0] | {"content": [{"type": "image_url"}]}]}, 400, "invalid_value", "messages.0.content"),
        ({"n": 7}, 400, "invalid_value", "n"),
        ({"max_tokens": 113}, 400, "context_length_exceeded", None),
        ({"messages": HELLO * 200}, 400, "context_length_exceeded", None),
        ({"model": "other"}, 404, "model_not_found", "model"),
        ({"user": "x" * 10_000}, 413, "body_too_large", None),
        ({"extra_headers": {"Host": "elsewhere.example"}}, 403, "invalid_host", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_served_gets_openais_error(server, fields, status, code, param):
    with pytest.raises(openai.APIStatusError) as raised:
        chat(server, **fields)
    assert (raised.value.status_code, raised.value.code, raised.value.param) == (status, code, param)


def test_so_does_what_no_client_would_send(server):
    def code(content, path="/v1/completions", kind="application/json"):
        return client.post(server.url + path, content=content, headers={"Content-Type": kind}).json()["error"]["code"]

    with httpx2.Client() as client:
        assert code(b"{") == code(b'{"prompt": "\\ud800"}') == code(b"[" * 5000) == "invalid_json"
        assert code(b"[]") == code(b'{"prompt": [32]}') == code(b'{"prompt": ""}') == "invalid_value"
        assert code(iter([b" " * 6000] * 2)) == "body_too_large"
        assert code(b"{}", kind="text/plain") == "invalid_content_type"
        assert code(b"{}", "/v1/embeddings") == "unknown_route"


def test_a_full_queue_refuses_and_clients_that_hang_up_free_their_rows(server, monkeypatch):
    scheduler, connections = server.engine.scheduler, []
    eventually(lambda: server.endpoint.admitted == 0)
    before = metrics(server)["generated_tokens_total",]
    with held_rounds(monkeypatch):
        for number in range(6):
            body = json.dumps({"prompt": "abc", "max_tokens": 110, "ignore_eos": True, "stream": number % 2 == 0})
            head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
            connections.append(socket.create_connection(server.socket.getsockname()))
            connections[-1].sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        eventually(lambda: (scheduler.running, scheduler.waiting) == (3, 3))
        with pytest.raises(openai.RateLimitError, match=r"api\.queue=3"):
            chat(server)
        for connection in connections:
            connection.close()
        eventually(lambda: scheduler.running + scheduler.waiting + server.endpoint.admitted == 0)
    assert metrics(server)["requests_total", "hung_up"] == 6
    assert metrics(server)["generated_tokens_total",] - before < 110


def test_a_failure_ends_only_the_requests_under_way(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Verifier, "verify", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="division by zero"):
            chat(server, **FULL_LENGTH)
        with pytest.raises(openai.APIError, match="division by zero"):
            list(chat(server, stream=True, **FULL_LENGTH))
    assert chat(server, **FULL_LENGTH).usage.completion_tokens == 12


def test_a_key_guards_all_but_health(checkpoints, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "secret")
    with serving(checkpoints["eagle3"], replace(DECODE, mode="ar"), key="wrong") as server:
        with pytest.raises(openai.AuthenticationError):
            chat(server)
        assert [httpx2.get(server.url + path).status_code for path in ("/health", "/metrics")] == [200, 401]
        server.client.api_key = "secret"
        assert chat(server).choices


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"address": "0.0.0.0:0"}, "not loopback, so it needs a key: set the variable FOREDRAFT_API_KEY"),
        ({"context": 513}, "api.context=513 must be at most the target's 512"),
        ({}, "api.batch=3 with api.context=120 takes .* lower one of them"),
    ],
)
def test_a_server_that_cannot_be_safe_or_cannot_fit_does_not_start(checkpoints, monkeypatch, changes, told):
    monkeypatch.setattr(server_module, "free_memory", lambda _: 100_000)
    with pytest.raises(ForedraftError, match=told):
        Server(checkpoints["eagle3"], replace(API, **changes), DECODE, TARGET)


def test_sigterm_lets_a_running_answer_finish(checkpoints, monkeypatch, capsys):
    address, handlers = f"127.0.0.1:{free_port()}", {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    config = Config(checkpoint=checkpoints["eagle3"], api=replace(API, address=address), decode=DECODE, target=TARGET)

    def refuses_connections():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(address.partition(":")[2]))) != 0

    with ThreadPoolExecutor(1) as pool, openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused") as client:
        command = pool.submit(commands.api, config)
        eventually(lambda: handlers)
        with held_rounds(monkeypatch):
            own = {"max_tokens": 60, "stream": True, "stream_options": {"include_usage": True}}
            try:
                next(chunks := client.completions.create(model="tiny", prompt="abc", **own, **FULL_LENGTH))
            finally:
                handlers[signal.SIGTERM](signal.SIGTERM, None)
            eventually(refuses_connections)
        assert list(chunks)[-1].usage.completion_tokens == 60
        command.result(60)
    assert capsys.readouterr().out == f"http://{address}/v1\n"
