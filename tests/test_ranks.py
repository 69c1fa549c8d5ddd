import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import forked
import pytest
import tiny
import torch
from forked import CLOSE, launch, logged, needs_deepspeed, rank, stopping, succeed, tensors
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from foredraft import cli, stages
from foredraft.data.corpus import Corpus, shard_path, write_shard
from foredraft.data.stage import DataStage
from foredraft.inference.settings import EvalSettings, SweepSettings
from foredraft.models.common import ranks
from foredraft.models.errors import ForedraftError
from foredraft.train import trainer
from foredraft.train.feed import Feed
from foredraft.train.optim.muon import Muon
from foredraft.train.trainer import Trainer
from foredraft.train.validation import Validation

pytestmark = forked.on_cpu
STRATEGIES = [
    ("ddp", "muon"),
    ("fsdp", "muon"),
    ("fsdp", "adamw"),
    pytest.param("zero1", "adamw", marks=needs_deepspeed),
    pytest.param("zero2", "adamw", marks=needs_deepspeed),
]


def small(source, out, prompts, **train):
    config = tiny.config(source, out, prompts, **{"steps": 4, "batch_tokens": 128, "validate_every": 4} | train)
    config.data.batch_size = 8
    return config


def troubled(config, stop_after=None):
    """The second step has a NaN in one pass."""
    step, packed, spoiled = Trainer.step, Feed.packed, []

    def watched(trainer, batches):
        spoiled[:] = batches[1:2] if trainer.progress.step == 1 else []
        return step(trainer, batches)

    def poisoned(feed, batch):
        rows = packed(feed, batch)
        return replace(rows, taps=rows.taps * torch.nan) if batch in spoiled else rows

    with patch.object(Trainer, "step", watched), patch.object(Feed, "packed", poisoned):
        stopping(config, stop_after)


@pytest.mark.parametrize(("strategy", "optimizer"), STRATEGIES)
def test_two_ranks_match_one_process_through_a_nan_and_a_stop(source, prompts, tmp_path, strategy, optimizer):
    one, two = tmp_path / "one", tmp_path / "two"
    troubled(small(source, one, prompts, accumulation=4, optimizer=optimizer))
    config = small(source, two, prompts, accumulation=2, optimizer=optimizer, strategy=strategy)
    ended = launch(2, troubled, config, 3)
    assert [end.status for end in ended] == [143, 143], ended
    succeed(2, troubled, config)
    # Orthogonalising magnifies the last bits of a sum.
    torch.testing.assert_close(tensors(two), tensors(one), **CLOSE | ({"atol": 1e-3} if optimizer == "muon" else {}))
    assert logged(two, "skipped") == [0, 1, 1, 1]
    assert logged(two, "loss") == pytest.approx(logged(one, "loss"), rel=1e-3, nan_ok=True)


def step_both_muons():
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    whole = [torch.randn(shape) for shape in ((7, 12), (12, 5), (1, 4))]  # uneven shards, and an empty one
    cut = [distribute_tensor(each.clone(), mesh, [Shard(0)]) for each in whole]
    optimizers = [Muon(each, 0.1, 0.1, torch.float32, {each[0]: [4, 3]}) for each in (whole, cut)]
    for _ in range(3):
        for plain, sharded in zip(whole, cut, strict=True):
            plain.grad = torch.randn_like(plain)
            sharded.grad = distribute_tensor(plain.grad.clone(), mesh, [Shard(0)])
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close([each.full_tensor() for each in cut], whole, atol=0, rtol=0)


def test_muon_on_shards_takes_exactly_the_steps_on_whole_matrices():
    succeed(2, step_both_muons)


def sweep(configs):
    for config in configs:
        stages.train(config)


@needs_deepspeed
@pytest.mark.parametrize("kind", ["dspark", "medusa"])
def test_one_launch_runs_every_strategy_on_ranks_that_unroll_to_different_depths(source, tmp_path, kind):
    """Of three prompts, two are trained on, one a rank. One has a single anchor, which leaves part of Medusa idle."""
    prompts = tiny.write_prompts(tmp_path / "prompts.jsonl", tiny.texts(3))

    def config(name, **train):
        made = small(source, tmp_path / name, prompts, batch_tokens=1, optimizer="adamw", **train)
        made.data.folder, made.objective.name = str(tmp_path / "answers"), "sync"
        made.drafter.kind = kind
        return made

    make_uneven(stages.data(config("one")))
    stages.train(config("one", accumulation=2))
    names = "zero2", "fsdp", "ddp", "zero1"
    succeed(2, sweep, [config(name, strategy=name) for name in names])
    for name in names:
        torch.testing.assert_close(tensors(tmp_path / name), tensors(tmp_path / "one"), **CLOSE)


def make_uneven(folder):
    corpus = Corpus.open(folder)
    samples = [corpus[index] for index in range(3)]
    for index, answer in zip(corpus.split(1)[0], ([7, 1], [*range(5, 20)]), strict=True):
        samples[index] = samples[index]._replace(answer=answer)
    write_shard(shard_path(folder, 0), samples, {"dropped": {}, "cut": {}})


@needs_deepspeed
def test_a_run_goes_on_under_another_strategy_and_number_of_ranks(source, prompts, tmp_path):
    def config(name, **train):
        return small(source, tmp_path / name, prompts, optimizer="adamw", **train)

    troubled(config("one", accumulation=2))
    for count, strategy, stop in (2, "zero2", 1), (2, "fsdp", 3):
        assert launch(count, troubled, config("mixed", strategy=strategy), stop)[0].status == 143
    troubled(config("mixed", accumulation=2))
    torch.testing.assert_close(tensors(tmp_path / "mixed"), tensors(tmp_path / "one"), **CLOSE)


