"""How far a data folder has grown.

A higher `data.limit` adds shards after those that are there, and changes none. So a folder has one extent for each
limit that it was filled to, and each extent is a prefix of the next. The first is in its stamp.
"""

from pathlib import Path
from typing import NamedTuple

from foredraft.data.corpus import shard_path
from foredraft.models.common.files import read_json, write_json
from foredraft.models.common.stamps import Stamp, read_stamp

# The keys of a stamp that tell the extent.
PROMPTS = "data.limit or data.path (number of prompts)"
DIGEST = "data.path (texts)"
GROWN_FROM = "data.limit (numbers of prompts that it grew from)"
EXTENT_KEYS = (PROMPTS, DIGEST, GROWN_FROM)


class Extent(NamedTuple):
    """All counted from the start of the folder."""

    prompts: int
    digest: str | None  # of the files' texts; None if the target wrote all prompts
    shards: int


def extend(extents: list[Extent], prompts: int, digest: str | None, shard_size: int) -> list[Extent]:
    """The new prompts start a new shard, so a partial last shard stays as it is."""
    last = extents[-1] if extents else Extent(0, None, 0)
    new_shards = len(range(last.prompts, prompts, shard_size))
    return [*extents, Extent(prompts, digest, last.shards + new_shards)]


def extent_stamp(extents: list[Extent]) -> Stamp:
    """Of the last extent. The earlier ones count too, since they decide the samples' order and the target's prompts."""
    *earlier, last = extents
    stamp: Stamp = {PROMPTS: last.prompts, DIGEST: last.digest}
    if earlier:
        stamp[GROWN_FROM] = [extent.prompts for extent in earlier]
    return stamp


def read_extents(folder: Path) -> list[Extent]:
    """Those for which work was saved. A growth that wrote no shard is forgotten, so a mistyped limit binds no one."""
    if not (stamped := read_stamp(folder)):
        return []
    extents = extend([], stamped[PROMPTS], stamped[DIGEST], stamped["data.batch_size"])
    if (folder / "growth.json").exists():
        extents += [Extent(**extent) for extent in read_json(folder / "growth.json")]
    if len(extents) > 1 and finished_shards(folder) < extents[-1].shards:
        new_shards = range(extents[-2].shards, extents[-1].shards)
        if not any(shard_path(folder, shard).exists() for shard in new_shards):
            extents.pop()
    return extents


def write_extents(folder: Path, extents: list[Extent]) -> None:
    if len(extents) > 1:
        write_json(folder / "growth.json", [extent._asdict() for extent in extents[1:]])
    else:
        (folder / "growth.json").unlink(missing_ok=True)


def finished_shards(folder: Path) -> int:
    """Those of the largest finished extent. While a folder grows, its summary is still that of the one before."""
    summary = folder / "summary.json"
    return read_json(summary)["shards"] if summary.exists() else 0
