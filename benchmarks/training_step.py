"""A training step at Llama-3.1-8B's sizes on a CUDA device: 8 samples of 256 prompt and 768 answer tokens.

    python benchmarks/training_step.py FOLDER

FOLDER is that of `accelerator.py`. Random weights accept nothing, so an acceptance of 0.8 is forced.
"""

import sys
from functools import partial
from pathlib import Path
from time import perf_counter

import torch
from accelerator import DEVICE, LLAMA_8B, write_models

from foredraft.data.corpus import Sample
from foredraft.data.packing import pack
from foredraft.inference.loading import load_verifier
from foredraft.inference.settings import DecodeSettings
from foredraft.models.checkpoint import Checkpoint
from foredraft.models.hardware import synchronize
from foredraft.train import objectives
from foredraft.train.loss import HeadLoss
from foredraft.train.optimizers import make_optimizers
from foredraft.train.settings import TrainSettings
from foredraft.train.unroll import Unroll


def now() -> float:
    synchronize(DEVICE)
    return perf_counter()


def main(folder: Path) -> None:
    if not (folder / "drafter").exists():
        write_models(folder, LLAMA_8B)
    checkpoint = Checkpoint(str(folder / "drafter"))
    drafter, verifier = checkpoint.read(), load_verifier(checkpoint.target, "bfloat16", DEVICE, compile=True)
    verifier.configure(DecodeSettings(), drafter.taps)
    size, add = len(drafter.vocabulary), HeadLoss.add
    samples = [Sample(*(torch.randint(size, (length,)).tolist() for length in (256, 768))) for _ in range(8)]
    HeadLoss.add = lambda *arguments: torch.rand(len(add(*arguments)), device=DEVICE) < 0.8  # type: ignore[method-assign]
    for name, objective in {
        "ssd": partial(objectives.ssd, k=5),
        "sync": partial(objectives.sync, steps=7, decay=0.8),
    }.items():
        unroll = Unroll(drafter, objective, checkpoint.target.head()[:size], 2 if name == "ssd" else 1).to(DEVICE)
        optimizers, steps = make_optimizers(drafter, TrainSettings()), []
        for _ in range(8):
            torch.accelerator.reset_peak_memory_stats()
            ticks, held = [now()], torch.accelerator.memory_allocated()
            packed = pack(samples, [verifier.features((prompt + answer)[:-1]) for prompt, answer in samples])
            ticks.append(now())
            unrolled = unroll(packed)
            unrolled.loss.backward()
            ticks.append(now())
            for optimizer in optimizers:
                optimizer.step()
            drafter.zero_grad()
            steps.append(torch.tensor([*ticks, now()], dtype=torch.float64).diff())
        target, draft, update = torch.stack(steps[3:]).median(0).values.tolist()
        print(
            f"{name}: {unrolled.passes / len(packed.anchors):.1f} passes a token; target {target:.3f} s, "
            f"drafter {draft:.3f} s, optimiser {update:.3f} s; first step {steps[0].sum():.0f} s; "
            f"{(torch.accelerator.max_memory_allocated() - held) / 1e9:.1f} GB above weights and optimiser",
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
