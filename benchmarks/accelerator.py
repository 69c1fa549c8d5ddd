"""Decoding at Llama-3.1-8B's sizes on a CUDA device, with random weights, beside the limit and transformers.

    python benchmarks/accelerator.py FOLDER [--tiny]

FOLDER takes 17 GB of weights, and is reused. Random drafters are never accepted, so for sd and ssd this gives
the time of a round, not a speed-up.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from foredraft.inference.engine import Engine
from foredraft.inference.loop import finished
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.hardware import describe, pick_device, synchronize
from foredraft.models.drafter import Profile, drafter_class
from foredraft.models.formats.checkpoint import save_drafter
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source

LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 8}
NEW_TOKENS = 128
DEVICE = pick_device(None, "device")


def write_models(folder: Path, sizes: dict[str, int]) -> None:
    config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=16384)
    with DEVICE:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "target")
    source = Source(str(folder / "target"))
    drafter = drafter_class("eagle3")(DrafterSettings(), source, torch.arange(min(32000, config.vocab_size)))
    drafter.profile = Profile(acceptance=0.7, miss=0.6, power=0.7, lookup_acceptance=0.2)
    save_drafter(drafter, folder / "drafter", {}, {})


def copy_bandwidth() -> float:
    """Bytes read and written a second."""
    source = torch.rand(2**28 if DEVICE.type == "cuda" else 2**20, device=DEVICE)
    copy, times = torch.empty_like(source), []
    for _ in range(20):
        synchronize(DEVICE)
        start = perf_counter()
        for _ in range(10):
            copy.copy_(source)
        synchronize(DEVICE)
        times.append(perf_counter() - start)
    return 20 * source.nbytes / median(times)


def prompts(count: int, length: int) -> list[list[int]]:
    return torch.randint(500, (count, length), generator=torch.Generator().manual_seed(0)).tolist()


def time_engine(engine: Engine, settings: DecodeSettings, length: int) -> dict[str, float]:
    requests = [Request(prompt, NEW_TOKENS) for prompt in prompts(settings.batch_size, length)]
    finished(engine.run(requests, settings))
    start = perf_counter()
    ticks = [perf_counter() for answer in engine.run(requests, settings) if answer.index == 0]
    return {
        "tokens_per_second": len(requests) * NEW_TOKENS / (ticks[-1] - start),
        "prefill_ms": 1000 * (ticks[0] - start),
        "round_ms": 1000 * (ticks[-1] - ticks[0]) / (len(ticks) - 1),
    }


def time_transformers(folder: Path, length: int) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder / "target", dtype=torch.bfloat16).to(DEVICE)
    tokens = torch.tensor(prompts(1, length), device=DEVICE)
    for _ in range(2):
        start = perf_counter()
        model.generate(tokens, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False).tolist()
    return NEW_TOKENS / (perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the script")
    arguments = parser.parse_args()
    if not (arguments.folder / "drafter").exists():
        write_models(arguments.folder, TINY if arguments.tiny else LLAMA_8B)

    def report(name: str, figures: object) -> None:
        print(json.dumps({name: figures}), flush=True)

    report("device", [describe(DEVICE), torch.__version__])
    report("copy_bytes_per_second", bandwidth := copy_bandwidth())
    start, ar = perf_counter(), DecodeSettings("ar", 5, copy=False)
    with Engine(str(arguments.folder / "drafter"), ar) as engine:
        report("setup_seconds", perf_counter() - start)
        target = engine.verifier.target.model
        read = sum(weight.nbytes for part in (target.stack, target.head) for weight in part.parameters())
        report("weight_bytes_per_token", read)
        for length in 64, 2000, 4000, 8000:
            figures = time_engine(engine, ar, length)
            report(
                f"ar, prompt {length}",
                figures | {"share_of_copy_limit": figures["tokens_per_second"] * read / bandwidth},
            )
        report("ar, batch 8", time_engine(engine, replace(ar, batch_size=8), 64))
        report("ar, batch 64", time_engine(engine, replace(ar, batch_size=64), 64))
        report("sd", time_engine(engine, replace(ar, mode="sd"), 64))
        report("sd, prompt 8000", time_engine(engine, replace(ar, mode="sd"), 8000))
        report("sd, tree of 20", time_engine(engine, replace(ar, mode="sd", width=4), 64))
        report(f"ssd on {engine.placement.describe('ssd')}", time_engine(engine, replace(ar, mode="ssd"), 64))
    report("transformers_tokens_per_second", time_transformers(arguments.folder, 64))


if __name__ == "__main__":
    main()
