"""Writing so that nothing is lost: atomic files and folders, and one writer a folder."""

import json
import logging
import math
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from foredraft.models.errors import ForedraftError, first_line

log = logging.getLogger(__name__)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name under which to write a file or a folder. It becomes `path` whole, or not at all."""
    path = path.resolve()
    # In a scratch folder, so that the next try also removes the temporary files of a killed writer.
    scratch = path.with_name(f".{path.name}.partial")
    partial = scratch / path.name
    with writing(path):
        _remove(scratch)
        scratch.mkdir(parents=True)
        try:
            yield partial
            for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
                with suppress(OSError):  # not every file system has permissions
                    file.chmod(scratch.stat().st_mode & 0o666)  # follow the umask: safetensors writes mode 0o600
                with file.open("rb") as handle:
                    os.fsync(handle.fileno())
            if path.is_dir():  # it may hold hidden files, or be a shell's working folder
                for file in partial.iterdir():
                    if file.is_dir():
                        _remove(path / file.name)
                    file.replace(path / file.name)
            else:
                partial.replace(path)
        finally:
            _remove(scratch)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Adds the path to a failed write's error, which for a full disk names none."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise OSError(f"{path} cannot be written: {first_line(error)}") from error


@contextmanager
def open_tensors(path: Path, framework: str) -> Iterator[Any]:
    try:
        with safe_open(path, framework) as file:
            yield file
    except (OSError, SafetensorError) as error:
        raise ForedraftError(f"{path} cannot be read: {first_line(error)}") from error


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ForedraftError(f"{path} is not valid JSON: {error}") from error


@contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock", is_singleton=True).acquire(blocking=False)
    except Timeout:
        raise ForedraftError(f"another run is writing to {folder}: wait for it, or change out") from None
    with lock:
        yield


def set_aside(out: Path, names: Iterable[str]) -> None:
    """Move those of these files that exist to `out/earlier/N`, so that writing new ones loses nothing."""
    if earlier := [out / name for name in names if (out / name).exists()]:
        candidates = (out / "earlier" / str(number) for number in count(1))
        folder = next(path for path in candidates if not path.exists())
        for path in earlier:
            moved = folder / path.relative_to(out)
            moved.parent.mkdir(parents=True, exist_ok=True)
            path.rename(moved)
        log.info("Moved the earlier %s to %s", ", ".join(path.name for path in earlier if path.parent == out), folder)


def cache_folder() -> Path:
    """For what can be made again, and serves every run."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "foredraft"


def has_files(folder: Path) -> bool:
    return folder.exists() and any(not entry.name.startswith(".") for entry in folder.iterdir())


def flatten(values: dict[str, Any], prefix: str = "", levels: float = math.inf) -> dict[str, Any]:
    """Nested settings by their full keys, with values as JSON would give them back. Past `levels`, dicts stay whole."""
    flat = {}
    for key, value in values.items():
        if isinstance(value, dict) and levels:
            flat.update(flatten(value, f"{prefix}{key}.", levels - 1))
        else:
            flat[prefix + key] = json.loads(json.dumps(value))
    return flat
