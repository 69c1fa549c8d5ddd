"""The command that starts a runtime on an export."""

import json
import shlex
from pathlib import Path

import torch

from foredraft.models.block_drafter import BlockDrafter
from foredraft.models.drafter import TrainableDrafter
from foredraft.models.formats.layouts.mtp import one_module
from foredraft.models.formats.layouts.targets import VLLM_ON_TRANSFORMERS, model_type
from foredraft.models.layers import Sizes
from foredraft.models.source import Source

LAST_VLLM_WITH_MEDUSA = "0.32.0"
# The machine that will serve is not known, so the command is written for the commonest devices.
DEVICE_BYTES, ASCEND_DEVICE_BYTES = 80e9, 64e9
WEIGHTS_SHARE = 0.75  # of a device; the drafter and the caches take the rest
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the limits that vLLM takes
ADAPTER = "adapter"  # the name by which a request asks for it


def serve_command(drafter: TrainableDrafter, format: str, folder: Path, k: int) -> str:
    out = str(folder)
    if format == "llama.cpp":
        return _llama_cpp(_as_folder(drafter.source), drafter.settings.kind, out, k)
    devices = _tensor_parallel_size(drafter, ASCEND_DEVICE_BYTES if format == "vllm-ascend" else DEVICE_BYTES)
    if format == "ssd":
        return _ssd(drafter, out, k, devices)
    argv = _sglang(drafter, out, k) if format == "sglang" else _vllm(drafter, format, out, k)
    if devices > 1:
        argv += ["--tensor-parallel-size", str(devices)]
    if drafter.source.remote_code or drafter.source.family == "mimo":  # neither runtime has a class for MiMo's config
        argv.append("--trust-remote-code")
    return shlex.join(argv)


def _tensor_parallel_size(drafter: TrainableDrafter, device_bytes: float) -> int:
    """The fewest devices, a power of two, that hold the target, as far as its heads and the drafter's can be split."""
    target, devices = drafter.source, 1
    needed = target.weight_bytes(torch.bfloat16) / (WEIGHTS_SHARE * device_bytes)
    while devices < needed and all(_heads_divide(sizes, 2 * devices) for sizes in (target.sizes, drafter.stack.sizes)):
        devices *= 2
    return devices


def _heads_divide(sizes: Sizes, devices: int) -> bool:
    """Key and value heads are divided among the devices, or repeated on them."""
    return sizes.heads % devices == 0 and max(sizes.kv_heads, devices) % min(sizes.kv_heads, devices) == 0


def _vllm(drafter: TrainableDrafter, format: str, out: str, k: int) -> list[str]:
    """The long form also for speculators: `vllm serve EXPORT` refuses a target that is a folder."""
    kind, target = drafter.settings.kind, drafter.source
    speculation = {"method": kind, "model": out, "num_speculative_tokens": k}
    argv = ["vllm", "serve", target.weights.name, "--speculative-config", json.dumps(speculation)]
    if kind == "mtp":  # vLLM builds the layer from the target's config
        argv += ["--hf-overrides", json.dumps(one_module(target))]
    if model_type(target) in VLLM_ON_TRANSFORMERS and drafter.taps != (target.layers + 1,):
        argv += ["--model-impl", "transformers"]
    if target.adapter:
        rank = target.adapter.config["r"]
        limit = next((limit for limit in LORA_RANKS if limit >= rank), rank)
        argv += ["--enable-lora", "--lora-modules", f"{ADAPTER}={target.name}", "--max-lora-rank", str(limit)]
    if kind == "medusa" and format == "vllm":  # in an environment of its own, which leaves a newer vLLM in place
        argv = ["uvx", "--from", f"vllm=={LAST_VLLM_WITH_MEDUSA}", *argv]
    return argv


def _sglang(drafter: TrainableDrafter, out: str, k: int) -> list[str]:
    kind = drafter.settings.kind
    options = {
        "algorithm": "EAGLE" if kind == "mtp" else kind.upper(),
        "draft-model-path": out,
        **({} if isinstance(drafter, BlockDrafter) else {"num-steps": k, "eagle-topk": 1}),
        "num-draft-tokens": k + 1,
    }
    argv = [arg for key, value in options.items() for arg in (f"--speculative-{key}", str(value))]
    if drafter.source.adapter:
        argv += ["--enable-lora", "--lora-paths", f"{ADAPTER}={drafter.source.name}"]
    return ["sglang", "serve", "--model-path", drafter.source.weights.name, *argv]


def _ssd(drafter: TrainableDrafter, out: str, k: int, devices: int) -> str:
    """The paper's engine is a library that reads no taps from the export, and goes by the words in the two paths.

    Both must name the same family, and only the drafter's may say "eagle". Links with such names make any paths do.
    """
    gpus = min(devices, 4) + 1  # one is the drafter's, and it takes at most 8 in all
    program = (
        f"import sys, ssd; llm = ssd.LLM(sys.argv[1], draft=sys.argv[2], num_gpus={gpus}, speculate=True, "
        f"draft_async=True, jit_speculate=True, use_eagle=True, speculate_k={k}, eagle_layers={list(drafter.taps)}); "
        'print(llm.generate(["Hello"], [ssd.SamplingParams(temperature=0)])[0])'
    )
    steps = [
        "links=$(mktemp -d /tmp/ssd.XXXXXX)",  # not in TMPDIR, which may hold one of the words
        f"ln -s {_as_folder(drafter.source)} $links/llama",
        f"ln -s {shlex.quote(out)} $links/llama-eagle",
        # It cannot be imported without these two, and reads nothing from them here.
        f"SSD_HF_CACHE=$links SSD_DATASET_DIR=$links python -c {shlex.quote(program)} $links/llama $links/llama-eagle",
    ]
    return " && ".join(steps)


def _llama_cpp(target: str, kind: str, out: str, k: int) -> str:
    return (
        f"python convert_hf_to_gguf.py {target} --outfile target.gguf && "
        f"python convert_hf_to_gguf.py {shlex.quote(out)} --target-model-dir {target} --outfile drafter.gguf && "
        f"llama-server -m target.gguf -md drafter.gguf --spec-type draft-{kind} --spec-draft-n-max {k}"
    )


def _as_folder(target: Source) -> str:
    """For a shell, and a runtime that takes no hub id."""
    name = shlex.quote(target.name)
    return name if Path(target.name).is_dir() else f'"$(hf download --quiet {name})"'
