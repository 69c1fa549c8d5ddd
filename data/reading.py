"""Users' prompts, from a file, a folder or the hub, as a lazy stream of conversations."""

import os
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from foredraft.data.formats import MAX_ROW_BYTES, SUFFIXES, TOO_LONG, File, Rows, format_of, read_rows, without_padding
from foredraft.data.layouts import PROMPT_COLUMNS, Conversation, UnusableRow, fold, to_conversation
from foredraft.models.errors import ForedraftError, first_line

# OWNER/NAME:SUBSET. Given a bare name such as `json`, `datasets` would read the working folder.
HUB_ID = re.compile(r"\w[\w-]*/[\w.-]+(:[^:/]+)?")
PATH_SUFFIXES = (*SUFFIXES, ".gz", ".bz2", ".xz", ".zst", ".zip")
SPLITS = {"train", "validation", "valid", "val", "dev", "test"}
METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}  # as `datasets` writes it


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
        files = _prompt_files(path, key, split.lower(), dropped)
        parts = [(str(file), read_rows(file, key=key, column=column, dropped=dropped)) for file in files]
    elif HUB_ID.fullmatch(source) and not source.lower().endswith(PATH_SUFFIXES):
        parts = [(source, _hub_rows(source, key, split))]
    else:
        raise ForedraftError(f"{key}.path={source}: no such file or folder")
    return (found for name, rows in parts for found in _conversations(rows, name, key, column, dropped))


def _conversations(
    rows: Rows, name: str, key: str, column: str | None, dropped: Counter[str]
) -> Iterator[Conversation]:
    kept, before = False, dropped.copy()
    for origin, row in rows:
        if row is None or row == {}:
            dropped["blank row"] += 1
            continue
        if not kept and not column and isinstance(row, dict) and len(row) == 1:
            # A lone column is the prompt whatever its name, but then it is so for the whole file.
            column = next((field for field in row if fold(field) not in PROMPT_COLUMNS), None)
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
            raise ForedraftError(f"{origin}: {TOO_LONG}")
        kept = True
        yield conversation
    if not kept:
        raise ForedraftError(f"{name}: no prompts in it (from {key}.path). Dropped: {counted(dropped - before)}")


def counted(reasons: Counter[str]) -> str:
    return ", ".join(f"{count} ({reason})" for reason, count in reasons.most_common()) or "none"


def _text_bytes(value: Any) -> int:
    if isinstance(value, dict | list):
        return sum(map(_text_bytes, value.values() if isinstance(value, dict) else value))
    return len(value.encode()) if isinstance(value, str) else 0


def _prompt_files(path: Path, key: str, split: str, dropped: Counter[str]) -> list[File]:
    try:
        found = list(_walk(path))
    except (OSError, zipfile.BadZipFile) as error:
        raise ForedraftError(f"{path}: cannot be read: {first_line(error)}") from None
    known = [file for file in found if format_of(file.name) in SUFFIXES and (file == path or file.name not in METADATA)]
    if not known:
        raise ForedraftError(f"{key}.path={path}: expected a file ending in {', '.join(SUFFIXES)}")

    def splits(file: File) -> set[str]:
        below = str(file).removeprefix(str(path)).lower()
        return {name for name in {*SPLITS, split} if re.search(f"(?<![a-z]){re.escape(name)}(?![a-z])", below)}

    # A downloaded data set keeps its splits side by side, and its test rows must not be trained on.
    named = set().union(*map(splits, known))
    if len(named) > 1 and split not in named:
        raise ForedraftError(f"{path}: set {key}.split to one of {', '.join(sorted(named))}")
    files = [file for file in known if len(named) < 2 or split in (splits(file) or {split})]
    dropped += Counter(
        {"file of another format": len(found) - len(known), "file of another split": len(known) - len(files)}
    )
    return files


def _walk(path: File) -> Iterator[File]:
    if isinstance(path, Path) and path.suffix.lower() == ".zip" and path.is_file():
        path = zipfile.Path(path)
    if not path.is_dir():
        yield path
        return
    children: Iterator[File] = path.iterdir()
    for child in sorted(children, key=lambda child: (child.name.lower(), child.name)):
        if not child.name.startswith((".", "__MACOSX")):
            yield from _walk(child)


def _hub_rows(source: str, key: str, split: str) -> Rows:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # or it reports the name to S3, whichever hub is in use
    name, _, subset = source.partition(":")
    number = 0
    try:
        rows = datasets.load_dataset(name, subset or None, split=split, streaming=True)
        if rows.features:  # images and audio would be fetched and decoded, by packages that may be missing
            media = {field.name for field in rows.features.arrow_schema if "bytes: binary" in str(field.type)}
            rows = rows.select_columns([each for each in rows.features if each not in media - PROMPT_COLUMNS])
        for number, row in enumerate(rows, 1):
            yield f"{source}, row {number}", without_padding(row)
    except Exception as error:  # the hub's failures share no narrower class
        said = " ".join(str(error).partition("Example of usage")[0].split())
        if number:
            raise ForedraftError(f"{key}.path={source}: reading failed after row {number}: {said:.600}") from None
        what = f"not a local file, and the hub did not give it as OWNER/NAME[:SUBSET] with {key}.split={split}"
        raise ForedraftError(f"{key}.path={source}: {what}: {said:.600}") from None
