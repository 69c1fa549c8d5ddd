"""Nothing is lost to a kill, a SIGTERM, a full disk or a second run."""

import os
import resource
import signal
import sys
from itertools import count
from random import Random
from typing import NamedTuple
from unittest.mock import patch

import forked
import pytest
import tiny
import torch
from forked import launch, logged, rank, stopping, succeed, tensors

from foredraft import stages
from foredraft.data.corpus import Corpus
from foredraft.data.stage import DataStage
from foredraft.models.common.files import sole_writer
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.train.trainer import Trainer

pytestmark = forked.on_cpu
KILLS = int(os.environ.get("FOREDRAFT_KILLS", 6))  # of each stage; 20 is a thorough check, and takes minutes


class Moment(NamedTuple):
    """Counted from the start of a stage's work, not timed, so that a seed always gives the same."""

    saves: int  # that come first
    calls: int | None  # of any function after those; None is the middle of the next save


def die_at(moments, stage, config):
    moment, saves, calls, fsync = moments[rank()], count(1), count(), os.fsync

    def watch(*_):
        if next(calls) == moment.calls:
            os.kill(os.getpid(), signal.SIGKILL)

    def saving(descriptor):
        number = next(saves)
        if moment.calls is None and number > moment.saves:
            os.truncate(f"/dev/fd/{descriptor}", os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)
        if number == moment.saves:
            sys.setprofile(watch)

    def armed(work):
        def run(*arguments, **more):
            os.fsync = saving
            sys.setprofile(None if moment.saves else watch)
            return work(*arguments, **more)

        return run

    DataStage.write_shards, Trainer.run = armed(DataStage.write_shards), armed(Trainer.run)
    stage(config)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    source = tiny.make_target(folder / "target", num_hidden_layers=2)
    prompts = tiny.write_prompts(folder / "prompts.jsonl", tiny.texts(120))

    def config(out, **train):
        made = tiny.config(source, out, prompts, **{"batch_tokens": 96, "validation_prompts": 2} | train)
        made.drafter.taps, made.data.max_new_tokens = [0, 1, 2], 12
        return made

    return config


def files_in(out):
    return sorted(str(path.relative_to(out)) for path in out.rglob("*") if path.is_file())


@pytest.mark.parametrize(("ranks", "strategy"), [(1, "ddp"), (2, "fsdp")])
def test_killed_again_and_again_a_run_ends_as_an_unbroken_one(small, tmp_path, ranks, strategy):
    whole, broken = (
        small(tmp_path / name, steps=2 * KILLS + 4, validate_every=4, save_every_minutes=0, strategy=strategy)
        for name in "ab"
    )
    whole.data.batch_size = broken.data.batch_size = 1
    whole.data.limit = broken.data.limit = 6 * KILLS
    succeed(ranks, stages.train, whole)
    random = Random(ranks)
    for stage in stages.data, stages.train:
        for _ in range(KILLS):
            moments = [
                Moment(random.randrange(3), random.choice([None, random.randrange(20000)])) for _ in range(ranks)
            ]
            ended = launch(ranks, die_at, moments, stage, broken)
            assert -signal.SIGKILL in [end.status for end in ended], ended
            assert not any("Traceback" in end.stderr for end in ended), ended
            if (tmp_path / "b" / "drafter" / "model.safetensors").exists():
                Checkpoint(str(tmp_path / "b" / "drafter")).read()
        assert len(tensors(tmp_path / "b")) > KILLS // 2  # the kills did not all come before the work
        succeed(ranks, stage, broken)
    torch.testing.assert_close(tensors(tmp_path / "b"), tensors(tmp_path / "a"), atol=0, rtol=0)
    for key in "loss", "validation/tokens_per_round":
        assert logged(tmp_path / "b", key) == logged(tmp_path / "a", key)
    assert files_in(tmp_path / "b") == files_in(tmp_path / "a")


def terminated_in_the_second_shards_save(config):
    saves, fsync = count(1 if rank() else 0), os.fsync  # the first rank also saves the settings

    def saving(descriptor):
        if next(saves) == 4:  # each shard's states come before it
            os.kill(os.getpid(), signal.SIGTERM)
        fsync(descriptor)

    with patch.object(os, "fsync", saving):
        stages.data(config)


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_ends_the_data_stage_with_its_finished_shards(small, tmp_path, ranks):
    whole, broken = small(tmp_path / "a"), small(tmp_path / "b")
    whole.data.batch_size = broken.data.batch_size = 30
    for ended in launch(ranks, terminated_in_the_second_shards_save, broken):
        assert ended.status == 143 and "The same command goes on" in ended.stderr
    kept = {path: path.stat().st_mtime_ns for path in (tmp_path / "b" / "data").glob("*shard*")}
    assert len(kept) == ranks
    assert list(Corpus.open(stages.data(broken))) == list(Corpus.open(stages.data(whole)))
    assert all(path.stat().st_mtime_ns == written for path, written in kept.items())


def on_a_full_disk(config, room):
    """The kernel refuses to let any file grow past `room` bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    stages.train(config)


@pytest.mark.parametrize(("ranks", "full"), [(1, "drafter/model"), (1, "train/state"), (2, "train/state")])
def test_a_full_disk_gives_one_line_and_leaves_the_last_checkpoint_whole(small, tmp_path, ranks, full):
    config = small(tmp_path, steps=12, validate_every=3, accumulation=2 // ranks)
    assert launch(ranks, stopping, config, 3)[0].status == 143
    before, file = tensors(tmp_path), tmp_path / f"{full}.safetensors"
    files = files_in(tmp_path)
    ended = launch(ranks, on_a_full_disk, config, file.stat().st_size - 1000)
    assert all(end.status == 1 and "Traceback" not in end.stderr for end in ended), ended
    assert ".safetensors cannot be written: " in ended[0].stderr.splitlines()[-1]
    kept = {name: tensor for name, tensor in before.items() if name.startswith(("train/state", full))}
    torch.testing.assert_close({name: tensors(tmp_path)[name] for name in kept}, kept, atol=0, rtol=0)
    assert files_in(tmp_path) == files
    stages.train(small(tmp_path, steps=12, validate_every=3, accumulation=2))
    assert len(logged(tmp_path, "loss")) == 12


@pytest.mark.parametrize("stage", ["data", "train"])
def test_a_second_run_is_refused_on_all_its_ranks(small, tmp_path, stage):
    with sole_writer(tmp_path / stage):
        first, second = launch(2, stages.train, small(tmp_path))
    assert (first.status, second.status) == (1, 1)
    assert f"another run is writing to {tmp_path / stage}" in first.stderr
    assert not any((tmp_path / stage).glob("[!.]*"))
