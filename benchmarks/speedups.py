"""What each part of `inference/speedups` is worth: the same work with it and without, each in a fresh process.

    python benchmarks/speedups.py [PART ...] [--repeats N]

Decoding is ar on SmolLM2-135M-Instruct, and training the step of `training_step.py 135m ssd`. Times are the best of
the repeats. A part that gains less than 5% of time or memory has no place in the code.
"""

import argparse
import multiprocessing
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple
from unittest import mock

import psutil
import training_step

from foredraft.conf.schema import QUICK_START_TARGET
from foredraft.inference.engine import Engine
from foredraft.inference.loop import finished
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speedups import allocator
from foredraft.models.settings import TargetSettings

TOKENS = 48


def decoding() -> tuple[float, float]:
    """Seconds a token, and the process's resident bytes."""
    with Engine(None, DecodeSettings("ar"), TargetSettings(QUICK_START_TARGET)) as engine:
        request, times = Request(engine.request("Name a river.").prompt, TOKENS), []
        for _ in range(3):
            start = perf_counter()
            finished(engine.run([request]))
            times.append(perf_counter() - start)
        return min(times) / TOKENS, psutil.Process().memory_info().rss


def training() -> tuple[float, float]:
    """Seconds a step, and the peak bytes of its tensors."""
    allocator.keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        model, step = training_step.make_step(Path(folder), training_step.SIZES["135m"])
        return min(training_step.seconds(model, step) for _ in range(4)), training_step.peak_bytes(step)


def after_training() -> tuple[float, float]:
    """Seconds a step, and the resident bytes that training leaves to the evaluation."""
    allocator.keep_freed_memory()
    with tempfile.TemporaryDirectory() as folder:
        seconds = training_step.seconds(*training_step.make_step(Path(folder), training_step.SIZES["135m"]))
    allocator.return_freed_memory()
    return seconds, psutil.Process().memory_info().rss


def nothing(*_: Any) -> None:
    return None


def unchanged(first: Any, *_: Any) -> Any:
    return first


class Part(NamedTuple):
    work: Callable[[], tuple[float, float]]
    without: dict[str, Any]  # what stands in for it, by name
    always: tuple[tuple[str, Any], ...] = ()


SPEEDUPS = "foredraft.inference.speedups"
LOADING = "foredraft.inference.runtime.loading"
OBJECTIVE = "foredraft.train.objective"
ONEDNN_ONLY = ((f"{SPEEDUPS}.prepacking.NEGLIGIBLE_ERROR", -1.0),)  # the layout of a CPU with bfloat16 instructions
PARTS = {
    "compiling": Part(decoding, {f"{SPEEDUPS}.apply.compile_block": unchanged}),
    "prepacking": Part(decoding, {f"{SPEEDUPS}.apply.prepack": unchanged}),
    "huge_pages": Part(decoding, {f"{LOADING}.use_huge_pages": nothing}, ONEDNN_ONLY),
    "return_freed_memory": Part(after_training, {f"{SPEEDUPS}.allocator.return_freed_memory": nothing}),
    "keep_freed_memory": Part(training, {f"{SPEEDUPS}.allocator.keep_freed_memory": nothing}),
    "fused_backward": Part(
        training, {f"{OBJECTIVE}.{module}.fused_backward": nullcontext for module in ("unroll", "chain_attention")}
    ),
}


def measure(name: str, enabled: bool) -> tuple[float, float]:
    part = PARTS[name]
    with ExitStack() as patches:
        for target, stand_in in (*part.always, *(() if enabled else part.without.items())):
            patches.enter_context(mock.patch(target, stand_in))
        return part.work()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in arguments.parts:
            runs = [[pool.apply(measure, (name, on)) for on in (True, False)] for _ in range(arguments.repeats)]
            for label, results in zip(("with", "without"), zip(*runs, strict=True), strict=True):
                seconds, memory = map(min, zip(*results, strict=True))
                print(f"{label} {name}: {seconds * 1e3:.1f} ms, {memory / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
