"""This machine's profile: the figures with which the planner gives back the engine's times on the probes."""

import logging
import math
from dataclasses import replace
from pathlib import Path
from statistics import mean

import psutil
import torch
import yaml

from foredraft.inference.auto.cost_model import Curves
from foredraft.inference.planner import probes
from foredraft.inference.planner.fitting import fit
from foredraft.inference.planner.hardware_profile import FIGURES, Device, Hardware
from foredraft.inference.planner.probes import Timing
from foredraft.inference.planner.scenario import Scenario
from foredraft.inference.runtime.placement import Placement
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.branch_cache import wave_size
from foredraft.models.common.files import atomic
from foredraft.models.common.hardware import DTYPES, choose_dtype
from foredraft.models.settings import TargetSettings

log = logging.getLogger(__name__)

# Where the fit starts. Bandwidth and compute are what the engine reaches, so their shares are 1.
START = {"cache_share": 0.4, "attention_share": 0.3, "pointwise_share": 0.2, "overlap": 1.3, "layer_latency": 4e-5}
START |= {"pass_latency": 2e-4, "request_latency": 3e-5, "repair_latency": 3e-4}
CPU_START, DEVICE_START = {"bandwidth": 4e10, "compute": 1e12}, {"bandwidth": 2e12, "compute": 4e14}
SSD_START = {"guess_latency": 8e-4, "handoff_latency": 4e-4}
USUAL_ERROR = 0.1  # of a fitted time
ASSUMED_LINK = {"link_latency": 0.0, "link_bandwidth": 1e10}  # through the host's memory; the handoff holds the latency


def measure(path: Path, decode: DecodeSettings, target: TargetSettings) -> None:
    placement = Placement.choose(target, decode)
    log.info("Timing the engine on two random models. Keep the machine idle for about a minute, once they are compiled")
    shapes = probes.CPU_PROBES if placement.verifier.type == "cpu" else probes.DEVICE_PROBES
    timings = list(probes.time_probes(shapes, replace(decode, service=None), target))
    profile = fit_hardware(timings, placement, decode.dtype)
    with atomic(path) as partial:
        partial.write_text(yaml.safe_dump(profile, sort_keys=False), encoding="utf-8")
    log.info("To plan with this profile again, set plan.hardware=%s", path)


def fit_hardware(timings: list[Timing], placement: Placement, dtype: str) -> dict[str, object]:
    cpu = placement.verifier.type == "cpu"
    known = {
        "memory": psutil.virtual_memory().total if cpu else torch.accelerator.get_memory_info(placement.verifier)[1],
        "devices": 1 if cpu else torch.accelerator.device_count(),
        "itemsize": DTYPES[choose_dtype(dtype, placement.verifier)].itemsize,
        "wave": wave_size(placement.speculator),
        "bandwidth_share": 1,
        "compute_share": 1,
    }
    device = Device(**known, **ASSUMED_LINK)
    inline = [timing for timing in timings if timing.trial.mode != "ssd"]
    ssd = [timing for timing in timings if timing.trial.mode == "ssd"]
    start = (CPU_START if cpu else DEVICE_START) | START
    whole = _fit(device, start, inline, "verify", "prefill", "draft")
    sides = {}
    if cpu:  # each side of ssd has only some of the cores
        verifier = _fit(device, whole, ssd, "verify", "prefill")
        # Drafters of one layer cannot tell these from compute and the pass's latency, so they stay the verifier's.
        kept = {name: verifier[name] for name in ("attention_share", "pointwise_share", "overlap", "layer_latency")}
        start = {name: value for name, value in verifier.items() if name not in kept} | SSD_START
        speculator = kept | _fit(replace(device, **kept), start, ssd, "draft", "glue", "branches", "handoff")
        sides = {"verifier": verifier, "speculator": speculator}
    elif not placement.shared:  # or else the two sides have slowed each other, and the defaults are the better guess
        whole |= _fit(replace(device, **whole), SSD_START, ssd, "glue", "handoff")
    return {"name": placement.describe("ar"), "measured": known | whole, "assumed": ASSUMED_LINK, **sides}


def _fit(device: Device, start: dict[str, float], timings: list[Timing], *works: str) -> dict[str, float]:
    def errors(figures: dict[str, float]) -> list[float]:
        candidate = replace(device, **figures)
        pairs = [(_project(candidate, timing), timing.seconds) for timing in timings]
        return [
            math.log(projected[work] / timed[work]) for projected, timed in pairs for work in works if work in timed
        ]

    bounds = {name: FIGURES[name].metadata["bounds"] for name in start}
    fitted = fit(errors, start, bounds, outlier_scale=USUAL_ERROR / 2)  # another program may have disturbed a timing
    figures = {name: float(f"{value:.3g}") for name, value in fitted.items()}
    error = mean(map(abs, errors(figures)))
    advice = ". If the machine was not idle, measure again" if error > 1.5 * USUAL_ERROR else ""
    log.info("Fitted to the times of %s within %.0f%% on average%s", ", ".join(works), 100 * error, advice)
    return figures


def _project(device: Device, timing: Timing) -> dict[str, float]:
    """The seconds for each kind of work in `timing`, where every round is a miss."""
    probe, (mode, batch, prompt, k, budget), _ = timing
    hardware, curves = Hardware("", device, device, device, {}), Curves((0.0,), 1.0, 1.0, 0.0)
    scenario = Scenario(probe, probe.drafter(probes.DRAFTER), curves, hardware, prompt, probes.ROUNDS)
    costs, settings = scenario.costs[mode], DecodeSettings(mode, k, budget=budget)
    return {
        "prefill": device.pass_seconds(probe, batch, prompt, prompt / 2, scored=1),
        "verify": costs.verify(batch, 1 if mode == "ar" else k + 1),
        "draft": costs.repairing(settings, batch) + costs.redrafting(settings, batch),
        "glue": costs.guessing(settings, batch),
        "branches": sum(costs.steps(settings, batch, budget)),
        "handoff": costs.link(batch, 1),
    }
