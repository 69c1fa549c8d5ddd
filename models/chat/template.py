"""The target's chat template. How it takes reasoning and tool calls is found by rendering small probes."""

import json
import re
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from jinja2 import TemplateError

from foredraft.models.chat.reasoning import KNOWN_TAGS, REASONING_FIELDS, Tags, split_reasoning
from foredraft.models.chat.tool_calls import TOOL_FORMS, Messages, ToolForm
from foredraft.models.errors import ForedraftError, first_line
from foredraft.models.source import Source

# Some templates print today's date, which would change every prompt, and so every stage, at midnight.
STRFTIME_NOW = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
TEMPLATE_DATE = date(2025, 1, 1)
THINKING_PART = "content"  # Mistral's place for reasoning: a part of the content
# Each argument's value for off, and one that is not off. An unknown effort shows whether "none" is merely ignored.
THINKING_SWITCHES = {"enable_thinking": (False, True), "thinking": (False, True), "reasoning_effort": ("none", "?")}

# Words that no template has, to see what it puts around them.
QUESTION, ANSWER, THOUGHT, FOLLOWUP = "Zq1question", "Zq2answer", "Zq3thought", "Zq4followup"
PROBE_QUESTION = {"role": "user", "content": QUESTION}
PROBE_ANSWER = {"role": "assistant", "content": ANSWER}
PROBE_FOLLOWUP = {"role": "user", "content": FOLLOWUP}
PROBE_CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "a", "function": {"name": ANSWER, "arguments": {"x": ANSWER}}}],
}
PROBE_RESULT = {"role": "tool", "content": FOLLOWUP}
PROBE_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
PROBE_TOOLS = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": PROBE_PARAMETERS}}]


class TemplateRefusal(ForedraftError):
    """The template raised an error on these messages."""


