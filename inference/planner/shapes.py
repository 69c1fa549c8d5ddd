"""A model's sizes, as far as they decide the time of a pass."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

from foredraft.models.errors import require, require_choice
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source

EAGLE3_SIZES = ("hidden", "mlp", "heads", "kv_heads", "head_dim")  # that EAGLE-3 may set apart from its target's


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    hidden: int
    mlp: int  # of one expert, if there are several
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    experts: int = 1
    active: int = 1  # experts that a token goes through
    shared: int = 0  # the width of the experts that all tokens go through
    latent: int = 0  # parameters of a layer's latent attention (MLA), if it has that
    expanded: int = 0  # under MLA, the width of a head's keys, which a native drafter's layer caches
    plain: "Shape | None" = None  # the config's sizes as a Llama's, which a drafter's layer has unless it is native
    taps: int = 0  # how many a drafter reads
    joining: int = 0  # a drafter's parameters that combine a token's embedding with a hidden state
    reading: int = 0  # a drafter's parameters that project its taps

    @property
    def head_params(self) -> int:
        return self.vocabulary * self.hidden

    def body_params(self, experts: float) -> float:
        """Between embedding and head, with this many experts in each layer."""
        attention = self.latent or 2 * self.hidden * (self.heads + self.kv_heads) * self.head_dim
        return self.layers * (attention + 3 * self.hidden * (self.mlp * experts + self.shared)) + self.joining

    def experts_used(self, tokens: float) -> float:
        """The expected number of distinct experts, if each token is routed at random."""
        return self.experts * (1 - (1 - self.active / self.experts) ** tokens)

    @property
    def params(self) -> float:
        """All that is stored, with an embedding as large as the head."""
        return self.body_params(self.experts) + self.reading + 2 * self.head_params

    @property
    def kv_per_token(self) -> int:
        """The elements that a token adds to the KV cache."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    def drafter(self, settings: DrafterSettings) -> "Shape":
        """The drafter that `settings` would build for this target."""
        require_choice("drafter.kind", settings.kind, "eagle3", "medusa", "mtp")
        vocabulary = min(settings.vocabulary or self.vocabulary, self.vocabulary)
        name = f"{settings.kind}, {settings.layers} layer{'s' * (settings.layers > 1)}, {vocabulary} tokens"
        body = self if settings.native else self.plain or replace(self, mlp=self.mlp * self.active, experts=1, active=1)
        body = replace(body, name=name, layers=settings.layers, vocabulary=vocabulary, taps=1, plain=None)
        if settings.kind == "medusa":
            return replace(body, layers=0, reading=vars(settings)["heads"] * settings.layers * self.hidden**2)
        if settings.kind == "mtp":
            body = replace(body, kv_heads=self.heads, head_dim=self.expanded) if body.latent else body
            return replace(body, joining=2 * self.hidden**2)
        body = replace(body, **{name: size for name in EAGLE3_SIZES if (size := vars(settings).get(name))})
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
    config, sizes = source.config, source.sizes
    widths = sizes.hidden, sizes.mlp, sizes.heads, sizes.kv_heads, sizes.head_dim, sizes.vocabulary
    require(min(source.layers, *widths) >= 1, key, name, "a model whose sizes are all at least 1")
    plain, raw = Shape(name, source.layers, *widths), config.to_dict()
    shape = replace(plain, plain=plain)
    if experts := raw.get("n_routed_experts") or raw.get("num_local_experts") or raw.get("num_experts"):
        mlp = raw.get("moe_intermediate_size", sizes.mlp)
        shared = raw.get("shared_expert_intermediate_size") or mlp * raw.get("n_shared_experts", 0)
        shape = replace(shape, mlp=mlp, experts=experts, active=config.num_experts_per_tok, shared=shared)
    if rank := raw.get("kv_lora_rank"):
        kv_width, q_width = rank + config.qk_rope_head_dim, sizes.heads * config.qk_head_dim
        q_proj = config.q_lora_rank * (sizes.hidden + q_width) if config.q_lora_rank else sizes.hidden * q_width
        kv_up_and_out = sizes.heads * (rank * config.qk_nope_head_dim + (rank + sizes.hidden) * config.v_head_dim)
        latent = q_proj + sizes.hidden * kv_width + kv_up_and_out
        shape = replace(shape, kv_heads=1, head_dim=kv_width, latent=latent, expanded=config.qk_head_dim)
    return shape
