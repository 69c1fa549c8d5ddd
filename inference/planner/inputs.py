"""From the settings to a scenario. No weights are loaded, and each thing that had to be assumed is noted."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from foredraft.inference.auto.cost_model import Curves
from foredraft.inference.planner.fitting import fit
from foredraft.inference.planner.hardware_profile import Hardware
from foredraft.inference.planner.scenario import USABLE, Scenario
from foredraft.inference.planner.settings import PlanSettings
from foredraft.inference.planner.shapes import Shape, built_in, shape_of
from foredraft.models.common.files import read_json
from foredraft.models.drafter import Profile, drafter_settings
from foredraft.models.errors import ForedraftError, first_line, require
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.layouts import LAYOUTS
from foredraft.models.formats.weights import Weights
from foredraft.models.settings import DrafterSettings

DEFAULT_TARGET = "Llama-3.1-70B"
ASSUMED = Curves((0.75,), miss=0.5, power=0.6, lookup_acceptance=0.15, staleness=0.05)
FIRM = 30  # rounds: a position that fewer got to takes the rate of the one before


class Models(NamedTuple):
    target: Shape
    drafter: Shape
    curves: Curves
    origin: str  # of the curves


def read_models(
    plan: PlanSettings, checkpoint: str | None, target: str | None, drafter: DrafterSettings, copy: bool = True
) -> Models:
    models, results = _read_drafter(checkpoint, target, drafter, copy)
    if results := Path(plan.results).expanduser() if plan.results else results:
        with _understanding(f"{results} is no evaluation of sd or ssd with chains of a fixed K"):
            curves = measured_curves(models.curves, read_json(results))
        models = models._replace(curves=curves, origin=f"measured in {results}")
    given: dict[str, Any] = {key: getattr(plan, key) for key in ("acceptance", "staleness", "miss", "power")}
    if given := {key: (value,) if key == "acceptance" else value for key, value in given.items() if value is not None}:
        origin = f"{models.origin}, with {', '.join(given)} as set"
        models = models._replace(curves=replace(models.curves, **given), origin=origin)
    return models


def _read_drafter(
    checkpoint: str | None, target: str | None, settings: DrafterSettings, copy: bool
) -> tuple[Models, Path | None]:
    """Also finds the drafter's evaluation, if one lies beside it."""
    weights = None if checkpoint is None or built_in(checkpoint) else Weights(checkpoint)
    profile = None
    if weights is not None and "foredraft_format" in weights.config:  # not as a `Checkpoint`, which fetches its target
        with _understanding(f"{weights.label} has a config.json that cannot be used"):
            target, settings = target or weights.config["target"]["name"], drafter_settings(**weights.config["drafter"])
            profile = (stated := weights.notes().get("profile")) and Profile.read(stated)
    elif weights is not None and any(layout.recognises(weights.config) for layout in LAYOUTS.values()):
        opened = Checkpoint(weights.name, target)
        target, settings = opened.target.name, replace(opened.settings, vocabulary=len(opened.found.vocabulary))
    elif checkpoint is not None:  # a language model reads no taps, so nothing about it goes stale
        shapes = shape_of(target or DEFAULT_TARGET, "target.name"), shape_of(checkpoint, "checkpoint")
        return Models(*shapes, replace(ASSUMED, staleness=0), "assumed"), None

    shape = shape_of(target or DEFAULT_TARGET, "target.name")
    curves, origin = (Curves.of(profile, copy), "from the checkpoint's validation") if profile else (ASSUMED, "assumed")
    models = Models(shape, shape.drafter(settings), curves, origin)
    if weights is None or not (results := weights.folder.parent / "results.json").exists():
        return models, None
    with _understanding(f"{results} is no evaluation"):
        found = read_json(results)
        decode = found["settings"]["decode"]
        usable = found["modes"].keys() - {"ar"} and decode["width"] == 1 and not _varies(found)
        usable = usable and decode.get("copy", False) == copy
        return models, results if usable and found["settings"]["drafter"] == weights.digest(weights) else None


