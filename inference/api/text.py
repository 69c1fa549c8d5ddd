"""An answer's tokens as text, a piece at a time."""

from collections.abc import Sequence
from typing import Any

from foredraft.inference.messages import Request


class TextStream:
    """Holds back a character that is split over tokens, and text that may be the start of a stop string."""

    def __init__(self, tokenizer: Any, request: Request, continues: bool = False) -> None:
        """If the text `continues` the prompt's, it keeps the leading space that SentencePiece drops at a start."""
        self.tokenizer, self.request = tokenizer, request
        self.taken = 0  # tokens of the answer. After a stop string, those up to its end
        self.stopped = False  # by a stop token or a stop string
        # A token's text depends on what precedes it, so the window starts with tokens whose text is known.
        self.window = list(request.prompt) if continues else []
        self.known_tokens = len(self.window)
        self.known_characters = len(self._decode())
        self.held = ""

    def advance(self, tokens: Sequence[int], final: bool) -> str:
        """The text that is new, given all the answer's `tokens` so far."""
        strings = self.request.stop_strings
        while self.taken < len(tokens) and not self.stopped:
            # With stop strings one token at a time, so that where an answer ends does not depend on its drafts.
            piece = tokens[self.taken : self.taken + 1 if strings else None]
            self.taken += len(piece)
            self.stopped = piece[-1] in self.request.stop_tokens
            self.window += piece[:-1] if self.stopped else piece
            self.held += self._new_text(flush=self.stopped or (final and self.taken == len(tokens)))
            if starts := [self.held.index(string) for string in strings if string in self.held]:
                self.held, self.stopped = self.held[: min(starts)], True
        undecided = 0 if final or self.stopped else max((overlap(self.held, each) for each in strings), default=0)
        cut = len(self.held) - undecided
        new, self.held = self.held[:cut], self.held[cut:]
        return new

    def _new_text(self, flush: bool) -> str:
        text = self._decode()
        whole = text if flush else text.rstrip("\N{REPLACEMENT CHARACTER}")
        new = whole[self.known_characters :]
        self.known_characters += len(new)
        if new and whole == text and not flush:
            del self.window[: self.known_tokens]
            self.known_tokens, self.known_characters = len(self.window), len(self._decode())
        return new

    def _decode(self) -> str:
        return self.tokenizer.decode(self.window, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def overlap(text: str, string: str) -> int:
    """The length of the longest start of `string` with which `text` ends."""
    lengths = range(min(len(text), len(string)), 0, -1)
    return next((length for length in lengths if text.endswith(string[:length])), 0)
