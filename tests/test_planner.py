"""The planner: its formulas against played rounds, its sizes against real modules, and its refusals."""

import csv
import json
import subprocess
import sys
from dataclasses import asdict, replace
from random import Random

import families
import pytest
import tiny
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from foredraft.inference.auto.cost_model import BlockCosts, Costs, Curves
from foredraft.inference.engine import Engine
from foredraft.inference.evaluation.metrics import summarize
from foredraft.inference.planner import measuring, probes
from foredraft.inference.planner.hardware_profile import FIGURES, read_hardware
from foredraft.inference.planner.inputs import ASSUMED_CURVES, make_scenario, measured_curves, read_models
from foredraft.inference.planner.report import format_plan
from foredraft.inference.planner.settings import PlanSettings
from foredraft.inference.planner.shapes import BUILT_IN, Shape, shape_of
from foredraft.inference.planner.sharing import Simulation
from foredraft.inference.planner.stage import write_plan
from foredraft.inference.runtime.kv_cache import KVCache
from foredraft.inference.runtime.placement import Placement
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings
from foredraft.models.drafter import drafter_class, drafter_settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import open_checkpoint
from foredraft.models.settings import DrafterSettings, TargetSettings

BASICS = {"memory": 1e12, "bandwidth": 1e12, "compute": 1e14, "link_latency": 0, "link_bandwidth": 1e10, "devices": 4}
CURVES = Curves((0.7, 0.5, 0.6), miss=0.6, power=0.7, lookup_acceptance=0.2, staleness=0.1)


def models(checkpoint=None, target=None, **settings):
    return read_models(PlanSettings(**settings), checkpoint, target, DrafterSettings())


def scenario(checkpoint=None, target=None, **settings):
    plan = PlanSettings(**settings)
    return make_scenario(plan, models(checkpoint, target, **settings), read_hardware(plan.hardware, plan.figures), 1)


def plan(out, checkpoint=None, target=None, decode=None, **settings):
    rest = PlanSettings(**settings), decode or DecodeSettings("ssd"), ServeSettings(), TargetSettings()
    return write_plan(out, models(checkpoint, target, **settings), *rest)


def test_expectations():
    curves = Curves((0.5,), miss=0.5, power=1.0, lookup_acceptance=0.2)
    assert curves.tokens(2) == 1.75
    assert curves.hit_rate(1, 4) == pytest.approx(0.75)
    assert CURVES.tokens(4) == pytest.approx(1 + 0.7 + 0.35 + 0.21 + 0.126)


@pytest.mark.parametrize("fast", [False, True])
def test_the_steady_state_is_that_of_rounds_played_one_by_one(fast):
    random, origin, tokens, hits, rounds = Random(0), "redraft", 0, 0, 40000
    for _ in range(rounds):
        rates = {"redraft": (0.7, 0.5, 0.6), "hit": (0.63, 0.45, 0.54), "lookup": (0.2, 0.2, 0.2)}[origin]
        tokens += 1 + next((place for place, rate in enumerate(rates) if random.random() > rate), 3)
        hit = random.random() < CURVES.hit_rate(3, 8, origin)
        hits, origin = hits + hit, "hit" if hit else "lookup" if fast else "redraft"
    assert CURVES.steady_state(3, 8, "lookup" if fast else "redraft") == pytest.approx(
        (hits / rounds, tokens / rounds), rel=0.015
    )


@pytest.mark.parametrize("batch", [1, 8])
def test_with_drafting_hidden_the_speed_is_saguaros(batch):
    costs = Costs(CURVES, lambda *_: 1.0, lambda *_: 0.02, wave=64)
    hit, _ = CURVES.steady_state(5, 16, "redraft")
    tokens = hit * CURVES.tokens(5, "hit") + (1 - hit) * CURVES.tokens(5)
    assert costs.speed(DecodeSettings("ssd"), batch) == pytest.approx(tokens / (hit**batch + (1 - hit**batch) * 1.1))


