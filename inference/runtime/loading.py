"""Models made ready for decoding."""

import logging
from collections.abc import Sequence

import torch

from foredraft.inference.speedups.apply import speed_up, use_huge_pages
from foredraft.inference.target import Target
from foredraft.inference.targets.choice import transformers_target
from foredraft.inference.targets.fused import FusedTarget
from foredraft.inference.verifier import Verifier
from foredraft.models.common.hardware import DTYPES, choose_dtype, make_current
from foredraft.models.drafter import Drafter
from foredraft.models.formats.checkpoint import Checkpoint, LanguageModelCheckpoint
from foredraft.models.source import Source
from foredraft.models.targets.fused import load_fused, why_not_fused
from foredraft.models.targets.pretrained import load_pretrained

log = logging.getLogger(__name__)


def load_verifier(
    source: Source,
    dtype: str,
    device: torch.device,
    compile: bool,
    devices: Sequence[str] | None = None,
    taken: torch.device | None = None,
) -> Verifier:
    """`devices` is the setting `target.devices`, and `taken` the speculator's device, if there is one."""
    make_current(device)
    return Verifier(load_target(source, DTYPES[choose_dtype(dtype, device)], device, compile))


def load_target(source: Source, dtype: torch.dtype, device: torch.device, compile: bool) -> Target:
    """On one device: in our fused layers where they compute the same model, and otherwise in transformers' own."""
    if (reason := why_not_fused(source)) is None:
        fused = load_fused(source, dtype, device)
        _make_ready(fused, compile, lossy=False)
        return FusedTarget(fused)
    model = load_pretrained(source, dtype, device)
    _make_ready(model, compile=False, lossy=False)
    target = transformers_target(model, source)
    log.info("The target %s, so it runs on %s", reason, target.path)
    return target


def load_drafter(
    checkpoint: Checkpoint | LanguageModelCheckpoint, dtype: str, device: torch.device, compile: bool
) -> Drafter:
    drafter = checkpoint.load(DTYPES[choose_dtype(dtype, device)], device)
    _make_ready(drafter, compile, lossy=dtype == "auto")
    return drafter


def _make_ready(model: torch.nn.Module, compile: bool, lossy: bool) -> None:
    speed_up(model, compile, lossy)
    use_huge_pages(model)
