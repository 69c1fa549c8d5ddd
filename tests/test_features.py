"""The target's pass for training: batched, kept in memory, cached on disk and shared by a sweep."""

import logging
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from safetensors.torch import load_file

from foredraft import stages
from foredraft.data.corpus import Corpus
from foredraft.inference.settings import DecodeSettings
from foredraft.models.errors import ForedraftError
from foredraft.models.targets.fused import FusedModel
from foredraft.train import features
from foredraft.train.features import Features, LocalReader, sweep
from foredraft.train.settings import TrainSettings

TEXTS = [request.prompt for request in tiny.requests(6)]
EXACT = {"atol": 0, "rtol": 0} if tiny.DEVICE.type == "cpu" else {}


def make(verifier, taps=(2, 4, 5), identity="a", answers="a", memory_gb=0.0, revisits=False, cache=None):
    verifier.configure(DecodeSettings(), taps)
    settings = TrainSettings(memory_gb=memory_gb, cache=cache and str(cache))
    corpus = SimpleNamespace(folder=Path(answers), shards=1)
    return Features(LocalReader(verifier), {"weights": identity}, corpus, settings, revisits)


@pytest.fixture
def read(verifier):
    """The tokens that the target reads from now on."""
    rows = []
    hook = verifier.target.model.embedding.register_forward_hook(lambda _, inputs, __: rows.extend(inputs[0].tolist()))
    yield rows
    hook.remove()


def test_texts_read_together_equal_texts_read_alone(verifier, monkeypatch):
    verifier.configure(DecodeSettings(), (0, 4, 9))
    monkeypatch.setattr(verifier.target.cache, "chunk", 8)
    torch.testing.assert_close(verifier.read(TEXTS), [verifier.features(text) for text in TEXTS])


@pytest.mark.parametrize("taps", [(2, 4, 5), (9,), (0, 8, 9)])
def test_kept_and_cached_states_are_the_targets_own(verifier, read, tmp_path, taps):
    kept, cached = make(verifier, taps, memory_gb=1, revisits=True), make(verifier, taps, cache=tmp_path)
    expected = [verifier.features(text) for text in TEXTS]
    torch.testing.assert_close((kept(TEXTS), cached(TEXTS)), (expected, expected), **EXACT)
    read.clear()
    torch.testing.assert_close((kept(TEXTS), make(verifier, taps, cache=tmp_path)(TEXTS)), (expected,) * 2, **EXACT)
    assert not read


def test_memory_holds_no_more_than_it_is_given_however_much_data_there_is(verifier):
    kept = make(verifier, memory_gb=2e-5, revisits=True)
    kept([request.prompt for request in tiny.requests(30)])
    held = sum(state.untyped_storage().nbytes() for states in kept.memory.texts.values() for state in states.values())
    assert 1e4 < held <= 2e4


def test_the_cache_tells_targets_taps_and_dtypes_apart(source, verifier, tmp_path):
    half = tiny.load_verifier(source, "bfloat16", tiny.DEVICE, compile=False)
    for model, changes in (verifier, {}), (verifier, {"identity": "b"}), (verifier, {"taps": (2, 4, 6)}), (half, {}):
        make(model, cache=tmp_path, **changes)(TEXTS[:1])
    assert len(list(tmp_path.glob("*/*/*.safetensors"))) == 4


def test_the_cache_says_its_size_first_and_refuses_a_small_disk(verifier, tmp_path, monkeypatch):
    cached, said = make(verifier, cache=tmp_path), []
    monkeypatch.setattr(logging.getLogger(features.__name__), "info", lambda _, *figures: said.append(figures))
    cached.make_room(TEXTS)
    assert not list(tmp_path.rglob("*.safetensors"))
    cached(TEXTS)
    written = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert written <= said[0][1] * 1e9 <= written + 5000 * len(TEXTS)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    cached.make_room(TEXTS)
    with pytest.raises(ForedraftError, match=r"train\.cache=.* needs"):
        cached.make_room([[5, 6, 7]])


