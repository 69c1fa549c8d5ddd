"""Answers from an OpenAI-compatible server. It is sent token ids, so the chat template stays ours."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

from foredraft.data.answers.connection import Connection, RequestTooLong
from foredraft.data.answers.from_file import end_of_turn
from foredraft.data.settings import ServerSettings
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings
from foredraft.models.chat.prompts import encode_after
from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source

log = logging.getLogger(__name__)

# No two vocabularies are likely to cut this into the same number of tokens.
PROBE = "Unbelievably, 1234567 zebras\n\n\tdef f(x_1):  return {'Größe': [x**2]}  # 你好世界 Привет, 🙂 " * 4 + "end"


class Completion(NamedTuple):
    text: str
    token_ids: list[int] | None
    logprob_ids: list[int]  # the ids beside the log-probabilities, which is where llama.cpp gives them
    stopped: bool
    stop_token: int | None
    prompt_length: int | None
    prompt_ids: list[int] | None


class Aborted(ForedraftError):
    """The server gave up on an answer, as it does when it shuts down."""


class Server:
    """The constructor checks that the server runs the target."""

    ahead = 1  # so that the server does not idle while a shard waits for its longest answer

    def __init__(self, source: Source, settings: ServerSettings) -> None:
        self.source, self.settings = source, settings
        self._connection = Connection(settings)
        self._error = self._connection.error
        self.model, self.context = self._connection.choose_model(source)
        gives_token_ids = self._check_vocabulary().token_ids is not None
        self._id_options = {} if gives_token_ids else self._options_for_logprob_ids()
        self._threads = ThreadPool(settings.concurrency)  # daemons, so that an interrupt waits for no answer

    def complete(self, requests: list[Request], sampling: DecodeSettings) -> Iterator[tuple[int, list[int]]]:
        """A request that is too long for the server gets no tokens."""
        completions = self._threads.imap(partial(self._complete_to_fit, sampling), requests)
        return enumerate(map(self._tokens, requests, completions))

    def close(self) -> None:
        self._threads.terminate()
        self._connection.close()

    def _check_vocabulary(self) -> Completion:
        """Under another vocabulary our ids would be nonsense, and the server would still answer."""
        tokenizer = self.source.tokenizer
        max_length = min(self.context, self.source.context) // 2
        text = tokenizer.decode(tokenizer.encode(PROBE, add_special_tokens=False)[:max_length])
        ours = tokenizer.encode(text, add_special_tokens=False)
        completion = self._post(prompt=text, max_tokens=1, add_special_tokens=False)
        theirs, length = completion.prompt_ids, completion.prompt_length
        # Some servers put BOS before a text whatever they are told.
        ids_differ = theirs and ours not in (theirs, theirs[1:])
        lengths_differ = length and length - len(ours) not in (0, 1)
        if ids_differ or lengths_differ:
            raise self._error(f"has another vocabulary for {self.model} than target.name={self.source.name}")
        if not theirs and not length:
            log.warning("%s does not count tokens, so its vocabulary cannot be checked", self.settings.url)
        return completion

    def _options_for_logprob_ids(self) -> dict[str, Any]:
        with suppress(ForedraftError):  # it may refuse to give log-probabilities
            if self._post(prompt="one two three", max_tokens=2, temperature=0, logprobs=1).logprob_ids:
                return {"logprobs": 1}
        log.warning("%s gives no token ids: its text is tokenised here, and some tokens will differ", self.settings.url)
        return {}

    def _complete_to_fit(self, sampling: DecodeSettings, request: Request) -> Completion | None:
        """A server may count the answer in, and take less than it lists. It is then asked for a shorter one."""
        max_tokens = min(request.max_new_tokens, self.context - len(request.prompt))
        retries = self.settings.retries
        while max_tokens > 0:
            try:
                return self._post(**_request_fields(request, sampling, max_tokens), **self._id_options)
            except RequestTooLong:
                max_tokens //= 2
            except Aborted:
                if not retries:
                    raise
                retries -= 1
        return None

    def _tokens(self, request: Request, completion: Completion | None) -> list[int]:
        if completion is None:
            return []
        if completion.prompt_length not in (None, 0, len(request.prompt)):
            raise self._error(f"read a prompt of {len(request.prompt)} tokens as {completion.prompt_length}")
        tokens = self._from_text(request, completion) if completion.token_ids is None else completion.token_ids
        if completion.stopped and request.stop_tokens.isdisjoint(tokens):
            stop = self._default_stop() if completion.stop_token is None else [completion.stop_token]
            tokens = tokens + stop
        if not all(type(token) is int and 0 <= token < self.source.sizes.vocabulary for token in tokens):
            raise self._error(f"gave a token that target.name={self.source.name} does not have")
        ends = [length for length, token in enumerate(tokens, 1) if token in request.stop_tokens]
        return tokens[: min([*ends, request.max_new_tokens])]

    def _from_text(self, request: Request, completion: Completion) -> list[int]:
        """llama.cpp leaves out the ids of a character's first bytes, so its ids count only if they spell the text."""
        decode, last = self.source.tokenizer.decode, request.prompt[-1:]
        text_ids = [token for token in completion.logprob_ids if token not in request.stop_tokens]
        if text_ids and decode(last + text_ids) == decode(last) + completion.text:
            return completion.logprob_ids
        return encode_after(self.source, request.prompt, completion.text)

    def _default_stop(self) -> list[int]:
        """The stop token that ends a turn, or else the lowest. Empty if the target has none."""
        ending = self.source.tokenizer.encode(end_of_turn(self.source), add_special_tokens=False)
        stops = [token for token in ending if token in self.source.stop_tokens] or sorted(self.source.stop_tokens)
        return stops[:1]

    def _post(self, **fields: Any) -> Completion:
        body = self._connection.complete({"model": self.model, "return_token_ids": True, **fields})
        self._connection.files.discard(body)
        try:
            choice = body["choices"][0]
            reason = choice["finish_reason"]
            completion = _parse(choice, body.get("usage") or {})
        except (LookupError, TypeError, AttributeError):
            raise self._error(f"gave something other than a completion: {body}") from None
        well_formed = isinstance(completion.text, str) and isinstance(completion.token_ids, list | None)
        if reason not in ("stop", "length") or not well_formed:
            raise self._error(f"gave no whole answer: {choice}", Aborted if reason == "abort" else ForedraftError)
        return completion


