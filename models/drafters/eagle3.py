"""EAGLE-3, with the norms of EAGLE 3.1 as settings."""

import torch
from torch import Tensor, nn

from foredraft.models.drafter import Step, TrainableDrafter
from foredraft.models.errors import ForedraftError, require
from foredraft.models.layers import Block, Context, Norm, Stack
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source


class Eagle3(TrainableDrafter):
    def __init__(self, settings: DrafterSettings, source: Source, vocabulary: Tensor) -> None:
        super().__init__(settings, source, vocabulary)
        sizes = source.sizes
        self.tap_norms = nn.ModuleList(
            Norm(sizes.hidden, sizes.eps) if settings.norm_taps else nn.Identity() for _ in self.taps
        )
        self.fc = nn.Linear(len(self.taps) * sizes.hidden, sizes.hidden, bias=False)
        self.embedding_norm = Norm(sizes.hidden, sizes.eps)
        blocks = [Block(sizes, beside=0 if layer else sizes.hidden) for layer in range(settings.layers)]
        self.stack = Stack(sizes, blocks, source.rope())

    @staticmethod
    def choose_taps(settings: DrafterSettings, layers: int) -> tuple[int, ...]:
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
        parts = taps.chunk(len(self.taps), dim=-1)
        return self.fc(torch.cat([norm(part) for norm, part in zip(self.tap_norms, parts, strict=True)], -1))

    def forward(self, tokens: Tensor, state: Tensor, context: Context) -> Step:
        embedded = self.embedding_norm(self.embedding(tokens).to(state.dtype))
        *_, output, normed = self.stack.states(state, context, beside=embedded)
        return Step(normed if self.settings.norm_output else output, normed)


DRAFTER = Eagle3
