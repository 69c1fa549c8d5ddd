"""What followed the text's last tokens when they occurred before: for drafts, guesses and the fast fallback."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from foredraft.inference.messages import Draft
from foredraft.inference.settings import DecodeSettings

LONGEST_MATCH = 12


class Match(NamedTuple):
    """A token that followed an earlier occurrence of the text's last tokens."""

    token: int
    length: int  # how many of the last tokens occurred before it
    times: int  # how often it followed those
    rivals: int  # how often another token did
    distance: int  # in tokens, from its latest occurrence after them to the end of the text


class Lookup:
    """A request's text, as a string with one character a token, so that searching it runs in C."""

    def __init__(self, tokens: Iterable[int] = ()) -> None:
        self.text = _as_string(tokens)

    def __len__(self) -> int:
        return len(self.text)

    @property
    def tokens(self) -> list[int]:
        return [*map(ord, self.text)]

    def extend(self, tokens: Iterable[int]) -> None:
        self.text += _as_string(tokens)

    def matches(self, path: Iterable[int] = (), most: float = math.inf) -> list[Match]:
        """What may follow the text and then `path`. Longer matches come first, and each token stands once."""
        text = self.text + _as_string(path)
        latest = {}  # by the token that followed: the length of its match, and its position
        end = len(text) - 1
        for length in range(1, min(LONGEST_MATCH, end) + 1):
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end = start + length  # a longer match cannot end later
            latest[text[end]] = length, end
        matches: list[Match] = []
        for token, (length, position) in sorted(latest.items(), key=lambda item: -item[1][0]):
            if len(matches) < most:
                count = text.count(text[-length:] + token)
                rivals = max(text.count(text[-length:], 0, -1) - count, 0)
                matches.append(Match(ord(token), length, count, rivals, len(text) - position))
        return matches

    def continuation(self, length: int) -> list[int]:
        """By the longest match at each step. Without one, the last token again."""
        path: list[int] = []
        for _ in range(length):
            if matches := self.matches(path, most=1):
                path.append(matches[0].token)
            else:
                path.append(path[-1] if path else ord(self.text[-1]))
        return path

    def draft(self, settings: DecodeSettings) -> Draft:
        """A chain. If drafts may vary in length, it is as long as the match that it continues."""
        length = settings.depth
        if settings.cutoffs:
            length = min(length, max((match.length for match in self.matches(most=1)), default=1))
        return Draft(self.continuation(length), [*range(length)])


def _as_string(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))