def test_the_cache_outlives_a_kill_damage_and_a_second_writer(source, tmp_path):
    runs = [make(tiny.verifier_for(source), cache=tmp_path) for _ in range(2)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda run: run(TEXTS), runs)
    killed, damaged, *_ = files = sorted(tmp_path.rglob("*.safetensors"))
    killed.rename(killed.with_name(f".{killed.name}.partial"))
    damaged.write_bytes(damaged.read_bytes()[:-9])
    torch.testing.assert_close((second, runs[0](TEXTS)), (first, first), **EXACT)
    assert sorted(tmp_path.rglob("*.safetensors*")) == files


def test_one_pass_feeds_a_sweep(verifier, read):
    with sweep():
        first = make(verifier, memory_gb=1)(TEXTS)
        read.clear()
        torch.testing.assert_close(make(verifier, memory_gb=1)(TEXTS), first, **EXACT)
        states = make(verifier, (9,), memory_gb=1)(TEXTS)  # as for MTP
        assert not read and all(torch.equal(taps, state) for (_, taps), (state, _) in zip(states, first, strict=True))
        make(verifier, identity="b", memory_gb=1)(TEXTS)
        assert len(read) == len(TEXTS)
        assert not make(verifier, identity="b", answers="b", memory_gb=1).memory.used
    make(verifier, identity="b", memory_gb=1)(TEXTS)
    assert len(read) == 2 * len(TEXTS)


def test_a_cache_and_a_sweep_change_no_weight(source, prompts, tmp_path, monkeypatch):
    def train(name, memory_gb=0, cache=None):
        config = tiny.config(source, tmp_path / name, prompts, steps=2, memory_gb=memory_gb, cache=cache)
        config.data.folder, config.data.states_gb = str(tmp_path / "answers"), 0
        return load_file(stages.train(config) / "model.safetensors")

    plain = train("plain")
    assert {path.stem for path in (tmp_path / "plain").rglob("*.safetensors")} == {"model", "state"}
    with sweep():
        filling = train("filling", cache=str(tmp_path / "cache"), memory_gb=1)
        monkeypatch.setattr(FusedModel, "forward", None)
        swept = train("swept", memory_gb=1)
    cached = train("cached", cache=str(tmp_path / "cache"))
    torch.testing.assert_close([filling, swept, cached], [plain] * 3, **EXACT or {"atol": 1e-3, "rtol": 1e-2})


def test_the_data_stage_leaves_the_states_that_training_reads(source, verifier, prompts, tmp_path, monkeypatch):
    config = tiny.config(source, tmp_path, prompts, steps=2)
    corpus = Corpus.open(stages.data(config))
    texts = [(prompt + answer)[:-1] for prompt, answer in (corpus[index] for index in range(len(corpus)))]
    stored = make(verifier, answers=corpus.folder)(texts)
    torch.testing.assert_close(stored, [verifier.features(text) for text in texts], atol=1e-4, rtol=2**-8)
    other_taps = make(verifier, (1, 4), answers=corpus.folder)(texts)
    torch.testing.assert_close(other_taps, [verifier.features(text) for text in texts], **EXACT)

    monkeypatch.setattr(FusedModel, "forward", None)
    stages.train(config)
    assert not (corpus.folder / "states").exists()


def test_stored_states_that_are_damaged_or_gone_are_computed(source, verifier, prompts, tmp_path):
    corpus = Corpus.open(stages.data(tiny.config(source, tmp_path, prompts)))
    text, opened = (corpus[0].prompt + corpus[0].answer)[:-1], make(verifier, answers=corpus.folder)
    (path,) = (corpus.folder / "states").iterdir()
    path.write_bytes(path.read_bytes()[:-9])
    computed = opened([text]) + make(verifier, answers=corpus.folder)([text])
    torch.testing.assert_close(computed, [verifier.features(text)] * 2, **EXACT)


def test_the_stored_states_keep_to_their_room(source, prompts, tmp_path):
    config = tiny.config(source, tmp_path, prompts)
    config.data.states_gb, config.data.batch_size = 6e-5, 10
    sizes = [path.stat().st_size for path in (stages.data(config) / "states").iterdir()]
    assert len(sizes) == 2 and all(1e4 < size < 3e4 + 1000 for size in sizes)
