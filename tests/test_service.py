"""The service, always one that the test has started itself, on loopback or a Unix socket."""

import gc
import json
import logging
import runpy
import shutil
import ssl
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from random import Random

import pytest
import tiny
import torch
import zmq
import zmq.auth
from test_block_decoding import make_drafter
from test_decoding import random_settings
from test_drafters import random_medusa

from foredraft import stages
from foredraft.conf.schema import Config
from foredraft.inference.engine import Engine
from foredraft.inference.loop import decode, finished
from foredraft.inference.messages import Penalties, Request, Verdict
from foredraft.inference.replay import RecordedVerifier, record, replay
from foredraft.inference.service import protocol
from foredraft.inference.service.access import Address
from foredraft.inference.service.client import ServiceSpeculator
from foredraft.inference.service.link import Link
from foredraft.inference.service.protocol import Refused
from foredraft.inference.service.scheduler import Scheduler
from foredraft.inference.service.server import Service
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings, EvalSettings
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import save_drafter
from foredraft.models.settings import TargetSettings

SETTINGS = DecodeSettings(
    "ssd", 5, dtype="float32", budget=6, fallback="redraft", max_new_tokens=30, service_timeout=60
)
LONG = Request([2, 7, 8, 3], 300)


@pytest.fixture
def serve(source, checkpoints, monkeypatch):
    """Starts services, each in a thread. Threads that waited busily would only hold each other up."""
    for module in "server", "link":
        monkeypatch.setattr(f"foredraft.inference.service.{module}.SPIN", 0)

    @contextmanager
    def running(kind, decode, changes):
        settings = ServeSettings(**{"address": "127.0.0.1:0", "metrics": None} | changes)
        target = TargetSettings(name=source.name, compile=False, device="cpu")  # CUDA graphs allow no other thread
        with Service(checkpoints.get(kind, kind), settings, decode, target) as service:
            service.thread = threading.Thread(target=service.run)
            service.thread.start()
            try:
                yield service
            finally:
                stop(service)

    with ExitStack() as stack:
        yield lambda kind="eagle3", decode=SETTINGS, **changes: stack.enter_context(running(kind, decode, changes))


def stop(service):
    service.stopping = True
    service.thread.join()
    service.close()


def connect(source, address, settings=SETTINGS, **changes):
    client = ServiceSpeculator(replace(settings, service=address, **changes), source)
    client.connect(replace(settings, **changes))
    return client


def run(verifier, client, batch, settings=SETTINGS, each_round=lambda answer: None):
    """The answers, which must be those of the target alone."""
    expected = tiny.run(verifier, None, batch, replace(settings, mode="ar"))
    verifier.configure(settings, client.taps, client.vocabulary)
    answers = finished(each_round(answer) or answer for answer in decode(batch, settings, verifier, client))
    assert [answer.tokens for answer in answers] == [answer.tokens for answer in expected]
    return answers


def recordings(verifier, drafter, batch, settings):
    answers = tiny.run(verifier, None, batch, replace(settings, mode="ar"))
    verifier.configure(settings, drafter.taps)
    return [record(verifier, a.request.prompt, a.tokens, a.request.seed) for a in answers]


def replay_through(client, recorded, settings):
    requests = [Request(each.prompt, len(each.answer), seed=each.seed) for each in recorded]
    return finished(decode(requests, settings, RecordedVerifier(recorded), client))


def eventually(holds):
    until = time.monotonic() + 60
    while not holds() and time.monotonic() < until:
        time.sleep(0.02)
    return holds()


def get(url, path, context=None):
    host = url.partition("//")[2]
    connection = HTTPSConnection(host, context=context) if context else HTTPConnection(host)
    connection.request("GET", path)
    reply = connection.getresponse()
    return reply.status, reply.read().decode()


def join(request=0, width=96):
    return Verdict(request, 0, 0, [5] * 4, torch.ones(3, width))


