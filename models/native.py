"""A drafter's layers in a family's own kind. Experts, and attention unlike Llama's, are transformers' modules."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from foredraft.models.errors import ForedraftError
from foredraft.models.layers import Attention, Rope, Stack
from foredraft.models.source import Source
from foredraft.models.targets.architecture import DENSE_FAMILIES
from foredraft.models.targets.blocks import llama_block, mlp_like, sliding_window
from foredraft.models.targets.fused import FusedModel, load_fused
from foredraft.models.targets.pretrained import load_pretrained

LLAMA_WITH_EXPERTS = ("glm4_moe", "mixtral", "qwen2_moe", "qwen3_moe")
# Another family fits if its layer is two norms, an MLP, and attention that needs only queries, keys and values.
LATENT_ATTENTION = ("deepseek_v3", "glm4_moe_lite")
GATED_ATTENTION = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")  # between layers of linear attention
ATTENTION_NAME = "foredraft_drafter"


def check_native(source: Source) -> None:
    if source.family not in DENSE_FAMILIES + LLAMA_WITH_EXPERTS + LATENT_ATTENTION + GATED_ATTENTION:
        raise ForedraftError(f"MTP has no layer of {source.family}'s kind: set drafter.native=false")
    if source.remote_code and not type(source.skeleton).__module__.startswith("transformers."):
        raise ForedraftError("MTP's native layer cannot be a model's own code: set target.trust_remote_code=false")


def native_stack(source: Source, layers: int) -> Stack:
    """Untrained layers like the target's last with full attention. Its last norm is of their kind too."""
    check_native(source)
    new_layers = [_new_layer(source) for _ in range(layers)]
    if source.family in DENSE_FAMILIES + LLAMA_WITH_EXPERTS:
        return Stack(source.sizes, [llama_block(layer, source.sizes) for layer in new_layers], source.rope())
    for layer in new_layers:
        layer.mlp = mlp_like(layer)
    norm = type(source.skeleton.get_decoder().norm)(source.sizes.hidden, source.sizes.eps)
    return _transformers_stack(source, new_layers, norm)


def load_language_model(source: Source, dtype: torch.dtype, device: torch.device) -> FusedModel:
    """A whole model as a drafter."""
    if source.family in DENSE_FAMILIES:
        return load_fused(source, dtype, device)
    model = load_pretrained(source, dtype, device)
    decoder = model.get_decoder()
    stack = _transformers_stack(source, decoder.layers, decoder.norm)
    return FusedModel(model.get_input_embeddings(), stack, model.get_output_embeddings())


def _transformers_stack(source: Source, layers: Iterable[Any], norm: Any) -> Stack:
    """Around modules of transformers, new or loaded, with the RoPE of their model."""
    blocks = [TransformersBlock(layer, source) for layer in layers]
    with torch.device("cpu"):
        rotary = type(source.skeleton.get_decoder().rotary_emb)(source.config)
    stack = Stack(blocks[0].sizes, blocks, Rope(rotary.inv_freq, rotary.attention_scaling))
    stack.norm = norm
    return stack


class TransformersBlock(nn.Module):
    """transformers' layer, attending through our `Context`. Its MLP runs only on the rows that are wanted."""

    def __init__(self, layer: Any, source: Source) -> None:
        super().__init__()
        attention, sizes = layer.self_attn, source.sizes
        attention.config._attn_implementation = ATTENTION_NAME
        if hasattr(attention, "kv_b_proj"):  # latent attention, which gives each head keys of its own
            sizes = replace(sizes, kv_heads=sizes.heads, head_dim=max(attention.qk_head_dim, attention.v_head_dim))
        self.sizes, self.window = sizes, sliding_window(layer)
        self.attention_norm, self.mlp_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.self_attn, self.mlp = attention, layer.mlp

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attention: Attention, token_embeds: None = None) -> Tensor:
        # Ours have an axis for the heads, and the first half of our sines is negated.
        angles = cos[..., 0, :], sin[..., 0, sin.shape[-1] // 2 :].tile(2)
        attended, _ = self.self_attn(
            self.attention_norm(x),
            position_embeddings=angles,
            attention_mask=None,
            attention=attention,
            head_dim=self.sizes.head_dim,
        )
        x = attention.wanted(x + attended)
        return x + self.mlp(self.mlp_norm(x))


def _attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    attention: Attention,
    head_dim: int,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """Inputs are [batch, heads, rows, width], and are padded to `head_dim`. Rows that are not wanted get zeros."""
    batch, heads, rows, value_dim = *q.shape[:3], v.shape[-1]
    q = q * (scaling * head_dim**0.5)  # `attend` divides by that root
    padded = [F.pad(part, (0, head_dim - part.shape[-1])).transpose(1, 2) for part in (q, k, v)]
    output = attention.attend(*padded).unflatten(-1, (heads, head_dim))[..., :value_dim]
    if output.shape[1] < rows:
        wanted_rows = attention.wanted(torch.arange(rows, device=q.device)[None])[0]
        output = output.new_zeros(batch, rows, heads, value_dim).index_copy(1, wanted_rows, output)
    return output, None


AttentionInterface.register(ATTENTION_NAME, _attend)


class BiasedRouterMoe(nn.Module):
    """A mixture whose router adds a bias to its scores. The bias stays in float32; bfloat16 changes the top-k."""

    def __init__(self, mixture: Any) -> None:
        super().__init__()
        self.mixture = mixture

    def forward(self, x: Tensor) -> Tensor:
        return self.mixture(x)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        router = self.mixture.gate
        bias = router.e_score_correction_bias
        super()._apply(fn, recurse)
        if router.e_score_correction_bias.dtype != bias.dtype:
            router.e_score_correction_bias = bias.to(router.e_score_correction_bias.device)
        return self


def _new_layer(source: Source) -> Any:
    layers: list[Any] = source.decoder_layers
    index = max(index for index, layer in enumerate(layers) if hasattr(layer, "self_attn"))
    layer = type(layers[index])(copy.deepcopy(layers[index].self_attn.config), index)
    for name, parameter in layer.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
        elif parameter.ndim > 1:  # as a `Linear` starts; transformers leaves experts and routers to its model
            bound = parameter.shape[-1] ** -0.5
            nn.init.uniform_(parameter, -bound, bound)
    if hasattr(getattr(layer.mlp, "gate", None), "e_score_correction_bias"):
        layer.mlp = BiasedRouterMoe(layer.mlp)
    return layer
