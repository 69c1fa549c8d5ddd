"""EAGLE-3, with the norms of EAGLE 3.1 as settings."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.models.drafter import Step, TrainableDrafter
from foredraft.models.errors import ForedraftError, require, require_at_least
from foredraft.models.layers import Block, Context, Norm, Sizes, Stack
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source

SIZES = ("hidden", "mlp", "heads", "kv_heads", "head_dim", "eps")
ROPES = ("default", "dynamic", "linear", "llama3", "yarn")


@dataclass
class Eagle3Settings(DrafterSettings):
    norm_before_fc: bool = False  # one norm over the joined taps
    norm_before_residual: bool = False  # the first layer adds to the normed state
    token_residual: bool = False  # the embedding also joins the residual stream, as in MTP; no other runtime has it
    qk_norm: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    fc_bias: bool = False
    use_aux_hidden_state: bool = True  # if not, it reads the normed last state as it is, and has no `fc`
    windows: list[int] | None = None  # how far back each layer looks; 0 is no limit
    own_embedding: bool = False  # frozen like the target's, but stored; only an imported one differs
    # Null takes the target's.
    rope: Any = None  # transformers' rope_parameters; Hydra cannot override a null that is typed as a dict
    hidden: int | None = None
    mlp: int | None = None
    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    eps: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.native, "drafter.native", True, "false: only MTP has a native layer")
        require_at_least(1, "drafter", **{size: getattr(self, size) for size in SIZES if size != "eps"})
        require_at_least(0, "drafter", eps=self.eps)
        if not self.use_aux_hidden_state:
            for key in "taps", "hidden":
                value = getattr(self, key)
                require(value is None, f"drafter.{key}", value, "null without use_aux_hidden_state")
        if self.windows is not None:
            valid = len(self.windows) == self.layers and min(self.windows) >= 0
            require(valid, "drafter.windows", self.windows, "one number a layer, each 0 or more")
        if self.rope is not None:
            valid = isinstance(self.rope, dict) and "rope_theta" in self.rope and self.rope.get("rope_type") in ROPES
            require(valid, "drafter.rope", self.rope, f"a rope_theta and a rope_type among {', '.join(ROPES)}")

    def sizes_on(self, target: Source) -> Sizes:
        overrides = {size: getattr(self, size) for size in SIZES if getattr(self, size) is not None}
        sizes = replace(target.sizes, **overrides)
        require(sizes.heads % sizes.kv_heads == 0, "drafter.heads", sizes.heads, f"a multiple of {sizes.kv_heads}")
        return sizes

    def rope_on(self, target: Source) -> dict[str, Any]:
        return dict(self.rope or target.rope_parameters)


class Eagle3(TrainableDrafter):
    Settings = Eagle3Settings
    settings: Eagle3Settings

    def __init__(self, settings: DrafterSettings, source: Source, vocabulary: Tensor) -> None:
        super().__init__(settings, source, vocabulary)
        settings, tap_width = self.settings, source.sizes.hidden
        sizes = settings.sizes_on(source)

        def norm(present: bool, width: int) -> nn.Module:
            return Norm(width, sizes.eps) if present else nn.Identity()

        if settings.own_embedding:
            self.borrowed = ()
        if sizes.hidden != tap_width:  # the target's embedding and head do not fit
            self.embedding = nn.Embedding(sizes.vocabulary, sizes.hidden).requires_grad_(False)
            self.head = nn.Linear(sizes.hidden, len(vocabulary), bias=False)
        tapped, joined_width = settings.use_aux_hidden_state, len(self.taps) * tap_width
        self.joined_norm = norm(tapped and settings.norm_before_fc, joined_width)
        self.tap_norms = nn.ModuleList(norm(tapped and settings.norm_taps, tap_width) for _ in self.taps)
        self.fc = nn.Linear(joined_width, sizes.hidden, bias=settings.fc_bias) if tapped else nn.Identity()
        self.embedding_norm = Norm(sizes.hidden, sizes.eps)
        self.token_skip = nn.Linear(sizes.hidden, sizes.hidden, bias=False) if settings.token_residual else None
        blocks = [_block(settings, sizes, layer) for layer in range(settings.layers)]
        # The first layer's norm stands either before the residual branches off, or after.
        self.state_norm = norm(settings.norm_before_residual, sizes.hidden)
        blocks[0].add_module("attention_norm", norm(not settings.norm_before_residual, sizes.hidden))
        try:
            self.stack = Stack(sizes, blocks, source.rope(settings.rope, settings.head_dim))
        except KeyError as key:
            raise ForedraftError(f"drafter.rope={settings.rope} lacks {key}") from key

    @staticmethod
    def choose_taps(settings: DrafterSettings, layers: int) -> tuple[int, ...]:
        if not getattr(settings, "use_aux_hidden_state", True):
            return (layers + 1,)
        if settings.taps is not None:
            require(settings.taps[-1] <= layers, "drafter.taps", settings.taps, f"at most {layers} each")
            return tuple(settings.taps)
        taps = (2, layers // 2, layers - 3)
        if not taps[0] < taps[1] < taps[2]:
            raise ForedraftError(
                f"a target of {layers} layers is too shallow for the default taps {list(taps)}: "
                f"set drafter.taps to distinct numbers from 0 to {layers}"
            )
        return taps

    def read(self, taps: Tensor) -> Tensor:
        parts = self.joined_norm(taps).chunk(len(self.taps), dim=-1)
        normed = [norm(part) for norm, part in zip(self.tap_norms, parts, strict=True)]
        return self.fc(torch.cat(normed, dim=-1))

    def forward(self, tokens: Tensor, state: Tensor, context: Context) -> Step:
        token_embeds = self.embedding_norm(self.embedding(tokens).to(state.dtype))
        state = self.state_norm(state)
        if self.token_skip is not None:
            state = state + self.token_skip(token_embeds)
        *_, output, normed = self.stack.states(state, context, token_embeds=token_embeds)
        return Step(normed if self.settings.norm_output else output, normed)


def _block(settings: Eagle3Settings, sizes: Sizes, layer: int) -> Block:
    """The first layer's attention also reads the token's embedding."""
    window = settings.windows[layer] if settings.windows else None
    block = Block(sizes, sizes.hidden if layer == 0 else 0, window or None)
    if settings.qk_norm:
        block.q_norm, block.k_norm = Norm(sizes.head_dim, sizes.eps), Norm(sizes.head_dim, sizes.eps)
    biased: list[Any] = [block.qkv, block.out] if settings.attention_bias else []
    biased += [block.mlp.gate_up, block.mlp.down] if settings.mlp_bias else []
    for projection in biased:
        projection.bias = nn.Parameter(torch.zeros(projection.out_features))
    return block


DRAFTER = Eagle3
