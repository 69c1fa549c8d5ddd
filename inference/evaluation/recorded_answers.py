"""The replay core of `compare`, `eval.sweep` and the projection for other runtimes."""

from collections.abc import Sequence

from foredraft.inference.engine import Engine
from foredraft.inference.messages import Answer
from foredraft.inference.replay import OracleSpeculator, Recording, replay
from foredraft.inference.settings import DecodeSettings


class RecordedAnswers:
    """The target reads them once. Any drafter with the same taps then replays them without it, at any settings."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        self.answers = answers
        self._taps: tuple[int, ...] | None = None
        self._recordings: list[Recording] = []

    def replay(self, engine: Engine, settings: DecodeSettings, force_hits: bool = False) -> list[Answer]:
        """With the engine's drafter. `force_hits` makes every round of ssd a hit."""
        drafter = engine.inline.drafter
        if self._taps != drafter.taps:
            self._recordings = [_record_on_host(engine, answer) for answer in self.answers]
            self._taps = drafter.taps
        speculator = OracleSpeculator(drafter) if force_hits else engine.inline
        return replay(self._recordings, speculator, settings)


def _record_on_host(engine: Engine, answer: Answer) -> Recording:
    (recording,) = engine.record([answer])
    return recording._replace(taps=recording.taps.cpu())
