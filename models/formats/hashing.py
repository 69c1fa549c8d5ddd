"""The SHA-256 of a file of weights. A large file is read only once, until it changes."""

import hashlib
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from foredraft.models.common.files import cache_folder

SMALLEST_REMEMBERED = 2**24  # bytes; a smaller file is read in milliseconds
HEX_DIGITS = 64


def file_sha256(path: Path) -> str:
    path = path.resolve()
    if path.parent.name == "blobs" and len(path.name) == HEX_DIGITS:  # the hub's cache names a file by this hash
        return path.name
    status = path.stat()
    if status.st_size >= SMALLEST_REMEMBERED:
        # The change time moves with every write, even one that puts the modification time back.
        version = path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        key = hashlib.sha256(repr(version).encode()).hexdigest()
        with suppress(OSError):  # a home folder that cannot be written only costs time
            return _cached(path, cache_folder() / "hashes" / key)
    return _read(path)


def _cached(path: Path, cache_file: Path) -> str:
    cache_file.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(cache_file.with_suffix(".lock")):  # of many ranks, one reads the file
        if not cache_file.exists() or cache_file.stat().st_size != HEX_DIGITS:
            cache_file.write_text(_read(path))
        return cache_file.read_text()


def _read(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
