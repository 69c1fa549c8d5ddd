"""The user's sources as one stream of assistant turns."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from foredraft.data.corpus import prompt_hash
from foredraft.data.prompts.turns import Drops, Turns, turns_of
from foredraft.data.readers.conversations import Conversation
from foredraft.data.readers.sources import read_conversations
from foredraft.data.settings import DataSettings, Part
from foredraft.models.chat.prompts import encode_after, encode_rendered
from foredraft.models.source import Source

OWN_PROMPTS = 2304
ADDED_TOKENS = 8  # a text has at most a token a byte, and a few such as BOS


class Text(NamedTuple):
    """An assistant turn, as the chat template writes it."""

    prompt: str
    answer: str | None  # the file's; None if the target is to write it
    opening: str | None  # its conversation's first prompt, if that gives several turns


class Turn(NamedTuple):
    prompt: list[int]
    answer: list[int] | None
    conversation: int  # a hash of its first prompt, so that conversations that start alike stay together


def encode_turns(source: Source, texts: list[Text]) -> list[Turn]:
    turns = []
    for text, prompt in zip(texts, encode_rendered(source, [text.prompt for text in texts]), strict=True):
        answer = None if text.answer is None else encode_after(source, prompt, text.answer)
        opening = prompt if text.opening is None else list(text.opening.encode())
        turns.append(Turn(prompt, answer, prompt_hash(opening)))
    return turns


class Mix:
    """How many rows each source gives. They follow one another, since training shuffles them."""

    def __init__(self, source: Source, settings: DataSettings) -> None:
        self.source, self.settings, self.parts = source, settings, settings.parts
        self.files = [key for key, part in self.parts.items() if part.path is not None]
        total_weight = sum(part.weight for part in self.parts.values())
        self.shares = {key: part.weight / total_weight for key, part in self.parts.items()}
        self.shortest: str | None = None  # the source that ran out
        self.rows: dict[str, int | None] = dict.fromkeys(self.parts, settings.limit)
        if len(self.parts) > 1:
            self.rows.update(self.rows_at(self._total_rows()))
        self.own_prompts = sum(self.rows[key] or OWN_PROMPTS for key in self.parts if key not in self.files)

    def rows_at(self, total: float) -> dict[str, int]:
        return {key: max(1, round(total * share)) for key, share in self.shares.items()}

    def _total_rows(self) -> float:
        """A repeated row would count once, so the mix ends with the first source to run out."""
        total: float = self.settings.limit or math.inf
        for key in self.files:
            part, share = self.parts[key], self.shares[key]
            wanted = None if total == math.inf else math.ceil(total * share)
            available = sum(1 for _ in islice(read_part(key, part, Counter()), wanted))
            if available / share < total:
                total, self.shortest = available / share, part.path
        return OWN_PROMPTS if total == math.inf else total

    def describe(self) -> str:
        rows = ", ".join(
            f"{self.rows[key] or 'all'} of {part.path or 'own prompts'}" for key, part in self.parts.items()
        )
        return f"Rows in the mix: {rows}." + (f" {self.shortest} has no more." if self.shortest else "")

    def texts(self, dropped: Counter[str], spans: dict[str, slice] | None = None) -> Iterator[Text]:
        """Those of the files, or a span of each file's. The target's own prompts come after them."""
        drops = Drops(dropped)
        for key in self.files:
            span = spans[key] if spans else slice(None)
            yield from islice(chain.from_iterable(self.texts_by_row(key, drops)), span.start, span.stop)

    def texts_by_row(self, key: str, drops: Drops) -> Iterator[list[Text]]:
        part = self.parts[key]
        for row in islice(read_part(key, part, drops.counts), self.rows[key]):
            texts = []
            with drops.counting(row.origin):
                texts = list(self._texts(row, part.answers == "file", drops))
            yield texts

    def _texts(self, row: Conversation, keep_answers: bool, drops: Drops) -> Iterator[Text]:
        turns = turns_of(self.source, row)
        all_turns = self.settings.turns == "all" or (self.settings.turns is None and keep_answers and not row.logged)
        chosen = range(len(turns.calls)) if all_turns else self._last_and_calls(turns, row)
        opening = None
        for count, index in enumerate(chosen):
            with drops.counting(row.origin):
                prompt = turns.prompt(index)
                if tokens := self._overlong(prompt):
                    if count:
                        reason = "a later turn lies past the target's context"
                        drops.add(reason, f"{row.origin}: {reason}", len(chosen) - count)
                    else:
                        drops.add_too_long(self.source, row.origin, tokens)
                    return
                if all_turns or len(chosen) > 1:
                    opening = opening or prompt
                yield Text(prompt, turns.answer(index, prompt) if keep_answers else None, opening)

    def _last_and_calls(self, turns: Turns, row: Conversation) -> list[int]:
        """A conversation seldom ends with a call, so from last turns alone a drafter would learn none."""
        with_calls = self.settings.turns is None and not row.logged
        earlier = [index for index, calls in enumerate(turns.calls[:-1]) if calls and with_calls]
        return [*earlier, len(turns.calls) - 1]

    def _overlong(self, prompt: str) -> int | None:
        """Its number of tokens, if they leave no room for an answer."""
        if len(prompt.encode()) < self.source.context - ADDED_TOKENS:  # tokenising is the slow part
            return None
        (tokens,) = encode_rendered(self.source, [prompt])
        return len(tokens) if len(tokens) >= self.source.context else None


def read_part(key: str, part: Part, dropped: Counter[str]) -> Iterator[Conversation]:
    return read_conversations(str(part.path), key=key, dropped=dropped, column=part.column, split=str(part.split))
