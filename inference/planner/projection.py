"""All that `foredraft plan` projects, as `plan.json` holds it."""

import math
from dataclasses import asdict, replace
from typing import Any

from foredraft.inference.planner.scenario import Point, Scenario
from foredraft.inference.planner.sharing import Load, Simulation
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import MODES, DecodeSettings

BATCH_SIZES = [2**power for power in range(9)]
VERIFIERS = {factor * 2**power for power in range(10) for factor in (1, 3)}
MOST_REQUESTS = 1024  # at one speculator
CLOSE = 0.95  # of the speed that a verifier has with a speculator of its own

Row = dict[str, Any]


def project(scenario: Scenario, decode: DecodeSettings, serve: ServeSettings, fleet: int | None) -> Row:
    """`fleet` counts the devices in all: None is as many as one link joins."""
    hardware, fleet = scenario.hardware, fleet or int(scenario.hardware.device.devices)
    auto = replace(decode, k="auto", budget="auto", fallback="auto")
    best = {mode: scenario.best(replace(auto, mode=mode)) for mode in MODES}
    given = [best["ar"], *(scenario.best(replace(decode, mode=mode)) for mode in ("sd", "ssd"))]
    filling = max((fleet - 1) // scenario.devices, 1)  # the verifiers that leave just one device
    shared = share(scenario, best["ssd"], serve, sorted(VERIFIERS | {filling}), 0.6)
    own, points = shared[0][0], [point for point, _ in shared]
    return {
        "projected": True,
        "scenario": asdict(scenario),
        "split": hardware.split,
        "best": {mode: _row(point, best["ar"]) for mode, point in best.items()},
        "given": {point.settings.mode: _row(point, best["ar"]) for point in given[1:]},
        "sharing": [
            _row(point) | {"wait": load.wait, "busy": load.busy, "granted": load.budget} for point, load in shared
        ],
        "feeds": {
            "unslowed": _most(points, CLOSE * own.tokens_per_second),
            "beating_sd": _most(points, best["sd"].tokens_per_second),
        },
        "frontier": _frontier(scenario, auto, serve),
        "fleet_devices": fleet,
        "fleet": [] if hardware.split else _fleet(scenario, [best["ar"], best["sd"]], points, fleet),
    }


def share(
    scenario: Scenario, own: Point, serve: ServeSettings, counts: list[int], least: float
) -> list[tuple[Point, Load]]:
    """With ever more verifiers, until each has under `least` of its speed left. Under load a shorter draft can win."""
    settings, handoff = own.settings, scenario.hardware.speculator.handoff_latency
    found: list[tuple[Point, Load]] = []
    for verifiers in counts:
        crowded = verifiers > serve.clients or verifiers * settings.batch_size > MOST_REQUESTS
        if found and (crowded or not scenario.fits("ssd", settings.batch_size, verifiers)):
            break
        ks = sorted({settings.depth, math.ceil(settings.depth * 2 / 3)})
        options = [replace(settings, k=k, fallback=fallback) for k in ks for fallback in ("redraft", "fast")]
        tried = []
        for option in options if found else [settings]:
            load = Simulation(scenario.costs["ssd"], option, serve, handoff).run(verifiers)
            tried.append((scenario.point(option, load.round, verifiers), load))
        found.append(max(tried, key=lambda pair: pair[0].tokens_per_second))
        settings = found[-1][0].settings
        if found[-1][0].tokens_per_second < least * found[0][0].tokens_per_second:
            break
    return found


def _most(points: list[Point], speed: float) -> int:
    return max((point.verifiers for point in points if point.tokens_per_second >= speed), default=0)


def _frontier(scenario: Scenario, auto: DecodeSettings, serve: ServeSettings) -> list[Row]:
    """Each mode at its best for each batch size that fits, and ssd also with the sharing that is best per device."""
    rows: list[Row] = []
    for batch in BATCH_SIZES:
        modes = [mode for mode in MODES if scenario.fits(mode, batch)]
        points = [scenario.best(replace(auto, mode=mode, batch_size=batch)) for mode in modes]
        rows += map(_row, points)
        if "ssd" in modes and not scenario.hardware.split:
            best = max(
                (point for point, _ in share(scenario, points[-1], serve, BATCH_SIZES, 0.75)),
                key=lambda point: point.per_device,
            )
            if best.verifiers > 1 and best.per_device > points[-1].per_device:
                rows.append(_row(best) | {"mode": "shared"})
    return rows


def _fleet(scenario: Scenario, plain: list[Point], shared: list[Point], devices: int) -> list[Row]:
    def filled(point: Point) -> Row:
        ssd = point.settings.mode == "ssd"
        groups = devices // (point.verifiers * scenario.devices + ssd)
        verifiers = groups * point.verifiers
        whole = {"verifiers": verifiers, "speculators": groups * ssd, "total": verifiers * point.tokens_per_second}
        return _row(point) | whole | {"per_device": whole["total"] / devices}

    rows = [*map(filled, plain), max(map(filled, shared), key=lambda row: row["total"])]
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
