"""One call: its own settings, and its answers on their way from the decoding thread to the caller."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from numbers import Integral
from threading import Lock
from time import perf_counter
from typing import Any, NamedTuple

from foredraft.inference.api.text import TextStream
from foredraft.inference.messages import Answer, Penalties, Request
from foredraft.inference.settings import Sampling
from foredraft.models.chat.prompts import Messages, encode_prompt
from foredraft.models.errors import ForedraftError, require
from foredraft.models.source import Source

AnyPrompt = str | Messages | list[int]  # a user's turn, a conversation, or token ids

_numbers = count()  # by which the loop tells answers apart


@dataclass(frozen=True)
class CallSettings:
    """None leaves a value as `decode`, or the target's generation config, has it."""

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | Sequence[str] = ()
    ignore_eos: bool = False
    tools: Messages | None = None

    def __post_init__(self) -> None:
        for name in "max_new_tokens", "top_k":
            value = getattr(self, name)
            require(value is None or (isinstance(value, int) and value >= 1), name, value, "a whole number from 1")
        self._require_range("temperature", 0, math.inf)
        self._require_range("top_p", 0, 1)
        self._require_range("repetition_penalty", 0.01, 100)
        self._require_range("presence_penalty", -2, 2)
        self._require_range("frequency_penalty", -2, 2)
        require(all(isinstance(each, str) and each for each in self.stop_strings), "stop", self.stop, "strings of text")

    def _require_range(self, name: str, least: float, most: float) -> None:
        value = getattr(self, name)
        require(value is None or least <= value <= most, name, value, f"from {least} to {most}")

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)

    def apply(self, request: Request, usual: Sampling) -> Request:
        own = self._given(Sampling._fields)
        if own.get("top_p") == 0:  # only the likeliest token is left
            own = {"temperature": 0.0}
        return replace(
            request,
            stop_tokens=frozenset() if self.ignore_eos else request.stop_tokens,
            penalties=request.penalties._replace(**self._given(Penalties._fields)),
            sampling=usual._replace(**own) if own else None,
            stop_strings=self.stop_strings,
        )

    def _given(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def prompt_tokens(source: Source, prompt: AnyPrompt, tools: Messages | None = None) -> list[int]:
    """Token ids stay as they are. Anything else goes through the chat template."""
    parts: Any = prompt
    if isinstance(prompt, str) or any(isinstance(part, dict) for part in parts):
        return encode_prompt(source, parts, tools)
    size = source.sizes.vocabulary
    if not all(isinstance(token, Integral) and 0 <= int(token) < size for token in parts):
        raise ForedraftError(f"a prompt must be text, a list of messages, or a list of token ids from 0 to {size - 1}")
    return [int(token) for token in parts]


class Update(NamedTuple):
    text: str  # what is new since the answer's last update
    answer: Answer  # a copy, whose index is its place in the call
    stopped: bool  # by a stop token or a stop string, and not by its length


class Call:
    """The decoding thread calls `grew` and `fail`, and the caller `take`. Updates that it has not taken are merged."""

    def __init__(self, tokenizer: Any, requests: Sequence[Request], streams: bool, continues: bool = False) -> None:
        """Unless it `streams`, an answer's only update is its last. `TextStream` explains `continues`."""
        self.streams = streams
        self.answers = [Answer(next(_numbers), request) for request in requests]
        self.wake: Callable[[], object] = lambda: None  # tells the caller that there is something to take
        self.open = len(requests)  # answers whose last update has not been taken
        self.started = perf_counter()
        self.first_token_seconds: float | None = None
        self._places = {answer.index: place for place, answer in enumerate(self.answers)}
        self._texts = [TextStream(tokenizer, request, continues) for request in requests]
        self._lock = Lock()
        self._updates: dict[int, Update] = {}
        self._error: Exception | None = None

    def grew(self, answer: Answer) -> None:
        """A stop string ends the answer here."""
        if self.first_token_seconds is None:
            self.first_token_seconds = perf_counter() - self.started
        if not (self.streams or answer.done or answer.request.stop_strings):
            return
        place = self._places[answer.index]
        stream = self._texts[place]
        text = stream.advance(answer.tokens, answer.done)
        if stream.stopped:
            del answer.tokens[stream.taken :]
            answer.done = True
        copy = replace(answer, index=place, tokens=list(answer.tokens), rounds=list(answer.rounds))
        with self._lock:
            untaken = self._updates[place].text if place in self._updates else ""
            self._updates[place] = Update(untaken + text, copy, stream.stopped)
        if self.streams or answer.done:
            self.wake()

    def fail(self, error: Exception) -> None:
        self._error = error
        self.wake()

    def take(self) -> list[Update]:
        if self._error:
            raise self._error
        with self._lock:
            due = [place for place, update in self._updates.items() if self.streams or update.answer.done]
            updates = [self._updates.pop(place) for place in due]
        self.open -= sum(update.answer.done for update in updates)
        return updates
