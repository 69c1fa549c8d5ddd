"""A file's assistant turn as the target would write it: from the end of the prompt to the token that stops it."""

import re
from collections import Counter
from functools import lru_cache
from os.path import commonprefix
from typing import Any, NamedTuple

from foredraft.data.readers.conversations import UnusableRow
from foredraft.models.chat.reasoning import Reasoned, Tags, split_reasoning, unclosed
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
    return (f"\n\n{turn['content']}" if turn["content"].strip() else "") + end_of_turn(source)


def render_answer(template: ChatTemplate, prompt: str, messages: Messages, tools: Messages | None) -> str:
    """The last of `messages`, where `prompt` is what the others render as."""
    *before, turn = messages
    calls, tags = turn.get("tool_calls", []), template.tags
    if template.reasons and unclosed(turn["content"]):
        raise UnusableRow("the answer's reasoning is not closed")
    parts = split_reasoning(turn) if template.reasons else Reasoned(turn.get("reasoning_content", ""), turn["content"])
    if template.thinking_off or (tags and prompt.rstrip().endswith(tags.bare.closing)):
        parts = Reasoned("", parts.content)
    if not (parts.content.strip() or calls or (parts.reasoning.strip() and template.reasons)):
        return turn_ending(template, calls=False).written  # one token, which is counted as nothing to draft

    bare = {name: value for name, value in turn.items() if name != "reasoning_content"} | {"content": parts.content}
    reasoned = bare | {"reasoning_content": parts.reasoning} if parts.reasoning else bare
    text = _continuation(template, prompt, [*before, reasoned], tools)
    if text is None:
        text = _past_header(template, bare, tools)
    _check_whole(template, text, bare)
    ending = turn_ending(template, calls=bool(calls))
    text = text.removesuffix(ending.surplus) + ending.missing
    return _with_reasoning(template, tags, prompt, text, parts) if tags else text


def _continuation(template: ChatTemplate, prompt: str, messages: Messages, tools: Messages | None) -> str | None:
    """The last turn is found by position, never by searching for a header, which an answer may quote."""
    whole = template.render(messages, tools, finished=True)
    if not whole.startswith(prompt):  # the template rewrites earlier turns, but a lone question gives it none
        prompt = template.render([PROBE_QUESTION], tools)
        whole = template.render([PROBE_QUESTION, messages[-1]], tools, finished=True)
    return whole[len(prompt) :] if whole.startswith(prompt) else None


def _past_header(template: ChatTemplate, turn: dict[str, Any], tools: Messages | None) -> str:
    """For a template that heads a finished turn differently from one that is about to begin."""
    header = template.render([PROBE_QUESTION, PROBE_ANSWER], tools, finished=True).rpartition(ANSWER)[0]
    whole = template.render([PROBE_QUESTION, turn], tools, finished=True)
    text = whole[len(commonprefix([header, whole])) :]  # noqa: RUF071 (not paths)
    prompt = template.render([PROBE_QUESTION], tools)
    first_words = prompt.removeprefix(header) if prompt.startswith(header) else ""
    return text.removeprefix(first_words)


def _check_whole(template: ChatTemplate, text: str, turn: dict[str, Any]) -> None:
    """Text beside a call may be missing: a template that leaves it out is of a target that writes none."""
    functions = [call["function"] for call in turn.get("tool_calls", ())]
    names = Counter(str(function.get("name", "")) for function in functions)
    if any(text.count(name) < count for name, count in names.items()):
        raise UnusableRow(NO_CALL)
    if functions and not template.tool_form.text_arguments:
        if not all(isinstance(function["arguments"], dict) for function in functions):
            raise UnusableRow("a tool call's arguments are no JSON object")
    elif not functions and not _holds(text, turn["content"]):
        raise UnusableRow("the chat template leaves out the answer's text")


def _with_reasoning(template: ChatTemplate, tags: Tags, prompt: str, text: str, parts: Reasoned) -> str:
    """Prompt and answer together open the reasoning once, and close it once."""
    opening, closing = tags.bare
    empty = re.match(rf"\s*(?:{re.escape(opening)})?\s*{re.escape(closing)}\n*", text)
    body = text[empty.end() :] if empty else text
    if prompt.rstrip().endswith(closing):
        return body
    opened = prompt.rstrip().endswith(opening)
    if parts.reasoning.strip():
        lacking = template.reasoning_field is None or not _holds(text, parts.reasoning)
    else:
        lacking = not empty and (opened or (parts.inline is not None and template.reasoning_field is None))
    if lacking:
        spaced = _spacing(template, tags, parts.inline)
        text = spaced.opening + parts.reasoning.strip() + spaced.closing + body.lstrip("\n")
        return text.removeprefix(spaced.opening) if opened else text
    if opened and text.lstrip().startswith(opening):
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


def _holds(text: str, part: str) -> bool:
    """Templates trim and join whitespace."""
    return part in text or "".join(part.split()) in "".join(text.split())


@lru_cache(maxsize=16)
def turn_ending(template: ChatTemplate, calls: bool) -> Ending:
    turn, reply, form = (
        (PROBE_CALL, PROBE_RESULT, template.tool_form) if calls else (PROBE_ANSWER, PROBE_FOLLOWUP, None)
    )
    *marked, tail = template.probe(turn, form=form).split(ANSWER)
    tail = tail if marked else ""
    if written := template.through_stop(tail):
        return Ending(written, tail.removeprefix(written), "")
    kept = tail.rstrip()
    until_reply = template.probe(turn, reply, form=form).split(ANSWER, len(marked))[-1].partition(FOLLOWUP)[0]
    written = template.through_stop(until_reply)
    if not (marked and written and written.startswith(kept)):  # the template has no stop token to show
        usual = (
            turn_ending(template, calls=False).written if calls else kept or template.source.tokenizer.eos_token or ""
        )
        written = kept.removesuffix(usual) + usual
    return Ending(written, tail.removeprefix(kept), written.removeprefix(kept))
