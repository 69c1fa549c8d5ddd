"""Every setting, typed. The commands compose this through Hydra; from Python, build it directly."""

from dataclasses import asdict, dataclass, field, replace

from foredraft.data.settings import DataSettings
from foredraft.inference.api.settings import ApiSettings
from foredraft.inference.evaluation.compare import CompareSettings
from foredraft.inference.planner.settings import PlanSettings
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings, EvalSettings
from foredraft.inference.speculator.fanout import load_rule
from foredraft.models.block_drafter import BlockSettings
from foredraft.models.drafter import drafter_settings, register_drafter
from foredraft.models.errors import ForedraftError, require, require_choice
from foredraft.models.formats.runtimes import FORMATS
from foredraft.models.settings import DrafterSettings, TargetSettings
from foredraft.train.dry_run.assumptions import AssumeSettings
from foredraft.train.objective.depth_weights import check_objective
from foredraft.train.objective.loss_functions import check_loss
from foredraft.train.settings import ObjectiveSettings, TrainSettings

QUICK_START_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Config:
    out: str = "runs/quickstart"
    seed: int = 0
    checkpoint: str | None = None
    init: str | None = None
    drafter_classes: list[str] = field(default_factory=list)  # a user's own, whose checkpoints may then be opened
    prompt: str | None = None
    format: str | None = None  # the runtime; null exports for vLLM, and holds training to no runtime's limits
    defaults_for: str = "auto"  # the size of target whose defaults apply; auto goes by its parameters
    dry_run: bool = False  # print the memory and disk that data, train or run would take
    target: TargetSettings = field(default_factory=TargetSettings)
    drafter: DrafterSettings = field(default_factory=DrafterSettings)
    objective: ObjectiveSettings = field(default_factory=ObjectiveSettings)
    data: DataSettings = field(default_factory=DataSettings)
    train: TrainSettings = field(default_factory=TrainSettings)
    decode: DecodeSettings = field(default_factory=DecodeSettings)
    eval: EvalSettings = field(default_factory=EvalSettings)
    compare: CompareSettings = field(default_factory=CompareSettings)
    serve: ServeSettings = field(default_factory=ServeSettings)
    api: ApiSettings = field(default_factory=ApiSettings)
    plan: PlanSettings = field(default_factory=PlanSettings)
    assume: AssumeSettings = field(default_factory=AssumeSettings)

    def __post_init__(self) -> None:
        require(0 <= self.seed < 2**63, "seed", self.seed, "0 or more, and below 2**63")
        require_choice("defaults_for", self.defaults_for, "auto", "small", "medium", "large")
        if self.format is not None:
            require_choice("format", self.format, *FORMATS)
        if self.train.server.url and not self.data.server.url:
            self.data = replace(self.data, server=self.train.server)
        self._import_plugins()
        if self.init is None and self.checkpoint is None:  # or they decide the drafter
            self.trained_k(self.drafter)

    def trained_k(self, drafter: DrafterSettings) -> int:
        """The K to train for. One past a block drafter's size is refused."""
        if not isinstance(drafter, BlockSettings):
            return self.objective.k or self.decode.depth
        if self.decode.k != "auto":
            drafter.check_depth(self.decode.depth, "decode.k")
        k = self.objective.k or min(self.decode.depth, drafter.drafts)
        drafter.check_depth(k, "objective.k")
        return k

    def _import_plugins(self) -> None:
        """Import and try the code that the user has named, so that a mistake in it shows before any long work."""
        for name in self.drafter_classes:
            register_drafter(name, "drafter_classes")
        self.drafter = _registered(self.drafter)
        if self.objective.function is not None:
            check_objective(self.objective, self.objective.k or self.decode.depth)
        if self.objective.loss is not None:
            check_loss(self.objective.loss)
        if self.decode.fanout_rule is not None:
            load_rule(self.decode)


def _registered(drafter: DrafterSettings) -> DrafterSettings:
    if drafter._target_ is not None:
        kind = register_drafter(drafter._target_)
        return drafter_settings(**asdict(drafter) | {"kind": kind})
    if unknown := asdict(drafter).keys() - asdict(drafter_settings(drafter.kind)).keys():
        raise ForedraftError(
            f"drafter={drafter.kind} has no key {min(unknown)}: "
            "for a class of your own, pass drafter=drafter_settings(YourDrafter, ...)"
        )
    return drafter
