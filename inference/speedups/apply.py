"""Making a frozen model fast: weights prepacked, on huge pages, behind compiled layers."""

import ctypes
import sys
from typing import Any

import torch
from torch import nn

from foredraft.inference.speedups.compiling import FEW_ROWS, CompiledBlock, StagedBlock, compile_block
from foredraft.inference.speedups.packed_experts import is_experts, prepack_experts
from foredraft.inference.speedups.prepacking import PackedLinear, prepack
from foredraft.models.common.hardware import working_on
from foredraft.models.layers import Block, Mlp, Stack

HUGE_PAGE = 2**21
MADV_COLLAPSE = 25
NARROWEST_COMPILED = 256  # a narrower model is a toy: compiling it would take longer than running it


def speed_up(model: nn.Module, compile: bool, lossy: bool = False) -> None:
    """In place. Afterwards the model runs only against a cache, and cannot be trained, moved or saved.

    `lossy` allows rounding the weights, which suits a drafter: answers do not depend on it.
    """
    _pack(model, lossy)
    for stack, layer in _compilable(model) if compile else []:
        block: Any = stack.blocks[layer]
        with working_on(block.mlp_norm.weight.device):
            stack.blocks[layer] = compile_block(block, len(stack.rope.signed))


def has_compiled_layers(model: nn.Module) -> bool:
    return any(isinstance(module, CompiledBlock | StagedBlock) for module in model.modules())


def has_layers_left_to_compile(model: nn.Module) -> bool:
    return bool(_compilable(model))


def _compilable(model: nn.Module) -> list[tuple[Stack, int]]:
    return [
        (stack, layer)
        for stack in model.modules()
        if isinstance(stack, Stack) and stack.sizes.hidden >= NARROWEST_COMPILED
        for layer, block in enumerate(stack.blocks)
        if isinstance(block, Block) and isinstance(block.mlp, Mlp) and block.mlp_norm.weight.device.type in FEW_ROWS
    ]


def _pack(module: nn.Module, lossy: bool) -> None:
    for name, child in module.named_children():
        if type(child) is nn.Linear and type(child.weight) is nn.Parameter:  # not sharded
            setattr(module, name, prepack(child, lossy))
        elif is_experts(child):
            setattr(module, name, prepack_experts(child))
        else:
            _pack(child, lossy)


def use_huge_pages(model: nn.Module) -> None:
    """Each pass reads every weight once, so it misses the TLB on every small page. A mere hint: Linux may refuse."""
    if sys.platform != "linux":
        return
    advise = ctypes.CDLL(None).madvise
    for weight in (module.packed for module in model.modules() if isinstance(module, PackedLinear)):
        start = torch.ops.mkldnn.data_ptr(weight)
        for page in range(start - start % HUGE_PAGE, start + weight.numel() * weight.element_size(), HUGE_PAGE):
            advise(ctypes.c_void_p(page), ctypes.c_size_t(HUGE_PAGE), MADV_COLLAPSE)
