"""Runs the data and training stages on all ranks, with one lock a folder and a target that is loaded at most once."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import torch

from foredraft.conf.defaults import follow_target
from foredraft.conf.schema import QUICK_START_TARGET, Config
from foredraft.data.corpus import shard_path
from foredraft.data.dataset import open_stored, stored_folder
from foredraft.data.stage import DataStage
from foredraft.data.states import delete_states
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.speedups.allocator import keep_freed_memory
from foredraft.models.common import older_stamps
from foredraft.models.common.hardware import choose_dtype, explaining_out_of_memory, pick_device
from foredraft.models.common.ranks import Ranks, naming_lost_ranks
from foredraft.models.common.stamps import Stamp, read_stamp
from foredraft.models.drafter import drafter_class
from foredraft.models.errors import ForedraftError, require
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.runtimes import adapt, design
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source
from foredraft.models.targets.pretrained import require_libraries
from foredraft.train.stage import TrainStage
from foredraft.train.tap_server import check_servable
from foredraft.train.trainer import on_sigterm, stop

log = logging.getLogger(__name__)


def out_folder(config: Config) -> Path:
    out = Path(config.out).expanduser()
    if out.is_file():
        raise ForedraftError(f"out={config.out} is a file, not a folder")
    return out


def data_folder(config: Config) -> Path:
    if stored := stored_folder(config.data):
        return stored
    return Path(config.data.folder).expanduser() if config.data.folder else out_folder(config) / "data"


class Pipeline:
    def __init__(self, config: Config) -> None:
        if config.checkpoint is not None:
            raise ForedraftError("checkpoint is for evaluate, generate and export: to train from a drafter, set init")
        require(not config.dry_run, "dry_run", "true", "false here: from Python, call foredraft.dry_run.needs")
        device = pick_device(config.target.device, "target.device")
        self.out = out_folder(config)
        self.init = Checkpoint(config.init, config.target.name, "init") if config.init else None
        self.source = self.init.target if self.init else Source(config.target.name or QUICK_START_TARGET)
        self.source.template |= config.target.template
        if config.train.server.url:
            check_servable(self.source)
        else:
            require_libraries(self.source, device)
        config = follow_target(_as_begun(config, device), self.source, data_folder(config), self.out / "train")
        self.config = config
        self.data: DataStage | None = None  # stored samples need no data stage
        if stored := stored_folder(config.data):
            self.dataset = open_stored(self.source, stored, config.data.limit, config.seed)
        else:
            self.data = DataStage(self.source, config.data, config.seed, data_folder(config), self._tapped_states())
            self.dataset = self.data.dataset
        placement: dict[str, Any] = {"devices": config.target.devices, "compile": config.target.compile}
        self.verifier = cache(partial(load_verifier, self.source, device=device, **placement))
        self.ranks = Ranks(device)
        on_local_device = not self.ranks.launched or device.index in (None, self.ranks.local_index)
        require(on_local_device, "target.device", device, "null under a launcher, which gives each rank its own")

    @cached_property
    def drafter(self) -> DrafterSettings:
        """The architecture to train. That of `init` is adapted in place."""
        config = self.config
        if self.init is None:
            settings = design(config.drafter, self.source, config.format)
        else:
            settings = adapt(self.init.settings, self.source, config.format) if config.format else self.init.settings
        settings = older_stamps.drafter_as_begun(settings, config.drafter, read_stamp(self.out / "train"))
        if self.init:
            self.init.settings = settings
        return settings

    def _tapped_states(self) -> tuple[int, ...]:
        """What training reads of the target: the drafter's taps, and the last state for the teacher."""
        if not self.config.train.joint:
            with suppress(ForedraftError):  # training refuses such a drafter, and the data stage needs none
                taps = drafter_class(self.drafter.kind).choose_taps(self.drafter, self.source.layers)
                return tuple(sorted({*taps, self.source.layers + 1}))
        return ()

    def train_stage(self) -> TrainStage:
        config, drafter = self.config, self.drafter
        if self.dataset.self_written:  # test prompts are to stand for the user's traffic
            config = replace(config, train=replace(config.train, test_prompts=0))
        return TrainStage(
            out=self.out,
            dataset=self.dataset,
            drafter=config.drafter if self.init else drafter,
            objective=config.objective,
            settings=config.train,
            k=config.trained_k(drafter),
            ranks=self.ranks.count,
            init=self.init,
            config=asdict(config),
        )

    def answer(self) -> None:
        if self.data is None:
            log.info("Taking the %d stored samples in %s as they are", len(self.dataset.open()), self.dataset.folder)
            return
        data, ranks = self.data, self.ranks
        with self._holding(data) as unfinished, explaining_out_of_memory("data.batch_size"):
            if not unfinished:
                self.dataset.open()  # refuses a damaged shard
                return
            with on_sigterm(partial(stop, "the finished shards are saved")):
                data.write_shards(partial(self.verifier, self.config.data.dtype), ranks.index, ranks.count)
                for shard in range(data.shards)[-ranks.count :]:  # each rank's last
                    ranks.wait_for(shard_path(data.folder, shard))
            if ranks.first:
                data.finish()

    def train(self, training: TrainStage) -> None:
        config, ranks = self.config, self.ranks
        with self._holding(training) as unfinished, explaining_out_of_memory("train.batch_tokens"):
            if unfinished:
                if config.train.dtype != config.data.dtype or config.train.joint:
                    self.verifier.cache_clear()
                training.run(partial(self.verifier, config.train.dtype), ranks)
                # Other runs may read a shared folder's states. These go before the summary is written: were a kill to
                # leave them, a later phase would read them, rounded as they are.
                if ranks.first and config.data.folder is None and self.dataset.folder == self.out / "data":
                    delete_states(self.dataset.folder)
                if ranks.first:
                    training.finish()
        if ranks.first:
            training.open_result().remember_target()
        ranks.wait()

    @contextmanager
    def _holding(self, stage: DataStage | TrainStage) -> Iterator[bool]:
        """Yields whether the stage has work left, and if so holds its folder."""
        ranks = self.ranks
        with ExitStack() as held:
            unfinished = not ranks.agree(stage.finished())
            if unfinished:
                held.enter_context(ranks.holding(stage.folder))
                held.enter_context(naming_lost_ranks())
                ranks.wait()
                unfinished = not ranks.agree(stage.finished())  # another run may have worked here until the lock
            if unfinished:
                keep_freed_memory()
                if ranks.first:
                    stage.begin()
                ranks.wait_for(stage.folder / "settings.json")
            else:
                log.info("Reusing the finished %s", stage.folder)
            yield unfinished
        ranks.wait_for(stage.folder / "summary.json")


def _as_begun(config: Config, device: torch.device) -> Config:
    """With `auto` dtypes filled in. Stored work goes on with those that it began with."""

    def dtype(key: str, given: str, stamped: Stamp) -> str:
        return choose_dtype(stamped.get(key, given) if given == "auto" else given, device)

    answered, trained = read_stamp(data_folder(config)), read_stamp(out_folder(config) / "train")
    train = older_stamps.train_as_begun(config.train, trained)
    return replace(
        config,
        data=replace(config.data, dtype=dtype("data.dtype", config.data.dtype, answered)),
        train=replace(train, dtype=dtype("train.dtype", train.dtype, trained)),
        objective=older_stamps.objective_as_begun(config.objective, trained),
    )