@pytest.mark.parametrize("kind", ["eagle3", "mtp", "lm"])
@pytest.mark.parametrize("shrink", [False, True])
def test_verifiers_with_settings_of_their_own_share_a_service(source, verifier, speculators, serve, kind, shrink):
    """With fixed budgets each gets the rounds of the engine's speculator, whatever the others do."""
    service, random = serve(kind, shrink=shrink, batch=4), Random(kind)
    service.scheduler.drafter.profile = speculators[kind].drafter.profile
    kinds = [replace(random_settings(random), mode="ssd", service_timeout=60, leaf_cutoffs=None) for _ in range(3)]
    jobs = [
        (recordings(verifier, speculators[kind].drafter, tiny.requests(3, seed), settings), settings)
        for seed, settings in enumerate(kinds * 2)
    ]
    clients = [connect(source, service.address) for _ in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(lambda client, job: replay_through(client, *job), clients, jobs))
    assert not any(client.lost for client in clients)
    for (recorded, settings), answers in zip(jobs, results, strict=True):
        assert [answer.tokens for answer in answers] == [each.answer for each in recorded]
        if not shrink:
            assert [a.rounds for a in answers] == [a.rounds for a in replay(recorded, speculators[kind], settings)]


def test_a_served_block_drafter_gives_the_rounds_of_replay_and_keeps_to_its_block(source, verifier, serve, tmp_path):
    drafter = make_drafter(source, "dspark", block_size=3)
    save_drafter(drafter, tmp_path, {}, {})
    service, base = serve(str(tmp_path), shrink=False), replace(SETTINGS, k=3, fallback="auto", batch_size=2)
    kinds = [base, base, replace(base, width=2, temperature=1.0), replace(base, fallback="redraft", cutoffs=[0.1])]
    jobs = [(recordings(verifier, drafter, tiny.requests(3, seed, 12), each), each) for seed, each in enumerate(kinds)]
    clients = [connect(source, service.address, base) for _ in jobs]
    with ThreadPoolExecutor(len(jobs)) as pool:
        results = list(pool.map(lambda client, job: replay_through(client, *job), clients, jobs))
    for (recorded, settings), answers in zip(jobs, results, strict=True):
        assert [a.rounds for a in answers] == [a.rounds for a in replay(recorded, LocalSpeculator(drafter), settings)]
        assert any(answer.redrafts for answer in answers) == (settings.fallback == "redraft")
    unaware = replay_through(clients[0], jobs[0][0], replace(base, k=5))  # as `auto` is without a checkpoint
    assert [a.rounds for a in unaware] == [a.rounds for a in results[0]]
    with pytest.raises(ForedraftError, match=r"decode.k=4 must be auto, or at most the 3 tokens"):
        connect(source, service.address, k=4)


@pytest.mark.parametrize(
    "changes", [{}, {"batch_size": 3, "budget": 40}, {"temperature": 1.0, "sampler": "rejection"}], ids=str
)
def test_an_engine_alone_gets_the_rounds_of_its_own_speculator(source, verifier, speculators, serve, changes):
    settings, batch = replace(SETTINGS, service=serve().address, **changes), tiny.requests(4)
    with Engine(None, settings, TargetSettings(name=source.name, compile=False)) as engine:
        answers = finished(engine.run(batch))
        assert not engine.speculator_lost
    expected = tiny.run(verifier, speculators["eagle3"], batch, settings)
    assert [(a.tokens, a.rounds) for a in answers] == [(a.tokens, a.rounds) for a in expected]


def test_the_defaults_reach_a_service_at_first_contact(source, verifier, checkpoints, serve, caplog):
    settings, batch = DecodeSettings(dtype="float32", service=serve().address, service_timeout=60), tiny.requests(3)
    with Engine(checkpoints["eagle3"], settings, TargetSettings(compile=False)) as engine:
        answers = finished(engine.run(batch))
        assert not engine.speculator_lost and "Going on without" not in caplog.text
    assert any(each.draft for answer in answers for each in answer.rounds)
    assert [a.tokens for a in answers] == [a.tokens for a in tiny.run(verifier, None, batch, DecodeSettings("ar"))]


