"""Progress of a long stage, on stderr: how far, how fast, and the time left."""

import sys
from typing import Any

from tqdm import tqdm

from foredraft.models.common.hardware import first_rank


def progress(stage: str, total: int, unit: str, done: int = 0, smoothing: float = 0.02, **style: Any) -> tqdm:
    return tqdm(
        desc=stage,
        total=total,
        initial=done,
        unit=unit,
        smoothing=smoothing,
        mininterval=0.5 if sys.stderr.isatty() else 10,  # a log file keeps every update
        maxinterval=60,
        disable=not first_rank(),
        **style,
    )
