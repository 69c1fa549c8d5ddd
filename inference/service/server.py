"""`foredraft serve`: one loop that reads what has come, and then runs the drafter for one pass."""

import logging
import os
from contextlib import ExitStack
from time import monotonic
from typing import Any, Self

import torch
import zmq

from foredraft.inference.runtime.loading import load_drafter
from foredraft.inference.service import protocol
from foredraft.inference.service.link import wait
from foredraft.inference.service.listener import listen
from foredraft.inference.service.monitoring import Monitor
from foredraft.inference.service.protocol import Refused, expect
from foredraft.inference.service.scheduler import Scheduler
from foredraft.inference.service.sessions import Sessions
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.fanout import load_rule
from foredraft.models.common.hardware import make_current, pick_device
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import open_checkpoint
from foredraft.models.settings import TargetSettings

log = logging.getLogger(__name__)

SPIN = 0.1  # seconds after a message, in which the next is awaited busily
SWEEP = 0.5  # seconds between two looks for clients that have gone


class Service:
    """Listens from the start, and answers while `run` runs.

    Of `decode` it reads dtype, speculator_device and fanout_rule. All else comes from each client.
    """

    def __init__(
        self,
        checkpoint: str | None,
        settings: ServeSettings | None = None,
        decode: DecodeSettings | None = None,
        target: TargetSettings | None = None,
    ) -> None:
        if checkpoint is None:
            raise ForedraftError("checkpoint is not set: name the drafter to serve")
        self.settings = settings or ServeSettings()
        decode, target = decode or DecodeSettings(), target or TargetSettings()
        self.device = pick_device(target.device, "target.device")
        if decode.speculator_device is not None:
            self.device = pick_device(decode.speculator_device, "decode.speculator_device")
        rule = None if decode.fanout_rule is None else load_rule(decode)
        self.monitor = Monitor()
        self.stopping = False
        with ExitStack() as cleanup:
            self.socket = listen(self.settings, cleanup)
            self.address = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
            if self.settings.metrics is not None:
                self.monitor.listen(self.settings.metrics, self.settings.metrics_tls, cleanup)
            opened = open_checkpoint(checkpoint, target.name)
            make_current(self.device)
            drafter = load_drafter(opened, decode.dtype, self.device, target.compile)
            self.scheduler = Scheduler(drafter, self.settings, rule)
            self.scheduler.warm_up(DecodeSettings(mode="ssd"), len(opened.taps) * opened.target.sizes.hidden)
            self.sessions = Sessions(opened, self.scheduler, self.settings)
            self.close = cleanup.pop_all().close
        self.monitor.gauge("clients", "Open sessions", lambda: len(self.sessions.open))
        self.monitor.gauge("reserved_tokens", "Cache promised to them", lambda: self.sessions.reserved)
        self.monitor.gauge("waiting_requests", "Verdicts without a draft yet", lambda: len(self.scheduler.waiting))
        self.monitor.gauge("unguessed_requests", "Drafts without guesses yet", lambda: len(self.scheduler.unguessed))
        self.monitor.gauge("budget", "The cap on each request's budget", lambda: self.scheduler.cap)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @torch.inference_mode()
    def run(self) -> None:
        """Until interrupted, or until another thread sets `stopping`."""
        make_current(self.device)
        poller = zmq.Poller()
        poller.register(self.socket, zmq.POLLIN)
        last_sweep, last_message = monotonic(), 0.0
        while not self.stopping:
            self.monitor.beat = monotonic()
            for _ in range(len(self.sessions.open) + 1):  # a flood does not keep the drafter from its work
                if not wait(poller, 0 if self.scheduler.busy else monotonic() + 0.1, last_message + SPIN):
                    break
                self._receive(*self.socket.recv_multipart())
                last_message = monotonic() if self.sessions.open else 0
            if self.scheduler.busy:
                self._work()
            if monotonic() > last_sweep + SWEEP:
                last_sweep = monotonic()
                self._sweep(last_sweep)

    def _receive(self, peer: bytes, *frames: bytes) -> None:
        number = None
        try:
            expect(len(frames) == 1, "a message of one frame")
            message = protocol.unpack(frames[0])
            number = protocol.integer(message.get("number"), 0, 2**63, "a number")
            kind = protocol.field(message, "kind", str)
            if kind == "hello":
                self._send(peer, "welcome", number=number, **self.sessions.admit(peer, message))
            elif kind == "verdicts":
                self.sessions.ask(self.sessions.find(peer, message), message)
                self._reply()
            else:
                expect(kind == "bye", "hello, verdicts or bye")
                self.sessions.close(self.sessions.find(peer, message).peer)
        except Refused as refusal:
            self._refuse(peer, number, refusal)
        except Exception as error:
            self._fail([peer], error)

    def _work(self) -> None:
        start = monotonic()
        try:
            work = self.scheduler.work()
        except Exception as error:
            self._fail([request.peer for request in self.scheduler.batch], error)
        else:
            self._reply()
            self.monitor.busy.labels(work).inc(monotonic() - start)
            self.monitor.batches.observe(len(self.scheduler.batch))
        self.scheduler.batch = []

    def _reply(self) -> None:
        answered, self.scheduler.answered = self.scheduler.answered, []
        served = []
        for request in answered:
            if session := self.sessions.open.get(request.peer):
                session.drafts_owed -= 1
                if not session.drafts_owed:
                    drafts = [member.draft for member in session.requests.values()]
                    self._send(session.peer, "drafts", number=session.number, drafts=drafts)
                    served.append((session, drafts))
        now = monotonic()
        if served:
            os.sched_yield()  # to ZeroMQ's thread, which would otherwise wait for the drafter's next pause
        for session, drafts in served:
            self.monitor.latency.observe(now - session.last_message)
            session.last_message = now
            for draft in drafts:
                self.monitor.rounds[draft.hit].inc()

    def _fail(self, peers: list[bytes], error: Exception) -> None:
        """Out of memory, as a rule. Only its type is told, since its text may quote a request."""
        log.error("A batch failed with %s. Its clients will join again.", type(error).__name__)
        for peer in set(peers):
            self._refuse(peer, None, Refused("failed", f"it failed with {type(error).__name__}"))
        self._reply()

    def _refuse(self, peer: bytes, number: int | None, refusal: Refused) -> None:
        """The two sides are out of step after this, so the session ends."""
        self.sessions.close(peer)
        self.monitor.refusals.labels(refusal.cause).inc()
        self._send(peer, "refused", number=number, cause=refusal.cause, text=str(refusal))

    def _send(self, peer: bytes, kind: str, **fields: Any) -> None:
        frame = protocol.pack(kind, **fields)
        try:
            self.socket.send(peer, zmq.SNDMORE)
            self.socket.send(frame)
        except zmq.ZMQError:  # it has gone, or reads nothing
            self._drop(peer, "gone")

    def _sweep(self, now: float) -> None:
        for peer, session in list(self.sessions.open.items()):
            if now > session.last_message + self.settings.idle and not session.drafts_owed:
                self._drop(peer, "idle")
            elif now > session.last_message + SWEEP:
                self._send(peer, "ping")

    def _drop(self, peer: bytes, cause: str) -> None:
        if peer in self.sessions.open:
            self.sessions.close(peer)
            self.monitor.dropped.labels(cause).inc()
