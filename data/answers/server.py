"""Answers from an OpenAI-compatible server. It is sent token ids, so the chat template stays ours."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import PurePath
from typing import Any, NamedTuple

import urllib3

from foredraft.data.answers.from_file import end_of_turn
from foredraft.data.settings import KEY_VARIABLE, ServerSettings
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings
from foredraft.models.chat.prompts import encode_after
from foredraft.models.errors import ForedraftError, first_line
from foredraft.models.source import Source

log = logging.getLogger(__name__)

PASSING_FAULTS = (408, 429, 500, 502, 503, 504)
BACKOFF_SECONDS = 0.5
LONGEST_PAUSE_SECONDS = 30
FIRST_RETRIES = 6  # half a minute: a server that has never answered is more likely at another address
TOO_LONG = re.compile(
    r"context[ _](length|size|window|limit)|too (long|large)|longer than|max\w*[ _](\w+[ _])?len", re.I
)
# No two vocabularies are likely to cut this into the same number of tokens.
PROBE = "Unbelievably, 1234567 zebras\n\n\tdef f(x_1):  return {'Größe': [x**2]}  # 你好世界 Привет, 🙂 " * 4 + "end"


class Reply(NamedTuple):
    text: str
    tokens: list[int] | None
    scored: list[int]  # the ids beside the log-probabilities, which is where llama.cpp gives them
    stopped: bool
    stop_token: int | None
    prompt_length: int | None
    prompt_tokens: list[int] | None


class NoRoom(ForedraftError):
    """The server refuses a request for its length."""


class Aborted(ForedraftError):
    """The server gave up on an answer, as it does when it shuts down."""


class Server:
    """Making one asks the server whether it runs the target."""

    ahead = 1  # so that the server does not idle while a shard waits for its longest answer

    def __init__(self, source: Source, settings: ServerSettings) -> None:
        self.source, self.settings = source, settings
        url = str(settings.url).rstrip("/")
        self.url = url if url.count("/") > 2 else f"{url}/v1"
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ForedraftError(f"${KEY_VARIABLE} must be one line of ASCII")
        self._retries = urllib3.Retry(
            min(settings.retries, FIRST_RETRIES),
            allowed_methods=None,
            status_forcelist=PASSING_FAULTS,
            backoff_factor=BACKOFF_SECONDS,
            backoff_max=LONGEST_PAUSE_SECONDS,
            raise_on_status=False,
        )
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._http = urllib3.PoolManager(headers=headers, maxsize=settings.concurrency, timeout=settings.timeout)
        self.model, self.context = self._choose_model()
        self._retries = self._retries.new(total=settings.retries)
        self._extras: dict[str, Any] = {}
        if self._check_vocabulary().tokens is None:
            self._look_for_ids()
        self._threads = ThreadPool(settings.concurrency)  # daemons, so that an interrupt waits for no answer

    def complete(self, requests: list[Request], sampling: DecodeSettings) -> Iterator[tuple[int, list[int]]]:
        """A request that is too long for the server gets no tokens."""
        replies = self._threads.imap(partial(self._ask, sampling), requests)
        return enumerate(map(self._tokens, requests, replies))

    def close(self) -> None:
        self._threads.terminate()
        self._http.clear()

    def _choose_model(self) -> tuple[str, int]:
        """Its name, and how many tokens of prompt and answer it takes."""
        listing = self._call("models")
        try:
            names = {card["id"]: [card["id"], card.get("root") or ""] for card in listing["data"]}
            lengths = {card["id"]: card.get("max_model_len") for card in listing["data"]}
        except (LookupError, TypeError):
            raise self._error("does not list its models as OpenAI's API does") from None
        wanted, target = self.settings.model, PurePath(self.source.name).name.lower()
        for model, known_as in names.items():
            if model == wanted or (not wanted and target in (PurePath(name).name.lower() for name in known_as)):
                return model, lengths[model] if isinstance(lengths[model], int) else self.source.context
        fix = "if one of them is the target, name it with data.server.model"
        raise self._error(f"serves {', '.join(names) or 'nothing'}, not {wanted or self.source.name}: {fix}")

    def _check_vocabulary(self) -> Reply:
        """Under another vocabulary our ids would be nonsense, and the server would still answer."""
        ours = self.source.tokenizer.encode(PROBE, add_special_tokens=False)[
            : min(self.context, self.source.context) // 2
        ]
        text = self.source.tokenizer.decode(ours)
        ours = self.source.tokenizer.encode(text, add_special_tokens=False)
        reply = self._completion(prompt=text, max_tokens=1, add_special_tokens=False)
        theirs, length = reply.prompt_tokens, reply.prompt_length
        # Some servers put BOS before a text whatever they are told.
        if (theirs and ours not in (theirs, theirs[1:])) or (length and length - len(ours) not in (0, 1)):
            raise self._error(f"has another vocabulary for {self.model} than target.name={self.source.name}")
        if not theirs and not length:
            log.warning("%s does not count tokens, so its vocabulary cannot be checked", self.url)
        return reply

    def _look_for_ids(self) -> None:
        with suppress(ForedraftError):  # it may refuse to give log-probabilities
            if self._completion(prompt="one two three", max_tokens=2, temperature=0, logprobs=1).scored:
                self._extras = {"logprobs": 1}
                return
        log.warning("%s gives no token ids: its text is tokenised here, and some tokens will differ", self.url)

    def _ask(self, sampling: DecodeSettings, request: Request) -> Reply | None:
        """A server may count the answer in, and take less than it lists. It is then asked for a shorter one."""
        max_tokens, retries = min(request.max_new_tokens, self.context - len(request.prompt)), self.settings.retries
        while max_tokens > 0:
            try:
                return self._answer(sampling, request, max_tokens)
            except NoRoom:
                max_tokens //= 2
            except Aborted:
                if not retries:
                    raise
                retries -= 1
        return None

    def _answer(self, sampling: DecodeSettings, request: Request, max_tokens: int) -> Reply:
        """Every way of sampling is named, so that the server's own defaults count for nothing."""
        penalties: dict[str, float] = request.penalties._asdict()
        if request.penalties.repetition_penalty != 1:  # llama.cpp's names; by itself it looks back 64 tokens
            penalties["repeat_penalty"] = request.penalties.repetition_penalty
            penalties["repeat_last_n"] = len(request.prompt) + max_tokens
        return self._completion(
            prompt=request.prompt,
            max_tokens=max_tokens,
            seed=request.seed,
            stop_token_ids=sorted(request.stop_tokens),
            skip_special_tokens=False,
            temperature=sampling.temperature,
            top_k=sampling.top_k or -1,
            top_p=1.0,
            min_p=0.0,
            **penalties,
            **self._extras,
        )

    def _tokens(self, request: Request, reply: Reply | None) -> list[int]:
        if reply is None:
            return []
        if reply.prompt_length not in (None, 0, len(request.prompt)):
            raise self._error(f"read a prompt of {len(request.prompt)} tokens as {reply.prompt_length}")
        tokens = self._from_text(request, reply) if reply.tokens is None else reply.tokens
        if reply.stopped and not request.stop_tokens.intersection(tokens):
            tokens = tokens + (self._usual_stop() if reply.stop_token is None else [reply.stop_token])
        if not all(type(token) is int and 0 <= token < self.source.sizes.vocabulary for token in tokens):
            raise self._error(f"gave a token that target.name={self.source.name} does not have")
        length = next((n for n, token in enumerate(tokens, 1) if token in request.stop_tokens), len(tokens))
        return tokens[: min(length, request.max_new_tokens)]

    def _from_text(self, request: Request, reply: Reply) -> list[int]:
        """llama.cpp leaves out the ids of a character's first bytes, so its ids count only if they spell the text."""
        decode, lead = self.source.tokenizer.decode, request.prompt[-1:]
        words = [token for token in reply.scored if token not in request.stop_tokens]
        if words and decode(lead + words) == decode(lead) + reply.text:
            return reply.scored
        return encode_after(self.source, request.prompt, reply.text)

    def _usual_stop(self) -> list[int]:
        ending = self.source.tokenizer.encode(end_of_turn(self.source), add_special_tokens=False)
        return ([token for token in ending if token in self.source.stop_tokens] or sorted(self.source.stop_tokens))[:1]

    def _completion(self, **fields: Any) -> Reply:
        body = self._call("completions", {"model": self.model, "return_token_ids": True, **fields})
        try:
            choice, length = body["choices"][0], (body.get("usage") or {}).get("prompt_tokens")
            text, tokens, reason = choice["text"], choice.get("token_ids"), choice["finish_reason"]
            scored = [entry["id"] for entry in (choice.get("logprobs") or {}).get("content") or () if "id" in entry]
            stop = choice.get("stop_reason") or choice.get("matched_stop")  # vLLM's and SGLang's names
        except (LookupError, TypeError, AttributeError):
            raise self._error(f"gave something other than a completion: {body}") from None
        if reason not in ("stop", "length") or not isinstance(text, str) or not isinstance(tokens, list | None):
            raise self._error(f"gave no whole answer: {choice}", Aborted if reason == "abort" else ForedraftError)
        stop = stop if isinstance(stop, int) else None
        return Reply(text, tokens, scored, reason == "stop", stop, length, choice.get("prompt_token_ids"))

    def _call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        method = "POST" if body else "GET"
        try:
            # No redirects: the prompts and the key go to the server that the user named, and nowhere else.
            response = self._http.request(
                method, f"{self.url}/{path}", json=body, redirect=False, retries=self._retries
            )
        except urllib3.exceptions.HTTPError as error:
            raise self._error(f"does not answer: {first_line(getattr(error, 'reason', error))}") from None
        if response.status in (401, 403):
            raise self._error(f"refuses the request (HTTP {response.status}): put its key in ${KEY_VARIABLE}")
        if response.status != 200:
            said = response.data.decode(errors="replace")
            no_room = response.status == 413 or (response.status in (400, 422) and TOO_LONG.search(said))
            raise self._error(f"gave HTTP {response.status} for /{path}: {said}", NoRoom if no_room else ForedraftError)
        try:
            return response.json()
        except ValueError:
            raise self._error(f"gave no JSON for /{path}") from None

    def _error(self, what: str, kind: type[ForedraftError] = ForedraftError) -> ForedraftError:
        what = what.replace(self._key, "***") if self._key else what
        return kind(f"data.server.url={self.settings.url} {' '.join(what.split()):.400}")
