"""A call's answers in OpenAI's forms: whole, or as a stream of chunks."""

import time
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any

from foredraft.inference.api.bodies import Body, ChatBody
from foredraft.inference.api.call import Update
from foredraft.inference.api.tool_calls import ToolCallReader

Json = dict[str, Any]


class Reply:
    def __init__(self, body: Body, model: str, prompt_tokens: int) -> None:
        self.body, self.prompt_tokens = body, prompt_tokens
        self.chat = isinstance(body, ChatBody)
        self.lengths: dict[int, int] = {}  # of the answers so far
        self.tools = {tool["function"]["name"] for tool in body.offered_tools} if isinstance(body, ChatBody) else set()
        self.readers: dict[int, ToolCallReader] = defaultdict(lambda: ToolCallReader(self.tools))
        prefix = "chatcmpl" if self.chat else "cmpl"
        self.head = {"id": f"{prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}

    async def whole(self, updates: AsyncIterator[Update]) -> Json:
        choices = [self._choice(update) async for update in updates]
        return self._object(sorted(choices, key=lambda choice: choice["index"]), with_usage=True)

    async def chunks(self, updates: AsyncIterator[Update]) -> AsyncIterator[Json]:
        options = self.body.stream_options
        async for update in updates:
            if update.text or update.answer.done:
                yield self._object([self._choice(update)], options.continuous_usage_stats)
        if options.include_usage:
            yield self._object([], with_usage=True)

    def _choice(self, update: Update) -> Json:
        text, answer, stopped = update
        reason = None
        if answer.done:
            reason = "stop" if stopped else "length"
        choice: Json = {"index": answer.index, "logprobs": None, "finish_reason": reason}
        if self.chat:
            choice["delta" if self.body.stream else "message"] = message = self._message(update)
            if "tool_calls" in message and stopped:
                choice["finish_reason"] = "tool_calls"
        else:
            choice["text"] = text
        self.lengths[answer.index] = len(answer.tokens)
        return choice

    def _message(self, update: Update) -> Json:
        text, answer, _ = update
        role = {} if answer.index in self.lengths else {"role": "assistant"}
        content, calls = self.readers[answer.index].read(text, answer.done) if self.tools else (text, [])
        if not calls:
            return role | {"content": content}
        if self.body.stream:
            calls = [{"index": index} | call for index, call in enumerate(calls)]
        return role | {"content": content or None, "tool_calls": calls}

    def _object(self, choices: list[Json], with_usage: bool) -> Json:
        kind = "text_completion"
        if self.chat:
            kind = "chat.completion.chunk" if self.body.stream else "chat.completion"
        return self.head | {"object": kind, "choices": choices, "usage": self._usage() if with_usage else None}

    def _usage(self) -> Json:
        prompt, completion = self.prompt_tokens, sum(self.lengths.values())
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
