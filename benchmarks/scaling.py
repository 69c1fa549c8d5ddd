"""Memory of each process, and time for a token as the context grows, on this CPU.

python benchmarks/scaling.py CHECKPOINT [TARGET]
"""

import sys
from dataclasses import replace
from statistics import median
from time import perf_counter

import psutil
import torch
import transformers.models.llama.modeling_llama  # noqa: F401 (loaded lazily otherwise, after the baseline is taken)

from foredraft.inference.engine import Engine
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings
from foredraft.models.settings import TargetSettings


def resident(process: psutil.Process) -> dict[str, int]:
    """Private memory is the resident memory less the pages of mapped files, most of them the libraries' code."""
    memory = process.memory_info()
    return {"resident": memory.rss, "private": memory.rss - memory.shared}


def weight_bytes(model: torch.nn.Module) -> int:
    """An embedding stays in its file, and only the rows in use are read."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return sum(tensor.numel() * tensor.element_size() for name, tensor in tensors if name != "embedding.weight")


def main(checkpoint: str, target: str | None = None) -> None:
    me = psutil.Process()
    baseline = resident(me)
    with Engine(checkpoint, DecodeSettings("ssd", 5), TargetSettings(name=target)) as engine:
        engine.generate(["Explain why the sky is blue."])
        used = {"verifier": resident(me), "speculator": resident(me.children()[0])}
        needed = {"verifier": weight_bytes(engine.verifier.target.model) + engine.verifier.target.cache.kv.nbytes}
        needed["speculator"] = weight_bytes(engine.drafter)
        for side, figures in used.items():
            above = ", ".join(f"{kind} {(value - baseline[kind]) / 1e6:.0f} MB" for kind, value in figures.items())
            print(f"{side}: weights and caches {needed[side] / 1e6:.0f} MB; above the imports: {above}")

        for length in 250, 1000, 2000, 4000, 8000:
            request = Request(torch.randint(100, 10000, (length,)).tolist(), 33)
            ticks = torch.tensor(
                [perf_counter() for _ in engine.run([request], replace(engine.settings, mode="ar"))],
                dtype=torch.float64,
            )
            print(f"context {length}: {1000 * median(ticks.diff().tolist()):.1f} ms a token")


if __name__ == "__main__":
    main(*sys.argv[1:])
