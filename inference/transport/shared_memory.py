"""Messages between two processes that take turns: JSON and raw tensors in shared memory, and a socket to say so.

Only a few bytes go through the socket, so sending never blocks, even when the other side hangs.
"""

import mmap
import os
import select
import socket
import struct
import tempfile
from time import perf_counter
from typing import Any

from foredraft.inference.transport.encoding import decode, encode

NOTICE = struct.Struct("QQ")  # where in the shared memory the JSON starts and ends


def endpoints() -> tuple[list[int], list[int]]:
    """The file descriptors for each side's `Channel`."""
    near, far = (end.detach() for end in socket.socketpair())
    to_far, to_near = _anonymous_file(), _anonymous_file()
    return [near, to_far, to_near], [far, os.dup(to_near), os.dup(to_far)]


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("foredraft")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


class _Memory:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.map: Any = b""

    def at_least(self, size: int) -> mmap.mmap:
        if size > len(self.map):
            if size > os.fstat(self.descriptor).st_size:
                os.ftruncate(self.descriptor, 2 * size)
            self.map = mmap.mmap(self.descriptor, 0)
        return self.map


class Channel:
    def __init__(self, descriptors: list[int]) -> None:
        self.socket = socket.socket(fileno=descriptors[0])
        self.outgoing, self.incoming = _Memory(descriptors[1]), _Memory(descriptors[2])
        self.poller = select.poll()
        self.poller.register(self.socket, select.POLLIN)

    def send(self, message: Any) -> None:
        """The other side must have received the message before this one."""
        self.socket.sendall(NOTICE.pack(*encode(message, self.outgoing.at_least)))

    def signal(self) -> None:
        """After a message. The other side must `await_signal` before it looks for the next."""
        self.socket.sendall(b"!")

    def await_signal(self) -> None:
        if not self.socket.recv(1):
            raise ConnectionResetError

    def ready(self) -> bool:
        return bool(self.poller.poll(0))

    def receive(self, timeout: float | None = None, spin: float = 0.0) -> Any:
        """Waking from sleep takes longer than a hit does, so wait busily for the first `spin` seconds."""
        until = perf_counter() + spin
        while not self.ready() and perf_counter() < until:
            os.sched_yield()
        if not self.poller.poll(None if timeout is None else 1000 * timeout):
            raise TimeoutError
        notice = self.socket.recv(NOTICE.size, socket.MSG_WAITALL)
        if not notice:
            raise ConnectionResetError
        start, end = NOTICE.unpack(notice)
        copy = bytearray(memoryview(self.incoming.at_least(end))[:end])  # the next message overwrites the memory
        return decode(memoryview(copy), start)

    def close(self) -> None:
        self.socket.close()
        os.close(self.outgoing.descriptor)
        os.close(self.incoming.descriptor)
