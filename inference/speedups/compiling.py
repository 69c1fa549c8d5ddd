"""Compiled programs that serve every layer and shape, built ahead of time and kept on disk."""

import hashlib
import logging
import warnings
import zipfile
from functools import cache
from inspect import getfile
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from filelock import FileLock
from torch import Tensor, nn

from foredraft.inference.runtime.attention import CachedAttention, ProductAttention
from foredraft.inference.speedups.prepacking import HalfLinear
from foredraft.models.common.files import atomic, cache_folder
from foredraft.models.common.hardware import cpu_info, describe
from foredraft.models.errors import first_line
from foredraft.models.layers import Block

log = logging.getLogger(__name__)

# A program is built again when any of these changes.
SOURCES = (Path(__file__), Path(getfile(Block)), *Path(getfile(CachedAttention)).parent.glob("*attention.py"))
FEW_ROWS = {"cpu": 32, "cuda": 96}


class Variant(NamedTuple):
    attention: type[CachedAttention] | None  # None for a stage without attention
    threaded: bool  # on a CPU, whether the work between the products is worth sharing out


def _variants(block: Block) -> tuple[Variant, Variant]:
    """For few rows, and for many."""
    if block.mlp_norm.weight.is_cuda:
        from foredraft.inference.runtime.split_attention import SplitAttention  # Triton comes only with CUDA

        return Variant(SplitAttention, True), Variant(CachedAttention, True)
    # In bfloat16, a CPU's fused attention is quicker to start, and products to finish.
    # A bias on the keys, as in Qwen2, makes scores too large to be rounded.
    products = block.mlp_norm.weight.dtype == torch.bfloat16 and block.qkv.bias is None
    return Variant(CachedAttention, False), Variant(ProductAttention if products else CachedAttention, True)


class CompiledBlock(nn.Module):
    def __init__(self, block: Block, few: Any, many: Any) -> None:
        super().__init__()
        self.block, self.window, self.few, self.many = block, block.window, few, many
        self.weights = list(_weights(block).values())
        self.few_rows = FEW_ROWS[block.mlp_norm.weight.device.type]

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, attention: CachedAttention, token_embeds: Tensor | None
    ) -> Tensor:
        inputs = [*self.weights, x.contiguous(), cos, sin, *attention]
        program = self.few if attention.slots.numel() <= self.few_rows else self.many
        return program.run(inputs if token_embeds is None else [*inputs, token_embeds.contiguous()])[0]


class StagedBlock(nn.Module):
    """A compiled program cannot call FBGEMM's products, so the work between them is compiled in stages."""

    def __init__(self, block: Any, norm: Any, activation: Any, few: Any, many: Any) -> None:
        super().__init__()
        self.block, self.window = block, block.window
        self.norm, self.activation, self.few, self.many = norm.run, activation.run, few.run, many.run
        self.products = [linear.forward for linear in (block.qkv, block.out, block.mlp.gate_up, block.mlp.down)]
        self.gains = [[*_weights(part).values()] for part in (block.attention_norm, _Attend(block), block.mlp_norm)]

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, attention: CachedAttention, token_embeds: Tensor | None
    ) -> Tensor:
        qkv, out, gate_up, down = self.products
        attention_gain, head_gains, mlp_gain = self.gains
        attend = self.few if attention.slots.numel() <= FEW_ROWS["cpu"] else self.many
        x = x.contiguous()
        normed = self.norm([*attention_gain, x])[0] if attention_gain else x
        if token_embeds is not None:
            normed = torch.cat([token_embeds, normed], dim=-1)
        (attended,) = attend([*head_gains, qkv(normed), cos, sin, *attention])
        x = out(attended).add_(x)
        (normed,) = self.norm([*mlp_gain, x])
        (gated,) = self.activation([gate_up(normed)])
        return down(gated).add_(x)


class _Attend(nn.Module):
    """The stage of a block between its first two products."""

    forward = Block.attend

    def __init__(self, block: Block) -> None:
        super().__init__()
        self.sizes, self.q_norm, self.k_norm = block.sizes, block.q_norm, block.k_norm


class Example(NamedTuple):
    """An input of a program."""

    shape: tuple[int, ...]
    dynamic: tuple[int, ...] = (0, 1)
    dtype: torch.dtype | None = None  # None: the model's


