"""The training stage: checked first, then put together and run."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from foredraft.data.corpus import Corpus, Split
from foredraft.data.dataset import Dataset
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.verifier import Verifier
from foredraft.models.common.files import flatten, has_files, read_json, set_aside, write_json
from foredraft.models.common.hardware import DTYPES
from foredraft.models.common.ranks import Ranks
from foredraft.models.common.stamps import Stamp, check_stamp, mismatch, read_stamp, write_stamp
from foredraft.models.drafter import TrainableDrafter, drafter_class, drafter_settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, save_drafter
from foredraft.models.formats.runtimes import overrides
from foredraft.models.formats.weights import Weights
from foredraft.models.logit_scale import start_at_teachers_scale
from foredraft.models.settings import DrafterSettings, TargetSettings
from foredraft.train.features import LocalReader, Reader
from foredraft.train.feed import Feed, Order
from foredraft.train.joint import Joint, check_joint, validate_pair
from foredraft.train.objective.interface import TrainingModel
from foredraft.train.objective.training_model import make_training_model
from foredraft.train.optim.strategies import Replicated, check_strategy, open_strategy
from foredraft.train.phases import EPOCHS, GROWING_KEYS, STEPS, Phase, describe_growth, plan_phases
from foredraft.train.settings import INCIDENTAL, ObjectiveSettings, TrainSettings, adapting_rate
from foredraft.train.state import STATE, Progress, load_weights, read_progress, state_from_drafter
from foredraft.train.tap_server import TapServer
from foredraft.train.tracking import plot_curves, wandb_run, without_secrets
from foredraft.train.trainer import Trainer
from foredraft.train.validation import Validation, validation_figures

log = logging.getLogger(__name__)


@dataclass
class TrainStage:
    """Making it refuses whatever is wrong with the settings or with `out`."""

    out: Path
    dataset: Dataset
    drafter: DrafterSettings
    objective: ObjectiveSettings
    settings: TrainSettings
    k: int
    ranks: int
    init: Checkpoint | None = None  # its architecture and vocabulary then stand in place of `drafter`
    config: dict[str, Any] = field(default_factory=dict)  # all settings, to be stored with the drafter

    def __post_init__(self) -> None:
        self.source, self.folder = self.dataset.source, self.out / "train"
        self.outputs = [self.out / "drafter", self.out / "target"] if self.settings.joint else [self.out / "drafter"]
        self.drafter = drafter_settings(**asdict(self.drafter))
        if self.init:
            self._adopt(self.init)
        check_strategy(self.settings)
        if self.settings.joint:
            check_joint(self.drafter, self.source)
        self.seed = self.dataset.seed if self.settings.seed is None else self.settings.seed
        self.kind = drafter_class(self.drafter.kind)
        self.taps = self.kind.choose_taps(self.drafter, self.source.layers)
        self.progress, self.phases = self._read_out()  # as last saved; the last phase is the one asked for
        if not self._trained() and self.settings.server.url:
            self._open_server(torch.device("cpu")).close()  # now, not after the answers have been written

    def _adopt(self, init: Checkpoint) -> None:
        defaults = asdict(type(self.drafter)()) | {"kind": DrafterSettings.kind}
        given, stored = asdict(self.drafter), asdict(init.settings)
        if conflicts := {key: value for key, value in given.items() if value not in (defaults[key], stored.get(key))}:
            wanted = overrides({key: stored.get(key) for key in conflicts})
            raise ForedraftError(f"init decides the drafter: in place of {overrides(conflicts)}, set {wanted}")
        self.drafter = init.settings
        if self.settings.learning_rate is None:
            self.settings = replace(self.settings, learning_rate=adapting_rate(self.source.sizes.hidden))

    def stamp(self) -> Stamp:
        """All that the trained weights depend on, but for how the run grew."""
        train = {key: value for key, value in asdict(self.settings).items() if key not in INCIDENTAL}
        del train["scratch_learning_rate"]
        train["learning_rate"] = self.settings.peak_rate
        train["accumulation (times ranks)"] = train.pop("accumulation") * self.ranks
        return self.dataset.stamp() | {
            "drafter": asdict(self.drafter),
            "objective": asdict(replace(self.objective, k=self.k)),
            "train": train,
            "init (weights)": self.init and self.init.digest,
            "seed": self.dataset.seed,
        }

    @property
    def recipe(self) -> dict[str, Any]:
        versions = {package: version(package) for package in ("foredraft", "torch", "transformers", "accelerate")}
        growth = {"growth": describe_growth(self.phases)} if self.grown else {}
        return self.stamp() | growth | {"versions": versions, "config": without_secrets(self.config)}

    @property
    def grown(self) -> bool:
        """Whether the run has grown, or is about to."""
        return len(self.phases) > 1

    @property
    def _begins_phase(self) -> bool:
        return self.grown and self.phases[-1].first_step == self.progress.step

    @property
    def decoding(self) -> DecodeSettings:
        """How validation decodes."""
        return replace(self.dataset.replay_sampling, k=self.k)

    def finished(self) -> bool:
        """Reads `out` anew, where another run may have worked since."""
        self.progress, self.phases = self._read_out()
        return self._trained()

    def _read_out(self) -> tuple[Progress, list[Phase]]:
        """Refuses work there that this run can neither reuse nor go on from."""
        sections = {"drafter": type(self.drafter), "objective": ObjectiveSettings, "train": TrainSettings}
        defaults = {name: asdict(section()) for name, section in sections.items()}
        check_stamp(self.folder, self.stamp(), defaults, ignored=GROWING_KEYS)
        progress = read_progress(self.folder)
        stamped, asked = read_stamp(self.folder), flatten(self.stamp(), levels=1)
        phases = plan_phases(self.folder, stamped, asked, self.dataset, progress.phases, progress.step)
        for folder in self.outputs:
            if has_files(folder) and not has_files(self.folder):
                raise ForedraftError(f"{folder} holds files that this run did not write: change out")
        return progress, phases

    def _trained(self) -> bool:
        """Whether nothing is left to train. A finished phase's drafter must be intact, also for the run to grow."""
        summary = self.folder / "summary.json"
        if not summary.exists() or read_json(summary)["step"] != self.progress.step:  # that of an earlier phase
            return False
        self.open_result()
        if self._begins_phase and self.settings.joint and not (self.folder / STATE).exists():
            raise ForedraftError(f"{self.folder / STATE} is gone, and train.joint cannot grow without it: change out")
        return not self._begins_phase

    def open_result(self) -> Checkpoint:
        """The drafter of a finished run, if it is intact and is that run's."""
        folders, checkpoint = [self.folder, *self.outputs], self.out / "drafter"
        advice = f"To train it again, delete {' and '.join(str(folder) for folder in folders if folder.exists())}"
        if gone := [folder for folder in folders if not has_files(folder)]:
            raise ForedraftError(f"{gone[0]} is gone. {advice}")
        target = str(self.out / "target") if self.settings.joint else self.source.name
        try:
            drafter = Checkpoint(str(checkpoint), target)
        except ForedraftError as error:
            raise ForedraftError(f"{error}. {advice}") from error
        # The best drafter may be of any phase, and has that phase's recipe.
        stamps = [read_stamp(self.folder) | phase.settings for phase in self.phases]
        recipe = flatten(drafter.recipe, levels=1)
        ours = any(all(stamp.get(key, value) == value for key, value in recipe.items()) for stamp in stamps)
        if drafter.target_changed or not recipe or not ours:
            raise ForedraftError(f"{checkpoint} is not the drafter that this run trained for {target}. {advice}")
        return drafter

    def split(self, corpus: Corpus) -> Split:
        return corpus.split(self.settings.validation_prompts, self.settings.test_prompts, self.phases[0].shards)

    def _order(self, corpus: Corpus) -> Order:
        return Order(corpus, self.settings, self.seed, self.ranks, self.phases)

    def begin(self) -> None:
        write_stamp(self.folder, self.stamp())
        if self._begins_phase and not (self.folder / STATE).exists():
            log.warning("%s is gone: the run grows from its drafter, with a new optimiser", self.folder / STATE)
            state_from_drafter(self.folder / STATE, self.out / "drafter", self.progress)

    def run(self, load: Callable[[], Verifier], ranks: Ranks) -> None:
        corpus = self.dataset.open()
        if self._begins_phase:
            self._check_longer(corpus)
        with (
            open_strategy(self.settings, ranks) as strategy,
            wandb_run(strategy.accelerator, self.settings.wandb, self.recipe, self.folder),
        ):
            if self.settings.joint:
                self.progress = self._train_jointly(corpus, strategy)
            elif self.settings.server.url:
                with closing(self._open_server(ranks.device)) as server:
                    server.require_context(int((corpus.prompt_lengths + corpus.answer_lengths).max()))
                    # Its kernels and dtype are its own, so its states are cached apart from those computed here.
                    identity = self.source.identity() | {"states": "from a server"}
                    self.progress = self._train(corpus, server, identity, strategy)
            else:
                verifier = load()
                verifier.configure(self.decoding, self.taps)
                self.progress = self._train(corpus, LocalReader(verifier), self.source.identity(), strategy)

    def _open_server(self, device: torch.device) -> TapServer:
        return TapServer(self.source, self.settings.server, self.taps, DTYPES[self.settings.dtype], device)

    def finish(self) -> None:
        plot_curves(self.folder / "log.jsonl")
        write_json(self.folder / "summary.json", asdict(self.progress))
        if self.grown and (step := self.open_result().figures["step"]) <= self.phases[-1].first_step:
            log.warning("Growing gave no better drafter in validation, so that of step %d stays", step)

    def _check_longer(self, corpus: Corpus) -> None:
        """On the same data a new phase must end later. To compare epochs with steps takes that data."""
        *earlier_phases, phase = self.phases
        earlier = earlier_phases[-1].settings
        if earlier_phases[-1].shards != phase.shards:
            return
        settings = replace(self.settings, epochs=earlier[EPOCHS], steps=earlier[STEPS])
        planned = Order(corpus, settings, self.seed, self.ranks, earlier_phases).steps
        if (steps := self._order(corpus).steps) <= planned:
            key = EPOCHS if earlier[STEPS] == phase.settings[STEPS] else STEPS
            advice = f"that gives {steps} steps, and to grow the run needs more than {planned}"
            raise mismatch(self.folder, key, earlier[key], phase.settings[key], advice)

    def _train(self, corpus: Corpus, reader: Reader, identity: Stamp, strategy: Replicated) -> Progress:
        feed = Feed(corpus, reader, self.settings, self.seed, self.ranks, identity, self.phases, strategy.ranks.index)
        validation = Validation(feed, self.decoding, self.dataset.seed) if strategy.ranks.first else None
        strategy.ranks.wait()
        trainer = Trainer(self._model(feed), feed, validation, strategy, self.out, self.recipe)
        trainer.run(validate_first=self.init is not None)
        return trainer.progress

    def _train_jointly(self, corpus: Corpus, strategy: Replicated) -> Progress:
        order = self._order(corpus)
        trainer = Trainer(self._joint(order), order, None, strategy, self.out, self.recipe)
        trainer.run(validate_first=False)
        trainer.release()
        if strategy.ranks.first:
            self._save_pair(trainer)
        return trainer.progress

    def _save_pair(self, trainer: Trainer) -> None:
        """The last step's target and drafter, read back from the state, where they are not sharded."""
        order, checkpoint = trainer.feed, trainer.checkpoint
        pair = self._joint(order)
        load_weights(trainer.state, pair)
        self._keep_earlier_pair(trainer.progress.step)
        pair.save_target(self.out / "target")
        step = {"step": trainer.progress.step}
        save_drafter(pair.drafter, checkpoint, self.recipe, step)

        prompts = [order.corpus[index].prompt for index in order.validation]
        decoding = replace(self.decoding, max_new_tokens=self.dataset.new_tokens, dtype=self.settings.dtype)
        target = TargetSettings(device=str(trainer.ranks.device), compile=False)
        fitted = validate_pair(checkpoint, prompts, decoding, target, self.dataset.seed)
        figures = validation_figures(fitted, pair.drafter, self.k)
        trainer.report(figures)
        pair.drafter.profile = fitted.profile
        save_drafter(pair.drafter, checkpoint, self.recipe, step | figures)
        log.info("The new target is in %s", self.out / "target")

    def _keep_earlier_pair(self, step: int) -> None:
        """Of a run that has grown. What a kill left of this step's pair is written over."""
        drafter = self.out / "drafter"
        if (drafter / "model.safetensors").exists() and Weights(str(drafter)).notes()["figures"]["step"] != step:
            set_aside(self.out, ["target", "drafter"])

    def _joint(self, order: Order) -> Joint:
        return Joint(self._model(order), self.source, self.settings.mtp_weight)

    def _model(self, order: Order) -> TrainingModel:
        return make_training_model(self._initial_drafter(order), self.objective, self.settings, self.k, order)

    def _initial_drafter(self, order: Order) -> TrainableDrafter:
        if self.init:
            drafter = self.init.read()
            drafter.profile = None
            return drafter
        vocabulary = order.draft_vocabulary(self.source.sizes.vocabulary, self.drafter.vocabulary)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            drafter = self.kind(self.drafter, self.source, vocabulary)
        start_at_teachers_scale(drafter)
        return drafter
