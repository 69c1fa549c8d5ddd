"""The target's pass over known texts, run as seldom as can be: its results are kept in memory, and on disk if asked."""

import hashlib
import json
import logging
import shutil
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from foredraft.data.corpus import Corpus
from foredraft.data.states import StateReader, States
from foredraft.inference.verifier import Verifier
from foredraft.models.common.files import atomic
from foredraft.models.errors import ForedraftError, first_line
from foredraft.train.settings import TrainSettings

log = logging.getLogger(__name__)

BATCH_BYTES = 2**28  # of keys and values, so that a smaller target reads more texts in a batch


class Reader(Protocol):
    """What runs the target for training."""

    taps: tuple[int, ...]
    layers: int
    hidden: int
    dtype: torch.dtype
    device: torch.device
    ahead: int  # how many batches it works on while training is busy with an earlier one

    def read(self, texts: Sequence[list[int]]) -> Iterator[States]:
        """The taps and the normed last state of each text. The texts come longest first."""


class LocalReader:
    ahead = 0

    def __init__(self, verifier: Verifier) -> None:
        self.verifier, self.taps, target = verifier, tuple(sorted(verifier.taps)), verifier.target
        self.layers, self.hidden = target.layers, target.sizes.hidden
        self.dtype, self.device = target.dtype, target.device

    def read(self, texts: Sequence[list[int]]) -> Iterator[States]:
        """On a CPU each text runs alone: that is as fast, and its bits do not depend on what else is missing."""
        tokens = 0 if self.device.type == "cpu" else BATCH_BYTES // self.verifier.target.kv_bytes_per_token
        while texts:
            count = max(1, tokens // len(texts[0]))
            batch, texts = texts[:count], texts[count:]
            for last_state, taps in self.verifier.read(batch):
                by_tap = dict(zip(map(str, self.taps), taps.chunk(len(self.taps), -1), strict=True))
                yield by_tap | {str(self.layers + 1): last_state}


class _Asked(NamedTuple):
    keys: list[str]
    known: dict[str, States]
    coming: Iterator[tuple[str, States]]


@dataclass
class _Memory:
    owner: tuple[str, Path] | None = None
    texts: dict[str, States] = field(default_factory=dict)
    used: int = 0

    def claim(self, owner: tuple[str, Path]) -> None:
        """Drops the states of another target or data folder."""
        if owner != self.owner:
            self.owner, self.texts, self.used = owner, {}, 0


_shared: ContextVar[_Memory | None] = ContextVar("shared", default=None)


@contextmanager
def sweep() -> Iterator[None]:
    """In here a run passes the target's states on to the next with the same answers, up to `train.memory_gb`."""
    token = _shared.set(_Memory())
    try:
        yield
    finally:
        _shared.reset(token)


class Features:
    def __init__(
        self,
        reader: Reader,
        identity: dict[str, Any] | None,
        corpus: Corpus,
        settings: TrainSettings,
        revisits: bool,
    ) -> None:
        """`identity` is the target's. `revisits` says whether this run comes back to a text of the `corpus`."""
        self.reader = reader
        self.taps = [str(tap) for tap in sorted(reader.taps)]
        self.last = str(reader.layers + 1)
        self.needed = {self.last, *self.taps}
        self.stored = StateReader(corpus, self.needed)
        target = json.dumps([identity, str(reader.dtype)], sort_keys=True)
        shared = _shared.get() if identity else None
        self.memory = shared or _Memory()
        self.memory.claim(owner=(target, corpus.folder.resolve()))
        self.max_bytes = settings.memory_gb * 1e9 if revisits or shared else 0
        subfolder = _digest(f"{target} {self.taps}".encode())
        self.folder = Path(settings.cache).expanduser() / subfolder if settings.cache and identity else None

    def __call__(self, texts: Sequence[list[int]]) -> list[tuple[Tensor, Tensor]]:
        """For each text, the normed last state and the taps at every position."""
        return self._collect(self._ask(texts))

    def stream(self, batches: Iterable[Sequence[list[int]]]) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """The same for one batch after another, with the reader kept ahead."""
        asked = deque[_Asked]()
        for texts in batches:
            asked.append(self._ask(texts))
            if len(asked) > self.reader.ahead:
                yield self._collect(asked.popleft())
        while asked:
            yield self._collect(asked.popleft())

    def _ask(self, texts: Sequence[list[int]]) -> _Asked:
        keys = [_key(text) for text in texts]
        known: dict[str, States] = {}
        missing: dict[str, list[int]] = {}
        for key, text in zip(keys, texts, strict=True):
            if states := self._find(key, text):
                known[key] = states
            else:
                missing[key] = text
        longest_first = sorted(missing, key=lambda key: -len(missing[key]))
        coming = self.reader.read([missing[key] for key in longest_first])
        return _Asked(keys, known, zip(longest_first, coming, strict=True))

    def _collect(self, asked: _Asked) -> list[tuple[Tensor, Tensor]]:
        for key, states in asked.coming:
            asked.known[key] = states
            self._keep(key, states)
        return [self._on_device(asked.known[key]) for key in asked.keys]

    def _on_device(self, states: States) -> tuple[Tensor, Tensor]:
        moved = {tap: states[tap].to(self.reader.device, self.reader.dtype) for tap in self.needed}
        return moved[self.last], torch.cat([moved[tap] for tap in self.taps], -1)

    def make_room(self, texts: Iterable[list[int]]) -> None:
        """Say what the cache on disk takes for these texts, before any of it is written."""
        if self.folder is None:
            return
        token_bytes = len(self.needed) * self.reader.hidden * self.reader.dtype.itemsize
        total = needed = 0
        for text in (text for text in texts if text not in self.stored):
            size = -(-(len(text) * token_bytes + 512) // 4096) * 4096  # with its header, in whole blocks
            total += size
            if not self._path(_key(text)).exists():
                needed += size
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self.folder).free
        log.info(
            "The cache in %s takes %.2f GB, of which %.2f are to be written", self.folder, total / 1e9, needed / 1e9
        )
        if needed > 0.9 * free:
            raise ForedraftError(
                f"train.cache={self.folder.parent} needs {needed / 1e9:.2f} GB more, which is over nine tenths of "
                f"the {free / 1e9:.2f} GB free: choose another disk, or set train.cache=null"
            )

    def _find(self, key: str, text: list[int]) -> States | None:
        if text in self.stored:
            with suppress(ForedraftError):  # the run that they belong to may have finished, and deleted them
                return self.stored[text]
        states = self.memory.texts.get(key, {})
        if states.keys() >= self.needed:
            return states
        if self.folder:
            with suppress(OSError, SafetensorError):  # what is absent or damaged is made again
                return load_file(self._path(key))
        return None

    def _keep(self, key: str, states: States) -> None:
        kept = self.memory.texts.get(key, {})
        size = sum(state.nbytes for tap, state in states.items() if tap not in kept)
        fits = self.memory.used + size <= self.max_bytes
        if fits or self.folder:
            states = {tap: state.contiguous().to("cpu", copy=state.is_cpu) for tap, state in states.items()}
        if fits:
            self.memory.texts[key] = states | kept
            self.memory.used += size
        if self.folder and states[self.last].isfinite().all():  # a transient NaN must not be stored
            path = self._path(key)
            with self._writing(), FileLock(path.with_name(".lock")), atomic(path) as partial:
                save_file(states, partial)

    def _path(self, key: str) -> Path:
        assert self.folder
        return self.folder / key[:2] / f"{key}.safetensors"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, SafetensorError) as error:
            raise ForedraftError(f"train.cache: {self.folder} cannot be written: {first_line(error)}") from error


def _key(text: list[int]) -> str:
    return _digest(np.array(text, np.int32).tobytes())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]
