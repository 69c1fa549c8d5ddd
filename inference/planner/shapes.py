"""A model's sizes, as far as they decide the time of a pass."""

import copy
import re
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Cache

from foredraft.models.block_drafter import BlockDrafter, BlockSettings
from foredraft.models.errors import require, require_choice
from foredraft.models.layers import Sizes
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source

EAGLE3_SIZES = ("hidden", "mlp", "heads", "kv_heads", "head_dim")  # that EAGLE-3 may set apart from its target's


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    hidden: int
    mlp: float  # of one expert, if there are several
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    experts: int = 1
    active: int = 1  # experts that a token goes through
    dense: float | None = None  # a layer's parameters beside those `mlp` stands for; None: a Llama's attention
    cached: float | None = None  # the elements that a token adds to a layer's cache; None: a Llama's keys and values
    state: int = 0  # elements of a request's recurrent states, in all layers
    unused: float = 0  # parameters that are stored, and that a pass hardly reads: further embeddings, a vision tower
    native: "Shape | None" = None  # the target's own kind of layer, as a drafter has it
    plain: "Shape | None" = None  # the config's sizes as a Llama's, which a drafter's layer has unless it is native
    taps: int = 0  # how many a drafter reads
    joining: int = 0  # a drafter's parameters that combine a token's embedding with a hidden state
    reading: int = 0  # a drafter's parameters that project its taps
    block_size: int = 0  # a block drafter's rows,
    drafts: int = 0  # the most tokens that they draft,
    markov: int = 0  # and the parameters that its Markov head reads for each

    @property
    def head_params(self) -> int:
        return self.vocabulary * self.hidden

    def body_params(self, experts: float) -> float:
        """Between embedding and head, with this many experts in each layer."""
        attention = 2 * self.hidden * (self.heads + self.kv_heads) * self.head_dim
        dense = attention if self.dense is None else self.dense
        return self.layers * (dense + 3 * self.hidden * self.mlp * experts) + self.joining

    def experts_used(self, tokens: float) -> float:
        """The expected number of distinct experts, if each token is routed at random."""
        return self.experts * (1 - (1 - self.active / self.experts) ** tokens)

    @property
    def params(self) -> float:
        """All that is stored, with an embedding as large as the head."""
        return self.body_params(self.experts) + self.reading + self.markov + self.unused + 2 * self.head_params

    @property
    def kv_per_token(self) -> float:
        """The elements that a token adds to the KV cache."""
        return self.layers * (2 * self.kv_heads * self.head_dim if self.cached is None else self.cached)

    @property
    def llama(self) -> "Shape":
        """With the layers that a drafter has by default."""
        return self.plain or replace(self, mlp=self.mlp * self.active, experts=1, active=1)

    @property
    def sizes(self) -> Sizes:
        llama = self.llama
        return Sizes(llama.vocabulary, llama.hidden, int(llama.mlp), llama.heads, llama.kv_heads, llama.head_dim, eps=0)

    def drafter(self, settings: DrafterSettings) -> "Shape":
        """The drafter that `settings` would build for this target."""
        require_choice("drafter.kind", settings.kind, "eagle3", "medusa", "mtp", "dflash", "dspark")
        vocabulary = min(settings.vocabulary or self.vocabulary, self.vocabulary)
        name = f"{settings.kind}, {settings.layers} layer{'s' * (settings.layers > 1)}, {vocabulary} tokens"
        body = (self.native or self) if settings.native else self.llama
        body = replace(body, name=name, layers=settings.layers, vocabulary=vocabulary, taps=1)
        if settings.kind == "medusa":
            return replace(body, layers=0, reading=vars(settings)["heads"] * settings.layers * self.hidden**2)
        if settings.kind == "mtp":
            return replace(body, joining=2 * self.hidden**2)
        body = replace(body, **{name: size for name in EAGLE3_SIZES if (size := vars(settings).get(name))})
        if isinstance(settings, BlockSettings):
            taps, rank = len(BlockDrafter.choose_taps(settings, self.layers)), vars(settings).get("markov_rank", 0)
            body = replace(body, block_size=settings.block_size, drafts=settings.drafts, markov=rank * vocabulary)
            return replace(body, taps=taps, reading=taps * self.hidden**2)
        taps, qkv = len(settings.taps or range(3)), (body.heads + 2 * body.kv_heads) * body.head_dim
        return replace(body, taps=taps, joining=body.hidden * qkv, reading=taps * self.hidden * body.hidden)


