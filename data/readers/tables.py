"""The rows of a CSV or TSV file."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice, tee

from foredraft.data.readers.cells import with_messages
from foredraft.data.readers.conversations import fold_name
from foredraft.data.readers.headers import HEADER_SEARCH_LINES, Header, find_header
from foredraft.data.readers.lines import Rows
from foredraft.models.errors import ForedraftError

BLANK_CELL = re.compile(r"\s*(:?-{3,}:?)?\s*")  # or the dashes that Markdown puts under a header
QUOTING = 'put the whole cell in quotes, and write each quote inside it as ""'


def table_rows(
    lines: Iterator[str], name: str, *, tsv: bool, key: str, column: str | None, dropped: Counter[str]
) -> Rows:
    head = list(islice(lines, HEADER_SEARCH_LINES))
    if not "".join(head).strip():
        return
    header = find_header(head, name, key, column)
    if header.index:
        dropped["line above the header"] += header.index
    names = header.names
    body = chain(head[header.index + 1 :], lines)
    for origin, cells, row_lines in _records(body, header, name):
        if tsv and _may_be_several_rows(row_lines, len(names)):
            cause = f"a quote joins {len(row_lines)} lines that look like rows of their own"
            fix = f"If the quote is text, {QUOTING}; if the cell does span lines, name the file .csv"
            raise ForedraftError(f"{origin}: {cause}. {fix}")
        if all(BLANK_CELL.fullmatch(cell) for cell in cells):
            yield origin, None
        elif len(cells) != len(names):
            counts = f"the header has {len(names)} cells and this row has {len(cells)}"
            raise ForedraftError(f"{origin}: {counts}; quote any text that contains {header.separator!r}")
        elif not header.lone and [fold_name(cell.removeprefix("\ufeff")) for cell in cells] == names:
            dropped["repeats the header"] += 1  # files were joined end to end
        else:
            row = {field: cell or None for field, cell in zip(names, cells, strict=True) if field}
            yield origin, with_messages(row, origin, column)


def _records(body: Iterator[str], header: Header, name: str) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each row's origin, its cells, and the lines that it was read from."""
    parsed, raw = tee(body)
    reader = csv.reader(parsed, delimiter=header.separator, skipinitialspace=header.padded, strict=True)
    while True:
        lines_read = reader.line_num
        origin = f"{name}, line {header.index + lines_read + 2}"
        try:
            cells = next(reader, None)
        except csv.Error:
            raise ForedraftError(f"{origin}: a quote is not closed at the end of its cell; {QUOTING}") from None
        if cells is None:
            return
        yield origin, cells, list(islice(raw, reader.line_num - lines_read))


def _may_be_several_rows(lines: list[str], width: int) -> bool:
    """Some programs quote a TSV's cells, and others write a quote as text. The two differ only in such a row."""
    first, *others = lines
    # A tab that starts a later line is more likely to indent code.
    return first.count("\t") == width - 1 and any(line.lstrip("\t").count("\t") == width - 1 for line in others)
