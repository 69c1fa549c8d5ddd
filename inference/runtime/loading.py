"""Models made ready for decoding."""

import logging
from collections.abc import Sequence

import torch

from foredraft.inference.speedups.allocator import trim_heap
from foredraft.inference.speedups.apply import speed_up, use_huge_pages
from foredraft.inference.target import Target
from foredraft.inference.targets.choice import transformers_target
from foredraft.inference.targets.fused import FusedTarget
from foredraft.inference.tensor_parallel.group import WorkerError
from foredraft.inference.tensor_parallel.target import TensorParallelTarget
from foredraft.inference.verifier import Verifier
from foredraft.models.common.hardware import DTYPES, choose_dtype, make_current
from foredraft.models.drafter import Drafter
from foredraft.models.formats.checkpoint import Checkpoint, LanguageModelCheckpoint
from foredraft.models.source import Source
from foredraft.models.targets.fused import load_fused, why_not_fused
from foredraft.models.targets.pretrained import load_pretrained
from foredraft.models.targets.sharding import choose_devices, device_map, why_not_parallel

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
    weights_dtype = DTYPES[choose_dtype(dtype, device)]
    chosen = choose_devices(source, weights_dtype, device, devices, taken)
    if chosen == [device]:
        return Verifier(load_target(source, weights_dtype, device, compile))
    return Verifier(_load_split_target(source, weights_dtype, device, chosen))


def load_target(source: Source, dtype: torch.dtype, device: torch.device, compile: bool) -> Target:
    """On one device: in our fused layers where they compute the same model, and otherwise in transformers' own."""
    if (reason := why_not_fused(source)) is None:
        fused = load_fused(source, dtype, device)
        _make_ready(fused, compile, lossy=False)
        return FusedTarget(fused)
    model = load_pretrained(source, dtype, device)
    if not source.quantisation and not source.adapter:  # their libraries may change what a plain-looking layer does
        _make_ready(model, compile=False, lossy=False)
        trim_heap()  # the weights as they were before packing
    target = transformers_target(model, source)
    log.info("The target %s, so it runs on %s", reason, target.path)
    return target


def _load_split_target(source: Source, dtype: torch.dtype, home: torch.device, devices: list[torch.device]) -> Target:
    names = ", ".join(map(str, devices))
    if (reason := why_not_parallel(source, devices)) is None:
        log.info("The target runs tensor-parallel on %s", names)
        try:
            return TensorParallelTarget(source, dtype, home, devices)
        except WorkerError as error:  # some of transformers' plans fail. A fault in the files is raised again below
            reason = str(error)
    log.warning("The target's layers take turns on %s, which adds memory but no speed: %s", names, reason)
    model = load_pretrained(source, dtype, home, device_map=device_map(source, home, devices))
    return transformers_target(model, source)


def load_drafter(
    checkpoint: Checkpoint | LanguageModelCheckpoint, dtype: str, device: torch.device, compile: bool
) -> Drafter:
    drafter = checkpoint.load(DTYPES[choose_dtype(dtype, device)], device)
    _make_ready(drafter, compile, lossy=dtype == "auto")
    return drafter


def _make_ready(model: torch.nn.Module, compile: bool, lossy: bool) -> None:
    speed_up(model, compile, lossy)
    use_huge_pages(model)
