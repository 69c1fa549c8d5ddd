"""From the settings to a scenario. No weights are loaded, and each thing that had to be assumed is noted."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.inference.auto.cost_model import Curves
from foredraft.inference.planner.fitting import fit
from foredraft.inference.planner.hardware_profile import Hardware
from foredraft.inference.planner.scenario import USABLE_MEMORY, Scenario
from foredraft.inference.planner.settings import PlanSettings
from foredraft.inference.planner.shapes import Shape, built_in, shape_of
from foredraft.models.common.files import read_json
from foredraft.models.common.plugins import TARGET
from foredraft.models.drafter import Profile, drafter_settings
from foredraft.models.errors import ForedraftError, require, unusable_config
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.layouts import LAYOUTS
from foredraft.models.formats.weights import Weights
from foredraft.models.settings import DrafterSettings

DEFAULT_TARGET = "Llama-3.1-70B"
ASSUMED_CURVES = Curves((0.75,), miss=0.5, power=0.6, lookup_acceptance=0.15, staleness=0.05, blindness=0.05)
CURVE_BOUNDS = {"miss": (1e-3, 1.0), "power": (0.01, 10.0), "staleness": (1e-4, 1.0)}
LEAST_TRIALS = 30  # a position that fewer rounds reached takes the rate of the one before


class Models(NamedTuple):
    target: Shape
    drafter: Shape
    curves: Curves
    curves_origin: str


def read_models(
    settings: PlanSettings, checkpoint: str | None, target: str | None, drafter: DrafterSettings, copy: bool = True
) -> Models:
    """The curves are the drafter's, replaced by an evaluation's, and then by those that `settings` give."""
    models, results = _read_drafter(checkpoint, target, drafter, copy)
    curves, origin, blocks = models.curves, models.curves_origin, bool(models.drafter.block_size)
    if settings.results:
        results = Path(settings.results).expanduser()
    if results:
        with unusable_config(str(results), "is no evaluation of sd or ssd with chains of a fixed K"):
            curves, origin = measured_curves(curves, read_json(results), blocks), f"measured in {results}"
    given = {key: value for key in ("acceptance", *CURVE_BOUNDS) if (value := getattr(settings, key)) is not None}
    if "acceptance" in given:
        given["acceptance"] = (settings.acceptance,)
    if given:
        curves, origin = replace(curves, **given), f"{origin}, with {', '.join(given)} as set"
    return models._replace(curves=curves, curves_origin=origin)


def _read_drafter(
    checkpoint: str | None, target: str | None, settings: DrafterSettings, copy: bool
) -> tuple[Models, Path | None]:
    """Also finds the drafter's evaluation, if one lies beside it."""
    weights = None if checkpoint is None or built_in(checkpoint) else Weights(checkpoint)
    curves, origin = ASSUMED_CURVES, "assumed"
    if weights is not None and "foredraft_format" in weights.config:  # not as a `Checkpoint`, which fetches its target
        with unusable_config(weights.label):
            target = target or weights.config["target"]["name"]
            settings = drafter_settings(**weights.config["drafter"])
            if profile := weights.notes().get("profile"):
                curves, origin = Curves.of(Profile.read(profile), copy), "from the checkpoint's validation"
    elif weights is not None and any(layout.recognises(weights.config) for layout in LAYOUTS.values()):
        opened = Checkpoint(weights.name, target)
        target, settings = opened.target.name, replace(opened.settings, vocabulary=len(opened.manifest.vocabulary))
    elif checkpoint is not None:  # a language model reads no taps, so nothing about it goes stale
        shapes = shape_of(target or DEFAULT_TARGET, "target.name"), shape_of(checkpoint, "checkpoint")
        return Models(*shapes, replace(curves, staleness=0), origin), None
    shape = shape_of(target or DEFAULT_TARGET, "target.name")
    models = Models(shape, shape.drafter(settings), curves, origin)
    return models, None if weights is None else _evaluation_beside(weights, copy)


def _evaluation_beside(weights: Weights, copy: bool) -> Path | None:
    """If it is of these weights, with chains of a fixed K and the same `decode.copy`."""
    path = weights.folder.parent / "results.json"
    if not path.exists():
        return None
    with unusable_config(str(path), "is no evaluation"):
        results = read_json(path)
        decode = results["settings"]["decode"]
        fixed_chains = results["modes"].keys() - {"ar"} and decode["width"] == 1 and not _k_varies(results)
        usable = fixed_chains and decode.get("copy", False) == copy
        return path if usable and results["settings"]["drafter"] == weights.digest(weights) else None