def test_validations_formula_is_the_models_while_drafting_is_hidden():
    costs = Costs(CURVES, lambda *_: 1.0, lambda *_: 0.02, wave=64)
    assert costs.uninterrupted_seconds(5, 0.7) == pytest.approx(costs.seconds(DecodeSettings("ssd", 5), 1, 0.7, 2.0))


@pytest.mark.parametrize("k", [2, 7])
def test_blocks_take_one_pass_at_any_k_and_a_miss_waits_only_for_the_markov_head(k):
    curves = replace(CURVES, blindness=0.2)
    costs = BlockCosts(curves, lambda *_: 1.0, lambda *_: 0.01, wave=128, layers=lambda *_: 0.2, block_size=7)
    assert costs.expect(DecodeSettings("sd", k), 1).seconds == pytest.approx(1.2 + 0.01 * k)
    settings = DecodeSettings("ssd", k)
    tokens, seconds, hit = expected = costs.expect(settings, 1)
    assert tokens == pytest.approx(hit * curves.tokens(k, "hit") + (1 - hit) * curves.tokens(k, "blind"))
    assert curves.tokens(1, "blind") == pytest.approx(1 + 0.7 * 0.9 * 0.8)
    assert seconds == pytest.approx(1 + 0.01 * k * (1 - hit)) == costs.uninterrupted_seconds(k, hit)
    assert Simulation(costs, settings, ServeSettings(), 0.0, 1).run().round == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("fallback", ["redraft", "fast"])
@pytest.mark.parametrize(("draft", "budget", "batch"), [(0.02, 16, 1), (0.02, 16, 4), (0.09, 64, 1)])
def test_one_simulated_verifier_has_the_formulas_speed(fallback, draft, budget, batch):
    costs = Costs(CURVES, lambda *_: 1.0, lambda *_: draft, wave=16)
    settings = DecodeSettings("ssd", budget=budget, fallback=fallback, batch_size=batch)
    simulated = Simulation(costs, settings, ServeSettings(), 0.0, 1).run().round
    expected = costs.expect(settings, batch, fallback == "fast")
    assert simulated == pytest.approx(expected, rel=0.1)


def test_a_crowded_speculator_shrinks_budgets_and_cannot_outrun_its_own_work():
    costs = Costs(CURVES, lambda *_: 1.0, lambda requests, rows: 0.01 + 0.002 * requests * rows, wave=16)
    few, many = (Simulation(costs, DecodeSettings("ssd"), ServeSettings(), 0.02, count).run() for count in (2, 128))
    assert few.budget > many.budget and few.round.hit_rate > many.round.hit_rate and few.busy < many.busy <= 1
    assert many.round.seconds >= 128 * (0.01 + 0.002 * 10) > few.round.seconds


@pytest.mark.parametrize("family", ["llama", "mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "glm4_moe"])
def test_a_config_alone_gives_the_weights_of_the_real_model(tmp_path, family):
    config = AutoConfig.for_model(family, num_hidden_layers=2, first_k_dense_replace=0)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        real = AutoModelForCausalLM.from_config(config).num_parameters()
    assert shape_of(str(tmp_path), "target.name").params == pytest.approx(real, rel=0.002)


def test_a_block_drafter_is_planned_within_its_block_and_drafts_faster():
    plan, speeds = PlanSettings(), {}
    for kind in "eagle3", "dspark":
        found = read_models(plan, None, None, drafter_settings(kind, layers=5))
        best = make_scenario(plan, found, read_hardware("h100"), 8).best
        sd, ssd = (best(DecodeSettings(mode, budget="auto", batch_size=8)) for mode in ("sd", "ssd"))
        speeds[kind] = sd.tokens_per_second
    assert sd.settings.k <= 7 and ssd.settings.k <= 7 and ssd.settings.fallback == "auto"
    assert speeds["dspark"] > speeds["eagle3"] and ssd.round.seconds < sd.round.seconds


def test_built_in_sizes_match_their_names():
    billions = [
        (shape.params - shape.head_params * (shape.params < 4e9)) / 1e9 for shape in BUILT_IN
    ]  # small ones are tied
    assert billions == pytest.approx([1.24, 3.21, 8.03, 70.6, 405.9, 0.6, 8.19, 32.8, 30.5, 235.1], rel=0.01)
    assert shape_of("meta-llama/Llama-3.1-8B-Instruct", "").name == "Llama-3.1-8B"


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("mixtral", {"num_local_experts": 4}), ("deepseek_v3", families.DEEPSEEK)],
    ids=["llama", "mixtral", "deepseek_v3"],
)
def test_a_drafters_shape_has_the_matrices_and_the_cache_of_the_real_one(tmp_path, family, changes):
    source = tiny.make_target(tmp_path, family, **changes)
    for values in {}, {"hidden": 24, "mlp": 40, "kv_heads": 1}, {"kind": "mtp"}, {"kind": "mtp", "native": True}:
        settings = drafter_settings(**values, layers=2, vocabulary=20)
        drafter = drafter_class(settings.kind)(settings, source, torch.arange(20))
        shape, cache = shape_of(source.name, "").drafter(settings), KVCache(drafter.stack)
        matrices = {name: weight for name, weight in drafter.named_parameters() if weight.ndim > 1}
        real = sum(weight.numel() for name, weight in matrices.items() if "embed" not in name)
        assert shape.params - shape.head_params == real and shape.taps == len(drafter.taps)
        cache.reserve(1, 1)
        assert shape.kv_per_token == cache.kv[:, :, :, :, 0].numel()


