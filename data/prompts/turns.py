"""A conversation's assistant turns as text: the prompt that serving would show, and the file's answer to it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from foredraft.data.answers.from_file import plain_answer, render_answer
from foredraft.data.prompts.templated import RenderedTurn, split_templated
from foredraft.data.readers.conversations import Conversation, UnusableRow
from foredraft.models.chat.prompts import render_prompt
from foredraft.models.chat.template import ChatTemplate, TemplateRefusal, template_of
from foredraft.models.source import Source

NO_ANSWER = "no answer in the file"
FILLS_CONTEXT = "the prompt fills the target's context"


class Turns(Protocol):
    """`prompt` and `answer` raise `UnusableRow` or `TemplateRefusal` for a turn that cannot be served."""

    calls: list[bool]  # for each turn, whether it calls a tool

    def prompt(self, index: int) -> str: ...

    def answer(self, index: int, prompt: str) -> str: ...


def turns_of(source: Source, row: Conversation) -> Turns:
    if source.tokenizer.chat_template is None:
        return _Messages(source, row, None)
    template = template_of(source, row.options)
    rendered = split_templated(template, row)
    return _Templated(rendered) if rendered else _Messages(source, row, template)


class _Messages:
    def __init__(self, source: Source, row: Conversation, template: ChatTemplate | None) -> None:
        self.source, self.row, self.template = source, row, template
        self.starts = row.answer_starts
        self.calls = [start < len(row.messages) and "tool_calls" in row.messages[start] for start in self.starts]

    def prompt(self, index: int) -> str:
        """Rendered afresh for each turn, as in serving: a template may drop earlier reasoning."""
        history = self.row.messages[: self.starts[index]]
        text = render_prompt(self.source, history, self.row.tools, options=self.row.options)
        if self.template and any(message["role"] == "tool" for message in history) and not self.template.shows_results:
            raise UnusableRow("the chat template leaves out a tool's result")
        if not text:
            raise UnusableRow("the chat template leaves out the prompt")
        return text

    def answer(self, index: int, prompt: str) -> str:
        start, messages = self.starts[index], self.row.messages
        if start == len(messages):
            raise UnusableRow(NO_ANSWER)
        if self.row.cut_off and index == len(self.starts) - 1:
            raise UnusableRow("the logged answer was cut off")
        if self.template is None:
            return plain_answer(self.source, messages[start])
        return render_answer(self.template, prompt, messages[: start + 1], self.row.tools)


class _Templated:
    def __init__(self, turns: list[RenderedTurn]) -> None:
        self.turns = turns
        self.calls = [False] * len(turns)

    def prompt(self, index: int) -> str:
        return self.turns[index].prompt

    def answer(self, index: int, prompt: str) -> str:
        if (answer := self.turns[index].answer) is None:
            raise UnusableRow(NO_ANSWER)
        return answer


class Drops:
    """Counts what cannot be served in `counts`, and keeps the first of each cause to show the user."""

    def __init__(self, counts: Counter[str]) -> None:
        self.counts = counts
        self.firsts: dict[str, str] = {}

    @contextmanager
    def counting(self, origin: str) -> Iterator[None]:
        try:
            yield
        except UnusableRow as reason:
            self.add(str(reason), f"{origin}: {reason}")
        except TemplateRefusal as refusal:
            self.add("the chat template refuses it", f"{origin}: {refusal}")

    def add(self, reason: str, example: str, count: int = 1) -> None:
        self.counts[reason] += count
        self.firsts.setdefault(reason, example)

    def add_too_long(self, source: Source, origin: str, tokens: int) -> None:
        self.add(
            FILLS_CONTEXT, f"{origin} has {tokens} tokens, and the target's context has a limit of {source.context}"
        )

    def describe(self) -> str:
        return "".join(f" First: {example}." for example in self.firsts.values())
