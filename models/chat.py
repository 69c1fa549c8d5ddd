"""Text to the target's tokens, through its own chat template. A base model continues plain text."""

import re
from datetime import date
from typing import Any

from jinja2 import TemplateError

from foredraft.models.errors import ForedraftError, first_line
from foredraft.models.source import Source

Messages = list[dict[str, Any]]

# Some templates print today's date, which would change every prompt, and so every stage, at midnight.
TODAY = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
TEMPLATE_DATE = date(2025, 1, 1)


def encode_prompt(
    source: Source, prompt: str | Messages, tools: Messages | None = None, origin: str = "prompt"
) -> list[int]:
    """Everything that precedes the answer's first token."""
    tokenizer = source.tokenizer
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if tokenizer.chat_template is None:
        return tokenizer.encode("\n\n".join(message["content"] for message in messages), verbose=False)
    return tokenizer.encode(_render(source, messages, tools, origin), add_special_tokens=False, verbose=False)


def encode_opening(source: Source) -> list[int]:
    """Everything that precedes the user's first word: from here a target writes a prompt of its own."""
    tokenizer = source.tokenizer
    if tokenizer.chat_template is not None:
        mark = "\N{OBJECT REPLACEMENT CHARACTER}"
        opening = (
            _render(source, [{"role": "user", "content": mark}], None, "a lone user turn")
            .partition(mark)[0]
            .rstrip(" ")
        )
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


def _render(source: Source, messages: Messages, tools: Messages | None, origin: str) -> str:
    template = TODAY.sub(
        lambda call: repr(TEMPLATE_DATE.strftime(call[2])), source.tokenizer.get_chat_template(None, tools)
    )
    try:
        return source.tokenizer.apply_chat_template(
            messages, tools=tools, chat_template=template, add_generation_prompt=True, tokenize=False, **source.template
        )
    except TemplateError as error:
        raise ForedraftError(f"the target's chat template refuses {origin}: {first_line(error)}") from error
