"""The routes of the OpenAI endpoint, and the limits that a request must pass."""

import asyncio
import hmac
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from foredraft.inference.api.bodies import Body, ChatBody, CompletionBody, Refusal
from foredraft.inference.api.call import Call, Update
from foredraft.inference.api.metrics import Metrics
from foredraft.inference.api.replies import Reply
from foredraft.inference.api.settings import KEY_VARIABLE, ApiSettings
from foredraft.inference.engine import Engine
from foredraft.inference.messages import Request
from foredraft.inference.service.access import Address
from foredraft.models.errors import ForedraftError, first_line

log = logging.getLogger(__name__)

STALLED = 120.0  # seconds in one step of the loop


class Endpoint:
    """The engine's scheduler must have reserved its room. Without a `key`, only loopback's own names are served."""

    def __init__(self, engine: Engine, settings: ApiSettings, key: str | None) -> None:
        self.engine, self.scheduler = engine, engine.scheduler
        self.settings, self.key = settings, key
        self.name = settings.model or engine.source.name
        self.card = {"id": self.name, "object": "model", "created": int(time.time()), "owned_by": "foredraft"}
        self.card["max_model_len"] = self.scheduler.context
        self.metrics = Metrics(engine)
        self.admitted = 0  # answers that run or wait
        routes = [
            Route("/health", self.health),
            self._guarded("GET", "/metrics", self.prometheus),
            self._guarded("GET", "/v1/models", self.models),
            self._guarded("GET", "/v1/models/{name:path}", self.model),
            self._guarded("POST", "/v1/chat/completions", partial(self.complete, ChatBody)),
            self._guarded("POST", "/v1/completions", partial(self.complete, CompletionBody)),
        ]
        expected = Refusal, HTTPException, ClientDisconnect
        self.app = Starlette(routes=routes, exception_handlers=dict.fromkeys([*expected, Exception], self._refuse))

    async def health(self, _: HttpRequest) -> Response:
        since = self.scheduler.busy_since
        if since is not None and time.monotonic() - since > STALLED:
            raise Refusal(503, "stalled", f"a step of decoding has taken more than {STALLED:g} s")
        return JSONResponse({"status": "ok"})

    async def prometheus(self, _: HttpRequest) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def models(self, _: HttpRequest) -> Response:
        return JSONResponse({"object": "list", "data": [self.card]})

    async def model(self, request: HttpRequest) -> Response:
        self._check_model(request.path_params["name"])
        return JSONResponse(self.card)

    async def complete(self, kind: type[Body], request: HttpRequest) -> ASGIApp:
        body = kind.read(await self._read(request))
        self._check_model(body.model)
        self._check_queue(body.answers)
        call = await run_in_threadpool(self._call, body)
        prompt_tokens = sum(len(answer.request.prompt) for answer in call.answers) // body.n
        return partial(self._respond, call, Reply(body, self.name, prompt_tokens))

    def _guarded(self, method: str, path: str, handler: Callable[[HttpRequest], Awaitable[Any]]) -> Route:
        async def guarded(request: HttpRequest) -> Any:
            self._check_access(request)
            return await handler(request)

        return Route(path, guarded, methods=[method])

    def _check_access(self, request: HttpRequest) -> None:
        if self.key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self.key.encode()):
                raise Refusal(401, "invalid_api_key", "send the server's key, as Authorization: Bearer KEY")
            return
        # A web page can reach loopback under a name of its own, which the browser then sends here.
        host = request.url.hostname or ""
        if host != "localhost" and not Address(host, 0).local:
            raise Refusal(403, "invalid_host", f"use a loopback address, or start the server with {KEY_VARIABLE} set")

    async def _read(self, request: HttpRequest) -> bytes:
        # A browser lets any page send other types without asking us.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise Refusal(415, "invalid_content_type", "send the header Content-Type: application/json")
        most = self.settings.body_mb * 1e6
        too_large = Refusal(413, "body_too_large", f"the body is larger than api.body_mb={self.settings.body_mb:g}")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        data = bytearray()
        async for part in request.stream():
            data += part
            if len(data) > most:
                raise too_large
        return bytes(data)

    def _check_model(self, name: str | None) -> None:
        if name not in (None, self.name):
            raise Refusal(404, "model_not_found", f"the only model here is {self.name}", "model")

    def _check_queue(self, answers: int) -> None:
        room = self.scheduler.rows + self.settings.queue
        limits = f"api.batch={self.scheduler.rows} and api.queue={self.settings.queue}"
        if answers > room:
            raise Refusal(400, "invalid_value", f"{answers} answers are more than {limits} hold", "n")
        if self.admitted + answers > room:
            raise Refusal(429, "queue_full", f"{limits} are full: try again shortly")

    def _call(self, body: Body) -> Call:
        source = self.engine.source
        seed = secrets.randbits(63) if body.seed is None else body.seed
        try:
            prompts = [prompt for prompt in body.prompts(source, self.scheduler.context) for _ in range(body.n)]
            requests = [self._request(body, prompt, seed, index) for index, prompt in enumerate(prompts)]
        except ForedraftError as error:
            raise Refusal(400, "invalid_value", str(error)) from None
        return Call(source.tokenizer, requests, body.stream, continues=isinstance(body, CompletionBody))

    def _request(self, body: Body, prompt: list[int], seed: int, index: int) -> Request:
        context = self.scheduler.context
        length = body.length or max(context - len(prompt), 1)
        if len(prompt) + length > context:
            asked = f"the prompt has {len(prompt)} tokens and its answer up to {length}"
            raise Refusal(400, "context_length_exceeded", f"{asked}, which is more than api.context={context}")
        return self.engine.request(prompt, seed, index, **body.options(self.engine.source) | {"max_new_tokens": length})

    async def _respond(self, call: Call, reply: Reply, scope: Scope, receive: Receive, send: Send) -> None:
        self._check_queue(len(call.answers))  # others may have come while the prompt was encoded
        self.admitted += len(call.answers)
        watcher = asyncio.create_task(_fail_on_hang_up(call, receive))
        try:
            async with aclosing(self.scheduler.follow_async(call)) as updates:
                if reply.body.stream:
                    events, headers = self._events(reply, updates), {"Cache-Control": "no-cache"}
                    await StreamingResponse(events, 200, headers, "text/event-stream").stream_response(send)
                else:
                    await JSONResponse(await reply.whole(updates))(scope, receive, send)
                    self.metrics.requests.labels("finished").inc()
        except Exception as error:  # as a refusal, which keeps the connection open
            raise _as_refusal(error) from None
        finally:
            watcher.cancel()
            self.admitted -= len(call.answers)
            self.metrics.count(call)

    async def _events(self, reply: Reply, updates: AsyncIterator[Update]) -> AsyncIterator[str]:
        try:
            async for chunk in reply.chunks(updates):
                yield f"data: {json.dumps(chunk)}\n\n"
            self.metrics.requests.labels("finished").inc()
        except Exception as error:  # the status has been sent
            refusal = _as_refusal(error)
            self.metrics.requests.labels(refusal.code).inc()
            yield f"data: {json.dumps(refusal.body)}\n\n"
        yield "data: [DONE]\n\n"

    async def _refuse(self, _: HttpRequest, error: Exception) -> Response:
        refusal = _as_refusal(error)
        self.metrics.requests.labels(refusal.code).inc()
        return JSONResponse(refusal.body, refusal.status, {"Retry-After": "1"} if refusal.status == 429 else None)


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, ClientDisconnect):
        return Refusal(499, "hung_up", "the client has hung up")
    if isinstance(error, HTTPException):
        served = "POST /v1/chat/completions and /v1/completions, GET /v1/models, /health and /metrics"
        return Refusal(error.status_code, "unknown_route", f"this server has {served}")
    log.error("A request failed", exc_info=error)
    return Refusal(500, "failed", f"the server failed: {first_line(error)}")


async def _fail_on_hang_up(call: Call, receive: Receive) -> None:
    """Also while it waits for a row, when nothing is sent that could fail."""
    while (await receive())["type"] != "http.disconnect":
        pass
    call.fail(ClientDisconnect())
