"""The user's sources as one stream of assistant turns."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import islice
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
        turns.append(Turn(prompt, answer, prompt_hash(prompt if text.opening is None else [*text.opening.encode()])))
    return turns


class Mix:
    """How many rows each source gives. They follow one another, since training shuffles them."""

    def __init__(self, source: Source, settings: DataSettings) -> None:
        self.source, self.settings, self.parts = source, settings, settings.parts
        self.rows: dict[str, int | None] = dict.fromkeys(self.parts, settings.limit)
        self.shortest: str | None = None
        self.drops = Drops(Counter())  # of the latest pass over the files
        if len(self.parts) > 1:
            self.rows.update(self._shares())
        own = [self.rows[key] for key, part in self.parts.items() if part.path is None]
        self.own_prompts = sum(OWN_PROMPTS if rows is None else rows for rows in own)

    def _shares(self) -> dict[str, int]:
        """A row that came twice would count once, so the mix ends with the first source to run out."""
        weights = sum(part.weight for part in self.parts.values())
        shares = {key: part.weight / weights for key, part in self.parts.items()}
        total: float = self.settings.limit or math.inf
        for key, part in self.parts.items():
            if part.path is not None:
                wanted = None if total == math.inf else math.ceil(total * shares[key])
                found = sum(1 for _ in islice(read_part(key, part, Counter()), wanted))
                if found / shares[key] < total:
                    total, self.shortest = found / shares[key], part.path
        total = OWN_PROMPTS if total == math.inf else total
        return {key: max(1, round(total * share)) for key, share in shares.items()}

    def describe(self) -> str:
        rows = ", ".join(
            f"{self.rows[key] or 'all'} of {part.path or 'own prompts'}" for key, part in self.parts.items()
        )
        return f"Rows in the mix: {rows}." + (f" {self.shortest} has no more." if self.shortest else "")

    def texts(self, dropped: Counter[str]) -> Iterator[Text]:
        """Those of the files. The target's own prompts come after them."""
        self.drops = Drops(dropped)
        for key, part in self.parts.items():
            if part.path is not None:
                for row in islice(read_part(key, part, dropped), self.rows[key]):
                    with self.drops.counting(row.origin):
                        yield from self._texts(row, part.answers == "file")

    def _texts(self, row: Conversation, keep: bool) -> Iterator[Text]:
        turns = turns_of(self.source, row)
        every = self.settings.turns == "all" or (self.settings.turns is None and keep and not row.logged)
        chosen = range(len(turns.calls)) if every else self._last_and_calls(turns, row)
        opening = None
        for count, index in enumerate(chosen):
            with self.drops.counting(row.origin):
                prompt = turns.prompt(index)
                if tokens := self._overlong(prompt):
                    if count:
                        reason = "a later turn lies past the target's context"
                        self.drops.add(reason, f"{row.origin}: {reason}", len(chosen) - count)
                    else:
                        self.drops.add_too_long(self.source, row.origin, tokens)
                    return
                opening = opening or (prompt if every or len(chosen) > 1 else None)
                yield Text(prompt, turns.answer(index, prompt) if keep else None, opening)

    def _last_and_calls(self, turns: Turns, row: Conversation) -> list[int]:
        """A conversation seldom ends with a call, so from last turns alone a drafter would learn none."""
        with_calls = self.settings.turns is None and not row.logged
        earlier = [index for index, calls in enumerate(turns.calls[:-1]) if calls and with_calls]
        return [*earlier, len(turns.calls) - 1]

    def _overlong(self, prompt: str) -> int | None:
        """Its tokens, if they leave no room for an answer."""
        if len(prompt.encode()) < self.source.context - ADDED_TOKENS:  # tokenising is the slow part
            return None
        (tokens,) = encode_rendered(self.source, [prompt])
        return len(tokens) if len(tokens) >= self.source.context else None


def read_part(key: str, part: Part, dropped: Counter[str]) -> Iterator[Conversation]:
    return read_conversations(str(part.path), key=key, dropped=dropped, column=part.column, split=str(part.split))
