"""Text to the target's tokens, through its own chat template. A base model continues plain text."""

from typing import Any

from foredraft.models.chat.template import PROBE_QUESTION, QUESTION, template_of
from foredraft.models.chat.tool_calls import Messages
from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source


def encode_prompt(source: Source, prompt: str | Messages, tools: Messages | None = None) -> list[int]:
    """Everything that precedes the answer's first token."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    text = render_prompt(source, messages, tools)
    return source.tokenizer.encode(text, add_special_tokens=source.tokenizer.chat_template is None, verbose=False)


def encode_rendered(source: Source, texts: list[str]) -> list[list[int]]:
    """What `encode_prompt` makes of each text of `render_prompt`, on all cores and without offsets."""
    backend = source.tokenizer.backend_tokenizer
    backend.no_truncation()  # a tokenizer.json may ask for either
    backend.no_padding()
    encodings = backend.encode_batch_fast(texts, add_special_tokens=source.tokenizer.chat_template is None)
    return [encoding.ids for encoding in encodings]


def encode_after(source: Source, prompt: list[int], text: str) -> list[int]:
    """`text` as it follows `prompt`. On its own, SentencePiece would put a space before it."""
    tokenizer = source.tokenizer
    last = tokenizer.decode(prompt[-1:])
    before, both = tokenizer([last, last + text], add_special_tokens=False, verbose=False)["input_ids"]
    if both[: len(before)] == before:
        return both[len(before) :]
    return tokenizer.encode(text, add_special_tokens=False, verbose=False)  # its start would merge into the prompt


def encode_opening(source: Source) -> list[int]:
    """Everything that precedes the user's first word: from here a target writes a prompt of its own."""
    tokenizer = source.tokenizer
    if tokenizer.chat_template is not None:
        whole = template_of(source).render([PROBE_QUESTION])
        if opening := whole.partition(QUESTION)[0].rstrip(" "):
            return tokenizer.encode(opening, add_special_tokens=False)
    return [min(source.stop_tokens, default=0) if tokenizer.bos_token_id is None else tokenizer.bos_token_id]


def user_turn_ends(source: Source) -> frozenset[int]:
    """The tokens that end a user's turn. gpt-oss's and GLM's are not among those that end an answer."""
    if source.tokenizer.chat_template is None:
        return source.stop_tokens
    after = template_of(source).render([PROBE_QUESTION]).partition(QUESTION)[2]
    added = set(source.tokenizer.get_added_vocab().values())
    markers = [token for token in source.tokenizer.encode(after, add_special_tokens=False) if token in added]
    visible = [token for token in markers if source.tokenizer.decode([token]).strip()]
    return source.stop_tokens.union(visible[:1])


def render_prompt(
    source: Source, messages: Messages, tools: Messages | None, options: dict[str, Any] | None = None
) -> str:
    """`options` are this request's arguments for the template."""
    if source.tokenizer.chat_template is None:
        return "\n\n".join(message["content"] for message in messages)
    return template_of(source, options).render(messages, tools)


def check_fits(source: Source, tokens: list[int], origin: str) -> None:
    if not tokens:
        raise ForedraftError(f"{origin} is empty")
    if len(tokens) >= source.context:
        raise ForedraftError(
            f"{origin} has {len(tokens)} tokens, which leaves no room for an answer "
            f"within the target's context limit of {source.context}"
        )
