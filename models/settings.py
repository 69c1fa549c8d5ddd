"""Settings under the keys `target` and `drafter`."""

from dataclasses import dataclass, field
from typing import Any

from foredraft.models.common.unset import by_target
from foredraft.models.errors import require, require_at_least
from foredraft.models.targets.remote_code import trust


@dataclass
class TargetSettings:
    name: str | None = None  # hub id or folder; null takes the checkpoint's, or else the quick start's
    device: str | None = None  # null: this rank's accelerator, or the CPU
    compile: bool = True
    template: dict[str, Any] = field(default_factory=dict)  # arguments of the chat template, beside a checkpoint's
    devices: list[str] | None = None  # that share the target's layers; null: more than one only if it does not fit
    trust_remote_code: bool = False  # whether the code in the folder of `name` may run

    def __post_init__(self) -> None:
        if self.trust_remote_code:
            require(self.name is not None, "target.name", "null", "set beside target.trust_remote_code=true")
            trust(str(self.name))


@dataclass
class DrafterSettings:
    kind: str = "eagle3"  # a module of foredraft.models.drafters, or the name of a user's class in lower case
    layers: int = by_target(1)
    vocabulary: int | None = by_target(8192)  # null keeps all of the target's tokens
    taps: list[int] | None = None  # tap i is what enters the target's layer i
    norm_taps: bool = True
    norm_output: bool = True
    native: bool = False  # MTP's layer is of the target's own kind, experts included, not a Llama layer
    blank_first: bool = True  # MTP reads no token at position 0, as in vLLM and SGLang
    _target_: str | None = None  # the dotted name of a user's class, which then decides the kind

    def __post_init__(self) -> None:
        require_at_least(1, "drafter", layers=self.layers)
        require_at_least(2, "drafter", vocabulary=self.vocabulary)
        if self.taps is not None:
            ascending = bool(self.taps) and self.taps == sorted(set(self.taps)) and self.taps[0] >= 0
            require(ascending, "drafter.taps", self.taps, "distinct layer numbers in ascending order")
