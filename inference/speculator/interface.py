"""What the loop and the engine ask of a speculator, whether it runs in line, in a process or behind a socket."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from foredraft.inference.messages import Draft, Span, Verdict
from foredraft.inference.settings import DecodeSettings
from foredraft.models.drafter import Profile

ProfileSource = Callable[[], Profile]  # called only where a profile is needed, since it may have to fit one
DrafterSpec = tuple[tuple[int, ...], Tensor | None]  # its taps and its vocabulary, as `Verifier.configure` takes them


class Speculator(Protocol):
    """A run is `prepare`, `begin`, one `propose` a round, and `end`."""

    spans: list[Span]  # the work done since the loop last emptied this list

    @property
    def lost(self) -> int:
        """How often it has answered with `NO_DRAFT`, because its process or its service had failed."""

    def prepare(self, settings: DecodeSettings, profile: ProfileSource | None = None) -> DrafterSpec:
        """Wait until the drafter is ready. Without a `profile` it keeps its own."""

    def begin(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None) -> None:
        """Make room for `rows` requests of `slots` tokens. From `fast_from` requests on, misses take the fast path."""

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        """The next draft for each request in the batch. A request without a verdict has left."""

    def end(self) -> None:
        """Forget all requests."""

    def close(self) -> None:
        """Stop its process, or close its socket."""


class SpeculatorWrapper:
    """Passes every call on. A subclass overrides `propose`."""

    def __init__(self, inner: Speculator) -> None:
        self.inner = inner
        self.spans = inner.spans

    @property
    def lost(self) -> int:
        return self.inner.lost

    def prepare(self, settings: DecodeSettings, profile: ProfileSource | None = None) -> DrafterSpec:
        return self.inner.prepare(settings, profile)

    def begin(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None) -> None:
        self.inner.begin(settings, rows, slots, fast_from)

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        return self.inner.propose(verdicts)

    def end(self) -> None:
        self.inner.end()

    def close(self) -> None:
        self.inner.close()
