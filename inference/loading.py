"""Models made ready for decoding."""

import torch

from foredraft.inference.verifier import Verifier
from foredraft.models.checkpoint import Checkpoint, LanguageModelCheckpoint
from foredraft.models.drafter import Drafter
from foredraft.models.hardware import DTYPES, make_current, return_freed_memory
from foredraft.models.source import Source
from foredraft.models.speed import speed_up
from foredraft.models.target import load_target


def load_verifier(source: Source, dtype: str, device: torch.device, compile: bool) -> Verifier:
    make_current(device)
    target = load_target(source, DTYPES[dtype], device)
    speed_up(target, compile)
    return_freed_memory()
    return Verifier(target)


def load_drafter(
    checkpoint: Checkpoint | LanguageModelCheckpoint, dtype: str, device: torch.device, compile: bool
) -> Drafter:
    drafter = checkpoint.load(DTYPES[dtype], device)
    speed_up(drafter, compile)
    return_freed_memory()
    return drafter
