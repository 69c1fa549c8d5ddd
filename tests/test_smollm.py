"""A real target, tokenizer and chat template."""

from dataclasses import replace

import tiny

from foredraft import stages
from foredraft.conf.schema import QUICK_START_TARGET, Config
from foredraft.data.corpus import Corpus
from foredraft.data.settings import DataSettings
from foredraft.inference.engine import Engine
from foredraft.inference.loop import finished
from foredraft.inference.settings import DecodeSettings
from foredraft.models.chat.prompts import encode_opening, encode_prompt
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source
from foredraft.train.settings import TrainSettings


def test_prompts_go_through_the_chat_template():
    source, chat = Source(QUICK_START_TARGET), [{"role": "user", "content": "Hi"}]
    assert (
        encode_prompt(source, "Hi")
        == source.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    )
    assert source.tokenizer.decode(encode_opening(source)).endswith("<|im_end|>\n<|im_start|>user\n")


def test_from_its_own_prompts_to_the_tokens_of_transformers(tmp_path):
    plain = TargetSettings(compile=False)
    config = Config(
        out=str(tmp_path), target=plain, data=DataSettings(limit=20, max_new_tokens=12), train=TrainSettings(steps=2)
    )
    checkpoint, settings = stages.train(config), DecodeSettings("ssd", dtype="float32", max_new_tokens=20)
    assert len(Corpus.open(tmp_path / "data")) >= 18
    with Engine(str(checkpoint), settings, plain) as engine:
        request = engine.request("Translate into Chinese: 你好, good morning")
        expected = tiny.generated(tiny.reference(engine.source), request)
        for mode in "ar", "sd":
            assert finished(engine.run([request], replace(settings, mode=mode)))[0].tokens == expected
        streamed = list(engine.stream("Translate into Chinese: 你好, good morning"))
        assert streamed[-1][1].tokens == expected
        assert "".join(text for text, _ in streamed) == engine.text(streamed[-1][1])
