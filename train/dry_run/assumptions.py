"""What a dry run assumes in place of weights, data and hardware. Its settings are under the key `assume`."""

import os
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from foredraft.data.corpus import Corpus
from foredraft.data.dataset import stored_folder
from foredraft.data.prompts.mixing import OWN_PROMPTS, read_part
from foredraft.data.settings import DataSettings, Part
from foredraft.models.common.files import read_json
from foredraft.models.common.hardware import free_memory, local_ranks, pick_device
from foredraft.models.errors import require, require_at_least
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source

MOST_COUNTED = 100_000  # rows of a file; also what a data set on the hub is taken to have
PROMPT_TOKENS = {"self-written": 80, "given": 256}
DEVICE_GB = 80.0


@dataclass
class AssumeSettings:
    machines: int = 1
    ranks: int | None = None  # on each machine; null: as launched
    devices: int | None = None  # accelerators in each machine; null: those of this one
    device_gb: float | None = None  # null: what this machine's first has free, or else 80
    prompts: int | None = None  # null: as `data` says
    prompt_tokens: int | None = None  # their mean length

    def __post_init__(self) -> None:
        require_at_least(1, "assume", machines=self.machines, ranks=self.ranks, device_gb=self.device_gb)
        require_at_least(1, "assume", prompts=self.prompts, prompt_tokens=self.prompt_tokens)
        require_at_least(0, "assume", devices=self.devices)


class Weightless(Source):
    """A target of which only the config and the tokenizer are read. Its tensors are on the meta device."""

    @property
    def files(self) -> dict[str, str]:
        return super().files if self.weights.find("model.safetensors.index.json") else {}

    @cached_property
    def tied(self) -> bool:
        return self.skeleton.get_output_embeddings().weight is self.skeleton.get_input_embeddings().weight

    def embedding(self) -> Tensor:
        return torch.empty(self.sizes.vocabulary, self.sizes.hidden, dtype=self.stored_dtype, device="meta")

    def head(self) -> Tensor:
        return self.embedding()

    @property
    def stored_dtype(self) -> torch.dtype:
        return self.config.dtype or self.full_config.dtype or torch.bfloat16


class Machines(NamedTuple):
    number: int
    ranks: int  # on each, as are the rest
    devices: int
    device_bytes: float
    host_bytes: float | None  # known only if the machine is this one

    @classmethod
    def assumed(cls, assume: AssumeSettings, target: TargetSettings) -> "Machines":
        here = pick_device(target.device if assume.devices is None else None, "target.device")
        present = 0 if here.type == "cpu" else torch.accelerator.device_count()
        ranks = assume.ranks or local_ranks()
        devices = present if assume.devices is None else assume.devices
        require(not 0 < devices < ranks, "assume.ranks", ranks, f"at most the {devices} devices of a machine")
        size = 1e9 * (assume.device_gb or DEVICE_GB) if assume.device_gb or not present else free_memory(here)
        launched = int(os.environ.get("WORLD_SIZE", 1)) // local_ranks()
        host = psutil.virtual_memory().total if assume.devices is None else None
        return cls(max(assume.machines, launched), ranks, devices, size, host)


class Texts(NamedTuple):
    number: int
    prompt: float  # mean tokens, as is the next
    answer: float
    origin: str
    written: bool = False  # whether the data stage has finished

    @classmethod
    def assumed(cls, assume: AssumeSettings, data: DataSettings, folder: Path) -> "Texts":
        if (folder / "summary.json").exists():
            return cls._stored(data, folder)
        number = assume.prompts or _count_rows(data)
        self_written = all(part.path is None for part in data.parts.values())
        prompt = assume.prompt_tokens or PROMPT_TOKENS["self-written" if self_written else "given"]
        guessed = not (assume.prompts or data.limit) and number >= MOST_COUNTED
        origin = f"assumed{', and not counted to the end' * guessed}: see assume.prompts and assume.prompt_tokens"
        return cls(number, prompt, data.new_tokens, origin)

    @classmethod
    def _stored(cls, data: DataSettings, folder: Path) -> "Texts":
        """A folder that is to grow gives only the lengths."""
        corpus, summary = Corpus.open(folder), read_json(folder / "summary.json")
        prompt, answer = corpus.prompt_lengths.mean(), corpus.answer_lengths.mean()
        rows_read = summary["kept"] + sum(summary["dropped"].values())
        if (data.limit or 0) > rows_read and not stored_folder(data) and (rows := _count_rows(data)) > rows_read:
            return cls(rows, prompt, answer, f"as long as those in {folder}")
        return cls(len(corpus), prompt, answer, f"as in {folder}", written=True)

    @property
    def length(self) -> float:
        return self.prompt + self.answer


def _count_rows(data: DataSettings) -> int:
    rows = sum(_count(key, part, data.limit) for key, part in data.parts.items())
    return min(rows, data.limit or rows)


def _count(key: str, part: Part, limit: int | None) -> int:
    """Nothing is fetched."""
    if part.path is None:
        return limit or OWN_PROMPTS
    rows = read_part(key, part, Counter())
    if Path(part.path).expanduser().exists():
        counted = sum(1 for _ in islice(rows, min(limit or MOST_COUNTED, MOST_COUNTED)))
        if counted < MOST_COUNTED:
            return counted
    return limit or MOST_COUNTED
