"""DeepSeek's layer, with multi-head latent attention: keys and values are expanded from one vector a token."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.models.layers import Attention, Norm, Sizes, rotate


class LatentBlock(nn.Module):
    """Runs the weights of `attention`, transformers' module.

    If `absorbed`, the expansion is applied to queries and results, and the latent is the one key and value of all
    heads: at DeepSeek-V3's sizes a 43rd of the cache, for three times the work on each pair of rows.
    """

    window = None

    def __init__(self, sizes: Sizes, attention: Any, mlp: nn.Module, absorbed: bool) -> None:
        super().__init__()
        config = attention.config
        self.nope_dim, self.value_dim = config.qk_nope_head_dim, config.v_head_dim
        self.absorbed, self.interleaved = absorbed, config.rope_interleave
        self.rank, rope_dim = config.kv_lora_rank, config.qk_rope_head_dim
        width = self.rank + rope_dim if absorbed else max(self.nope_dim + rope_dim, self.value_dim)
        self.sizes = replace(sizes, kv_heads=1 if absorbed else sizes.heads, head_dim=width)
        self.q_scale = attention.scaling * width**0.5  # `attend` divides by that root
        self.attention_norm, self.mlp_norm = Norm(sizes.hidden, sizes.eps), Norm(sizes.hidden, sizes.eps)
        self.self_attn: Any = attention
        self.mlp = mlp
        # It is read head by head, so it must not be packed as a `Linear` would.
        attention.kv_b_proj = nn.ParameterDict({"weight": attention.kv_b_proj.weight})

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attention: Attention, token_embeds: None = None) -> Tensor:
        mla, heads = self.self_attn, self.sizes.heads
        normed = self.attention_norm(x)
        q = mla.q_b_proj(mla.q_a_layernorm(mla.q_a_proj(normed))) if mla.q_lora_rank else mla.q_proj(normed)
        q, q_rope = q.unflatten(-1, (heads, -1)).tensor_split([self.nope_dim], dim=-1)
        latent, k_rope = mla.kv_a_proj_with_mqa(normed)[..., None, :].tensor_split([self.rank], dim=-1)
        k = v = mla.kv_a_layernorm(latent)
        if self.absorbed:
            to_keys, to_values = mla.kv_b_proj.weight.unflatten(0, (heads, -1)).tensor_split([self.nope_dim], dim=1)
            q = torch.einsum("brhk,hkl->brhl", q, to_keys)
        else:
            expanded = F.linear(k[..., 0, :], mla.kv_b_proj.weight).unflatten(-1, (heads, -1))
            k, v = expanded.tensor_split([self.nope_dim], dim=-1)
        q = torch.cat([q, self._rotate(q_rope, cos, sin)], dim=-1) * self.q_scale
        k = torch.cat([k, self._rotate(k_rope, cos, sin).expand(*k.shape[:-1], -1)], dim=-1)
        padded = (F.pad(part, (0, self.sizes.head_dim - part.shape[-1])) for part in (q, k, v))
        output = attention.attend(*padded).unflatten(-1, (heads, -1))[..., : v.shape[-1]]
        if self.absorbed:
            output = torch.einsum("brhl,hvl->brhv", output, to_values)
        x = attention.wanted(x) + mla.o_proj(output.flatten(-2))
        return x + self.mlp(self.mlp_norm(x))

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if self.interleaved:
            x = x.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return rotate(x, cos, sin)