def test_the_service_uses_its_own_fan_out_rule_and_never_a_clients(source, verifier, serve, caplog, monkeypatch):
    service = serve(decode=replace(SETTINGS, fanout_rule={"_target_": "tiny.only_node", "node": 1}))
    settings = replace(SETTINGS, fanout_rule={"_target_": "tiny.only_node", "node": 0}, batch_size=3)
    assert "fanout_rule" not in protocol.write_settings(settings)
    monkeypatch.setattr(protocol, "write_settings", asdict)  # a client that sends it all the same
    answers = run(verifier, connect(source, service.address, settings), tiny.requests(6), settings)
    assert tiny.hit_nodes(answers) == {1}
    assert caplog.text.count("fan-out rule is not sent") == 1


class Desk:
    """A scheduler, driven by hand."""

    def __init__(self, drafter, count, **settings):
        self.scheduler = scheduler = Scheduler(drafter, ServeSettings(**settings))
        scheduler.crowded, self.width = True, 32 * len(drafter.taps)
        self.requests = [scheduler.new_request(b"", SETTINGS, 400) for _ in range(count)]
        scheduler.ask({request: join(number, self.width) for number, request in enumerate(self.requests)}, False)

    def answer(self, number, hit):
        request = self.requests[number]
        guessed = [place[1:] for place in request.branches.index if place[0] == number] if request.branches else []
        node, token = guessed[0] if hit else next((0, token) for token in range(32) if (0, token) not in guessed)
        tokens = [*request.draft.tokens[:node], token]
        self.scheduler.ask({request: Verdict(number, 0, node, tokens, torch.ones(len(tokens), self.width))}, False)

    def finish(self):
        return [self.scheduler.work() for _ in iter(lambda: self.scheduler.busy, False)]


@torch.inference_mode()
def test_hits_leave_at_once_and_misses_overtake_guesses(speculators):
    desk = Desk(speculators["eagle3"].drafter, 3)
    assert desk.finish() == ["redraft", "glue", *["branches"] * SETTINGS.depth]
    desk.answer(0, hit=True)
    assert desk.requests[0].draft.hit and not desk.scheduler.waiting
    assert [desk.scheduler.work(), desk.scheduler.work()] == ["glue", "branches"]
    desk.answer(1, hit=False)
    desk.answer(2, hit=False)
    assert desk.scheduler.work() == "redraft" and desk.scheduler.batch == desk.requests[1:]
    assert desk.finish() == [*["branches"] * (SETTINGS.depth - 1), "glue", *["branches"] * SETTINGS.depth]


@torch.inference_mode()
def test_budgets_shrink_under_load_and_come_back(speculators):
    desk = Desk(speculators["eagle3"].drafter, 8, budget=8)

    def play(rounds, passes):
        for _ in range(rounds):
            passes()
            for number in range(8):
                desk.answer(number, hit=False)
        desk.finish()
        return desk.requests[0].branches.nodes.shape[1]

    assert play(3, desk.scheduler.work) == 1
    assert play(13, desk.finish) == SETTINGS.budget


@torch.inference_mode()
def test_long_prompts_join_in_turn(speculators, monkeypatch):
    monkeypatch.setattr("foredraft.inference.service.scheduler.READ_AT_ONCE", 8)
    assert Desk(speculators["eagle3"].drafter, 5).finish()[:4] == ["redraft", "redraft", "redraft", "glue"]


@torch.inference_mode()
def test_a_round_that_got_no_guesses_is_still_read(speculators):
    drafts = []
    for hurried in False, True:
        desk = Desk(speculators["eagle3"].drafter, 1)
        desk.finish()
        desk.answer(0, hit=True)
        if not hurried:
            desk.finish()
        request, tokens = desk.requests[0], [*desk.requests[0].draft.tokens, 0]
        desk.scheduler.ask({request: Verdict(0, 0, 5, tokens, torch.ones(6, 96))}, False)
        desk.finish()
        drafts.append(request.kv[..., : request.cached, :])
    torch.testing.assert_close(*drafts)


