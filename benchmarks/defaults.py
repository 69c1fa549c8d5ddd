"""What a user gets with the defaults, through the Python API on this CPU: greedy, prefill included.

    python benchmarks/defaults.py runs/quickstart/drafter [--prompts FILE] [--only speed acceptance]

Modes take turns on a few prompts at a time, so that a drifting machine affects them alike.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch
from tabulate import tabulate

from foredraft.data.prompts.evaluation import read_prompts
from foredraft.inference.engine import Engine, numbered_requests
from foredraft.inference.evaluation import metrics
from foredraft.inference.evaluation.sweep import replay_points
from foredraft.inference.loop import finished
from foredraft.inference.messages import Request
from foredraft.inference.replay import BATCH_SIZE
from foredraft.inference.settings import DecodeSettings, EvalSettings
from foredraft.models.formats.checkpoint import Checkpoint, save_drafter

TURN = 2  # prompts, or one batch


def speeds(engine: Engine, requests: list[Request], **changes: object) -> list[object]:
    """The mode that `auto` chooses, ar's tokens a second, and auto's speed-up over that."""
    auto = replace(engine.settings, **changes)
    arms, turn = [replace(auto, mode="ar"), auto], max(TURN, auto.batch_size)
    tokens, seconds = [0, 0], [0.0, 0.0]
    for settings in arms:
        engine.warm_up(requests, settings)
    for first in range(0, len(requests), turn):
        for arm, settings in enumerate(arms):
            start = perf_counter()
            answers = finished(engine.run(requests[first : first + turn], settings))
            seconds[arm] += perf_counter() - start
            tokens[arm] += sum(len(answer.tokens) for answer in answers)
    ar, chosen = (count / time for count, time in zip(tokens, seconds, strict=True))
    return [engine.plan(auto).settings.mode, ar, chosen / ar]


def write_useless(checkpoint: str, folder: Path, keeps_profile: bool) -> str:
    """Random weights. With the trained drafter's profile it stands for one that meets text unlike its validation's."""
    trained = Checkpoint(checkpoint)
    torch.manual_seed(0)
    drafter = trained.kind(trained.settings, trained.target, trained.manifest.vocabulary)
    drafter.profile = trained.profile if keeps_profile else None
    save_drafter(drafter, folder, {}, {})
    return str(folder)


def report_speed(engine: Engine, checkpoint: str, requests: list[Request]) -> None:
    rows = [
        ["defaults", *speeds(engine, requests)],
        ["batch 8", *speeds(engine, requests, batch_size=8)],
        ["temperature 1", *speeds(engine, requests[:8], temperature=1.0)],
    ]
    for name, keeps_profile in ("useless drafter", False), ("useless drafter that validated well", True):
        with TemporaryDirectory() as folder, Engine(write_useless(checkpoint, Path(folder), keeps_profile)) as useless:
            rows.append([name, *speeds(useless, requests[:6])])
            rows.append([f"{name}, no copying", *speeds(useless, requests[:6], copy=False)])
    print(tabulate(rows, ["", "auto chose", "ar, tokens a second", "speed-up"], floatfmt=".2f"), end="\n\n", flush=True)


def report_acceptance(engine: Engine, requests: list[Request]) -> None:
    """Under sd, by replay."""
    variants = {
        "the drafter alone, K=5": DecodeSettings("sd", 5, copy=False),
        "with copying, K=5": DecodeSettings("sd", 5),
        "with copying, k=auto": engine.plan(DecodeSettings("sd")).settings,
    }
    requests = sorted(requests, key=lambda request: len(request.prompt))
    recorded = finished(engine.run(requests, DecodeSettings("ar", batch_size=BATCH_SIZE)))
    rows = []
    for name, answers in zip(variants, replay_points(engine, recorded, list(variants.values())), strict=True):
        loop_free = [answer for answer in answers if not metrics.loops(answer.tokens)]
        rows.append([name, *map(metrics.tokens_per_round, (answers, loop_free)), metrics.drafted_per_round(answers)])
    headings = [f"{len(requests)} prompts", "tokens a round", f"without loops ({len(loop_free)})", "drafted a round"]
    print(tabulate(rows, headings, floatfmt=".3f"), end="\n\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkpoint")
    parser.add_argument("--prompts", help="a file, as for eval.path; by default the built-in general prompts")
    parser.add_argument("--only", nargs="+", default=["speed", "acceptance"], choices=["speed", "acceptance"])
    arguments = parser.parse_args()
    with Engine(arguments.checkpoint) as engine:
        prompts = read_prompts(engine.source, EvalSettings(path=arguments.prompts))
        requests = numbered_requests(engine.source, prompts, engine.settings.max_new_tokens, seed=0)
        if "acceptance" in arguments.only:
            report_acceptance(engine, requests)
        if "speed" in arguments.only:
            report_speed(engine, arguments.checkpoint, requests)


if __name__ == "__main__":
    main()
