"""Answers from a server: a real one on loopback, which speaks as vLLM's does unless a test changes it."""

import json
import threading
import time
from collections import Counter
from contextlib import closing, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny

from foredraft import stages
from foredraft.data.answers import server as client
from foredraft.data.corpus import Corpus, shard_path
from foredraft.data.settings import KEY_VARIABLE, ServerSettings
from foredraft.data.stage import DataStage
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings
from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source

KEY = "sk-not-a-real-key"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(200, {"data": self.server.models})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = self.server.complete(body)
        if sent := self.server.change(body, reply):
            self.send(*sent)

    def send(self, status, reply):
        self.server.keys.add(self.headers["Authorization"])
        self.server.headers.update(name.lower() for name in self.headers)
        self.server.paths.add(self.path)
        self.send_response(status)
        self.send_header("Location", "/moved")
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(reply.encode() if isinstance(reply, str) else json.dumps(reply).encode())

    def log_message(self, *_):
        pass


class Served(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, source, verifier):
        super().__init__(("127.0.0.1", 0), Handler)
        self.tokenizer, self.verifier, self.lock, self.known = source.tokenizer, verifier, threading.Lock(), {}

    def complete(self, body):
        prompt = self.tokenizer.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
        request = Request(prompt, body["max_tokens"], frozenset(body.get("stop_token_ids", ())), body.get("seed", 0))
        top_k = max(body.get("top_k", 0), 0) or None
        settings = DecodeSettings("ar", temperature=body.get("temperature", 0), top_k=top_k, top_p=body.get("top_p", 1))
        with self.lock:
            if (key := repr((request, settings))) not in self.known:
                self.known[key] = tiny.run(self.verifier, None, [request], settings)[0].tokens
            tokens = self.known[key]
            stopped = tokens[-1] in request.stop_tokens
            choice = {"text": self.tokenizer.decode(tokens[: len(tokens) - stopped]), "token_ids": list(tokens)}
        choice |= {"finish_reason": "stop" if stopped else "length", "prompt_token_ids": prompt}
        return {"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}


@pytest.fixture(scope="module")
def running(source):
    with Served(source, tiny.verifier_for(source)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def server(running, source, monkeypatch):
    running.models, running.keys = [{"id": "other"}, {"id": "mine", "root": f"org/{Path(source.name).name}"}], set()
    running.change = lambda _, reply: (200, reply)
    running.headers, running.paths, running.pauses = set(), set(), []
    clock = SimpleNamespace(**vars(time) | {"sleep": running.pauses.append})
    monkeypatch.setattr("openai._base_client.time", clock)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    return running


@pytest.fixture
def config(source, prompts, server, tmp_path):
    config = tiny.config(source, tmp_path, prompts)
    settings = ServerSettings(url=f"http://127.0.0.1:{server.server_port}", concurrency=3, retries=2)
    return replace(config, data=replace(config.data, batch_size=8, server=settings))


@pytest.fixture(scope="module")
def expected(source, prompts, tmp_path_factory):
    answered = samples(tiny.config(source, tmp_path_factory.mktemp("local"), prompts))
    assert {answer[-1] == 1 for _, answer in answered} == {True, False}
    return answered


def samples(config):
    corpus = Corpus.open(stages.data(config))
    return sorted(corpus[index] for index in range(len(corpus)))


def altered(choice=(), without=(), **fields):
    """Changes the replies to real prompts, and not that to the vocabulary's check."""

    def change(body, reply):
        if isinstance(body["prompt"], list):
            reply["choices"][0].update(choice)
            reply |= fields
        for name in without:
            del reply["choices"][0][name]
        return 200, reply

    return change


def test_prompts_and_answers_are_the_targets_own_and_its_weights_are_not_loaded(source, config, tmp_path):
    data = replace(config.data, path=None, limit=10, temperature=0.7, top_k=8, top_p=0.8)
    plan = DataStage(source, data, 0, tmp_path / "data")
    plan.write_shards(lambda: pytest.fail("the target was loaded"))
    corpus = Corpus(tmp_path / "data", plan.shards)
    local = samples(replace(config, out=str(tmp_path / "local"), data=replace(data, server=ServerSettings())))
    assert sorted(corpus[index] for index in range(len(corpus))) == local and len(local) > 5
    # A server's noise is not ours, also once the settings no longer name it.
    unnamed = replace(data, server=ServerSettings())
    both = [DataStage(source, unnamed, 0, folder) for folder in (tmp_path / "data", tmp_path / "elsewhere")]
    assert [stage.dataset.replay_sampling.temperature for stage in both] == [0, 0.7]


def without_the_stop_token(_, reply):
    choice = reply["choices"][0]
    choice["token_ids"] = [token for token in choice["token_ids"] if token != 1]
    return 200, reply


@pytest.mark.parametrize("change", [altered(without=["token_ids", "prompt_token_ids"]), without_the_stop_token])
def test_text_alone_gives_the_same_tokens_and_the_stop_token_is_restored(config, server, expected, change):
    server.change = change
    assert samples(config) == expected


@pytest.mark.parametrize("skipped", [0, 1])
def test_ids_beside_log_probabilities_are_used_if_they_spell_the_text(config, server, expected, monkeypatch, skipped):
    def change(body, reply):
        choice = reply["choices"][0]
        ids = choice.pop("token_ids")[skipped:]
        choice["logprobs"] = {"content": [{"id": token} for token in ids]} if body.get("logprobs") else None
        return 200, reply

    server.change = change
    if not skipped:
        monkeypatch.delattr(client, "encode_after")
    assert samples(config) == expected


def test_requests_overlap_up_to_the_limit(config, server, expected):
    full, inside, counts = threading.Event(), [], []

    def change(body, reply):
        if isinstance(body["prompt"], list):
            inside.append(body)
            counts.append(len(inside))
            if len(inside) == 3:
                full.set()
            full.wait(30)
            inside.pop()
        return 200, reply

    server.change = change
    assert samples(config) == expected and max(counts) == 3


def test_passing_faults_are_retried_and_a_lasting_one_loses_no_shard(config, server, expected, source):
    tries, last = Counter(), source.tokenizer.encode(tiny.texts(20)[-1])

    def change(body, reply):
        tries[key := repr(body)] += 1
        if body["prompt"][1:-2] == last:
            return 500, "out of order"
        return {1: None, 2: (429, "busy")}.get(tries[key], (200, reply))  # None hangs up

    server.change = change
    with pytest.raises(ForedraftError, match=r"HTTP 500 for /completions: out of order"):
        stages.data(config)
    assert max(tries.values()) == 3 and shard_path(Path(config.out) / "data", 1).exists()
    assert samples(replace(config, data=replace(config.data, server=ServerSettings()))) == expected


def limited(tokens):
    """Refuses as SGLang does, which counts the answer in."""

    def change(body, reply):
        if isinstance(body["prompt"], list) and len(body["prompt"]) + body["max_tokens"] > tokens:
            return 400, f"This model's maximum context length is {tokens} tokens on this server."
        return 200, reply

    return change


@pytest.mark.parametrize("listed", [20, 22, None])
def test_a_short_context_cuts_answers_and_costs_only_the_rows_that_do_not_fit(config, server, expected, listed):
    server.models[1]["max_model_len"], server.change = listed, limited(20)
    answered, whole = samples(config), {tuple(prompt): answer for prompt, answer in expected}
    assert len(answered) > 5 and all(answer == whole[tuple(prompt)][: len(answer)] for prompt, answer in answered)
    if listed == 20:
        assert answered == [(prompt, answer[: 20 - len(prompt)]) for prompt, answer in expected if len(prompt) < 19]
    too_long = sum(len(text) + 3 >= 20 for text in tiny.texts(20))
    assert Corpus.open(Path(config.out) / "data").dropped["too long for the answering server"] == too_long > 0


def test_a_server_with_room_for_no_row_leaves_them_all_to_the_next(config, server, expected):
    server.change = limited(2)
    with pytest.raises(ForedraftError, match=r"20 \(too long for the answering server"):
        stages.data(config)
    server.change = limited(512)
    assert samples(config) == expected


def test_the_default_retries_outlast_a_restart_of_five_minutes(config, server, source):
    pauses, aborted = server.pauses, []

    def change(body, reply):
        if not aborted:
            aborted.append(body)
            return altered({"finish_reason": "abort"})(body, reply)
        return None if sum(pauses) < 300 else (200, reply)

    request = Request([2, 5, 1, 3], 4)
    with closing(client.Server(source, ServerSettings(url=config.data.server.url, concurrency=1))) as target:
        before = list(target.complete([request], DecodeSettings(mode="ar")))
        server.change = change
        assert list(target.complete([request], DecodeSettings(mode="ar"))) == before
    assert sum(pauses) >= 300


def test_a_server_that_has_never_answered_gets_half_a_minute(config, server, source, monkeypatch):
    monkeypatch.setattr(Handler, "do_GET", lambda _: None)  # hangs up
    with pytest.raises(ForedraftError, match="does not answer"):
        client.Server(source, ServerSettings(url=config.data.server.url))
    assert 20 < sum(server.pauses) < 40


@pytest.mark.parametrize("penalties", [{}, {"repetition_penalty": 1.25, "presence_penalty": 0.5}])
def test_the_server_is_told_the_targets_penalties_and_stop_tokens(config, server, source, penalties):
    source, bodies = Source(source.name), []
    source.penalties, source.stop_tokens = penalties, frozenset({1, 4})
    server.change = lambda body, reply: bodies.append(body) or (200, reply)
    DataStage(source, replace(config.data, limit=2), 0, Path(config.out)).write_shards(None)
    wanted = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "stop_token_ids": [1, 4]}
    assert {name: bodies[-1][name] for name in wanted} == wanted | penalties
    assert bodies[-1].get("repeat_penalty") == penalties.get("repetition_penalty")


def another_vocabulary(ids):
    def change(_, reply):
        reply["usage"]["prompt_tokens"] += 0 if ids else 9
        reply["choices"][0]["prompt_token_ids"] = [7] * reply["usage"]["prompt_tokens"] if ids else None
        return 200, reply

    return change


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (another_vocabulary(ids=True), "another vocabulary"),
        (another_vocabulary(ids=False), "another vocabulary"),
        (altered({"token_ids": [5, 32]}), "gave a token that target.name"),
        (altered({"finish_reason": "abort"}), "no whole answer"),
        (altered(usage={"prompt_tokens": 2}), "tokens as 2"),
        (altered(choices=[]), "other than a completion"),
        (lambda *_: (200, "<html>"), "no JSON"),
        (lambda *_: (307, ""), "HTTP 307"),
        (lambda *_: (401, KEY), f"put its key in .{KEY_VARIABLE}"),
        (lambda *_: (400, f"bad\nrequest by {KEY}"), r"bad request by \*\*\*"),
        (lambda *_: None, "does not answer"),
    ],
)
def test_a_wrong_server_gets_one_line_and_nothing_is_kept(config, server, monkeypatch, change, message):
    server.change = change
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    config.data.limit = 2
    with pytest.raises(ForedraftError, match=rf"^data\.server\.url=.*{message}") as caught:
        stages.data(config)
    assert KEY not in str(caught.value) and not list(Path(config.out).rglob("shard*"))
    assert "/moved" not in server.paths


