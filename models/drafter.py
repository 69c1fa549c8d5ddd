"""What training and decoding ask of a drafter."""

import importlib
import pkgutil
import re
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from foredraft.models import drafters
from foredraft.models.common.plugins import TARGET, locate
from foredraft.models.errors import ForedraftError, require, require_choice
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
    long_match: float = 0.9  # the probability that a long match goes on


@dataclass(frozen=True)
class Profile:
    """How a drafter behaves on validation prompts. Copying, fan-out and the automatic settings are built on it."""

    acceptance: float  # probability that the drafter's own token is accepted, given that those before it were
    miss: float  # F guesses at one node miss the bonus token with probability miss * F ** -power
    power: float
    lookup_acceptance: float  # the acceptance of the fast fallback's n-gram drafts
    copying_acceptance: tuple[float, ...] = ()  # of drafts that copy, by position
    mixture: Mixture = Mixture()
    staleness: float = 0.0  # block drafters only: the share of that acceptance which a hit's draft loses,
    blindness: float = 0.0  # and the share of the rest that a blind block loses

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
    A `BlockDrafter` has no such rows, and has methods of its own in place of `forward`.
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

    def tables(self) -> list[Tensor]:
        """The matrices with a row for each token, which Muon does not suit."""
        return [self.head.weight]

    def columns(self) -> Tensor:
        """The head's column of each of the target's tokens, or -1."""
        columns = self.vocabulary.new_full((self.embedding.num_embeddings,), -1)
        columns[self.vocabulary] = torch.arange(len(self.vocabulary), device=columns.device)
        return columns


class TrainableDrafter(Drafter):
    """The base of our drafters and of a user's. It starts with the target's embedding and rows of its head."""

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
        if learns:
            rows = rows.to(torch.float32, copy=True)
        self.head.weight = nn.Parameter(rows, requires_grad=learns)

    @staticmethod
    def choose_taps(settings: DrafterSettings, layers: int) -> tuple[int, ...]:
        raise NotImplementedError

    def state_width(self) -> int:
        taps = self.stack.norm.weight.new_zeros(1, len(self.taps) * self.source.sizes.hidden)
        return self.read(taps).shape[-1]

    def stored(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.state_dict().items() if name not in self.borrowed}


# The dotted name of each kind's class, for the user's own. Only settings and calls add to it, never a checkpoint.
_NAMED: dict[str, str] = {}


def drafter_kinds() -> list[str]:
    """The built-in ones."""
    return [module.name for module in pkgutil.iter_modules(drafters.__path__)]


def drafter_class(kind: str) -> type[TrainableDrafter]:
    if kind in _NAMED:
        return locate(_NAMED[kind], f"drafter.{TARGET}")
    require_choice("drafter.kind", kind, *drafter_kinds(), *_NAMED)
    return importlib.import_module(f"{drafters.__name__}.{kind}").DRAFTER


def register_drafter(drafter: type[TrainableDrafter] | str, key: str = f"drafter.{TARGET}") -> str:
    """Let this process train a class, given as itself or by its dotted name, and open its checkpoints.

    Returns its kind, which is its name in lower case. `key` is the setting that named it.
    """
    name = drafter if isinstance(drafter, str) else _dotted_name(drafter)
    model = locate(name, key)  # a class too must be found by its name, as ssd's worker process will find it
    is_drafter = isinstance(model, type) and issubclass(model, TrainableDrafter)
    require(is_drafter, key, name, "a subclass of foredraft.models.drafter.TrainableDrafter")
    kind = model.__name__.lower()
    if kind not in _NAMED and kind not in drafter_kinds():
        _NAMED[kind] = _dotted_name(model)
    elif (holder := drafter_class(kind)) is not model:
        raise ForedraftError(f"{key}={name} has the same name as {_dotted_name(holder)}: rename the class")
    return kind


def _dotted_name(model: type) -> str:
    return f"{model.__module__}.{model.__qualname__}"


def named_drafters() -> dict[str, str]:
    """Those that the user has named in this process, for `register_drafters` in another."""
    return dict(_NAMED)


def register_drafters(named: dict[str, str]) -> None:
    """Each is imported only when a checkpoint of its kind is opened."""
    _NAMED.update(named)


def drafter_settings(kind: str | type[TrainableDrafter] = DrafterSettings.kind, **values: Any) -> DrafterSettings:
    """Settings of the class that this kind of drafter takes. A user's class may stand for its kind.

    The values may come from a checkpoint, so a `_target_` among them is never imported.
    """
    if isinstance(kind, type):
        kind = register_drafter(kind)
    stored_name = values.pop(TARGET, None)
    if kind not in _NAMED and kind not in drafter_kinds() and re.fullmatch(r"[\w.]+", stored_name or ""):
        raise ForedraftError(
            f"the drafter needs the class {stored_name}, which is imported only if you name it: "
            f"add 'drafter_classes=[{stored_name}]', or in Python call register_drafter(\"{stored_name}\")"
        )
    return drafter_class(kind).Settings(kind=kind, _target_=_NAMED.get(kind), **values)