@torch.inference_mode()
def test_nothing_left_in_a_scratch_cache_reaches_the_next_batch(speculators):
    sent = []
    for leftover in 0.0, torch.nan:
        desk = Desk(speculators["eagle3"].drafter, 2)
        for scratch in desk.scheduler.for_misses, desk.scheduler.for_guesses:
            scratch.runner.cache.reserve(4, 512)
            scratch.runner.cache.kv.fill_(leftover)
        desk.finish()
        desk.answer(0, hit=True)
        sent.append([request.draft for request in desk.requests])
    assert sent[0] == sent[1]


@torch.inference_mode()
def test_a_drafter_without_a_cache_is_served(source):
    desk = Desk(random_medusa(source).eval(), 2)
    desk.finish()
    desk.answer(1, hit=True)
    assert desk.requests[1].draft.hit and len(desk.requests[1].draft.tokens) == SETTINGS.depth


def test_malformed_messages_are_refused_and_disturb_nobody(source, verifier, speculators, serve, caplog):
    caplog.set_level(logging.DEBUG, "foredraft")
    service = serve(shrink=False)
    generator = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks/malformed.py"))["send_malformed"]
    replies, kinds = generator(service.address, source, 1500), []
    (answer,) = run(
        verifier,
        connect(source, service.address),
        [LONG],
        each_round=lambda _: kinds.extend(next(replies) for _ in "abc"),
    )
    assert kinds + list(replies) == ["refused"] * 1500
    assert answer.rounds == tiny.run(verifier, speculators["eagle3"], [LONG], SETTINGS)[0].rounds
    assert not caplog.records


def test_a_session_answers_to_its_own_connection_and_secret_alone(source, serve):
    service = serve()
    first, second, third = clients = [connect(source, service.address) for _ in range(3)]
    for client in clients:
        client.begin(SETTINGS, 1, 64, None)
        client.propose([join()])
    for client, secret in (second, first.welcome["session"]), (third, "0" * 32):
        client.link.send("bye", session=secret)
        with pytest.raises(Refused, match="no such session"):
            client.link.receive("drafts", 60)
    assert first.propose([Verdict(0, 0, 0, [6], torch.ones(1, 96))])[0].hit is not None


NONSENSE = {
    "noise": lambda number, draft: b"noise",
    "no drafts": lambda number, draft: protocol.pack("drafts", number=number, drafts=[]),
    "another kind": lambda number, draft: protocol.pack("welcome", number=number),
    "silence": lambda number, draft: protocol.pack("ping"),
    **{
        name: lambda number, draft, wrong=wrong: protocol.pack(
            "drafts", number=number, drafts=[draft._replace(**wrong)]
        )
        for name, wrong in {
            "unknown tokens": {"tokens": [10**6] * 5},
            "no tokens": {"tokens": [], "parents": []},
            "too many": {"tokens": [5] * 6, "parents": [0] * 6},
            "no tree": {"parents": [0, 3, 2, 1, 4]},
            "probabilities": {"probabilities": torch.full((5, 28), 1 / 28)},
        }.items()
    },
}


@pytest.mark.parametrize("fault", NONSENSE)
def test_a_verifier_goes_on_alone_after_nonsense_and_joins_again(source, verifier, serve, caplog, fault):
    service, rounds = serve(), iter(range(10**6))
    honest = service._send

    def send(peer, kind, **fields):
        if kind == "drafts" and next(rounds) == 3:
            service.socket.send_multipart([peer, NONSENSE[fault](fields["number"], fields["drafts"][0])])
        else:
            honest(peer, kind, **fields)

    service._send, client = send, connect(source, service.address)
    settings = replace(SETTINGS, temperature=0.8, service_timeout=1 if fault == "silence" else 60)
    (answer,) = run(
        verifier,
        client,
        [replace(LONG, max_new_tokens=60)],
        settings,
        lambda _: time.sleep(0 if client.welcome else 0.05),
    )
    assert client.lost and "Going on without the service" in caplog.text
    assert [each.hit for each in answer.rounds].count(None) >= 2


