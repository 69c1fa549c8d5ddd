"""A run grows by more epochs, steps or prompts, and pays for nothing twice."""

import json
import os
import shutil
from dataclasses import replace
from itertools import count

import pytest
import tiny
import torch
from forked import logged, on_cpu, tensors

from foredraft import stages
from foredraft.data.answers.local import LocalTarget
from foredraft.data.corpus import Corpus, shard_path
from foredraft.data.settings import Part
from foredraft.dry_run import needs
from foredraft.inference.settings import EvalSettings
from foredraft.models.common.files import read_json
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.settings import DrafterSettings
from foredraft.train import stage
from foredraft.train.feed import Feed
from foredraft.train.optim.optimizers import learning_rate
from foredraft.train.trainer import Trainer
from foredraft.train.validation import Validation


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    source = tiny.make_target(folder / "target", num_hidden_layers=4)
    prompts = tiny.write_prompts(folder / "prompts.jsonl", tiny.texts(60))

    def config(out, limit=20, **train):
        made = tiny.config(source, out, prompts, **{"steps": None, "epochs": 1, "validate_every": 100} | train)
        made.drafter = DrafterSettings(vocabulary=12, taps=[1, 2, 3])
        made.data = replace(made.data, limit=limit, max_new_tokens=8, batch_size=8)
        return made

    return config


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr(stage, "plot_curves", lambda _: None)


@pytest.fixture(scope="module")
def finished(small, tmp_path_factory):
    return stages.train(small(tmp_path_factory.mktemp("finished"))).parent


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "out")


def prompts_in(folder):
    corpus = Corpus.open(folder)
    return [tuple(corpus[index].prompt) for index in range(len(corpus))]


def write_chats(path, openings):
    """Of one to three turns, so that rows and prompts differ in number."""
    with path.open("w") as file:
        for index, opening in enumerate(openings):
            texts = [opening, "yes", *[f"more {'x' * index}", "no"] * (index % 3)]
            messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
            print(json.dumps({"messages": messages}), file=file)
    return str(path)


def scores(monkeypatch, *speedups):
    remaining = iter(speedups)

    def validated(*_):
        return {"tokens_per_round": 2.0, "hit_rate": 0.5, "projected_speedup": next(remaining)}, tiny.PROFILE

    monkeypatch.setattr(Validation, "run", validated)


@pytest.mark.parametrize("kind", ["file", "mix", "self-written"])
def test_a_higher_limit_answers_only_the_new_prompts(small, tmp_path, monkeypatch, kind):
    def config(out, limit):
        made = small(tmp_path / out, limit)
        chats = write_chats(tmp_path / "chats.jsonl", tiny.texts(30, seed=1))
        mix = [Part(made.data.path, 3), Part(None, 1), Part(chats, 2)] if kind == "mix" else []
        made.data = replace(made.data, path=made.data.path if kind == "file" else None, mix=mix, turns="all")
        return made

    asked, complete = [], LocalTarget.complete

    def counted(target, requests, sampling, *more):
        asked.extend((tuple(request.prompt), request.seed) for request in requests)
        return complete(target, requests, sampling, *more)

    monkeypatch.setattr(LocalTarget, "complete", counted)
    folder, earlier = tmp_path / "grown/data", set()
    for limit in 11, 18, 25:
        written = {path: path.read_bytes() for path in folder.glob("shard-*")}
        asked.clear()
        stages.data(config("grown", limit))
        assert asked and earlier.isdisjoint(asked)
        assert all(path.read_bytes() == content for path, content in written.items())
        earlier.update(asked)
    asked.clear()
    at_once = prompts_in(stages.data(config("at once", 25)))
    assert len(asked) == len(earlier)
    grown = prompts_in(folder)
    assert len(set(at_once) - set(grown)) <= {"file": 0, "mix": 4, "self-written": 25}[kind]  # their kinds differ

    for path in sorted(folder.glob("shard-*"))[1::2]:
        path.unlink()
    for limit in 11, 25:
        stages.data(config("grown", limit))
    assert prompts_in(folder) == grown


