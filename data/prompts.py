"""Prompts as tokens: from the user's source, from the target itself, or the built-in ones for evaluation."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from foredraft.data.general import GENERAL_PROMPTS
from foredraft.data.layouts import Conversation
from foredraft.data.reading import read_conversations
from foredraft.data.settings import DataSettings
from foredraft.inference.loop import decode, finished
from foredraft.inference.messages import Prompt, Request, request_seed
from foredraft.inference.settings import DecodeSettings, EvalSettings
from foredraft.inference.verifier import Verifier
from foredraft.models.chat import check_fits, encode_opening, encode_prompt
from foredraft.models.source import Source

LONGEST_OWN_PROMPT = 48


def read_prompts(
    source: Source, settings: DataSettings | EvalSettings, key: str, dropped: Counter[str]
) -> Iterator[Prompt]:
    """`key` is the section that `settings` stand under. Without a path, the built-in prompts."""
    conversations: Iterator[Conversation]
    if settings.path is None:
        conversations = (
            Conversation([{"role": "user", "content": text}], "a built-in prompt", category)
            for row in zip(*GENERAL_PROMPTS.values(), strict=True)
            for category, text in zip(GENERAL_PROMPTS, row, strict=True)
        )
    else:
        conversations = read_conversations(
            settings.path, key=key, dropped=dropped, column=settings.column, split=settings.split
        )
    for conversation in islice(conversations, settings.limit):
        origin = f"the prompt at {conversation.origin}"
        tokens = encode_prompt(source, conversation.prompt, conversation.tools, origin)
        check_fits(source, tokens, origin)
        yield Prompt(conversation.prompt[-1]["content"], tokens, conversation.category)


def write_prompts(
    source: Source, verifier: Verifier, numbers: range, seed: int, dropped: Counter[str]
) -> list[list[int]]:
    """Given its template up to the start of the user's turn, a target samples prompts. A base model starts texts."""
    settings = DecodeSettings(mode="ar", temperature=1.0, top_k=64, batch_size=len(numbers))
    opening, length = encode_opening(source), min(LONGEST_OWN_PROMPT, source.context // 4)
    requests = [
        Request(opening, length, source.stop_tokens, request_seed(seed, "prompt", number)) for number in numbers
    ]
    verifier.configure(settings)
    held_out = {text for texts in GENERAL_PROMPTS.values() for text in texts}
    prompts = []
    for answer in finished(decode(requests, settings, verifier)):
        text = source.tokenizer.decode(answer.tokens, skip_special_tokens=True).strip()
        tokens = encode_prompt(source, text)
        if text and text not in held_out and len(tokens) < source.context:
            prompts.append(tokens)
        else:
            dropped["empty, too long, or an evaluation prompt"] += 1
    return prompts
