"""One row of a user's file, in any of the usual layouts, as a conversation."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from foredraft.models.chat.reasoning import REASONING_FIELDS
from foredraft.models.chat.tool_calls import parse_arguments
from foredraft.models.errors import ForedraftError

CHAT_COLUMNS = ("messages", "conversations", "conversation", "turns")
# The first tier that a row has wins, since data sets often repeat the prompt in a plainer column.
COLUMN_TIERS = (
    CHAT_COLUMNS,
    ("prompt", "prompts"),
    ("instruction",),
    ("question", "query", "problem", "input", "text"),
)
LOG_COLUMNS = ("request",)
PROMPT_COLUMNS = frozenset(name for tier in (*COLUMN_TIERS, LOG_COLUMNS) for name in tier)
ANSWER_COLUMNS = ("completion", "response", "output", "answer")
SINGLE_WORD = re.compile(r"[\w-]*", re.ASCII)
CONTENT_PARTS = ("text", "image", "image_url", "audio", "input_audio")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_results", "function_response"), "tool"),
}


@dataclass(frozen=True)
class Conversation:
    """OpenAI-style messages. Their content is text, and a call's arguments are an object."""

    messages: list[dict[str, Any]]
    origin: str  # "prompts.jsonl, line 3", for error messages
    category: str | None = None
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] | None = None  # the row's arguments for the chat template
    logged: bool = False  # one request of a log, whose earlier turns have rows of their own
    cut_off: bool = False  # the logged answer did not reach its end

    @property
    def prompt(self) -> list[dict[str, Any]]:
        """The messages without the final assistant turns."""
        messages = list(self.messages)
        while messages and messages[-1]["role"] == "assistant":
            messages.pop()
        return messages

    @property
    def answer_starts(self) -> list[int]:
        """How many messages precede each assistant turn that replies to someone, a missing last one included."""
        roles = [*(message["role"] for message in self.messages), "assistant"]
        later = range(roles.index("user") + 1, len(roles))
        return [index for index in later if roles[index] == "assistant" and roles[index - 1] != "assistant"]


class UnusableRow(Exception):
    """The row is well formed but holds nothing to answer. The message is the reason to count it under."""


def to_conversation(row: Any, origin: str, *, key: str, column: str | None) -> Conversation:
    """Raises `UnusableRow` for a row to drop and `ForedraftError` for one to fix."""
    if isinstance(row, str | list):
        row, column = {"prompt": row}, None
    try:
        fields = _fields(row, "a row")
        if request := _logged_request(fields, column):
            fields, column = fields | request, None
        reply, finish_reason = None, None
        response = _server_response(fields.get("response"), logged=bool(request))
        if response is not None:
            del fields["response"]
            reply, finish_reason = _reply(response)
        messages = _messages(fields, _prompt_column(fields, key, column), reply)
        tools, options = _tools(fields), _options(fields, request)
    except ValueError as error:
        raise ForedraftError(f"{origin}: {error}") from None
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise UnusableRow("empty prompt")
    category = fields.get("category")
    return Conversation(
        messages,
        origin,
        category=None if category is None else str(category).strip() or None,
        tools=tools or None,
        options=options,
        logged=bool(request),
        cut_off=finish_reason in ("length", "abort", "content_filter"),
    )


def fold_name(name: str) -> str:
    return name.strip().lower()


