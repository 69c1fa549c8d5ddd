"""The tags that families put around reasoning, and a turn's reasoning apart from its text."""

from typing import Any, NamedTuple

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Tags(NamedTuple):
    """With the whitespace that the family writes around them."""

    opening: str
    closing: str

    @property
    def bare(self) -> "Tags":
        return Tags(self.opening.strip(), self.closing.strip())


KNOWN_TAGS = (
    Tags("<think>\n", "\n</think>\n\n"),
    Tags("[THINK]", "[/THINK]"),  # Mistral
    Tags("<|channel>thought\n", "\n<channel|>"),  # Gemma
    Tags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),  # gpt-oss
)


class SplitTurn(NamedTuple):
    reasoning: str
    content: str
    inline: Tags | None = None  # the tags, if the reasoning stood in the text


def split_reasoning(turn: dict[str, Any]) -> SplitTurn:
    """Reasoning that is both in its field and in the text counts once."""
    field, content = turn.get("reasoning_content") or "", turn["content"]
    for tags in KNOWN_TAGS:
        opening, closing = tags.bare
        before, closed, after = content.partition(closing)
        opened = before.lstrip().startswith(opening)
        # Where the prompt opens the reasoning, a log has only the closing tag.
        opened_by_prompt = opening not in before and field.strip() in ("", before.strip())
        if not closed or not (opened or opened_by_prompt):
            continue
        inner = before.lstrip().removeprefix(opening)
        reasoning, text = inner.strip(), after.lstrip("\n")
        leading, _, trailing = inner.partition(reasoning) if reasoning else (inner[:1], "", inner[1:])
        spaced_opening = opening + leading if opened else tags.opening
        spaced_closing = trailing + closing + after.removesuffix(text)
        return SplitTurn(field or reasoning, text, Tags(spaced_opening, spaced_closing))
    return SplitTurn(field, content)


def has_unclosed_reasoning(content: str) -> bool:
    pairs = (tags.bare for tags in KNOWN_TAGS)
    return any(content.lstrip().startswith(opening) and closing not in content for opening, closing in pairs)
