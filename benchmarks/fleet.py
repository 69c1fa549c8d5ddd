"""For benchmarks/service.py: a service in a process of its own, and verifiers that replay recorded answers."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from foredraft.inference.loop import decode
from foredraft.inference.messages import Answer, Draft, Request, Span, Verdict
from foredraft.inference.replay import RecordedVerifier, Recording
from foredraft.inference.service import link
from foredraft.inference.service.client import ServiceSpeculator
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.hardware import cores
from foredraft.models.source import Source

CORES = cores()


@contextmanager
def service(**keys: Any) -> Iterator[tuple[str, subprocess.Popen]]:
    """On loopback, with the last quarter of the cores, as the engine's own process has."""
    share = CORES[-max(len(CORES) // 4, 1) :]
    keys = {"serve.address": "127.0.0.1:0", "serve.metrics": "null"} | keys
    command = [sys.executable, "-m", "foredraft", "serve", *(f"{key}={value}" for key, value in keys.items())]
    pinned = ["taskset", "-c", ",".join(map(str, share)), *command]
    threads = {"OMP_NUM_THREADS": str(len(share))}
    with subprocess.Popen(pinned, stdout=subprocess.PIPE, text=True, env=os.environ | threads) as process:
        try:
            yield process.stdout.readline().strip().split("=")[1], process
        finally:
            process.kill()


class Paced(RecordedVerifier):
    """Takes as long as a target would, but no processor."""

    def __init__(self, recordings: list[Recording], seconds: float) -> None:
        super().__init__(recordings)
        self.seconds = seconds

    def verify(self, active: list[Answer], drafts: list[Draft]) -> list[Verdict]:
        time.sleep(self.seconds)
        return super().verify(active, drafts)


class Played(NamedTuple):
    answers: list[tuple[int, Answer]]  # with the number of the recording; a verifier's last may be cut short
    waits: list[Span]
    lost: int  # rounds without a draft
    start: float


def play(
    target: Source, recordings: list[Recording], settings: DecodeSettings, verifiers: int, verify: float, seconds: float
) -> Played:
    """Each verifier is a thread, and decodes one request at a time."""
    link.SPIN = 0  # these share a core, so one that waited busily would hold up the others
    start = time.perf_counter()

    def verifier(number: int) -> Played:
        answers, trace = [], []
        client = ServiceSpeculator(settings, target)
        client.connect(settings)
        order = [(number + step) % len(recordings) for step in range(len(recordings))]
        ordered = [recordings[index] for index in order]
        requests = [Request(recording.prompt, len(recording.answer), seed=recording.seed) for recording in ordered]
        while time.perf_counter() < start + seconds:
            for answer in decode(requests, settings, Paced(ordered, verify), client, trace=trace):
                over = time.perf_counter() > start + seconds
                if answer.done or over:
                    answers.append((order[answer.index], answer))
                if over:
                    break
        client.close()
        return Played(answers, [span for span in trace if span.work != "verify"], client.lost, start)

    with ThreadPoolExecutor(verifiers) as pool:
        answers, waits, lost, _ = zip(*pool.map(verifier, range(verifiers)), strict=True)
    return Played([a for part in answers for a in part], [w for part in waits for w in part], sum(lost), start)