def test_a_pass_respects_both_roofs_and_pays_for_being_split():
    device, shape = read_hardware("h100").device, shape_of("Llama-3.1-8B", "")
    assert 15e9 / device.bandwidth < device.pass_seconds(shape, 1, 1, 0) < 2 * 15e9 / device.bandwidth
    assert 15e9 * 4096 / device.compute < device.pass_seconds(shape, 512, 8, 0) < 3 * 15e9 * 4096 / device.compute
    assert 1 < device.pass_seconds(shape, 1, 1, 0) / device.pass_seconds(shape, 1, 1, 0, devices=4) < 4
    sparse = shape_of("Qwen3-30B-A3B", "")
    assert sparse.experts_used(1) == pytest.approx(8)
    assert device.pass_seconds(sparse, 1, 8, 0) > 2 * device.pass_seconds(sparse, 1, 1, 0)


def test_the_default_efficiency_is_the_h100s_and_vendors_figures_are_claims():
    h100, h200, ascend = map(read_hardware, ["H100", "h200", "ascend950"])
    assert replace(h200.device, memory=80e9, bandwidth=3.35e12) == h100.device
    assert "measured" not in {*h200.origins.values(), *ascend.origins.values()}
    assert ascend.device.devices == 8192 and {each.origins["bandwidth"] for each in (h100, h200, ascend)} == {"claimed"}


def test_the_plan_is_marked_as_projected_throughout(tmp_path):
    projected = plan(tmp_path, hardware="ascend950")
    assert json.loads((tmp_path / "plan.json").read_text())["projected"] is True
    assert all(block.startswith("Projected") for block in format_plan(projected).split("\n\n"))
    page = (tmp_path / "plan.html").read_text()
    assert page.count("<svg") == 2 and page.count("<h2>Projected") == 5 and "by the vendor" in page
    assert all(projected["best"][mode]["speedup"] >= 0.99 * row["speedup"] for mode, row in projected["given"].items())
    devices = projected["scenario"]["devices"]
    assert all(8000 < row["verifiers"] * devices + row["speculators"] <= 8192 for row in projected["fleet"])
    frontier = csv.DictReader((tmp_path / "tables/plan-frontier.csv").read_text().splitlines())
    assert [float(row["per_device"]) for row in frontier] == [row["per_device"] for row in projected["frontier"]]
    assert sorted(path.name for path in (tmp_path / "plots").iterdir()) == ["plan-frontier.svg", "plan-sharing.svg"]


def test_it_says_when_ssd_would_lose(tmp_path):
    text = format_plan(plan(tmp_path, figures={"handoff_latency": 0.02}))
    assert "Projected: ssd would lose to sd" in text and "handoff_latency=0.02" in text


