"""The verifier's handle on a speculator that runs in a process of its own."""

import logging
import sys
from dataclasses import asdict
from typing import Any

from torch import Tensor

from foredraft.inference.messages import NO_DRAFT, Draft, Span, Verdict
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.interface import DrafterSpec, ProfileSource
from foredraft.inference.transport.child import Child
from foredraft.models.drafter import named_drafters
from foredraft.models.errors import ForedraftError

log = logging.getLogger(__name__)

INTERRUPTED = "was interrupted"
START_TIMEOUT = 1800.0  # loading, and perhaps compiling
SECONDS_A_PROMPT_TOKEN = 0.005  # added to the timeout, because a long prompt is slow without hanging


class ProcessSpeculator:
    """The worker starts loading at once, while the caller loads the target. `prepare` waits for it."""

    def __init__(self, **setup: Any) -> None:
        """`setup` holds the arguments of `worker.serve`."""
        self.setup = setup
        self.worker = Worker(setup)
        self.spec: DrafterSpec | None = None
        self.profile: dict[str, Any] | None = None
        self.timeout = START_TIMEOUT
        self.spans: list[Span] = []
        self.lost = 0

    def prepare(self, settings: DecodeSettings, profile: ProfileSource | None = None) -> DrafterSpec:
        if self.worker.failure == INTERRUPTED:
            self.worker.stop()
            self.worker, self.spec = Worker(self.setup), None
        if profile:
            self.profile = asdict(profile())
        if self.spec is None:
            reply: tuple[list[int], Tensor] | None = self.worker.exchange(None, START_TIMEOUT)
            self.spec = (tuple(reply[0]), reply[1]) if reply else ((), None)
        return self.spec

    def begin(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None) -> None:
        self.timeout = settings.timeout
        self.worker.exchange(["begin", asdict(settings), self.profile, rows, slots, fast_from], self.timeout)

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        tokens = sum(len(verdict.tokens) for verdict in verdicts)
        reply = self.worker.exchange(["propose", verdicts], self.timeout + SECONDS_A_PROMPT_TOKEN * tokens)
        if reply is None:
            if not self.lost:
                log.warning("The drafter's process %s. Going on without it, at the speed of ar.", self.worker.failure)
            self.lost += len(verdicts)
            return [NO_DRAFT] * len(verdicts)
        drafts, spans = reply
        self.spans += [Span(*span) for span in spans]
        return [Draft(*draft) for draft in drafts]

    def end(self) -> None:
        self.worker.exchange(["end"], self.timeout)

    def close(self) -> None:
        self.worker.stop()


class Worker(Child):
    """A process that runs `worker.py`, and the channel to it."""

    def __init__(self, setup: dict[str, Any]) -> None:
        super().__init__("foredraft.inference.transport.worker")
        self.failure: str | None = None  # completes "The drafter's process ..."
        self.channel.send([[str(folder) for folder in sys.path], named_drafters(), setup])

    def exchange(self, message: Any, timeout: float) -> Any:
        """Send the message, unless it is None, and return the reply. After a failure that is always None."""
        if not self.stop.alive:
            self.failure = self.failure or "was closed"
        if self.failure:
            return None
        self.failure = INTERRUPTED  # stays if Ctrl-C leaves a reply unread, which would put us out of step
        try:
            if message is not None:
                self.channel.send(message)
            reply = self.channel.receive(timeout, spin=0.01)
        except OSError as error:
            self.failure = f"gave no answer in {timeout:g} s" if isinstance(error, TimeoutError) else "died"
            self.stop()
            return None
        self.failure = None
        if isinstance(reply, dict):
            raise ForedraftError(reply["refused"])
        return reply
