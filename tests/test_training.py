import json
import os
import signal
import stat
from dataclasses import asdict, replace
from importlib.metadata import version
from unittest.mock import Mock

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

from foredraft import stages
from foredraft.data.corpus import Corpus
from foredraft.data.settings import ServerSettings
from foredraft.inference.auto.cost_model import Costs, Curves
from foredraft.models.common import files, stamps
from foredraft.models.drafter import drafter_settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.settings import DrafterSettings
from foredraft.pipeline import Pipeline
from foredraft.train import tracking
from foredraft.train.feed import Feed, Order
from foredraft.train.settings import ObjectiveSettings
from foredraft.train.trainer import Trainer
from foredraft.train.validation import Validation, projected_speedup


def state(out):
    return load_file(out / "train" / "state.safetensors")


def log(out, key):
    rows = map(json.loads, (out / "train" / "log.jsonl").read_text().splitlines())
    return {row["step"]: row[key] for row in rows if key in row}


def after_step(monkeypatch, number, act):
    step = Trainer.step

    def watched(trainer, batches):
        figures = step(trainer, batches)
        if trainer.progress.step == number:
            act()
        return figures

    monkeypatch.setattr(Trainer, "step", watched)


def crash():
    raise KeyboardInterrupt


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("objective", ["ssd", "sync"])
def test_each_recipe_learns_in_bfloat16(source, prompts, tmp_path, optimizer, objective):
    config = tiny.config(source, tmp_path, prompts, steps=15, optimizer=optimizer, dtype="bfloat16")
    stages.train(replace(config, objective=ObjectiveSettings(name=objective)))
    acceptance = log(tmp_path, "acceptance")
    assert acceptance[15] > acceptance[1] + 0.2


@pytest.mark.parametrize("stop", [crash, lambda: os.kill(os.getpid(), signal.SIGTERM)], ids=["crash", "sigterm"])
def test_a_stopped_run_ends_as_an_unbroken_one(source, prompts, tmp_path, monkeypatch, stop):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    stages.train(tiny.config(source, whole, prompts))  # an epoch has three steps
    with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, SystemExit)):
        after_step(patch, 3, stop)
        stages.train(tiny.config(source, broken, prompts))
    (broken / "train" / ".state.safetensors.partial").write_text("half a save")
    stages.train(tiny.config(source, broken, prompts, memory_gb=0))
    exact = {"atol": 0, "rtol": 0} if tiny.DEVICE.type == "cpu" else {"atol": 1e-3, "rtol": 1e-2}
    torch.testing.assert_close(state(broken), state(whole), **exact)
    assert log(broken, "loss") == pytest.approx(log(whole, "loss"), rel=1e-3)
    assert len((broken / "train" / "log.jsonl").read_text().splitlines()) == 9


def test_wandb_gets_the_curves_when_it_is_asked_for(source, prompts, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": str(tmp_path)}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    stages.train(tiny.config(source, tmp_path, prompts, wandb="trial"))
    (run,) = (tmp_path / "train" / "wandb").glob("offline-run-*/*.wandb")
    assert b"validation/tokens_per_round" in run.read_bytes()


def test_wandb_without_a_login_gets_one_line(source, prompts, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setattr(wandb, "init", Mock(side_effect=wandb.UsageError("No API key configured.\nLog in.")))
    with pytest.raises(ForedraftError, match=r"^train\.wandb=trial: No API key configured\.$"):
        stages.train(tiny.config(source, tmp_path, prompts, wandb="trial"))


def test_a_launchers_config_does_not_reach_the_run(source, prompts, tmp_path, monkeypatch):
    stages.train(tiny.config(source, tmp_path / "plain", prompts, steps=1))
    launchers = {"DYNAMO_BACKEND": "inductor", "GRADIENT_ACCUMULATION_STEPS": "auto", "USE_PARALLELISM_CONFIG": "true"}
    for name, value in (launchers | {"MIXED_PRECISION": "bf16"}).items():
        monkeypatch.setenv(f"ACCELERATE_{name}", value)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: pytest.fail("the unroll was compiled"))
    stages.train(tiny.config(source, tmp_path / "launched", prompts, steps=1))
    torch.testing.assert_close(state(tmp_path / "launched"), state(tmp_path / "plain"))
    assert os.environ["ACCELERATE_DYNAMO_BACKEND"] == "inductor"


def test_a_full_disk_leaves_the_last_file_whole(tmp_path):
    files.write_json(tmp_path / "kept.json", 1)
    with pytest.raises(OSError, match="No space"), files.atomic(tmp_path / "kept.json") as partial:
        partial.write_text("ha")
        raise OSError("No space left on device")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("kept.json", "1\n")]


