"""DeepSeek's multi-token prediction module, reused at every depth."""

import torch
from torch import Tensor, nn

from foredraft.models.drafter import Step, TrainableDrafter
from foredraft.models.errors import require
from foredraft.models.layers import Block, Context, Stack
from foredraft.models.native import native_stack
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source


class Mtp(TrainableDrafter):
    borrowed = ("embedding.weight", "head.weight")

    def __init__(self, settings: DrafterSettings, source: Source, vocabulary: Tensor) -> None:
        super().__init__(settings, source, vocabulary)
        sizes = source.sizes
        if settings.native:
            stack = native_stack(source, settings.layers)
        else:
            stack = Stack(sizes, [Block(sizes) for _ in range(settings.layers)], source.rope())
        norm = type(stack.norm)  # Qwen3-Next's adds one to its weights
        self.embedding_norm = norm(sizes.hidden, sizes.eps)
        self.state_norm = norm(sizes.hidden, sizes.eps)
        self.join = nn.Linear(2 * sizes.hidden, sizes.hidden, bias=False)
        self.stack = stack

    @staticmethod
    def choose_taps(settings: DrafterSettings, layers: int) -> tuple[int, ...]:
        choices = f"null for the normed last state, or [{layers}] for that state before its norm"
        require(settings.taps in (None, [layers]), "drafter.taps", settings.taps, choices)
        require(settings.norm_taps, "drafter.norm_taps", False, "true: MTP always norms its input")
        return (layers,) if settings.taps else (layers + 1,)

    def forward(self, tokens: Tensor, state: Tensor, context: Context) -> Step:
        token_embeds = self.embedding_norm(self.embedding(tokens).to(state.dtype))
        if self.settings.blank_first:
            token_embeds = token_embeds * (context.positions > 0)[..., None]
        joined = self.join(torch.cat([token_embeds, self.state_norm(state)], dim=-1))
        *_, output, normed = self.stack.states(joined, context)
        return Step(normed if self.settings.norm_output else output, normed)


DRAFTER = Mtp
