"""The target: weights loaded by transformers, run by our layers, with taps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from foredraft.models.errors import ForedraftError
from foredraft.models.layers import Block, Context, Mlp, Stack
from foredraft.models.source import Source


class Target(nn.Module):
    def __init__(self, embedding: nn.Embedding, stack: Stack, head: nn.Linear) -> None:
        super().__init__()
        self.embedding, self.stack, self.head = embedding, stack, head

    def forward(self, tokens: Tensor, context: Context, taps: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        """The normed last state, and the tapped states side by side, for tokens [batch, rows]."""
        tapped = []
        for index, state in enumerate(self.stack.states(self.embedding(tokens), context)):
            if index in taps:
                tapped.append(state)
        return state, torch.cat(tapped, dim=-1) if tapped else state[..., :0]


def load_target(source: Source, dtype: torch.dtype, device: torch.device) -> Target:
    with source.reading():
        model, report = AutoModelForCausalLM.from_pretrained(
            source.name, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    if report["missing_keys"]:  # transformers would leave these random
        raise ForedraftError(f"{source.key}={source.name} lacks the tensor {min(report['missing_keys'])}")
    return adopt(model, source, source.embedding().to(dtype), device)


@torch.no_grad()
def adopt(model: Any, source: Source, embedding: Tensor, device: torch.device) -> Target:
    """Take over the weights of a transformers model, which is emptied layer by layer to keep memory level."""
    layers = model.model.layers
    blocks = [_adopt_block(layers.pop(0), source).to(device) for _ in range(len(layers))]
    stack = Stack(source.sizes, blocks, source.rope())
    stack.norm.weight = nn.Parameter(model.model.norm.weight.clone())
    target = Target(nn.Embedding.from_pretrained(embedding), stack, _fuse(model.lm_head)).to(device)
    if model.lm_head.weight is model.model.embed_tokens.weight:
        target.head.weight = target.embedding.weight
    return target.requires_grad_(False).eval()


def _adopt_block(layer: Any, source: Source) -> Block:
    attention, mlp, config = layer.self_attn, layer.mlp, source.config
    # Mistral and Mixtral set the window once for all layers, the other families layer by layer.
    owner = config if config.model_type in ("mistral", "mixtral") else attention
    with torch.device("meta"):
        block = Block(source.sizes, window=getattr(owner, "sliding_window", None))
    block.attention_norm.weight = nn.Parameter(layer.input_layernorm.weight.clone())
    block.mlp_norm.weight = nn.Parameter(layer.post_attention_layernorm.weight.clone())
    block.qkv = _fuse(attention.q_proj, attention.k_proj, attention.v_proj)
    block.out = _fuse(attention.o_proj)
    if hasattr(attention, "q_norm"):
        block.q_norm, block.k_norm = attention.q_norm, attention.k_norm
    if isinstance(block.mlp, Mlp) and hasattr(mlp, "gate_proj") and config.hidden_act == "silu":
        block.mlp.gate_up, block.mlp.down = _fuse(mlp.gate_proj, mlp.up_proj), _fuse(mlp.down_proj)
    else:
        block.mlp = mlp  # a mixture of experts runs as transformers wrote it
    return block


def _fuse(*parts: nn.Linear) -> nn.Linear:
    weight = torch.cat([part.weight for part in parts])
    fused = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    fused.weight = nn.Parameter(weight)
    if parts[0].bias is not None:
        fused.bias = nn.Parameter(torch.cat([part.bias for part in parts]))
    return fused
