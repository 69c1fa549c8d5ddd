"""The speculator's process under ssd: answer, then draft ahead until the next message comes."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from foredraft.inference.messages import Verdict
from foredraft.inference.runtime.loading import load_drafter
from foredraft.inference.settings import DecodeSettings, Sampling
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.transport.child import channel_to_parent
from foredraft.inference.transport.handles import mapped
from foredraft.inference.transport.shared_memory import Channel
from foredraft.inference.transport.tap_buffer import TapReader
from foredraft.models.common.hardware import make_current, running_on
from foredraft.models.drafter import Profile, register_drafters
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import open_checkpoint


@torch.inference_mode()
def serve(
    channel: Channel, checkpoint: str, target: str, dtype: str, device: str, cores: list[int] | None, compile: bool
) -> None:
    make_current(torch.device(device))
    drafter = load_drafter(open_checkpoint(checkpoint, target), dtype, torch.device(device), compile)
    server = _Server(channel, LocalSpeculator(drafter))
    channel.send([drafter.taps, drafter.vocabulary])
    with running_on(cores):
        decoding = False
        while True:
            kind, *body = channel.receive(spin=0.1 if decoding else 0.0)
            decoding = kind != "end"
            try:
                getattr(server, kind)(*body)
            except ForedraftError as error:
                channel.send({"refused": str(error)})


class _Server:
    """A method for each kind of message."""

    def __init__(self, channel: Channel, speculator: LocalSpeculator) -> None:
        self.channel, self.speculator = channel, speculator
        self.buffer: Tensor | None = None  # the verifier's, for taps

    def begin(self, settings: dict, profile: dict | None, rows: int, slots: int, fast_from: int | None) -> None:
        if profile:
            self.speculator.drafter.profile = Profile.read(profile)
        self.speculator.begin(DecodeSettings(**settings), rows, slots, fast_from)
        self.speculator.spans.clear()
        self.channel.send(None)

    def map(self, handle: dict[str, str] | None) -> None:
        self.buffer = None
        with suppress(RuntimeError):
            self.buffer = mapped(handle) if handle else None
        self.channel.send(self.buffer is not None)

    def propose(self, sent: list[list], half: int | None = None) -> None:
        """With a `half`, the taps follow in that half of the buffer."""
        speculator, verdicts = self.speculator, [_verdict(*fields) for fields in sent]
        await_taps: Callable[[], object] = tuple
        if half is not None and self.buffer is not None:
            reader = TapReader(self.channel, self.buffer[half], verdicts, speculator.runner.cache.device)
            verdicts, await_taps = reader.verdicts, reader.read
        try:
            self.channel.send([speculator.propose(verdicts, await_taps), speculator.spans])
        finally:
            await_taps()
        speculator.spans.clear()
        # The verifier expects no message now. The next `propose` guesses again, and its reply can carry the error.
        with suppress(ForedraftError):
            speculator.speculate(answered=self.channel.ready)

    def end(self) -> None:
        self.speculator.end()
        self.speculator.spans.clear()
        self.channel.send(None)


def _verdict(*fields: Any) -> Verdict:
    """JSON has made a list of the sampling."""
    verdict = Verdict(*fields)
    return verdict._replace(sampling=Sampling(*verdict.sampling)) if verdict.sampling else verdict


def main() -> None:
    channel = channel_to_parent()
    with suppress(ConnectionError):
        path, drafters, setup = channel.receive()
        # The user's own drafter or fan-out rule must be found here as it is in the verifier's process.
        sys.path += [folder for folder in path if folder not in sys.path]
        register_drafters(drafters)
        try:
            serve(channel, **setup)
        except ForedraftError as error:
            channel.send({"refused": str(error)})


if __name__ == "__main__":
    main()
