"""DeepSeek's layer, whose keys and values are all expanded from one latent vector a token."""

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
        self.plain, self.rank, self.value_dim = config.qk_nope_head_dim, config.kv_lora_rank, config.v_head_dim
        self.absorbed, self.interleaved, rotary = absorbed, config.rope_interleave, config.qk_rope_head_dim
        width = self.rank + rotary if absorbed else max(self.plain + rotary, self.value_dim)
        self.sizes = replace(sizes, kv_heads=1 if absorbed else sizes.heads, head_dim=width)
        self.gain = attention.scaling * width**0.5  # `attend` divides by that root
        self.attention_norm, self.mlp_norm = Norm(sizes.hidden, sizes.eps), Norm(sizes.hidden, sizes.eps)
        self.self_attn: Any = attention
        self.mlp = mlp
        # It is read head by head, so it must not be packed as a `Linear` would.
        attention.kv_b_proj = nn.ParameterDict({"weight": attention.kv_b_proj.weight})

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attention: Attention, token_embeds: None = None) -> Tensor:
        own, heads, normed = self.self_attn, self.sizes.heads, self.attention_norm(x)
        q = own.q_b_proj(own.q_a_layernorm(own.q_a_proj(normed))) if own.q_lora_rank else own.q_proj(normed)
        q, rotary_q = q.unflatten(-1, (heads, -1)).tensor_split([self.plain], dim=-1)
        latent, rotary_k = own.kv_a_proj_with_mqa(normed)[..., None, :].tensor_split([self.rank], dim=-1)
        k = v = own.kv_a_layernorm(latent)
        if self.absorbed:
            to_keys, to_values = own.kv_b_proj.weight.unflatten(0, (heads, -1)).tensor_split([self.plain], dim=1)
            q = torch.einsum("brhk,hkl->brhl", q, to_keys)
        else:
            expanded = F.linear(k[..., 0, :], own.kv_b_proj.weight).unflatten(-1, (heads, -1))
            k, v = expanded.tensor_split([self.plain], dim=-1)
        q = torch.cat([q, self._rotate(rotary_q, cos, sin)], dim=-1) * self.gain
        k = torch.cat([k, self._rotate(rotary_k, cos, sin).expand(*k.shape[:-1], -1)], dim=-1)
        padded = (F.pad(part, (0, self.sizes.head_dim - part.shape[-1])) for part in (q, k, v))
        mixed = attention.attend(*padded).unflatten(-1, (heads, -1))[..., : v.shape[-1]]
        if self.absorbed:
            mixed = torch.einsum("brhl,hvl->brhv", mixed, to_values)
        x = attention.wanted(x) + own.o_proj(mixed.flatten(-2))
        return x + self.mlp(self.mlp_norm(x))

    def _rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotate(x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.interleaved else x, cos, sin)
