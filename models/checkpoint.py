"""A drafter on disk: `config.json`, and `model.safetensors` with all that training changes."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from foredraft.models.drafter import Drafter, Profile, TrainableDrafter, drafter_class
from foredraft.models.errors import ForedraftError, first_line
from foredraft.models.files import atomic, read_json, write_json
from foredraft.models.language_model import LanguageModel, check_same_tokens
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source
from foredraft.models.target import load_target

FORMAT_VERSION = 1


def save_drafter(drafter: TrainableDrafter, folder: Path, recipe: dict[str, Any], figures: dict[str, Any]) -> None:
    """What changes between two saves of a run is all in the weights' file, so one rename makes a save."""
    config = {
        "foredraft_format": FORMAT_VERSION,
        "target": {key: getattr(drafter.source, key) for key in ("name", "fingerprint", "template")},
        "drafter": asdict(drafter.settings),
        "recipe": recipe,
    }
    notes = {"profile": drafter.profile and asdict(drafter.profile), "figures": figures}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in drafter.stored().items()}
    write_json(folder / "config.json", config)
    with atomic(folder / "model.safetensors") as partial:
        save_file(tensors, partial, {"foredraft": json.dumps(notes)})


class Checkpoint:
    """A stored drafter with its target, checked but not yet loaded. `key` is the setting that named it."""

    def __init__(self, name: str, target: str | None = None, key: str = "checkpoint") -> None:
        self.folder = Path(name).expanduser().resolve()
        self.label = f"{key}={name}"
        config = self.folder / "config.json"
        if not config.exists():
            hint = f"; try {key}={Path(name) / 'drafter'}" if (self.folder / "drafter").is_dir() else ""
            problem = "has no config.json" if self.folder.exists() else "does not exist"
            raise ForedraftError(f"{self.label} {problem}{hint}")
        self.config = read_json(config)
        self._check_format()
        made_for = self.config["target"]
        self.target = Source(target or made_for["name"])
        if self.target.fingerprint != made_for["fingerprint"]:
            raise ForedraftError(
                f"{self.label} was made for another target: {made_for['name']}, "
                f"whose weights were not those of target.name={self.target.name}"
            )
        self.target.template = dict(made_for["template"])
        self.settings = DrafterSettings(**self.config["drafter"])
        self.kind = drafter_class(self.settings.kind)
        self.taps = self.kind.choose_taps(self.settings, self.target.layers)
        with self._weights() as file:
            notes = json.loads((file.metadata() or {}).get("foredraft", "{}"))
        self.profile = Profile(**notes["profile"]) if notes.get("profile") else None
        self.figures: dict[str, Any] = notes.get("figures", {})

    @cached_property
    def digest(self) -> str:
        with (self.folder / "model.safetensors").open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def _check_format(self) -> None:
        version = self.config.get("foredraft_format") if isinstance(self.config, dict) else None
        if version is None:
            raise ForedraftError(f"{self.label} is not a Foredraft checkpoint")
        if version != FORMAT_VERSION:
            raise ForedraftError(f"{self.label} has format version {version}: upgrade Foredraft to read it")

    @contextmanager
    def _weights(self) -> Iterator[Any]:
        path = self.folder / "model.safetensors"
        try:
            with safe_open(path, "pt") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise ForedraftError(f"{path} cannot be read: {first_line(error)}") from error

    def read(self) -> TrainableDrafter:
        """The drafter as it was trained: on the CPU, in float32."""
        with self._weights() as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if "vocabulary" not in tensors:
            raise ForedraftError(f"{self.label} lacks the tensor vocabulary")
        drafter = self.kind(self.settings, self.target, tensors["vocabulary"].clone())
        check_tensors(tensors, drafter.stored(), self.label)
        drafter.load_state_dict(tensors, strict=False)
        drafter.profile = self.profile
        return drafter

    def load(self, dtype: torch.dtype, device: torch.device) -> Drafter:
        return self.read().to(device, dtype).requires_grad_(False).eval()


class LanguageModelCheckpoint:
    """A plain language model, named where a checkpoint is expected."""

    taps: tuple[int, ...] = ()
    profile: Profile | None = None

    def __init__(self, name: str, target: str) -> None:
        self.source, self.target = Source(name, "checkpoint"), Source(target)
        check_same_tokens(self.source, self.target)
        self.digest = self.source.fingerprint

    def load(self, dtype: torch.dtype, device: torch.device) -> Drafter:
        return LanguageModel(load_target(self.source, dtype, device), self.target)


def open_checkpoint(name: str, target: str | None = None) -> Checkpoint | LanguageModelCheckpoint:
    folder = Path(name).expanduser()
    if (folder / "config.json").exists():
        config = read_json(folder / "config.json")
        language_model = "model_type" in config and "draft_vocab_size" not in config
        if language_model and target is None:
            raise ForedraftError(f"checkpoint={name} is a language model: to draft with it, set target.name")
    else:
        language_model = not folder.exists() and not folder.parent.exists() and not folder.is_absolute()
    return LanguageModelCheckpoint(name, target) if language_model and target else Checkpoint(name, target)


def check_tensors(found: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], label: str) -> None:
    for name in sorted(found.keys() | expected.keys()):
        if name not in found:
            raise ForedraftError(f"{label} lacks the tensor {name}")
        if name not in expected:
            raise ForedraftError(f"{label} has the unknown tensor {name}")
        if found[name].shape != expected[name].shape:
            shape, wanted = list(found[name].shape), list(expected[name].shape)
            raise ForedraftError(f"{label} has {name} of shape {shape}, not {wanted}")
