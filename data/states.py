"""The target's states as it wrote the answers, kept beside the shards so that training need not run it again.

They are on disk, not in memory, because a resumed run must read the very bits that an unbroken one does.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from foredraft.data.corpus import prompt_hash, shard_path
from foredraft.models.common.files import atomic, open_tensors
from foredraft.models.errors import ForedraftError

FOLDER = "states"
STORED_DTYPE = torch.bfloat16

States = dict[str, Tensor]  # one text's, each [positions, hidden], by the number of its tap


class StateWriter:
    """Collects the states of one shard after another. Each shard keeps as many texts as fit into its `room`."""

    def __init__(self, answers: Path, taps: Sequence[int], hidden: int, room: float) -> None:
        self.folder, self.taps, self.room = answers / FOLDER, tuple(taps), room
        self.token_bytes = len(self.taps) * hidden * STORED_DTYPE.itemsize
        self.texts: dict[int, Tensor] = {}
        self.promised = 0

    def admits(self, tokens: int) -> bool:
        """Whether a text of up to this many tokens is to be kept. If so, its room is taken."""
        size = tokens * self.token_bytes
        fits = self.promised + size <= self.room
        self.promised += size * fits
        return fits

    def add(self, text: list[int], states: Tensor) -> None:
        """`states` is [positions, taps * hidden]."""
        if states.isfinite().all():  # a passing fault must not outlast the run
            self.texts[prompt_hash(text)] = states

    def write(self, shard: int) -> None:
        texts, promised = self.texts, self.promised
        self.texts, self.promised = {}, 0
        if not texts or shutil.disk_usage(self.folder.parent).free < 4 * promised:  # they only save time
            return
        columns = zip(*(states.chunk(len(self.taps), -1) for states in texts.values()), strict=True)
        tensors = {str(tap): torch.cat(parts) for tap, parts in zip(self.taps, columns, strict=True)}
        tensors["index"] = torch.tensor([[name, len(states)] for name, states in texts.items()])
        with atomic(shard_path(self.folder, shard)) as partial:
            save_file(tensors, partial)


class StateReader:
    """Holds only an index. It passes over damaged files, and those written for a drafter with other `taps`."""

    def __init__(self, answers: Path, taps: set[str]) -> None:
        self.taps = taps
        self.places: dict[int, tuple[Path, slice]] = {}
        for path in sorted((answers / FOLDER).glob("shard-*")):
            index = []
            with suppress(ForedraftError), open_tensors(path, "pt") as file:
                if taps <= set(file.keys()):
                    index = file.get_tensor("index").tolist()
            start = 0
            for name, length in index:
                self.places[name] = path, slice(start, start + length)
                start += length

    def __contains__(self, text: list[int]) -> bool:
        return prompt_hash(text) in self.places

    def __getitem__(self, text: list[int]) -> States:
        path, rows = self.places[prompt_hash(text)]
        with open_tensors(path, "pt") as file:
            return {tap: file.get_slice(tap)[rows].clone() for tap in self.taps}


def delete_shards_states(answers: Path, shard: int) -> None:
    shard_path(answers / FOLDER, shard).unlink(missing_ok=True)


def delete_states(answers: Path) -> None:
    shutil.rmtree(answers / FOLDER, ignore_errors=True)