def test_a_folder_is_written_over_its_subfolders_and_as_the_umask_says(tmp_path):
    umask = os.umask(0o027)
    try:
        for name in "old", "new":
            with files.atomic(tmp_path / "model") as partial:
                (partial / "templates").mkdir(parents=True)
                save_file({"x": torch.zeros(1)}, partial / "templates" / name)
    finally:
        os.umask(umask)
    (file,) = (tmp_path / "model" / "templates").iterdir()
    assert (file.name, stat.S_IMODE(file.stat().st_mode)) == ("new", 0o640)


@pytest.mark.parametrize(
    ("data", "temperature"),
    [({}, 0.7), ({"answers": "file"}, 0), ({"server": ServerSettings("http://127.0.0.1")}, 0)],
)
def test_validation_foresees_the_noise_only_of_answers_sampled_here(source, tmp_path, data, temperature):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "a", "response": "bc"}))
    config = tiny.config(source, tmp_path / "out", str(tmp_path / "a.jsonl"))
    config.data = replace(config.data, temperature=0.7, **data)
    assert Pipeline(config).train_stage().decoding.temperature == temperature


def poison(monkeypatch, calls):
    packed, counter = Feed.packed, iter(range(1, 100))

    def poisoned(feed, batch):
        rows = packed(feed, batch)
        if next(counter) in calls:
            rows.taps[3, 0] = torch.nan
        return rows

    monkeypatch.setattr(Feed, "packed", poisoned)


def test_one_nan_feature_leaves_the_weights_unchanged(source, prompts, tmp_path, monkeypatch):
    poison(monkeypatch, {2})
    states = []
    after_step(monkeypatch, 2, lambda: states.append(state(tmp_path)))
    stages.train(tiny.config(source, tmp_path, prompts, steps=2, save_every_minutes=0))
    torch.testing.assert_close(state(tmp_path), states[0], atol=0, rtol=0)
    assert log(tmp_path, "skipped") == {1: 0, 2: 1}


def test_nan_after_nan_ends_the_run(source, prompts, tmp_path, monkeypatch):
    poison(monkeypatch, {1, 3, 4, 5, 6, 7})
    with pytest.raises(ForedraftError, match="5 steps in a row, up to step 7"):
        stages.train(tiny.config(source, tmp_path, prompts, steps=9))


def test_a_warm_start_keeps_its_vocabulary_and_starts_where_the_source_stands(source, prompts, tmp_path):
    first = Checkpoint(str(stages.train(tiny.config(source, tmp_path / "first", prompts))))
    config = replace(tiny.config(source, tmp_path / "second", prompts), init=str(first.folder))
    config.target.name = None
    with pytest.raises(ForedraftError, match=r"layers=3 drafter\.taps=\[1\], set drafter\.layers=1 \S+taps=null$"):
        stages.train(replace(config, drafter=DrafterSettings(layers=3, taps=[1])))
    config.drafter = DrafterSettings()
    assert torch.equal(Checkpoint(str(stages.train(config))).read().vocabulary, first.read().vocabulary)
    assert log(tmp_path / "second", "validation/tokens_per_round")[0] == first.figures["tokens_per_round"]


def test_few_distinct_tokens_still_fill_the_vocabulary(source, prompts, tmp_path, monkeypatch):
    config = tiny.config(source, tmp_path, prompts)
    feed = Order(Corpus.open(stages.data(config)), config.train, 0, 1)
    monkeypatch.setattr(Corpus, "token_counts", lambda *_: torch.tensor([6, 4, 6]).bincount(minlength=8).numpy())
    assert feed.draft_vocabulary(8, 4).tolist() == [0, 1, 4, 6]


def test_other_settings_and_foreign_folders_are_refused(source, prompts, tmp_path):
    weights = stages.train(tiny.config(source, tmp_path / "a", prompts)) / "model.safetensors"
    written = weights.stat().st_mtime_ns
    stages.train(tiny.config(source, tmp_path / "a", prompts))
    with pytest.raises(ForedraftError, match=r"train\.steps=6, not 5"):
        stages.train(tiny.config(source, tmp_path / "a", prompts, steps=5))
    assert weights.stat().st_mtime_ns == written
    files.write_json(tmp_path / "b" / "drafter" / "config.json", {})
    with pytest.raises(ForedraftError, match="did not write"):
        stages.train(tiny.config(source, tmp_path / "b", prompts))


