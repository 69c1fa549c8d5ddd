"""The speculator's process under ssd: answer, then draft ahead until the next message comes."""

import sys
from contextlib import suppress
from typing import Any

import torch

from foredraft.inference.messages import Verdict
from foredraft.inference.runtime.loading import load_drafter
from foredraft.inference.settings import DecodeSettings, Sampling
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.transport.child import channel_to_parent
from foredraft.inference.transport.shared_memory import Channel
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
    speculator = LocalSpeculator(drafter)
    channel.send([drafter.taps, drafter.vocabulary])
    with running_on(cores):
        decoding = False
        while True:
            kind, *body = channel.receive(spin=0.1 if decoding else 0.0)
            decoding = kind != "end"
            try:
                _answer(channel, speculator, kind, body)
            except ForedraftError as error:
                channel.send({"refused": str(error)})


def _answer(channel: Channel, speculator: LocalSpeculator, kind: str, body: list) -> None:
    if kind == "propose":
        drafts = speculator.propose([_verdict(*fields) for fields in body[0]])
        channel.send([drafts, speculator.spans])
        speculator.spans.clear()
        # The verifier expects no message now. The next `propose` guesses again, and its reply can carry the error.
        with suppress(ForedraftError):
            speculator.speculate(answered=channel.ready)
        return
    if kind == "begin":
        settings, profile, rows, slots, fast_from = body
        if profile:
            speculator.drafter.profile = Profile.read(profile)
        speculator.begin(DecodeSettings(**settings), rows, slots, fast_from)
    else:
        speculator.end()
    speculator.spans.clear()
    channel.send(None)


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
