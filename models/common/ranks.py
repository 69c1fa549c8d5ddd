"""The processes of a run, as torchrun, accelerate or Slurm started them, and what they tell each other."""

import gc
import os
import platform
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from foredraft.models.common.files import sole_writer
from foredraft.models.common.hardware import cores, make_current, running_on
from foredraft.models.errors import ForedraftError

T = TypeVar("T")

DEVICE_TIMEOUT = timedelta(minutes=30)
VISIBILITY_SECONDS = 90  # NFS may remember for a minute that a file was missing


class Ranks:
    """All ranks must call the same methods in the same order. One process alone is a run of one rank.

    Ranks wait for each other on the host, not on their devices: that may take days, and ends at once if one dies.
    """

    def __init__(self, device: torch.device) -> None:
        make_current(device)  # HCCL binds to the current device, which accelerate sets only after making the group
        state = PartialState(cpu=device.type == "cpu", timeout=DEVICE_TIMEOUT)
        self.device, self.launched = device, dist.is_initialized()
        if not self.launched and int(os.environ.get("WORLD_SIZE", 1)) > 1:  # each process would do all the work
            raise ForedraftError("WORLD_SIZE is set, and LOCAL_RANK is not: start the ranks with torchrun, or unset it")
        self.index: int = state.process_index
        self.count: int = state.num_processes
        self.first = self.index == 0
        self.local_index: int = state.local_process_index
        self._host_group = _host_group() if self.count > 1 else None

    def gather(self, value: T) -> list[T]:
        """Each rank's value, on every rank."""
        values: list[Any] = [value] * self.count
        if self._host_group:
            with naming_lost_ranks():
                dist.all_gather_object(values, value, self._host_group)
        return values

    def agree(self, value: T) -> T:
        """The first rank's value."""
        return self.gather(value)[0]

    def wait(self) -> None:
        self.gather(None)

    @contextmanager
    def own_cores(self) -> Iterator[None]:
        """Ranks on the CPU that may use the same cores divide them, and so do the processes that they start."""
        allowed, threads = cores(), torch.get_num_threads()
        affinity = platform.node(), allowed
        peers = [rank for rank, other in enumerate(self.gather(affinity)) if other == affinity]
        if len(peers) == 1 or self.device.type != "cpu" or not hasattr(os, "sched_setaffinity"):
            yield
            return
        local_cores = allowed[peers.index(self.index) % len(allowed) :: len(peers)]
        with running_on(local_cores[:threads]):
            os.sched_setaffinity(0, local_cores)
            yield

    def holding(self, folder: Path) -> AbstractContextManager[None]:
        """The first rank holds a folder for all."""
        return sole_writer(folder) if self.first else nullcontext()

    def wait_for(self, path: Path) -> None:
        """Wait for a file that one of the ranks writes."""
        self.wait()
        deadline = time.monotonic() + VISIBILITY_SECONDS
        while not _listed(path) and time.monotonic() < deadline:
            time.sleep(0.1)
        visible = self.gather(_listed(path))
        if not all(visible):
            raise ForedraftError(
                f"rank {visible.index(False)} cannot see {path}: put out and data.folder on a disk that all nodes share"
            )


def disband() -> None:
    """For the end of a command that went well. NCCL warns of a group that is left open."""
    if dist.is_initialized():
        dist.destroy_process_group()
        # Gloo's threads end only with the last reference to their group. One that is still freeing a tensor when
        # Python shuts down aborts the process.
        _host_group.cache_clear()
        gc.collect()


@cache
def _host_group() -> Any:
    return dist.new_group(backend="gloo", timeout=timedelta(days=30))


def _listed(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return path in path.parent.iterdir()  # a listing makes NFS ask its server
    return False


@contextmanager
def naming_lost_ranks() -> Iterator[None]:
    """Turns a collective's error about a lost peer into one line. The rank that failed has given the cause."""
    try:
        yield
    except RuntimeError as error:
        if not re.search(r"Connection (closed|reset) by peer|Broken pipe|remote process exited", str(error)):
            raise
        raise ForedraftError("another rank has stopped: see its error. The same command goes on from there") from error
