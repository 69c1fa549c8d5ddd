"""The training stage: checked first, then put together and run."""

from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator

from foredraft.data.answering import DataPlan
from foredraft.data.corpus import Corpus
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.verifier import Verifier
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.drafter import TrainableDrafter, drafter_class
from foredraft.models.errors import ForedraftError, require
from foredraft.models.files import check_stamp, has_files, write_json
from foredraft.models.hardware import DTYPES
from foredraft.models.settings import DrafterSettings
from foredraft.train.feed import Feed
from foredraft.train.objectives import make_objective
from foredraft.train.settings import INCIDENTAL, ObjectiveSettings, TrainSettings
from foredraft.train.trainer import Trainer
from foredraft.train.unroll import Unroll
from foredraft.train.validation import Validation


@dataclass
class TrainPlan:
    data: DataPlan
    drafter: DrafterSettings
    objective: ObjectiveSettings
    settings: TrainSettings
    k: int
    ranks: int
    init: Checkpoint | None = None  # its architecture and vocabulary then stand in place of `drafter`

    def __post_init__(self) -> None:
        if self.init:
            defaults, stored = asdict(DrafterSettings()), asdict(self.init.settings)
            for key, value in asdict(self.drafter).items():
                require(value in (defaults[key], stored[key]), f"drafter.{key}", value, f"{stored[key]}, as in init")
            self.drafter = self.init.settings
        self.kind = drafter_class(self.drafter.kind)
        self.taps = self.kind.choose_taps(self.drafter, self.data.source.layers)

    def stamp(self) -> dict[str, Any]:
        """All that the trained weights depend on."""
        train = {key: value for key, value in asdict(self.settings).items() if key not in INCIDENTAL}
        train["accumulation (times ranks)"] = train.pop("accumulation") * self.ranks
        return self.data.stamp() | {
            "drafter": asdict(self.drafter),
            "objective": asdict(replace(self.objective, k=self.k)),
            "train": train,
            "init (weights)": self.init and self.init.digest,
            "seed": self.data.seed,
        }

    def check(self, out: Path) -> None:
        check_stamp(out / "train", self.stamp())
        if has_files(out / "drafter") and not has_files(out / "train"):
            raise ForedraftError(f"{out / 'drafter'} holds files that this run did not write: change out")
        if (out / "train" / "summary.json").exists() and not has_files(out / "drafter"):
            raise ForedraftError(f"{out / 'drafter'} is gone: delete {out / 'train'} to train it again")

    def run(self, out: Path, corpus: Corpus, verifier: Verifier, accelerator: Accelerator) -> None:
        source, dtype = self.data.source, DTYPES[self.settings.dtype]
        decoding = DecodeSettings(k=self.k, temperature=self.data.settings.temperature)
        verifier.configure(decoding, self.taps)
        feed = Feed(corpus, verifier, self.settings, self.data.seed, self.ranks)
        drafter = self._first_drafter(feed)
        drafter.embedding.to(dtype)
        drafter.head.weight.requires_grad &= self.settings.head
        teacher_head = source.head()[drafter.vocabulary].to(dtype)
        stride = self.objective.stride if self.objective.name == "ssd" else 1
        unroll = Unroll(drafter, make_objective(self.objective, self.k), teacher_head, stride).to(verifier.device)

        versions = {package: version(package) for package in ("foredraft", "torch", "transformers")}
        recipe = self.stamp() | {"versions": versions}
        if self.settings.wandb:
            accelerator.init_trackers(self.settings.wandb, recipe, {"wandb": {"dir": out / "train"}})
        trainer = Trainer(drafter, unroll, feed, Validation(feed, decoding, self.data.seed), accelerator, out, recipe)
        trainer.run(validate_first=self.init is not None)
        for tracker in accelerator.trackers:
            tracker.finish()
        if accelerator.is_main_process:
            write_json(out / "train" / "summary.json", asdict(trainer.progress))

    def _first_drafter(self, feed: Feed) -> TrainableDrafter:
        if self.init:
            drafter = self.init.read()
            drafter.profile = None
            return drafter
        source = self.data.source
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.data.seed)
            return self.kind(
                self.drafter, source, feed.frequent_tokens(source.sizes.vocabulary, self.drafter.vocabulary)
            )
