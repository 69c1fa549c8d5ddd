"""Ranks on the CPU, forked from a process that has done the slow imports once."""

import gc
import json
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from importlib.util import find_spec
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pytest
import tiny
import torch
from safetensors.torch import load_file

from foredraft import stages
from foredraft.app import _log_to_stderr, _one_line_errors
from foredraft.train.trainer import Trainer

CLOSE = {"atol": 1e-4, "rtol": 1e-3}
PATIENCE = 240  # seconds; only a hang gets there
SLOW = ["foredraft.stages", "datasets", "deepspeed", "matplotlib.figure", "transformers.models.llama.modeling_llama"]

on_cpu = pytest.mark.skipif(tiny.DEVICE.type != "cpu", reason="runs its ranks on the CPU")
needs_deepspeed = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["pytest", "torch._dynamo", *SLOW])


class Ended(NamedTuple):
    status: int
    stderr: str


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launch(ranks, work, *arguments):
    """How each rank of `work(*arguments)` ended. No launcher stops the others when one fails."""
    group = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with tempfile.TemporaryDirectory() as folder:
        logs, processes = [Path(folder, str(rank)) for rank in range(ranks)], []
        for rank, log in enumerate(logs):
            environment = group | {"RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            processes.append(context.Process(target=_rank, args=(environment, log, work, arguments)))
            processes[-1].start()
        try:
            for process in processes:
                assert wait([process.sentinel], PATIENCE), f"a rank hangs: {[log.read_text() for log in logs]}"
                process.join()
        finally:
            for process in processes:
                process.kill()
        return [Ended(process.exitcode, log.read_text()) for process, log in zip(processes, logs, strict=True)]


def succeed(ranks, work, *arguments):
    ended = launch(ranks, work, *arguments)
    assert not any(end.status for end in ended), "\n".join(end.stderr for end in ended)


def _rank(environment, log, work, arguments):
    os.environ.update({name: str(value) for name, value in environment.items()})
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    torch.set_num_threads(1)
    gc.freeze()  # or a collection would copy all the parent's pages
    _log_to_stderr()
    with _one_line_errors():
        work(*arguments)


def rank():
    return int(os.environ.get("RANK", 0))


def stopping(config, after):
    """Train. In step `after`, the last rank alone gets a SIGTERM."""
    step = Trainer.step

    def watched(trainer, batches):
        if trainer.progress.step + 1 == after and rank() == trainer.ranks.count - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, batches)

    with patch.object(Trainer, "step", watched):
        stages.train(config)


def logged(out, key):
    return [row[key] for row in map(json.loads, (out / "train" / "log.jsonl").read_text().splitlines()) if key in row]


def tensors(out):
    """All that a run has stored, by file and name."""
    files = sorted(Path(out).glob("*/*.safetensors"))
    return {f"{file.relative_to(out)}:{name}": each for file in files for name, each in load_file(file).items()}
