"""Taps from GPU to GPU, through a buffer on the verifier's device that the speculator's process maps.

The outcome goes first. The verifier then writes the taps and signals, while the speculator is already answering a hit.
So the speculator may still be reading when the next round's taps come, and rounds take the buffer's halves in turn.
"""

from typing import Any

import torch
from torch import Tensor

from foredraft.inference.messages import Verdict
from foredraft.inference.transport.shared_memory import Channel
from foredraft.models.common.hardware import synchronize

ROWS = 1024  # of a half: 25 MB for an 8B target


def can_map(verifier: torch.device, speculator: torch.device) -> bool:
    return verifier.type == speculator.type == "cuda"


class TapWriter:
    def __init__(self, like: Tensor) -> None:
        self.buffer = like.new_empty(2, ROWS, like.shape[1])
        self.half = 0
        self.unwritten: list[Tensor] = []

    def announce(self, verdicts: list[Verdict]) -> tuple[list[list[Any]], int]:
        """The verdicts with a number of rows in place of their taps, and the half that will hold those.

        Taps that do not fit, which are a long prompt's, stay in the message.
        """
        self.half, self.unwritten = 1 - self.half, []
        announced, room = [], ROWS
        for verdict in verdicts:
            fields: dict[str, Any] = verdict._asdict()
            if (rows := len(verdict.taps)) <= room:
                room -= rows
                fields["taps"] = rows
                self.unwritten.append(verdict.taps)
            announced.append(list(fields.values()))
        return announced, self.half

    def write(self, channel: Channel) -> None:
        if self.unwritten:
            torch.cat(self.unwritten, out=self.buffer[self.half, : sum(map(len, self.unwritten))])
            synchronize(self.buffer.device)
        self.unwritten = []
        channel.signal()


class TapReader:
    """For one round. The taps of its `verdicts` hold nothing until `read` has run."""

    def __init__(self, channel: Channel, half: Tensor, announced: list[Verdict], device: torch.device) -> None:
        rows = [verdict.taps for verdict in announced if isinstance(verdict.taps, int)]
        self.channel, self.written = channel, half[: sum(rows)]
        self.taps = torch.empty_like(self.written, device=device)
        parts = iter(self.taps.split(rows))
        self.verdicts = [each._replace(taps=next(parts)) if isinstance(each.taps, int) else each for each in announced]
        self.done = False

    def read(self) -> None:
        if not self.done:
            self.done = True
            self.channel.await_signal()
            self.taps.copy_(self.written)
            synchronize(self.taps.device)
