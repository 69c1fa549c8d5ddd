"""Which outcomes to draft ahead. An outcome is a node, the last one accepted, and the bonus token after it.

Every fan-out gives each outcome a score and takes the best, so the outcomes also come best first.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.inference.drafting import pick
from foredraft.inference.sampling import BLOCK, top
from foredraft.models.drafter import Profile
from foredraft.models.hardware import send

# What a token gains by having followed the last 1, 2 or 3 tokens before, beside the drafter's total of 1.
REPEAT_WEIGHTS = [0.02, 0.2, 1.0]


class Candidates(NamedTuple):
    """The tokens that may follow each node. All tensors start with [requests]."""

    logits: Tensor  # [nodes, columns]
    ids: Tensor  # [columns]
    sent: Tensor  # [tokens]: the drafted tokens' columns, -1 for a token that has none

    def with_repeats(self, repeats: Tensor, columns: Tensor, drafted: Tensor, parents: Tensor) -> "Candidates":
        """Mix in `Lookup.repeats`. A small drafter copies badly, and cannot name a token outside its vocabulary.

        Each repeat has a spare column, which it takes if the drafter's `columns` have none for its token.
        """
        (_, nodes, sizes), width = repeats.shape, self.logits.shape[-1]
        spare = torch.arange(width, width + nodes * sizes, device=repeats.device).view(nodes, sizes)
        own = columns[repeats]
        places = own.where((repeats >= 0) & (own >= 0), spare)
        added = nodes * sizes + -nodes * sizes % BLOCK
        logits = F.pad(self.logits.float(), (0, added), value=-torch.inf)
        gains = logits.logsumexp(-1, keepdim=True) + (send(REPEAT_WEIGHTS, repeats.device) * (repeats >= 0)).log()
        logits.scatter_(-1, places, logits.gather(-1, places).logaddexp(gains))
        ids = F.pad(torch.cat([self.ids, repeats.flatten(1).clamp(min=0)], dim=1), (0, added - nodes * sizes))
        repeated = pick(places, parents).where(pick(repeats, parents) == drafted[..., None], -1).amax(-1)
        return Candidates(logits, ids, self.sent.maximum(repeated))


@dataclass(frozen=True)
class Guesses:
    """The likeliest bonus tokens at each node of the drafts just sent. All tensors start with [requests]."""

    logits: Tensor  # [nodes, columns]
    tokens: Tensor  # [nodes, guesses], best first
    guessed: Tensor  # [nodes, guesses]: their logits
    drafted: Tensor  # [tokens]: each drafted token's logit at its parent
    parents: Tensor  # [tokens]
    sight: Tensor  # [nodes, tokens]: the tokens on the path to each node

    @classmethod
    def make(cls, candidates: Candidates, parents: Tensor, sight: Tensor, count: int) -> "Guesses":
        logits, sent = candidates.logits.float(), candidates.sent
        places = torch.arange(len(sent), device=sent.device)[:, None], parents, sent
        # An unknown token lands in a spare last column. A drafted token is never the bonus: it would be accepted.
        others = F.pad(logits, (0, 1), value=-torch.inf)
        drafted = others[places]
        others[places] = others.new_full((), -torch.inf)
        guessed, columns = top(others[..., :-1], min(count, logits.shape[-1]))
        return cls(logits, pick(candidates.ids, columns.flatten(1)).view_as(columns), guessed, drafted, parents, sight)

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
        return torch.arange(1.0, self.tokens.shape[-1] + 1, device=self.tokens.device)

    def best(self, scores: Tensor, budget: int) -> tuple[Tensor, Tensor]:
        """The nodes and tokens [requests, budget] of the best outcomes."""
        scores = scores.masked_fill(self.guessed == -torch.inf, -torch.inf).flatten(1)
        index = scores.sort(dim=1, descending=True, stable=True).indices[:, :budget]
        return index // self.tokens.shape[-1], self.tokens.flatten(1).gather(1, index)
