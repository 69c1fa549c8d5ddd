"""Taps from a server: a real one on loopback, which speaks as vLLM's does unless a test changes it."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import closing, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import uuid4

import pytest
import tiny
import torch
import zoo
from filelock import FileLock
from safetensors.torch import load_file, save_file

from foredraft import commands, pipeline, stages
from foredraft.data.corpus import Corpus
from foredraft.dry_run import needs
from foredraft.models.common.files import write_json
from foredraft.models.errors import ForedraftError
from foredraft.models.formats import hub_rows
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.fp8 import quantise
from foredraft.models.source import Source
from foredraft.models.targets.architecture import decoder_layers
from foredraft.train.feed import Feed
from foredraft.train.settings import TapServerSettings
from foredraft.train.tap_server import TapServer, serve_command

TAPS = (2, 4, 5)
TEXTS = [request.prompt for request in tiny.requests(3)]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send({"data": [{"id": self.server.name, "max_model_len": self.server.context}]})

    def do_POST(self):
        """As in vLLM, the file is locked before the reply and written after it."""
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with server.turn:
            choice, tensors = server.complete(body)
        path = server.folder / f"cmpl-{body['request_id']}-0-{uuid4().hex[:8]}.safetensors"
        with FileLock(f"{path}.lock"):
            self.send({"choices": [choice], "kv_transfer_params": server.announce(path)})
            server.write(tensors, path)

    def send(self, reply):
        content = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(content)

    def log_message(self, *_):
        pass


class Vllm(ThreadingHTTPServer):
    def __init__(self, source, model, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.name, self.context, self.tokenizer = source.name, source.context, source.tokenizer
        self.model, self.turn = model.cpu(), threading.Lock()
        self.ids, self.folder = [*TAPS, 8], folder / "layers-2,4,5,8"
        self.announce, self.write = lambda path: {"hidden_states_path": str(path)}, save_file
        self.asked, self.reasons = [], iter(())
        self.settings = TapServerSettings(f"http://127.0.0.1:{self.server_port}", concurrency=3, retries=2)

    @torch.no_grad()
    def complete(self, body):
        prompt = self.tokenizer.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"]
        self.asked.append(prompt)
        unnormed = []
        with decoder_layers(self.model)[-1].register_forward_hook(lambda _, __, state: unnormed.append(state)):
            output = self.model(torch.tensor([prompt]), output_hidden_states=True)
        states = torch.cat([*output.hidden_states[:-1], *unnormed])[self.ids].transpose(0, 1).contiguous()
        top = output.logits[0, -1].log_softmax(-1).topk(body.get("logprobs", 1))
        logprobs = {f"token_id:{token}": value for value, token in zip(*(part.tolist() for part in top), strict=True)}
        tokens = [(token + len(prompt)) % 27 + 5 for token in range(body["max_tokens"])]
        choice = {
            "text": "",
            "finish_reason": next(self.reasons, "length"),
            "token_ids": tokens,
            "prompt_token_ids": prompt,
        }
        choice["logprobs"] = {"top_logprobs": [logprobs]}
        return choice, {"hidden_states": states, "token_ids": torch.tensor(prompt)}

    def read(self, source, texts=TEXTS, taps=TAPS):
        with closing(TapServer(source, self.settings, taps, torch.float32, tiny.DEVICE)) as client:
            return list(client.read(texts))

    def files(self):
        return list(self.folder.iterdir())


@pytest.fixture
def serve(tmp_path):
    servers = []

    def start(source, model):
        servers.append(Vllm(source, model, tmp_path))
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,)).start()
        return servers[-1]

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def server(serve, source):
    return serve(source, tiny.reference(source))


@pytest.fixture
def config(source, prompts, server, tmp_path):
    return tiny.config(source, tmp_path / "out", prompts, steps=3, server=server.settings)


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "granite", "lfm2", "phi"])
def test_the_teacher_reads_what_the_familys_head_does(serve, tmp_path, family):
    source, model = zoo.make(tmp_path / "target", family)
    server = serve(source, model)
    server.ids, server.folder = [1, 2, 4], tmp_path / "layers-1,2,4"
    for text, states in zip(TEXTS, server.read(source, taps=(2, 5)), strict=True):
        expected = server.model(torch.tensor([text]), output_hidden_states=True).hidden_states
        torch.testing.assert_close(states, {"2": expected[2][0], "5": expected[4][0]})
    assert not server.files()


def test_a_run_needs_no_layer_and_trains_what_a_local_one_does(source, config, server, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "load_verifier", lambda *_, **__: pytest.fail("the target was loaded"))
        outcome = stages.run(config)
    assert outcome.results is None and outcome.serve_command and (tmp_path / "out/export/config.json").exists()
    tokens = Checkpoint(str(outcome.checkpoint)).figures["tokens_per_round"]
    assert not server.files()

    local = tiny.config(source, tmp_path / "local", str(tmp_path / "out/data"), steps=3)
    served, ours = (load_file(folder / "model.safetensors") for folder in (outcome.checkpoint, stages.train(local)))
    torch.testing.assert_close(served, ours, atol=2e-3, rtol=0)
    server.asked.clear()
    commands.run(config)
    assert not server.asked and f"{tokens:.2f} tokens a round" in capsys.readouterr().out


def test_a_rank_asks_ahead_for_its_own_batches(source, config, server, monkeypatch):
    corpus, asked = Corpus.open(stages.data(config)), []
    settings = replace(config.train, batch_tokens=1, steps=7, validation_prompts=1, test_prompts=0)
    with closing(TapServer(source, server.settings, TAPS, torch.float32, tiny.DEVICE)) as client:
        read = client.read
        monkeypatch.setattr(client, "read", lambda texts: asked.extend(texts) or read(texts))
        feed = Feed(corpus, client, settings, seed=0, ranks=2, rank=1)
        batches = [step[1] for step in feed.from_step(1)]
        texts = [(prompt + answer)[:-1] for prompt, answer in (corpus[index] for (index,) in batches)]
        for done, (batch, text) in enumerate(zip(batches, texts, strict=True), start=1):
            assert feed.packed(batch).tokens.tolist() == text[1:]
            assert asked == texts[: done + client.ahead]


def another_head(server):
    server.model.lm_head.weight.data.copy_(server.model.lm_head.weight.data.flip(0))


def changed(name, change):
    return {"write": lambda tensors, path: save_file(tensors | {name: change(tensors[name]).contiguous()}, path)}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"name": "org/other"}, "serves org/other, not"),
        (another_head, "runs another model than target.name="),
        ({"ids": [2, 4, 6, 8], "folder": "layers-2,4,6,8"}, r"gives layers \[2, 4, 6, 8\], .* needs \[2, 4, 5, 8\]"),
        ({"ids": [2, 4, 5, 7]}, "the last of its layer ids is not 8"),
        ({"ids": [2, 4, 8]}, r"states of shape \[\d+, 3, 32\], not \[\d+, 4, 32\]"),
        ({"folder": "states"}, "name does not give its layer ids"),
        ({"announce": lambda _: None}, "gives no hidden states"),
        ({"announce": lambda path: {"hidden_states_path": f"{path.parent}/absent/{path.name}"}}, "that both see"),
        (changed("hidden_states", lambda states: states[..., :16]), "states of shape"),
        (changed("hidden_states", lambda states: states.int()), "torch.int32 states"),
        (changed("token_ids", lambda tokens: tokens + 1), "states of another text"),
        ({"write": lambda _, path: path.write_bytes(b"cut")}, "did not finish writing"),
    ],
)
def test_a_wrong_server_is_refused_before_any_work_with_the_command(config, server, tmp_path, fault, message):
    if callable(fault):
        fault(server)
    else:
        vars(server).update(fault)
    server.folder = tmp_path / server.folder
    with pytest.raises(ForedraftError, match=rf"^train\.server\.url=.*{message}.* Start it with: ids=2,4,5,8; "):
        stages.train(config)
    assert not Path(config.out).exists()


def test_a_server_that_comes_back_as_another_is_refused(source, server):
    with closing(TapServer(source, server.settings, TAPS, torch.float32, tiny.DEVICE)) as client:
        another_head(server)
        with pytest.raises(ForedraftError, match="runs another model"):
            list(client.read(TEXTS[:1]))


def test_an_aborted_request_and_a_file_that_was_never_written_are_asked_for_again(source, server):
    expected, writes = server.read(source), iter([False, False])
    server.reasons = iter(["abort"])
    server.write = lambda tensors, path: next(writes, True) and save_file(tensors, path)
    torch.testing.assert_close(server.read(source), expected)
    assert not server.files()


def test_only_a_requests_own_file_is_read_or_deleted(source, config, server):
    server.folder.mkdir()
    other = server.folder / "cmpl-another-0-1234abcd.safetensors"
    lock = Path(f"{other}.lock")
    save_file(server.complete({"prompt": TEXTS[0], "max_tokens": 1})[1], other)
    lock.touch()
    server.write = lambda _, path: path.symlink_to(other)
    with pytest.raises(ForedraftError, match="did not finish writing"):
        server.read(source)
    server.announce, server.write = lambda _: {"hidden_states_path": str(other)}, save_file
    with pytest.raises(ForedraftError, match="not this request's file"):
        server.read(source)
    stages.data(replace(config, data=replace(config.data, limit=2)))
    assert other.exists() and lock.exists()


def test_a_short_context_and_joint_training_are_refused(config, server):
    stages.data(config)
    server.context = 30
    with pytest.raises(ForedraftError, match=r"takes 30 tokens: set its --max-model-len to \d+"):
        stages.train(config)
    with pytest.raises(ForedraftError, match=r"train\.joint=true must be false"):
        replace(config.train, joint=True)


def test_a_shell_gives_vllm_the_ids_and_a_private_folder_named_after_them(source, tmp_path):
    command = serve_command(source, TapServerSettings("http://localhost:8123/v1"), (1, 9))
    script, temporary = f"vllm() {{ printf '%s\\n' \"$@\"; }}; {command}", tmp_path / "a b"
    temporary.mkdir()
    printed = subprocess.check_output(["sh", "-c", script], text=True, env=os.environ | {"TMPDIR": str(temporary)})
    *start, _, speculative, _, transfer = printed.splitlines()
    assert start == ["serve", source.name, "--host", "localhost", "--port", "8123"]
    assert json.loads(speculative)["draft_model_config"]["hf_config"]["eagle_aux_hidden_state_layer_ids"] == [1, 8]
    folder = Path(json.loads(transfer)["kv_connector_extra_config"]["shared_storage_path"])
    assert folder.name == "layers-1,8" and folder.parent.stat().st_mode & 0o777 == 0o700


def test_the_dry_run_counts_no_target_and_gives_the_command(config):
    found = needs(config, "run")
    assert list(found.memory) == ["data", "train"]
    assert not any(part.name == "Target's weights" for parts in found.memory.values() for part in parts)
    assert "ids=2,4,5,8; " in str(found)


@pytest.mark.parametrize("fp8", [False, True])
def test_a_target_on_the_hub_is_known_without_downloading_its_layers(source, tmp_path, monkeypatch, fp8):
    hub, cache = tmp_path / "hub", tmp_path / "cache"
    shutil.copytree(source.name, hub, ignore=shutil.ignore_patterns("*.safetensors"))
    shards = {"ends": {}, "layers": {}}
    for name, tensor in source.weights.items():
        if fp8 and "_proj" in name:
            tensor, shards["layers"][f"{name}_scale_inv"] = quantise(tensor, (8, 8), power_of_two=False)
        shards["layers" if ".layers." in name else "ends"][name] = tensor
    for shard, tensors in shards.items():
        save_file(tensors, hub / f"{shard}.safetensors")
    files = {name: f"{shard}.safetensors" for shard, tensors in shards.items() for name in tensors}
    write_json(hub / "model.safetensors.index.json", {"weight_map": files})
    scheme = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 8]}} if fp8 else {}
    write_json(hub / "config.json", source.weights.config | scheme)
    shutil.copytree(hub, cache, ignore=shutil.ignore_patterns("layers.*"))

    def fingerprint():
        partial = Source(str(cache))
        partial.weights.on_hub = True
        return partial.fingerprint

    monkeypatch.setattr(hub_rows, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(hub_rows, "hf_hub_url", lambda _, file, revision: hub / file)
    monkeypatch.setattr(hub_rows, "_fetch", lambda path, start, size: path.read_bytes()[start : start + size])
    expected = Source(str(hub)).fingerprint
    assert fingerprint() == expected
    shutil.rmtree(hub)
    assert fingerprint() == expected
