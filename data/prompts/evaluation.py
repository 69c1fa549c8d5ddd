"""Prompts to evaluate on, as tokens: from the user's source, or the built-in ones."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from foredraft.data.corpus import Corpus
from foredraft.data.prompts.built_in import GENERAL_PROMPTS
from foredraft.data.prompts.turns import Drops, turns_of
from foredraft.data.readers.conversations import Conversation
from foredraft.data.readers.sources import counted, read_conversations
from foredraft.inference.messages import Prompt
from foredraft.inference.settings import EvalSettings
from foredraft.models.chat.prompts import encode_rendered
from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source

log = logging.getLogger(__name__)


def read_prompts(source: Source, settings: EvalSettings) -> list[Prompt]:
    drops = Drops(Counter())
    if settings.path is None:
        conversations = _built_in()
    else:
        conversations = read_conversations(
            settings.path, key="eval", dropped=drops.counts, column=settings.column, split=settings.split
        )
    prompts = list(islice(_servable(source, conversations, drops), settings.limit))
    origin = "the built-in prompts" if settings.path is None else f"eval.path={settings.path}"
    if not prompts:
        raise ForedraftError(f"No usable prompt in {origin}. Dropped: {counted(drops.counts)}.{drops.describe()}")
    if drops.counts:
        log.warning("Left out of %s: %s.%s", origin, counted(drops.counts), drops.describe())
    return prompts


def _built_in() -> Iterator[Conversation]:
    """The categories take turns, so that any `limit` covers them evenly."""
    for texts in zip(*GENERAL_PROMPTS.values(), strict=True):
        for category, text in zip(GENERAL_PROMPTS, texts, strict=True):
            yield Conversation([{"role": "user", "content": text}], "a built-in prompt", category)


def _servable(source: Source, conversations: Iterator[Conversation], drops: Drops) -> Iterator[Prompt]:
    for row in conversations:
        with drops.counting(row.origin):
            text = turns_of(source, row).prompt(-1)
            (tokens,) = encode_rendered(source, [text])
            if len(tokens) < source.context:
                yield Prompt(row.prompt[-1]["content"], tokens, row.category)
            else:
                drops.add_too_long(source, row.origin, len(tokens))


def held_out_prompts(source: Source, corpus: Corpus, indices: Iterable[int], limit: int | None) -> list[Prompt]:
    """Only their tokens were stored, so their text is as the chat template wrote it."""
    prompts = [corpus[index].prompt for index in islice(indices, limit)]
    return [Prompt(source.tokenizer.decode(tokens), tokens) for tokens in prompts]
