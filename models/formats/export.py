"""Writing a drafter for another runtime."""

import json
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor

from foredraft.models.block_drafter import BlockSettings
from foredraft.models.common.files import atomic, has_files, read_json, write_json
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.formats.fp8 import FP8
from foredraft.models.formats.layouts.layout import Layout
from foredraft.models.formats.lineage import describe_target, same_weights
from foredraft.models.formats.model_card import model_card, stored_evaluation
from foredraft.models.formats.round_trip import check_round_trip, probe_logits
from foredraft.models.formats.runtimes import DEFAULT_FORMAT, MAX_K, check_exportable
from foredraft.models.formats.serve_commands import serve_command
from foredraft.models.formats.weights import SAFETENSORS, Weights


def export_drafter(checkpoint: Checkpoint, format: str | None, out: Path, k: int | None = None) -> str:
    """Write `out` whole or not at all, and return the command that serves it.

    The default format is vLLM's. The default K is the best in the drafter's evaluation, or else the one it trained for.
    """
    format = format or DEFAULT_FORMAT
    layout = check_exportable(checkpoint.settings, checkpoint.target, format)
    if isinstance(checkpoint.settings, BlockSettings):  # other runtimes cut the block to K, and its rows see each other
        k = k or checkpoint.settings.drafts
        checkpoint.settings.check_depth(k, "decode.k")
    k = k or _default_k(checkpoint)
    k = min(k, MAX_K.get(format, k), layout.max_k(checkpoint.settings) or k)
    check_free(out, checkpoint, format)

    # Dequantised FP8 is exact only in float32.
    in_fp8 = checkpoint.settings.kind == "mtp" and checkpoint.target.fp8_block
    drafter = checkpoint.read(torch.float32 if in_fp8 else None)
    quantised = layout.quantise(drafter, checkpoint.weights)
    logits = probe_logits(drafter)
    command = serve_command(drafter, format, out.resolve(), k)
    config = layout.config(drafter, format, k) | {"foredraft": _provenance(checkpoint, layout, format)}
    if _up_to_date(out, config, command):
        del drafter, quantised
        check_round_trip(out, checkpoint, logits)
        return command

    with atomic(out) as partial:
        write_json(partial / "config.json", config)
        (partial / "README.md").write_text(model_card(checkpoint, format, command), encoding="utf-8")
        tensors = layout.tensors(drafter, format) | layout.extras(drafter, format, checkpoint.weights) | quantised
        del drafter, quantised  # one drafter in memory at a time
        _save(tensors, checkpoint, partial, layout.max_shard_bytes)
        check_round_trip(partial, checkpoint, logits)
        if not (partial / SAFETENSORS).exists():  # an earlier release's single file would hide the shards
            (out / SAFETENSORS).unlink(missing_ok=True)
    return command


def check_free(out: Path, checkpoint: Checkpoint | None, format: str | None) -> None:
    """`out` must be empty, or hold this checkpoint's export in this format. None: no drafter exists yet."""
    if out.is_file():
        raise ForedraftError(f"{out} is a file, not a folder: change out")
    if has_files(out) and not (checkpoint and _holds_export(out, checkpoint, format or DEFAULT_FORMAT)):
        raise ForedraftError(f"{out} holds files other than this export: change out")


def _default_k(checkpoint: Checkpoint) -> int:
    best = stored_evaluation(checkpoint).get("other_runtimes", {}).get("k")
    return best or checkpoint.recipe.get("objective", {}).get("k", 5)


def _provenance(checkpoint: Checkpoint, layout: Layout, format: str) -> dict[str, Any]:
    provenance = {"checkpoint": checkpoint.digest, "format": format, "target": describe_target(checkpoint.target)}
    if conventions := layout.conventions(checkpoint.settings):
        provenance["conventions"] = conventions
    return provenance


def _holds_export(out: Path, checkpoint: Checkpoint, format: str) -> bool:
    """An export for a fine-tune of the target is another export."""
    provenance = _stored_config(out).get("foredraft")
    return (
        isinstance(provenance, dict)
        and provenance.get("checkpoint") == checkpoint.digest
        and provenance.get("format") == format
        and same_weights(checkpoint.target, provenance["target"])
    )


def _stored_config(out: Path) -> dict[str, Any]:
    config = read_json(out / "config.json") if (out / "config.json").is_file() else None
    return config if isinstance(config, dict) else {}


def _up_to_date(out: Path, config: dict[str, Any], command: str) -> bool:
    """An earlier export is written again if it or the target has moved, K has changed, or a file is damaged."""
    if _stored_config(out) != json.loads(json.dumps(config)):
        return False
    try:
        weights = Weights(str(out))
        for name in weights:
            weights[name]  # raises for a file that is missing or cut off
        return command in (out / "README.md").read_text("utf-8")
    except (ForedraftError, FileNotFoundError):
        return False


def _save(tensors: dict[str, Tensor], checkpoint: Checkpoint, folder: Path, max_shard_bytes: int) -> None:
    """Empties `tensors` as it goes, so that each shard is freed before the next is read."""
    for name in tensors.keys() & checkpoint.weights.keys():  # an imported tensor goes back in the dtype that it came in
        dtype = checkpoint.weights[name].dtype
        if FP8 not in (dtype, tensors[name].dtype):  # a cast would lose FP8's scales
            tensors[name] = tensors[name].to(dtype)
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=max_shard_bytes)
    for file, names in split.filename_to_tensors.items():
        shard = {name: tensors.pop(name).contiguous() for name in names}
        _check_finite(shard, checkpoint.label)
        save_file(shard, folder / file, {"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        write_json(folder / f"{SAFETENSORS}.index.json", index)


def _check_finite(tensors: dict[str, Tensor], label: str) -> None:
    for name, tensor in tensors.items():
        if not all(chunk.float().isfinite().all() for chunk in tensor.split(1024)):
            raise ForedraftError(f"{label} holds values that are not finite, in what becomes {name}")
