"""The study: its arms as one multirun, and `compare` against the live engine and figures worked out by hand."""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import tiny

from foredraft import cli, study
from foredraft.conf.schema import Config
from foredraft.inference.evaluation import compare, metrics
from foredraft.inference.evaluation.arm_metrics import summarize_comparison
from foredraft.inference.evaluation.arms import find_arms
from foredraft.inference.evaluation.compare import VARIANTS, CompareSettings
from foredraft.inference.evaluation.sweep import sweep_points
from foredraft.inference.replay import OracleSpeculator, record, replay
from foredraft.inference.settings import DecodeSettings, EvalSettings, SweepSettings
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import save_drafter
from foredraft.models.settings import TargetSettings
from foredraft.stages import evaluate

ARMS = sorted(path.stem for path in (Path(__file__).parent.parent / "conf" / "arm").glob("*.yaml"))
RULE = {"_target_": f"{__name__}.unlikeliest_first"}


def unlikeliest_first(guesses, profile, settings):
    return -guesses.log_probs


@pytest.fixture(scope="module")
def runs(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    prompts = tiny.write_prompts(folder / "prompts.jsonl", tiny.texts(20))
    shared = f"preset=study target.name={source.name} target.compile=false data.folder={folder}/answers"
    shared += f" data.path={prompts} data.max_new_tokens=12 train.steps=2 train.validate_every=2 train.dtype=float32"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for sweep in "arm=glob(*)", "arm=ssd train.seed=1":
            patch.setattr(sys, "argv", f"foredraft train -m {shared} {sweep}".split())
            cli.main()
    return folder


def settings(folder, out, **compare):
    return Config(
        out=str(out),
        target=TargetSettings(compile=False),
        decode=DecodeSettings(dtype="float32", max_new_tokens=12, budget=6),
        eval=EvalSettings(path=tiny.write_prompts(folder / "eval.jsonl", tiny.texts(4, seed=9))),
        compare=CompareSettings(**{"runs": [str(folder)]} | compare),
    )


def test_seeds_of_one_recipe_are_one_arm(runs):
    arms = find_arms([str(runs)], TargetSettings())
    assert {name: len(arm) for name, arm in arms.items()} == dict.fromkeys(ARMS, 1) | {"ssd": 2}
    del arms["dspark-thinned"]  # these answers are too short to thin
    assert len({run.digest for arm in arms.values() for run in arm}) == len(arms) + 1
    assert arms["stock-adapted"][0].settings == arms["stock-3"][0].settings != arms["ssd"][0].settings


def test_compare_gives_the_live_engines_figures_and_measures_nothing_twice(runs, tmp_path, monkeypatch):
    config = settings(runs, tmp_path, runs=[str(runs / "ssd/0"), str(runs / "mtp-7")], k=[2, 3], temperature=[0, 1])
    found = study.compare(config)
    assert len(found["rows"]) == 8
    (row,) = (row for row in found["rows"] if (row["arm"], row["k"], row["temperature"]) == ("mtp-7", 3, 1))
    decode, modes = replace(config.decode, k=3, temperature=1.0), replace(config.eval, modes=["sd", "ssd"])
    live = evaluate(replace(config, checkpoint=str(runs / "mtp-7/0/drafter"), decode=decode, eval=modes))["modes"]
    expected = live["sd"]["tokens_per_round"], live["ssd"]["tokens_per_round"], live["ssd"]["hit_rate"]
    assert (row["sd"], row["ssd"], row["hit_rate"]) == pytest.approx(expected)
    assert 0 < row["feed_seconds"] < row["seconds"]
    assert "mtp-7" in (tmp_path / "comparison.html").read_text()
    assert (tmp_path / "tables/comparison-arms.csv").read_text().count('"mtp-7"') == 4
    assert "mtp-7" in (tmp_path / "plots/comparison-k3-t1.svg").read_text()
    monkeypatch.setattr(compare, "Engine", None)
    assert study.compare(config) == found == json.loads((tmp_path / "comparison.json").read_text())


def test_geometric_is_replayed_once_and_a_users_rule_is_replayed_anew(runs, tmp_path):
    config = settings(runs, tmp_path, runs=[str(runs / "mtp-7")], k=[2])
    config.decode.fanout, config.eval.limit = "geometric", 2
    (ours,) = study.compare(config)["rows"]
    assert len(list(tmp_path.glob("replays/counts-*"))) == len(VARIANTS) - 1
    assert ours["hit_rate"] == ours["geometric_hit_rate"]
    config.decode.fanout_rule = RULE
    (users,) = study.compare(config)["rows"]
    assert users["hit_rate"] != users["geometric_hit_rate"] == ours["hit_rate"]
    for path in tmp_path.glob("replays/counts-*"):
        path.write_text("{}")
    assert study.compare(config)["rows"] == [users]  # replayed again, since the rule may have been edited


def test_a_sweep_drops_a_users_rule_only_where_it_names_a_fan_out():
    base = DecodeSettings("ssd", fanout_rule=RULE)
    assert [point.fanout_rule for point in sweep_points(SweepSettings(k=[2]), base)] == [RULE]
    assert [point.fanout_rule for point in sweep_points(SweepSettings(fanout=["uniform"]), base)] == [None]


def test_a_sweeps_arms_are_named_by_what_differs(source, tmp_path):
    for number, (kind, name, rate) in enumerate([("eagle3", "ssd", 1e-3), ("mtp", "ssd", 1e-3), ("mtp", "sync", 1e-3)]):
        drafter = tiny.make_drafter(source, kind=kind)
        shaping = {"drafter": asdict(drafter.settings), "objective": {"name": name}, "train": {"learning_rate": rate}}
        save_drafter(drafter, tmp_path / f"{number}/drafter", shaping | {"config": shaping | {"out": number}}, {})
    found = study.compare(settings(tmp_path, tmp_path, baseline="2"))
    names = ["drafter=eagle3 objective=ssd", "drafter=mtp objective=ssd", "drafter=mtp objective=sync"]
    assert [row["arm"] for row in found["rows"]] == names and found["baseline"] == names[2]


def test_forced_hits_equal_a_budget_that_holds_every_outcome(source, verifier):
    drafter, decode = tiny.make_drafter(source), DecodeSettings("ssd", 3, budget=4 * len(tiny.TOKENS))
    answers = tiny.run(verifier, None, tiny.requests(5), replace(decode, mode="ar"))
    verifier.configure(decode, drafter.taps)
    recordings = [record(verifier, answer.request.prompt, answer.tokens) for answer in answers]
    forced = replay(recordings, OracleSpeculator(drafter), replace(decode, **VARIANTS["forced"]))
    assert metrics.hit_rate(forced) == 1
    assert [a.rounds for a in forced] == [a.rounds for a in replay(recordings, LocalSpeculator(drafter), decode)]
    assert [answer.tokens for answer in forced] == [answer.tokens for answer in answers]


def counts(sd, ssd, forced):
    ways = {"sd": sd, "ssd": ssd, "geometric": ssd, "forced": forced}
    others = {"tokens": [12, 60], "hits": [1, 2], "outcomes": [2, 4], "by_depth": []}
    return {way: {"rounds": rounds} | others for way, rounds in ways.items()}


def test_ratios_are_paired_by_prompt_and_widen_with_the_seeds_spread():
    steady = counts([6, 12], [6, 18], [6, 18])
    arms = {"base": [counts([12, 24], [12, 36], [12, 36])], "twice": [steady]}
    arms["noisy"] = [steady, counts([18, 36], [18, 54], [18, 54])]
    point = {"target": "t", "k": 5, "temperature": 0, "loops": [False, True], "counts": arms}
    found = summarize_comparison([point | {"runs": {name: [{}] for name in arms}}], None)
    base, twice, noisy = found["rows"]
    assert (base["sd"], base["ssd"], base["staleness"], base["hit_rate"]) == (2, 1.5, 0.25, 0.5)
    assert twice["intervals"]["ssd_ratio"] == [2, 2] != twice["intervals"]["ssd"]
    assert [noisy["ssd_ratio"], *noisy["intervals"]["ssd_ratio"]] == pytest.approx([1, 2 / 3, 2])
    assert (found["looping"], found["without_loops"][0]["ssd"]) == ({"0": 0.5}, 1)


def test_what_cannot_be_compared_is_named(runs, tmp_path):
    save_drafter(tiny.make_drafter(tiny.make_target(tmp_path / "other", seed=5)), tmp_path / "stranger", {}, {})
    (tmp_path / "empty").mkdir()
    for keys, message in [
        ({"runs": [str(runs / "ssd"), str(tmp_path / "stranger")]}, "different targets"),
        ({"runs": [str(tmp_path / "empty")]}, "empty holds no trained drafter"),
        ({"baseline": "sssd"}, "compare.baseline=sssd"),
        ({"k": [0]}, "compare.k"),
    ]:
        with pytest.raises(ForedraftError, match=message):
            study.compare(settings(runs, tmp_path, **keys))
