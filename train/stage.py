"""The training stage: checked first, then put together and run."""

import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from foredraft.data.corpus import Corpus
from foredraft.data.stage import DataStage
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.verifier import Verifier
from foredraft.models.common.files import check_stamp, flatten, has_files, read_json, read_stamp, write_json
from foredraft.models.common.ranks import Ranks
from foredraft.models.drafter import TrainableDrafter, drafter_class, drafter_settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, save_drafter
from foredraft.models.formats.runtimes import overrides
from foredraft.models.settings import DrafterSettings, TargetSettings
from foredraft.train.feed import Feed, Order
from foredraft.train.joint import Joint, check_joint, validate_pair
from foredraft.train.objective.training_model import make_training_model
from foredraft.train.objective.unroll import Unroll
from foredraft.train.optim.strategies import Replicated, check_strategy, open_strategy
from foredraft.train.settings import INCIDENTAL, ObjectiveSettings, TrainSettings, adapting_rate
from foredraft.train.state import Progress, load_weights
from foredraft.train.tracking import plot_curves, wandb_run, without_secrets
from foredraft.train.trainer import Trainer
from foredraft.train.validation import Validation, validation_figures

log = logging.getLogger(__name__)


@dataclass
class TrainStage:
    data: DataStage
    drafter: DrafterSettings
    objective: ObjectiveSettings
    settings: TrainSettings
    k: int
    ranks: int
    init: Checkpoint | None = None  # its architecture and vocabulary then stand in place of `drafter`
    config: dict[str, Any] = field(default_factory=dict)  # all settings, to be stored with the drafter

    def __post_init__(self) -> None:
        self.drafter = drafter_settings(**asdict(self.drafter))
        if self.init:
            defaults = asdict(self.drafter.__class__()) | {"kind": DrafterSettings.kind}
            given, stored = asdict(self.drafter), asdict(self.init.settings)
            if unlike := {key: value for key, value in given.items() if value not in (defaults[key], stored.get(key))}:
                wanted = overrides({key: stored.get(key) for key in unlike})
                raise ForedraftError(f"init decides the drafter: in place of {overrides(unlike)}, set {wanted}")
            self.drafter = self.init.settings
            if self.settings.learning_rate is None:
                self.settings = replace(self.settings, learning_rate=adapting_rate(self.data.source.sizes.hidden))
        check_strategy(self.settings)
        if self.settings.joint:
            check_joint(self.drafter, self.data.source)
        self.seed = self.data.seed if self.settings.seed is None else self.settings.seed
        self.kind = drafter_class(self.drafter.kind)
        self.taps = self.kind.choose_taps(self.drafter, self.data.source.layers)

    def stamp(self) -> dict[str, Any]:
        """All that the trained weights depend on."""
        train = {key: value for key, value in asdict(self.settings).items() if key not in INCIDENTAL}
        del train["scratch_learning_rate"]
        train["learning_rate"] = self.settings.peak_rate
        train["accumulation (times ranks)"] = train.pop("accumulation") * self.ranks
        return self.data.stamp() | {
            "drafter": asdict(self.drafter),
            "objective": asdict(replace(self.objective, k=self.k)),
            "train": train,
            "init (weights)": self.init and self.init.digest,
            "seed": self.data.seed,
        }

    def check(self, out: Path) -> None:
        defaults = {"drafter": type(self.drafter), "objective": ObjectiveSettings, "train": TrainSettings}
        check_stamp(out / "train", self.stamp(), {key: asdict(section()) for key, section in defaults.items()})
        stopped = (out / "train" / "state.safetensors").exists() and not (out / "train" / "summary.json").exists()
        if stopped and "train.position_gap" not in read_json(out / "train" / "settings.json"):
            log.warning("%s was begun by Foredraft 0.1, and goes on with today's objective and position gaps", out)
        for folder in [out / "drafter", out / "target"] if self.settings.joint else [out / "drafter"]:
            if has_files(folder) and not has_files(out / "train"):
                raise ForedraftError(f"{folder} holds files that this run did not write: change out")
        if (out / "train" / "summary.json").exists():
            self.open_result(out)

    def open_result(self, out: Path) -> Checkpoint:
        """The drafter of a finished run, if it is whole and is that run's."""
        folders = [out / "train", out / "drafter", *([out / "target"] if self.settings.joint else [])]
        advice = f"To train it again, delete {' and '.join(str(folder) for folder in folders if folder.exists())}"
        if gone := [folder for folder in folders if not has_files(folder)]:
            raise ForedraftError(f"{gone[0]} is gone. {advice}")
        target = str(out / "target") if self.settings.joint else self.data.source.name
        try:
            drafter = Checkpoint(str(out / "drafter"), target)
        except ForedraftError as error:
            raise ForedraftError(f"{error}. {advice}") from error
        stamped, recipe = read_stamp(out / "train"), flatten(drafter.recipe, levels=1)
        if drafter.target_changed or not recipe or any(stamped.get(key, each) != each for key, each in recipe.items()):
            raise ForedraftError(f"{out / 'drafter'} is not the drafter that this run trained for {target}. {advice}")
        return drafter

    @property
    def recipe(self) -> dict[str, Any]:
        versions = {package: version(package) for package in ("foredraft", "torch", "transformers", "accelerate")}
        return self.stamp() | {"versions": versions, "config": without_secrets(self.config)}

    @property
    def decoding(self) -> DecodeSettings:
        """How validation decodes. The drafter can foresee the noise only of answers that were sampled here."""
        data = self.data.settings
        return DecodeSettings(k=self.k, temperature=data.temperature * (data.local and "file" not in data.answerers))

    def run(self, out: Path, corpus: Corpus, load: Callable[[], Verifier], ranks: Ranks) -> None:
        with (
            open_strategy(self.settings, ranks) as strategy,
            wandb_run(strategy.accelerator, self.settings.wandb, self.recipe, out / "train"),
        ):
            if self.settings.joint:
                progress = self._train_jointly(out, corpus, strategy)
            else:
                progress = self._train(out, corpus, load(), strategy)
        if ranks.first:
            plot_curves(out / "train" / "log.jsonl")
            write_json(out / "train" / "summary.json", asdict(progress))

    def _train(self, out: Path, corpus: Corpus, verifier: Verifier, strategy: Replicated) -> Progress:
        verifier.configure(self.decoding, self.taps)
        feed = Feed(corpus, verifier, self.settings, self.seed, self.ranks, self.data.source.identity())
        validation = Validation(feed, self.decoding, self.data.seed) if strategy.ranks.first else None
        strategy.ranks.wait()
        trainer = Trainer(self._unroll(feed), feed, validation, strategy, out, self.recipe)
        trainer.run(validate_first=self.init is not None)
        return trainer.progress

    def _train_jointly(self, out: Path, corpus: Corpus, strategy: Replicated) -> Progress:
        """The pair that is kept is the last step's, read back from the state, where it is whole."""
        feed = Order(corpus, self.settings, self.seed, self.ranks)
        trainer = Trainer(self._joint(feed), feed, None, strategy, out, self.recipe)
        trainer.run(validate_first=False)
        trainer.release()
        if strategy.ranks.first:
            load_weights(trainer.state, pair := self._joint(feed))
            pair.save_target(out / "target")
            drafter, folder, step = pair.drafter, out / "drafter", {"step": trainer.progress.step}
            save_drafter(drafter, folder, self.recipe, step)
            prompts = [corpus[index].prompt for index in feed.validation]
            decoding = replace(
                self.decoding, max_new_tokens=self.data.settings.max_new_tokens, dtype=self.settings.dtype
            )
            target = TargetSettings(device=str(strategy.ranks.device), compile=False)
            fitted = validate_pair(folder, prompts, decoding, target, self.data.seed)
            figures, drafter.profile = validation_figures(fitted, drafter, self.k), fitted.profile
            trainer.report(figures)
            save_drafter(drafter, folder, self.recipe, step | figures)
            log.info("The new target is in %s", out / "target")
        return trainer.progress

    def _joint(self, feed: Order) -> Joint:
        return Joint(self._unroll(feed), self.data.source, self.settings.mtp_weight)

    def _unroll(self, feed: Order) -> Unroll:
        return make_training_model(self._first_drafter(feed), self.objective, self.settings, self.k, feed)

    def _first_drafter(self, feed: Order) -> TrainableDrafter:
        if self.init:
            drafter = self.init.read()
            drafter.profile = None
            return drafter
        source = self.data.source
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            return self.kind(
                self.drafter, source, feed.frequent_tokens(source.sizes.vocabulary, self.drafter.vocabulary)
            )
