"""The answers on disk: shards of token ids."""

import hashlib
import json
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors.numpy import save_file

from foredraft.models.common.files import atomic, open_tensors, read_json
from foredraft.models.errors import ForedraftError

FORMAT_VERSION = 1


class Sample(NamedTuple):
    prompt: list[int]
    answer: list[int]


class Split(NamedTuple):
    """Indices of samples."""

    training: np.ndarray
    validation: np.ndarray  # they choose the checkpoint
    test: np.ndarray


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06}.safetensors"


def prompt_hash(prompt: list[int]) -> int:
    return int.from_bytes(hashlib.blake2s(np.array(prompt, np.int32).tobytes(), digest_size=7).digest())


def write_shard(
    path: Path, samples: list[Sample], counts: dict[str, Counter[str]], conversations: list[int] | None = None
) -> None:
    """Without `conversations`, each sample is one of its own."""
    index = [[len(prompt), len(answer), prompt_hash(prompt)] for prompt, answer in samples]
    tokens = [token for prompt, answer in samples for token in prompt + answer]
    tensors: dict[str, np.ndarray] = {
        "index": np.array(index, np.int64).reshape(-1, 3),
        "tokens": np.array(tokens, np.int32),
    }
    if conversations:
        tensors["conversations"] = np.array(conversations, np.int64)
    with atomic(path) as partial:
        save_file(tensors, partial, {"counts": json.dumps(counts)})


class Corpus:
    """Only an index is held in memory. A prompt that occurs twice counts once, so no split can share one."""

    def __init__(self, folder: Path, shards: int) -> None:
        self.folder, self.shards = folder, shards
        self.dropped: Counter[str] = Counter()
        self.cut: Counter[str] = Counter()
        rows = np.concatenate([self._index(shard) for shard in range(shards)])
        _, first = np.unique(rows[:, 4], return_index=True)
        self.dropped["repeats an earlier prompt"] += len(rows) - len(first)
        self.dropped = +self.dropped
        rows = rows[np.sort(first)]
        self._shards, self._starts, self.prompt_lengths, self.answer_lengths, self._hashes, self._conversations = rows.T
        self.conversations = len(np.unique(self._conversations))

    @classmethod
    def open(cls, folder: Path, shards: int | None = None) -> "Corpus":
        """The first `shards` of a finished folder, or all of them."""
        summary = read_json(folder / "summary.json")
        if summary["foredraft_format"] != FORMAT_VERSION:
            raise ForedraftError(
                f"{folder} has format version {summary['foredraft_format']}: upgrade Foredraft to read it"
            )
        return cls(folder, shards or summary["shards"])

    def _open(self, shard: int) -> AbstractContextManager[Any]:
        return open_tensors(shard_path(self.folder, shard), "np")

    def _index(self, shard: int) -> np.ndarray:
        """A row for each sample: shard, offset, prompt length, answer length, prompt hash, conversation."""
        try:
            with self._open(shard) as file:
                index = file.get_tensor("index")
                counts = json.loads(file.metadata()["counts"])
                names = file.keys()
                conversations = file.get_tensor("conversations") if "conversations" in names else index[:, 2]
        except ForedraftError as error:
            raise ForedraftError(f"{error}. Delete it: foredraft data then answers that shard again") from error
        self.dropped.update(counts["dropped"])
        self.cut.update(counts["cut"])
        lengths = index[:, 0] + index[:, 1]
        return np.column_stack([np.full(len(index), shard), lengths.cumsum() - lengths, index, conversations])

    def __len__(self) -> int:
        return len(self._shards)

    def __getitem__(self, index: int) -> Sample:
        start, prompt_length = int(self._starts[index]), int(self.prompt_lengths[index])
        end = start + prompt_length + int(self.answer_lengths[index])
        with self._open(self._shards[index]) as file:
            tokens = file.get_slice("tokens")[start:end].tolist()
        return Sample(tokens[:prompt_length], tokens[prompt_length:])

    def token_counts(self, indices: np.ndarray, vocabulary: int) -> np.ndarray:
        """How often each token occurs in the answers of these samples, whose indices ascend."""
        counts = np.zeros(vocabulary, np.int64)
        shard_starts = np.flatnonzero(np.diff(self._shards[indices])) + 1
        for part in np.split(indices, shard_starts):
            with self._open(self._shards[part[0]]) as file:
                tokens = file.get_tensor("tokens")
            spans = zip(self._starts[part] + self.prompt_lengths[part], self.answer_lengths[part], strict=True)
            answers = np.concatenate([tokens[start : start + length] for start, length in spans])
            counts += np.bincount(answers, minlength=vocabulary)
        return counts

    def holds(self, prompt: list[int]) -> bool:
        return prompt_hash(prompt) in self._hashes

    def samples_in(self, shards: int) -> int:
        """How many samples the first `shards` hold. Those keep their indices when the folder grows."""
        return int(np.searchsorted(self._shards, shards))

    def split(self, validation: int, test: int = 0, shards: int | None = None) -> Split:
        """At most a tenth each is held out, in whole conversations, and not by any seed. A test set may be empty.

        Only the first `shards` decide what is held out. A later sample of a held-out conversation is in no split.
        """
        candidates = self._conversations[: self.samples_in(shards or self.shards)]
        conversations, turns = np.unique(candidates, return_counts=True)
        free = np.ones(len(conversations), bool)

        def hold_out(samples: int) -> np.ndarray:
            short = np.flatnonzero(free & (turns <= samples))
            taken = short[turns[short].cumsum() <= samples]
            free[taken] = False
            return np.flatnonzero(np.isin(candidates, conversations[taken]))

        tenth = len(candidates) // 10
        validating = hold_out(max(turns.min(), min(validation, tenth)))
        testing = hold_out(min(test, tenth) if free.sum() > 1 else 0)
        training = np.flatnonzero(~np.isin(self._conversations, conversations[~free]))
        return Split(training, validating, testing)
