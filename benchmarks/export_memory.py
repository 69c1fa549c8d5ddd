"""Peak memory of import and export at the sizes of Llama-3.1-70B. It needs 20 GB of disk.

    python benchmarks/export_memory.py

Weights are zeros, and the target's file has no layers, so nothing could load it whole.
A peak is the resident set, mapped pages of files included, less that of the process before it began.
"""

import resource
import shutil
import tempfile
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from transformers import LlamaConfig

from foredraft.models.common.files import write_json
from foredraft.models.drafter import drafter_class, drafter_settings
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.export import export_drafter
from foredraft.models.formats.layouts import LAYOUTS
from foredraft.models.formats.lineage import describe_target
from foredraft.models.source import Source

VOCABULARY, HIDDEN = 128256, 8192
# The drafter, the format that it is stored in (None is ours), and the format that it goes to.
CASES = [("eagle3", "vllm", "sglang"), ("eagle3", None, "vllm"), ("eagle3", None, "speculators"), ("mtp", None, "vllm")]
CASES += [("medusa", None, "vllm")]


def write_model(folder: Path, config: dict[str, Any], tensors: dict[str, torch.Tensor]) -> None:
    """Tensors on the meta device are written as zeros."""
    write_json(folder / "config.json", config)
    filled = {name: torch.zeros_like(x, device="cpu") if x.is_meta else x for name, x in tensors.items()}
    save_file(filled, folder / "model.safetensors")


def make_target(folder: Path) -> Source:
    sizes = {"intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
    matrix = torch.empty(VOCABULARY, HIDDEN, dtype=torch.bfloat16, device="meta")
    tensors = {"model.embed_tokens.weight": matrix, "lm_head.weight": matrix, "model.norm.weight": matrix[0]}
    write_model(folder, LlamaConfig(vocab_size=VOCABULARY, hidden_size=HIDDEN, **sizes).to_dict(), tensors)
    return Source(str(folder))


def make_drafter(folder: Path, target: Source, kind: str, format: str | None) -> None:
    settings = drafter_settings(kind, layers=1, vocabulary=None if kind == "mtp" else 32000)
    kept = torch.arange(settings.vocabulary or VOCABULARY)
    with torch.device("meta"):
        drafter = drafter_class(kind)(settings, target, kept)
    if format is None:
        config = {"foredraft_format": 1, "target": describe_target(target), "drafter": asdict(settings)}
        write_model(folder, config, drafter.stored())
    else:
        tensors = LAYOUTS[kind].tensors(drafter.bfloat16(), format) | {"d2t": kept * 0}
        write_model(folder, LAYOUTS[kind].config(drafter, format, 5), tensors)


def peak(folder: Path, target: str, format: str | None, out: Path) -> float:
    """`format` is that of the export. Without one, the drafter is loaded for decoding."""
    before = psutil.Process().memory_info().rss
    checkpoint = Checkpoint(str(folder), target)
    if format:
        export_drafter(checkpoint, format, out)
    else:
        checkpoint.load(torch.bfloat16, torch.device("cpu"))
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before) / 1e9


def main() -> None:
    torch.set_num_threads(1)  # threads do not survive a fork
    with tempfile.TemporaryDirectory() as name, get_context("fork").Pool(1, maxtasksperchild=1) as fresh:
        folder, out, target = Path(name) / "drafter", Path(name) / "out", make_target(Path(name) / "target")
        for kind, stored, format in CASES:
            make_drafter(folder, target, kind, stored)
            size = (folder / "model.safetensors").stat().st_size / 1e9
            for goal in (None, format) if stored else (format,):
                used = fresh.apply(peak, (folder, target.name, goal, out))
                written = sum(file.stat().st_size for file in out.glob("*.safetensors")) / 1e9
                work = f"export of {written:.1f} GB as {goal}" if goal else "import"
                print(f"{kind} of {size:.1f} GB as {stored or 'ours'}, {work}: {used:.1f} GB, {used / size:.2f}x")
            shutil.rmtree(out)


if __name__ == "__main__":
    main()
