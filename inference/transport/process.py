"""The verifier's handle on a speculator that runs in a process of its own."""

import os
import signal
import subprocess
import sys
import weakref
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from torch import Tensor

from foredraft.inference.loop import SpeculatorLost
from foredraft.inference.messages import Draft, Span, Verdict
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.transport.shared_memory import Channel, endpoints
from foredraft.models.drafter import Profile
from foredraft.models.errors import ForedraftError

INTERRUPTED = "was interrupted"
START_TIMEOUT = 1800.0  # loading, and perhaps compiling
SECONDS_A_PROMPT_TOKEN = 0.005  # added to the timeout, because a long prompt is slow without hanging


class ProcessSpeculator:
    """The process starts loading at once, while the caller loads the target. `connect` waits for it."""

    def __init__(self, **setup: Any) -> None:
        """`setup` holds the arguments of `worker.serve`."""
        near, far = endpoints()
        # Not multiprocessing, which would import the user's script again. In a session of its own Ctrl-C reaches
        # only us, and however we end, the closed socket ends the worker.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "foredraft.inference.transport.worker", *map(str, far)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=far,
            start_new_session=True,
        )
        for descriptor in far:
            os.close(descriptor)
        self.channel = Channel(near)
        self.close = weakref.finalize(self, _stop, self.process, self.channel)
        self.spans: list[Span] = []
        self.vocabulary: Tensor | None = None
        self.profile: Profile | None = None
        self.lost: str | None = None
        self.timeout = START_TIMEOUT
        self.channel.send(setup)

    def connect(self, profile: Profile | None) -> None:
        self.profile = profile
        self.vocabulary = self._exchange(None, START_TIMEOUT)

    def begin(self, settings: DecodeSettings, rows: int, slots: int, fast_from: int | None) -> None:
        self.timeout = settings.timeout
        profile = self.profile and asdict(self.profile)
        self._exchange(["begin", asdict(settings), profile, rows, slots, fast_from], self.timeout)

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        tokens = sum(len(verdict.tokens) for verdict in verdicts)
        reply = self._exchange(["propose", verdicts], self.timeout + SECONDS_A_PROMPT_TOKEN * tokens)
        if self.lost:
            raise SpeculatorLost(self.lost)
        self.spans += [Span(*span) for span in reply[1]]
        return [Draft(*draft) for draft in reply[0]]

    def end(self) -> None:
        self._exchange(["end"], self.timeout)

    def _exchange(self, message: Any, timeout: float) -> Any:
        """A loss is only noted here. The next `propose` reports it, where the loop knows how to go on."""
        if self.lost or not self.close.alive:
            self.lost = self.lost or "was closed"
            return None
        self.lost = INTERRUPTED  # stays if Ctrl-C leaves a reply unread, which would put us out of step
        try:
            if message is not None:
                self.channel.send(message)
            reply = self.channel.receive(timeout, spin=0.01)
        except OSError as error:
            self.lost = f"gave no answer in {timeout:g} s" if isinstance(error, TimeoutError) else "died"
            self.close()
            return None
        self.lost = None
        if isinstance(reply, dict):
            raise ForedraftError(reply["refused"])
        return reply


def _stop(process: subprocess.Popen, channel: Channel) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    channel.close()
