"""Settings under the key `data`."""

import math
from dataclasses import dataclass

from foredraft.models.errors import require, require_at_least, require_choice
from foredraft.models.hardware import DTYPES


@dataclass
class DataSettings:
    path: str | None = None  # file, folder or hub id; null lets the target write the prompts
    column: str | None = None
    split: str = "train"
    limit: int | None = None  # null: all of `path`, or as many prompts of the target's own as the quick start takes
    folder: str | None = None  # where the answers go, so that runs can share them; null is OUT/data
    max_new_tokens: int = 128
    temperature: float = 0.0
    batch_size: int = 256
    dtype: str = "bfloat16"

    def __post_init__(self) -> None:
        require_at_least(2, "data", limit=self.limit, max_new_tokens=self.max_new_tokens)
        require_at_least(1, "data", batch_size=self.batch_size)
        require(0 <= self.temperature < math.inf, "data.temperature", self.temperature, "0 or more")
        require_choice("data.dtype", self.dtype, *DTYPES)