def _k_varies(results: dict[str, Any]) -> bool:
    """Drafts of varying length reach a position only where it is likely, which would flatter a fixed K."""
    return any(summary.get("cutoffs") for summary in results["modes"].values())


def measured_curves(curves: Curves, results: dict[str, Any], blocks: bool = False) -> Curves:
    """Acceptance as sd had it, and then the staleness and misses that reproduce ssd's metrics and its sweep's."""
    modes = results["modes"]
    if results["settings"]["decode"]["width"] > 1:
        raise ValueError("its drafts are trees")
    if _k_varies(results):
        raise ValueError("its drafts vary in length: evaluate with decode.k=5")
    curves = replace(curves, acceptance=_acceptance(modes.get("sd") or modes["ssd"]), staleness=0)
    fallback = "blind" if blocks and results["settings"]["decode"]["fallback"] == "auto" else "redraft"
    rows = _ssd_rows(results, fallback)
    if not rows:
        return curves
    start = {"miss": curves.miss}
    if len({row["budget"] for row in rows}) > 1:
        start["power"] = curves.power
    if "sd" in modes:
        start["staleness"] = ASSUMED_CURVES.staleness

    def errors_in_percent(parameters: dict[str, Any]) -> list[float]:
        candidate, errors = replace(curves, **parameters), []
        for row in rows:
            hit_rate, tokens = candidate.steady_state(row["k"], row["budget"], fallback)
            errors += [100 * (hit_rate - row["hit_rate"]), 100 * (tokens / row["tokens_per_round"] - 1)]
        return errors

    fitted: dict[str, Any] = fit(errors_in_percent, start, CURVE_BOUNDS)
    return replace(curves, **fitted)


def _acceptance(summary: dict[str, Any]) -> tuple[float, ...]:
    by_position = summary["acceptance_by_position"]
    trials = [summary["rounds"] * share for share in [1, *by_position["cumulative"][:-1]]]
    enough = min(LEAST_TRIALS, summary["rounds"])
    rates = [float(rate) for rate, count in zip(by_position["conditional"], trials, strict=True) if count >= enough]
    if not all(0 <= rate <= 1 for rate in rates):
        raise ValueError("a rate is not from 0 to 1")
    return tuple(rates)


def _ssd_rows(results: dict[str, Any], fallback: str) -> list[dict[str, Any]]:
    """Those with the evaluation's fan-out and glue in which every miss got that `fallback`, not the fast one."""
    decode, rows = results["settings"]["decode"], []
    never_fast = fallback == "blind" or decode["batch_size"] == 1
    if decode["fallback"] == "redraft" or (decode["fallback"] == "auto" and never_fast):
        rows.append(results["modes"].get("ssd", {}))
    if decode["fallback"] != "fast":  # under `auto`, a sweep never takes it
        fanout = decode["fanout_rule"][TARGET] if decode.get("fanout_rule") else decode["fanout"]
        same = {"fanout": fanout, "glue": decode["glue"]}
        rows += [row for row in results["sweep"] if all(row.get(key, value) == value for key, value in same.items())]
    return [row for row in rows if row.get("hit_rate") is not None]


def make_scenario(settings: PlanSettings, models: Models, hardware: Hardware, batch: int) -> Scenario:
    """On `plan.devices`, or the smallest power of two on which all modes fit."""
    linked, heads = int(hardware.device.devices), models.target.heads
    for key, count in ("plan.devices", settings.devices), ("plan.fleet", settings.fleet):
        require((count or 1) <= linked, key, count, f"at most the {linked} that the link of {hardware.name} joins")
    require((settings.devices or 1) <= heads, "plan.devices", settings.devices, f"at most the {heads} heads")
    powers_of_two = [2**power for power in range(min(linked, heads).bit_length())]
    for devices in [settings.devices] if settings.devices else powers_of_two:
        scenario = Scenario(*models[:3], hardware, settings.prompt_tokens, settings.answer_tokens, devices)
        if scenario.fits("sd", batch) and scenario.fits("ssd", batch):
            fleet = settings.fleet or linked
            require(fleet >= devices, "plan.fleet", fleet, f"at least the target's {devices} devices")
            return scenario
    needed, _ = scenario.memory_bytes("sd", batch)
    usable = USABLE_MEMORY * min(side.memory for side in (hardware.device, hardware.verifier, hardware.speculator))
    raise ForedraftError(
        f"{models.target.name} and its drafter need {needed / 1e9:.1f} GB on each of {devices} x {hardware.name}, "
        f"which has {usable / 1e9:.1f} GB to use: change plan.devices or plan.hardware, "
        "or lower decode.batch_size, plan.prompt_tokens or plan.answer_tokens"
    )
