"""A drafter on disk. Ours is `config.json`, and `model.safetensors` with all that training changes."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.initialization import no_init_weights

from foredraft.models.common.files import atomic, write_json
from foredraft.models.drafter import Drafter, Profile, TrainableDrafter, drafter_class, drafter_settings
from foredraft.models.errors import ForedraftError, unusable_config
from foredraft.models.formats.layouts import LAYOUTS
from foredraft.models.formats.layouts.layout import Layout, Manifest
from foredraft.models.formats.lineage import describe_target, lineage, related, same_weights
from foredraft.models.formats.weights import Weights
from foredraft.models.language_model import LanguageModel, check_can_draft
from foredraft.models.native import load_language_model
from foredraft.models.source import Source

FORMAT_VERSION = 1
# For keys that came after a checkpoint was written: the values that it was trained with, where defaults differ.
EARLIER_DEFAULTS = {"mtp": {"blank_first": False}}


def save_drafter(drafter: TrainableDrafter, folder: Path, recipe: dict[str, Any], figures: dict[str, Any]) -> None:
    """What changes between two saves of a run is all in the weights' file, so one rename makes a save."""
    config = {
        "foredraft_format": FORMAT_VERSION,
        "target": describe_target(drafter.source),
        "drafter": asdict(drafter.settings),
        "recipe": recipe,
    }
    notes = {"profile": drafter.profile and asdict(drafter.profile), "figures": figures}
    tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in drafter.stored().items()}
    write_json(folder / "config.json", config)
    with atomic(folder / "model.safetensors") as partial:
        save_file(tensors, partial, {"foredraft": json.dumps(notes)})


class OwnLayout(Layout):
    def recognises(self, config: dict[str, Any]) -> bool:
        return "foredraft_format" in config

    def read(self, weights: Weights, target: Source) -> Manifest:
        stored = weights.config["drafter"]
        settings = drafter_settings(**EARLIER_DEFAULTS.get(stored["kind"], {}) | stored)
        return Manifest(settings, weights["vocabulary"].clone(), "foredraft", set(weights))

    def tensors(self, drafter: TrainableDrafter, format: str) -> dict[str, Tensor]:
        return drafter.stored()


