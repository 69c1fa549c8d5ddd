"""Time plain greedy decoding in another runtime on the CPU, prefill included.

    PYTHON benchmarks/peers.py transformers|vllm|llama.cpp JOB.json RESULT.json

PYTHON is the peer's own interpreter, so nothing here imports foredraft.

JOB     {"model": hub id or folder, "new_tokens": int, "repeats": int,
         "cases": [{"name": str, "batch_size": int, "prompts": [[token id, ...], ...]}],
         "llama_bench": path or null, "gguf": [path, ...]}
RESULT  {"version": str, "start_seconds": float, "cases": {name: [new tokens a second, one per repeat]}}
"""

import argparse
import ctypes.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Prompts = list[list[int]]

THREADS = len(os.sched_getaffinity(0))
WARM_UP_TOKENS = 4


def measure(job: Json, generate: Callable[[Prompts, int], int]) -> dict[str, list[float]]:
    """Time every case. `generate(batch, new_tokens)` returns how many tokens it made in all."""
    speeds: dict[str, list[float]] = {}
    for case in job["cases"]:
        prompts, size = case["prompts"], case["batch_size"]
        batches = [prompts[i : i + size] for i in range(0, len(prompts), size)]
        wanted = len(prompts) * job["new_tokens"]
        generate(batches[0], WARM_UP_TOKENS)
        speeds[case["name"]] = []
        for _ in range(job["repeats"]):
            start = time.perf_counter()
            made = sum(generate(batch, job["new_tokens"]) for batch in batches)
            speeds[case["name"]].append(made / (time.perf_counter() - start))
            if made != wanted:
                raise RuntimeError(f"case {case['name']}: the peer made {made} tokens, not {wanted}")
    return speeds


def fastest(results: list[Json]) -> Json:
    """Case by case."""
    speeds = {name: max((result["cases"][name] for result in results), key=sum) for name in results[0]["cases"]}
    return results[0] | {"cases": speeds}


def run_transformers(job: Json) -> Json:
    """A short trial picks the dtype, because the wrong one can take many minutes."""
    trial = job | {
        "new_tokens": 16,
        "repeats": 1,
        "cases": [job["cases"][0] | {"prompts": job["cases"][0]["prompts"][:1]}],
    }
    dtype = max(("bfloat16", "float32"), key=lambda dtype: max(_run_transformers(trial, dtype)["cases"].values()))
    print(f"transformers is faster in {dtype}")
    return _run_transformers(job, dtype)


def _run_transformers(job: Json, dtype: str) -> Json:
    start = time.perf_counter()
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    # The checkpoint's own settings name a stop token, and may add sampling or penalties.
    model.generation_config = transformers.GenerationConfig(do_sample=False, pad_token_id=0)
    seconds = time.perf_counter() - start

    @torch.inference_mode()
    def generate(batch: Prompts, new_tokens: int) -> int:
        width = max(map(len, batch))
        ids = torch.tensor([[0] * (width - len(p)) + p for p in batch])
        mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in batch])
        return model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens)[:, width:].numel()

    return {"version": transformers.__version__, "start_seconds": seconds, "cases": measure(job, generate)}


def enter_vllm_environment() -> None:
    """Restart this script with vLLM's tuning, since libraries can only be preloaded into a new process."""
    tcmalloc, openmp = ctypes.util.find_library("tcmalloc_minimal"), Path(sys.prefix, "lib", "libiomp5.so")
    if tcmalloc is None or not openmp.exists():
        sys.exit(f"vLLM is only timed tuned: it needs libtcmalloc-minimal4 and {openmp} (intel-openmp)")
    tuned = {
        "LD_PRELOAD": f"{tcmalloc}:{openmp}",
        "OMP_NUM_THREADS": str(THREADS),
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # by default it keeps one core back
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    if not tuned.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, os.environ | tuned)


def run_vllm(job: Json) -> Json:
    enter_vllm_environment()
    start = time.perf_counter()
    import vllm

    # These sizes are part of the key of vLLM's compile cache, so they change only for a larger batch.
    engine = vllm.LLM(
        job["model"],
        dtype="bfloat16",
        max_model_len=2048,
        max_num_seqs=max([8] + [case["batch_size"] for case in job["cases"]]),
        max_num_batched_tokens=2048,
        kv_cache_memory_bytes=3 * 2**30,
        gpu_memory_utilization=0.2,  # on a CPU, the share of RAM that must be free
        enable_prefix_caching=False,  # or each repeat would skip its prefill
    )
    seconds = time.perf_counter() - start

    def generate(batch: Prompts, new_tokens: int) -> int:
        greedy = vllm.SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        replies = engine.generate([{"prompt_token_ids": p} for p in batch], greedy, use_tqdm=False)
        return sum(len(reply.outputs[0].token_ids) for reply in replies)

    return {"version": vllm.__version__, "start_seconds": seconds, "cases": measure(job, generate)}


def run_llama_cpp(job: Json) -> Json:
    """Batch 1 only. llama-bench warms itself up, feeds random ids of each length and does not sample."""
    if not (job.get("llama_bench") and job.get("gguf")):
        sys.exit('llama.cpp needs "llama_bench" and "gguf" in the job')

    return fastest([_run_llama_cpp(job, gguf) for gguf in job["gguf"]])


def _run_llama_cpp(job: Json, gguf: str) -> Json:
    def bench(lengths: list[int], steps: int, repeats: int) -> list[Json]:
        command = [job["llama_bench"], "-m", gguf, "-t", str(THREADS), "-r", str(repeats)]
        command += ["-p", "0", "-n", "0", "-o", "json"]
        for length in lengths:
            command += ["-pg", f"{length},{steps}"]
        return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)

    start = time.perf_counter()
    version = bench([1], 0, 1)[0]["build_commit"]
    seconds = time.perf_counter() - start
    speeds = {}
    for case in job["cases"]:
        if case["batch_size"] == 1:
            # The prefill gives the first new token, as in the other peers.
            tests = bench([len(p) for p in case["prompts"]], job["new_tokens"] - 1, job["repeats"])
            passes = zip(*(test["samples_ns"] for test in tests), strict=True)
            speeds[case["name"]] = [len(tests) * job["new_tokens"] * 1e9 / sum(ns) for ns in passes]
    return {"version": version, "start_seconds": seconds, "cases": speeds}


def main() -> None:
    peers = {"transformers": run_transformers, "vllm": run_vllm, "llama.cpp": run_llama_cpp}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer", choices=peers)
    parser.add_argument("job", type=Path)
    parser.add_argument("result", type=Path)
    args = parser.parse_args()
    result = peers[args.peer](json.loads(args.job.read_text()))
    args.result.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
