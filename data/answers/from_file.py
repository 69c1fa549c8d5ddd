"""A file's assistant turn as the target would write it: from the end of the prompt to the token that stops it."""

import re
from collections import Counter
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from foredraft.data.readers.conversations import UnusableRow
from foredraft.models.chat.reasoning import SplitTurn, Tags, has_unclosed_reasoning, split_reasoning
from foredraft.models.chat.template import (
    ANSWER,
    FOLLOWUP,
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_FOLLOWUP,
    PROBE_QUESTION,
    PROBE_RESULT,
    ChatTemplate,
    template_of,
)
from foredraft.models.chat.tool_calls import Messages
from foredraft.models.source import Source

NO_CALL = "the chat template leaves out the tool call"


class Ending(NamedTuple):
    """How a template's finished turn differs, at its end, from what the target writes."""

    written: str  # by the target, after the turn's last word
    surplus: str  # what the template puts past that
    missing: str  # what the template leaves to the next turn, as GLM does with the next role's marker


def end_of_turn(source: Source) -> str:
    """What closes an answer. It need not be the tokenizer's EOS."""
    if source.tokenizer.chat_template is None:
        return source.tokenizer.eos_token or ""
    return turn_ending(template_of(source), calls=False).written


def plain_answer(source: Source, turn: dict[str, Any]) -> str:
    """For a target without a chat template."""
    if "tool_calls" in turn:
        raise UnusableRow(NO_CALL)
    text = f"\n\n{turn['content']}" if turn["content"].strip() else ""
    return text + end_of_turn(source)


def render_answer(template: ChatTemplate, prompt: str, messages: Messages, tools: Messages | None) -> str:
    """The last of `messages`, where `prompt` is what the others render as."""
    *history, turn = messages
    has_calls = "tool_calls" in turn
    parts = _split_in_mode(template, prompt, turn)
    has_reasoning = template.reasons and parts.reasoning.strip()
    if not (parts.content.strip() or has_calls or has_reasoning):
        return turn_ending(template, calls=False).written  # one token, which is counted as nothing to draft

    bare = turn | {"content": parts.content}
    bare.pop("reasoning_content", None)
    reasoned = bare | {"reasoning_content": parts.reasoning} if parts.reasoning else bare
    text = _continuation(template, prompt, [*history, reasoned], tools)
    if text is None:
        text = _past_header(template, bare, tools)
    _check_whole(template, text, bare)
    ending = turn_ending(template, calls=has_calls)
    text = text.removesuffix(ending.surplus) + ending.missing
    return _with_reasoning(template, template.tags, prompt, text, parts) if template.tags else text


def _split_in_mode(template: ChatTemplate, prompt: str, turn: dict[str, Any]) -> SplitTurn:
    """The turn's reasoning and text. With thinking off, or closed by the prompt, it has no reasoning."""
    if not template.reasons:
        parts = SplitTurn(turn.get("reasoning_content", ""), turn["content"])
    elif has_unclosed_reasoning(turn["content"]):
        raise UnusableRow("the answer's reasoning is not closed")
    else:
        parts = split_reasoning(turn)
    closed_by_prompt = template.tags and prompt.rstrip().endswith(template.tags.bare.closing)
    return SplitTurn("", parts.content) if template.thinking_off or closed_by_prompt else parts


def _continuation(template: ChatTemplate, prompt: str, messages: Messages, tools: Messages | None) -> str | None:
    """The last turn is found by position, never by searching for a header, which an answer may quote."""
    whole = template.render(messages, tools, finished=True)
    if not whole.startswith(prompt):  # the template rewrote earlier turns, so render the answer without them
        prompt = template.render([PROBE_QUESTION], tools)
        whole = template.render([PROBE_QUESTION, messages[-1]], tools, finished=True)
    return whole[len(prompt) :] if whole.startswith(prompt) else None


