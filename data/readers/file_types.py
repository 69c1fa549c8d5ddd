"""The rows of one file, each with its origin. A blank row is `None`."""

import io
import json
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain, count
from pathlib import Path, PurePath
from typing import IO, Any

from fsspec.compression import compr
from fsspec.utils import infer_compression

from foredraft.data.readers.cells import with_messages
from foredraft.data.readers.conversations import PROMPT_COLUMNS, fold_name
from foredraft.data.readers.lines import MAX_LINE_CHARACTERS, ROW_TOO_LARGE, Rows, checked, read_lines
from foredraft.data.readers.plain_text import text_rows
from foredraft.data.readers.tables import table_rows
from foredraft.models.errors import ForedraftError, first_line

File = Path | zipfile.Path

SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt")
NOT_SPACE = re.compile(r"\S")


def format_of(name: str) -> str:
    """The suffix that says how to parse a file: `.csv` for `Prompts.CSV.gz`."""
    path = PurePath(name.lower())
    return PurePath(path.stem).suffix if infer_compression(name) else path.suffix


def read_rows(file: File, *, key: str, column: str | None, dropped: Counter[str]) -> Rows:
    name, suffix = str(file), format_of(file.name)
    try:
        with file.open("rb") as raw, compr[infer_compression(file.name)](raw, mode="rb") as stream:
            if suffix == ".parquet":
                yield from _parquet_rows(stream, name, column)
                return
            # Bad bytes are let through so that `checked` can name their line.
            text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape")
            if suffix == ".json":
                yield from _json_rows(text, name)
            elif suffix in (".csv", ".tsv"):
                lines = read_lines(text, name)
                yield from table_rows(lines, name, tsv=suffix == ".tsv", key=key, column=column, dropped=dropped)
            elif suffix == ".txt":
                yield from text_rows(read_lines(text, name), name, column)
            else:
                yield from _jsonl_rows(read_lines(text, name), name)
    except (OSError, EOFError, lzma.LZMAError, zlib.error, zipfile.BadZipFile) as error:
        raise ForedraftError(f"{name}: cannot be read: {first_line(error)}") from None


def without_padding(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow pads each nested object with the other rows' fields, which would show in tool calls."""

    def strip(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: strip(item) for name, item in value.items() if item is not None or name == "content"}
        return [strip(item) for item in value] if isinstance(value, list) else value

    return {name: strip(value) for name, value in row.items()}


def _parsed(text: str, name: str, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        where = f"{name}, line {line + error.lineno - 1}"
        raise ForedraftError(f"{where}: not valid JSON (column {error.colno}: {error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise ForedraftError(f"{name}, line {line}: not valid JSON ({error})") from None


def _jsonl_rows(lines: Iterator[str], name: str) -> Rows:
    for number, line in enumerate(lines, 1):
        if line.strip() in ("[", "{"):
            raise ForedraftError(f"{name}, line {number}: JSONL has one row a line; name other JSON .json")
        yield f"{name}, line {number}", _parsed(line, name, number) if line.strip() else None


def _json_rows(text: IO[str], name: str) -> Rows:
    head = checked(text.read(MAX_LINE_CHARACTERS), name, 1)
    if head.lstrip().startswith("["):
        yield from _array_rows(head, text, name)
        return
    head += checked(text.readline(MAX_LINE_CHARACTERS), name, head.count("\n") + 1)
    next_line = head.count("\n") + 1
    # `Dataset.to_json` and others write JSONL under this suffix.
    if re.match(r"\s*(\{.*\}[ \t]*\n\s*\{|\Z)", head):
        yield from _jsonl_rows(chain(io.StringIO(head), read_lines(text, name, next_line)), name)
        return
    document = _parsed(head + checked(text.read(), name, next_line), name, 1)
    if isinstance(document, dict):
        lists = [field for field, value in document.items() if isinstance(value, list)]
        is_row = (PROMPT_COLUMNS - {"prompts"}) & set(map(fold_name, document))
        if len(lists) == 1 and not is_row:  # {"data": [...]}
            document = document[lists[0]]
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield f"{name}, row {number}", row


def _array_rows(window: str, text: IO[str], name: str) -> Rows:
    """One element at a time, from a window that always reaches further than the longest row that is allowed."""
    decoder = json.JSONDecoder()
    line, at = 1, window.index("[")  # the window's first line, and the bracket or comma before the next row
    more = window  # the last text read, which is empty at the file's end
    for number in count(1):
        if more and len(window) - at <= MAX_LINE_CHARACTERS:
            line += window.count("\n", 0, at)
            more = text.read(MAX_LINE_CHARACTERS)
            window = checked(window[at:] + more, name, line)
            at = 0
        try:
            start = _after_space(window, at + 1)
            if window[at : at + 1] == "]" or (number == 1 and window[start : start + 1] == "]"):
                rest = _after_space(window, window.index("]", at) + 1)
                if rest == len(window):
                    return
                raise json.JSONDecodeError("Extra data", window, rest)
            if number > 1 and window[at : at + 1] != ",":
                raise json.JSONDecodeError("Expecting ',' or ']'", window, at)
            row, end = decoder.raw_decode(window, start)
        except json.JSONDecodeError as error:
            ran_out = more and (error.msg.startswith("Unterminated") or error.pos > len(window) - len("\\uffff"))
            reason = ROW_TOO_LARGE if ran_out else f"not valid JSON (row {number}: {error.msg})"
            raise ForedraftError(f"{name}, line {line + error.lineno - 1}: {reason}") from None
        except (ValueError, RecursionError) as error:
            raise ForedraftError(f"{name}, row {number}: not valid JSON ({error})") from None
        at = _after_space(window, end)
        yield f"{name}, row {number}", row


def _after_space(text: str, at: int) -> int:
    match = NOT_SPACE.search(text, at)
    return match.start() if match else len(text)


def _parquet_rows(stream: IO[bytes], name: str, column: str | None) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        batches = file.iter_batches(batch_size=64, use_threads=False)
        rows = chain.from_iterable(batch.to_pylist() for batch in batches)
        for number, row in enumerate(rows, 1):
            origin = f"{name}, row {number}"
            yield origin, with_messages(without_padding(row), origin, column)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise ForedraftError(f"{name}: not a valid Parquet file: {first_line(error)}") from None
