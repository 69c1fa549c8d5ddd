"""The four stages, as the commands run them and as Python calls them. Each checks all its input before long work."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.conf.defaults import decoding_for
from foredraft.conf.schema import Config
from foredraft.data.prompts.evaluation import held_out_prompts, read_prompts
from foredraft.inference.engine import open_models
from foredraft.inference.evaluation.evaluate import Evaluation
from foredraft.inference.speedups.allocator import return_freed_memory
from foredraft.models.block_drafter import BlockSettings
from foredraft.models.common.files import read_json, set_aside
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.export import check_free, export_drafter
from foredraft.models.formats.runtimes import DEFAULT_FORMAT, check_exportable
from foredraft.models.source import Source
from foredraft.pipeline import Pipeline, out_folder
from foredraft.train.stage import TrainStage

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    checkpoint: Path
    results: dict[str, Any] | None  # None on all ranks but the first, and with train.server.url
    serve_command: str | None  # None if the drafter has no export in this format


def data(config: Config) -> Path:
    """Returns the folder of answers."""
    pipeline = Pipeline(config)
    pipeline.answer()
    return pipeline.dataset.folder


def train(config: Config) -> Path:
    """Returns the folder of the best drafter. Runs the data stage first, if it is needed."""
    pipeline = Pipeline(config)
    training = pipeline.train_stage()
    pipeline.answer()
    pipeline.train(training)
    return training.out / "drafter"


def evaluate(config: Config) -> dict[str, Any] | None:
    """Returns what it wrote to `results.json`; on ranks other than the first, None."""
    source, _ = open_models(config.checkpoint, config.target, config.eval.modes)
    config = replace(config, decode=decoding_for(config, source))
    return _evaluation(config, source).run(config.checkpoint, out_folder(config), reuse=False)


def export(config: Config) -> str:
    """Returns the command that serves the export."""
    if config.checkpoint is None:
        raise ForedraftError("checkpoint is not set: name the drafter to export")
    k = None if config.decode.k == "auto" else config.decode.depth
    return export_drafter(Checkpoint(config.checkpoint, config.target.name), config.format, out_folder(config), k)


def run(config: Config) -> Outcome:
    """All four, but for evaluation if the target is not to be loaded here."""
    pipeline = Pipeline(config)
    training = pipeline.train_stage()
    out, checkpoint = training.out, training.out / "drafter"
    exports = _check_export(training, config.format)
    target = str(out / "target") if config.train.joint else training.source.name
    config = replace(config, target=replace(config.target, name=target), decode=pipeline.config.decode)
    if config.train.server.url:
        return _run_with_server(config, pipeline, training, exports)
    holds_out = config.eval.path is None and training.settings.test_prompts > 0
    # Made now, so that bad settings are refused before the long work. Held-out prompts cannot be counted yet.
    checkable = replace(config.eval, batch_sizes=[]) if holds_out else config.eval
    evaluation = _evaluation(replace(config, eval=checkable), training.source)
    evaluation.check_depths(training.drafter.drafts if isinstance(training.drafter, BlockSettings) else None)

    pipeline.answer()
    evaluation = _beside_training_data(evaluation, training, holds_out)
    evaluation = replace(evaluation, settings=config.eval)

    pipeline.train(training)
    del pipeline
    return_freed_memory()

    results = evaluation.run(str(checkpoint), out, reuse=True)
    command = _export_result(config, training) if exports and results is not None else None
    return Outcome(checkpoint, results, command)


def _run_with_server(config: Config, pipeline: Pipeline, training: TrainStage, exports: bool) -> Outcome:
    log.info("With train.server.url nothing is timed and no report is written: that takes the target's layers")
    pipeline.answer()
    pipeline.train(training)
    command = _export_result(config, training) if exports and pipeline.ranks.first else None
    return Outcome(training.out / "drafter", None, command)


def _export_result(config: Config, training: TrainStage) -> str:
    out = training.out
    if _may_replace_export(training):
        try:
            check_free(out / "export", training.open_result(), config.format)
        except ForedraftError:
            set_aside(out, ["export"])
    return export(replace(config, checkpoint=str(out / "drafter"), out=str(out / "export")))


def _evaluation(config: Config, source: Source) -> Evaluation:
    return Evaluation(read_prompts(source, config.eval), config.decode, config.eval, config.target, config.seed)


def _beside_training_data(evaluation: Evaluation, training: TrainStage, holds_out: bool) -> Evaluation:
    """On the run's test prompts if it has any. Otherwise it counts the prompts that the drafter is trained on."""
    corpus = training.dataset.open()
    if holds_out and len(test := training.split(corpus).test):
        prompts = held_out_prompts(training.source, corpus, test, evaluation.settings.limit)
        return replace(evaluation, prompts=prompts, held_out=True)
    if seen := sum(corpus.holds(prompt.tokens) for prompt in evaluation.prompts):
        log.warning("%d of the evaluation's prompts are also in the training data, which flatters the drafter", seen)
    return replace(evaluation, trained_on=seen)


def _check_export(training: TrainStage, format: str | None) -> bool:
    """Whether `run` will end with an export. What stands in its way is said before the long work."""
    try:
        check_exportable(training.drafter, training.source, format or DEFAULT_FORMAT)
    except ForedraftError as reason:
        log.warning("The drafter will be trained and measured, but not exported: %s", reason)
        return False
    if not _may_replace_export(training):
        check_free(training.out / "export", training.open_result() if training.finished() else None, format)
    return True


def _may_replace_export(training: TrainStage) -> bool:
    """In a run that has grown, an export of ours may be of an earlier phase's drafter."""
    path = training.out / "export" / "config.json"
    config = read_json(path) if training.grown and path.is_file() else None
    return isinstance(config, dict) and "foredraft" in config
