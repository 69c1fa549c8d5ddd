"""Which outcomes to draft ahead. An outcome is a node, the last one accepted, and the bonus token after it.

Every fan-out gives each outcome a score and takes the best, so the outcomes also come best first.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.inference.sampling import top
from foredraft.models.drafter import Profile


@dataclass(frozen=True)
class Guesses:
    """The likeliest bonus tokens at each node of the drafts just sent. All tensors start with [requests]."""

    logits: Tensor  # [nodes, draft vocabulary]
    columns: Tensor  # [nodes, guesses], best first
    guessed: Tensor  # [nodes, guesses]: their logits
    drafted: Tensor  # [tokens]: each drafted token's logit at its parent
    parents: Tensor  # [tokens]
    sight: Tensor  # [nodes, tokens]: the tokens on the path to each node

    @classmethod
    def make(cls, logits: Tensor, sent: Tensor, parents: Tensor, sight: Tensor, count: int) -> "Guesses":
        """`sent` holds the drafted tokens' columns, -1 for a token that the drafter does not know."""
        logits = logits.float()
        places = torch.arange(len(sent), device=sent.device)[:, None], parents, sent
        # An unknown token lands in a spare last column. A drafted token is never the bonus: it would be accepted.
        others = torch.nn.functional.pad(logits, (0, 1), value=-torch.inf)
        drafted = others[places]
        others[places] = others.new_full((), -torch.inf)
        guessed, columns = top(others[..., :-1], min(count, logits.shape[-1]))
        return cls(logits, columns, guessed, drafted, parents, sight)

    def ranked(self, temperature: float, least_acceptance: float = 0.0) -> Tensor:
        """log P(the path to the node is accepted) + log P(the token), by the drafter's own probabilities.

        A sampled token is accepted far more often than its own probability says: `least_acceptance` covers that.
        """
        totals = (self.logits / temperature).logsumexp(-1)
        own = (self.drafted / temperature - totals.gather(1, self.parents)).exp().clamp(1e-4, 1 - 1e-4)
        accepted = own.clamp(min=least_acceptance)
        reached = (self.sight * accepted.log()[:, None]).sum(-1)
        rejected = torch.zeros_like(totals).scatter_add_(1, self.parents, ((1 - accepted) / (1 - own)).log())
        return self.guessed / temperature + (reached + rejected - totals)[..., None]

    def geometric(self, profile: Profile) -> Tensor:
        """Saguaro's rule. A node ends a round with chance w = a^k (1 - a), or a^k at a leaf, and its F-th guess
        gains F^-(1+r) of that. Taking the largest gains makes F grow as w^(1/(1+r)), which is the paper's series."""
        depths = self.sight.sum(-1)
        inner = torch.zeros_like(depths).scatter_(1, self.parents, 1)
        peers = (depths[:, :, None] == depths[:, None]).sum(-1)
        ends = profile.acceptance**depths * (1 - profile.acceptance) ** inner / peers
        return ends.log()[..., None] - (1 + profile.power) * self._ranks().log()

    def uniform(self) -> Tensor:
        nodes = self.sight.shape[1]
        order = torch.arange(nodes, device=self.parents.device)[:, None] / nodes
        return (-self._ranks() - order).expand_as(self.guessed)

    def _ranks(self) -> Tensor:
        return torch.arange(1.0, self.columns.shape[-1] + 1, device=self.columns.device)

    def best(self, scores: Tensor, budget: int) -> tuple[Tensor, Tensor]:
        """The nodes and columns [requests, budget] of the best outcomes."""
        scores = scores.masked_fill(self.guessed == -torch.inf, -torch.inf).flatten(1)
        index = scores.sort(dim=1, descending=True, stable=True).indices[:, :budget]
        return index // self.columns.shape[-1], self.columns.flatten(1).gather(1, index)
