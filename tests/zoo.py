"""Tiny random models of many families, each with what makes it unlike Llama turned on."""

import families
import tiny
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from foredraft.models.source import Source

LAYERS = 4
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
SCALED = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 6.0}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 8, "mamba_chunk_size": 8}
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0, 1.5, 2.0, 3.0], "long_factor": [9.0] * 4}
SHARED_EXPERT = {"shared_expert_intermediate_size": 16}
GEMMA4 = {"global_head_dim": 16, "vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 8}
INDEXER = {"index_topk": 6, "index_head_dim": 16, "index_n_heads": 16, "rope_parameters": None}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

TEXT = {
    "bloom": {},
    "cohere2": SLIDING | {"logit_scale": 0.25},
    "deepseek_v3": families.DEEPSEEK,
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "gemma2": SLIDING | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": SLIDING,
    "gemma4_text": SLIDING | GEMMA4 | {"num_kv_shared_layers": 2, "final_logit_softcapping": 3.0},
    "glm4_moe": families.GLM,
    "glm_moe_dsa": families.DEEPSEEK | INDEXER,
    "gpt2": {},
    "gpt_oss": SLIDING | LOCAL_EXPERTS,
    "granite": SCALED,
    "granitemoe": SCALED | LOCAL_EXPERTS,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2, "mamba_d_state": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": LOCAL_EXPERTS | {"attention_chunk_size": 6, "floor_scale": 4, "intermediate_size_mlp": 32},
    "mixtral": LOCAL_EXPERTS | {"sliding_window": 4},
    "phi": {},
    "phi3": {"original_max_position_embeddings": 320, "rope_parameters": LONGROPE},
    "qwen2_moe": EXPERTS | SHARED_EXPERT,
    "qwen3_5_text": LINEAR,
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [1]},
    "qwen3_next": LINEAR | EXPERTS | SHARED_EXPERT,
    "smollm3": {},
}
# A vision-language model's type: that of its text side, and its vision config.
WRAPPERS = {
    "gemma3": ("gemma3_text", VISION | {"image_size": 8, "patch_size": 4}),
    "llava": ("llama", VISION | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}),
    "qwen3_5": ("qwen3_5_text", {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}),
}


def make(folder, family, **changes):
    """The target, and transformers' model as it was saved."""
    torch.manual_seed(0)
    text_family, vision = WRAPPERS.get(family, (family, None))
    text = tiny.SIZES | {"num_hidden_layers": LAYERS} | TEXT.get(text_family, {}) | changes
    if vision:
        config = AutoConfig.for_model(family, text_config=text | {"model_type": text_family}, vision_config=vision)
        model = AutoModelForImageTextToText.from_config(config)
    else:
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **text))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # gains of one, and biases of zero, would hide a fault
            parameter.data += torch.randn_like(parameter) / 8
    model.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return Source(str(folder)), model.eval().to(tiny.DEVICE)
