"""Our engine and its peers on this CPU, in one run: greedy, prefill included, each peer in its faster dtype.

    python benchmarks/engine.py --checkpoint runs/quickstart/drafter \\
        [--vllm PYTHON] [--llama-bench PROGRAM --gguf 'PATH/{size}-bf16.gguf' ...] [--sizes 135M 360M 1.7B]

Each peer gets a process of its own. Ours runs before the peers and again after them, so that drift shows.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from tabulate import tabulate

from foredraft.data.prompts.built_in import GENERAL_PROMPTS
from foredraft.inference.engine import Engine
from foredraft.inference.loop import finished
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings
from foredraft.models.chat.prompts import encode_prompt
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source

Json = dict[str, Any]

MODEL = "HuggingFaceTB/SmolLM2-{}-Instruct"
NEW_TOKENS = {"135M": 96, "360M": 64, "1.7B": 32}
SPECULATIVE: dict[str, Json] = {"auto": {"mode": "auto"}, "ssd": {"mode": "ssd"}}


def make_job(size: str, arguments: argparse.Namespace) -> Json:
    source = Source(MODEL.format(size))
    # Open questions, whose answers run long: past a stop token a target loops, which would flatter a drafter.
    texts = [text for pair in zip(GENERAL_PROMPTS["advice"], GENERAL_PROMPTS["writing"], strict=True) for text in pair]
    short = [encode_prompt(source, text) for text in texts[:8]]
    listing = "\n".join(text for texts in GENERAL_PROMPTS.values() for text in texts)
    long = encode_prompt(source, f"{listing}\n{listing}\nDescribe the topics above, at length.")
    cases = [
        {"name": "batch 1", "batch_size": 1, "prompts": short if size == "135M" else short[:2]},
        {"name": "batch 8", "batch_size": 8, "prompts": short},
        *([{"name": f"prompt of {len(long)}", "batch_size": 1, "prompts": [long]}] if size == "135M" else []),
    ]
    return {
        "model": source.name,
        "new_tokens": NEW_TOKENS[size],
        "repeats": arguments.repeats,
        "cases": cases,
        "checkpoint": arguments.checkpoint if size == "135M" else MODEL.format("135M"),
        "llama_bench": arguments.llama_bench,
        "gguf": [name.format(size=size) for name in arguments.gguf],
    }


def run_ours(job: Json, arms: dict[str, Json]) -> dict[str, Json]:
    start, results = perf_counter(), {}
    with Engine(job["checkpoint"], DecodeSettings(mode="ar"), TargetSettings(name=job["model"])) as engine:
        loaded = perf_counter() - start
        for name, changes in arms.items():
            speeds: dict[str, list[float]] = {}
            for case in job["cases"]:
                if name == "ssd" and case["batch_size"] > 1:
                    continue
                settings = replace(engine.settings, batch_size=case["batch_size"], **changes)
                requests = [Request(prompt, job["new_tokens"]) for prompt in case["prompts"]]
                engine.warm_up(requests, settings)
                for _ in range(job["repeats"]):
                    start = perf_counter()
                    tokens = sum(len(answer.tokens) for answer in finished(engine.run(requests, settings)))
                    speeds.setdefault(case["name"], []).append(tokens / (perf_counter() - start))
            results[f"ours, {name}"] = {"start_seconds": loaded, "cases": speeds}
    return results


def run_peer(python: str, peer: str, job: Json) -> Json:
    with tempfile.TemporaryDirectory() as folder:
        given, result = Path(folder, "job.json"), Path(folder, "result.json")
        given.write_text(json.dumps(job))
        subprocess.run(
            [python, Path(__file__).with_name("peers.py"), peer, given, result], check=True, stdout=sys.stderr
        )
        return json.loads(result.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--checkpoint", required=True, help="a drafter for the 135M, which itself drafts for the others"
    )
    parser.add_argument("--sizes", nargs="+", default=list(NEW_TOKENS), choices=NEW_TOKENS)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--vllm", help="the Python of vLLM's environment")
    parser.add_argument("--llama-bench")
    parser.add_argument("--gguf", nargs="+", default=[], help="the fastest counts")
    arguments = parser.parse_args()
    peers = {
        "transformers": sys.executable,
        "llama.cpp": arguments.llama_bench and sys.executable,
        "vllm": arguments.vllm,
    }
    for size in arguments.sizes:
        job = make_job(size, arguments)
        results = run_ours(job, {"ar": {}} | SPECULATIVE)
        results |= {peer: run_peer(python, peer, job) for peer, python in peers.items() if python}
        again = run_ours(job, {"ar": {}, "auto": SPECULATIVE["auto"]})
        results |= {f"{name}, again": result for name, result in again.items()}
        names = [case["name"] for case in job["cases"]]
        rows = [
            [
                runtime,
                result["start_seconds"],
                *(median(result["cases"][name]) if name in result["cases"] else None for name in names),
            ]
            for runtime, result in results.items()
        ]
        print(
            tabulate(rows, [f"{size}, tokens/s", "start, s", *names], floatfmt=".1f", tablefmt="github"),
            end="\n\n",
            flush=True,
        )


if __name__ == "__main__":
    main()
