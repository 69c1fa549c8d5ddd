"""The target's states as it wrote the answers, kept beside the shards so that training need not run it again.

They are on disk, not in memory, because a resumed run must read the same bits as an unbroken one.
"""

import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from foredraft.data.corpus import Corpus, prompt_hash, shard_path
from foredraft.models.common.files import atomic, open_tensors
from foredraft.models.errors import ForedraftError

FOLDER = "states"
STORED_DTYPE = torch.bfloat16

States = dict[str, Tensor]  # one text's, each [positions, hidden], by the number of its tap


class StateWriter:
    """Collects one shard's states, for as many texts as fit into `max_bytes`."""

    def __init__(self, answers: Path, taps: Sequence[int], hidden: int, max_bytes: float) -> None:
        self.folder, self.taps, self.max_bytes = answers / FOLDER, tuple(taps), max_bytes
        self.token_bytes = len(self.taps) * hidden * STORED_DTYPE.itemsize
        self.texts: dict[int, Tensor] = {}
        self.reserved_bytes = 0

    def admits(self, tokens: int) -> bool:
        """Reserves room for a text of up to this many tokens, if there is any."""
        size = tokens * self.token_bytes
        if self.reserved_bytes + size > self.max_bytes:
            return False
        self.reserved_bytes += size
        return True

    def add(self, text: list[int], states: Tensor) -> None:
        """`states` is [positions, taps * hidden]."""
        if states.isfinite().all():  # a transient NaN must not be stored
            self.texts[prompt_hash(text)] = states

    def write(self, shard: int) -> None:
        """Skipped on a nearly full disk, since training can compute the states again."""
        if not self.texts or shutil.disk_usage(self.folder.parent).free < 4 * self.reserved_bytes:
            return
        by_text = [states.chunk(len(self.taps), -1) for states in self.texts.values()]
        tensors = {str(tap): torch.cat([parts[index] for parts in by_text]) for index, tap in enumerate(self.taps)}
        tensors["index"] = torch.tensor([[text_hash, len(states)] for text_hash, states in self.texts.items()])
        with atomic(shard_path(self.folder, shard)) as partial:
            save_file(tensors, partial)


class StateReader:
    """Holds only an index. It skips damaged files, and those written for a drafter with other `taps`."""

    def __init__(self, corpus: Corpus, taps: set[str]) -> None:
        self.taps = taps
        self.places: dict[int, tuple[Path, slice]] = {}
        for shard in range(corpus.shards):
            path = shard_path(corpus.folder / FOLDER, shard)
            index = []
            with suppress(ForedraftError), open_tensors(path, "pt") as file:
                if taps <= set(file.keys()):
                    index = file.get_tensor("index").tolist()
            start = 0
            for text_hash, length in index:
                self.places[text_hash] = path, slice(start, start + length)
                start += length

    def __contains__(self, text: list[int]) -> bool:
        return prompt_hash(text) in self.places

    def __getitem__(self, text: list[int]) -> States:
        path, rows = self.places[prompt_hash(text)]
        with open_tensors(path, "pt") as file:
            return {tap: file.get_slice(tap)[rows].clone() for tap in self.taps}


def delete_shard_states(answers: Path, shard: int) -> None:
    shard_path(answers / FOLDER, shard).unlink(missing_ok=True)


def delete_states(answers: Path) -> None:
    shutil.rmtree(answers / FOLDER, ignore_errors=True)