def test_what_cannot_work_is_refused_by_its_key(source, prompts, tmp_path, monkeypatch):
    with pytest.raises(ForedraftError, match=r"train\.optimizer=muon must be adamw under train\.strategy=zero2"):
        small(source, tmp_path, prompts, strategy="zero2")
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(ForedraftError, match=r"train\.strategy=ddp must be fsdp"):
        stages.train(small(source, tmp_path, prompts))
    monkeypatch.setenv("ACCELERATE_USE_MEGATRON_LM", "true")
    with pytest.raises(ForedraftError, match="set to use MEGATRON_LM"):
        stages.train(small(source, tmp_path, prompts, strategy="fsdp"))
    assert not any(tmp_path.iterdir())


def as_one_of_two_without_a_local_rank():
    os.environ.update(WORLD_SIZE="2", RANK="1")
    ranks.make_current = lambda _: None
    ranks.Ranks(torch.device("cuda"))


def test_ranks_on_devices_that_would_form_no_group_are_refused():
    (ended,) = launch(1, as_one_of_two_without_a_local_rank)
    assert "foredraft: WORLD_SIZE is set, and LOCAL_RANK is not" in ended.stderr


def command(*arguments):
    sys.argv = ["foredraft", *arguments]
    cli.main()
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("zero2", marks=needs_deepspeed)])
def test_a_command_trains_in_bfloat16_and_ends_its_group(source, prompts, tmp_path, strategy):
    overrides = f"""out={tmp_path} target.name={source.name} data.path={prompts} data.max_new_tokens=8
        train.steps=1 train.optimizer=adamw train.strategy={strategy}"""
    succeed(2, command, "train", *overrides.split())
    assert logged(tmp_path, "skipped") == [0]


def with_a_fast_clock(config):
    ticks, saves = iter(range(0, 10**9, 1000 if rank() else 1)), []
    trainer.perf_counter, trainer.save_state = lambda: next(ticks), lambda *_: saves.append(1)
    stages.train(config)
    assert len(saves) == config.train.steps


def test_all_ranks_save_when_the_clock_of_one_says_so(source, prompts, tmp_path):
    succeed(2, with_a_fast_clock, small(source, tmp_path, prompts, strategy="fsdp"))


def failing(config, culprit, owner, name):
    def fail(*_):
        raise ForedraftError("the cause")

    if rank() == culprit:
        setattr(owner, name, fail)
    stages.train(config)


@pytest.mark.parametrize(
    ("culprit", "owner", "name"), [(1, DataStage, "write_shards"), (1, Feed, "packed"), (0, Validation, "run")]
)
def test_a_failure_on_one_rank_ends_the_other_with_one_line(source, prompts, tmp_path, culprit, owner, name):
    ended = launch(2, failing, small(source, tmp_path, prompts), culprit, owner, name)
    assert [end.status for end in ended] == [1, 1]
    assert ended[culprit].stderr.endswith("foredraft: the cause\n")
    assert "foredraft: another rank has stopped" in ended[1 - culprit].stderr.splitlines()[-1]
    assert not any("Traceback" in end.stderr for end in ended)


def on_its_own_disk(config):
    ranks.VISIBILITY_SECONDS = 0
    stages.train(replace(config, out=str(Path(config.out, str(rank())))))


def test_ranks_that_share_no_disk_are_refused_before_any_work(source, prompts, tmp_path):
    for ended in launch(2, on_its_own_disk, small(source, tmp_path, prompts)):
        assert "rank 1 cannot see" in ended.stderr
    assert not list(tmp_path.rglob("*.safetensors"))


def test_evaluation_on_two_ranks_gives_the_figures_and_answers_of_one(source, prompts, checkpoints, tmp_path):
    def config(name):
        made = replace(tiny.config(source, tmp_path / name, prompts), checkpoint=checkpoints["eagle3"])
        made.eval = EvalSettings(path=prompts, limit=5, modes=["ar", "sd"], sweep=SweepSettings(k=[2, 3]))
        made.decode.temperature = 0.7
        return made

    one = stages.evaluate(config("one"))
    succeed(2, stages.evaluate, config("two"))
    two = json.loads((tmp_path / "two" / "results.json").read_text())
    assert all(row.pop("projected_speedup") > 0 for row in one["sweep"] + two["sweep"])  # it rests on timings
    assert (two["ranks"], two["prompts"], two["sweep"]) == (2, 5, one["sweep"])
    assert two["modes"]["sd"]["tokens_per_round"] == one["modes"]["sd"]["tokens_per_round"]
    assert len({(tmp_path / name / "generations.jsonl").read_text() for name in ("one", "two")}) == 1


def test_two_ranks_grow_a_run_as_one_process_does(source, prompts, tmp_path):
    def phases(name, **train):
        first, second = (small(source, tmp_path / name, prompts, steps=n, optimizer="adamw", **train) for n in (2, 4))
        first.data.limit = 10
        return [first, second]

    sweep(phases("one", accumulation=2))
    succeed(2, sweep, phases("two", strategy="fsdp"))
    torch.testing.assert_close(tensors(tmp_path / "two"), tensors(tmp_path / "one"), **CLOSE)
    assert len(logged(tmp_path / "two", "loss")) == 4


def gloo_threads_end():
    def running():
        return any("gloo" in path.read_text() for path in Path("/proc/self/task").glob("*/comm"))

    ranks.Ranks(torch.device("cpu")).wait()
    assert running()
    ranks.disband()
    assert not running()


@pytest.mark.skipif(sys.platform != "linux", reason="threads are listed in /proc")
def test_no_thread_of_gloo_outlives_a_command():
    """One that is at work while Python shuts down aborts the process."""
    succeed(2, gloo_threads_end)