class Checkpoint:
    """A stored drafter, in our format or another's, with its target: checked, but not yet loaded.

    `key` is the setting that named it.
    """

    def __init__(self, name: str, target: str | None = None, key: str = "checkpoint") -> None:
        self.weights = weights = Weights(name, key)
        self.folder, self.label, self.config = weights.folder, weights.label, weights.config
        if (layout := _layout(self.config)) is None:
            raise ForedraftError(
                f"{self.label} is in no known format: neither a Foredraft checkpoint, nor EAGLE-3, DFlash or DSpark "
                "(plain, SpecForge or speculators), nor a model with MTP weights, nor Medusa as vLLM takes it"
            )
        if (version := self.config.get("foredraft_format", FORMAT_VERSION)) != FORMAT_VERSION:
            raise ForedraftError(f"{self.label} has format version {version}: upgrade Foredraft to read it")
        self.layout = layout
        is_ours = isinstance(layout, OwnLayout)
        with unusable_config(self.label):
            origin = self.config if is_ours else self.config.get("foredraft", {})  # our exports name their target
            self.recipe: dict[str, Any] = origin.get("recipe", {})
            self.made_for: dict[str, Any] | None = origin.get("target")
            self.target = self._open_target(target)
            self.manifest = layout.read(weights, self.target)
            self.settings = self.manifest.settings
            self.kind = drafter_class(self.settings.kind)
            self._check_sizes()
            self.taps = self.kind.choose_taps(self.settings, self.target.layers)
            notes = weights.notes() if is_ours else {}
            self.profile = Profile.read(notes["profile"]) if notes.get("profile") else None
            self.figures: dict[str, Any] = notes.get("figures", {})
            self._blank()

    @cached_property
    def digest(self) -> str:
        return self.weights.digest(self.manifest.names)

    @property
    def target_changed(self) -> bool:
        """Whether the user has named other weights than those that the drafter was made for."""
        return self.made_for is not None and not same_weights(self.target, self.made_for)

    def remember_target(self) -> None:
        """Write down where the target is now, if it has moved."""
        if self.made_for and self.made_for["name"] != self.target.name and not self.target_changed:
            moved = self.made_for | {"name": self.target.name}
            write_json(self.folder / "config.json", self.config | {"target": moved})

    def read(self, dtype: torch.dtype | None = torch.float32) -> TrainableDrafter:
        """The drafter on the CPU. With a `dtype` of None, matrices and vectors each keep the type that they have."""
        drafter = self._blank()
        vector_dtype = dtype or self._stored_dtype(matrices=False)
        matrix_dtype = dtype or self._stored_dtype(matrices=True)
        for name, tensor in drafter.named_parameters():
            if name not in drafter.borrowed:  # zeros, if the layout has no place for it
                tensor.data = torch.zeros(tensor.shape, dtype=matrix_dtype if tensor.ndim > 1 else vector_dtype)
        with torch.no_grad():
            self.layout.fill(drafter, self.manifest, self.weights)
        drafter.profile = self.profile
        return drafter

    def load(self, dtype: torch.dtype, device: torch.device) -> Drafter:
        return self.read(dtype).to(device, dtype).requires_grad_(False).eval()

    def _stored_dtype(self, matrices: bool) -> torch.dtype:
        tensors = (self.weights[name] for name in self.manifest.names)
        types = {each.dtype for each in tensors if each.is_floating_point() and (each.ndim > 1) == matrices}
        return types.pop() if len(types) == 1 else torch.float32

    def _open_target(self, name: str | None) -> Source:
        made_for = self.made_for
        if made_for is None:
            name = name or self.layout.named_target(self.weights)
            if name is None:
                raise ForedraftError(f"{self.label} does not name its target: set target.name")
            return Source(name)
        if name is None:
            target = self._original_target(made_for)
        elif not related(target := Source(name), made_for):
            raise ForedraftError(
                f"{self.label} was made for another target: {made_for['name']}. "
                f"target.name={name} is neither that model nor a fine-tune of it"
            )
        target.template = dict(made_for["template"])
        return target

    def _original_target(self, made_for: dict[str, Any]) -> Source:
        name = made_for["name"]
        if Path(name).is_absolute() and not Path(name).exists():
            raise ForedraftError(f"the target of {self.label} is no longer at {name}: set target.name to its new place")
        target = Source(name)
        if not same_weights(target, made_for):
            raise ForedraftError(
                f"{self.label} was made for another target: the weights in {name} have changed since. "
                f"To use it with today's, set target.name={name}"
            )
        return target

    def _check_sizes(self) -> None:
        """Refuse sizes that the drafter cannot even be built with."""
        ids, taps, target = self.manifest.vocabulary, self.settings.taps, self.target
        in_range = ids.ndim == 1 and ids[0] >= 0 and ids[-1] < target.sizes.vocabulary
        if not (in_range and ids.diff().min() > 0):
            raise ForedraftError(f"{self.label} has a draft vocabulary that is not the target's ids in ascending order")
        if taps and taps[-1] > target.layers:
            raise ForedraftError(
                f"{self.label} was made for another target: its taps are {taps}, "
                f"and target.name={target.name} has {target.layers} layers"
            )
        if self.settings.layers > len(self.weights):
            raise ForedraftError(f"{self.label} has too few tensors for {self.settings.layers} layers")

    def _blank(self) -> TrainableDrafter:
        """A drafter whose tensors are those of the files, in name and shape. Left unfilled, they take no memory."""
        with no_init_weights():
            drafter = self.kind(self.settings, self.target, self.manifest.vocabulary)
        stored = {name: self.weights[name] for name in self.manifest.names}
        check_tensors(stored, self.layout.expected(drafter, self.manifest), self.label)
        return drafter


def _layout(config: dict[str, Any]) -> Layout | None:
    return next((layout for layout in (OwnLayout(), *LAYOUTS.values()) if layout.recognises(config)), None)


class LanguageModelCheckpoint:
    """A plain language model, named where a checkpoint is expected."""

    taps: tuple[int, ...] = ()
    profile: Profile | None = None

    def __init__(self, name: str, target: str) -> None:
        self.source, self.target = Source(name, "checkpoint"), Source(target)
        check_can_draft(self.source, self.target)

    @property
    def digest(self) -> str:
        return self.source.digest

    def load(self, dtype: torch.dtype, device: torch.device) -> Drafter:
        return LanguageModel(load_language_model(self.source, dtype, device), self.target)


def open_checkpoint(name: str, target: str | None = None) -> Checkpoint | LanguageModelCheckpoint:
    weights = Weights(name)
    config = weights.config
    if (layout := _layout(config)) is None:
        language_model = "model_type" in config and "eagle" not in str(config.get("architectures")).lower()
    else:  # a whole model drafts with its MTP weights for itself and its fine-tunes, and for others as it is
        whole_model = layout is LAYOUTS["mtp"] and "model.norm.weight" in weights
        language_model = whole_model and not related(Source(target or name), lineage(Source(name, "checkpoint")))
    if not language_model:
        return Checkpoint(name, target)
    if target is None:
        raise ForedraftError(f"checkpoint={name} is a language model: to draft with it, set target.name")
    return LanguageModelCheckpoint(name, target)


def check_tensors(stored: Mapping[str, Tensor], expected: Mapping[str, Tensor], label: str) -> None:
    for name in sorted(stored.keys() | expected.keys()):
        if name not in stored:
            raise ForedraftError(f"{label} lacks the tensor {name}")
        if name not in expected:
            raise ForedraftError(f"{label} has the unknown tensor {name}")
        if stored[name].shape != expected[name].shape:
            shape, wanted = list(stored[name].shape), list(expected[name].shape)
            raise ForedraftError(f"{label} has {name} of shape {shape}, not {wanted}")