def _varies(results: dict[str, Any]) -> bool:
    """Drafts of varying length reach a position only where it is likely, which would flatter a fixed K."""
    return any(figures.get("cutoffs") for figures in results["modes"].values())


@contextmanager
def _understanding(problem: str) -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ForedraftError(f"{problem} ({type(error).__name__}: {first_line(error)})") from error


def measured_curves(curves: Curves, results: dict[str, Any]) -> Curves:
    """Acceptance as sd had it, and then the staleness and misses that give back ssd's figures and its sweep's."""
    modes, decode = results["modes"], results["settings"]["decode"]
    plain = modes.get("sd") or modes["ssd"]
    if decode["width"] > 1:
        raise ValueError("its drafts are trees")
    if _varies(results):
        raise ValueError("its drafts vary in length: evaluate with decode.k=5")
    rates = plain["acceptance_by_position"]
    tried = [plain["rounds"] * share for share in [1, *rates["cumulative"][:-1]]]
    firm = [
        float(rate) for rate, count in zip(rates["conditional"], tried, strict=True) if count >= min(FIRM, tried[0])
    ]
    if not all(0 <= rate <= 1 for rate in firm):
        raise ValueError("a rate is not from 0 to 1")
    curves = replace(curves, acceptance=tuple(firm), staleness=0)

    # Under the fast fallback some drafts were not the drafter's. A sweep replays `auto` as `redraft`.
    redrafts = decode["fallback"] == "redraft" or (decode["fallback"] == "auto" and decode["batch_size"] == 1)
    rows = [modes.get("ssd", {})] * redrafts + results["sweep"] * (decode["fallback"] != "fast")
    alike = [row for row in rows if all(row.get(key, decode[key]) == decode[key] for key in ("fanout", "glue"))]
    rows = [row for row in alike if row.get("hit_rate") is not None]
    start = {"miss": curves.miss} | ({"power": curves.power} if len({row["budget"] for row in rows}) > 1 else {})
    start |= {"staleness": 0.05} if "sd" in modes else {}

    def errors(figures: dict[str, Any]) -> list[float]:
        pairs = [(replace(curves, **figures).steady(row["k"], row["budget"], False), row) for row in rows]
        gaps = [(hit - row["hit_rate"], tokens / row["tokens_per_round"] - 1) for (hit, tokens), row in pairs]
        return [100 * gap for pair in gaps for gap in pair]

    limits = {"miss": (1e-3, 1.0), "power": (0.01, 10.0), "staleness": (1e-4, 1.0)}
    fitted: dict[str, Any] = fit(errors, start, limits) if rows else {}
    return replace(curves, **fitted)


def make_scenario(plan: PlanSettings, models: Models, hardware: Hardware, batch: int) -> Scenario:
    """On `plan.devices`, or the smallest power of two on which all modes fit."""
    most, target = int(hardware.device.devices), models.target
    for key, count in ("plan.devices", plan.devices), ("plan.fleet", plan.fleet):
        require((count or 1) <= most, key, count, f"at most the {most} that the link of {hardware.name} joins")
    require((plan.devices or 1) <= target.heads, "plan.devices", plan.devices, f"at most the {target.heads} heads")
    counts = [plan.devices] if plan.devices else [2**power for power in range(min(most, target.heads).bit_length())]
    for devices in counts:
        scenario = Scenario(*models[:3], hardware, plan.prompt_tokens, plan.answer_tokens, devices)
        if scenario.fits("sd", batch) and scenario.fits("ssd", batch):
            fleet = plan.fleet or most
            require(fleet >= devices, "plan.fleet", fleet, f"at least the target's {devices} devices")
            return scenario
    memory = min(side.memory for side in (hardware.device, hardware.verifier, hardware.speculator))
    raise ForedraftError(
        f"{target.name} and its drafter need {scenario.needs('sd', batch)[0] / 1e9:.1f} GB on each of {devices} x "
        f"{hardware.name}, which has {USABLE * memory / 1e9:.1f} GB to use: change plan.devices or plan.hardware, "
        "or lower decode.batch_size, plan.prompt_tokens or plan.answer_tokens"
    )
