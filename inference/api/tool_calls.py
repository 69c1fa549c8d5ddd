"""Tool calls in an answer's text: JSON in `<tool_call>` tags like Qwen's, or as the whole answer like Llama's."""

import json
import re
import uuid
from collections.abc import Container
from typing import Any

from foredraft.inference.api.text import overlap

TAG = "<tool_call>"
BETWEEN = re.compile(r"(?:\s|;|</?tool_call>)*")


class ToolCallReader:
    """Text that may be calls waits for the answer's end. If they are not whole calls of known tools, it stays text."""

    def __init__(self, names: Container[str]) -> None:
        self.names = names
        self.held = ""
        self.shown = False

    def read(self, text: str, final: bool) -> tuple[str, list[dict[str, Any]]]:
        """The content that is new, and at the end the calls, in OpenAI's form."""
        self.held += text
        start = self._start()
        content, self.held = self.held[:start], self.held[start:]
        self.shown = self.shown or bool(content)
        if not final:
            return content, []
        calls = self._calls()
        return content if calls else content + self.held, calls

    def _start(self) -> int:
        """Where calls may begin, with the space before them."""
        if not self.shown and self.held.lstrip().startswith(("{", "[")):
            return 0
        tag = self.held.index(TAG) if TAG in self.held else len(self.held) - overlap(self.held, TAG)
        return len(self.held[:tag].rstrip())

    def _calls(self) -> list[dict[str, Any]]:
        values, rest = [], self.held
        while rest := BETWEEN.sub("", rest, count=1):
            try:
                value, end = json.JSONDecoder().raw_decode(rest)
            except (ValueError, RecursionError):
                return []
            values += value if isinstance(value, list) else [value]
            rest = rest[end:]
        return [_as_openai(value) for value in values] if all(map(self._is_call, values)) else []

    def _is_call(self, value: Any) -> bool:
        named = isinstance(value, dict) and isinstance(value.get("name"), str) and value["name"] in self.names
        return named and isinstance(_arguments(value), dict)


def _arguments(call: dict[str, Any]) -> Any:
    return call.get("arguments", call.get("parameters"))


def _as_openai(call: dict[str, Any]) -> dict[str, Any]:
    function = {"name": call["name"], "arguments": json.dumps(_arguments(call))}
    return {"id": f"call_{uuid.uuid4().hex}", "type": "function", "function": function}