def test_a_replica_takes_over_in_the_middle_of_answers(source, verifier, speculators, serve):
    services = {service.address: service for service in (serve(), serve())}
    client, seen = connect(source, list(services)), iter(range(10**6))

    def each_round(_):
        if next(seen) == 8:
            stop(services[str(client.replicas[0])])
        time.sleep(0 if client.welcome else 0.02)

    batch = [replace(LONG, max_new_tokens=80), Request([2, 9, 3], 80)]
    for answer in run(verifier, client, batch, replace(SETTINGS, batch_size=2), each_round):
        # The draft after joining again is that of a speculator that had the whole text as its prompt.
        again = max(at for at, each in enumerate(answer.rounds) if each.hit is None)
        known = len(answer.tokens) - sum(each.accepted + 1 for each in answer.rounds[again:])
        rest = Request(answer.request.prompt + answer.tokens[: known - 1], len(answer.tokens) - known + 1)
        assert again and answer.rounds[again:] == tiny.run(verifier, speculators["eagle3"], [rest], SETTINGS)[0].rounds


def test_the_command_is_killed_and_restarted_in_the_middle_of_an_answer(source, verifier, checkpoints, serve, tmp_path):
    address, restarted = f"ipc://{tmp_path}/s", []
    keys = f"checkpoint={checkpoints['eagle3']} serve.address={address} serve.metrics=null target.compile=false"
    with subprocess.Popen(
        [sys.executable, "-m", "foredraft", "serve", *keys.split()], stdout=subprocess.PIPE
    ) as process:
        try:
            assert process.stdout.readline().decode() == f"decode.service={address}\n"
            client = connect(source, address)

            def each_round(answer):
                if len(answer.rounds) == 3:
                    process.kill()
                    process.wait()
                if client.lost == 3 and not restarted:
                    restarted.append(serve(address=address))
                time.sleep(0 if client.welcome else 0.05)

            (answer,) = run(verifier, client, [replace(LONG, max_new_tokens=100)], each_round=each_round)
        finally:
            process.kill()
    assert restarted and len(answer.rounds) > 3


def test_a_service_that_is_away_at_the_start_is_joined_later(source, serve, tmp_path, caplog):
    settings = replace(SETTINGS, service=f"ipc://{tmp_path}/s")
    with Engine(None, settings, TargetSettings(name=source.name, compile=False)) as engine:
        (alone,) = finished(engine.run([replace(LONG, max_new_tokens=9)]))
        assert engine.speculator_lost and not alone.rounds and caplog.text.count("nothing listens there") == 1
        serve(address=settings.service)
        assert eventually(lambda: finished(engine.run([alone.request]))[0].rounds)


def test_evaluate_reaches_the_service_and_stores_no_key(source, prompts, serve, tmp_path):
    keys = tmp_path / "keys"
    decoding = replace(SETTINGS, service=serve(keys=str(keys)).address, service_keys=str(keys))
    config = Config(out=str(tmp_path / "out"), target=TargetSettings(name=source.name, compile=False), decode=decoding)
    results = stages.evaluate(replace(config, eval=EvalSettings(path=prompts, limit=8, modes=["ar", "ssd"])))
    assert results["modes"]["ssd"]["hit_rate"] > 0 and not results["speculator_lost"]
    secret = zmq.auth.load_certificate(keys / "verifier.key_secret")[1].decode()
    assert json.dumps(secret)[1:-1] not in (tmp_path / "out/results.json").read_text()
    assert not any(path.stat().st_mode & 0o077 for path in [keys, *keys.glob("*.key*")])


def test_only_the_right_keys_are_admitted(source, serve, tmp_path):
    locked, other, plain = serve(keys=str(tmp_path / "a")), serve(keys=str(tmp_path / "b")), serve()
    for name, wrong in ("stranger", "verifier.key_secret"), ("misled", "service.key"):
        shutil.copytree(tmp_path / "a", tmp_path / name)
        shutil.copy(tmp_path / "b" / wrong, tmp_path / name)
    for service, keys in (locked, "stranger"), (locked, "misled"), (locked, None), (plain, "a"):
        with pytest.raises(ForedraftError, match=r"cannot be used: .*decode.service_keys"):
            connect(source, service.address, service_keys=keys and str(tmp_path / keys))
    assert connect(source, other.address, service_keys=str(tmp_path / "b")).taps
    (tmp_path / "b/verifier.key_secret").chmod(0o644)
    (tmp_path / "a/service.key").write_text("public-key = short")
    for keys, told in ("b", "chmod 600"), ("a", "is not a CURVE key"), ("none", "has no service.key"):
        with pytest.raises(ForedraftError, match=told):
            connect(source, locked.address, service_keys=str(tmp_path / keys))


