"""A small language model as the drafter. It reads no taps, so nothing about it goes stale."""

import torch
from torch import Tensor

from foredraft.models.drafter import Drafter, Step
from foredraft.models.errors import ForedraftError
from foredraft.models.layers import Context
from foredraft.models.native import LATENT_ATTENTION, LLAMA_WITH_EXPERTS
from foredraft.models.source import Source
from foredraft.models.targets.architecture import DENSE_FAMILIES
from foredraft.models.targets.fused import FusedModel

FAMILIES = (*DENSE_FAMILIES, *LLAMA_WITH_EXPERTS, *LATENT_ATTENTION)


class LanguageModel(Drafter):
    taps = ()

    def __init__(self, model: FusedModel, target: Source) -> None:
        super().__init__()
        self.embedding, self.stack, self.head = model.embedding, model.stack, model.head
        device = self.embedding.weight.device
        # Models of one family pad one vocabulary to different sizes. Padding is never drafted.
        shared = min(self.embedding.num_embeddings, target.sizes.vocabulary)
        self.register_buffer("vocabulary", torch.arange(shared, device=device))
        self.head.weight = torch.nn.Parameter(self.head.weight[:shared], requires_grad=False)

    def forward(self, tokens: Tensor, state: Tensor, context: Context) -> Step:
        known = tokens.clamp(max=self.embedding.num_embeddings - 1)
        *_, normed = self.stack.states(self.embedding(known), context)
        return Step(state, normed)


def check_can_draft(drafter: Source, target: Source) -> None:
    """Its layers must attend through our cache. Block FP8 is widened as it is read."""
    if drafter.family not in FAMILIES or drafter.adapter or (drafter.quantisation and not drafter.fp8_block):
        raise ForedraftError(
            f"{drafter.label} cannot draft: name a trained drafter, or an unquantised model without an adapter, "
            f"of type {', '.join(FAMILIES)}"
        )
    if drafter.tokenizer.get_vocab() != target.tokenizer.get_vocab():
        raise ForedraftError(f"checkpoint={drafter.name} has another tokenizer than {target.name}")
