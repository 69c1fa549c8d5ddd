"""Writing answers, beside transformers' batched `generate` at its best batch size.

    python benchmarks/answers.py TARGET [--prompts 1024] [--lengths 32 512] [--batch-sizes 32 64 128 256]

TARGET is a hub id or a model folder with a tokenizer. Both sides answer the same file greedily, in the dtype that is
fast on the default device, up to the same stop tokens and length. Each is warmed up, and each time runs from the file
to the last answer, loading the model included. The command's also includes starting Python.
"""

import argparse
import gc
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from random import Random
from tempfile import TemporaryDirectory, mkdtemp
from time import perf_counter

import torch
from transformers import GenerationConfig
from transformers.utils.logging import disable_progress_bar

from foredraft import stages
from foredraft.conf.schema import Config
from foredraft.data.corpus import Corpus
from foredraft.data.settings import NEW_TOKENS, DataSettings
from foredraft.models.chat.prompts import encode_prompt
from foredraft.models.common.hardware import DTYPES, choose_dtype, describe, pick_device
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source
from foredraft.models.targets.pretrained import load_pretrained

DEVICE = pick_device(None, "device")
WARM_UP_TOKENS = 3


def write_prompts(source: Source, path: Path, count: int, length: int) -> None:
    """Passages of Python's manual, of `length` tokens give or take a half."""
    text = source.tokenizer.encode(" ".join(" ".join(topics.values()).split()), add_special_tokens=False, verbose=False)
    random = Random(0)
    with path.open("w") as file:
        for start in random.sample(range(len(text) - 2 * length), count):
            passage = source.tokenizer.decode(text[start : start + random.randint(length // 2, 3 * length // 2)])
            print(json.dumps({"prompt": f"Explain this: {passage}"}), file=file)


def by_generate(source: Source, path: Path, batch_size: int, new_tokens: int, limit: int | None = None) -> int:
    """Prompts are sorted by length, which spares it most padding."""
    model = load_pretrained(source, DTYPES[choose_dtype("auto", DEVICE)], DEVICE)
    # The model's own settings may add sampling or penalties.
    model.generation_config = GenerationConfig(eos_token_id=sorted(source.stop_tokens) or None, pad_token_id=0)
    rows = path.read_text().splitlines()[:limit]
    prompts = sorted((encode_prompt(source, json.loads(row)["prompt"]) for row in rows), key=len)
    generated = 0
    for start in range(0, len(prompts), batch_size):
        batch = prompts[start : start + batch_size]
        width = len(batch[-1])
        tokens = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in batch], device=DEVICE)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in batch], device=DEVICE)
        for answer in model.generate(tokens, attention_mask=mask, max_new_tokens=new_tokens)[:, width:].tolist():
            generated += next((n for n, token in enumerate(answer, 1) if token in source.stop_tokens), len(answer))
    return generated


def by_api(source: Source, path: Path, compile: bool, new_tokens: int, limit: int | None = None) -> int:
    data = DataSettings(path=str(path), max_new_tokens=new_tokens, limit=limit)
    config = Config(out=mkdtemp(dir=path.parent), target=TargetSettings(name=source.name, compile=compile), data=data)
    return int(Corpus.open(stages.data(config)).answer_lengths.sum())


def by_command(source: Source, path: Path, compile: bool, new_tokens: int) -> int:
    out = Path(mkdtemp(dir=path.parent))
    keys = {"out": out, "target.name": source.name, "target.compile": compile}
    keys |= {"data.path": path, "data.max_new_tokens": new_tokens}
    subprocess.run([sys.executable, "-m", "foredraft", "data", *(f"{k}={v}" for k, v in keys.items())], check=True)
    return int(Corpus.open(out / "data").answer_lengths.sum())


def speed(name: str, work: Callable[[], int]) -> float:
    gc.collect()
    torch.cuda.empty_cache()
    start = perf_counter()
    try:
        tokens = work()
    except torch.OutOfMemoryError:
        print(f"  {name}: out of memory", flush=True)
        return 0.0
    seconds = perf_counter() - start
    print(f"  {name}: {tokens} tokens in {seconds:.1f} s, {tokens / seconds:.0f} a second", flush=True)
    return tokens / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target")
    parser.add_argument("--prompts", type=int, default=1024)
    parser.add_argument("--lengths", type=int, nargs="+", default=[32, 512], help="mean tokens of a prompt's text")
    parser.add_argument("--new-tokens", type=int, default=NEW_TOKENS)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 64, 128, 256], help="for transformers")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    source, new_tokens = Source(options.target), options.new_tokens
    disable_progress_bar()
    for length in options.lengths:
        print(f"{options.prompts} prompts of about {length} tokens on {describe(DEVICE)}", flush=True)
        with TemporaryDirectory() as folder:
            path = Path(folder) / "prompts.jsonl"
            write_prompts(source, path, options.prompts, length)
            by_generate(source, path, 4, WARM_UP_TOKENS, limit=4)
            by_api(source, path, options.compile, WARM_UP_TOKENS, limit=4)
            api = speed("API", partial(by_api, source, path, options.compile, new_tokens))
            command = speed("command", partial(by_command, source, path, options.compile, new_tokens))
            best = max(
                speed(f"generate, batch {size}", partial(by_generate, source, path, size, new_tokens))
                for size in options.batch_sizes
            )
        print(f"  Beside generate's best: API {api / best:.2f}x, command {command / best:.2f}x", flush=True)


if __name__ == "__main__":
    main()