def test_other_addresses_than_loopback_are_refused_without_keys(source, serve, monkeypatch):
    assert Address.parse(ServeSettings().address, "").local and Address.parse(ServeSettings().metrics, "").local
    with pytest.raises(ForedraftError, match=r"set serve.metrics_tls"):
        serve(metrics="0.0.0.0:0")
    for method in "bind", "connect":  # the refusal comes before any socket is used
        monkeypatch.setattr(zmq.Socket, method, None)
    for address in "0.0.0.0:0", "[::]:0", "tcp://drafter.invalid:7710":
        with pytest.raises(ForedraftError, match=r"not loopback.*set serve.keys"):
            serve(address=address)
        with pytest.raises(ForedraftError, match=r"not loopback.*set decode.service_keys"):
            ServiceSpeculator(replace(SETTINGS, service=address), source)
    for address in "7710", "*:7710", "127.0.0.1:70000", "127.0.0.1;a:1":
        with pytest.raises(ForedraftError, match="must be HOST:PORT"):
            serve(address=address)


def test_a_busy_address_is_named_and_left_alone(source, serve, tmp_path):
    tcp, unix = serve(metrics="127.0.0.1:0"), serve(address=f"ipc://{tmp_path}/s")
    (tmp_path / "file").write_text("kept")
    for address in tcp.address, unix.address, f"ipc://{tmp_path}/file":
        with pytest.raises(ForedraftError, match=r"serve.address=.* already in use"):
            serve(address=address)
    with pytest.raises(ForedraftError, match=r"serve.metrics=.* already in use"):
        serve(metrics=tcp.monitor.url.removeprefix("http://"))
    assert connect(source, unix.address).taps and (tmp_path / "file").read_text() == "kept"
    assert not (tmp_path / "s").stat().st_mode & 0o077


def test_the_handshake_names_what_differs(source, checkpoints, serve, tmp_path):
    settings = replace(SETTINGS, service=serve().address)
    with pytest.raises(ForedraftError, match="other taps"):
        Engine(checkpoints["mtp"], settings)
    with pytest.raises(ForedraftError, match="another target"):
        connect(tiny.make_target(tmp_path, seed=5), settings.service)
    with pytest.raises(ForedraftError, match=r"decode.k times decode.width"):
        connect(source, settings.service, k=10, width=7)
    client = ServiceSpeculator(settings, source)
    client.digest = "other weights"
    with pytest.raises(ForedraftError, match="another drafter"):
        client.connect(settings)
    link = Link(Address.parse(settings.service, ""), None)
    link.socket.send(protocol.HEADER.pack(protocol.MAGIC, 2, 0) + b"{}")
    with pytest.raises(Refused, match="protocol 1 and the other 2"):
        link.receive("welcome", 60)


@pytest.mark.parametrize(
    ("limit", "told"),
    [
        ({"clients": 1}, "serve.clients=1"),
        ({"context": 100, "tokens": 150}, "serve.tokens=150"),
        ({"context": 20}, "serve.context=20"),
        ({"message_mb": 0.01}, "serve.message_mb=0.01"),
    ],
)
def test_past_a_limit_the_verifier_is_told_and_goes_on(source, verifier, serve, caplog, limit, told):
    service = serve(**limit)
    other, client = connect(source, service.address), connect(source, service.address)
    assert eventually(lambda: not service.sessions.open)
    other.begin(SETTINGS, 1, 100, None)
    batch = [Request([2, *[7] * 40, 3], 20), Request([2, 3], 12), Request([2, 8, 3], 12)]
    answers = run(verifier, client, batch, replace(SETTINGS, batch_size=3))
    assert caplog.text.count(told) == 1
    drafted = [any(each.depth is not None for each in answer.rounds) for answer in answers]
    assert drafted == [False, *[not {"clients", "tokens"} & limit.keys()] * 2]


