"""The processes of a run, as torchrun or accelerate started them."""

import os
from datetime import timedelta
from importlib.util import find_spec

import torch
from accelerate import Accelerator, InitProcessGroupKwargs

from foredraft.models.errors import ForedraftError


def make_accelerator(device: torch.device, wandb: str | None) -> Accelerator:
    for engine in "DEEPSPEED", "FSDP":
        if os.environ.get(f"ACCELERATE_USE_{engine}", "").lower() == "true":
            raise ForedraftError(f"accelerate is set to use {engine}, but training runs with DDP only")
    if wandb is not None and find_spec("wandb") is None:
        raise ForedraftError(f"train.wandb={wandb} needs the package wandb, which is not installed")
    accelerator = Accelerator(
        cpu=device.type == "cpu",
        mixed_precision="no",  # `train.dtype` decides, not a launcher's config
        log_with=None if wandb is None else "wandb",
        # Ranks wait for each other while one has more answers to write, or validates.
        kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=timedelta(days=1))],
    )
    accelerator.gradient_accumulation_steps = 1  # the trainer divides by the step's anchors itself
    return accelerator