def test_a_model_of_another_name_must_be_named(config, server, expected):
    server.models = [{"id": "prod"}]
    with pytest.raises(ForedraftError, match=r"serves prod, not .*data\.server\.model"):
        stages.data(config)
    config.data.server.model = "prod"
    assert samples(config) == expected and server.keys == {None}


def test_the_key_is_sent_and_never_kept(config, server, monkeypatch, caplog):
    monkeypatch.setenv(KEY_VARIABLE, KEY + "\n")
    caplog.set_level("DEBUG")
    stages.train(config)
    assert server.keys == {f"Bearer {KEY}"} and KEY not in caplog.text
    assert not any(KEY.encode() in file.read_bytes() for file in Path(config.out).rglob("*") if file.is_file())


@pytest.mark.parametrize("key", [None, KEY])
def test_the_environment_changes_neither_what_is_sent_nor_where(config, server, source, monkeypatch, key):
    here = config.data.server.url
    variables = dict.fromkeys(["OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"], "private")
    variables |= {"OPENAI_BASE_URL": f"{here}/elsewhere", "http_proxy": here, "no_proxy": "", KEY_VARIABLE: key or ""}
    variables["OPENAI_CUSTOM_HEADERS"] = "X-Team: priv\N{LATIN SMALL LETTER E WITH ACUTE}\nAUTHORIZATION: private"
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    client.Server(source, config.data.server).close()
    assert server.keys == {key and f"Bearer {key}"}
    assert server.paths == {"/v1/models", "/v1/completions"}  # a proxy would be sent the whole address
    plain = {"host", "accept", "accept-encoding", "connection", "content-length", "content-type", "user-agent"}
    assert server.headers <= plain | {"authorization", "x-stainless-retry-count", "x-stainless-read-timeout"}


def test_a_port_that_does_not_exist_gets_one_line(source, server):
    with pytest.raises(ForedraftError, match=r"^data\.server\.url=.* cannot be used"):
        client.Server(source, ServerSettings(url=f"http://127.0.0.1:{server.server_port + 2**16}"))
    assert not server.paths


@pytest.mark.parametrize("url", ["127.0.0.1:8000", f"http://me:{KEY}@127.0.0.1", f"http://127.0.0.1/v1?key={KEY}"])
def test_an_address_that_could_hold_a_key_is_refused_and_not_repeated(url):
    with pytest.raises(ForedraftError, match=r"data\.server\.url must be") as caught:
        ServerSettings(url=url)
    assert KEY not in str(caught.value)
