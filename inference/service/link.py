"""A verifier's connection to one replica. No call on it waits longer than it is told to."""

import math
import os
import secrets
import weakref
from pathlib import Path
from time import monotonic
from typing import Any, NamedTuple

import zmq
from zmq.utils.monitor import recv_monitor_message

from foredraft.inference.service import protocol
from foredraft.inference.service.access import Address, read_key
from foredraft.inference.service.protocol import Refused, expect

LARGEST_REPLY = 2**30
SPIN = 0.002  # seconds
KEYS = "decode.service_keys must hold its service.key and a key that it admits, or be null if it has no serve.keys"
ENDINGS: dict[int, tuple[str, str]] = {
    zmq.EVENT_CONNECT_RETRIED: ("gone", "nothing listens there"),
    zmq.EVENT_DISCONNECTED: ("gone", "it hung up"),
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: ("keys", "it does not admit verifier.key_secret of decode.service_keys"),
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: ("keys", f"the handshake failed: {KEYS}"),
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: ("keys", f"the handshake failed: {KEYS}"),
}


class Keys(NamedTuple):
    service: bytes
    public: bytes
    secret: bytes

    @classmethod
    def read(cls, name: str) -> "Keys":
        folder, key = Path(name).expanduser(), "decode.service_keys"
        return cls(read_key(folder / "service.key", key)[0], *read_key(folder / "verifier.key_secret", key))

    def __repr__(self) -> str:
        return "Keys(...)"


class Link:
    def __init__(self, address: Address, keys: Keys | None) -> None:
        context: zmq.SyncContext = zmq.Context.instance()
        self.socket = context.socket(zmq.DEALER)
        self.socket.linger, self.socket.maxmsgsize, self.socket.ipv6 = 0, LARGEST_REPLY, address.ipv6
        self.socket.sndtimeo = 0
        if keys:
            self.socket.curve_serverkey, self.socket.curve_publickey, self.socket.curve_secretkey = keys
        self.events = self.socket.get_monitor_socket(sum(ENDINGS), f"inproc://{secrets.token_hex()}")
        self.close = weakref.finalize(self, _close, self.socket, self.events)
        self.poller = zmq.Poller()
        for socket in self.socket, self.events:
            self.poller.register(socket, zmq.POLLIN)
        self.socket.connect(str(address))
        self.number, self.sent = 0, monotonic()

    def send(self, kind: str, **fields: Any) -> None:
        self.number, self.sent = self.number + 1, monotonic()
        try:
            self.socket.send(protocol.pack(kind, number=self.number, **fields))
        except zmq.Again:
            self.receive("", 0)  # an event may say why
            raise Refused("gone", "it takes no messages") from None

    def receive(self, kind: str, timeout: float) -> dict[str, Any] | None:
        """The reply to the latest message, or None if it is not here in time."""
        until = monotonic() + timeout
        while ready := dict(wait(self.poller, until, self.sent + SPIN)):
            if self.events in ready:
                raise Refused(*ENDINGS[recv_monitor_message(self.events)["event"]])
            message = protocol.unpack(self.socket.recv())
            name, number = protocol.field(message, "kind", str), protocol.field(message, "number", int, type(None))
            if name == "refused" and number in (None, self.number):
                text = "".join(filter(str.isprintable, protocol.field(message, "text", str)[:300]))
                raise Refused(protocol.field(message, "cause", str), text)
            if number == self.number:
                expect(name == kind, kind)
                return message
            if monotonic() > until + 0.01:  # pings and old replies are skipped, but cannot hold us
                break
        return None


def wait(poller: zmq.Poller, until: float, spin_until: float) -> list[tuple[Any, int]]:
    """Waking from sleep takes longer than a hit does. Yielding lets ZeroMQ's own thread have the core."""
    while monotonic() < min(spin_until, until):
        os.sched_yield()
        if ready := poller.poll(0):
            return ready
    return poller.poll(math.ceil(1000 * max(until - monotonic(), 0)))


def _close(socket: zmq.Socket, events: zmq.Socket) -> None:
    socket.disable_monitor()
    events.close(0)
    socket.close()
