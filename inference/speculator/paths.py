"""Drafts on the host: a line of tokens as it grows, and the finished trees."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from foredraft.inference.messages import Draft
from foredraft.inference.speculator.lookup import Lookup, Match
from foredraft.inference.speculator.mixture import COPIES, LONG_MATCH, Candidate
from foredraft.models.drafter import Profile


class Leaf(NamedTuple):
    """A runner-up to one of the path's tokens."""

    prob: float  # that it is accepted, and all before it
    parent: int
    token: int


@dataclass
class DraftPath:
    """The tokens drafted from one root: what the text suggests after them, and whether going on pays."""

    text: Lookup | None  # None: nothing is copied
    cutoffs: Sequence[float] | None = None  # as `decode.cutoffs`
    before: list[int] = field(default_factory=list)  # between the text and the draft: under ssd, a guessed outcome
    tokens: list[int] = field(default_factory=list)
    prob: float = 1.0  # that all of `tokens` are accepted
    leaves: list[Leaf] = field(default_factory=list)

    @cached_property
    def matches(self) -> list[Match]:
        return [] if self.text is None else self.text.matches(self.before + self.tokens, COPIES)

    @property
    def in_long_match(self) -> bool:
        return bool(self.matches) and self.matches[0].length >= LONG_MATCH

    def then(self, candidate: Candidate, *runners_up: Candidate) -> "DraftPath":
        leaves = self.leaves + [Leaf(self.prob * other.prob, len(self.tokens), other.token) for other in runners_up]
        tokens = [*self.tokens, candidate.token]
        return DraftPath(self.text, self.cutoffs, self.before, tokens, self.prob * candidate.prob, leaves)

    def tree(self, leaf_cutoffs: Sequence[float], size: int) -> tuple[list[int], list[int]]:
        """The tokens and parents of the chain, and of the leaves that pay. Those take no pass of the drafter."""
        tokens, parents = list(self.tokens), list(range(len(self.tokens)))
        cutoffs = leaf_cutoffs[len(tokens) - 1 : size - 1]
        for leaf, cutoff in zip(sorted(self.leaves, reverse=True), cutoffs, strict=False):
            if leaf.prob < cutoff:
                break
            tokens.append(leaf.token)
            parents.append(leaf.parent)
        return tokens, parents

    def goes_on(self, profile: Profile, depth: int, confidence: float | None = None) -> bool:
        """Decided before the next token is drawn. Dropping a sampled token by its value would bias the answer.

        `confidence` is the drafter's own estimate that the next token is accepted, if it has one.
        """
        if len(self.tokens) == depth or not self.cutoffs:
            return len(self.tokens) < depth
        expected = profile.acceptance if confidence is None else confidence
        if self.in_long_match:
            expected = profile.mixture.long_match
        return self.prob * expected >= self.cutoffs[min(len(self.tokens), len(self.cutoffs)) - 1]

    def finished_by_copying(self, profile: Profile, depth: int) -> "DraftPath":
        path = self
        while path.in_long_match and path.goes_on(profile, depth):
            path = path.then(Candidate(profile.mixture.long_match, path.matches[0].token))
        return path


@dataclass
class DraftTrees:
    """Finished drafts, one for each root. They are fetched at once, so that a hit is only a look-up."""

    trees: list[tuple[list[int], list[int]]]  # tokens and parents, request after request
    states: Tensor  # [requests, roots, nodes, width]: what the glue needs to run the nodes again. `width` may be 0
    probabilities: Tensor | None  # [requests, roots, nodes, draft vocabulary], if sampled
    by_depth: bool = False  # `states` has a chain's depths, not its nodes: a leaf takes its sibling's

    @classmethod
    def fetch(
        cls, tokens: Tensor, parents: Tensor | None, states: Tensor, probabilities: Tensor | None
    ) -> "DraftTrees":
        """`tokens` and `parents` are [requests, roots, nodes]. Chains need no parents."""
        token_lists = tokens.flatten(0, 1).tolist()
        if parents is None:
            parent_lists = [list(range(len(chain))) for chain in token_lists]
        else:
            parent_lists = parents.flatten(0, 1).tolist()
        return cls(list(zip(token_lists, parent_lists, strict=True)), states, probabilities)

    def get(self, request: int, root: int, depth: int) -> tuple[Draft, Tensor]:
        """A draft, and its nodes' states. Nodes past the drafter's last pass have none."""
        tokens, parents = self.trees[request * self.states.shape[1] + root]
        states = self.states[request, root, : len(tokens)]
        has_leaves = self.by_depth and parents[-1] < len(parents) - 1
        if has_leaves and max(parents) < len(states):
            states = states[parents]
        probabilities = None
        if self.probabilities is not None:
            sampled = self.probabilities[request, root, : len(tokens)]
            probabilities = F.pad(sampled, (0, 0, 0, len(tokens) - len(sampled)))
        return Draft(tokens, parents, probabilities, depth), states
