"""The data of one run, as training sees it: answered by the data stage, or a finished folder that `data.path` names."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from foredraft.data.corpus import Corpus
from foredraft.data.extents import Extent, extent_stamp, finished_shards, read_extents
from foredraft.data.settings import NEW_TOKENS, DataSettings
from foredraft.inference.settings import DecodeSettings
from foredraft.models.chat.prompts import encode_prompt
from foredraft.models.common.stamps import Stamp, check_stamp, read_stamp
from foredraft.models.errors import ForedraftError, require
from foredraft.models.source import Source

ANSWER_KEYS = ("max_new_tokens", "temperature", "batch_size", "dtype")  # under `data`, those that answers depend on
SAMPLING_KEYS = ("top_k", "top_p")  # and those that only sampled answers do
TARGETS_LENGTH = "data.max_new_tokens (of the target's answers alone)"  # stamped beside a file's whole answers
SERVER_MARK = "answered-by-server"  # an empty file, in a folder that has some of a server's answers


@dataclass(frozen=True)
class Dataset:
    """Its shards need not be written yet."""

    source: Source
    folder: Path
    settings: Stamp  # all that the answers depend on, but for the extent
    extents: list[Extent]  # up to this run's; a shared folder may have further ones
    seed: int
    self_written: bool  # whether the target wrote some of the prompts
    by_server: bool = False

    def stamp(self) -> Stamp:
        return self.settings | extent_stamp(self.extents)

    @property
    def shards(self) -> int:
        return self.extents[-1].shards

    @property
    def new_tokens(self) -> int:
        return self.settings["data"]["max_new_tokens"] or self.settings.get(TARGETS_LENGTH, NEW_TOKENS)

    @property
    def replay_sampling(self) -> DecodeSettings:
        """The answers' own, if our engine sampled them. Others' noise cannot be foreseen, so drafts are greedy."""
        by_server = self.by_server or (self.folder / SERVER_MARK).exists()
        sampled_here = not by_server and self.settings["data.answers"] == ["target"]
        return sampling_of(self.settings) if sampled_here else DecodeSettings()

    def open(self) -> Corpus:
        return Corpus.open(self.folder, self.shards)


def target_stamp(source: Source) -> Stamp:
    template = hashlib.sha256(repr(encode_prompt(source, "?")).encode()).hexdigest()[:12]
    return source.identity() | {"target.name (chat template)": template}


def answer_stamp(settings: DataSettings) -> Stamp:
    """The settings under `data` that answers depend on. A server counts as the target."""
    keys = ANSWER_KEYS + SAMPLING_KEYS if settings.temperature else ANSWER_KEYS
    values = {key: getattr(settings, key) for key in keys} | {"max_new_tokens": settings.file_tokens}
    stamp: Stamp = {"data.answers": sorted(settings.answerers), "data": values}
    if settings.file_tokens is None and "target" in settings.answerers:
        stamp[TARGETS_LENGTH] = settings.new_tokens
    return stamp


def sampling_of(stamp: Stamp) -> DecodeSettings:
    data = stamp["data"]
    return DecodeSettings(
        temperature=data["temperature"], top_k=data.get("top_k") or None, top_p=data.get("top_p", 1.0)
    )


def stored_folder(settings: DataSettings) -> Path | None:
    """The data folder that `data.path` names in place of prompts, if it does."""
    for key, part in settings.parts.items():
        folder = Path(os.path.expanduser(part.path or ""))  # noqa: PTH111 (pathlib's raises for an unknown user)
        stamped = os.path.isfile(folder / "settings.json")  # noqa: PTH113 (pathlib's raises inside a forbidden folder)
        if part.path and stamped and any(folder.glob("shard-*.safetensors")):
            require(
                not settings.mix, f"{key}.path", part.path, "prompts: stored samples go in data.path, without a mix"
            )
            return folder
    return None


def open_stored(source: Source, folder: Path, limit: int | None, seed: int) -> Dataset:
    """The samples as they are. The folder's own settings stand in for those under `data`."""
    extents = [extent for extent in read_extents(folder) if extent.shards <= finished_shards(folder)]
    if not extents:
        raise ForedraftError(f"data.path={folder} is not finished: run the command that began it again")
    if limit is not None:
        choices = [extent.prompts for extent in extents]
        require(limit in choices, "data.limit", limit, f"null or in {choices}: {folder} is taken as it was stored")
        extents = extents[: choices.index(limit) + 1]
    stamped = read_stamp(folder)
    seeded = stamped["seed"] is not None
    settings = target_stamp(source) | {key: stamped[key] for key in ("data.answers", TARGETS_LENGTH) if key in stamped}
    settings["data"] = {key: stamped[f"data.{key}"] for key in ANSWER_KEYS + SAMPLING_KEYS if f"data.{key}" in stamped}
    settings["seed"] = seed if seeded else None
    check_stamp(folder, settings)
    # Greedy answers need a seed only if the target has sampled prompts.
    self_written = extents[-1].digest is None or (seeded and not stamped["data.temperature"])
    return Dataset(source, folder, settings, extents, seed, self_written)
