"""The devices, cores and memory that a model runs on."""

import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from foredraft.models.errors import ForedraftError, first_line, require

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
DTYPE_CHOICES = ("auto", *DTYPES)


def choose_dtype(name: str, device: torch.device) -> str:
    """`auto` is bfloat16 where the device has instructions for it. Emulated, it is up to 40 times slower."""
    if name != "auto":
        return name
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device)[0] >= 8
    elif device.type == "cpu":
        # oneDNN also says yes on x86 processors on which it only emulates the type with AVX-512.
        emulated = platform.machine() == "x86_64" and "bf16" not in cpu_info("flags")
        native = not emulated and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    else:
        native = True
    return "bfloat16" if native else "float32"


def first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def local_ranks() -> int:
    """How many ranks the launcher has started on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("WORLD_SIZE", "1"))


def pick_device(name: str | None, key: str) -> torch.device:
    """Without a number, as in `npu`, each rank gets its own. torch imports a plug-in such as torch_npu by itself."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if name is None:
        name = accelerator.type if accelerator and accelerator.type != "mps" else "cpu"
    require(not name.startswith("mps"), key, name, "another device: mps is not supported")
    own = f"{name}:{os.environ.get('LOCAL_RANK', 0)}" if accelerator and name == accelerator.type else name
    try:
        return torch.empty(0, device=own).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ForedraftError(f"{key}={own} cannot be used: {first_line(error)}") from error


def to_device(values: list, device: torch.device) -> torch.Tensor:
    """`torch.tensor(values, device=device)` would wait for all the work that the device has queued."""
    return torch.tensor(values).to(device, non_blocking=True)


def make_current(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.set_device_index(device)


def working_on(device: torch.device) -> AbstractContextManager[Any]:
    """Compiled code runs on the current device's stream, wherever its tensors are."""
    return nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)


def free_memory(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    backend = torch.get_device_module(device)
    return backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device)


@contextmanager
def explaining_out_of_memory(*keys: str) -> Iterator[None]:
    """Name the settings to lower if memory runs out."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise ForedraftError(f"out of memory: lower {' or '.join(keys)}") from error


def synchronize(device: torch.device) -> None:
    torch.get_device_module(device).synchronize(device)


def describe(device: torch.device) -> str:
    if device.type != "cpu":
        return torch.get_device_module(device).get_device_name(device)
    return cpu_info("model name")


def cpu_info(field: str) -> str:
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next(line.partition(":")[2].strip() for line in lines if line.startswith(field))
    return platform.machine()


def cores() -> list[int]:
    """The cores that this process may use."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else [*range(os.cpu_count() or 1)]


@contextmanager
def running_on(share: Sequence[int] | None) -> Iterator[None]:
    """Confine this thread's work to some cores; None leaves it as it is."""
    if share is None:
        yield
        return
    threads, allowed = torch.get_num_threads(), cores()
    pin = getattr(os, "sched_setaffinity", lambda *_: None)
    torch.set_num_threads(len(share))
    if len(share) == 1:  # a pool of threads is left to the scheduler, because new ones would inherit the pin
        pin(0, share)
    try:
        yield
    finally:
        pin(0, allowed)
        torch.set_num_threads(threads)
