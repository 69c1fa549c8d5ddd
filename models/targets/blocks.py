"""Our blocks in the shapes of a target's layers. Transformers says what those are, on the meta device."""

import copy
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from foredraft.models.layers import Block, Mlp
from foredraft.models.source import Source
from foredraft.models.targets.experts import BiasedRouterMoe, Fp8Experts
from foredraft.models.targets.latent import LatentBlock


def empty_blocks(source: Source, dtype: torch.dtype) -> list[Block | LatentBlock]:
    """The target's layers, for inference with a KV cache."""
    with torch.device("meta"):
        layers = _layers(source, dtype)
        for index, layer in enumerate(layers):
            if source.fp8_block and f"model.layers.{index}.mlp.experts.0.up_proj.weight_scale_inv" in source.files:
                layer.mlp.experts = Fp8Experts(layer.mlp.experts, source.fp8_block)
        return [_block(layer, source, dtype, trainable=False) for layer in layers]


def empty_draft_block(source: Source, dtype: torch.dtype) -> Block | LatentBlock:
    """A trainable layer in the shape of the target's last."""
    with torch.device("meta"):
        return _block(_layers(source, dtype)[-1], source, dtype, trainable=True)


def _layers(source: Source, dtype: torch.dtype) -> Any:
    with source.reading():
        config = copy.deepcopy(source.config)
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False).model.layers


def _block(layer: Any, source: Source, dtype: torch.dtype, trainable: bool) -> Block | LatentBlock:
    attention, mlp = layer.self_attn, _mlp(layer.mlp, source.config)
    block: Block | LatentBlock
    if hasattr(attention, "kv_b_proj"):
        block = LatentBlock(source.sizes, attention, mlp, absorbed=not trainable)
    else:
        # Mistral and Mixtral set the window once for all layers, the other families layer by layer.
        owner = source.config if source.family in ("mistral", "mixtral") else attention
        block = Block(source.sizes, window=None if trainable else getattr(owner, "sliding_window", None))
        block.qkv = _fused(attention.q_proj, attention.k_proj, attention.v_proj)
        block.out, block.mlp = attention.o_proj, mlp
        if hasattr(attention, "q_norm"):
            block.q_norm, block.k_norm = attention.q_norm, attention.k_norm
    block.attention_norm.to(dtype)
    block.mlp_norm.to(dtype)
    return block


def _mlp(original: Any, config: Any) -> nn.Module:
    if hasattr(original, "gate_proj") and config.hidden_act == "silu":
        mlp = Mlp(config.hidden_size, config.intermediate_size)
        mlp.gate_up, mlp.down = _fused(original.gate_proj, original.up_proj), original.down_proj
        return mlp
    router = getattr(original, "gate", None)
    return BiasedRouterMoe(original) if hasattr(router, "e_score_correction_bias") else original


def _fused(first: nn.Linear, *others: nn.Linear) -> nn.Linear:
    outputs = sum(part.out_features for part in (first, *others))
    return nn.Linear(first.in_features, outputs, bias=first.bias is not None, dtype=first.weight.dtype)


def size_in_bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
