"""Models made ready for decoding."""

from collections.abc import Sequence

import torch

from foredraft.inference.runtime.fused_target import FusedTarget
from foredraft.inference.speedups.apply import speed_up, use_huge_pages
from foredraft.inference.verifier import Verifier
from foredraft.models.common.hardware import DTYPES, choose_dtype, make_current
from foredraft.models.drafter import Drafter
from foredraft.models.formats.checkpoint import Checkpoint, LanguageModelCheckpoint
from foredraft.models.source import Source
from foredraft.models.targets.fused import load_fused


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
    model = load_fused(source, DTYPES[choose_dtype(dtype, device)], device, devices, taken)
    _make_ready(model, compile, lossy=False)
    return Verifier(FusedTarget(model))


def load_drafter(
    checkpoint: Checkpoint | LanguageModelCheckpoint, dtype: str, device: torch.device, compile: bool
) -> Drafter:
    drafter = checkpoint.load(DTYPES[choose_dtype(dtype, device)], device)
    _make_ready(drafter, compile, lossy=dtype == "auto")
    return drafter


def _make_ready(model: torch.nn.Module, compile: bool, lossy: bool) -> None:
    speed_up(model, compile, lossy)
    use_huge_pages(model)
