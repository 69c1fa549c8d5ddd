"""Prompts to evaluate on, as tokens: from the user's source, or the built-in ones."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from foredraft.data.corpus import Corpus
from foredraft.data.general import GENERAL_PROMPTS
from foredraft.data.layouts import Conversation
from foredraft.data.reading import read_conversations
from foredraft.inference.messages import Prompt
from foredraft.inference.settings import EvalSettings
from foredraft.models.chat import check_fits, encode_prompt
from foredraft.models.source import Source

log = logging.getLogger(__name__)


def read_prompts(source: Source, settings: EvalSettings) -> list[Prompt]:
    prompts, dropped = [], Counter[str]()
    conversations: Iterator[Conversation]
    if settings.path is None:
        conversations = (
            Conversation([{"role": "user", "content": text}], "a built-in prompt", category)
            for row in zip(*GENERAL_PROMPTS.values(), strict=True)
            for category, text in zip(GENERAL_PROMPTS, row, strict=True)
        )
    else:
        conversations = read_conversations(
            settings.path, key="eval", dropped=dropped, column=settings.column, split=settings.split
        )
    for conversation in islice(conversations, settings.limit):
        origin = f"the prompt at {conversation.origin}"
        tokens = encode_prompt(source, conversation.prompt, conversation.tools, origin)
        check_fits(source, tokens, origin)
        prompts.append(Prompt(conversation.prompt[-1]["content"], tokens, conversation.category))
    for reason, count in dropped.items():
        log.warning("Left out of eval.path: %d (%s)", count, reason)
    return prompts


def held_out_prompts(source: Source, corpus: Corpus, indices: Iterable[int], limit: int | None) -> list[Prompt]:
    """Only their tokens were stored, so their text is as the chat template wrote it."""
    prompts = [corpus[index].prompt for index in islice(indices, limit)]
    return [Prompt(source.tokenizer.decode(tokens), tokens) for tokens in prompts]
