"""Tiny checkpoints laid out as those of DeepSeek-V3, GLM-4.5 and MiMo are."""

import json
from pathlib import Path

import tiny
import torch
from safetensors.torch import load_file, save_file

from foredraft.models.source import Source

ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 16}
ROUTED |= {"first_k_dense_replace": 2, "routed_scaling_factor": 2.5}
YARN = {"rope_type": "yarn", "rope_theta": 777.0, "factor": 4.0, "original_max_position_embeddings": 128}
DEEPSEEK = ROUTED | {"q_lora_rank": 24, "kv_lora_rank": 16, "num_key_value_heads": 4}
DEEPSEEK |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 10}
DEEPSEEK |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
GLM = ROUTED | {"attention_bias": True, "use_qk_norm": True, "head_dim": 16}


def edit(folder, tensors=lambda tensors: None, **config):
    """`tensors` changes the checkpoint's tensors in place."""
    folder = Path(folder)
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    tensors(stored)
    save_file({name: tensor.contiguous() for name, tensor in stored.items()}, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return Source(str(folder))


def make_target(folder, family, **changes):
    """With router biases that decide something, and that bfloat16 would round to one value."""

    def balance(tensors):
        for name in tensors:
            if name.endswith("e_score_correction_bias"):
                tensors[name].uniform_(128, 128.4)

    return edit(tiny.make_target(folder, family, **changes).name, balance)


def make_with_mtp(folder, family):
    """The ninth layer of a model becomes the block of the MTP module beside the other eight."""
    mimo = family == "mimo"
    changes = {"deepseek_v3": DEEPSEEK, "glm4_moe": GLM, "mimo": {}}[family]
    make_target(folder, "qwen2" if mimo else family, num_hidden_layers=9, **changes)

    def add_mtp(tensors):
        prefix = "model.mtp_layers.0." if mimo else "model.layers.8."
        for name in [name for name in tensors if name.startswith("model.layers.8.")]:
            tensors[name.replace("model.layers.8.", prefix)] = tensors.pop(name)
        norms = ["token_layernorm", "hidden_layernorm", "final_layernorm"] if mimo else ["enorm", "hnorm"]
        for name in norms if mimo else [*norms, "shared_head.norm"]:
            tensors[f"{prefix}{name}.weight"] = torch.rand(32) + 0.5
        tensors[f"{prefix}{'input_proj' if mimo else 'eh_proj'}.weight"] = torch.randn(32, 64) / 8
        if not mimo:
            tensors[f"{prefix}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{prefix}shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    config = {"num_hidden_layers": 8, "num_nextn_predict_layers": 1}
    if mimo:
        code = {"AutoConfig": "modeling_mimo.MiMoConfig", "AutoModelForCausalLM": "modeling_mimo.MiMoForCausalLM"}
        config |= {"model_type": "mimo", "architectures": ["MiMoForCausalLM"], "auto_map": code, "layer_types": None}
        (Path(folder) / "modeling_mimo.py").write_text("raise SystemExit('remote code was run')")
    return edit(folder, add_mtp, **config)


def quantise(folder, rows=5, columns=8):
    """To block FP8, in place. Returns the target, and the float32 tensors that its own stand for."""
    meant = {}

    def to_fp8(tensors):
        meant.update(tensors)
        for name in [name for name in tensors if "_proj" in name and name.endswith("weight") and "eh_" not in name]:
            weight = tensors[name]
            scales = torch.rand(-(-len(weight) // rows), weight.shape[1] // columns) / 100 + 0.002
            factor = scales[torch.arange(len(weight)) // rows][:, torch.arange(weight.shape[1]) // columns]
            tensors[name], tensors[f"{name}_scale_inv"] = (weight / factor).to(torch.float8_e4m3fn), scales
            meant[name] = tensors[name].float() * factor

    scheme = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return edit(folder, to_fp8, quantization_config=scheme | {"weight_block_size": [rows, columns]}), meant
