"""The verifier's handle on a speculator that runs in a process of its own."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from foredraft.inference.messages import NO_DRAFT, Draft, Span, Verdict
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.interface import DrafterSpec, ProfileSource
from foredraft.inference.transport.child import Child
from foredraft.inference.transport.handles import by_handle
from foredraft.inference.transport.shared_memory import Channel
from foredraft.inference.transport.tap_buffer import TapWriter, can_map
from foredraft.models.drafter import named_drafters
from foredraft.models.errors import ForedraftError

log = logging.getLogger(__name__)

INTERRUPTED = "was interrupted"
START_TIMEOUT = 1800.0  # loading, and perhaps compiling
SECONDS_A_PROMPT_TOKEN = 0.005  # added to the timeout, because a long prompt is slow without hanging
FIRST_PAUSE, LONGEST_PAUSE = 2.0, 120.0  # from one restart to the next; it doubles


class ProcessSpeculator:
    """The worker starts loading at once, while the caller loads the target. `prepare` waits for it.

    One that fails is started again, and nobody waits for that. It drafts for the requests that join once it is ready.
    """

    def __init__(self, **setup: Any) -> None:
        """`setup` holds the arguments of `worker.serve`."""
        self.setup = setup
        self.worker = Worker(setup)
        self.spec: DrafterSpec | None = None
        self.profile: dict[str, Any] | None = None
        self.timeout = START_TIMEOUT
        self.spans: list[Span] = []
        self.lost = 0
        self.writer: TapWriter | None = None
        # For one run.
        self.beginning: list[Any] | None = None  # its first message
        self.unknown: set[int] = set()  # requests whose earlier verdicts the worker has not seen
        # For starting it again.
        self.reloading = False
        self.closed = False
        self.pause, self.retry_at = FIRST_PAUSE, 0.0

    def prepare(self, settings: DecodeSettings, profile: ProfileSource | None = None) -> DrafterSpec:
        if self.worker.failure == INTERRUPTED:
            self.worker.stop()
            self.worker, self.spec, self.reloading = Worker(self.setup), None, False
        if profile:
            self.profile = asdict(profile())
        if self.spec is None:
            reply: tuple[list[int], Tensor] | None = self.worker.exchange(None, START_TIMEOUT)
            self.spec = (tuple(reply[0]), reply[1]) if reply else ((), None)
        self._revive()
        return self.spec

    def begin(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None) -> None:
        self.timeout, self.unknown = settings.timeout, set()
        self.beginning = ["begin", asdict(settings), self.profile, rows, slots, fast_from]
        self._exchange(self.beginning, self.timeout)

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        self._revive()
        sent = [verdict for verdict in verdicts if verdict.request not in self.unknown]
        timeout = self.timeout + SECONDS_A_PROMPT_TOKEN * sum(len(verdict.tokens) for verdict in sent)
        drafts = {}
        if sent and (reply := self._send_verdicts(sent, timeout)):
            drafts = {verdict.request: Draft(*draft) for verdict, draft in zip(sent, reply[0], strict=True)}
            self.spans += [Span(*span) for span in reply[1]]
        self.unknown = {verdict.request for verdict in verdicts} - drafts.keys()
        self.lost += len(self.unknown)
        return [drafts.get(verdict.request, NO_DRAFT) for verdict in verdicts]

    def end(self) -> None:
        self.beginning = None
        self._exchange(["end"], self.timeout)

    def close(self) -> None:
        self.closed = True
        if self.worker.maps_taps:  # torch warns if it is killed with the buffer still mapped
            self._exchange(["map", None], self.timeout)
        self.worker.stop()

    def _send_verdicts(self, verdicts: list[Verdict], timeout: float) -> Any:
        if self.worker.maps_taps is None and not (self.reloading or self.worker.failure):
            self.worker.maps_taps = self._offer_buffer(verdicts[0].taps)
        if self.writer and self.worker.maps_taps:
            return self.worker.exchange(["propose", *self.writer.announce(verdicts)], timeout, self.writer.write)
        return self._exchange(["propose", verdicts], timeout)

    def _offer_buffer(self, taps: Tensor) -> bool:
        if not taps.shape[1] or not can_map(taps.device, torch.device(self.setup["device"])):
            return False
        self.writer = self.writer or TapWriter(taps)
        with suppress(RuntimeError):  # WSL and some containers share no device memory
            if self._exchange(["map", by_handle(self.writer.buffer)], self.timeout):
                return True
        log.info("The drafter's process cannot map the target's device memory, so taps pass through the host")
        return False

    def _exchange(self, message: Any, timeout: float) -> Any:
        return None if self.reloading else self.worker.exchange(message, timeout)

    def _revive(self) -> None:
        """One that failed in its first start is left alone: the verifier does not know its taps."""
        if self.closed or self.spec is None or self.spec[1] is None:
            return
        if not self.worker.failure and self.worker.channel.ready():  # unasked: it has loaded, or died
            self._greet()
        if self.worker.failure and monotonic() >= self.retry_at:
            steady = monotonic() > self.retry_at + LONGEST_PAUSE
            self.pause = FIRST_PAUSE if steady else min(2 * self.pause, LONGEST_PAUSE)
            self.retry_at = monotonic() + self.pause
            self.worker.stop()
            self.worker, self.reloading = Worker(self.setup), True

    def _greet(self) -> None:
        try:
            if self.worker.exchange(None, self.timeout):
                self.reloading = False
                log.info("The drafter's process is back")
                if self.beginning:
                    self.worker.exchange(self.beginning, self.timeout)
        except ForedraftError as error:
            self.worker.fail(f"could not start again ({error})")


class Worker(Child):
    """A process that runs `worker.py`, and the channel to it."""

    def __init__(self, setup: dict[str, Any]) -> None:
        super().__init__("foredraft.inference.transport.worker")
        self.failure: str | None = None  # completes "The drafter's process ..."
        self.maps_taps: bool | None = None  # None until it has been offered the buffer
        self.channel.send([[str(folder) for folder in sys.path], named_drafters(), setup])

    def exchange(self, message: Any, timeout: float, then: Callable[[Channel], None] | None = None) -> Any:
        """Send the message, unless it is None, call `then`, and return the reply. After a failure that is None."""
        if not self.stop.alive:
            self.failure = self.failure or "was closed"
        if self.failure:
            return None
        self.failure = INTERRUPTED  # stays if Ctrl-C leaves a reply unread, which would put us out of step
        try:
            if message is not None:
                self.channel.send(message)
            if then:
                then(self.channel)
            reply = self.channel.receive(timeout, spin=0.01)
        except OSError as error:
            self.fail(f"gave no answer in {timeout:g} s" if isinstance(error, TimeoutError) else "died")
            return None
        self.failure = None
        if isinstance(reply, dict):
            raise ForedraftError(reply["refused"])
        return reply

    def fail(self, failure: str) -> None:
        log.warning("The drafter's process %s. Going on without it, at the speed of ar.", failure)
        self.failure = failure
        self.stop()