BUILT_IN = (
    Shape("Llama-3.2-1B", 16, 2048, 8192, 32, 8, 64, 128256),
    Shape("Llama-3.2-3B", 28, 3072, 8192, 24, 8, 128, 128256),
    Shape("Llama-3.1-8B", 32, 4096, 14336, 32, 8, 128, 128256),
    Shape("Llama-3.1-70B", 80, 8192, 28672, 64, 8, 128, 128256),
    Shape("Llama-3.1-405B", 126, 16384, 53248, 128, 8, 128, 128256),
    Shape("Qwen3-0.6B", 28, 1024, 3072, 16, 8, 128, 151936),
    Shape("Qwen3-8B", 36, 4096, 12288, 32, 8, 128, 151936),
    Shape("Qwen3-32B", 64, 5120, 25600, 64, 8, 128, 151936),
    Shape("Qwen3-30B-A3B", 48, 2048, 768, 32, 4, 128, 151936, experts=128, active=8),
    Shape("Qwen3-235B-A22B", 94, 4096, 1536, 64, 4, 128, 151936, experts=128, active=8),
)


def built_in(name: str) -> Shape | None:
    """By its name here or on the hub."""
    short = re.sub(r"^(meta-llama|qwen)/|-instruct$", "", name.lower())
    return next((shape for shape in BUILT_IN if shape.name.lower() == short), None)


def shape_of(name: str, key: str) -> Shape:
    """Built in, or else from the `config.json` of a folder or hub id. No weights are read."""
    if not Path(name).is_dir() and (known := built_in(name)):
        return known
    named = "/" in name or Path(name).is_dir()
    require(named, key, name, f"a folder, a hub id or one of {', '.join(shape.name for shape in BUILT_IN)}")
    source = Source(name, key)
    require(min(source.layers, *astuple(source.sizes)[:-1]) >= 1, key, name, "a model whose sizes are all at least 1")
    return replace(measured_shape(source), name=name)


def measured_shape(source: Source) -> Shape:
    """Counted on transformers' model, without its weights."""
    sizes, layers = source.sizes, source.decoder_layers
    widths = sizes.hidden, sizes.mlp, sizes.heads, sizes.kv_heads, sizes.head_dim, sizes.vocabulary
    plain = Shape(source.name, source.layers, *widths)
    # A native drafter's layer is like the target's last, but caches latent attention (MLA) expanded.
    native = replace(_with_layers(plain, layers[-1:]), head_dim=getattr(source.config, "qk_head_dim", sizes.head_dim))
    shape = replace(_with_layers(plain, layers), plain=plain, native=native)
    shape = replace(shape, unused=max(0.0, source.parameters - shape.params))
    return _with_cache(shape, source.skeleton)


def _with_layers(plain: Shape, layers: list[nn.Module]) -> Shape:
    """Each layer gets the mean of these. transformers stacks the experts' matrices in tensors of three dimensions."""
    modules = [module for layer in layers for module in layer.modules() if not isinstance(module, nn.Conv1d)]
    weights = [weight for module in modules for weight in module.parameters(recurse=False)]
    dense = sum(weight.numel() for weight in weights if weight.ndim == 2) / len(layers)
    stacked = [weight for weight in weights if weight.ndim == 3]
    if not stacked:
        return replace(plain, dense=dense - 3 * plain.hidden * plain.mlp)
    experts = len(stacked[0])
    active = max(getattr(module, "top_k", None) or 0 for module in modules) or experts
    mlp = sum(weight.numel() for weight in stacked) / (len(layers) * experts * 3 * plain.hidden)
    return replace(plain, mlp=mlp, experts=experts, active=active, dense=dense)


def _with_cache(shape: Shape, skeleton: Any) -> Shape:
    """From what a pass over one token leaves in transformers' cache."""
    model = copy.deepcopy(skeleton)
    try:
        model.set_experts_implementation("batched_mm" if shape.experts > 1 else "eager")
        with torch.device("meta"), torch.no_grad():
            output = model(input_ids=torch.zeros(1, 1, dtype=torch.long), use_cache=True)
    except Exception:  # it needs real tensors, as LongRoPE and some kernels do: its cache counts as a Llama's
        return shape
    layers = [vars(layer) for cache in output.values() if isinstance(cache, Cache) for layer in cache.layers]
    keys = [layer["keys"] for layer in layers if layer.get("keys") is not None]
    cached = _elements([layer.get(name) for layer in layers for name in ("keys", "values", "compressed_states")])
    state = _elements([layer.get(name) for layer in layers for name in ("conv_states", "recurrent_states")])
    kv_heads = keys[0].shape[1] if keys else shape.kv_heads
    return replace(shape, kv_heads=kv_heads, cached=cached / shape.layers, state=state)


def _elements(nested: Any) -> int:
    """In a tensor, or in lists and dicts of tensors and None."""
    if isinstance(nested, list | dict):
        return sum(map(_elements, nested.values() if isinstance(nested, dict) else nested))
    return 0 if nested is None else nested.numel()
