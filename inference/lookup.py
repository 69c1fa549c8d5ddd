"""What followed the text's last tokens when they occurred before. It is the fast fallback, and helps to guess."""

from itertools import count

from foredraft.inference.messages import Draft
from foredraft.inference.settings import DecodeSettings

LONGEST_MATCH = 3
SIZES = range(1, LONGEST_MATCH + 1)


class Lookup:
    """A request's text, with an index of its n-grams that is brought up to date only when it is asked."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self._followers: dict[tuple[int, ...], int] = {}
        self._indexed = 1

    def continuation(self, length: int) -> list[int]:
        tokens = self.tokens
        start = next(filter(None, reversed(self._matches(tokens[-LONGEST_MATCH:]))), len(tokens) - 1)
        return (tokens[start : start + length] * length)[:length]  # a match near the end suggests a loop

    def draft(self, settings: DecodeSettings) -> Draft:
        """A chain. Its last node is repeated up to the size of a tree, so that it fits into their batch."""
        depth = settings.depth
        tokens, spare = self.continuation(depth), settings.size - depth
        return Draft(tokens + tokens[-1:] * spare, [*range(depth)] + [depth - 1] * spare)

    def repeats(self, draft: Draft) -> list[list[int]]:
        """[nodes, sizes]: the token that last followed the 1, 2, ... tokens which end at each node, or -1.

        A token stands only at its longest match.
        """
        ends = [self.tokens[-LONGEST_MATCH:]]
        for token, parent in zip(draft.tokens, draft.parents, strict=True):
            ends.append([*ends[parent], token][-LONGEST_MATCH:])
        found = ([self.tokens[at] if at else -1 for at in self._matches(end)] for end in ends)
        return [[-1 if token in row[size:] else token for size, token in enumerate(row, 1)] for row in found]

    def _matches(self, end: list[int]) -> list[int | None]:
        """The latest position after the last 1, 2, ... tokens of `end`."""
        if self._indexed < len(self.tokens):
            for size in SIZES:
                first = max(self._indexed, size)
                known = self.tokens[first - size : -1]
                grams = zip(*(known[offset:] for offset in range(size)), strict=False)
                self._followers.update(zip(grams, count(first)))
            self._indexed = len(self.tokens)
        return [self._followers.get(tuple(end[-size:])) for size in SIZES]
