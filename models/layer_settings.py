"""The settings of a drafter whose layers may differ from the target's in their sizes and RoPE."""

from dataclasses import dataclass, replace
from typing import Any

from foredraft.models.errors import ForedraftError, require, require_at_least
from foredraft.models.layers import Rope, Sizes
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source
from foredraft.models.targets.architecture import ROPE_TYPES

SIZES = ("mlp", "heads", "kv_heads", "head_dim", "eps")


@dataclass
class LayerSettings(DrafterSettings):
    # Null takes the target's.
    rope: Any = None  # transformers' rope_parameters; Hydra cannot override a null that is typed as a dict
    mlp: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    eps: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.native, "drafter.native", True, "false: only MTP has a native layer")
        require_at_least(1, "drafter", **{size: getattr(self, size) for size in SIZES if size != "eps"})
        require_at_least(0, "drafter", eps=self.eps)
        if (rope := self.rope) is not None:
            valid = isinstance(rope, dict) and "rope_theta" in rope and rope.get("rope_type") in ROPE_TYPES
            require(valid, "drafter.rope", rope, f"a rope_theta and a rope_type among {', '.join(ROPE_TYPES)}")

    def sizes_on(self, target: Source) -> Sizes:
        overrides = {size: getattr(self, size) for size in SIZES if getattr(self, size) is not None}
        sizes = replace(target.sizes, **overrides)
        require(sizes.heads % sizes.kv_heads == 0, "drafter.heads", sizes.heads, f"a multiple of {sizes.kv_heads}")
        return sizes

    def rope_on(self, target: Source) -> dict[str, Any]:
        return dict(self.rope or target.rope_parameters)

    def make_rope(self, target: Source) -> Rope:
        try:
            return target.rope(self.rope, self.head_dim)
        except KeyError as key:
            raise ForedraftError(f"drafter.rope={self.rope} lacks {key}") from key
