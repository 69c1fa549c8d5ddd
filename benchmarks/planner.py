"""The planner beside measurements that it was not fitted to.

    python benchmarks/planner.py engine PROFILE DRAFTER [--size 135M|360M|1.7B]
    python benchmarks/planner.py service PROFILE DRAFTER ROWS [--verify-ms 10]
    python benchmarks/planner.py h100
    python benchmarks/planner.py paper

PROFILE is what `foredraft plan plan.hardware=measure` wrote on this machine. DRAFTER is the quick start's, with its
results.json beside it; the larger SmolLM2s draft with the 135M instead. ROWS is the output of `service.py load`.
"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from statistics import mean
from time import perf_counter

import psutil
from tabulate import tabulate

from foredraft.data.prompts.built_in import GENERAL_PROMPTS
from foredraft.inference.auto.cost_model import Curves
from foredraft.inference.engine import Engine
from foredraft.inference.evaluation import metrics
from foredraft.inference.loop import finished
from foredraft.inference.messages import Request
from foredraft.inference.planner.hardware_profile import read_hardware
from foredraft.inference.planner.inputs import ASSUMED_CURVES, read_models
from foredraft.inference.planner.scenario import Scenario
from foredraft.inference.planner.settings import PlanSettings
from foredraft.inference.planner.shapes import shape_of
from foredraft.inference.planner.sharing import Simulation
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings
from foredraft.models.chat.prompts import encode_prompt
from foredraft.models.settings import DrafterSettings, TargetSettings

MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
TEXTS = [text for group in zip(*GENERAL_PROMPTS.values(), strict=True) for text in group]
# For each size: mode, K, budget, fallback, batch size, and the times that a list of 300 tokens precedes the prompt.
CASES = {
    "135M": [
        *(("ar", 1, 1, "redraft", batch, lists) for batch, lists in ((1, 0), (8, 0), (24, 0), (1, 3))),
        *(("sd", k, 1, "redraft", batch, lists) for k, batch, lists in ((2, 1, 0), (7, 1, 0), (3, 8, 0), (3, 1, 3))),
        *(("ssd", k, budget, "redraft", 1, 0) for k, budget in ((2, 4), (3, 32), (7, 8), (5, 64))),
        *(("ssd", 3, 8, fallback, batch, 0) for fallback, batch in (("fast", 1), ("redraft", 4), ("fast", 8))),
        ("ssd", 3, 8, "redraft", 1, 3),
    ],
    "360M": [
        *(("ar", 1, 1, "redraft", batch, lists) for batch, lists in ((1, 0), (8, 0), (1, 2))),
        *((*drafts, "redraft", 1, 0) for drafts in (("sd", 2, 1), ("sd", 5, 1), ("ssd", 2, 4))),
    ],
    "1.7B": [
        *(("ar", 1, 1, "redraft", batch, 0) for batch in (1, 8)),
        *((*drafts, "redraft", 1, 0) for drafts in (("sd", 3, 1), ("ssd", 3, 4), ("ssd", 5, 8))),
    ],
}
ANSWERS = {"135M": (4, 96), "360M": (4, 48), "1.7B": (3, 32)}  # how many at batch 1, and how long


def engine(arguments):
    """Tokens a second. The error in time is what is left if the projection is told the tokens a round."""
    size, hardware = arguments.size, read_hardware(arguments.profile)
    name, drafter = MODEL.format(size), arguments.drafter if size == "135M" else MODEL.format("135M")
    models, (count, length) = read_models(PlanSettings(), drafter, name, DrafterSettings()), ANSWERS[size]
    with Engine(drafter, DecodeSettings("ssd"), TargetSettings(name=name)) as running:
        curves = models.curves if size == "135M" else Curves.of(running.profile)
        for mode, k, budget, fallback, batch, lists in CASES[size]:
            settings = DecodeSettings(mode, k, budget=budget, fallback=fallback, batch_size=batch)
            texts = TEXTS[: 2 if lists else max(count, batch)]
            prompts = [encode_prompt(running.source, "\n".join([*TEXTS * lists, text])) for text in texts]
            requests = [Request(prompt, length, running.source.stop_tokens) for prompt in prompts]
            running.warm_up([Request(request.prompt, 6) for request in requests], settings)
            start, elsewhere = perf_counter(), others_seconds()
            answers = finished(running.run(requests, settings))
            disturbance = (others_seconds() - elsewhere) / (perf_counter() - start)

            lengths = round(mean(map(len, prompts))), round(mean(len(answer.tokens) for answer in answers))
            scenario, speed = Scenario(*models[:2], curves, hardware, *lengths), metrics.tokens_per_second(answers)
            point = scenario.point(settings)
            told = scenario.point(settings, point.round._replace(tokens=metrics.tokens_per_round(answers) or 1))
            case = {"mode": mode, "K": k, "budget": budget, "fallback": fallback, "batch": batch, "prompt": lengths[0]}
            notes = {"in time": compare(speed, told.tokens_per_second)["error"], "cores busy elsewhere": disturbance}
            yield case | compare(speed, point.tokens_per_second) | notes


def others_seconds():
    """The processor time of all but us and our speculator, which would spoil a timing."""
    times, ours = psutil.cpu_times(), [psutil.Process(), *psutil.Process().children()]
    return times.user + times.nice + times.system - sum(sum(process.cpu_times()[:2]) for process in ours)


def service(arguments):
    """Rounds a second of all verifiers. Those of the load test replay 128 tokens each, and sleep for a verification."""
    hardware = read_hardware(arguments.profile)
    models = read_models(PlanSettings(), arguments.drafter, None, DrafterSettings())
    costs = replace(Scenario(*models[:3], hardware, 42, 128).costs["ssd"], verify=lambda *_: arguments.verify_ms / 1000)
    for row in map(json.loads, Path(arguments.rows).read_text().splitlines()):
        serve = ServeSettings(shrink=row["shrink"] == "true", batch=row["batch"])
        settings = DecodeSettings("ssd", 5, budget=row["budget"], fallback="redraft")
        expected = Simulation(costs, settings, serve, hardware.speculator.handoff_latency, row["verifiers"]).run().round
        case = {key: row[key] for key in ("shrink", "batch", "budget", "verifiers")}
        hits = {"hit rate": row["hit_rate"], "projected hit rate": expected.hit_rate}
        yield case | compare(row["rounds_per_second"], row["verifiers"] / expected.seconds) | hits


def h100(_):
    """Milliseconds, from docs/results.md."""
    hardware, target = read_hardware("h100"), shape_of("Llama-3.1-8B", "")
    drafter = target.drafter(DrafterSettings(vocabulary=32000))

    def costs(prompt):
        return Scenario(target, drafter, Curves((0.0,), 1.0, 1.0, 0.0), hardware, prompt, 128).costs["sd"]

    def seconds(mode, prompt=64, batch=1, **settings):
        return costs(prompt).expect(DecodeSettings(mode, **settings), batch).seconds

    # The planner does not put both sides on one device. There they take turns, so their work is added up here.
    ahead = costs(64).guessing(DecodeSettings(), 1) + 5 * costs(64).draft(1, 16) + costs(64).link(1, 1)
    cases = [
        ("ar", True, 6.26, seconds("ar")),
        ("ar, prompt of 8,000", True, 6.73, seconds("ar", 8000)),
        ("ar, batch 64", True, 9.54, seconds("ar", batch=64)),
        ("sd", True, 8.65, seconds("sd")),
        ("the target on 8 x 1,024 tokens", True, 220, hardware.device.pass_seconds(target, 8, 1024, 512, scored=1)),
        ("ar, prompt of 2,000", False, 6.40, seconds("ar", 2000)),
        ("ar, prompt of 4,000", False, 6.53, seconds("ar", 4000)),
        ("ar, batch 8", False, 6.77, seconds("ar", batch=8)),
        ("sd, tree of 20", False, 9.42, seconds("sd", width=4)),
        ("ssd on one GPU, all misses", False, 12.36, seconds("sd") + ahead),
    ]
    return [{"case": name, "fitted": fitted} | compare(real, 1000 * ours) for name, fitted, real, ours in cases]


def paper(_):
    """Tokens a second without prefill, averaged over four data sets; K and the budget are those of its repository."""
    target, drafter = shape_of("Llama-3.1-70B", ""), shape_of("Llama-3.2-1B", "")
    reported, rows = {"ar": 54.7, "sd": 161.8, "ssd": 255.8}, []
    for acceptance in 0.75, 0.8, 0.85, 0.9:
        curves = replace(ASSUMED_CURVES, acceptance=(acceptance,), staleness=0)
        costs = Scenario(target, drafter, curves, read_hardware("h100"), 128, 512, devices=4).costs
        settings = {
            "ar": DecodeSettings("ar"),
            "sd": DecodeSettings("sd", 6),
            "ssd": DecodeSettings("ssd", 7, budget=24),
        }
        rounds = {mode: costs[mode].expect(decode, 1) for mode, decode in settings.items()}
        row = {"acceptance": acceptance} | {mode: round_.tokens / round_.seconds for mode, round_ in rounds.items()}
        row |= {f"{mode} round, ms": 1000 * rounds[mode].seconds for mode in ("sd", "ssd")}
        rows.append(row | {"hit rate": rounds["ssd"].hit_rate})
    rows.append({"acceptance": "the paper"} | reported)
    return [row | {"ssd / sd": row["ssd"] / row["sd"], "ssd / ar": row["ssd"] / row["ar"]} for row in rows]


def compare(measured, projected):
    return {"measured": measured, "projected": projected, "error": f"{projected / measured - 1:+.0%}"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    checks = parser.add_subparsers(required=True)
    for check, *names in (engine, "profile", "drafter"), (service, "profile", "drafter", "rows"), (h100,), (paper,):
        subparser = checks.add_parser(check.__name__)
        subparser.set_defaults(check=check)
        for name in names:
            subparser.add_argument(name)
    checks.choices["engine"].add_argument("--size", choices=CASES, default="135M")
    checks.choices["service"].add_argument("--verify-ms", type=float, default=10)
    arguments, rows = parser.parse_args(), []
    for row in arguments.check(arguments):
        print(json.dumps(row), file=sys.stderr, flush=True)
        rows.append(row)
    print(tabulate(rows, "keys", "github", floatfmt=".2f"))


if __name__ == "__main__":
    main()
