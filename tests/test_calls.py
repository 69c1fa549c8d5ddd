"""Calls of an `Engine` from threads and from asyncio, which share its one loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import groupby
from random import Random
from types import SimpleNamespace

import pytest
import tiny
import zoo
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from foredraft.inference.api.call import Call
from foredraft.inference.api.text import TextStream
from foredraft.inference.auto.ladder import plans_by_size
from foredraft.inference.auto.tuner import TunedSettings
from foredraft.inference.engine import Engine
from foredraft.inference.loop import finished
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings, Sampling
from foredraft.models.errors import ForedraftError
from foredraft.models.settings import TargetSettings

SETTINGS = DecodeSettings("sd", 3, dtype="float32", budget=4, fallback="redraft", batch_size=4, max_new_tokens=20)
AR = replace(SETTINGS, mode="ar", batch_size=1)
OPTIONS = [
    {},
    {"temperature": 0.7, "seed": 1, "max_new_tokens": 30},
    {"temperature": 1.3, "top_p": 0.8, "seed": 2},
    {"temperature": 1.0, "top_k": 4, "seed": 3, "max_new_tokens": 5},
    {"presence_penalty": 1.5, "max_new_tokens": 12},
    {"temperature": 0.7, "seed": 4, "max_new_tokens": 1},
]


@pytest.fixture
def engine(checkpoints):
    with Engine(checkpoints["eagle3"], SETTINGS, TargetSettings(compile=False)) as engine:
        yield engine


def alone(engine, request):
    """In a run of its own, whose settings hold the sampling."""
    settings = replace(AR, **(request.sampling or Sampling())._asdict())
    return finished(engine.run([replace(request, sampling=None)], settings))[0].tokens


def submit(engine, prompt, **options):
    request = engine.request(prompt, ignore_eos=True, **options)
    return engine.scheduler.follow(Call(engine.source.tokenizer, [request], streams=True))


def test_calls_from_threads_get_the_answers_that_they_get_alone(engine):
    engine.scheduler.chunk = 7

    def ask(text, options):
        *_, (_, answer) = pieces = list(engine.stream(text, **options))
        assert "".join(piece for piece, _ in pieces) == engine.text(answer)
        return answer

    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(ask, tiny.texts(12), OPTIONS * 2))
    assert engine.scheduler.rows == 4
    assert [answer.tokens for answer in answers] == [alone(engine, answer.request) for answer in answers]


def test_asyncio_takes_text_messages_and_token_ids(engine):
    prompts = ["hello", [{"role": "user", "content": "hello"}], engine.request("hello").prompt]

    async def streamed():
        return "".join([text async for text, _ in engine.astream("hello", 5, temperature=1.0)])

    async def all_at_once():
        return await asyncio.gather(streamed(), *(engine.agenerate([each], 5, temperature=1.0) for each in prompts))

    text, *answers = asyncio.run(all_at_once())
    assert [engine.text(answer) for (answer,) in answers] == [text] * 3
    assert text == engine.text(engine.generate(["hello"], 5, temperature=1.0)[0])


def test_a_requests_own_sampling_gets_the_drafts_of_a_run_with_that_sampling(engine):
    samplings = [Sampling(), Sampling(0.7), Sampling(0.7), Sampling(1.2, 6, 0.9)]
    batch = [replace(each, max_new_tokens=12) for each in tiny.requests(4)]
    mixed = [replace(request, sampling=sampling) for request, sampling in zip(batch, samplings, strict=True)]
    ssd = replace(SETTINGS, mode="ssd")
    together = tiny.run(engine.verifier, engine.inline, mixed, ssd)
    for request, sampling, answer in zip(batch, samplings, together, strict=True):
        (single,) = tiny.run(engine.verifier, engine.inline, [request], replace(ssd, **sampling._asdict()))
        assert answer.rounds == single.rounds


def test_rounds_run_between_the_chunks_of_a_long_prompt_and_one_that_is_abandoned_frees_its_row(engine, monkeypatch):
    scheduler, target, passes = engine.scheduler, engine.verifier.target, []
    scheduler.reserve(2, 200)
    scheduler.chunk = 16
    for name in "prefill", "score":
        run = getattr(target, name)
        monkeypatch.setattr(target, name, lambda *a, name=name, run=run: passes.append(name) or run(*a))
    lengths = {"hi": 60, "ab" * 50: 4, "cd" * 40: 4}
    requests = [engine.request(text, max_new_tokens=length, ignore_eos=True) for text, length in lengths.items()]
    short, abandoned, long = calls = [Call(engine.source.tokenizer, [each], streams=False) for each in requests]
    scheduler._arrivals += calls
    while not abandoned.answers[0].done:
        scheduler._step()
        if passes.count("prefill") == 3:
            scheduler._departures.append(abandoned)
    while scheduler.running or scheduler.waiting:
        scheduler._step()
    assert passes[:18] == ["prefill", "score"] * 9 and not abandoned.answers[0].tokens
    for call in short, long:
        assert call.answers[0].tokens == alone(engine, call.answers[0].request)


def test_a_prompt_is_read_in_chunks_beside_others_by_a_target_with_recurrent_states(tmp_path):
    source, model = zoo.make(tmp_path, "lfm2")
    requests = [Request([2, 7], 6), Request([2, 8], 2), Request([2, *range(5, 20)], 3), Request([9], 3)]
    with Engine(None, AR, TargetSettings(name=source.name)) as engine:
        engine.scheduler.chunk = 4
        engine.scheduler.reserve(3, 32)
        answers = finished(update.answer for update in engine.scheduler.follow(Call(source.tokenizer, requests, False)))
    assert [answer.tokens for answer in answers] == [tiny.generated(model, request) for request in requests]


def test_the_plan_follows_the_size_of_the_batch(engine, monkeypatch):
    def plan(settings):
        k = {1: 4, 2: 2}.get(settings.batch_size)
        return TunedSettings(replace(settings, mode="sd" if k else "ar", k=k or 1))

    monkeypatch.setattr(engine.tuner, "plan", plan)
    assert [each.settings.batch_size for each in engine.scheduler.reserve(6, 128)] == [1, 2, 6]
    requests = [Request([2, 7 + row, 3], length) for row, length in enumerate((100, 50, 8, 8))]
    call = Call(engine.source.tokenizer, requests, streams=False)
    longest, *_ = answers = finished(update.answer for update in engine.scheduler.follow(call))
    monkeypatch.undo()
    assert [answer.tokens for answer in answers] == [alone(engine, request) for request in requests]
    assert [size for size, _ in groupby(len(each.draft) for each in longest.rounds)] == [2, 4]
    assert not answers[2].rounds
    settled = 100 - sum(each.accepted + 1 for each in longest.rounds)
    resumed = Request(requests[0].prompt + longest.tokens[: settled - 1], 4)
    (fresh,) = tiny.run(engine.verifier, engine.inline, [resumed], replace(SETTINGS, k=2))
    assert longest.rounds[0].draft == fresh.rounds[0].draft


def test_auto_is_ar_from_the_size_at_which_drafting_loses_and_equal_plans_are_one():
    def plan(settings):
        return TunedSettings(replace(settings, mode="ssd"), speedup=1.5 if settings.batch_size < 8 else 0.9)

    plans = plans_by_size(plan, DecodeSettings(), 24)
    assert [(each.settings.mode, each.settings.batch_size) for each in plans] == [("ssd", 4), ("ar", 24)]


def test_a_stream_outlives_a_run_a_failure_and_its_engine_with_clear_results(engine, monkeypatch):
    updates = submit(engine, "hello")
    request = next(updates).answer.request
    expected = alone(engine, request)
    assert list(updates)[-1].answer.tokens == expected
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine.verifier, "verify", lambda *_: 1 / 0)
        engine.generate(["hello"], ignore_eos=True)
    next(updates := submit(engine, "hello"))
    engine.close()
    with pytest.raises(ForedraftError, match="the engine is closed"):
        next(updates)


def test_a_stop_string_ends_the_answer_at_its_last_token(engine):
    (whole,) = engine.generate(["hello"], temperature=1.0, ignore_eos=True)
    text = engine.text(whole)
    *_, (_, answer) = pieces = list(engine.stream("hello", temperature=1.0, ignore_eos=True, stop=[text[6:9], "?"]))
    assert "".join(piece for piece, _ in pieces) == engine.text(answer) == text[: text.index(text[6:9])]
    assert engine.source.tokenizer.decode(answer.tokens, skip_special_tokens=True).endswith(text[6:9])


@pytest.mark.parametrize(
    ("prompt", "options", "told"),
    [
        ([5, 32], {}, "token ids from 0 to 31"),
        ([], {}, "prompt is empty"),
        ("a", {"temperature": float("nan")}, "temperature=nan"),
        ("a", {"max_new_tokens": 0}, "max_new_tokens=0"),
        ("a", {"stop": [""]}, "stop="),
    ],
)
def test_a_bad_call_is_refused(source, prompt, options, told):
    with pytest.raises(ForedraftError, match=told):
        Engine.request(SimpleNamespace(source=source, settings=SETTINGS), prompt, **options)


def test_streamed_text_is_the_whole_text_however_it_is_cut():
    pieces = ["▁", "▁a", "b", "▁cd", *(f"<0x{byte:02X}>" for byte in "你é".encode())]
    backend = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}, "b"))
    spaces = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)
    backend.decoder = decoders.Sequence(list(spaces))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    for seed in range(200):
        random = Random(seed)
        tokens = [token for word in random.choices([[0], [1], [2], [3], [4, 5, 6], [7, 8]], k=12) for token in word]
        stops, continues = random.choice([(), ("b你",), (" a a", "dé")]), seed % 2 == 0
        expected = tokenizer.decode([2, *tokens])[1:] if continues else tokenizer.decode(tokens)
        expected = expected[: min((expected.index(stop) for stop in stops if stop in expected), default=None)]
        stream = TextStream(tokenizer, Request([2], 99, stop_strings=stops), continues)
        cuts = [*sorted(random.sample(range(1, len(tokens)), 8)), len(tokens)]
        assert "".join(stream.advance(tokens[:cut], cut == len(tokens)) for cut in cuts) == expected
