"""What training and decoding ask of a drafter."""

import importlib
import pkgutil
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from foredraft.models import drafters
from foredraft.models.errors import require_choice
from foredraft.models.layers import Context, Stack
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source


class Step(NamedTuple):
    state: Tensor  # what the next depth takes in place of the target's taps
    hidden: Tensor  # what the head reads


@dataclass(frozen=True)
class Mixture:
    """The weights of `speculator/mixture.py`. The defaults were fitted on the quick start's validation answers."""

    copy: tuple[float, ...] = (-0.3, 1.2, 0.55, -0.45, 0.15, -0.2, -1.3, 0.5)  # one for each feature of a copy
    own: tuple[float, float] = (0.3, 1.1)  # bias and slope on the log-odds of the drafter's own tokens
    long_match: float = 0.9  # the chance that a long match goes on


@dataclass(frozen=True)
class Profile:
    """How a drafter behaves on validation prompts. Copying, fan-out and the automatic settings are built on it."""

    acceptance: float  # chance that the drafter's own token is accepted, given that those before it were
    miss: float  # F guesses at one node miss the bonus token with chance miss * F ** -power
    power: float
    lookup_acceptance: float  # the acceptance of the fast fallback's n-gram drafts
    copying_acceptance: tuple[float, ...] = ()  # of drafts that copy, by position
    mixture: Mixture = Mixture()

    @classmethod
    def read(cls, stored: dict[str, Any]) -> "Profile":
        """From JSON, of this release or an earlier one."""
        mixture = Mixture(**_as_fields(Mixture, stored.get("mixture", {})))
        return replace(cls(**_as_fields(cls, stored)), mixture=mixture)


def _as_fields(kind: type, stored: dict[str, Any]) -> dict[str, Any]:
    known = {field.name: stored[field.name] for field in fields(kind) if field.name in stored}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in known.items()}


# For a drafter that was never validated. Fitting a profile takes the target.
ASSUMED_PROFILE = Profile(acceptance=0.6, miss=0.5, power=0.7, lookup_acceptance=0.2)


class Drafter(nn.Module):
    """A row takes a token and the state of the position before it, and predicts the token after it.

    At depth 0 that state is `read` from the target's taps. Deeper, it is the drafter's own.
    """

    taps: tuple[int, ...]
    embedding: nn.Embedding
    stack: Stack
    head: nn.Linear
    vocabulary: Tensor  # the target's id of each of the head's columns, ascending
    borrowed: tuple[str, ...] = ("embedding.weight",)  # the target's tensors: frozen, and not stored
    profile: Profile | None = None

    def read(self, taps: Tensor) -> Tensor:
        return taps

    def forward(self, tokens: Tensor, state: Tensor, context: Context) -> Step:
        raise NotImplementedError

    def fork(self, tokens: Tensor, state: Tensor) -> Tensor:
        """The state for rows whose token the drafter did not draft: under ssd, a guessed bonus token."""
        return state

    def state_width(self) -> int:
        return 0

    def columns(self) -> Tensor:
        """The head's column of each of the target's tokens, or -1."""
        columns = self.vocabulary.new_full((self.embedding.num_embeddings,), -1)
        columns[self.vocabulary] = torch.arange(len(self.vocabulary), device=columns.device)
        return columns


class TrainableDrafter(Drafter):
    """A drafter of the `drafters` package. It starts with the target's embedding and rows of its head."""

    Settings: ClassVar[type[DrafterSettings]] = DrafterSettings  # a subclass adds keys under `drafter`

    def __init__(self, settings: DrafterSettings, source: Source, vocabulary: Tensor) -> None:
        super().__init__()
        self.settings, self.source = self.Settings(**asdict(settings)), source
        self.taps = self.choose_taps(settings, source.layers)
        self.register_buffer("vocabulary", vocabulary)
        self.embedding = nn.Embedding.from_pretrained(source.embedding())
        self.head = nn.Linear(source.sizes.hidden, len(vocabulary), bias=False, device="meta")
        learns = "head.weight" not in self.borrowed
        rows = source.head()
        if len(vocabulary) < len(rows):  # a whole head stays mapped from its file
            rows = rows[vocabulary]
        self.head.weight = nn.Parameter(rows.to(torch.float32, copy=True) if learns else rows, requires_grad=learns)

    @staticmethod
    def choose_taps(settings: DrafterSettings, layers: int) -> tuple[int, ...]:
        raise NotImplementedError

    def state_width(self) -> int:
        taps = self.stack.norm.weight.new_zeros(1, len(self.taps) * self.source.sizes.hidden)
        return self.read(taps).shape[-1]

    def stored(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.state_dict().items() if name not in self.borrowed}


def drafter_kinds() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(drafters.__path__)]


def drafter_class(kind: str) -> type[TrainableDrafter]:
    require_choice("drafter.kind", kind, *drafter_kinds())
    return importlib.import_module(f"{drafters.__name__}.{kind}").DRAFTER


def drafter_settings(kind: str = DrafterSettings.kind, **values: Any) -> DrafterSettings:
    """Settings of the class that this kind of drafter takes."""
    return drafter_class(kind).Settings(kind=kind, **values)
