"""Medusa: each head predicts one depth from the target's last state alone. No attention, and so no cache."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.models.drafter import Step, TrainableDrafter
from foredraft.models.errors import require, require_at_least
from foredraft.models.layers import Context, Stack
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source


@dataclass
class MedusaSettings(DrafterSettings):
    kind: str = "medusa"
    heads: int = 6  # sd uses K of them and ssd K + 1; deeper rows repeat the last
    bonus: bool = True  # whether ssd tells the heads its guessed bonus token. If not, it uses 2K + 1 of them

    def __post_init__(self) -> None:
        super().__post_init__()
        require_at_least(1, "drafter", heads=self.heads)
        require(self.taps is None, "drafter.taps", self.taps, "null: Medusa reads the normed last state")
        require(not self.native, "drafter.native", True, "false: only MTP has a native layer")
        for key in "norm_taps", "norm_output":
            require(getattr(self, key), f"drafter.{key}", False, "left as it is: Medusa has no such norm")


class Head(nn.Module):
    def __init__(self, hidden: int, layers: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(hidden, hidden) for _ in range(layers))
        for parameter in self.parameters():
            nn.init.zeros_(parameter)  # untrained, it repeats the target's own prediction

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = x + F.silu(layer(x))
        return x


class Medusa(TrainableDrafter):
    """The state is a queue: the outputs of the heads still to come, side by side. A row takes the first."""

    Settings = MedusaSettings
    settings: MedusaSettings

    def __init__(self, settings: DrafterSettings, source: Source, vocabulary: Tensor) -> None:
        super().__init__(settings, source, vocabulary)
        self.hidden = source.sizes.hidden
        self.blocks = nn.ModuleList(Head(self.hidden, settings.layers) for _ in range(self.settings.heads))
        self.stack = Stack(source.sizes, [], source.rope()).requires_grad_(False)
        if self.settings.bonus:
            correction = nn.Linear(self.hidden, self.settings.heads * self.hidden, bias=False)
            nn.init.zeros_(correction.weight)
            self.bonus = nn.Sequential(nn.Linear(2 * self.hidden, self.hidden), nn.SiLU(), correction)

    @staticmethod
    def choose_taps(settings: DrafterSettings, layers: int) -> tuple[int, ...]:
        return (layers + 1,)

    def read(self, taps: Tensor) -> Tensor:
        return torch.cat([block(taps) for block in self.blocks], dim=-1)

    def fork(self, tokens: Tensor, state: Tensor) -> Tensor:
        """Only ssd forks, so under sd the heads compute just what vLLM's do."""
        if not self.settings.bonus:
            return state
        token_embeds = self.stack.norm(self.embedding(tokens).to(state.dtype))
        return state + self.bonus(torch.cat([token_embeds, state[..., : self.hidden]], dim=-1))

    def forward(self, tokens: Tensor, state: Tensor, context: Context) -> Step:
        rest = torch.cat([state[..., self.hidden :], state[..., -self.hidden :]], dim=-1)
        return Step(rest, state[..., : self.hidden])


DRAFTER = Medusa
