"""Answers from the target in this process, and the protocol that a server's answers follow too."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from foredraft.data.states import STORED_DTYPE, StateWriter
from foredraft.inference.loop import decode
from foredraft.inference.messages import Answer, Draft, Request, Verdict
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.verifier import Verifier

SLOTS_PER_ROW = 512  # a batch of longer requests gets fewer rows, so that its cache stays the same size


class Answerer(Protocol):
    ahead: int  # how many shards to hand over before their answers are needed

    def complete(self, requests: list[Request], sampling: DecodeSettings) -> Iterator[tuple[int, list[int]]]:
        """Each request's index and new tokens, the stop token included, in an order that is always the same."""

    def close(self) -> None: ...


class LocalTarget:
    ahead = 0

    def __init__(self, verifier: Verifier, batch_size: int, advance: Callable[[int], None] = lambda _: None) -> None:
        """`advance` is told how many tokens each pass has read."""
        self.verifier, self.batch_size, self.advance = verifier, batch_size, advance

    def complete(
        self, requests: list[Request], sampling: DecodeSettings, writer: StateWriter | None = None
    ) -> Iterator[tuple[int, list[int]]]:
        """`writer` gets the target's states for those texts that it has room for."""
        for batch, rows in self._batches(requests):
            settings = replace(sampling, batch_size=rows)
            members = [requests[index] for index in batch]
            lengths = [len(request.prompt) + request.max_new_tokens for request in members]
            kept = [row for row, length in enumerate(lengths) if writer and writer.admits(length)]
            self.verifier.configure(settings, writer.taps if writer and kept else ())
            recorder = _RecordingVerifier(self.verifier, kept, self.advance)
            for answer in decode(members, settings, recorder):
                if answer.done:
                    if writer and (states := recorder.states.pop(answer.index, None)):
                        writer.add(answer.request.prompt + answer.tokens[:-1], torch.cat(states))
                    yield batch[answer.index], answer.tokens

    def _batches(self, requests: list[Request]) -> Iterator[tuple[list[int], int]]:
        """Requests of like length, and how many of them run at once.

        Short answers start together and none joins later, because attention pays for the longest. Long ones end far
        apart, so the next request takes the row of each that ends.
        """
        waiting = sorted(range(len(requests)), key=lambda index: -len(requests[index].prompt))
        while waiting:
            longest = requests[waiting[0]]
            slots = len(longest.prompt) + longest.max_new_tokens
            count = rows = min(len(waiting), max(1, self.batch_size * SLOTS_PER_ROW // slots))
            if longest.max_new_tokens > SLOTS_PER_ROW:
                alike = sum(2 * (len(requests[index].prompt) + longest.max_new_tokens) >= slots for index in waiting)
                count = max(rows, alike)
            yield waiting[:count], rows
            del waiting[:count]

    def close(self) -> None:
        self.verifier.target.release()


class _RecordingVerifier:
    """Reports progress, and collects the taps of the requests that are to be `kept`."""

    def __init__(self, verifier: Verifier, kept: list[int], advance: Callable[[int], None]) -> None:
        self.verifier, self.advance = verifier, advance
        self.states: dict[int, list[Tensor]] = {request: [] for request in kept}

    def begin(self, requests: Sequence[Request], rows: int, slots: int) -> None:
        self.verifier.begin(requests, rows, slots)

    def join(self, active: list[Answer], joining: list[Answer]) -> list[Verdict]:
        verdicts = self.verifier.join(active, joining)
        self.advance(sum(answer.length - self.verifier.prefix_length for answer in joining))
        return self._collect(verdicts)

    def verify(self, active: list[Answer], drafts: list[Draft]) -> list[Verdict]:
        verdicts = self.verifier.verify(active, drafts)
        self.advance(len(active))
        return self._collect(verdicts)

    def _collect(self, verdicts: list[Verdict]) -> list[Verdict]:
        if kept := [verdict for verdict in verdicts if verdict.request in self.states]:
            joined = torch.cat([verdict.taps for verdict in kept]).to("cpu", STORED_DTYPE)  # one copy from the device
            lengths = [len(verdict.taps) for verdict in kept]
            for verdict, taps in zip(kept, joined.split(lengths), strict=True):
                self.states[verdict.request].append(taps)
        return verdicts
