"""The time from a verdict to a draft of K tokens under sd: block drafters beside an EAGLE-3 with as many layers.

    python benchmarks/drafting.py [--target NAME] [--layers 2 5] [--batch-sizes 1 8] [--k 5] [--repeats 100]

The drafters have their default sizes and random weights, which take as long as trained ones. They take turns, so that
none finds its weights in the processor's cache. Times are medians, with the drafter alone and with copying.
"""

import argparse
from dataclasses import replace
from random import Random
from statistics import median
from time import perf_counter

import torch
from tabulate import tabulate

from foredraft.conf.schema import QUICK_START_TARGET
from foredraft.inference.messages import Verdict
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speedups.apply import speed_up, use_huge_pages
from foredraft.models.common.hardware import DTYPES, choose_dtype, pick_device
from foredraft.models.drafter import drafter_class, drafter_settings
from foredraft.models.source import Source

KINDS = ("eagle3", "dflash", "dspark")
PROMPT, ROUND = 128, 2  # tokens
WARM_UP = 5  # rounds


def make_speculator(source: Source, kind: str, layers: int, compile: bool) -> LocalSpeculator:
    settings, device = drafter_settings(kind, layers=layers), pick_device(None, "target.device")
    vocabulary = torch.arange(min(settings.vocabulary or source.sizes.vocabulary, source.sizes.vocabulary))
    drafter = drafter_class(kind)(settings, source, vocabulary)
    drafter.to(device, DTYPES[choose_dtype("auto", device)]).requires_grad_(False)
    speed_up(drafter, compile, lossy=True)
    use_huge_pages(drafter)
    return LocalSpeculator(drafter)


@torch.inference_mode()
def milliseconds(speculators: list[LocalSpeculator], settings: DecodeSettings, source: Source, repeats: int) -> list:
    random, times = Random(0), [list[float]() for _ in speculators]
    for speculator in speculators:
        speculator.begin(settings, settings.batch_size, PROMPT + ROUND * (WARM_UP + repeats) + settings.size + 1)
    for round_ in range(WARM_UP + repeats):
        length, tapped = (ROUND, ROUND) if round_ else (PROMPT, PROMPT - 1)
        texts = [random.choices(range(min(source.sizes.vocabulary, 500)), k=length) for _ in range(settings.batch_size)]
        for speculator, seconds in zip(speculators, times, strict=True):
            width = len(speculator.drafter.taps) * source.sizes.hidden
            taps = speculator.runner.cache.kv.new_empty(tapped, width).normal_()
            verdicts = [Verdict(request, 0, 0, text, taps) for request, text in enumerate(texts)]
            start = perf_counter()
            speculator.propose(verdicts)  # the drafts come to the host, so no device is still at work
            seconds.append(perf_counter() - start)
    return [1000 * median(seconds[WARM_UP:]) for seconds in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", default=QUICK_START_TARGET)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 5])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--k", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    source, rows = Source(arguments.target), []
    for layers in arguments.layers:
        speculators = [make_speculator(source, kind, layers, arguments.compile) for kind in KINDS]
        for batch_size in arguments.batch_sizes:
            alone = DecodeSettings("sd", arguments.k, batch_size=batch_size, copy=False)
            for settings in alone, replace(alone, copy=True):
                eagle3, dflash, dspark = milliseconds(speculators, settings, source, arguments.repeats)
                rows.append([layers, batch_size, settings.copy, eagle3, dflash, dspark, dspark / eagle3])
    headings = ["layers", "batch", "copying", *(f"{kind}, ms" for kind in KINDS), "dspark / eagle3"]
    print(tabulate(rows, headings, floatfmt=".2f", tablefmt="github"))


if __name__ == "__main__":
    main()