def _past_header(template: ChatTemplate, turn: dict[str, Any], tools: Messages | None) -> str:
    """For a template that heads a finished turn differently from one that is about to begin."""
    probe = template.render([PROBE_QUESTION, PROBE_ANSWER], tools, finished=True)
    header = probe.rpartition(ANSWER)[0]
    whole = template.render([PROBE_QUESTION, turn], tools, finished=True)
    text = whole.removeprefix(commonprefix([header, whole]))  # noqa: RUF071 (not paths)
    prompt = template.render([PROBE_QUESTION], tools)
    prefill = prompt.removeprefix(header) if prompt.startswith(header) else ""
    return text.removeprefix(prefill)


def _check_whole(template: ChatTemplate, text: str, turn: dict[str, Any]) -> None:
    """Text beside a call may be missing: if the template leaves it out, the target never writes any."""
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    names = Counter(str(function.get("name", "")) for function in functions)
    if any(text.count(name) < count for name, count in names.items()):
        raise UnusableRow(NO_CALL)
    if functions and not template.tool_form.text_arguments:
        if not all(isinstance(function["arguments"], dict) for function in functions):
            raise UnusableRow("a tool call's arguments are no JSON object")
    elif not functions and not _contains(text, turn["content"]):
        raise UnusableRow("the chat template leaves out the answer's text")


def _with_reasoning(template: ChatTemplate, tags: Tags, prompt: str, text: str, parts: SplitTurn) -> str:
    """Prompt and answer together open the reasoning once, and close it once."""
    opening, closing = tags.bare
    empty_block = re.match(rf"\s*(?:{re.escape(opening)})?\s*{re.escape(closing)}\n*", text)
    body = text[empty_block.end() :] if empty_block else text
    if prompt.rstrip().endswith(closing):
        return body
    opened_by_prompt = prompt.rstrip().endswith(opening)
    if parts.reasoning.strip():
        lacks_block = template.reasoning_field is None or not _contains(text, parts.reasoning)
    else:
        tags_were_removed = parts.inline is not None and template.reasoning_field is None
        lacks_block = not empty_block and (opened_by_prompt or tags_were_removed)
    if lacks_block:
        spaced = _spacing(template, tags, parts.inline)
        start = "" if opened_by_prompt else spaced.opening
        return start + parts.reasoning.strip() + spaced.closing + body.lstrip("\n")
    if opened_by_prompt and text.lstrip().startswith(opening):
        return text.lstrip().removeprefix(opening).lstrip("\n")
    return text


def _spacing(template: ChatTemplate, tags: Tags, inline: Tags | None) -> Tags:
    """The whitespace around the tags: the template's if it shows any, else the file's, else the family's usual."""
    if _closes_tightly(template, tags):
        return tags.bare
    return inline if inline and inline.bare == tags.bare else tags


@lru_cache(maxsize=8)
def _closes_tightly(template: ChatTemplate, tags: Tags) -> bool:
    return tags.bare.closing + ANSWER in template.probe(PROBE_ANSWER)


def _contains(text: str, part: str) -> bool:
    """Whitespace aside, which templates trim and join."""
    return part in text or "".join(part.split()) in "".join(text.split())


@lru_cache(maxsize=16)
def turn_ending(template: ChatTemplate, calls: bool) -> Ending:
    """How a turn ends, if it `calls` a tool or if it does not."""
    turn, reply = (PROBE_CALL, PROBE_RESULT) if calls else (PROBE_ANSWER, PROBE_FOLLOWUP)
    form = template.tool_form if calls else None
    finished = template.probe(turn, form=form)
    mentions = finished.count(ANSWER)
    tail = finished.rpartition(ANSWER)[2] if mentions else ""
    if written := template.through_stop(tail):
        return Ending(written, surplus=tail.removeprefix(written), missing="")

    # The stop token may come only with the next turn.
    after_turn = template.probe(turn, reply, form=form).split(ANSWER, mentions)[-1]
    written = template.through_stop(after_turn.partition(FOLLOWUP)[0])
    kept = tail.rstrip()
    if not (mentions and written and written.startswith(kept)):  # the template shows none at all
        if calls:
            default = turn_ending(template, calls=False).written
        else:
            default = kept or template.source.tokenizer.eos_token or ""
        written = kept.removesuffix(default) + default
    return Ending(written, surplus=tail.removeprefix(kept), missing=written.removeprefix(kept))
