"""Which outcomes to draft ahead. An outcome is a node, the last one accepted, and the bonus token after it.

Every fan-out gives each outcome a score and takes the best, so the outcomes also come best first.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from foredraft.inference.messages import Draft, padded, tree_masks
from foredraft.inference.speculator.mixture import FLOOR, Candidate
from foredraft.models.common.hardware import to_device
from foredraft.models.drafter import Profile

NO_GUESS = Candidate(0.0, 0)


@dataclass(frozen=True)
class Guesses:
    """The likeliest bonus tokens at each node of the drafts just sent. All tensors start with [requests]."""

    tokens: Tensor  # [nodes, guesses], best first
    guessed: Tensor  # [nodes, guesses]: their log-probabilities
    drafted: Tensor  # [tokens]: each drafted token's probability at its parent
    parents: Tensor  # [tokens]
    tree_mask: Tensor  # [nodes, tokens]: the tokens on the path to each node
    real: Tensor  # [nodes]: false for padding

    @classmethod
    def make(cls, drafts: list[Draft], found: Sequence[list[Candidate]], count: int, device: torch.device) -> "Guesses":
        """`found` has the candidates after each node of the padded drafts, request after request."""
        level = padded(drafts)
        size, guesses, drafted = len(level[0].tokens), list[list[Candidate]](), list[list[float]]()
        count = min(count, max(map(len, found)))
        for row, draft in enumerate(drafts):
            nodes = [{each.token: each for each in own} for own in found[row * (size + 1) :][: len(draft.tokens) + 1]]
            # A drafted token is never the bonus: it would be accepted.
            sent = [
                nodes[parent].pop(token, NO_GUESS) for token, parent in zip(draft.tokens, draft.parents, strict=True)
            ]
            drafted.append([each.prob for each in sent] + [0.0] * (size - len(sent)))
            nodes += [{}] * (size - len(sent))
            guesses += [[*node.values(), *[NO_GUESS] * count][:count] for node in nodes]
        shape = len(drafts), size + 1, count
        return cls(
            to_device([each.token for node in guesses for each in node], device).view(shape),
            to_device([each.prob for node in guesses for each in node], device).view(shape).log(),
            to_device(drafted, device),
            to_device([draft.parents for draft in level], device),
            tree_masks(level, device)[:, :, 1:],
            to_device([[node <= len(draft.tokens) for node in range(size + 1)] for draft in drafts], device),
        )

    def ranked(self, least_acceptance: float = 0.0) -> Tensor:
        """log P(the path to the node is accepted) + log P(the token).

        A sampled token is accepted far more often than its own probability says: `least_acceptance` covers that.
        """
        own = self.drafted.clamp(FLOOR, 1 - FLOOR)
        accepted = own.clamp(min=least_acceptance)
        reached = (self.tree_mask * accepted.log()[:, None]).sum(-1)
        less_often = ((1 - accepted) / (1 - own)).log() * self.real[:, 1:]
        rejected = torch.zeros_like(reached).scatter_add_(1, self.parents, less_often)
        return self.guessed + (reached + rejected)[..., None]

    def geometric(self, profile: Profile) -> Tensor:
        """Saguaro's rule. A node ends a round with chance w = a^k (1 - a), or a^k at a leaf, and its F-th guess
        gains F^-(1+r) of that. Taking the largest gains makes F grow as w^(1/(1+r)), which is the paper's series."""
        depths = self.tree_mask.sum(-1)
        inner = torch.zeros_like(depths).scatter_(1, self.parents, 1)
        peers = ((depths[:, :, None] == depths[:, None]) & self.real[:, None]).sum(-1)
        ends = profile.acceptance**depths * (1 - profile.acceptance) ** inner / peers
        return ends.log()[..., None] - (1 + profile.power) * self._ranks().log()

    def uniform(self) -> Tensor:
        nodes = self.tree_mask.shape[1]
        order = torch.arange(nodes, device=self.parents.device)[:, None] / nodes
        return (-self._ranks() - order).expand_as(self.guessed)

    def _ranks(self) -> Tensor:
        return torch.arange(1.0, self.tokens.shape[-1] + 1, device=self.tokens.device)

    def best(self, scores: Tensor, budget: int) -> tuple[Tensor, Tensor]:
        """The nodes and tokens [requests, budget] of the best outcomes."""
        scores = scores.masked_fill(self.guessed == -torch.inf, -torch.inf).flatten(1)
        index = scores.sort(dim=1, descending=True, stable=True).indices[:, :budget]
        # Where the guesses run out the best one stands again, so that padding never hits.
        index = index.where(scores.gather(1, index) > -torch.inf, index[:, :1])
        return index // self.tokens.shape[-1], self.tokens.flatten(1).gather(1, index)