def _request_fields(request: Request, sampling: DecodeSettings, max_tokens: int) -> dict[str, Any]:
    """Every sampling parameter is given, so that the server's defaults count for nothing."""
    fields = {
        "prompt": request.prompt,
        "max_tokens": max_tokens,
        "seed": request.seed,
        "stop_token_ids": sorted(request.stop_tokens),
        "skip_special_tokens": False,
        "temperature": sampling.temperature,
        "top_k": sampling.top_k or -1,
        "top_p": sampling.top_p,
        "min_p": 0.0,
        **request.penalties._asdict(),
    }
    if request.penalties.repetition_penalty != 1:  # llama.cpp's names; by default it looks back 64 tokens
        fields["repeat_penalty"] = request.penalties.repetition_penalty
        fields["repeat_last_n"] = len(request.prompt) + max_tokens
    return fields


def _parse(choice: dict[str, Any], usage: dict[str, Any]) -> Completion:
    logprobs = (choice.get("logprobs") or {}).get("content") or ()
    stop = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's and SGLang's names
    return Completion(
        text=choice["text"],
        token_ids=choice.get("token_ids"),
        logprob_ids=[entry["id"] for entry in logprobs if "id" in entry],
        stopped=choice["finish_reason"] == "stop",
        stop_token=stop if isinstance(stop, int) else None,
        prompt_length=usage.get("prompt_tokens"),
        prompt_ids=choice.get("prompt_token_ids"),
    )
