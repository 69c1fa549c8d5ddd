"""Messages between two processes that take turns: JSON and raw tensors in shared memory, and a socket to say so.

Only a few bytes go through the socket, so sending never blocks, even when the other side hangs.
"""

import json
import math
import mmap
import os
import select
import socket
import struct
import tempfile
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

NOTICE = struct.Struct("QQ")  # where in the shared memory the JSON starts and ends


def endpoints() -> tuple[list[int], list[int]]:
    """The file descriptors for each side's `Channel`."""
    near, far = (end.detach() for end in socket.socketpair())
    there, back = _anonymous_file(), _anonymous_file()
    return [near, there, back], [far, os.dup(back), os.dup(there)]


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

    def tensor(self, start: int, dtype: torch.dtype, shape: list[int]) -> Tensor:
        count = math.prod(shape)
        if count == 0:
            return torch.empty(shape, dtype=dtype)
        memory = self.at_least(start + count * dtype.itemsize)
        return torch.frombuffer(memory, dtype=dtype, count=count, offset=start).view(shape)


class Channel:
    def __init__(self, descriptors: list[int]) -> None:
        self.socket = socket.socket(fileno=descriptors[0])
        self.outgoing, self.incoming = _Memory(descriptors[1]), _Memory(descriptors[2])
        self.poller = select.poll()
        self.poller.register(self.socket, select.POLLIN)

    def send(self, message: Any) -> None:
        """The other side must have received the message before this one."""
        used = 0

        def store(tensor: Tensor) -> dict[str, Any]:
            nonlocal used
            start, used = used, used + -(-tensor.nbytes // 64) * 64
            self.outgoing.tensor(start, tensor.dtype, list(tensor.shape)).copy_(tensor)
            return {"tensor": [start, str(tensor.dtype).removeprefix("torch."), tensor.shape]}

        text = json.dumps(message, default=store).encode()
        self.outgoing.at_least(used + len(text))[used : used + len(text)] = text
        self.socket.sendall(NOTICE.pack(used, used + len(text)))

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
        return json.loads(self.incoming.at_least(end)[start:end], object_hook=self._load)

    def _load(self, value: dict[str, Any]) -> Any:
        if "tensor" not in value:
            return value
        start, dtype, shape = value["tensor"]
        return self.incoming.tensor(start, getattr(torch, dtype), shape).clone()

    def close(self) -> None:
        self.socket.close()
        os.close(self.outgoing.descriptor)
        os.close(self.incoming.descriptor)
