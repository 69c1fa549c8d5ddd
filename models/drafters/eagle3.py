"""EAGLE-3, with the norms of EAGLE 3.1 as settings."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from foredraft.models.drafter import Step, TrainableDrafter
from foredraft.models.errors import ForedraftError, require, require_at_least
from foredraft.models.layer_settings import LayerSettings
from foredraft.models.layers import Block, Context, Norm, Sizes, Stack
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source


@dataclass
class Eagle3Settings(LayerSettings):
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
    hidden: int | None = None  # null takes the target's

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "drafter", hidden=self.hidden)
        if not self.use_aux_hidden_state:
            for key in "taps", "hidden":
                value = getattr(self, key)
                require(value is None, f"drafter.{key}", value, "null without use_aux_hidden_state")
        if self.windows is not None:
            valid = len(self.windows) == self.layers and min(self.windows) >= 0
            require(valid, "drafter.windows", self.windows, "one number a layer, each 0 or more")

    def sizes_on(self, target: Source) -> Sizes:
        return replace(super().sizes_on(target), hidden=self.hidden or target.sizes.hidden)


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
        self.stack = Stack(sizes, blocks, settings.make_rope(source))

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
