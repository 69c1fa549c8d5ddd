"""The lines of a text file, checked and bounded in length."""

from collections.abc import Iterator
from typing import IO, Any

from foredraft.models.errors import ForedraftError

Rows = Iterator[tuple[str, Any]]  # each with its origin; a blank row is `None`

MAX_ROW_BYTES = 1_000_000
ROW_TOO_LARGE = "the row has more than 1 MB of text; shorten or remove it"
# Reading stops here, so a huge line is never held. A JSON escape takes up to six characters for a byte.
MAX_LINE_CHARACTERS = 8 * MAX_ROW_BYTES


def checked(text: str, name: str, line: int) -> str:
    """`text` starts on `line`, and was decoded with `surrogateescape`."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise ForedraftError(f"{name}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        line += text.count("\n", 0, text.index("\0"))
        cause = "a NUL byte, as in UTF-16 or a damaged file"
        raise ForedraftError(f"{name}, line {line}: {cause}; save the file as UTF-8, without NUL bytes")
    return text


def read_lines(text: IO[str], name: str, first: int = 1) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS), ""), first):
        checked(line, name, number)
        if len(line) == MAX_LINE_CHARACTERS:
            raise ForedraftError(f"{name}, line {number}: {ROW_TOO_LARGE}")
        yield line
