"""The rows of a `.txt` file: one prompt a line. A table or JSON under that suffix is refused."""

import json
from collections.abc import Iterator
from itertools import chain, islice

from foredraft.data.readers.cells import parsed_messages
from foredraft.data.readers.conversations import PROMPT_COLUMNS, fold_name
from foredraft.data.readers.headers import HEADER_SEARCH_LINES, SEPARATORS, common_separator, possible_headers
from foredraft.data.readers.lines import Rows
from foredraft.models.errors import ForedraftError


def text_rows(lines: Iterator[str], name: str, column: str | None) -> Rows:
    head = list(islice(lines, HEADER_SEARCH_LINES))
    if other := _other_format([line for line in head if line.strip()], column):
        raise ForedraftError(f"{name}: {other}. If each whole line is a prompt, save them as strings in a .jsonl file")
    for number, line in enumerate(chain(head, lines), 1):
        origin = f"{name}, line {number}"
        yield origin, parsed_messages(line.removesuffix("\n"), origin) if line.strip() else None


def _other_format(lines: list[str], column: str | None) -> str | None:
    """If these first lines are no prompts: what they are, and how to have them read."""
    if lines and _starts_json(lines[0], column):
        return "this is JSON; name the file .json"
    header_separators = {header.separator for header in possible_headers(lines, column)}
    tabbed = sum("\t" in line.strip() for line in lines)
    if tabbed > max(1, len(lines) / 2) or (tabbed and "\t" in header_separators):
        return "tabs divide its lines into columns; name the file .tsv, and give it a header if it has none"
    if common_separator(lines, SEPARATORS, wider_than=1) in header_separators:
        return "this is a table with a header; name the file .csv"
    return None


def _starts_json(line: str, column: str | None) -> bool:
    if line.strip() in ("[", "{"):
        return True
    try:
        value = json.loads(line)
    except (ValueError, RecursionError):
        return False
    row = value[0] if isinstance(value, list) and value else value
    wanted = {*PROMPT_COLUMNS, fold_name(column or "")}
    return isinstance(row, dict) and any(fold_name(field) in wanted for field in row)
