"""Our blocks in the shapes of transformers' layers, for the fused target and for MTP's native layer."""

from typing import Any

import torch
from torch import nn

from foredraft.models.layers import Block, Mlp, Norm, Sizes


def llama_block(layer: Any, sizes: Sizes, window: int | None = None) -> Block:
    """With new weights, and with the layer's biases and norms of heads."""
    attention, block = layer.self_attn, Block(sizes, window=window)
    if hasattr(attention, "q_norm"):
        block.q_norm, block.k_norm = Norm(sizes.head_dim, sizes.eps), Norm(sizes.head_dim, sizes.eps)
    _match_bias(block.qkv, attention.q_proj)
    _match_bias(block.out, attention.o_proj)
    block.mlp = mlp_like(layer)
    return block


def mlp_like(layer: Any) -> nn.Module:
    """Ours with new weights if the layer's MLP is Llama's, or else that MLP itself."""
    original = layer.mlp
    if not hasattr(original, "gate_proj") or layer.self_attn.config.hidden_act != "silu":
        return original
    mlp = Mlp(original.gate_proj.in_features, original.gate_proj.out_features)
    _match_bias(mlp.gate_up, original.gate_proj)
    _match_bias(mlp.down, original.down_proj)
    return mlp


def sliding_window(layer: Any) -> int | None:
    """Mistral and Mixtral set it once for all layers, the other families layer by layer."""
    config = layer.self_attn.config
    return getattr(config if config.model_type in ("mistral", "mixtral") else layer.self_attn, "sliding_window", None)


def _match_bias(projection: nn.Linear, original: nn.Linear) -> None:
    if original.bias is not None:
        projection.bias = nn.Parameter(torch.zeros(projection.out_features))
