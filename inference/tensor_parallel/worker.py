"""One process of a tensor-parallel target: it loads its shard, and makes the calls that its parent sends."""

import os
import signal
import sys
import traceback
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from transformers.utils import logging as transformers_logging

from foredraft.inference.target import Target
from foredraft.inference.targets.choice import transformers_target
from foredraft.inference.tensor_parallel.tensors import by_value, received
from foredraft.inference.transport.child import channel_to_parent
from foredraft.inference.transport.handles import by_handle
from foredraft.models.common.hardware import DTYPES, make_current, synchronize
from foredraft.models.common.ranks import DEVICE_TIMEOUT
from foredraft.models.errors import first_line
from foredraft.models.source import Source
from foredraft.models.targets.pretrained import load_pretrained


class ShardWorker:
    """The first call is `load`, and the others are the `Target`'s."""

    def __init__(self, rank: int, ranks: int, device: str, store: str) -> None:
        self.first, self.device = rank == 0, torch.device(device)
        self.target: Target | None = None
        if not self.first or not sys.stderr.isatty():
            transformers_logging.disable_progress_bar()
        make_current(self.device)
        if self.device.type == "cpu":  # transformers would take the accelerator that torch was built for
            torch._C._get_accelerator = lambda *_: self.device
        backend = dist.get_default_backend_for_device(self.device)
        # A file, because a TCP store would listen on every interface.
        dist.init_process_group(backend, f"file://{store}", DEVICE_TIMEOUT, ranks, rank)

    def answer(self, calls: list[list], threads: int, cores: list[int]) -> dict[str, Any]:
        """Only the last call has a result. The parent's threads and cores change with the mode of decoding."""
        torch.set_num_threads(threads)
        if hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, cores)
        try:
            results = [self._call(name, *arguments) for name, *arguments in calls]
            reply = {"result": results[-1]}
        except Exception as error:
            reply = {"error": type(error).__name__, "message": first_line(error), "trace": traceback.format_exc()}
        synchronize(self.device)  # a reply says that none of our collectives is waiting
        return reply

    def _call(self, name: str, *arguments: Any) -> Any:
        if name == "load":
            return self._load(*arguments)
        with torch.inference_mode():
            outputs = getattr(self.target, name)(*(received(argument, self.device) for argument in arguments))
        if outputs is None or not self.first:  # every worker has the same outputs
            return []
        send = by_handle if self.device.type == "cuda" else by_value
        return [send(tensor) for tensor in (outputs if isinstance(outputs, tuple) else [outputs])]

    def _load(self, name: str, dtype: str, config: dict[str, Any]) -> dict[str, Any]:
        source = Source(name)
        model = load_pretrained(source, DTYPES[dtype], self.device, distributed_config=config)
        self.target = target = transformers_target(model, source)
        return {"path": target.path, "trees": target.trees, "kv_bytes_per_token": target.kv_bytes_per_token}


def main() -> None:
    channel = channel_to_parent()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Slurm tells every process, and the parent still has to save
    with suppress(ConnectionError):
        worker = ShardWorker(**channel.receive())
        channel.send({"result": None})
        while True:
            channel.send(worker.answer(*channel.receive()))


if __name__ == "__main__":
    main()
