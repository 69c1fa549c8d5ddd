"""Making a frozen model fast: weights prepacked for oneDNN, and one compiled block that serves every layer."""

import hashlib
import logging
import os
import warnings
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from filelock import FileLock
from torch import Tensor, nn

from foredraft.models import attention, layers
from foredraft.models.attention import CachedAttention
from foredraft.models.errors import first_line
from foredraft.models.layers import Block, Mlp, Stack

log = logging.getLogger(__name__)

NARROWEST_COMPILED = 256  # a narrower model is a toy: compiling it would take longer than running it


def speed_up(model: nn.Module, compile: bool) -> None:
    """In place. Afterwards the model runs only against a cache, and cannot be trained, moved or saved."""
    _pack(model)
    for stack in [module for module in model.modules() if isinstance(module, Stack)]:
        if compile and stack.sizes.hidden >= NARROWEST_COMPILED:
            for layer, block in enumerate(stack.blocks):
                if isinstance(block, Block) and isinstance(block.mlp, Mlp):
                    stack.blocks[layer] = _compiled(block)


class PackedLinear(nn.Module):
    """A weight in oneDNN's own layout, which a core reads at twice the rate of the plain one."""

    weight: Tensor

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.register_buffer("weight", torch.ops.mkldnn._reorder_linear_weight(linear.weight, 16))
        self.bias = linear.bias

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.weight, self.bias, "none", [], "")


def _pack(module: nn.Module) -> None:
    for name, child in module.named_children():
        if not isinstance(child, nn.Linear):
            _pack(child)
        elif child.weight.is_cpu and _packs(child.weight.dtype):
            setattr(module, name, PackedLinear(child))


def _packs(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported()


class CompiledBlock(nn.Module):
    """The weights are inputs of the compiled code, so it is built once for all layers and shapes."""

    def __init__(self, block: Block, program: Any) -> None:
        super().__init__()
        self.block, self.window, self.program = block, block.window, program
        self.weights = list(_weights(block).values())

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attention: CachedAttention, beside: Tensor | None) -> Tensor:
        inputs = [*self.weights, x.contiguous(), cos, sin, *attention]
        return self.program.run(inputs if beside is None else [*inputs, beside.contiguous()])[0]


class _Functional(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.hidden_from_export = [block]

    def forward(self, weights: dict[str, Tensor], rows: list[Tensor]) -> Tensor:
        arguments = (*rows[:3], CachedAttention(*rows[3:6]), *rows[6:])
        return torch.func.functional_call(self.hidden_from_export[0], weights, arguments)


def _weights(block: Block) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in (*block.named_parameters(), *block.named_buffers())}


def _compiled(block: Block) -> nn.Module:
    weight = block.mlp_norm.weight
    hardware = torch.cuda.get_device_name(weight.device) if weight.is_cuda else _cpu_features()
    shapes = [(name, tensor.shape, tensor.is_mkldnn) for name, tensor in _weights(block).items()]
    identity = repr((_code(), torch.__version__, hardware, weight.device, weight.dtype, block.sizes, shapes))
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "foredraft"
    path = home / f"block-{hashlib.sha256(identity.encode()).hexdigest()[:20]}.pt2"
    if path not in _programs:
        try:
            _programs[path] = _load(path, block)
        except Exception as error:  # no compiler, say: slower is better than not at all
            log.warning("Running uncompiled, which is slower. Compiling failed: %s", first_line(error))
            log.debug("The failure in full", exc_info=True)
            _programs[path] = None
    return CompiledBlock(block, _programs[path]) if _programs[path] else block


_programs: dict[Path, Any] = {}


@cache
def _code() -> list[bytes]:
    return [Path(str(file)).read_bytes() for file in (layers.__file__, attention.__file__, __file__)]


@cache
def _cpu_features() -> str:
    """Code is built for this very processor, and a home folder may be shared between machines."""
    return repr(sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True))


def _load(path: Path, block: Block) -> Any:
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            log.info("Compiling a layer of width %d; later runs reuse it", block.sizes.hidden)
            _build(path.with_suffix(".partial.pt2"), block)
            path.with_suffix(".partial.pt2").replace(path)
    device = block.mlp_norm.weight.device
    # The loader itself: its Python wrapper would import the whole compiler. One thread lets CUDA graphs capture it.
    return torch._C._aoti.AOTIModelPackageLoader(
        str(path), "model", True, 1, -1 if device.index is None else device.index
    )


def _build(path: Path, block: Block) -> None:
    from torch._inductor import aoti_compile_and_package, ir, lowering, mkldnn_ir

    like, sizes = block.mlp_norm.weight, block.sizes
    batch, rows, span, group = 2, 5, 256, sizes.heads // sizes.kv_heads
    beside = block.qkv.weight.shape[1] - sizes.hidden
    any_size = torch.export.Dim.AUTO

    def example(*shape: int, free: tuple[int, ...] = (0, 1)) -> tuple[Tensor, dict[int, Any]]:
        return like.new_zeros(shape), dict.fromkeys(free, any_size)

    inputs = [
        example(batch, rows, sizes.hidden),
        example(batch, rows, 1, sizes.head_dim),
        example(batch, rows, 1, sizes.head_dim),
        example(batch, 2, sizes.kv_heads, 2 * span, sizes.head_dim, free=(0, 3)),
        (torch.arange(rows, device=like.device).repeat(batch, 1), {0: any_size, 1: any_size}),
        example(batch, 1, rows * group, span, free=(0, 2, 3)),
        *([example(batch, rows, beside)] if beside else []),
    ]
    # Plain stand-ins: the tracer cannot hold a packed tensor, and the compiled code only hands it on.
    weights = {name: like.new_empty(tensor.shape) for name, tensor in _weights(block).items()}
    # Inductor's own rule for a packed product wants the weight as a constant, which would mean one build a layer.
    packed_product = {}
    if torch.backends.mkldnn.is_available():
        packed_product[torch.ops.mkldnn._linear_pointwise.default] = lambda *arguments: ir.TensorBox.create(
            mkldnn_ir.LinearUnary.create(*arguments)
        )
    with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.export.export(
            _Functional(block),
            (weights, [tensor for tensor, _ in inputs]),
            dynamic_shapes=(dict.fromkeys(weights), [free for _, free in inputs]),
        )
        with mock.patch.dict(lowering.lowerings, packed_product):
            options = {"cpp.dynamic_threads": True, "pattern_matcher": False}
            aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)
