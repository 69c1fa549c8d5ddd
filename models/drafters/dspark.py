"""DSpark: the block backbone, a Markov head that ties each draft to the token before it, and a confidence head."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from foredraft.models.block_drafter import BlockDrafter, BlockSettings
from foredraft.models.errors import require_at_least
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source


@dataclass
class DSparkSettings(BlockSettings):
    kind: str = "dspark"
    block_size: int = 7
    sample_from_anchor: bool = True
    markov_rank: int = 256
    confidence: bool = True  # whether it has a confidence head
    confidence_with_markov: bool = True  # whether that head also reads the token before

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "drafter", markov_rank=self.markov_rank)


class DSpark(BlockDrafter):
    Settings = DSparkSettings
    settings: DSparkSettings

    def __init__(self, settings: DrafterSettings, source: Source, vocabulary: Tensor) -> None:
        super().__init__(settings, source, vocabulary)
        settings, sizes = self.settings, source.sizes
        self.markov_embedding = nn.Embedding(sizes.vocabulary, settings.markov_rank)
        self.markov_head = nn.Linear(settings.markov_rank, len(vocabulary), bias=False)
        nn.init.normal_(self.markov_embedding.weight, std=0.02)
        width = sizes.hidden + settings.markov_rank * settings.confidence_with_markov
        self.confidence_head = nn.Linear(width, 1) if settings.confidence else None

    def tables(self) -> list[Tensor]:
        return [self.head.weight, self.markov_embedding.weight, self.markov_head.weight]

    def markov_bias(self, previous: Tensor) -> Tensor:
        return self.markov_head(self.markov_embedding(previous))

    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor | None:
        if self.confidence_head is None:
            return None
        if self.settings.confidence_with_markov:
            hidden = torch.cat([hidden, self.markov_embedding(previous)], dim=-1)
        return self.confidence_head(hidden)[..., 0]


DRAFTER = DSpark
