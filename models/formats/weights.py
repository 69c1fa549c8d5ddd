"""A model's files, in a folder or on the hub: its config, and its tensors one at a time."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url
from torch import Tensor
from transformers.utils import cached_file

from foredraft.models.common.files import open_tensors, read_json
from foredraft.models.errors import ForedraftError, first_line
from foredraft.models.formats.fp8 import FP8, dequantise, scales_shape
from foredraft.models.formats.hashing import file_sha256
from foredraft.models.formats.hub_rows import fetch_rows

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"


class MissingConfigError(ForedraftError):
    pass


class Weights(Mapping[str, Tensor]):
    """Each tensor is mapped from its file afresh, so it takes memory only while it is held.

    `key` is the setting that named the model, for error messages.
    """

    CONFIG = "config.json"

    def __init__(self, name: str, key: str = "checkpoint", drafter: bool = True) -> None:
        self.label, path = f"{key}={name}", Path(name).expanduser()
        mistyped = drafter and path.parent.exists()  # as `runs/quikstart` is: the hub is not asked
        self.on_hub = not path.exists() and not path.is_absolute() and len(path.parts) == 2 and not mistyped
        self.name = str(name) if self.on_hub else str(path.resolve())
        self._file_names: tuple[str, ...] = (SAFETENSORS, PICKLE) if drafter else (SAFETENSORS,)
        self._paths: dict[str, Path | None] = {}
        if not self.on_hub and not path.exists():
            raise ForedraftError(f"{self.label} does not exist")
        config = None if path.is_file() else self.find(self.CONFIG)
        if config is None and self.on_hub:
            raise MissingConfigError(f"{self.label} does not exist here, and was not found on the hub")
        if config is None:
            hint = f"; try {key}={Path(name) / 'drafter'}" if drafter and (path / "drafter").is_dir() else ""
            raise MissingConfigError(f"{self.label} has no config.json{hint}")
        self.folder, self.config = config.parent, read_object(config)

    def __getitem__(self, name: str) -> Tensor:
        """As it is stored."""
        if name in self:
            with self._open(self.files[name]) as file:
                if name in file.keys():  # noqa: SIM118
                    return file[name] if isinstance(file, dict) else file.get_tensor(name)
        raise ForedraftError(f"{self.label} lacks the tensor {name}")

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __bool__(self) -> bool:
        """Without this, a test for None would fetch the files to count their tensors."""
        return True

    def __len__(self) -> int:
        return len(self.files)

    def tensor(self, name: str, shape: Sequence[int] | None = None, dequantised: bool = True) -> Tensor:
        """With its shape checked."""
        tensor = self[name]
        if shape is not None and list(tensor.shape) != list(shape):
            raise ForedraftError(f"{self.label} has {name} of shape {list(tensor.shape)}, not {list(shape)}")
        if tensor.dtype != FP8 or not dequantised:
            return tensor
        block = self.fp8_block
        if not block or tensor.shape[-1] % block[1]:
            raise ForedraftError(f"{self.label} has {name} in FP8, and no weight_block_size that divides its rows")
        scales = self.tensor(f"{name}_scale_inv", scales_shape(tensor.shape, block))
        return dequantise(tensor, scales, block[0])

    def first_rows(self, name: str, count: int) -> Tensor:
        """Of `tensor(name)`. A file on the hub is not downloaded for them."""
        file, rows = self.files[name], None
        if self.on_hub and not (self.folder / file).exists():
            rows = fetch_rows(self.name, self.folder.name, file, name, count)
        if rows is None:
            return self.tensor(name, dequantised=bool(self.fp8_block))[:count]
        if rows.dtype == FP8 and (block := self.fp8_block):
            return dequantise(rows, self.first_rows(f"{name}_scale_inv", count), block[0])
        return rows

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Read into each of `tensors` the one of its name."""
        for name, tensor in tensors.items():
            tensor.copy_(self.tensor(name, tensor.shape, dequantised=tensor.dtype != FP8))

    @property
    def quantisation(self) -> dict[str, Any]:
        text_config = self.config.get("text_config") or {}
        return self.config.get("quantization_config") or text_config.get("quantization_config") or {}

    @property
    def fp8_block(self) -> list[int] | None:
        """The rows and columns that share a scale."""
        scheme = self.quantisation
        return scheme.get("weight_block_size") if scheme.get("quant_method") == "fp8" else None

    @property
    def stored_bytes(self) -> int | None:
        """As far as is known without downloading any tensors."""
        if index := self.find(f"{SAFETENSORS}.index.json"):
            return read_object(index).get("metadata", {}).get("total_size")
        file = self.folder / SAFETENSORS
        return file.stat().st_size if file.exists() else None

    def fetch_all(self) -> None:
        """Download the files of tensors, and refuse a model that lacks one."""
        for name in set(self.files.values()):
            self._path(name)

    def notes(self) -> dict[str, Any]:
        """What Foredraft keeps in the header of its own checkpoints."""
        with self._open(SAFETENSORS) as file:
            return json.loads((file.metadata() or {}).get("foredraft", "{}"))

    def digest(self, names: Iterable[str]) -> str:
        """A hash of the files that hold `names`."""
        digest = hashlib.sha256()
        for name in sorted({self.files[name] for name in names}):
            with self._path(name).open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return digest.hexdigest()[:16]

    @property
    def at_hand(self) -> bool:
        """Whether all files are on this disk. A host that only drafts needs few of its target's."""
        return all((self.folder / name).exists() for name in set(self.files.values()))

    def file_hashes(self) -> list[str]:
        """The SHA-256 of each file of tensors. The hub states those of files that have not been downloaded."""
        with ThreadPoolExecutor() as threads:
            return list(threads.map(self._file_hash, sorted(set(self.files.values()))))

    def _file_hash(self, name: str) -> str:
        if not self.on_hub or (self.folder / name).exists():
            return file_sha256(self._path(name))
        try:
            return str(get_hf_file_metadata(hf_hub_url(self.name, name, revision=self.folder.name)).etag)
        except OSError as error:
            raise ForedraftError(
                f"{self.label} lacks the file {name}, and the hub says: {first_line(error)}"
            ) from error

    @cached_property
    def files(self) -> dict[str, str]:
        """The file that holds each tensor."""
        for name in self._file_names:
            if self.find(name):
                with self._open(name) as file:
                    return dict.fromkeys(file.keys(), name)
            if index := self.find(f"{name}.index.json"):
                files = read_object(index).get("weight_map")
                if not isinstance(files, dict) or any(Path(str(file)).name != file for file in files.values()):
                    raise ForedraftError(f"{index} must map each tensor to a file beside it, under weight_map")
                return files
        raise ForedraftError(f"{self.label} has no {' or '.join(self._file_names)}")

    def find(self, name: str) -> Path | None:
        if name not in self._paths:  # each look asks the hub
            try:
                path = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)
            except (OSError, ValueError) as error:
                cause = first_line(error)
                raise ForedraftError(f"{self.label} does not exist here, and the hub says: {cause}") from error
            self._paths[name] = Path(path) if path else None
        return self._paths[name]

    def _path(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            raise ForedraftError(f"{self.label} lacks the file {name}")
        return path

    def _open(self, name: str) -> AbstractContextManager[Any]:
        path = self._path(name)
        if path.suffix == ".safetensors" or PICKLE not in self._file_names:
            return open_tensors(path, "pt")
        return nullcontext(_unpickle(path))


def _unpickle(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
    except UnpicklingError:
        tensors = None
    except OSError as error:
        raise ForedraftError(f"{path} cannot be read: {first_line(error)}") from error
    except RuntimeError as error:
        raise ForedraftError(f"{path} cannot be read: it is cut off, or not written by torch.save") from error
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise ForedraftError(f"{path} holds something other than named tensors, so it is not loaded")
    return tensors


def read_object(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json(path), dict):
        raise ForedraftError(f"{path} does not hold a JSON object")
    return value
