"""The tags that families put around reasoning, and a turn's reasoning apart from its text."""

from typing import Any, NamedTuple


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


class Reasoned(NamedTuple):
    reasoning: str
    content: str
    inline: Tags | None = None  # as the turn's text had them


def split_reasoning(turn: dict[str, Any]) -> Reasoned:
    """Reasoning that is both in its field and in the text counts once."""
    field, content = turn.get("reasoning_content") or "", turn["content"]
    for tags in KNOWN_TAGS:
        opening, closing = tags.bare
        before, closed, after = content.partition(closing)
        opened = before.lstrip().startswith(opening)
        # Where the prompt opens the reasoning, a log has only the closing tag.
        if not closed or not (opened or (opening not in before and field.strip() in ("", before.strip()))):
            continue
        inner, text = before.lstrip().removeprefix(opening), after.lstrip("\n")
        reasoning = inner.strip()
        lead, _, trail = inner.partition(reasoning) if reasoning else (inner[:1], "", inner[1:])
        spaced = Tags(opening + lead if opened else tags.opening, trail + closing + after.removesuffix(text))
        return Reasoned(field or reasoning, text, spaced)
    return Reasoned(field, content)


def unclosed(content: str) -> bool:
    tags = (tags.bare for tags in KNOWN_TAGS)
    return any(content.lstrip().startswith(opening) and closing not in content for opening, closing in tags)