def compile_block(block: Any, rotary: int) -> nn.Module:
    """`rotary` is the width of cos and sin. Without a working compiler, the block as it is."""
    like, sizes = block.mlp_norm.weight, block.sizes

    def rows(*shape: int) -> Example:
        return Example((2, 5, *shape))

    span, group = 256, sizes.heads // sizes.kv_heads
    context = [
        rows(1, rotary),
        rows(1, rotary),
        Example((2, 2, sizes.kv_heads, 2 * span, sizes.head_dim), dynamic=(0, 3)),
        rows()._replace(dtype=torch.long),
        rows(group, span)._replace(dynamic=(0, 1, 3)),
    ]
    if any(isinstance(module, HalfLinear) for module in block.modules()):
        qkv, gate_up = rows(block.qkv.out_features), rows(block.mlp.gate_up.out_features)
        programs = [
            _program(block.mlp_norm, like, [rows(sizes.hidden)], Variant(None, False), sizes.eps),
            _program(block.mlp.activation, like, [gate_up], Variant(None, True), None),
            *(_program(_Attend(block), like, [qkv, *context], each, sizes) for each in _variants(block)),
        ]
        return StagedBlock(block, *programs) if all(programs) else block
    token_embeds = block.qkv.in_features - sizes.hidden
    inputs = [rows(sizes.hidden), *context, *([rows(token_embeds)] if token_embeds else [])]
    programs = [_program(block, like, inputs, variant, sizes) for variant in _variants(block)]
    return CompiledBlock(block, *programs) if all(programs) else block


_programs: dict[Path, Any] = {}


def _program(module: nn.Module, like: Tensor, inputs: list[Example], variant: Variant, constants: object) -> Any:
    """`like` gives the device and dtype, and `constants` all else that the module's code depends on."""
    device = like.device
    shapes = [(name, tensor.shape, tensor.is_mkldnn) for name, tensor in _weights(module).items()]
    identity = repr((_environment(device), like.dtype, type(module), constants, inputs, shapes, variant))
    path = cache_folder() / f"block-{hashlib.sha256(identity.encode()).hexdigest()[:20]}.pt2"
    if path not in _programs:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if not _is_whole(path):
                    log.info("Compiling the layers, part %d; later runs reuse it", len(_programs) + 1)
                    with atomic(path) as partial:
                        _build(partial, module, like, inputs, variant)
            # The bare loader, whose Python wrapper would import the compiler. CUDA graphs need it single-threaded.
            index = -1 if device.index is None else device.index
            _programs[path] = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", True, 1, index)
        except Exception as error:
            log.warning("Running uncompiled, which is slower. Compiling failed: %s", first_line(error))
            log.debug("The failure in full", exc_info=True)
            _programs[path] = None
    return _programs[path]


def _is_whole(path: Path) -> bool:
    """A program is a zip archive, with a checksum for each member."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (FileNotFoundError, zipfile.BadZipFile):
        return False


@cache
def _environment(device: torch.device) -> str:
    """Code is built for this very processor, and a home folder may be shared between machines."""
    code = b"".join(path.read_bytes() for path in sorted(SOURCES))
    return repr((hashlib.sha256(code).hexdigest(), torch.__version__, cpu_info("flags"), describe(device), device))


def _weights(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in (*module.named_parameters(), *module.named_buffers())}


class _Functional(nn.Module):
    """A module whose weights are inputs."""

    def __init__(self, module: nn.Module, variant: Variant) -> None:
        super().__init__()
        self.unregistered = module, variant.attention

    def forward(self, weights: dict[str, Tensor], rows: list[Tensor]) -> Tensor:
        module, attention = self.unregistered
        inputs = (*rows[:3], attention(*rows[3:6]), *rows[6:]) if attention else tuple(rows)
        return torch.func.functional_call(module, weights, inputs)


def _build(path: Path, module: nn.Module, like: Tensor, inputs: list[Example], variant: Variant) -> None:
    from torch._inductor import aoti_compile_and_package, ir, lowering, mkldnn_ir

    examples = [like.new_zeros(each.shape, dtype=each.dtype) for each in inputs]
    dynamic = [dict.fromkeys(each.dynamic, torch.export.Dim.AUTO) for each in inputs]
    # Plain stand-ins: the tracer cannot hold a packed tensor, and the compiled code only hands it on.
    weights = {name: like.new_empty(tensor.shape) for name, tensor in _weights(module).items()}
    # Inductor's own rule for a packed product wants the weight as a constant, which would mean one build a layer.
    packed_product = {}
    if torch.backends.mkldnn.is_available():
        packed_product[torch.ops.mkldnn._linear_pointwise.default] = lambda *arguments: ir.TensorBox.create(
            mkldnn_ir.LinearUnary.create(*arguments)
        )
    options = {"pattern_matcher": False} | ({"cpp.dynamic_threads": True} if variant.threaded else {"cpp.threads": 1})
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), mock.patch.dict(lowering.lowerings, packed_product):
        shapes = dict.fromkeys(weights), dynamic
        program = torch.export.export(_Functional(module, variant), (weights, examples), dynamic_shapes=shapes)
        aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)
