"""Who is admitted, and what each client may ask. A client reaches no state but its own session's."""

import hmac
import secrets
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from foredraft.inference.messages import Verdict
from foredraft.inference.service import protocol
from foredraft.inference.service.protocol import NOTHING, Refused, expect, integer
from foredraft.inference.service.scheduler import Scheduler
from foredraft.inference.service.scratch import ServedRequest
from foredraft.inference.service.settings import MOST_ROWS, ServeSettings
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.runner import longest_draft
from foredraft.models.common.hardware import free_memory
from foredraft.models.formats.checkpoint import Checkpoint, LanguageModelCheckpoint

CLIENTS_SHARE = 0.5  # of the memory that is free at the start. The rest is for the running batches


@dataclass(eq=False)
class Session:
    peer: bytes
    settings: DecodeSettings
    rows: int
    slots: int
    memory: int  # bytes, for its caches and branches
    # A peer chooses its own name on the socket, so the name proves nothing.
    secret: str = field(default_factory=lambda: secrets.token_hex(16))
    requests: dict[int, ServedRequest] = field(default_factory=dict)  # by the client's number
    last_message: float = field(default_factory=monotonic)
    number: int = 0  # of its latest message
    drafts_owed: int = 0


class Sessions:
    def __init__(
        self, checkpoint: Checkpoint | LanguageModelCheckpoint, scheduler: Scheduler, settings: ServeSettings
    ) -> None:
        self.checkpoint = checkpoint
        self.scheduler = scheduler
        self.settings = settings
        self.target, self.digest = checkpoint.target, checkpoint.digest
        self.vocabulary = scheduler.drafter.vocabulary.cpu()
        self.open: dict[bytes, Session] = {}
        self.reserved = 0  # tokens
        self.memory_left = int(CLIENTS_SHARE * free_memory(scheduler.drafter.vocabulary.device))

    def admit(self, peer: bytes, hello: dict[str, Any]) -> dict[str, Any]:
        """Returns the welcome."""
        self.close(peer)
        self._check_drafter(hello)
        limits = self.settings
        given = protocol.field(hello, "settings", dict)
        settings = protocol.read_settings(given, limits.budget, len(self.vocabulary), longest_draft(self.checkpoint))
        rows = integer(hello.get("rows"), 1, MOST_ROWS + 1, "rows")
        slots = min(integer(hello.get("slots"), 1, 2**31, "slots"), limits.context)
        if len(self.open) >= limits.clients:
            raise Refused("full", f"it has its serve.clients={limits.clients} clients")
        if self.reserved + rows * slots > limits.tokens:
            raise Refused(
                "full", f"{rows} requests of {slots} tokens exceed what is left of serve.tokens={limits.tokens}"
            )
        memory = rows * self.scheduler.for_misses.request_bytes(settings, slots)
        if memory > self.memory_left:
            taken = f"{rows} requests of {slots} tokens take {memory / 1e9:.1f} GB with their branches"
            raise Refused("full", f"{taken}, and it has {self.memory_left / 1e9:.1f} GB left")
        self.open[peer] = session = Session(peer, settings, rows, slots, memory)
        self.memory_left -= memory
        self.reserved += rows * slots
        self.scheduler.crowded = len(self.open) > 1
        return {
            "session": session.secret,
            "drafter": self.digest,
            "taps": self.checkpoint.taps,
            "vocabulary": self.vocabulary if hello.get("vocabulary") is True else None,
            "longest_draft": longest_draft(self.checkpoint),
            "slots": slots,
            "message_bytes": limits.message_bytes,
            "sampling": True,
        }

    def _check_drafter(self, hello: dict[str, Any]) -> None:
        taps = list(self.checkpoint.taps)
        if protocol.field(hello, "target", str) != self.target.fingerprint:
            raise Refused("mismatch", f"it drafts for another target, {self.target.name}")
        if hello.get("taps") is not None and protocol.integers(hello["taps"], 2**31, "taps") != taps:
            raise Refused("mismatch", f"its drafter reads other taps, {taps}")
        if protocol.field(hello, "drafter", str, NOTHING) not in (None, self.digest):
            raise Refused("mismatch", "it serves another drafter than that of checkpoint, or of the other replicas")

    def find(self, peer: bytes, message: dict[str, Any]) -> Session:
        session, secret = self.open.get(peer), protocol.field(message, "session", str)
        if session is None or not secret.isascii() or not hmac.compare_digest(secret, session.secret):
            raise Refused("session", f"it has no such session; one ends after serve.idle={self.settings.idle:g} s")
        return session

    def ask(self, session: Session, message: dict[str, Any]) -> None:
        """Requests that the message leaves out have left."""
        verdicts = self._read(session, protocol.field(message, "verdicts", list))
        fast = protocol.field(message, "fast", bool)
        before, session.requests = session.requests, {}
        asked = {}
        for verdict in verdicts:
            request = before.pop(verdict.request, None)
            request = request or self.scheduler.new_request(session.peer, session.settings, session.slots)
            session.requests[verdict.request] = request
            asked[request] = verdict._replace(request=request.number)
        for request in before.values():
            self.scheduler.forget(request)
        session.last_message = monotonic()
        session.number = message["number"]
        session.drafts_owed = len(verdicts)
        self.scheduler.ask(asked, fast)

    def _read(self, session: Session, values: list) -> list[Verdict]:
        expect(not session.drafts_owed, "no verdicts before the last ones have their drafts")
        expect(1 <= len(values) <= session.rows, f"from 1 to {session.rows} verdicts")
        sizes, known = self.target.sizes, session.requests
        width = len(self.checkpoint.taps) * sizes.hidden
        verdicts = [protocol.read_verdict(value, known, session.settings, sizes.vocabulary, width) for value in values]
        expect(len({verdict.request for verdict in verdicts}) == len(verdicts), "one verdict a request")
        for verdict in verdicts:
            held = len(known[verdict.request].text) if verdict.request in known else 0
            if held + len(verdict.tokens) > session.slots:
                limit = f"its {session.slots} slots; serve.context={self.settings.context}"
                raise Refused("context", f"a request is longer than {limit}")
        return verdicts

    def close(self, peer: bytes) -> None:
        if session := self.open.pop(peer, None):
            for request in session.requests.values():
                self.scheduler.forget(request)
            self.reserved -= session.rows * session.slots
            self.memory_left += session.memory
            self.scheduler.crowded = len(self.open) > 1