def test_an_earlier_plan_is_kept(tmp_path):
    (tmp_path / "plan.json").write_text("mine")
    first = plan(tmp_path, hardware="h200")
    plan(tmp_path)
    assert (tmp_path / "earlier/1/plan.json").read_text() == "mine"
    assert json.loads((tmp_path / "earlier/2/plan.json").read_text())["best"] == first["best"]


def test_the_command_needs_no_arguments(tmp_path):
    done = subprocess.run([sys.executable, "-m", "foredraft", "plan"], cwd=tmp_path, capture_output=True, text=True)
    assert "Projected: ssd would beat sd" in done.stdout and "assumed: acceptance 0.75" in done.stdout
    written = sorted(path.name for path in tmp_path.glob("runs/quickstart/[!.]*"))
    assert written == ["plan.html", "plan.json", "plots", "tables"]


@pytest.mark.parametrize("curves", [{"acceptance": 0, "miss": 1}, {"acceptance": 1, "miss": 0, "staleness": 1}])
def test_extreme_curves_and_a_hostile_name_still_give_a_plan(tmp_path, curves):
    (tmp_path / "h.yaml").write_text(yaml.safe_dump({"name": "<script>\x1b", "assumed": BASICS | {"devices": 1}}))
    text = format_plan(plan(tmp_path, hardware=str(tmp_path / "h.yaml"), answer_tokens=1, **curves))
    assert "needs one from elsewhere" in text and "\x1b" not in text and "nan" not in text
    assert "<script>" not in (tmp_path / "plan.html").read_text()


def test_a_checkpoint_brings_its_profile_and_its_own_evaluation(checkpoints, tmp_path):
    (tmp_path / "drafter").mkdir()
    opened, name = open_checkpoint(checkpoints["eagle3"]), str(tmp_path / "drafter")
    for file in "config.json", "model.safetensors":
        (tmp_path / "drafter" / file).write_bytes((opened.folder / file).read_bytes())
    assert models(name).curves == Curves.of(opened.profile)

    settings = DecodeSettings(mode="sd", k=3, dtype="float32", max_new_tokens=24)
    with Engine(name, settings) as engine:
        sd = summarize(engine.generate(tiny.texts(24, seed=5)), settings, None)
    for digest, measured in ("another drafter's", False), (opened.digest, True):
        results = {"modes": {"sd": sd}, "sweep": [], "settings": {"drafter": digest, "decode": asdict(settings)}}
        (tmp_path / "results.json").write_text(json.dumps(results))
        assert models(name).curves_origin.startswith("measured") == measured
    assert models(name).curves.tokens(3) == pytest.approx(sd["tokens_per_round"], rel=0.05)
    assert models(name, "Llama-3.1-8B", acceptance=0.9).curves.acceptance == (0.9,)
    assert models(checkpoints["lm"], opened.target.name).drafter.layers == 7


def test_curves_are_recovered_from_an_evaluation_with_a_sweep():
    def row(k, budget):
        return dict(
            zip(("hit_rate", "tokens_per_round"), CURVES.steady_state(k, budget, False), strict=True),
            k=k,
            budget=budget,
        )

    rates = {"conditional": [0.7, 0.5, 0.6, 1.0], "cumulative": [0.7, 0.35, 0.21, 0.21]}
    modes = {"sd": {"rounds": 100, "acceptance_by_position": rates}, "ssd": row(4, 16)}
    sweep = [row(4, 4), row(2, 64), row(4, 16) | {"fanout": "uniform", "hit_rate": 0.1}]
    found = measured_curves(
        ASSUMED_CURVES, {"modes": modes, "sweep": sweep, "settings": {"decode": asdict(DecodeSettings("ssd"))}}
    )
    assert found.acceptance == CURVES.acceptance
    assert (found.miss, found.power, found.staleness) == pytest.approx((0.6, 0.7, 0.1), rel=0.01)


