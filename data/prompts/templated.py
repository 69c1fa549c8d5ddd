"""Rows whose text has been through a chat template already. They are split at their turns, and not wrapped again."""

from collections.abc import Iterable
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

FOREIGN_TEMPLATE = "written in another model's chat template"
# How the templates of well-known families begin, after a `<s>` or `<bos>`.
KNOWN_OPENINGS = (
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


class RenderedTurn(NamedTuple):
    prompt: str
    answer: str | None


def split_templated(template: ChatTemplate, row: Conversation) -> list[RenderedTurn] | None:
    """The row's assistant turns, a missing last one included. None for an ordinary row."""
    if [message["role"] for message in row.prompt] not in (["user"], ["system", "user"]):
        return None
    *system, question = (message["content"] for message in row.prompt)
    answer = row.messages[len(row.prompt)]["content"] if row.messages != row.prompt else ""
    # A data set may keep the columns that its text was made from. Their system prompt and answer are in the text.
    if system and system[0].strip() not in question:
        return None
    markers, text = _markers(template), question.lstrip()
    if not _is_templated(template, markers, text):
        if text.removeprefix("<s>").removeprefix("<bos>").lstrip().startswith(KNOWN_OPENINGS):
            raise UnusableRow(FOREIGN_TEMPLATE)
        return None
    if markers.start == template.source.tokenizer.bos_token and not text.startswith(markers.start):
        text = markers.start + text
    last_question = text.rindex(markers.user)
    text = _with_answer(markers, text, last_question, answer)
    # A template that knows of reasoning has removed that of earlier turns, so they are not what the target wrote.
    return _split_turns(template, markers, text, last_question if template.reasons else 0)


def _with_answer(markers: Markers, text: str, last_question: int, answer: str) -> str:
    """`text` with the header of its last answer, if that is missing or trimmed, and then `answer`."""
    header, trimmed = markers.assistant.strip(), text.rstrip()
    if header not in text[last_question:]:
        text = trimmed.removesuffix(markers.user_end.strip()) + markers.user_end
    elif trimmed.endswith(header):
        text = trimmed.removesuffix(header)
    else:  # the answer has begun, or is all there
        return text if trimmed.endswith(answer.strip()) else text + answer
    return text + markers.assistant + markers.mode + answer


def _is_templated(template: ChatTemplate, markers: Markers, text: str) -> bool:
    """A question that only quotes the markers neither starts nor ends with one."""
    if not (markers.user and markers.assistant.strip() and markers.user in text):
        return False
    if text.startswith((markers.start, markers.user)):
        return True
    ends = (markers.assistant.strip(), (markers.assistant + markers.mode).strip(), *template.stops)
    return markers.assistant in text.partition(markers.user)[2] and text.rstrip().endswith(ends)


def _split_turns(template: ChatTemplate, markers: Markers, text: str, position: int) -> list[RenderedTurn]:
    turns: list[RenderedTurn] = []
    end = turn_ending(template, calls=False).written
    while (header_at := text.find(markers.assistant, position)) >= 0:
        start = header_at + len(markers.assistant)
        rest = text[start:]
        if _only_tags(template, rest):
            return [*turns, RenderedTurn(text, None)]
        written = template.through_stop(rest)
        position = start + len(written or rest)
        answer = written or rest.rstrip().removesuffix(end) + end
        if answer.startswith(markers.mode):
            answer = answer.removeprefix(markers.mode)
        else:  # the row was finished in another mode, or without its reasoning
            exchange = [PROBE_QUESTION, {"role": "assistant", "content": answer.removesuffix(end)}]
            answer = render_answer(template, template.render([PROBE_QUESTION]), exchange, None)
        turns.append(RenderedTurn(text[:start] + markers.mode, answer))
    if not turns:
        raise UnusableRow(FOREIGN_TEMPLATE)
    return turns


def _only_tags(template: ChatTemplate, text: str) -> bool:
    for tag in template.tags.bare if template.tags else ():
        text = text.replace(tag, "")
    return not text.strip()


@lru_cache(maxsize=8)
def _markers(template: ChatTemplate) -> Markers:
    tokenizer = template.source.tokenizer
    before, _, after = template.probe(finished=False).partition(QUESTION)
    mode = _from_first(after, template.tags.bare if template.tags else ())
    user_end, assistant = _split_at_header(template, after.removesuffix(mode))
    after_answer = template.probe(PROBE_ANSWER, PROBE_FOLLOWUP).partition(ANSWER)[2]
    _, user_header = _split_at_header(template, after_answer.partition(FOLLOWUP)[0])
    user = user_header.strip()
    first_token = tokenizer.decode(tokenizer.encode(before, add_special_tokens=False)[:1])
    start = first_token if before and first_token in tokenizer.get_added_vocab() else user
    return Markers(start, user, user_end, assistant, mode)


def _split_at_header(template: ChatTemplate, between: str) -> tuple[str, str]:
    """What lies between two turns' texts, as the end of the first and the header of the second."""
    end = template.through_stop(between)
    if not between.removeprefix(end).strip():  # the header is itself the stop token
        end = ""
    rest = between.removeprefix(end)
    special_tokens = [token for token in template.source.tokenizer.get_added_vocab() if token.strip()]
    header = _from_first(rest, special_tokens) or rest.lstrip()
    return between.removesuffix(header), header


def _from_first(text: str, parts: Iterable[str]) -> str:
    """`text` from the first of `parts` in it on. Empty if it has none."""
    starts = [text.index(part) for part in parts if part in text]
    return text[min(starts) :] if starts else ""
