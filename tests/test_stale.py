"""Stale, damaged or foreign work is never passed off as a run's own."""

import hashlib
import json
import os
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from foredraft import stages, study
from foredraft.data.corpus import shard_path
from foredraft.data.stage import DataStage
from foredraft.inference.evaluation.compare import CompareSettings
from foredraft.inference.evaluation.report.comparison import format_comparison
from foredraft.inference.evaluation.report.conclusion import format_results
from foredraft.inference.settings import EvalSettings
from foredraft.inference.speedups import compiling
from foredraft.models.errors import ForedraftError
from foredraft.models.formats import hashing, weights
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.source import Source
from foredraft.train.trainer import Trainer


def small(source, out, prompts, **train):
    config = tiny.config(source, out, prompts, **{"steps": 2} | train)
    data = replace(config.data, max_new_tokens=8, batch_size=8)
    decode = replace(config.decode, mode="sd", max_new_tokens=8)
    return replace(config, data=data, decode=decode, eval=EvalSettings(modes=["ar", "sd"], path=prompts, limit=2))


def named(config, target):
    return replace(config, target=replace(config.target, name=target and str(target)))


def fine_tune(folder, name="model.layers.3.mlp.up_proj.weight"):
    """The least that can change: one number, in the middle of the model."""
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    tensors[name].view(-1)[-1] += 0.5
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def cut(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.fixture
def trained(source, prompts, tmp_path):
    """A finished run, whose target is a copy of its own."""
    shutil.copytree(source.name, tmp_path / "target")
    config = small(Source(str(tmp_path / "target")), tmp_path / "out", prompts)
    stages.train(config)
    return config


def test_every_tensor_counts(source, tmp_path):
    shutil.copytree(source.name, tmp_path, dirs_exist_ok=True)
    assert Source(str(tmp_path)).identity() == source.identity()
    digests = {source.digest}
    for name in source.weights:
        fine_tune(tmp_path, name)
        digests.add(Source(str(tmp_path)).digest)
    assert len(digests) == 1 + len(source.weights)


def test_a_large_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(hashing, "SMALLEST_REMEMBERED", 1)
    path, reads, read = tmp_path / "weights", [], hashing._read
    monkeypatch.setattr(hashing, "_read", lambda path: reads.append(path) or read(path))
    for content in b"base", b"tune":
        (tmp_path / "new").write_bytes(content)
        os.utime(tmp_path / "new", ns=(0, 0))
        (tmp_path / "new").replace(path)
        assert hashing.file_sha256(path) == hashing.file_sha256(path) == hashlib.sha256(content).hexdigest()
    assert len(reads) == 2


def test_the_hub_states_the_hashes_of_files_that_are_not_here(source, tmp_path, monkeypatch):
    tiny.reference(source).save_pretrained(tmp_path, max_shard_size="100KB")
    whole, absent = Source(str(tmp_path)).digest, next(tmp_path.glob("model-00002-*"))
    stated = {absent.name: hashing.file_sha256(absent)}
    absent.unlink()
    monkeypatch.setattr(weights, "hf_hub_url", lambda repository, name, revision: name)
    monkeypatch.setattr(weights, "get_hf_file_metadata", lambda name: SimpleNamespace(etag=stated[name]))
    partial = Source(str(tmp_path))
    partial.weights.on_hub = True
    assert not partial.weights.at_hand and partial.digest == whole


def test_a_fine_tune_in_the_targets_place_is_noticed(trained, tmp_path):
    fine_tune(tmp_path / "target")
    with pytest.raises(ForedraftError, match=r"made with target\.name \(files of weights\)"):
        stages.run(trained)
    with pytest.raises(ForedraftError, match=r"have changed since.*set target\.name"):
        Checkpoint(str(tmp_path / "out/drafter"))


@pytest.mark.parametrize(
    ("file", "change", "key"),
    [
        ("generation_config.json", {"repetition_penalty": 1.1}, "penalties"),
        ("tokenizer_config.json", {"eos_token": "<bot>"}, "end token"),
        ("config.json", {"rms_norm_eps": 0.1}, "sizes"),
    ],
)
def test_so_is_all_else_that_changes_its_answers(source, prompts, tmp_path, file, change, key):
    shutil.copytree(source.name, tmp_path / "target")
    config = named(small(source, tmp_path / "out", prompts), tmp_path / "target")
    stages.data(config)
    path = tmp_path / "target" / file
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(ForedraftError, match=key):
        stages.data(config)


def test_a_drafter_is_measured_on_a_fine_tune_adapted_to_it_and_compared(trained, tmp_path):
    base, tuned, drafter = tmp_path / "target", tmp_path / "tuned", str(tmp_path / "out/drafter")
    shutil.copytree(base, tuned)
    fine_tune(tuned)
    results = stages.evaluate(replace(named(trained, tuned), checkpoint=drafter))
    assert results["target"] == str(tuned) and f"other weights, those of {base}" in format_results(results)

    train = replace(trained.train, learning_rate=None)
    adapted = stages.train(replace(named(trained, tuned), init=drafter, out=str(tmp_path / "adapted"), train=train))
    assert Checkpoint(str(adapted)).target.name == str(tuned)
    assert Checkpoint(str(adapted)).recipe["train"]["learning_rate"] == 1e-3 < train.scratch_learning_rate

    for target, runs in (tuned, ["out"]), (None, ["out", "adapted"]):
        compare = CompareSettings(runs=[str(tmp_path / run) for run in runs])
        comparison = study.compare(replace(named(trained, target), compare=compare, out=str(tmp_path / "compared")))
        assert [(row["target"], row["arm"]) for row in comparison["rows"]] == [
            (str(each), run) for each in (base, tuned) for run in runs
        ]
        # The speed that lies beside the first drafter is of the fine-tune.
        assert ["sd_speed" in row for row in comparison["rows"] if row["arm"] == "out"] == [False, True]
        assert format_comparison(comparison).count(str(base)) > 1
    assert len(json.loads((tmp_path / "compared/earlier/1/comparison.json").read_text())["rows"]) == 2


def test_a_run_goes_on_after_its_target_has_moved(trained, tmp_path, monkeypatch):
    stages.run(trained)
    moved = (tmp_path / "target").rename(tmp_path / "moved")
    with pytest.raises(ForedraftError, match=r"no longer at .*: set target\.name"):
        Checkpoint(str(tmp_path / "out/drafter"))
    monkeypatch.setattr(Trainer, "run", None)
    outcome = stages.run(named(trained, moved))
    assert outcome.results["target"] == Checkpoint(str(outcome.checkpoint)).target.name == str(moved)
    assert "2 of these prompts are also in the training data" in format_results(outcome.results)
    assert str(moved) in outcome.serve_command and not (tmp_path / "out/earlier").exists()


def test_a_stage_that_another_run_finished_meanwhile_is_not_claimed(source, prompts, tmp_path, monkeypatch):
    ours, finish = small(source, tmp_path, prompts), DataStage.finish
    theirs = small(source, tmp_path, prompts, steps=3)
    theirs.data.folder = str(tmp_path / "their-answers")

    def let_them_overtake(stage):
        monkeypatch.undo()
        stages.train(theirs)
        finish(stage)

    monkeypatch.setattr(DataStage, "finish", let_them_overtake)
    with pytest.raises(ForedraftError, match=r"made with train\.steps=3, not 2"):
        stages.train(ours)


def test_a_missing_shard_is_answered_again_and_a_damaged_one_named(trained, tmp_path):
    shard = shard_path(tmp_path / "out/data", 1)
    whole = load_file(shard)["tokens"].clone()
    cut(shard)
    for stage in stages.data, stages.train:
        with pytest.raises(ForedraftError, match=rf"{shard.name} cannot be read.*Delete it"):
            stage(trained)
    shard.unlink()
    stages.data(trained)
    assert torch.equal(load_file(shard)["tokens"], whole)


def test_a_damaged_or_foreign_drafter_is_not_the_runs(trained, tmp_path):
    drafter = tmp_path / "out/drafter"
    other = stages.train(replace(trained, out=str(tmp_path / "other"), train=replace(trained.train, steps=1)))
    for damage, message in [
        (lambda: cut(drafter / "model.safetensors"), "cannot be read"),
        (lambda: (drafter / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda: shutil.copytree(other, drafter, dirs_exist_ok=True), "is not the drafter that this run trained"),
    ]:
        damage()
        with pytest.raises(ForedraftError, match=f"{message}.*To train it again, delete"):
            stages.train(trained)


def test_a_stopped_run_replaces_a_drafter_that_is_lost(trained, tmp_path):
    (tmp_path / "out/train/summary.json").unlink()
    cut(tmp_path / "out/drafter/model.safetensors")
    assert Checkpoint(str(stages.train(trained))).figures["step"] == 2


def test_an_occupied_export_is_found_before_any_work(source, prompts, tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / "export/notes.txt").write_text("mine")
    with pytest.raises(ForedraftError, match="export holds files"):
        stages.run(small(source, tmp_path, prompts))
    assert [path.name for path in Path(tmp_path).iterdir()] == ["export"]


def test_a_cut_off_program_is_compiled_again(tmp_path, monkeypatch):
    built = []

    def build(path, *_):
        built.append(path.name)
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model", "code")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiling, "_build", build)
    monkeypatch.setattr(torch._C._aoti, "AOTIModelPackageLoader", lambda path, *_: Path(path))
    for builds, damage in (1, False), (1, True), (2, False):
        monkeypatch.setattr(compiling, "_programs", {})
        path = compiling._program(torch.nn.Identity(), torch.ones(1), [], compiling.Variant(None, False), None)
        assert len(built) == builds
        if damage:
            cut(path)


def test_results_say_when_compiling_failed(prompts, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compiling, "_build", None)
    monkeypatch.setattr(compiling, "_programs", {})
    config = small(tiny.make_target(tmp_path / "wide", hidden_size=256, num_hidden_layers=1), tmp_path, prompts)
    results = stages.evaluate(replace(config, eval=replace(config.eval, modes=["ar"])))
    assert results["settings"]["compile"] is False and "compiling failed" in format_results(results)


def test_a_run_of_release_0_3_goes_on_with_its_rate_and_its_stamps(trained, tmp_path):
    """It knew its target by fewer keys, and gave `init` the rate for random weights."""
    train = replace(trained.train, learning_rate=6e-3, test_prompts=0)
    config = replace(trained, init=str(tmp_path / "out/drafter"), out=str(tmp_path / "old"), train=train)
    stages.train(config)
    newer = ("files of weights", "sizes", "(vocabulary", "end token", "penalties", "test_prompts")
    for stage in "data", "train":
        path = tmp_path / "old" / stage / "settings.json"
        stamp = {key: value for key, value in json.loads(path.read_text()).items() if not any(n in key for n in newer)}
        path.write_text(json.dumps(stamp))
    reused = stages.train(replace(config, train=replace(train, learning_rate=None)))
    assert Checkpoint(str(reused)).recipe["train"]["learning_rate"] == 6e-3
