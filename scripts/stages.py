"""The stages, as the commands run them and as Python calls them. Each checks all its input before long work."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from foredraft.conf.schema import QUICK_START_TARGET, Config
from foredraft.data.corpus import Corpus, shard_path
from foredraft.data.prompts.evaluation import held_out_prompts, read_prompts
from foredraft.data.stage import DataStage
from foredraft.data.states import delete_states
from foredraft.inference.engine import open_models
from foredraft.inference.evaluation.evaluate import Evaluation
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.speedups.allocator import keep_freed_memory, return_freed_memory
from foredraft.models.common.files import check_stamp, read_stamp, stamp
from foredraft.models.common.hardware import choose_dtype, explaining_out_of_memory, pick_device
from foredraft.models.common.ranks import Ranks, naming_lost_ranks
from foredraft.models.drafter import drafter_class
from foredraft.models.errors import ForedraftError, require
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.export import check_free, export_drafter
from foredraft.models.formats.runtimes import DEFAULT_FORMAT, adapt, check_exportable, design
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source
from foredraft.train.settings import ObjectiveSettings
from foredraft.train.stage import TrainStage
from foredraft.train.trainer import on_sigterm, stop

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    checkpoint: Path
    results: dict[str, Any] | None  # None on all ranks but the first
    serve_command: str | None  # None if the drafter has no export in this format


def run(config: Config) -> Outcome:
    out, pipeline = out_folder(config), _Pipeline(config)
    plan = pipeline.plan_training()
    exports = _check_export(plan, out, config.format)
    target = str(out / "target") if config.train.joint else pipeline.source.name
    config = replace(config, target=replace(config.target, name=target))
    holds_out = config.eval.path is None and plan.settings.test_prompts > 0
    # Made now, so that bad settings are refused before the long work. Held-out prompts cannot be counted yet.
    checked = replace(config.eval, batch_sizes=[]) if holds_out else config.eval
    evaluation = _evaluation(replace(config, eval=checked), pipeline.source)
    pipeline.answer()
    corpus = Corpus.open(pipeline.answers)
    test = corpus.split(plan.settings.validation_prompts, plan.settings.test_prompts).test
    held_out = held_out_prompts(pipeline.source, corpus, test, config.eval.limit) if holds_out else []
    if held_out:
        evaluation = replace(evaluation, prompts=held_out, held_out=True)
    elif seen := sum(corpus.holds(prompt.tokens) for prompt in evaluation.prompts):
        log.warning("%d of the evaluation's prompts are also in the training data, which flatters the drafter", seen)
        evaluation = replace(evaluation, trained_on=seen)
    evaluation = replace(evaluation, settings=config.eval)
    pipeline.train(plan)
    del pipeline
    return_freed_memory()
    checkpoint = out / "drafter"
    if (results := evaluation.run(str(checkpoint), out, reuse=True)) is None:
        return Outcome(checkpoint, None, None)
    if not exports:
        return Outcome(checkpoint, results, None)
    return Outcome(checkpoint, results, export(replace(config, checkpoint=str(checkpoint), out=str(out / "export"))))


def _check_export(plan: TrainStage, out: Path, format: str | None) -> bool:
    """Whether `run` will end with an export. What stands in its way is said before the long work."""
    try:
        check_exportable(plan.drafter, plan.data.source, format or DEFAULT_FORMAT)
    except ForedraftError as reason:
        log.warning("The drafter will be trained and measured, but not exported: %s", reason)
        return False
    trained = (out / "train" / "summary.json").exists()
    check_free(out / "export", plan.open_result(out) if trained else None, format)
    return True


def data(config: Config) -> Path:
    """Returns the folder of answers."""
    pipeline = _Pipeline(config)
    pipeline.answer()
    return pipeline.answers


def train(config: Config) -> Path:
    """Returns the folder of the best drafter. Runs the data stage first, if it is needed."""
    pipeline = _Pipeline(config)
    plan = pipeline.plan_training()
    pipeline.answer()
    pipeline.train(plan)
    return out_folder(config) / "drafter"


def evaluate(config: Config) -> dict[str, Any] | None:
    """Returns what it wrote to `results.json`; on ranks other than the first, None."""
    source, _ = open_models(config.checkpoint, config.target, config.eval.modes)
    return _evaluation(config, source).run(config.checkpoint, out_folder(config), reuse=False)


def export(config: Config) -> str:
    """Returns the command that serves the export."""
    if config.checkpoint is None:
        raise ForedraftError("checkpoint is not set: name the drafter to export")
    k = None if config.decode.k == "auto" else config.decode.depth
    return export_drafter(Checkpoint(config.checkpoint, config.target.name), config.format, out_folder(config), k)


def out_folder(config: Config) -> Path:
    out = Path(config.out).expanduser()
    if out.is_file():
        raise ForedraftError(f"out={config.out} is a file, not a folder")
    return out


def answers_folder(config: Config) -> Path:
    return Path(config.data.folder).expanduser() if config.data.folder else out_folder(config) / "data"


def trained_k(config: Config) -> int:
    return config.objective.k or config.decode.depth


def _evaluation(config: Config, source: Source) -> Evaluation:
    return Evaluation(read_prompts(source, config.eval), config.decode, config.eval, config.target, config.seed)


def _is_from_0_3(stamped: dict[str, Any]) -> bool:
    """Whether release 0.3.0 or an earlier one began this training. Its defaults differ."""
    return bool(stamped) and "train.test_prompts" not in stamped


def _as_begun(config: Config, device: torch.device) -> Config:
    """With each `auto` dtype chosen, and test prompts only from the user's data. Stored work goes on as it began."""

    def dtype(key: str, given: str, stamped: dict[str, Any]) -> str:
        return choose_dtype(stamped.get(key, given) if given == "auto" else given, device)

    answered, trained = read_stamp(answers_folder(config)), read_stamp(out_folder(config) / "train")
    data = replace(config.data, dtype=dtype("data.dtype", config.data.dtype, answered))
    train = replace(config.train, dtype=dtype("train.dtype", config.train.dtype, trained))
    objective = replace(config.objective)
    if any(part.path is None for part in data.parts.values()):
        train.test_prompts = 0
    if _is_from_0_3(trained):
        train.test_prompts = 0
        for key in "stride", "vocabulary":
            if getattr(objective, key) == getattr(ObjectiveSettings, key):
                setattr(objective, key, trained.get(f"objective.{key}", getattr(objective, key)))
        if train.learning_rate is None and trained.get("train.learning_rate") == train.scratch_learning_rate:
            train.learning_rate = train.scratch_learning_rate  # with init too
    return replace(config, data=data, train=train, objective=objective)


