"""Tiny checkpoints laid out as those of DeepSeek-V3, GLM, MiMo and Qwen are."""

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
GLM_LITE = {key: value for key, value in DEEPSEEK.items() if key not in ("first_k_dense_replace", "rope_parameters")}
FULL, LINEAR = "full_attention", "linear_attention"
QWEN = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
QWEN |= {"head_dim": 16, "layer_types": [FULL, LINEAR, FULL, FULL, FULL, FULL, FULL, FULL, FULL]}
QWEN_MOE = QWEN | {"num_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE |= {"moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
WITH_MTP = {"deepseek_v3": DEEPSEEK, "glm4_moe": GLM, "glm4_moe_lite": GLM_LITE, "mimo": {}}
WITH_MTP |= {"qwen3_next": QWEN_MOE, "qwen3_5_text": QWEN, "qwen3_5_moe_text": QWEN_MOE}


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


def mtp_names(family):
    """The prefix of the module's layer, and its norms of embedding and state, its join and its last norm."""
    if family.startswith("qwen"):
        prefix, layer, names = "mtp.", "layers.0.", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]
    elif family == "mimo":
        prefix, layer = "model.mtp_layers.0.", ""
        names = ["token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm"]
    else:
        prefix, layer, names = "model.layers.8.", "", ["enorm", "hnorm", "eh_proj", "shared_head.norm"]
    return prefix + layer, *(f"{prefix}{name}.weight" for name in names)


def mtp_module(tensors):
    return {name: x for name, x in tensors.items() if name.startswith(("mtp.", "model.mtp", "model.layers.8."))}


def make_with_mtp(folder, family):
    """The ninth layer of a model becomes the block of the MTP module beside the other eight."""
    mimo, qwen = family == "mimo", family.startswith("qwen")
    made = make_target(folder, "qwen2" if mimo else family, num_hidden_layers=9, **WITH_MTP[family])
    layer, embedding_norm, state_norm, join, last_norm = mtp_names(family)

    def add_mtp(tensors):
        for name in list(tensors):
            tensors[name.replace("language_model.", "").replace("model.layers.8.", layer)] = tensors.pop(name)
        for name in embedding_norm, state_norm, last_norm:
            tensors[name] = torch.rand(32) + 0.5
        tensors[join] = torch.randn(32, 64) / 8
        if not mimo and not qwen:
            tensors[f"{layer}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{layer}shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    config = {key: value[:8] for key, value in made.weights.config.items() if key.endswith("layer_types")}
    config |= {"num_hidden_layers": 8} | ({} if qwen else {"num_nextn_predict_layers": 1})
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
