"""A block's weights under the names that transformers' checkpoints give them, for reading and writing alike."""

from typing import Any

from torch import Tensor

RENAMED = {
    "attention_norm": "input_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.down": "mlp.down_proj",
}


def block_tensors(block: Any, stacked: bool = False) -> dict[str, Tensor]:
    """Views of the fused weights: copy into them to load, and clone them to save.

    Most checkpoints keep each expert apart. With `stacked` they stay together, as transformers can save them.
    """
    sizes = block.sizes
    views: dict[str, Tensor] = {}
    for name, tensor in block.state_dict().items():
        module, _, kind = name.replace("mlp.mixture.", "mlp.").rpartition(".")
        if module == "qkv":
            parts = tensor.split([heads * sizes.head_dim for heads in sizes.qkv_heads])
            views |= {f"self_attn.{letter}_proj.{kind}": part for letter, part in zip("qkv", parts, strict=True)}
        elif module == "mlp.gate_up":
            views[f"mlp.gate_proj.{kind}"], views[f"mlp.up_proj.{kind}"] = tensor.chunk(2)
        elif module == "mlp.experts" and not stacked:
            labels = ("down_proj",) if kind == "down_proj" else ("gate_proj", "up_proj")
            for index, expert in enumerate(tensor):
                for label, part in zip(labels, expert.chunk(len(labels)), strict=True):
                    views[f"mlp.experts.{index}.{label}.weight"] = part
        else:
            views[f"{RENAMED.get(module, module)}.{kind}"] = tensor
    return views


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}