class _Pipeline:
    """What the data and training stages share: the ranks, the folder, and a target that is loaded at most once."""

    def __init__(self, config: Config) -> None:
        if config.checkpoint is not None:
            raise ForedraftError("checkpoint is for evaluate, generate and export: to train from a drafter, set init")
        require(not config.dry_run, "dry_run", "true", "false here: from Python, call foredraft.dry_run.needs")
        device = pick_device(config.target.device, "target.device")
        self.config = config = _as_begun(config, device)
        self.out = out_folder(config)
        self.init = Checkpoint(config.init, config.target.name, "init") if config.init else None
        self.source = self.init.target if self.init else Source(config.target.name or QUICK_START_TARGET)
        self.source.template |= config.target.template
        self.answers = answers_folder(config)
        self.data = DataStage(self.source, config.data, config.seed, self.answers, self._tapped_states())
        check_stamp(self.answers, self.data.stamp())
        placed: dict[str, Any] = {"device": device, "devices": config.target.devices, "compile": config.target.compile}
        self.verifier = cache(partial(load_verifier, self.source, **placed))
        self.ranks = Ranks(device)
        own = not self.ranks.launched or device.index in (None, self.ranks.local_index)
        require(own, "target.device", device, "null under a launcher, which gives each rank its own")

    @cached_property
    def drafter(self) -> DrafterSettings:
        """The architecture to train. That of `init` is adapted in place."""
        config, stamped = self.config, read_stamp(self.out / "train")
        if self.init is None:
            settings = design(config.drafter, self.source, config.format)
        else:
            settings = adapt(self.init.settings, self.source, config.format) if config.format else self.init.settings
        if _is_from_0_3(stamped) and settings.kind == "mtp":  # it followed an older vLLM
            unset = [
                key for key in ("taps", "norm_output") if getattr(config.drafter, key) == getattr(DrafterSettings, key)
            ]
            settings = replace(settings, **{key: stamped[f"drafter.{key}"] for key in unset})
        if self.init:
            self.init.settings = settings
        return settings

    def _tapped_states(self) -> tuple[int, ...]:
        """What training reads of the target: the drafter's taps, and the last state for the teacher."""
        layers = self.source.layers
        if not self.config.train.joint:
            with suppress(ForedraftError):  # training refuses such a drafter, and the data stage needs none
                return tuple(sorted({*drafter_class(self.drafter.kind).choose_taps(self.drafter, layers), layers + 1}))
        return ()

    def plan_training(self) -> TrainStage:
        config, k, drafter = self.config, trained_k(self.config), self.drafter
        asked = config.drafter if self.init else drafter
        plan = TrainStage(
            self.data, asked, config.objective, config.train, k, self.ranks.count, self.init, asdict(config)
        )
        plan.check(self.out)
        return plan

    def answer(self) -> None:
        shards = [shard_path(self.answers, shard) for shard in range(self.data.shards)]
        with (
            self._stage(self.answers, self.data.stamp(), shards) as unfinished,
            explaining_out_of_memory("data.batch_size"),
        ):
            ranks, load = self.ranks, partial(self.verifier, self.config.data.dtype)
            if unfinished:
                with on_sigterm(partial(stop, "the finished shards are saved")):
                    self.data.write_shards(load, ranks.index, ranks.count)
                    for shard in shards[-ranks.count :]:  # each rank's last
                        ranks.see(shard)
                if ranks.first:
                    self.data.finish()
            else:
                Corpus.open(self.answers)  # refuses a shard that is cut off

    def train(self, plan: TrainStage) -> None:
        with (
            self._stage(self.out / "train", plan.stamp()) as unfinished,
            explaining_out_of_memory("train.batch_tokens"),
        ):
            if unfinished:
                if self.config.train.dtype != self.config.data.dtype or self.config.train.joint:
                    self.verifier.cache_clear()
                load = partial(self.verifier, self.config.train.dtype)
                plan.run(self.out, Corpus.open(self.answers), load, self.ranks)
                if self.ranks.first and self.config.data.folder is None:  # other runs may read a shared folder's
                    delete_states(self.answers)
        if self.ranks.first:
            plan.open_result(self.out).remember_target()
        self.ranks.wait()

    @contextmanager
    def _stage(self, folder: Path, settings: dict[str, Any], files: Sequence[Path] = ()) -> Iterator[bool]:
        """Holds the folder, and yields whether there is work left in it. A finished stage has all its `files`."""
        ranks = self.ranks

        def finished() -> bool:
            return ranks.agree(all(path.exists() for path in (folder / "summary.json", *files)))

        with ExitStack() as held:
            if not finished():
                held.enter_context(ranks.holding(folder))
                held.enter_context(naming_lost_ranks())
            # Since this run was planned, and up to the moment of the lock, another may have worked here.
            unfinished = not finished()
            if unfinished:
                keep_freed_memory()
                if ranks.first:
                    stamp(folder, settings)
                ranks.see(folder / "settings.json")
            else:
                check_stamp(folder, settings)
                log.info("Reusing the finished %s", folder)
            yield unfinished
        ranks.see(folder / "summary.json")
