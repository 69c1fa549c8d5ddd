"""A run's curves: always a local JSONL log, and wandb when the user names a project."""

import json
from pathlib import Path
from typing import Any

from accelerate import Accelerator


class Tracker:
    def __init__(self, path: Path, keep_bytes: int, accelerator: Accelerator) -> None:
        self.path, self.accelerator, self.bytes = path, accelerator, keep_bytes
        if accelerator.is_main_process:
            with path.open("ab") as file:
                file.truncate(min(keep_bytes, file.tell()))

    def log(self, step: int, figures: dict[str, Any]) -> None:
        self.accelerator.log(figures, step=step)
        if self.accelerator.is_main_process:
            with self.path.open("ab") as file:
                file.write(json.dumps({"step": step, **figures}).encode() + b"\n")
                self.bytes = file.tell()
