"""A target in our engine beside transformers' `generate`: the same tokens, the speed of ar, and the memory of loading.

    python benchmarks/targets.py TARGET [--checkpoint DRAFTER] [--template enable_thinking=false] [--general]

Both sides decode the built-in prompts greedily, in the dtype that is fast on the default device. With a checkpoint,
sd and ssd are held to `generate` too. `--general` sends a dense Llama-like target to transformers all the same.
"""

import argparse
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from time import perf_counter
from unittest import mock

import psutil
import torch
import yaml
from transformers import GenerationConfig

from foredraft.data.prompts.built_in import GENERAL_PROMPTS
from foredraft.inference.engine import Engine
from foredraft.inference.loop import finished
from foredraft.inference.messages import Request
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.hardware import DTYPES, choose_dtype, describe, pick_device
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source
from foredraft.models.targets.pretrained import load_pretrained

DEVICE = pick_device(None, "device")
DTYPE = DTYPES[choose_dtype("auto", DEVICE)]


def private_bytes() -> int:
    """Without the pages of mapped files, which the system can drop."""
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@contextmanager
def peak_memory(source: Source) -> Iterator[None]:
    before, done = private_bytes(), threading.Event()
    samples = [(0, 0)]

    def sample() -> None:
        while not done.wait(0.01):
            samples.append((private_bytes() - before, psutil.Process().memory_info().rss - before))

    threading.Thread(target=sample, daemon=True).start()
    start = perf_counter()
    yield
    done.set()
    weights = source.weight_bytes(DTYPE)
    private, resident = (max(column) / weights for column in zip(*samples, strict=True))
    print(
        f"Loading takes {perf_counter() - start:.0f} s. Of {weights / 1e9:.2f} GB of weights, host memory peaks at "
        f"{private:.2f}x, or {resident:.2f}x with mapped files, and ends at {samples[-1][0] / weights:.2f}x",
        flush=True,
    )


def by_generate(model: torch.nn.Module, requests: list[Request], batch_size: int) -> list[list[int]]:
    answers = []
    for start in range(0, len(requests), batch_size):
        prompts = [request.prompt for request in requests[start : start + batch_size]]
        width = max(map(len, prompts))
        tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=DEVICE)
        output = model.generate(tokens, attention_mask=mask, max_new_tokens=requests[0].max_new_tokens)
        answers += output[:, width:].tolist()
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("--checkpoint")
    parser.add_argument("--template", nargs="*", default=[], help="arguments of the chat template, as KEY=VALUE")
    parser.add_argument("--general", action="store_true")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 8])
    options = parser.parse_args()
    template = {key: yaml.safe_load(value) for key, value in (pair.split("=", 1) for pair in options.template)}
    source, target = Source(options.target), TargetSettings(options.target, template=template)
    texts = [text for group in zip(*GENERAL_PROMPTS.values(), strict=False) for text in group]
    general = mock.patch("foredraft.inference.runtime.loading.why_not_fused", return_value="is to be timed there")
    settings = DecodeSettings(mode="ar")

    with general if options.general else nullcontext(), peak_memory(source):
        engine = Engine(options.checkpoint, settings, target)
    ours = {}
    with engine:
        print(f"{engine.verifier.target.path}, in {DTYPE}, on {describe(DEVICE)}", flush=True)
        # No stop tokens and no penalties, so that both sides do the same work.
        batches = {
            size: [Request(engine.request(text).prompt, options.new_tokens) for text in texts[: max(size, 2)]]
            for size in options.batch_sizes
        }
        for size, requests in batches.items():
            for mode in ("ar", "sd", "ssd") if options.checkpoint and size == 1 else ("ar",):
                run = replace(settings, mode=mode, batch_size=size)
                engine.warm_up([replace(request, max_new_tokens=4) for request in requests], run)
                start = perf_counter()
                answers = finished(engine.run(requests, run))
                ours[size, mode] = perf_counter() - start, [answer.tokens for answer in answers]
    del engine
    gc.collect()

    model = load_pretrained(source, DTYPE, DEVICE)
    model.generation_config = GenerationConfig(pad_token_id=0)
    for size, requests in batches.items():
        by_generate(
            model, [replace(request, prompt=request.prompt[:8], max_new_tokens=4) for request in requests], size
        )
        start = perf_counter()
        expected = by_generate(model, requests, size)
        theirs, tokens = perf_counter() - start, len(requests) * options.new_tokens
        for mode, (seconds, answers) in ((mode, run) for (batch, mode), run in ours.items() if batch == size):
            equal = sum(answer == other for answer, other in zip(answers, expected, strict=True))
            print(
                f"Batch {size}, {mode}: {tokens / seconds:.1f} tokens a second, {theirs / seconds:.2f}x generate's "
                f"{tokens / theirs:.1f}. {equal} of {len(answers)} answers are equal",
                flush=True,
            )


if __name__ == "__main__":
    main()
