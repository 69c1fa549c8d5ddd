"""Which line of a CSV or TSV file is its header, and what separates its cells. `csv.Sniffer` is misled by prose.

The header is the first line that names a prompt column and is not a title above a wider such line. Where it could as
well be a title or a row of data, the file is refused until the user names the column.
"""

import csv
import re
from collections import Counter
from dataclasses import dataclass

from foredraft.data.readers.conversations import PROMPT_COLUMNS, fold_name
from foredraft.data.readers.lines import MAX_LINE_CHARACTERS
from foredraft.models.errors import ForedraftError

HEADER_SEARCH_LINES = 20
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\0"  # no line holds one, so in a file of one column, commas and semicolons are text
COMMENT = re.compile(r'"?(#|sep=)')  # the second is Excel's
DATA_CELL = re.compile(r"\d+|.*\?")  # a row's number, or a question

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))


@dataclass(frozen=True)
class Header:
    """A line that names a prompt column."""

    head: list[str]  # the file's first lines
    index: int
    separator: str

    @property
    def text(self) -> str:
        return self.head[self.index]

    @property
    def names(self) -> list[str]:
        return self.cells(self.text)

    @property
    def padded(self) -> bool:
        """Whether a space follows the separator. Otherwise a cell's leading space is part of its text."""
        return f"{self.separator} " in self.text

    @property
    def lone(self) -> bool:
        """Whether it fills just one cell, as a title does."""
        return sum(map(bool, self.names)) == 1

    @property
    def starts_like_data(self) -> bool:
        return bool(DATA_CELL.fullmatch(self.names[0]))

    @property
    def wider_than_all_above(self) -> bool:
        above = [line for line in self.head[: self.index] if not COMMENT.match(line)]
        return all(_width(self.cells(line)) < _width(self.names) for line in above)

    @property
    def set_apart(self) -> bool:
        """Whether a blank line comes before it. One after it too would only show that the file is double-spaced."""
        if not 0 < self.index < len(self.head) - 1:
            return False
        above, below = self.head[self.index - 1], self.head[self.index + 1]
        return not any(self.cells(above)) and any(self.cells(below))

    def cells(self, line: str) -> list[str]:
        (cells,) = csv.reader([line], delimiter=self.separator, skipinitialspace=True)
        return [fold_name(cell) for cell in cells]


def find_header(head: list[str], name: str, key: str, column: str | None) -> Header:
    candidates = possible_headers(head, column)
    if not candidates:
        fix = f"add a header line, or name the column with {key}.column"
        raise ForedraftError(f"{name}, line 1: no {column or 'prompt'!r} column in {head[0].strip()!r:.200}; {fix}")
    header, *later = candidates
    later = [line for line in later if header.separator in (line.separator, NO_SEPARATOR) and not line.starts_like_data]
    wider = [line for line in later if line.wider_than_all_above and _width(line.names) > _width(header.names)]
    if header.lone and wider and _is_title(header, wider[0]):
        header = wider[0]

    where = f"{name}, line {header.index + 1}"
    if not column and (doubt := _doubt(header, later, wider)):
        named = next(cell for cell in header.names if cell in PROMPT_COLUMNS)
        fix = f"start the file with its header, and name the prompt column with {key}.column"
        raise ForedraftError(f"{where}: {doubt}. If it is the header, set {key}.column={named}; if not, {fix}")
    if twice := [field for field, times in Counter(header.names).items() if field and times > 1]:
        raise ForedraftError(f"{where}: two columns are named {twice[0]!r}")
    return header


def possible_headers(head: list[str], column: str | None) -> list[Header]:
    """Each line that names a prompt column, with the first separator by which it does."""
    wanted = {fold_name(column)} if column else PROMPT_COLUMNS
    headers = []
    for index in range(len(head)):
        readings = [Header(head, index, separator) for separator in NO_SEPARATOR + SEPARATORS]
        headers += [reading for reading in readings if wanted.intersection(reading.names)][:1]
    return headers


def common_separator(lines: list[str], separators: str, wider_than: int) -> str | None:
    """The separator that cuts most rows to one width, above `wider_than`. Prose has a space after it."""
    for separator in separators:
        rows = [cells for cells in csv.reader(lines, delimiter=separator) if _width(cells)]
        widths = Counter(_width(cells) for cells in rows if not any(cell.startswith(" ") for cell in cells[1:]))
        if any(width > wider_than and count > max(1, len(rows) / 2) for width, count in widths.items()):
            return separator
    return None


def _is_title(line: Header, below: Header) -> bool:
    """Whether `below` cannot be one of the rows under `line`, as "Answer this, question" or "question,7" can."""
    prose = below.padded and line.separator == NO_SEPARATOR
    return not prose and not any(DATA_CELL.fullmatch(cell) for cell in below.names)


def _doubt(header: Header, later: list[Header], wider: list[Header]) -> str | None:
    """Why this line may not be the header."""
    shown = f"{header.text.strip()!r:.80}"
    if header.starts_like_data or not (header.wider_than_all_above or header.set_apart):
        return f"{shown} may be a row of data"
    if not header.lone:
        return None
    below = header.head[header.index + 1 :]
    next_filled = next((line for line in below if any(header.cells(line))), None)
    if rivals := [line for line in later if line in wider or line.text == next_filled]:
        return f"{shown} may be a title above a header on line {rivals[0].index + 1}"
    separators = SEPARATORS if header.separator == NO_SEPARATOR else header.separator
    if common_separator(below, separators, wider_than=_width(header.names)):
        return f"{shown} may be a title, since the rows below it have more cells"
    return None


def _width(cells: list[str]) -> int:
    """Up to the last cell that is filled."""
    return max((number for number, cell in enumerate(cells, 1) if cell.strip()), default=0)
