"""The bodies of OpenAI's requests. A field that we cannot honour is refused, unless its value asks for nothing."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from foredraft.inference.api.call import CallSettings
from foredraft.models.chat.prompts import render_prompt
from foredraft.models.source import Source

StopString = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Count = Annotated[int, Field(ge=1)]


class Refusal(Exception):
    """Becomes an error in OpenAI's form."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class _Object(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    NEUTRAL: ClassVar[dict[str, list[Any]]] = {}  # fields that are not supported, and their values that change nothing

    @model_validator(mode="before")
    @classmethod
    def _without_neutral(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value not in [None, *cls.NEUTRAL.get(name, ())]}


class StreamOptions(_Object):
    NEUTRAL: ClassVar = {"include_obfuscation": [False]}

    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's: the usage so far in every chunk


class Body(_Object):
    """What the two kinds of request have in common."""

    model: str | None = None
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: int | None = None
    n: Count = 1
    stop: Annotated[list[StopString], Field(max_length=16)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: str | None = None  # a label, which changes no answer
    # vLLM's.
    top_k: Annotated[int, Field(ge=-1)] | None = None  # 0 and -1 keep all tokens
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    ignore_eos: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def read(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(from_json(data, allow_inf_nan=False))
        except ValidationError as error:
            raise _refusal(error) from None
        except ValueError as error:
            raise Refusal(400, "invalid_json", f"the body is not JSON: {error}") from None

    @property
    def length(self) -> int | None:
        """The most tokens of an answer. None leaves it the rest of the context."""
        return self.max_tokens

    @property
    def answers(self) -> int:
        return self.n

    def prompts(self, source: Source, context: int) -> list[list[int]]:
        raise NotImplementedError

    def options(self, source: Source) -> dict[str, Any]:
        """The fields of `CallSettings` that it has."""
        options = self.model_dump(include=CallSettings.__dataclass_fields__.keys() - {"tools"})
        if self.top_k is not None and self.top_k < 1:
            options["top_k"] = source.sizes.vocabulary
        return options


class CompletionBody(Body):
    NEUTRAL: ClassVar = {"best_of": [1], "echo": [False], "logit_bias": [{}], "suffix": [""]}

    prompt: Annotated[list[str | list[int]], Field(min_length=1)]
    max_tokens: Count | None = 16

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_several(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and not any(isinstance(part, int) for part in prompt)
        return prompt if several else [prompt]

    @property
    def answers(self) -> int:
        return self.n * len(self.prompt)

    def prompts(self, source: Source, context: int) -> list[list[int]]:
        return [_encode(source, each, context) if isinstance(each, str) else each for each in self.prompt]


class Message(_Object):
    NEUTRAL: ClassVar = {"annotations": [[]], "tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        for part in content:
            if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
                raise ValueError("only parts of type text are supported")
        return "\n".join(part["text"] for part in content)

    @field_validator("tool_calls")
    @classmethod
    def _check_calls(cls, calls: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not all(_names_function(call) and isinstance(call.get("id", ""), str) for call in calls):
            raise ValueError("each must have an id, and a function with a name")
        return calls

    @property
    def turn(self) -> dict[str, Any]:
        """As chat templates take it. Few of them know a developer."""
        return self.model_dump(exclude_none=True) | {"role": "system" if self.role == "developer" else self.role}


class ChatBody(Body):
    NEUTRAL: ClassVar = {
        "logit_bias": [{}],
        "logprobs": [False],
        "modalities": [["text"]],
        "parallel_tool_calls": [True],
        "response_format": [{"type": "text"}],
        "service_tier": ["auto", "default"],
        "store": [False],
        "top_logprobs": [0],
    }

    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}  # vLLM's
    # Labels, like `user`.
    metadata: dict[str, str] | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None

    @field_validator("tools")
    @classmethod
    def _check_tools(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not all(_names_function(tool) and not tool["function"].get("strict") for tool in tools):
            raise ValueError("only functions are supported, each with a name, and none of them strict")
        return tools

    @property
    def length(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def offered_tools(self) -> list[dict[str, Any]]:
        return self.tools if self.tool_choice == "auto" else []

    def prompts(self, source: Source, context: int) -> list[list[int]]:
        turns = [message.turn for message in self.messages]
        tools = self.offered_tools
        text = render_prompt(source, turns, tools or None, self.chat_template_kwargs)
        if tools and text == render_prompt(source, turns, None, self.chat_template_kwargs):
            raise Refusal(400, "unsupported_parameter", "this model's chat template takes no tools", "tools")
        return [_encode(source, text, context, special=source.tokenizer.chat_template is None)]


def _encode(source: Source, text: str, context: int, special: bool = True) -> list[int]:
    """A text that is far too long is refused by its start, since encoding megabytes takes seconds."""
    start = text[: 16 * context]
    tokens = source.tokenizer.encode(start, add_special_tokens=special, verbose=False)
    if start == text:
        return tokens
    if len(tokens) > 2 * context:
        raise Refusal(400, "context_length_exceeded", f"the prompt has far more tokens than api.context={context}")
    return source.tokenizer.encode(text, add_special_tokens=special, verbose=False)


def _names_function(value: dict[str, Any]) -> bool:
    function = value.get("function")
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _refusal(error: ValidationError) -> Refusal:
    first = error.errors()[0]
    param = ".".join(map(str, first["loc"]))[:200]
    if first["type"] == "extra_forbidden":
        return Refusal(400, "unsupported_parameter", f"{param} is not supported: leave it out", param)
    reason = first["msg"].removeprefix("Value error, ")
    return Refusal(400, "invalid_value", f"{param or 'the body'}: {reason}", param or None)
