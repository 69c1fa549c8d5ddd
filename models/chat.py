"""Text to the target's tokens, through its own chat template. A base model continues plain text."""

from typing import Any

from jinja2 import TemplateError

from foredraft.models.errors import ForedraftError, first_line
from foredraft.models.source import Source

Messages = list[dict[str, Any]]


def encode_prompt(source: Source, prompt: str | Messages, tools: Messages | None = None) -> list[int]:
    """Everything that precedes the answer's first token."""
    tokenizer = source.tokenizer
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if tokenizer.chat_template is None:
        return tokenizer.encode("\n\n".join(message["content"] for message in messages), verbose=False)
    return tokenizer.encode(_render(source, messages, tools), add_special_tokens=False, verbose=False)


def encode_opening(source: Source) -> list[int]:
    """Everything that precedes the user's first word: from here a target writes a prompt of its own."""
    tokenizer = source.tokenizer
    if tokenizer.chat_template is not None:
        mark = "\N{OBJECT REPLACEMENT CHARACTER}"
        opening = _render(source, [{"role": "user", "content": mark}]).partition(mark)[0].rstrip(" ")
        if opening:
            return tokenizer.encode(opening, add_special_tokens=False)
    return [min(source.stop_tokens, default=0) if tokenizer.bos_token_id is None else tokenizer.bos_token_id]


def check_fits(source: Source, tokens: list[int], origin: str) -> None:
    if not tokens:
        raise ForedraftError(f"{origin} is empty")
    if len(tokens) >= source.context:
        raise ForedraftError(
            f"{origin} has {len(tokens)} tokens, which leaves no room for an answer "
            f"within the target's context limit of {source.context}"
        )


def _render(source: Source, messages: Messages, tools: Messages | None = None) -> str:
    try:
        return source.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
    except TemplateError as error:
        raise ForedraftError(f"the chat template of {source.name} refuses a prompt: {first_line(error)}") from error
