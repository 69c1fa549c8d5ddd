"""Which outcomes to draft ahead. An outcome is a node, the last one accepted, and the bonus token after it.

A fan-out rule gives each guessed outcome a score, and the best `decode.budget` are drafted, best first.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.inference.messages import Draft, padded, tree_masks
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.mixture import FLOOR, Candidate
from foredraft.models.common.hardware import to_device
from foredraft.models.common.plugins import bind, explaining_failure
from foredraft.models.drafter import Profile
from foredraft.models.errors import ForedraftError

NO_GUESS = Candidate(0.0, 0)


class Outcomes(NamedTuple):
    """Both are [requests, budget], best first."""

    nodes: Tensor
    tokens: Tensor


@dataclass(frozen=True)
class Guesses:
    """The likeliest bonus tokens at each node of the drafts just sent. Node 0 stands before the first drafted token."""

    tokens: Tensor  # [requests, nodes, guesses], best first
    log_probs: Tensor  # [requests, nodes, guesses]; -inf for padding
    draft_probs: Tensor  # [requests, nodes - 1]: each drafted token's probability at its parent
    parents: Tensor  # [requests, nodes - 1]
    tree_mask: Tensor  # [requests, nodes, nodes - 1]: the drafted tokens on the path to each node
    valid: Tensor  # [requests, nodes]: false for padding

    @classmethod
    def make(
        cls, drafts: list[Draft], candidates: Sequence[list[Candidate]], count: int, device: torch.device
    ) -> "Guesses":
        """`candidates` has those after each node of the padded drafts, request after request."""
        padded_drafts = padded(drafts)
        nodes = len(padded_drafts[0].tokens) + 1
        count = min(count, max(map(len, candidates)))
        guesses: list[Candidate] = []
        draft_probs = []
        for row, draft in enumerate(drafts):
            by_node = candidates[row * nodes :][: len(draft.tokens) + 1]
            by_token = [{candidate.token: candidate for candidate in node} for node in by_node]
            # A drafted token is never the bonus: it would be accepted.
            edges = zip(draft.tokens, draft.parents, strict=True)
            probs = [by_token[parent].pop(token, NO_GUESS).prob for token, parent in edges]
            padding = nodes - len(by_node)
            draft_probs.append(probs + [0.0] * padding)
            for node in by_token + [{}] * padding:
                guesses += [*node.values(), *[NO_GUESS] * count][:count]
        shape = len(drafts), nodes, count
        return cls(
            tokens=to_device([guess.token for guess in guesses], device).view(shape),
            log_probs=to_device([guess.prob for guess in guesses], device).view(shape).log(),
            draft_probs=to_device(draft_probs, device),
            parents=to_device([draft.parents for draft in padded_drafts], device),
            tree_mask=tree_masks(padded_drafts, device)[:, :, 1:],
            valid=to_device([[node <= len(draft.tokens) for node in range(nodes)] for draft in drafts], device),
        )

    def best(self, scores: Tensor, budget: int) -> Outcomes:
        if (shape := getattr(scores, "shape", None)) != self.tokens.shape or not scores.is_floating_point():
            raise ForedraftError(
                f"the fan-out rule must return a float tensor of shape {list(self.tokens.shape)} "
                f"(requests, nodes, guesses), not {type(scores).__name__} of shape {shape and list(shape)}"
            )
        scores = scores.masked_fill(self.log_probs == -torch.inf, -torch.inf).flatten(1)
        index = scores.sort(dim=1, descending=True, stable=True).indices[:, :budget]
        # Where the guesses run out the best one is repeated, so that padding never hits.
        index = index.where(scores.gather(1, index) > -torch.inf, index[:, :1])
        return Outcomes(index // self.tokens.shape[-1], self.tokens.flatten(1).gather(1, index))


FanoutRule = Callable[[Guesses, Profile, DecodeSettings], Tensor]  # gives scores [requests, nodes, guesses]


def ranked(guesses: Guesses, profile: Profile, settings: DecodeSettings) -> Tensor:
    """log P(the path to the node is accepted) + log P(the token)."""
    probs = guesses.draft_probs.clamp(FLOOR, 1 - FLOOR)
    # A sampled token is accepted far more often than its probability says, which leaves less for the other tokens.
    acceptance = probs.clamp(min=profile.acceptance if settings.samples_drafts else 0.0)
    log_reached = (guesses.tree_mask * acceptance.log()[:, None]).sum(-1)
    log_left = ((1 - acceptance) / (1 - probs)).log() * guesses.valid[:, 1:]
    correction = torch.zeros_like(log_reached).scatter_add_(1, guesses.parents, log_left)
    return guesses.log_probs + (log_reached + correction)[..., None]


def drafter(guesses: Guesses, profile: Profile, settings: DecodeSettings) -> Tensor:
    """`ranked`, among the drafter's tokens alone: see `guesses_copies`."""
    return ranked(guesses, profile, settings)


def geometric(guesses: Guesses, profile: Profile, settings: DecodeSettings) -> Tensor:
    """Saguaro's rule. A node ends a round with probability w = a^k (1 - a), or a^k at a leaf, and its F-th guess
    gains F^-(1+r) of that. Taking the largest gains makes F grow as w^(1/(1+r)), which is the paper's series."""
    depths = guesses.tree_mask.sum(-1)
    has_child = torch.zeros_like(depths).scatter_(1, guesses.parents, 1)
    same_depth = (depths[:, :, None] == depths[:, None]) & guesses.valid[:, None]
    end_probs = profile.acceptance**depths * (1 - profile.acceptance) ** has_child / same_depth.sum(-1)
    return end_probs.log()[..., None] - (1 + profile.power) * _ranks(guesses).log()


def uniform(guesses: Guesses, profile: Profile, settings: DecodeSettings) -> Tensor:
    """Every node's first guess, then every node's second, and so on."""
    nodes = guesses.tokens.shape[1]
    order = torch.arange(nodes, device=guesses.tokens.device)[:, None] / nodes
    return (-_ranks(guesses) - order).expand_as(guesses.log_probs)


def _ranks(guesses: Guesses) -> Tensor:
    return torch.arange(1.0, guesses.tokens.shape[-1] + 1, device=guesses.tokens.device)


RULES: dict[str, FanoutRule] = {"ranked": ranked, "drafter": drafter, "geometric": geometric, "uniform": uniform}


def load_rule(settings: DecodeSettings) -> FanoutRule:
    if settings.fanout_rule is None:
        return RULES[settings.fanout]
    rule = bind(settings.fanout_rule, "fanout")
    with explaining_failure(settings.fanout_rule, "fanout"):
        inspect.signature(rule).bind("guesses", "profile", "settings")
    return rule


def guesses_copies(rule: FanoutRule) -> bool:
    """Whether the rule's guesses include copies from the text. Only our baselines go without."""
    return getattr(rule, "func", rule) not in (drafter, geometric, uniform)