def test_a_verifier_whose_branches_cannot_fit_is_refused(source, serve, caplog):
    service, sampled = serve(), replace(SETTINGS, k=28, budget=64, temperature=1.0, sampler="rejection")
    client = connect(source, service.address)
    assert eventually(lambda: not service.sessions.open)
    service.sessions.memory_left = 10**8
    client.begin(SETTINGS, 1000, 2, None)
    assert client.welcome
    client.begin(sampled, 1000, 2, None)
    assert not client.welcome and "1000 requests of 2 tokens take 0.4 GB with their branches" in caplog.text
    assert service.sessions.memory_left == 10**8


def test_penalties_and_extreme_settings_change_nothing_through_a_service(source, verifier, serve):
    address = serve().address
    batch = [replace(request, penalties=Penalties(1.2, 0.4, 0.3)) for request in tiny.requests(2)]
    for changes in (
        {"temperature": 1e-39, "k": 3, "width": 2000, "nodes": 6},
        {"temperature": 1e300, "top_p": 1e-46, "top_k": 10**30},
    ):
        client = connect(source, address, **changes)
        answers = run(verifier, client, batch, replace(SETTINGS, **changes))
        assert not client.lost and any(each.accepted for answer in answers for each in answer.rounds)


def test_an_oversized_message_ends_its_connection(serve):
    link = Link(Address.parse(serve(message_mb=0.01).address, ""), None)
    link.send("hello", padding=torch.zeros(10_000))
    with pytest.raises(Refused, match="hung up"):
        link.receive("welcome", 60)


@pytest.mark.parametrize("cause", ["gone", "idle"])
def test_a_client_that_vanishes_or_idles_is_freed_and_counted(source, serve, cause):
    service = serve(idle=60 if cause == "gone" else 1, metrics="127.0.0.1:0")
    client = connect(source, service.address)
    client.begin(SETTINGS, 1, 64, None)
    client.propose([join()])
    (cache,) = (weakref.ref(t.kv) for session in service.sessions.open.values() for t in session.requests.values())

    url = service.monitor.url
    if cause == "gone":
        client.close()
    gc.disable()  # it must not take a collection
    try:
        assert eventually(lambda: cache() is None)
    finally:
        gc.enable()
    lines = f'dropped_clients_total{{cause="{cause}"}} 1', 'rounds_total{outcome="join"} 1', "reserved_tokens 0"
    assert eventually(lambda: all(f"foredraft_{line}" in get(url, "/metrics")[1] for line in lines))
    assert get(url, "/health")[0] == 200
    service.stopping = True
    service.thread.join()
    service.monitor.beat -= 60
    assert get(url, "/health")[0] == 503


@pytest.mark.skipif(not shutil.which("openssl"), reason="makes a certificate with openssl")
def test_metrics_under_tls_need_a_certificate(serve, tmp_path):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], cwd=tmp_path, check=True)
    with pytest.raises(ForedraftError, match=r"serve.metrics_tls=.*clients.pem"):
        serve(metrics="127.0.0.1:0", metrics_tls=str(tmp_path))
    shutil.copy(tmp_path / "cert.pem", tmp_path / "clients.pem")
    url = serve(metrics="127.0.0.1:0", metrics_tls=str(tmp_path)).monitor.url
    context = ssl.create_default_context(cafile=tmp_path / "cert.pem")
    with pytest.raises(OSError):
        get(url, "/metrics", context)
    context.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    assert "foredraft_clients 0" in get(url, "/metrics", context)[1]


def test_a_failed_batch_costs_its_clients_a_join_and_logs_none_of_it(source, verifier, serve, caplog):
    service = serve()
    scratch = service.scheduler.for_guesses

    def fail(*_):
        del scratch.load
        raise RuntimeError("the user's text")

    scratch.load, client = fail, connect(source, service.address)
    batch = [replace(LONG, max_new_tokens=60)]
    (answer,) = run(verifier, client, batch, each_round=lambda _: time.sleep(0 if client.welcome else 0.05))
    assert any(each.hit for each in answer.rounds)
    assert "RuntimeError" in caplog.text and "user's text" not in caplog.text
