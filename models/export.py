"""EAGLE-3 in the plain format that vLLM loads: a Llama config, and separate projections under their usual names."""

import json
import shlex
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from foredraft.models.checkpoint import Checkpoint, check_tensors
from foredraft.models.drafter import TrainableDrafter
from foredraft.models.errors import ForedraftError, require_choice
from foredraft.models.files import atomic, has_files, read_json, write_json
from foredraft.models.settings import DrafterSettings

FORMATS = ("vllm",)


def check_exportable(settings: DrafterSettings, format: str) -> None:
    require_choice("format", format, *FORMATS)
    if settings.kind != "eagle3":
        raise ForedraftError(f"format={format} takes drafter=eagle3, not drafter={settings.kind}")


def export_drafter(checkpoint: Checkpoint, format: str, out: Path) -> str:
    """Write `out` whole or not at all, and return the command that serves it."""
    check_exportable(checkpoint.settings, format)
    made_from = {"checkpoint": checkpoint.digest, "format": format}
    if has_files(out):
        same = (out / "config.json").exists() and (out / "model.safetensors").exists()
        if not same or read_json(out / "config.json").get("foredraft") != made_from:
            raise ForedraftError(f"{out} holds files other than this export: change out")
    else:
        drafter = checkpoint.read()
        tensors = _tensors(drafter)
        with atomic(out) as partial:
            write_json(partial / "config.json", _config(drafter) | {"foredraft": made_from})
            save_file(tensors, partial / "model.safetensors", {"format": "pt"})
            _check_written(partial / "model.safetensors", tensors)
    k = checkpoint.config["recipe"].get("objective", {}).get("k", 5)
    speculation = {"method": "eagle3", "model": str(out.resolve()), "num_speculative_tokens": k}
    return shlex.join(["vllm", "serve", checkpoint.target.name, "--speculative-config", json.dumps(speculation)])


def _tensors(drafter: TrainableDrafter) -> dict[str, Tensor]:
    """The embedding is left out: the runtime then takes the target's, as training did."""
    ours, sizes = drafter.stored(), drafter.stack.sizes
    kept = ours.pop("vocabulary")
    renamed = {"fc": "fc", "head": "lm_head", "stack.norm": "norm", "embedding_norm": "layers.0.input_layernorm"}
    if drafter.settings.norm_taps:
        renamed |= {f"tap_norms.{tap}": f"fc_norm.{tap}" for tap in range(len(drafter.taps))}
    tensors: dict[str, Tensor] = {}
    for layer in range(drafter.settings.layers):
        block, theirs = f"stack.blocks.{layer}", f"layers.{layer}"
        renamed |= {
            f"{block}.attention_norm": f"{theirs}.{'input_layernorm' if layer else 'hidden_norm'}",
            f"{block}.out": f"{theirs}.self_attn.o_proj",
            f"{block}.mlp_norm": f"{theirs}.post_attention_layernorm",
            f"{block}.mlp.down": f"{theirs}.mlp.down_proj",
        }
        widths = [heads * sizes.head_dim for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)]
        parts = (*ours.pop(f"{block}.qkv.weight").split(widths), *ours.pop(f"{block}.mlp.gate_up.weight").chunk(2))
        names = "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"
        tensors |= {f"{theirs}.{name}_proj.weight": part.clone() for name, part in zip(names, parts, strict=True)}
    tensors |= {f"{renamed[name.removesuffix('.weight')]}.weight": tensor for name, tensor in ours.items()}
    tensors["d2t"] = kept - torch.arange(len(kept))  # offsets, not ids
    tensors["t2d"] = drafter.columns() >= 0
    return tensors


def _config(drafter: TrainableDrafter) -> dict[str, Any]:
    sizes, target, settings = drafter.stack.sizes, drafter.source.config, drafter.settings
    rope = dict(target.rope_parameters)
    scaling = {key: value for key, value in rope.items() if key != "rope_theta"}
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "dtype": str(target.dtype or torch.bfloat16).removeprefix("torch."),
        "vocab_size": sizes.vocabulary,
        "draft_vocab_size": len(drafter.vocabulary),
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.mlp,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "num_hidden_layers": settings.layers,
        "hidden_act": "silu",
        "rms_norm_eps": sizes.eps,
        "max_position_embeddings": target.max_position_embeddings,
        "tie_word_embeddings": False,
        # In the spellings of transformers 5 and of transformers 4.
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
        **({} if rope["rope_type"] == "default" else {"rope_scaling": scaling}),
        "eagle_aux_hidden_state_layer_ids": list(drafter.taps),
        "num_aux_hidden_states": len(drafter.taps),
        "fc_norm": settings.norm_taps,
        "norm_output": settings.norm_output,
        "norm_before_fc": False,
        "norm_before_residual": False,
    }


def _check_written(path: Path, tensors: dict[str, Tensor]) -> None:
    written = load_file(path)
    check_tensors(written, tensors, str(path))
    for name, tensor in tensors.items():
        if not torch.equal(written[name], tensor):
            raise ForedraftError(f"{name} is not finite, or did not reach the disk as it was written")