def test_more_data_keeps_the_held_out_prompts_and_the_vocabulary(small, out, monkeypatch):
    before, first = Corpus.open(out / "data"), Checkpoint(str(out / "drafter"))
    vocabulary, steps = first.read().vocabulary, len(logged(out, "loss"))
    trained, validated, packed, validate = set(), [], Feed.packed, Validation.run
    monkeypatch.setattr(Feed, "packed", lambda feed, batch: trained.update(batch) or packed(feed, batch))
    monkeypatch.setattr(Validation, "run", lambda self, *rest: validated.append(self) or validate(self, *rest))
    monkeypatch.setattr(stage.Order, "frequent_tokens", lambda self, _, size, among: among[:size])
    grown = Checkpoint(str(stages.train(small(out, limit=60))))

    _, validation, test = before.split(64, 32)
    assert trained == set(range(len(Corpus.open(out / "data")))) - {*validation, *test}
    assert [recording.prompt for recording in validated[-1].recordings] == [before[i].prompt for i in validation]
    assert torch.equal(tensors(out)["train/state.safetensors:drafter/vocabulary"], vocabulary)
    assert grown.figures["step"] == len(logged(out, "loss")) > steps
    assert grown.recipe["growth"] == {
        "first_step": [0, steps],
        "prompts": [20, 60],
        "epochs": [1, 1],
        "steps": [None] * 2,
    }
    monkeypatch.delattr(Trainer, "run")
    stages.train(small(out, limit=60))


def test_a_later_turn_of_a_held_out_conversation_is_never_trained_on(small, tmp_path):
    config = small(tmp_path)
    config.data = replace(config.data, path=write_chats(tmp_path / "a.jsonl", tiny.texts(20) * 2), answers="file")
    before = Corpus.open(stages.data(config))
    config.data.limit = 40
    corpus = Corpus.open(stages.data(config))
    earlier, split = before.split(64, 32), corpus.split(64, 32, before.shards)
    assert [side.tolist() for side in split[1:]] == [side.tolist() for side in earlier[1:]]
    assert set(earlier.training) < set(split.training) and sum(map(len, split)) < len(corpus)
    openings = [prompt[: prompt.index(1)] for prompt in prompts_in(tmp_path / "data")]
    assert {openings[i] for i in split.training}.isdisjoint(openings[i] for i in [*split.validation, *split.test])


def test_the_rate_warms_up_again_to_that_of_a_run_of_the_new_length():
    rates = [learning_rate(step, 300, 400, 1.0) for step in range(300, 400)]
    assert rates[:2] == pytest.approx([0.25 / 3, 0.5 / 3])
    assert rates[2:] == [learning_rate(step, 0, 400, 1.0) for step in range(302, 400)]


@pytest.mark.parametrize("stopped", [False, True])
def test_more_epochs_go_on_with_the_batches_of_a_longer_run(small, tmp_path, monkeypatch, stopped):
    taken, step = [], Trainer.step

    def watched(trainer, batches):
        if stopped and trainer.settings.epochs == 1 and taken:
            raise KeyboardInterrupt
        taken.append(batches)
        return step(trainer, batches)

    monkeypatch.setattr(Trainer, "step", watched)
    scores(monkeypatch, *range(1, 9))
    first = small(tmp_path / "grown", save_every_minutes=0)
    if stopped:
        with pytest.raises(KeyboardInterrupt):
            stages.train(first)
    else:
        stages.train(first)
    first_step = len(taken)
    recipe = Checkpoint(str(stages.train(small(tmp_path / "grown", epochs=3)))).recipe
    assert (recipe["train"]["epochs"], recipe["growth"]["first_step"]) == (3, [0, first_step])
    grown, taken[:] = list(taken), []
    stages.train(small(tmp_path / "at once", epochs=3))
    assert grown == taken


def test_a_better_earlier_drafter_stays_with_its_own_recipe(small, out, monkeypatch):
    files = {path: path.read_bytes() for path in (out / "drafter").iterdir()}
    scores(monkeypatch, 100, 99)  # the kept drafter's, taken anew, and the last step's
    for _ in range(2):
        stages.train(small(out, epochs=2))
    assert {path: path.read_bytes() for path in (out / "drafter").iterdir()} == files
    assert read_json(out / "train/summary.json")["best_speedup"] == 100


def test_a_run_whose_state_was_deleted_grows_from_its_drafter(small, out):
    (out / "train/state.safetensors").unlink()
    weights, steps = tensors(out)["drafter/model.safetensors:fc.weight"], len(logged(out, "loss"))
    stages.train(small(out, steps=steps + 1))
    assert len(logged(out, "loss")) == steps + 1
    moved = tensors(out)["train/state.safetensors:drafter/fc.weight"] - weights
    assert 0 < moved.abs().max() < 0.01


