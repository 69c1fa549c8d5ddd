"""The workers of one target, which make each call together.

The parent is in none of their collectives. So it keeps its own process group, and no dead worker can block it.
"""

import os
import selectors
import signal
import sys
from collections.abc import Sequence
from tempfile import TemporaryDirectory
from typing import Any

import torch

from foredraft.inference.transport.child import Child
from foredraft.models.common.hardware import cores
from foredraft.models.errors import ForedraftError

GRACE_SECONDS = 5.0  # after one worker's error: those that take longer are waiting for it in a collective
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
LAUNCHER_VARIABLES = ("ACCELERATE_", "FSDP_", "MASTER_", "TORCHELASTIC_")


class WorkerError(ForedraftError):
    """A worker has raised an error, as opposed to dying."""


class WorkerGroup:
    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = devices
        self._folder = TemporaryDirectory(prefix="foredraft-")
        self.workers = [
            Child("foredraft.inference.tensor_parallel.worker", _environment(rank, devices))
            for rank in range(len(devices))
        ]
        shared = {"ranks": len(devices), "store": f"{self._folder.name}/store"}
        self._exchange([{"rank": rank, "device": str(device), **shared} for rank, device in enumerate(devices)])

    @property
    def running(self) -> bool:
        return all(worker.stop.alive for worker in self.workers)

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()
        self._folder.cleanup()

    def call(self, calls: list[list]) -> Any:
        """Each call is a name and its arguments. Returns what the first worker has for the last one."""
        if not self.running:
            raise ForedraftError("the target's processes have ended: start the request again")
        threads = max(1, torch.get_num_threads() // len(self.workers))
        return self._exchange([[calls, threads, cores()]] * len(self.workers))

    def _exchange(self, messages: list) -> Any:
        replies: dict[int, dict[str, Any]] = {}
        try:
            for rank, message in enumerate(messages):
                self._send(rank, message)
            replies = self._replies()
        finally:
            if len(replies) < len(self.workers):  # after a death or Ctrl-C they are out of step
                self.stop()
        for rank, reply in replies.items():
            if "error" in reply:
                self._raise(rank, **reply)
        return replies[0]["result"]

    def _send(self, rank: int, message: Any) -> None:
        try:
            self.workers[rank].channel.send(message)
        except OSError:
            raise self._death(rank) from None

    def _replies(self) -> dict[int, dict[str, Any]]:
        """By rank, in the order of their arrival, so that the first error is the cause of the others."""
        replies, timeout = {}, None
        with selectors.DefaultSelector() as waiting:
            for rank, worker in enumerate(self.workers):
                waiting.register(worker.channel.socket, selectors.EVENT_READ, rank)
            while waiting.get_map() and (ready := waiting.select(timeout)):
                key, _ = ready[0]
                rank = waiting.unregister(key.fileobj).data
                try:
                    replies[rank] = self.workers[rank].channel.receive()
                except OSError:
                    raise self._death(rank) from None
                if "error" in replies[rank]:
                    timeout = GRACE_SECONDS
        return replies

    def _death(self, rank: int) -> ForedraftError:
        worker = self.workers[rank]
        worker.stop()
        killed = worker.process.returncode == -signal.SIGKILL
        hint = "the host may be out of memory" if killed else "see its error above"
        return ForedraftError(f"the target's process {rank}, on {self.devices[rank]}, has died: {hint}")

    def _raise(self, rank: int, error: str, message: str, trace: str) -> None:
        if error == ForedraftError.__name__:
            raise WorkerError(message)
        if error == torch.OutOfMemoryError.__name__ or "can't allocate memory" in message:
            raise torch.OutOfMemoryError(message)
        where = f"the target's process {rank}, on {self.devices[rank]}"
        raise WorkerError(f"{where}, has failed ({error}: {message})") from RuntimeError(trace)


def _environment(rank: int, devices: Sequence[torch.device]) -> dict[str, str]:
    """The parent may be a rank of a launcher, whose settings are not for this group."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(LAUNCHER_VARIABLES)}
    return inherited | {
        "RANK": str(rank),
        "WORLD_SIZE": str(len(devices)),
        "LOCAL_RANK": str(devices[rank].index or 0),  # transformers takes the device of this number
        **{f"{library}_SOCKET_IFNAME": LOOPBACK for library in ("GLOO", "NCCL", "HCCL")},
    }