def test_the_fit_recovers_a_known_machine_despite_an_outlier():
    figures = {"bandwidth": 9e10, "compute": 3e12, "layer_latency": 2e-5, "overlap": 1.5, "cache_share": 0.3}
    machine = replace(read_hardware("h100", figures).device, bandwidth_share=1, compute_share=1)
    timings = [probes.Timing(probe, trial, {}) for probe in probes.CPU_PROBES for trial in probes.TRIALS]
    timings = [each._replace(seconds=measuring._project(machine, each)) for each in timings]
    timings[1].seconds["verify"] *= 3  # as if another program had run
    cpu = torch.device("cpu")
    found = measuring.fit_hardware(timings, Placement(cpu, cpu), "bfloat16")["measured"]
    assert {key: found[key] for key in figures} == pytest.approx(figures, rel=0.1)


def test_measuring_writes_a_profile_that_plans(tmp_path, monkeypatch):
    for name in "CPU_PROBES", "DEVICE_PROBES":
        monkeypatch.setattr(probes, name, (Shape("toy", 2, 32, 64, 4, 2, 8, 64),))
    monkeypatch.setattr(probes, "TRIALS", [probes.Trial(mode, 1, 8, 2, 2) for mode in ("ar", "sd", "ssd")])
    projected = plan(tmp_path, target="Qwen3-0.6B", decode=DecodeSettings("ssd", dtype="float32"), hardware="measure")
    hardware = read_hardware(str(tmp_path / "hardware.yaml"))
    assert hardware.origins["bandwidth"] == "measured" and hardware.device.itemsize == 4
    assert projected["scenario"]["hardware"] == asdict(hardware)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("claimed: [", "not valid YAML"),
        ("claimed: !!python/object:os.system {}", "not valid YAML"),
        ("- 1", "must be a mapping"),
        ("bandwidth: 1e12", "no other keys than"),
        ("claimed: 3", "claimed must be a mapping"),
        ("claimed: {memory: 80e9}", "lacks bandwidth, compute"),
        ("claimed: {bandwith: 1e12}", "'bandwith' must be one of"),
        ("claimed: {bandwidth: 3350}", "claimed.bandwidth=3350.0 must be from .* bytes a second"),
        ("claimed: {memory: 80 GB}", "claimed.memory must be a plain number"),
        ("claimed: {memory: 80e9}\nassumed: {memory: 80e9}", "memory twice"),
        (f"claimed: {BASICS}\nspeculator: {{cache_share: 2}}", "speculator.cache_share=2.0"),
        ("#" * 70000, "at most 65536 bytes"),
    ],
    ids=lambda value: value[:24],
)
def test_an_impossible_profile_is_refused_in_one_line(tmp_path, text, cause):
    (tmp_path / "h.yaml").write_text(text)
    with pytest.raises(ForedraftError, match=cause) as error:
        read_hardware(str(tmp_path / "h.yaml"))
    assert "h.yaml" in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize("value", [-1, "nan", "inf", None, [1]])
def test_no_figure_takes_nonsense(value):
    for key in FIGURES:
        with pytest.raises(ForedraftError, match=f"plan.figures.{key}"):
            read_hardware("h100", {key: value})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"hardware": "h300"}, "plan.hardware=h300 must be a YAML file, or one of ascend950, h100, h200"),
        ({"target": "Llama-3.1-405B"}, r"need \d+.\d GB on each of 8 x H100"),
        ({"devices": 1}, "change plan.devices"),
        ({"devices": 16}, "plan.devices=16 must be at most the 8"),
        ({"hardware": "ascend950", "fleet": 8193}, "plan.fleet=8193"),
        ({"fleet": 2}, "plan.fleet=2 must be at least"),
        ({"acceptance": 1.5}, "plan.acceptance"),
        ({"prompt_tokens": 0}, "plan.prompt_tokens"),
        ({"target": "Llama-9"}, "one of Llama-3.2-1B"),
        ({"checkpoint": "./nowhere"}, "checkpoint=./nowhere"),
    ],
)
def test_an_impossible_plan_is_refused(settings, cause):
    with pytest.raises(ForedraftError, match=cause):
        scenario(**settings)


@pytest.mark.parametrize("text", ["[]", "{}", '{"modes": {"ar": {}}, "settings": {"decode": {}}}', "{"])
def test_a_file_that_is_no_evaluation_is_refused(tmp_path, text):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(ForedraftError, match=r"results\.json is no"):
        models(results=str(tmp_path / "results.json"))
