"""A conversation's assistant turns as text: the prompt that serving would show, and the file's answer to it."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from foredraft.data.answers.from_file import plain_answer, render_answer
from foredraft.data.prompts.templated import Split, split_templated
from foredraft.data.readers.conversations import Conversation, UnusableRow
from foredraft.models.chat.prompts import render_prompt
from foredraft.models.chat.template import TemplateRefusal, template_of
from foredraft.models.source import Source

NO_ANSWER = "no answer in the file"
TOO_LONG = "the prompt fills the target's context"


class Turns(Protocol):
    """`prompt` and `answer` raise `UnusableRow` or `TemplateRefusal` for a turn that cannot be served."""

    calls: list[bool]  # for each turn, whether it calls a tool

    def prompt(self, index: int) -> str: ...

    def answer(self, index: int, prompt: str) -> str: ...


def turns_of(source: Source, row: Conversation) -> Turns:
    if source.tokenizer.chat_template is not None and (
        splits := split_templated(template_of(source, row.options), row)
    ):
        return _Templated(splits)
    return _Messages(source, row)


class _Messages:
    def __init__(self, source: Source, row: Conversation) -> None:
        self.source, self.row, self.starts = source, row, row.answer_starts
        self.template = None if source.tokenizer.chat_template is None else template_of(source, row.options)
        self.calls = [start < len(row.messages) and "tool_calls" in row.messages[start] for start in self.starts]

    def prompt(self, index: int) -> str:
        """Rendered afresh for each turn, as in serving: a template may drop earlier reasoning."""
        before = self.row.messages[: self.starts[index]]
        text = render_prompt(self.source, before, self.row.tools, options=self.row.options)
        if self.template and any(message["role"] == "tool" for message in before) and not self.template.shows_results:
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
    def __init__(self, splits: list[Split]) -> None:
        self.splits, self.calls = splits, [False] * len(splits)

    def prompt(self, index: int) -> str:
        return self.splits[index].prompt

    def answer(self, index: int, prompt: str) -> str:
        if (answer := self.splits[index].answer) is None:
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
        self.add(TOO_LONG, f"{origin} has {tokens} tokens, and the target's context has a limit of {source.context}")

    def describe(self) -> str:
        return "".join(f" First: {example}." for example in self.firsts.values())
