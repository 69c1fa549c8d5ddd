"""Users' prompts, from a file, a folder or the hub, as a lazy stream of conversations."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from foredraft.data.readers.cells import with_messages
from foredraft.data.readers.conversations import PROMPT_COLUMNS, Conversation, UnusableRow, fold_name, to_conversation
from foredraft.data.readers.file_types import SUFFIXES, read_rows, without_padding
from foredraft.data.readers.folders import prompt_files
from foredraft.data.readers.lines import MAX_ROW_BYTES, ROW_TOO_LARGE, Rows
from foredraft.models.errors import ForedraftError

# OWNER/NAME:SUBSET. Given a bare name such as `json`, `datasets` would read the working folder.
HUB_ID = re.compile(r"\w[\w-]*/[\w.-]+(:[^:/]+)?")
PATH_SUFFIXES = (*SUFFIXES, ".gz", ".bz2", ".xz", ".zst", ".zip")
MAX_HUB_COLUMNS = 1000


def read_conversations(
    source: str, *, key: str, dropped: Counter[str], column: str | None = None, split: str = "train"
) -> Iterator[Conversation]:
    """The conversations of `source`, in order. What is left out is counted in `dropped`, by reason.

    `key` is "data" or "eval", for messages that name a setting. A missing file is reported by the
    call itself, and a broken row when the iterator reaches it.
    """
    source = os.fspath(source)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (pathlib's raises for an unknown user)
    if source and os.path.exists(path):  # noqa: PTH110 (pathlib's raises inside a forbidden folder)
        files = prompt_files(path, key, split.lower(), dropped)
        parts = [(str(file), read_rows(file, key=key, column=column, dropped=dropped)) for file in files]
    elif HUB_ID.fullmatch(source) and not source.lower().endswith(PATH_SUFFIXES):
        rows = ((origin, with_messages(row, origin, column)) for origin, row in _hub_rows(source, key, split))
        parts = [(source, rows)]
    else:
        raise ForedraftError(f"{key}.path={source}: no such file or folder")
    return chain.from_iterable(_conversations(rows, name, key, column, dropped) for name, rows in parts)


def _conversations(
    rows: Rows, name: str, key: str, column: str | None, dropped: Counter[str]
) -> Iterator[Conversation]:
    any_kept, dropped_before = False, dropped.copy()
    for origin, row in rows:
        if row is None or row == {}:
            dropped["blank row"] += 1
            continue
        if not any_kept and not column and isinstance(row, dict) and len(row) == 1:
            # A lone column is the prompt whatever its name, and the file's later rows must have it too.
            column = next((field for field in row if fold_name(field) not in PROMPT_COLUMNS), None)
        try:
            conversation = to_conversation(row, origin, key=key, column=column)
            size = _text_bytes([conversation.messages, conversation.tools])
        except UnusableRow as reason:
            dropped[str(reason)] += 1
            continue
        except UnicodeEncodeError:
            raise ForedraftError(f"{origin}: a \\u escape is half of a character; remove it") from None
        except RecursionError:
            raise ForedraftError(f"{origin}: the row is nested too deeply") from None
        if size > MAX_ROW_BYTES:
            raise ForedraftError(f"{origin}: {ROW_TOO_LARGE}")
        any_kept = True
        yield conversation
    if not any_kept:
        raise ForedraftError(
            f"{name}: no prompts in it (from {key}.path). Dropped: {counted(dropped - dropped_before)}"
        )


def counted(reasons: Counter[str]) -> str:
    return ", ".join(f"{count} ({reason})" for reason, count in reasons.most_common()) or "none"


def _text_bytes(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_text_bytes, value.values() if isinstance(value, dict) else value))
    return len(value.encode()) if isinstance(value, str) else 0


def _hub_rows(source: str, key: str, split: str) -> Rows:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports the name to S3, whichever hub is in use
    name, _, subset = source.partition(":")
    number = 0
    try:
        builder = datasets.load_dataset_builder(name, subset or None)
        if builder.name == "csv" and builder.config.features is None:
            # pandas would read `NA` as an empty cell and `007` as 7. It takes a converter by its column's number.
            builder.config.na_filter = False
            builder.config.converters = dict.fromkeys(range(MAX_HUB_COLUMNS), lambda cell: cell or None)
        rows = builder.as_streaming_dataset(split)
        if rows.features:  # images and audio would be fetched and decoded, by packages that may be missing
            media = {field.name for field in rows.features.arrow_schema if "bytes: binary" in str(field.type)}
            rows = rows.select_columns([field for field in rows.features if field not in media - PROMPT_COLUMNS])
        for number, row in enumerate(rows, 1):
            yield f"{source}, row {number}", without_padding(row)
    except Exception as error:  # the hub's failures share no narrower class
        cause = " ".join(str(error).partition("Example of usage")[0].split())
        if number:
            raise ForedraftError(f"{key}.path={source}: reading failed after row {number}: {cause:.600}") from None
        what = f"not a local file, and the hub did not give it as OWNER/NAME[:SUBSET] with {key}.split={split}"
        raise ForedraftError(f"{key}.path={source}: {what}: {cause:.600}") from None
