"""Which files of a folder or a `.zip` hold the prompts of a split."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from foredraft.data.readers.file_types import SUFFIXES, File, format_of
from foredraft.models.errors import ForedraftError, first_line

SPLITS = {"train", "validation", "valid", "val", "dev", "test"}
ABOUT_THE_DATA = re.compile(
    r"""
    ( (?i: read[ _-]?me ) .* | LICEN[CS]E .*
    | (?i: licen[cs]es? | copying | copyright | notices? | authors | contributors | citations? | changelog | changes
         | version | requirements | manifest | checksums? | (md5|sha\d*)sums? | metadata | description ) \.(?i: txt )
    | (?i: dataset_infos? | dataset_dict | state | (dataset-)?metadata | config | manifest | croissant ) \.(?i: json )
    )""",
    re.VERBOSE,
)


def prompt_files(path: Path, key: str, split: str, dropped: Counter[str]) -> list[File]:
    """A file that is named by `path` itself is read whatever it is called."""
    try:
        everything = list(_walk(path))
    except (OSError, zipfile.BadZipFile) as error:
        raise ForedraftError(f"{path}: cannot be read: {first_line(error)}") from None
    readable = [file for file in everything if format_of(file.name) in SUFFIXES]
    data_files = [file for file in readable if file == path or not ABOUT_THE_DATA.fullmatch(file.name)]
    if not data_files:
        besides = f", other than {readable[0].name}, which is about the data" if readable else ""
        raise ForedraftError(f"{key}.path={path}: expected a file ending in {', '.join(SUFFIXES)}{besides}")

    def splits(file: File) -> set[str]:
        below = str(file).removeprefix(str(path)).lower()
        return {name for name in {*SPLITS, split} if re.search(f"(?<![a-z]){re.escape(name)}(?![a-z])", below)}

    # Any text reads as prompts, so nothing later would show that such a file holds notes or labels.
    formats_of_splits = {format_of(file.name) for file in data_files if splits(file)}
    loose = [file for file in data_files if format_of(file.name) == ".txt" and not splits(file)]
    if loose and formats_of_splits and ".txt" not in formats_of_splits:
        fix = f"move it out of the folder, or put {split!r} in its name if it holds prompts"
        raise ForedraftError(f"{loose[0]}: may be notes, since the data set's splits are in another format; {fix}")

    # A downloaded data set keeps its splits side by side, and its test rows must not be trained on.
    files, all_splits = data_files, set().union(*map(splits, data_files))
    if len(all_splits) > 1:
        if split not in all_splits:
            raise ForedraftError(f"{path}: set {key}.split to one of {', '.join(sorted(all_splits))}")
        files = [file for file in data_files if split in splits(file) or not splits(file)]
    dropped += Counter(
        {
            "file of another format": len(everything) - len(readable),
            "file about the data": len(readable) - len(data_files),
            "file of another split": len(data_files) - len(files),
        }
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
