"""Rows whose text has been through a chat template already. They are split at their turns, and not wrapped again."""

from functools import lru_cache
from typing import NamedTuple

from foredraft.data.answers.from_file import render_answer, turn_ending
from foredraft.data.readers.conversations import Conversation, UnusableRow
from foredraft.models.chat.template import (
    ANSWER,
    FOLLOWUP,
    PROBE_ANSWER,
    PROBE_FOLLOWUP,
    PROBE_QUESTION,
    QUESTION,
    ChatTemplate,
)

FOREIGN = "written in another model's chat template"
# How the templates of well-known families begin, after a `<s>` or `<bos>`.
OPENINGS = (
    *("<|im_start|>", "<|begin_of_text|>", "<|start_header_id|>", "[INST]", "[SYSTEM_PROMPT]", "<start_of_turn>"),
    *("<|turn>", "[gMASK]", "<|start|>", "<|system|>", "<|user|>"),
    *(f"<\N{FULLWIDTH VERTICAL LINE}{name}" for name in ("begin", "User")),
)


class Markers(NamedTuple):
    start: str  # the first token of every prompt
    user: str  # heads a user's turn
    user_end: str
    assistant: str  # heads an answer
    mode: str  # what a prompt has after that, to open or close the reasoning


class Split(NamedTuple):
    prompt: str
    answer: str | None


def split_templated(template: ChatTemplate, row: Conversation) -> list[Split] | None:
    """The row's assistant turns, a missing last one included. None for an ordinary row."""
    if [message["role"] for message in row.prompt] != ["user"]:
        return None
    markers, text = _markers(template), row.messages[0]["content"].lstrip()
    if not _is_templated(template, markers, text):
        if text.removeprefix("<s>").removeprefix("<bos>").lstrip().startswith(OPENINGS):
            raise UnusableRow(FOREIGN)
        return None
    if markers.start == template.source.tokenizer.bos_token and not text.startswith(markers.start):
        text = markers.start + text
    last_question = text.rindex(markers.user)
    if markers.assistant.strip() not in text[last_question:]:
        text = (
            text.rstrip().removesuffix(markers.user_end.strip()) + markers.user_end + markers.assistant + markers.mode
        )
    elif text.rstrip().endswith(markers.assistant.strip()):  # its last whitespace may have been trimmed
        text = text.rstrip().removesuffix(markers.assistant.strip()) + markers.assistant + markers.mode
    text += "".join(message["content"] for message in row.messages[1:2])
    # A template that knows of reasoning has removed that of earlier turns, so they are not what the target wrote.
    return _splits(template, markers, text, last_question if template.reasons else 0)


def _is_templated(template: ChatTemplate, markers: Markers, text: str) -> bool:
    """A question that only quotes the markers neither starts nor ends with one."""
    if not (markers.user and markers.assistant.strip() and markers.user in text):
        return False
    if text.startswith((markers.start, markers.user)):
        return True
    ends = (markers.assistant.strip(), (markers.assistant + markers.mode).strip(), *template.stops)
    return markers.assistant in text.partition(markers.user)[2] and text.rstrip().endswith(ends)


def _splits(template: ChatTemplate, markers: Markers, text: str, position: int) -> list[Split]:
    splits: list[Split] = []
    end = turn_ending(template, calls=False).written
    while (found := text.find(markers.assistant, position)) >= 0:
        start = found + len(markers.assistant)
        rest = text[start:]
        if _only_tags(template, rest):
            return [*splits, Split(text, None)]
        written = template.through_stop(rest)
        position = start + len(written or rest)
        answer = written or rest.rstrip().removesuffix(end) + end
        if answer.startswith(markers.mode):
            answer = answer.removeprefix(markers.mode)
        else:  # the row was finished in another mode, or without its reasoning
            exchange = [PROBE_QUESTION, {"role": "assistant", "content": answer.removesuffix(end)}]
            answer = render_answer(template, template.render(exchange[:1]), exchange, None)
        splits.append(Split(text[:start] + markers.mode, answer))
    if not splits:
        raise UnusableRow(FOREIGN)
    return splits


def _only_tags(template: ChatTemplate, text: str) -> bool:
    for tag in template.tags.bare if template.tags else ():
        text = text.replace(tag, "")
    return not text.strip()


@lru_cache(maxsize=8)
def _markers(template: ChatTemplate) -> Markers:
    tokenizer = template.source.tokenizer
    prompt = template.probe(finished=False)
    before, _, after = prompt.partition(QUESTION)
    tags = template.tags.bare if template.tags else ()
    mode = after[min((after.index(tag) for tag in tags if tag in after), default=len(after)) :]
    user_end, assistant = _at_header(template, after.removesuffix(mode))
    between = template.probe(PROBE_ANSWER, PROBE_FOLLOWUP).partition(ANSWER)[2].partition(FOLLOWUP)[0]
    user = _at_header(template, between)[1].strip()
    start = tokenizer.decode(tokenizer.encode(before, add_special_tokens=False)[:1]) if before else user
    return Markers(start if start in tokenizer.get_added_vocab() else user, user, user_end, assistant, mode)


def _at_header(template: ChatTemplate, between: str) -> tuple[str, str]:
    """What lies between two turns' texts, as the end of the first and the header of the second."""
    end = template.through_stop(between)
    if not between.removeprefix(end).strip():  # the header is itself the stop token
        end = ""
    rest = between.removeprefix(end)
    special = [
        rest.index(token) for token in template.source.tokenizer.get_added_vocab() if token.strip() and token in rest
    ]
    header = rest[min(special) :] if special else rest.lstrip()
    return between.removesuffix(header), header