@pytest.mark.parametrize("release", ["0.2.0", "this"])
def test_any_change_to_a_dict_is_a_change_of_settings(tmp_path, release):
    ropes = [None, {"theta": 1}, {"theta": 2}, {"theta": 1, "factor": 8}]
    for then in ropes:
        (tmp_path / "summary.json").unlink(missing_ok=True)
        if release == "this":
            stamps.write_stamp(tmp_path, {"drafter": {"rope": then}})
        else:
            files.write_json(tmp_path / "settings.json", files.flatten({"drafter": {"rope": then}}))
        files.write_json(tmp_path / "summary.json", {})  # finished, and its large state deleted
        stamps.check_stamp(tmp_path, {"drafter": {"rope": then}})
        for now in (rope for rope in [*ropes, {}] if rope != then):
            with pytest.raises(ForedraftError, match=r"drafter\.rope="):
                stamps.check_stamp(tmp_path, {"drafter": {"rope": now}})


def test_a_key_that_is_newer_than_a_run_must_be_off_or_at_its_default(source, prompts, tmp_path, monkeypatch):
    config, stamp = tiny.config(source, tmp_path, prompts, steps=2), tmp_path / "train" / "settings.json"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, 2, crash)
        stages.train(config)
    later = "train.position_gap", "objective.vocabulary", "drafter.rope", "drafter.qk_norm"
    files.write_json(stamp, {key: value for key, value in files.read_json(stamp).items() if key not in later})
    with pytest.raises(ForedraftError, match=r"drafter\.qk_norm=False, not True"):
        stages.train(replace(config, drafter=drafter_settings("eagle3", vocabulary=28, qk_norm=True)))
    config.objective.vocabulary = None
    stages.train(config)
    assert list(log(tmp_path, "loss")) == [1, 2]


def test_a_checkpoint_holds_the_resolved_config_without_secrets(source, prompts, tmp_path):
    config = replace(tiny.config(source, tmp_path, tmp_path / prompts, steps=1), seed=5)
    config.target.template = {"api_key": "hunter2", "links": ["https://me:hunter2@host/v1?key=hunter2"]}
    text = (stages.train(config) / "config.json").read_text()
    recipe = json.loads(text)["recipe"]
    assert recipe["config"]["target"]["template"] == {"api_key": "(hidden)", "links": ["https://host/v1"]}
    assert recipe["config"]["train"] == asdict(config.train) and recipe["config"]["seed"] == 5
    assert recipe["versions"]["torch"] == version("torch")
    assert (tmp_path / "train" / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_plot_averages_a_long_log_and_passes_over_gaps_and_a_torn_line(tmp_path, monkeypatch):
    rows = [{"step": step, "loss": float(step), "validation/hit_rate": None} for step in range(4 * tracking.POINTS)]
    (tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows) + '{"step": 9')
    drawn = []
    monkeypatch.setattr("matplotlib.axes.Axes.plot", lambda _, steps, values, **style: drawn.append(values.tolist()))
    tracking.plot_curves(tmp_path / "log.jsonl")
    assert drawn == [[4 * point + 1.5 for point in range(tracking.POINTS)]]


def test_a_damaged_state_is_named(source, prompts, tmp_path):
    stages.train(config := tiny.config(source, tmp_path, prompts, steps=1))
    (tmp_path / "train" / "summary.json").unlink()
    os.truncate(tmp_path / "train" / "state.safetensors", 5000)
    with pytest.raises(ForedraftError, match=r"state\.safetensors cannot be read"):
        stages.train(config)


def test_a_checkpoint_with_more_hits_beats_one_with_slightly_longer_rounds(source, prompts, tmp_path, monkeypatch):
    rounds = iter([(1.5, 0.8), (2.0, 0.8), (2.05, 0.4)])

    def validated(*_):
        tokens, hits = next(rounds)
        speedup = projected_speedup(
            tokens, hits, k=5, costs=Costs(Curves.of(tiny.PROFILE), lambda *_: 1.0, lambda *_: 0.05, wave=1)
        )
        return {"tokens_per_round": tokens, "hit_rate": hits, "projected_speedup": speedup}, tiny.PROFILE

    monkeypatch.setattr(Validation, "run", validated)
    kept = Checkpoint(str(stages.train(tiny.config(source, tmp_path, prompts, steps=3, validate_every=1)))).figures
    assert (kept["step"], kept["projected_speedup"]) == (2, pytest.approx(2 / (0.8 + 0.2 * 1.25)))
