"""Settings under the keys `objective` and `train`."""

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

from foredraft.data.settings import ServerSettings
from foredraft.inference.settings import LONGEST_DRAFT
from foredraft.models.common.hardware import DTYPE_CHOICES
from foredraft.models.common.plugins import TARGET
from foredraft.models.common.unset import by_target
from foredraft.models.errors import require, require_at_least, require_choice

OBJECTIVES = ("ssd", "sync", "reach")  # functions of objective/depth_weights.py
DEFAULT_LOSS = {TARGET: "foredraft.train.objective.loss_functions.cross_entropy"}


@dataclass
class ObjectiveSettings:
    name: str = "ssd"
    k: int | None = None  # the K that ssd trains for, and that validation drafts; null follows decode.k
    stride: int = 4  # not sync: past depth 1, one chain in this many goes on
    steps: int = 7  # sync only
    decay: float = 0.8
    anchors: int = 512  # block drafters only: the most that a sample gets in one step
    l1: float | None = None  # the share of the L1 distance in the loss; null: 0.9 for DSpark, and else none
    vocabulary: int | None = by_target(4096)  # the loss covers this many frequent tokens and the batch's; null: all
    # A user's own, as {"_target_": "package.function", **arguments}. On the command line, `objective=` and `loss=`.
    function: dict[str, Any] | None = None
    loss: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.function is None:
            require_choice("objective.name", self.name, *OBJECTIVES)
        elif self.name == ObjectiveSettings.name:
            self.name = str(self.function.get(TARGET))  # what reports call it
        else:
            require(self.name not in OBJECTIVES, "objective.name", self.name, f"unset beside objective.{TARGET}")
        if self.loss == DEFAULT_LOSS:
            self.loss = None  # one spelling, or equal runs would get different stamps
        require_at_least(1, "objective", steps=self.steps, stride=self.stride, anchors=self.anchors)
        if self.l1 is not None:
            require(0 <= self.l1 <= 1, "objective.l1", self.l1, "from 0 to 1")
            require(self.loss is None, "objective.l1", self.l1, "null beside a loss of your own")
        require_at_least(2, "objective", vocabulary=self.vocabulary)
        require(self.k is None or 1 <= self.k <= LONGEST_DRAFT, "objective.k", self.k, f"from 1 to {LONGEST_DRAFT}")
        require(0 < self.decay <= 1, "objective.decay", self.decay, "above 0 and at most 1")

    @property
    def chain_stride(self) -> int:
        """`sync` is the published recipe, which keeps every chain."""
        return 1 if self.name == "sync" else self.stride


@dataclass
class TapServerSettings(ServerSettings):
    """A vLLM that gives the target's states, and its answers too unless `data.server` names another."""

    section: ClassVar[str] = "train.server"


@dataclass
class TrainSettings:
    steps: int | None = None  # null: as many as `epochs` take
    epochs: int = by_target(3)
    batch_tokens: int = by_target(1536)  # prompts included, on each rank, in one pass
    accumulation: int = 1
    position_gap: int = 800  # half the prompts are stretched by two gaps of up to this many positions
    seed: int | None = None  # for the first weights and the order of batches alone; null follows `seed`
    strategy: str = "ddp"  # how several ranks share the work
    optimizer: str = "muon"
    learning_rate: float | None = None  # null: `scratch_learning_rate`, or with init one that suits a trained drafter
    scratch_learning_rate: float = by_target(6e-3)  # for random weights, so it leaves init's rate alone
    weight_decay: float = by_target(0.05)
    head: bool = by_target(False)  # whether EAGLE-3's head learns too, or keeps the target's rows
    joint: bool = False  # mtp only: the target learns too, and is saved as a new one
    mtp_weight: float = 0.3  # joint only: of the drafter's loss, beside the target's own
    target_learning_rate: float = 1e-5  # joint only
    clip: float = 0.5
    dtype: str = "auto"  # what is fast on the device, or what a stored run began with
    validation_prompts: int = 64
    test_prompts: int = 32  # held out of the user's data, for `run` to evaluate on
    validate_every: int | None = None  # null: three times a run, and at least every 2,000 steps
    save_every_minutes: float = 5.0
    memory_gb: float = by_target(3.0)  # host memory in which the target's states are kept for later epochs
    cache: str | None = None  # a folder in which they are kept for later epochs and runs
    wandb: str | None = None  # a project to log to
    server: TapServerSettings = field(default_factory=TapServerSettings)

    def __post_init__(self) -> None:
        require_choice("train.optimizer", self.optimizer, "muon", "adamw")
        require_choice("train.strategy", self.strategy, "ddp", "fsdp", "zero1", "zero2")
        rule = f"adamw under train.strategy={self.strategy}, which cuts matrices that Muon needs whole; or use fsdp"
        require(not self.zero or self.optimizer == "adamw", "train.optimizer", self.optimizer, rule)
        require_choice("train.dtype", self.dtype, *DTYPE_CHOICES)
        require_at_least(1, "train", steps=self.steps, epochs=self.epochs, batch_tokens=self.batch_tokens)
        require_at_least(1, "train", accumulation=self.accumulation, validate_every=self.validate_every)
        require_at_least(1, "train", validation_prompts=self.validation_prompts)
        require_at_least(0, "train", weight_decay=self.weight_decay, memory_gb=self.memory_gb)
        require_at_least(0, "train", test_prompts=self.test_prompts)
        require_at_least(0, "train", save_every_minutes=self.save_every_minutes, position_gap=self.position_gap)
        require(0 <= (self.seed or 0) < 2**63, "train.seed", self.seed, "0 or more, and below 2**63")
        for key in "learning_rate", "scratch_learning_rate", "target_learning_rate", "mtp_weight":
            value = getattr(self, key)
            require(value is None or 0 < value < math.inf, f"train.{key}", value, "above 0")
        require(not (self.joint and self.server.url), "train.joint", "true", "false beside train.server.url")
        require(self.clip > 0, "train.clip", self.clip, "above 0")

    @property
    def peak_rate(self) -> float:
        return self.learning_rate or self.scratch_learning_rate

    @property
    def zero(self) -> int:
        """DeepSpeed's ZeRO stage, or 0."""
        return {"zero1": 1, "zero2": 2}.get(self.strategy, 0)


# These change how a run goes, not what it gives, so a stopped run may go on under other values.
INCIDENTAL = ("strategy", "save_every_minutes", "memory_gb", "cache", "wandb", "server")


def adapting_rate(hidden_size: int) -> float:
    """For a trained drafter. A step moves a layer's output in proportion to its width, so wider ones get less."""
    return min(1e-3, 0.5 / hidden_size)
