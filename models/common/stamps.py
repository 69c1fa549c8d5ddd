"""A stage's stamp: the settings that its work depends on, in `settings.json` beside that work."""

from collections.abc import Container
from pathlib import Path
from typing import Any

from foredraft.models.common.files import flatten, has_files, read_json, write_json
from foredraft.models.common.older_stamps import upgrade
from foredraft.models.errors import ForedraftError

Stamp = dict[str, Any]
RESTORE = "change out, or restore the setting"


def read_stamp(folder: Path) -> Stamp:
    """By full keys. Empty if no work was saved in the folder."""
    saved = any(folder.glob("*.safetensors")) or (folder / "summary.json").exists()
    if saved and (folder / "settings.json").exists():
        return upgrade(read_json(folder / "settings.json"))
    return {}


def write_stamp(folder: Path, settings: Stamp) -> None:
    """Saved work keeps the stamp that it began with, which also tells what release began it."""
    if not read_stamp(folder):
        write_json(folder / "settings.json", flatten(settings, levels=1))


def check_stamp(folder: Path, settings: Stamp, defaults: Stamp | None = None, ignored: Container[str] = ()) -> None:
    """Refuses a folder that holds anything but work done under these settings.

    A key among the `defaults` that is newer than the folder must be off, or at its default.
    """
    if has_files(folder) and not (folder / "settings.json").exists():
        raise ForedraftError(f"{folder} holds files that this stage did not write: change out")
    if not (stamped := read_stamp(folder)):
        return
    defaults = flatten(defaults or {}, levels=1)
    for key, value in flatten(settings, levels=1).items():
        if key in ignored:
            continue
        if_unstamped = defaults.get(key, value) if value else value
        stamped_value = stamped.get(key, if_unstamped)
        if stamped_value != value:
            raise mismatch(folder, key, stamped_value, value)


def mismatch(folder: Path, key: str, stamped: Any, asked: Any, advice: str = RESTORE) -> ForedraftError:
    return ForedraftError(f"{folder} was made with {key}={stamped}, not {asked}: {advice}")