def _fields(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected {what} with named fields, found {value!r:.40}")
    fields = {fold_name(name): item for name, item in value.items()}
    if len(fields) < len(value):
        raise ValueError(f"two fields have the same name, among {list(value)!r:.200}")
    return fields


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    objects = _from_json(value)
    if not (isinstance(objects, list) and all(isinstance(item, dict) for item in objects)):
        raise ValueError(f"{name!r} should be a list of objects, found {value!r:.40}")
    return objects


def _from_json(value: Any) -> Any:
    """CSV cells and OpenAI's tool arguments hold nested values as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _body(value: Any) -> Any:
    """Batch files put a request or a response under `body`."""
    value = _from_json(value)
    return _from_json(value["body"]) if isinstance(value, dict) and value.get("body") else value


def _logged_request(fields: dict[str, Any], column: str | None) -> dict[str, Any] | None:
    """The fields of the request, if the row is a log's pair of request and response."""
    if column is not None and fold_name(column) not in LOG_COLUMNS:
        return None
    request = _body(fields.get("request"))
    if not isinstance(request, dict):
        return None
    request = _fields(request, "a request")
    if request.get("instructions"):  # the Responses API's name
        request.setdefault("system", request["instructions"])
    return request if request.keys() & PROMPT_COLUMNS else None


def _server_response(value: Any, logged: bool) -> dict[str, Any] | None:
    """None for a `response` that is the answer's text. A stream of chunks holds no message."""
    if not (logged or isinstance(value, dict)):
        return None
    if isinstance(value, str) and value.startswith("data: {"):
        return {}
    body = _body(value)
    is_reply = isinstance(body, dict) and body.keys() & {"choices", "role", "error", "object", "status_code"}
    return body if is_reply else None


def _reply(response: dict[str, Any]) -> tuple[dict[str, Any] | None, Any]:
    """Its message, if it has one, and why that ended."""
    if response.get("role") == "assistant":
        return response, None
    choices = response.get("choices")
    choice = choices[0] if isinstance(choices, list) and choices and isinstance(choices[0], dict) else {}
    if isinstance(choice.get("message"), dict):
        return {"content": None} | choice["message"] | {"role": "assistant"}, choice.get("finish_reason")
    if isinstance(choice.get("text"), str):
        return {"role": "assistant", "content": choice["text"]}, choice.get("finish_reason")
    return None, None


def _prompt_column(fields: dict[str, Any], key: str, column: str | None) -> str:
    tiers = [(fold_name(column),)] if column else [*COLUMN_TIERS, LOG_COLUMNS]
    for tier in tiers:
        filled = [name for name in tier if fields.get(name) is not None]
        if len(filled) > 1:
            raise ValueError(f"the prompt could be {' or '.join(map(repr, filled))}; choose with {key}.column")
        if filled:
            return filled[0]
    if any(name in fields for tier in tiers for name in tier):
        raise UnusableRow("empty prompt")
    wanted = repr(column) if column else "prompt"
    raise ValueError(f"no {wanted} column among {list(fields)!r:.200}; name one with {key}.column")


def _messages(fields: dict[str, Any], column: str, reply: dict[str, Any] | None) -> list[dict[str, Any]]:
    value = _from_json(fields[column] or []) if column in CHAT_COLUMNS else fields[column]
    if column == "turns" and isinstance(value, list) and value and isinstance(value[0], str):
        # Spec-Bench's later turns follow answers that the file does not have.
        turns = [{"role": "user", "content": value[0]}]
    elif column in CHAT_COLUMNS or isinstance(value, list):
        turns = _objects(value, column)
        if column not in CHAT_COLUMNS and isinstance(fields.get("completion"), list):  # as TRL writes it
            turns = turns + _objects(fields["completion"], "completion")
    elif isinstance(value, str):
        turns = [{"role": "user", "content": _question(fields, column)}]
    else:
        raise ValueError(f"{column!r} should be text, found {value!r:.40}")
    messages = _with_calls_joined([_message(turn) for turn in turns])
    if messages and messages[-1]["role"] != "assistant" and (answer := reply or _answer(fields, column)):
        messages.append(_message(answer))
    system = _text(fields.get("system"))
    if system and not any(turn["role"] == "system" for turn in messages):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _question(fields: dict[str, Any], column: str) -> str:
    """Alpaca's instruction is followed by its input."""
    context = _text(fields.get("input") or fields.get("context")) if column == "instruction" else ""
    return f"{fields[column]}\n\n{context}" if context.strip() else fields[column]


def _answer(fields: dict[str, Any], column: str) -> dict[str, Any] | None:
    """From the columns beside the prompt. Beside messages, `answer` is mostly a reference to grade by."""
    beside_text = isinstance(fields[column], str) and column not in CHAT_COLUMNS
    for name in ANSWER_COLUMNS if beside_text else ("completion", "response", "output"):
        if name != column and type(fields.get(name)) in (str, int, float) and fields[name] != "":
            return {"role": "assistant", "content": str(fields[name]), **_reasoning_columns(fields, column)}
    return None


def _reasoning_columns(fields: dict[str, Any], column: str) -> dict[str, str]:
    """A single word in such a column is a label, such as "on"."""
    cells = {name: fields.get(name) for name in REASONING_FIELDS if name != column}
    return {name: cell for name, cell in cells.items() if isinstance(cell, str) and not SINGLE_WORD.fullmatch(cell)}


def _with_calls_joined(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """ShareGPT gives each call a turn of its own. The target writes it in one turn with the words before it."""
    joined: list[dict[str, Any]] = []
    for message in messages:
        if joined and joined[-1]["role"] == "assistant" and "tool_calls" in message and not message["content"]:
            calls = joined[-1].get("tool_calls", []) + message["tool_calls"]
            joined[-1] = message | joined[-1] | {"tool_calls": calls}
        else:
            joined.append(message)
    return joined


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    fields = _fields(turn, "a message")
    speaker = fold_name(str(fields.get("role") or fields.get("from") or ""))
    if speaker not in ROLES:
        raise ValueError(f"a message has the role {speaker!r:.40}; use system, user, assistant or tool")
    if not fields.keys() & {"content", "value", "tool_calls", "function_call", *REASONING_FIELDS}:
        raise ValueError(f"a message has no 'content' among {list(fields)!r:.200}")
    value = fields.get("content", fields.get("value"))
    thinking, value = _without_thinking(value) if isinstance(value, list) else ("", value)
    content = _result(value) if ROLES[speaker] == "tool" else _text(value)
    calls = fields.get("tool_calls") or ([fields["function_call"]] if fields.get("function_call") else [])
    if speaker == "function_call":  # ShareGPT writes the call as the turn's text
        call = _from_json(content)
        content, calls = "", call if isinstance(call, list) else [call]
    reasonings = [_text(fields[name]) for name in REASONING_FIELDS if isinstance(fields.get(name), str | list)]
    extras = {
        "reasoning_content": next(filter(None, reasonings), thinking),
        "tool_calls": [_tool_call(call) for call in _objects(calls, "tool_calls")],
        "tool_call_id": fields.get("tool_call_id"),
        "name": fields.get("name"),
    }
    # Chat templates test whether a field is there, so an empty one must not be.
    return {"role": ROLES[speaker], "content": content} | {name: extra for name, extra in extras.items() if extra}


def _without_thinking(parts: list[Any]) -> tuple[str, list[Any]]:
    """The reasoning among a content's parts, and the other parts."""
    thinking = [part for part in parts if isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")]
    reasoning = "".join(_text(part.get(part["type"]) or part.get("text")) for part in thinking)
    return reasoning, [part for part in parts if part not in thinking]


def _result(value: Any) -> str:
    """A server is sent a tool's result as text, whatever the tool returned."""
    typed = isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value)
    if isinstance(value, str | None) or (typed and any(part["type"] in CONTENT_PARTS for part in value)):
        return _text(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _tools(fields: dict[str, Any]) -> list[dict[str, Any]]:
    """ShareGPT, and the `functions` of OpenAI's older API, give a tool without the object around it."""
    functions = fields.get("functions") if fields.get("messages") else None
    tools = _objects(fields.get("tools") or functions or [], "tools")
    return [
        {"type": "function", "function": tool} if "name" in tool and "function" not in tool else tool for tool in tools
    ]


def _options(fields: dict[str, Any], request: dict[str, Any] | None) -> dict[str, Any] | None:
    options = _from_json(fields.get("chat_template_kwargs")) or {}
    if not isinstance(options, dict):
        raise ValueError(f"'chat_template_kwargs' should be an object, found {options!r:.40}")
    if request and request.get("reasoning_effort"):
        options = options | {"reasoning_effort": request["reasoning_effort"]}
    return options or None


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    if "function" not in call:
        call = {"function": call} | ({"id": call["id"]} if call.get("id") else {})
    function = _fields(call["function"], "a tool call")
    function["arguments"] = parse_arguments(function.get("arguments") or function.pop("parameters", None))
    return {"type": "function", **call, "function": function}


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise ValueError(f"expected text, found {content!r:.40}")
    parts = [part if isinstance(part, str) else _fields(part, "a text part").get("text") for part in content]
    if None in parts:
        raise UnusableRow("content other than text")
    return "".join(map(_text, parts))