class ChatTemplate:
    """Takes OpenAI's messages, with reasoning in `reasoning_content` or in the text. Get one from `template_of`."""

    def __init__(self, source: Source, options: dict[str, Any]) -> None:
        self.source, self.options = source, options

    def render(self, messages: Messages, tools: Messages | None = None, finished: bool = False) -> str:
        """Unless it is `finished`, the text ends where the next answer begins."""
        messages = [self._place_reasoning(turn) if turn.get("role") == "assistant" else turn for turn in messages]
        if any(message.get("tool_calls") or message.get("role") == "tool" for message in messages):
            messages = self.tool_form.apply(messages)
        return self._apply(messages, tools, finished)

    def probe(self, *turns: dict[str, Any], finished: bool = True, form: ToolForm | None = None, **options: Any) -> str:
        """A question and then `turns`, with tools if they have a `form`. Empty if the template refuses them."""
        messages = [PROBE_QUESTION, *turns]
        try:
            if form is None:
                return self._apply(messages, None, finished, **options)
            return self._apply(form.apply(messages), PROBE_TOOLS, finished, **options)
        except TemplateRefusal:
            return ""

    @cached_property
    def stops(self) -> list[str]:
        """The stop tokens as text."""
        texts = (self.source.tokenizer.decode([token]) for token in sorted(self.source.stop_tokens))
        return [text for text in texts if text]

    def through_stop(self, text: str) -> str:
        """`text` up to and with its first stop token. Empty if it has none."""
        ends = [text.index(stop) + len(stop) for stop in self.stops if stop in text]
        return text[: min(ends, default=0)]

    @cached_property
    def tool_form(self) -> ToolForm:
        """The first form in which it shows the most: the call, then its arguments as JSON, then the result."""

        def score(form: ToolForm) -> tuple[bool, bool, bool]:
            call = self.probe(PROBE_CALL, form=form)
            as_python = repr({"x": ANSWER}) in call
            return ANSWER in call, not as_python, self._shows_result(form)

        return max(TOOL_FORMS, key=score)

    @cached_property
    def shows_results(self) -> bool:
        return self._shows_result(self.tool_form)

    def _shows_result(self, form: ToolForm) -> bool:
        return FOLLOWUP in self.probe(PROBE_CALL, PROBE_RESULT, form=form)

    @cached_property
    def reasoning_field(self) -> str | None:
        """Where the template looks for a turn's reasoning. DeepSeek's only ever remove it."""
        for field in (*REASONING_FIELDS, THINKING_PART):
            fields = _reasoning_in(field, THOUGHT, ANSWER)
            text = self.probe(PROBE_ANSWER | fields) + self.probe(PROBE_CALL | fields, form=ToolForm())
            quoted = repr(THOUGHT) in text or json.dumps(THOUGHT) in text  # it printed the parts, unread
            if THOUGHT in text and not quoted:
                return field
        return None

    @cached_property
    def tags(self) -> Tags | None:
        jinja = self._jinja(None)
        return next((tags for tags in KNOWN_TAGS if any(tag in jinja for tag in tags.bare)), None)

    @cached_property
    def reasons(self) -> bool:
        """Whether the template knows of reasoning. To one that does not, tags are ordinary text."""
        return self.tags is not None or self.reasoning_field is not None

    @cached_property
    def thinking_off(self) -> bool:
        """By an argument, or by the template's default. The prompt need not show it by closing the reasoning."""
        return self.probe(finished=False) in self._prompts_switched_off

    @cached_property
    def thinks(self) -> bool:
        """Whether an answer may begin with reasoning."""
        return (self.reasons or bool(self._prompts_switched_off)) and not self.thinking_off

    @cached_property
    def _prompts_switched_off(self) -> list[str]:
        """One for each switch that has an effect."""
        prompts = []
        for name, values in THINKING_SWITCHES.items():
            off, other = (self.probe(finished=False, form=None, **{name: value}) for value in values)
            if off != other:
                prompts.append(off)
        return prompts

    @cached_property
    def _strips_inline(self) -> bool:
        opening, closing = self.tags or ("", "")
        inline = PROBE_ANSWER | {"content": opening + THOUGHT + closing + ANSWER}
        text = self.probe(inline, PROBE_FOLLOWUP)
        return ANSWER in text and THOUGHT not in text

    def _place_reasoning(self, turn: dict[str, Any]) -> dict[str, Any]:
        """The turn with its reasoning where the template looks for it, and only there."""
        if not isinstance(turn.get("content"), str):
            return turn
        reasoning, content, inline = split_reasoning(turn)
        if not (reasoning or inline) or not self.reasons:
            return turn
        if inline and self.tags and inline.bare == self.tags.bare:
            left_to_template = self._strips_inline and not turn.get("reasoning_content")
            if left_to_template or self.reasoning_field is None:
                return turn
        turn = turn | {"content": content}
        if self.reasoning_field and reasoning:
            turn |= _reasoning_in(self.reasoning_field, reasoning, content)
        return turn

    def _jinja(self, tools: Messages | None) -> str:
        return _with_fixed_date(self.source.tokenizer.get_chat_template(None, tools))

    def _apply(self, messages: Messages, tools: Messages | None, finished: bool, **options: Any) -> str:
        tools = tools or self.options.get("tools")
        arguments = self.options | options
        arguments.update(
            tools=tools, chat_template=self._jinja(tools), add_generation_prompt=not finished, tokenize=False
        )
        try:
            return self.source.tokenizer.apply_chat_template(messages, **arguments)
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            # All but the first come from a field that the template cannot use.
            raise TemplateRefusal(f"the target's chat template refuses it: {first_line(error)}") from error


def template_of(source: Source, options: dict[str, Any] | None = None) -> ChatTemplate:
    """`options` are one request's arguments for the template. They override `target.template`."""
    merged = source.template | (options or {})
    return _cached(source, json.dumps(merged), str(source.tokenizer.chat_template))


def thinks(source: Source) -> bool:
    """Under `target.template`. A dry run's folder may have no tokenizer, and then no template either."""
    has_tokenizer = any(source.weights.find(name) for name in ("tokenizer_config.json", "chat_template.jinja"))
    return has_tokenizer and source.tokenizer.chat_template is not None and template_of(source).thinks


@lru_cache(maxsize=8)
def _cached(source: Source, options: str, jinja: str) -> ChatTemplate:
    """`jinja` is only part of the key: a tokenizer's template can be replaced."""
    return ChatTemplate(source, json.loads(options))


@lru_cache(maxsize=4)
def _with_fixed_date(template: str) -> str:
    return STRFTIME_NOW.sub(lambda call: repr(TEMPLATE_DATE.strftime(call[2])), template)


def _reasoning_in(field: str, reasoning: str, content: str) -> dict[str, Any]:
    """The fields of a turn that has its reasoning in `field`."""
    if field == THINKING_PART:
        return {"content": [{"type": "thinking", "thinking": reasoning}, {"type": "text", "text": content}]}
    return {field: reasoning}
