"""OpenAI's tool calls and results, in the forms that chat templates take."""

import json
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

Messages = list[dict[str, Any]]

RESULT_ROLES = ("tool", "ipython", "observation", "function", "tool_results")
SHORT_ID_LENGTH = 9


class Arguments(dict[str, Any]):
    """A call's arguments, with the JSON text that they were read from."""

    def __init__(self, values: dict[str, Any], text: str) -> None:
        super().__init__(values)
        self.text = text


def parse_arguments(arguments: Any) -> Any:
    """Text that is no JSON object stays text."""
    if isinstance(arguments, str):
        with suppress(ValueError):
            values = json.loads(arguments) or {}
            if isinstance(values, dict):
                return Arguments(values, arguments)
    return arguments or {}


class ToolForm(NamedTuple):
    """The defaults are what vLLM hands to a template."""

    result_role: str = "tool"
    text_arguments: bool = False  # DeepSeek joins them to its own text
    short_ids: bool = False  # Mistral takes only ids of nine characters

    def apply(self, messages: Messages) -> Messages:
        """Every call gets an id, and every result the id and name of its call. Results without ids go in order."""
        adapted: Messages = []
        names: dict[str, str] = {}
        unanswered: list[str] = []
        for message in messages:
            if message.get("tool_calls"):
                calls = [self._call(call, len(names) + number) for number, call in enumerate(message["tool_calls"])]
                names |= {call["id"]: call["function"]["name"] for call in calls}
                unanswered = [call["id"] for call in calls]
                adapted.append(message | {"content": message.get("content") or "", "tool_calls": calls})
            elif message.get("role") == "tool":
                call_id = self._id(message.get("tool_call_id") or next(iter(unanswered), ""))
                unanswered = [other for other in unanswered if other != call_id]
                name = message.get("name") or names.get(call_id)
                fields = {"role": self.result_role, "tool_call_id": call_id, "name": name}
                adapted.append(message | {key: value for key, value in fields.items() if value})
            else:
                adapted.append(message)
        return adapted

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        function = call.get("function", call)
        function = {"name": function.get("name", ""), "arguments": self._arguments(function.get("arguments"))}
        call_id = self._id(call.get("id") or f"call{number:05}")
        return {"type": "function", **call, "id": call_id, "function": function}

    def _arguments(self, given: Any) -> Any:
        arguments = parse_arguments(given)
        if not self.text_arguments:
            return arguments if isinstance(arguments, dict) else {}  # vLLM shows broken ones as empty too
        if isinstance(arguments, Arguments):
            return arguments.text
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)

    def _id(self, given: Any) -> Any:
        return str(given)[-SHORT_ID_LENGTH:].zfill(SHORT_ID_LENGTH) if self.short_ids else given


TOOL_FORMS = tuple(ToolForm(*choices) for choices in product(RESULT_ROLES, (False, True), (False, True)))
