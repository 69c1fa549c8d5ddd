"""The `openai` client, set up to send the named server our request and our key, and nothing else."""

import json
import os
import re
import ssl
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

from foredraft.data.answers.state_files import StateFiles
from foredraft.data.settings import KEY_VARIABLE, ServerSettings
from foredraft.models.errors import ForedraftError, first_line
from foredraft.models.source import Source

FIRST_CONTACT_RETRIES = 7  # half a minute: a server that has never answered is more likely at another address
CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|size|window|limit)|too (long|large)|longer than|max\w*[ _](\w+[ _])?len", re.I
)


class RequestTooLong(ForedraftError):
    """The server refuses a request for its length."""


class Connection:
    """JSON in and out. The client's response types have no place for token ids, so replies stay dicts."""

    def __init__(self, settings: ServerSettings, advice: str = "") -> None:
        """`advice` ends each error."""
        import openai

        self.settings, self._advice = settings, advice
        self.files = StateFiles(settings.timeout)
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise ForedraftError(f"${KEY_VARIABLE} must be one line of ASCII")
        url = str(settings.url).rstrip("/")
        try:
            address = urlsplit(url)
            _ = address.port  # raises past 65535, where the resolver would wrap around to another port
            certificates = ssl.create_default_context() if address.scheme == "https" else False
            self._client = openai.OpenAI(
                base_url=url if address.path else f"{url}/v1",
                api_key="unused",  # or it reads OPENAI_API_KEY
                timeout=settings.timeout,
                max_retries=min(settings.retries, FIRST_CONTACT_RETRIES),
                # Neither a redirect nor a proxy variable may send the prompts or the key elsewhere.
                http_client=openai.DefaultHttpxClient(follow_redirects=False, trust_env=False, verify=certificates),
            )
        except Exception as error:  # `openai` does not export the error for an invalid host
            raise self.error(f"cannot be used: {first_line(error)}") from None
        # Its default headers describe this machine, and carry OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and the like.
        self._headers: dict[str, Any] = {name.lower(): openai.omit for name in self._client.default_headers}
        self._headers["content-type"] = "application/json"
        self._headers["authorization"] = f"Bearer {self._key}" if self._key else openai.omit

    def choose_model(self, source: Source) -> tuple[str, int]:
        """The server's name for the target, and how many tokens of prompt and answer it takes."""
        listing = self.call("models")
        try:
            cards = {card["id"]: card for card in listing["data"]}
        except (LookupError, TypeError):
            raise self.error("does not list its models as OpenAI's API does") from None
        wanted = self.settings.model
        for model, card in cards.items():
            names = {_base_name(model), _base_name(card.get("root") or "")}
            if model == wanted or (not wanted and _base_name(source.name) in names):
                length = card.get("max_model_len")
                return model, length if isinstance(length, int) else source.context
        fix = f"if one of them is the target, name it with {self.settings.section}.model"
        raise self.error(f"serves {', '.join(cards) or 'nothing'}, not {wanted or source.name}: {fix}")

    def complete(self, body: dict[str, Any]) -> Any:
        """If the reply names one of `files`, the caller takes or discards it."""
        return self.call("completions", body | {"request_id": self.files.new_request_id()})

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body`, or GET if there is none."""
        import openai

        options: openai.RequestOptions = {"headers": self._headers}
        try:
            if body is None:
                content = self._client.get(path, cast_to=bytes, options=options)
            else:
                content = self._client.post(path, cast_to=bytes, body=body, options=options)
        except openai.APIConnectionError as error:
            raise self.error(f"does not answer: {first_line(error.__cause__ or error)}") from None
        except openai.APIStatusError as error:
            raise self._status_error(path, error.status_code, error.response.text) from None
        self._client.max_retries = self.settings.retries  # it has answered, so from now on it may restart
        try:
            return json.loads(content)
        except ValueError:
            raise self.error(f"gave no JSON for /{path}") from None

    def close(self) -> None:
        self._client.close()
        self.files.close()

    def error(self, problem: str, kind: type[ForedraftError] = ForedraftError) -> ForedraftError:
        """One line that names the server. A server may echo the key, so that is masked."""
        if self._key:
            problem = problem.replace(self._key, "***")
        one_line = " ".join(problem.split())
        message = f"{self.settings.section}.url={self.settings.url} {one_line:.400}"
        return kind(f"{message.rstrip('.')}. {self._advice}" if self._advice else message)

    def _status_error(self, path: str, status: int, text: str) -> ForedraftError:
        if status in (401, 403):
            return self.error(f"refuses the request (HTTP {status}): put its key in ${KEY_VARIABLE}")
        too_long = status == 413 or (status in (400, 422) and CONTEXT_OVERFLOW.search(text))
        return self.error(f"gave HTTP {status} for /{path}: {text}", RequestTooLong if too_long else ForedraftError)


def _base_name(model: str) -> str:
    return PurePath(model).name.lower()