def test_runs_that_share_a_folder_keep_to_their_part_of_it(small, finished, tmp_path):
    def config(name, limit):
        made = small(tmp_path / name, limit)
        made.data.folder = str(tmp_path / "answers")
        return made

    for limit in 20, 40:
        stages.data(config("larger", limit))
    assert needs(config("larger", 60)).texts.number == 60
    expected = Checkpoint(str(finished / "drafter")).digest
    assert Checkpoint(str(stages.train(config("smaller", 20)))).digest == expected
    stored = config("stored", 20)
    stored.data.path = stored.data.folder
    assert Checkpoint(str(stages.train(stored))).digest == expected
    with pytest.raises(ForedraftError, match=r"number of prompts\)=20 and 40, not 30"):
        stages.data(config("between", 30))


def test_what_shrinks_or_differs_is_refused_by_name(small, out, tmp_path):
    stages.train(small(out, limit=30, epochs=2))
    steps, before = len(logged(out, "loss")), tensors(out)
    other_file, other_folder = small(out, limit=40, epochs=2), small(out, limit=40, epochs=2)
    other_file.data.path = tiny.write_prompts(tmp_path / "other.jsonl", tiny.texts(40, seed=1))
    other_folder.data.folder = str(tmp_path / "elsewhere")
    for config, message in [
        (small(out, limit=30, epochs=1), r"train\.epochs=2, not 1"),
        (small(out, limit=20, epochs=2), r"number of prompts\)=30, not 20"),
        (small(out, limit=40, epochs=2, steps=steps), rf"train\.steps={steps} must be above"),
        (small(out, limit=40, epochs=3, batch_tokens=128), r"train\.batch_tokens=256, not 128"),
        (other_file, r"data\.path \(texts\)"),
        (other_folder, "grows only by a higher data.limit in its data folder"),
    ]:
        with pytest.raises(ForedraftError, match=message):
            stages.train(config)
    torch.testing.assert_close(tensors(out), before, atol=0, rtol=0)


def test_a_growth_that_saved_nothing_can_be_taken_back(small, out, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(LocalTarget, "complete", interrupt)
        patch.setattr(Trainer, "save", interrupt)
        for config in small(out, limit=60), small(out, epochs=500, save_every_minutes=0):
            with pytest.raises(KeyboardInterrupt):
                stages.train(config)
    stages.train(small(out, limit=30, epochs=2))
    assert [phase["settings"]["train.epochs"] for phase in read_json(out / "train/summary.json")["phases"]] == [1, 2]


@on_cpu
def test_killed_before_each_write_a_grown_run_ends_as_an_unbroken_one(small, tmp_path, monkeypatch):
    out = stages.train(small(tmp_path / "broken", validate_every=2)).parent
    unbroken = shutil.copytree(out, tmp_path / "unbroken")
    stages.train(small(unbroken, limit=30, validate_every=2))
    fsync, kills = os.fsync, 0

    def stored():
        return {path: path.read_bytes() for path in out.glob("*/*") if path.match("shard-*") or path.match("state.*")}

    # Each try gets one write further, until a shard or a state is saved. So every write is cut short once.
    allowed = 0
    while True:
        writes, before = count(), stored()

        def dying(descriptor, writes=writes, allowed=allowed):
            if next(writes) == allowed:
                raise KeyboardInterrupt
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", dying)
        try:
            stages.train(small(out, limit=30, validate_every=2))
            break
        except KeyboardInterrupt:
            kills += 1
        allowed = allowed + 1 if stored() == before else 0
    assert kills > 8 and shard_path(out / "data", 4).exists()
    torch.testing.assert_close(tensors(out), tensors(unbroken), atol=0, rtol=0)
    for key in "loss", "validation/tokens_per_round":
        assert logged(out, key) == logged(unbroken, key)


def test_run_evaluates_and_exports_the_new_drafter_and_sets_the_earlier_export_aside(small, out, monkeypatch):
    def run(limit):
        config = small(out, limit)
        config.decode, config.eval = (
            replace(config.decode, mode="sd", max_new_tokens=4),
            EvalSettings(modes=["sd"], limit=1),
        )
        results = stages.run(config).results
        return results["settings"], read_json(out / "export/config.json")["foredraft"]["checkpoint"]

    (first, first_export), (second, second_export) = run(20), run(60)
    assert first["drafter"] == first_export != second_export == second["drafter"]
    assert first["held_out"] and first["prompts"] == second["prompts"]
    assert run(60)[1] == second_export
    (aside,) = out.glob("earlier/*/export/config.json")
    assert read_json(aside)["foredraft"]["checkpoint"] == first_export
