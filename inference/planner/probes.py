"""Timing the engine on random models, whose sizes are no real model's."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from foredraft.inference.engine import Engine
from foredraft.inference.messages import Request, Span
from foredraft.inference.planner.shapes import Shape
from foredraft.inference.settings import DecodeSettings
from foredraft.models.drafter import Profile, drafter_class
from foredraft.models.formats.checkpoint import save_drafter
from foredraft.models.settings import DrafterSettings, TargetSettings
from foredraft.models.source import Source

# A deep, narrow model shows what a layer costs, and a shallow, wide one what a weight costs.
CPU_PROBES = (Shape("narrow", 32, 512, 1536, 8, 2, 64, 32000), Shape("wide", 8, 1536, 6144, 24, 12, 64, 32000))
DEVICE_PROBES = (Shape("narrow", 32, 1024, 3072, 16, 4, 64, 64000), Shape("wide", 12, 4096, 12288, 32, 16, 128, 64000))
DRAFTER = DrafterSettings(kind="mtp", vocabulary=12000)  # its layer is the target's, so nothing more is compiled
ROUNDS = 14


class Trial(NamedTuple):
    mode: str
    batch: int
    prompt: int
    k: int = 1
    budget: int = 1


TRIALS = (
    *(Trial("ar", batch, prompt) for batch, prompt in ((1, 32), (3, 32), (12, 32), (32, 32), (1, 1024), (6, 512))),
    *(Trial("sd", *rest) for rest in ((1, 32, 1), (1, 32, 4), (1, 32, 8), (1, 1024, 6), (3, 256, 4), (12, 32, 4))),
    *(Trial("ssd", *rest) for rest in ((1, 32, 1, 2), (1, 32, 4, 12), (1, 32, 8, 6), (1, 768, 4, 6), (6, 32, 4, 6))),
    Trial("ssd", 3, 256, 1, 12),
)


class Timing(NamedTuple):
    probe: Shape
    trial: Trial
    seconds: dict[str, float]  # by the kind of work


def time_probes(probes: tuple[Shape, ...], decode: DecodeSettings, target: TargetSettings) -> Iterator[Timing]:
    for probe in probes:
        with TemporaryDirectory() as folder:
            _write_models(probe, Path(folder))
            probe_target = TargetSettings(device=target.device, compile=target.compile)
            with Engine(f"{folder}/drafter", decode, probe_target, ["ssd"]) as engine:
                yield from (Timing(probe, trial, _time(engine, trial)) for trial in TRIALS)


def _write_models(probe: Shape, folder: Path) -> None:
    config = LlamaConfig(
        vocab_size=probe.vocabulary,
        hidden_size=probe.hidden,
        intermediate_size=probe.mlp,
        num_hidden_layers=probe.layers,
        num_attention_heads=probe.heads,
        num_key_value_heads=probe.kv_heads,
        head_dim=probe.head_dim,
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    noise = torch.randn(2**16 + 1).bfloat16() / 50  # tiled, because drawing every weight would take most of the time
    for weight in model.to_empty(device="cpu").parameters():
        weight.data = noise.repeat(weight.numel() // len(noise) + 1)[: weight.numel()].view_as(weight).clone()
    model.save_pretrained(folder / "target")
    vocabulary = torch.arange(probe.drafter(DRAFTER).vocabulary)
    drafter = drafter_class(DRAFTER.kind)(DRAFTER, Source(str(folder / "target")), vocabulary)
    drafter.profile = Profile(acceptance=0.5, miss=0.5, power=0.5, lookup_acceptance=0.1)
    save_drafter(drafter, folder / "drafter", {}, {})


def _time(engine: Engine, trial: Trial) -> dict[str, float]:
    """Medians over the rounds, except the first ones, which set up kernels and graphs."""
    mode, batch, prompt, k, budget = trial
    settings = DecodeSettings(mode, k, budget=budget, fallback="redraft", batch_size=batch, copy=False)
    requests = [Request([token % 16 for token in range(prompt)], ROUNDS)] * batch  # equal prompts are read once
    engine.warm_up([Request(requests[0].prompt, 2)] * batch, settings)
    trace: list[Span] = []
    ticks = [perf_counter()]
    ticks += [perf_counter() for answer in engine.run(requests, settings, trace) if answer.index == 0]
    warmed_up = ticks[min(4, len(ticks) - 2)]
    verdicts = [span.end for span in trace if span.work == "verify"]
    durations: dict[str, list[float]] = {}
    for side, work, start, end in trace:
        cut_short = work == "branches" and any(start < verdict < end for verdict in verdicts)
        if start >= warmed_up and not cut_short:
            durations.setdefault("wait" if side == "target" and work != "verify" else work, []).append(end - start)
    seconds = {work: median(values) for work, values in durations.items() if len(values) > ROUNDS / 2}
    round_seconds = median(end - start for start, end in pairwise(ticks) if start >= warmed_up)
    seconds["verify"] = round_seconds - seconds.get("wait", 0)
    if {"wait", "draft", "branches"} <= seconds.keys():  # the speculator was idle when each verdict came
        seconds["handoff"] = max(seconds["wait"] - seconds["draft"], 1e-6)
    return seconds | ({"prefill": ticks[1] - ticks[0]} if batch == 1 else {})
