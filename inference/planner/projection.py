"""All that `foredraft plan` projects, as `plan.json` holds it."""

import math
from dataclasses import asdict, replace

from foredraft.inference.evaluation.report.tables import Row
from foredraft.inference.planner.scenario import Point, Scenario
from foredraft.inference.planner.sharing import Load, Simulation
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import MODES, DecodeSettings

BATCH_SIZES = [2**power for power in range(9)]
VERIFIERS = {factor * 2**power for power in range(10) for factor in (1, 3)}
MOST_REQUESTS = 1024  # at one speculator
NEAR_FULL_SPEED = 0.95  # of the speed that a verifier has with a speculator of its own


def project(scenario: Scenario, decode: DecodeSettings, serve: ServeSettings, fleet: int | None) -> Row:
    """`fleet` counts the devices in all: None is as many as one link joins."""
    split, fleet = scenario.hardware.split, fleet or int(scenario.hardware.device.devices)
    auto = replace(decode, k="auto", budget="auto", fallback="auto")
    best = {mode: scenario.best(replace(auto, mode=mode)) for mode in MODES}
    given = {mode: scenario.best(replace(decode, mode=mode)) for mode in ("sd", "ssd")}
    full_fleet = max((fleet - 1) // scenario.devices, 1)  # the verifiers that leave just one device
    loads = _share_speculator(scenario, best["ssd"], serve, sorted(VERIFIERS | {full_fleet}), floor=0.6)
    shared = [point for point, _ in loads]
    return {
        "projected": True,
        "scenario": asdict(scenario),
        "split": split,
        "best": {mode: _row(point, best["ar"]) for mode, point in best.items()},
        "given": {mode: _row(point, best["ar"]) for mode, point in given.items()},
        "sharing": [
            _row(point) | {"wait": load.wait, "busy": load.busy, "granted": load.budget} for point, load in loads
        ],
        "feeds": {
            "unslowed": _most_verifiers(shared, NEAR_FULL_SPEED * shared[0].tokens_per_second),
            "beating_sd": _most_verifiers(shared, best["sd"].tokens_per_second),
        },
        "frontier": _frontier(scenario, auto, serve),
        "fleet_devices": fleet,
        "fleet": [] if split else _fleet(scenario, [best["ar"], best["sd"]], shared, fleet),
    }


def _share_speculator(
    scenario: Scenario, alone: Point, serve: ServeSettings, counts: list[int], floor: float
) -> list[tuple[Point, Load]]:
    """With `counts` of verifiers from 1 up, until each has less than `floor` of its speed left."""

    def simulate(settings: DecodeSettings, verifiers: int) -> tuple[Point, Load]:
        handoff = scenario.hardware.speculator.handoff_latency
        load = Simulation(scenario.costs["ssd"], settings, serve, handoff, verifiers).run()
        return scenario.point(settings, load.round, verifiers), load

    point, load = simulate(alone.settings, 1)
    loads, full_speed = [(point, load)], point.tokens_per_second
    for verifiers in counts[1:]:
        settings = point.settings
        crowded = verifiers > serve.clients or verifiers * settings.batch_size > MOST_REQUESTS
        if crowded or not scenario.fits("ssd", settings.batch_size, verifiers):
            break
        ks = sorted({settings.depth, math.ceil(settings.depth * 2 / 3)})  # under load a shorter draft can win
        options = [replace(settings, k=k, fallback=fallback) for k in ks for fallback in scenario.fallbacks]
        point, load = max(
            (simulate(option, verifiers) for option in options), key=lambda pair: pair[0].tokens_per_second
        )
        loads.append((point, load))
        if point.tokens_per_second < floor * full_speed:
            break
    return loads


def _most_verifiers(points: list[Point], speed: float) -> int:
    return max((point.verifiers for point in points if point.tokens_per_second >= speed), default=0)


def _frontier(scenario: Scenario, auto: DecodeSettings, serve: ServeSettings) -> list[Row]:
    """Each mode at its best for each batch size that fits, and ssd also with the sharing that is best per device."""
    rows: list[Row] = []
    for batch in BATCH_SIZES:
        modes = [mode for mode in MODES if scenario.fits(mode, batch)]
        best = {mode: scenario.best(replace(auto, mode=mode, batch_size=batch)) for mode in modes}
        rows += map(_row, best.values())
        if "ssd" in best and not scenario.hardware.split:
            loads = _share_speculator(scenario, best["ssd"], serve, BATCH_SIZES, floor=0.75)
            shared, _ = max(loads, key=lambda pair: pair[0].per_device)
            if shared.verifiers > 1 and shared.per_device > best["ssd"].per_device:
                rows.append(_row(shared) | {"mode": "shared"})
    return rows


def _fleet(scenario: Scenario, inline: list[Point], shared: list[Point], devices: int) -> list[Row]:
    def replicated(point: Point) -> Row:
        speculators = int(point.settings.mode == "ssd")
        replicas = devices // (point.verifiers * scenario.devices + speculators)
        verifiers = replicas * point.verifiers
        total = verifiers * point.tokens_per_second
        counts = {"verifiers": verifiers, "speculators": replicas * speculators}
        return _row(point) | counts | {"total": total, "per_device": total / devices}

    rows = [*map(replicated, inline), max(map(replicated, shared), key=lambda row: row["total"])]
    return [row for row in rows if row["verifiers"]]


def _row(point: Point, baseline: Point | None = None) -> Row:
    settings, speed = point.settings, point.tokens_per_second
    row: Row = {key: getattr(point, key) for key in ("devices", "verifiers", "tokens_per_second", "per_device")}
    row |= {"mode": settings.mode, "batch_size": settings.batch_size, "seconds_per_token": settings.batch_size / speed}
    if settings.mode != "ar":
        row |= {"k": settings.k, "tokens_per_round": point.round.tokens}
        row |= {"speedup": speed / baseline.tokens_per_second} if baseline else {}
    if settings.mode == "ssd":
        row |= {"budget": settings.budget, "fallback": settings.fallback, "hit_rate": point.round.hit_rate}
    return row
