"""A line of drafted tokens on the host: what the text suggests after it, and whether going on pays."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from foredraft.inference.speculator.lookup import Lookup, Match
from foredraft.inference.speculator.mixture import COPIES, LONG_MATCH, Candidate
from foredraft.models.drafter import Profile


class Leaf(NamedTuple):
    """A token that lost to the path's own."""

    prob: float  # that it is accepted, and all before it
    parent: int
    token: int


@dataclass
class DraftPath:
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
        leaves = self.leaves + [Leaf(self.prob * each.prob, len(self.tokens), each.token) for each in runners_up]
        tokens = [*self.tokens, candidate.token]
        return DraftPath(self.text, self.cutoffs, self.before, tokens, self.prob * candidate.prob, leaves)

    def tree(self, leaf_cutoffs: Sequence[float], size: int) -> tuple[list[int], list[int]]:
        """The tokens and parents of the chain, and of the leaves that pay. Those take no pass of the drafter."""
        tokens, parents = list(self.tokens), list(range(len(self.tokens)))
        places = leaf_cutoffs[len(tokens) - 1 : size - 1]
        for leaf, cutoff in zip(sorted(self.leaves, reverse=True), places, strict=False):
            if leaf.prob < cutoff:
                break
            tokens.append(leaf.token)
            parents.append(leaf.parent)
        return tokens, parents

    def goes_on(self, profile: Profile, depth: int) -> bool:
        """Decided before the next token is drawn. Dropping a sampled token by its value would bias the answer."""
        if len(self.tokens) == depth or not self.cutoffs:
            return len(self.tokens) < depth
        expected = profile.mixture.long_match if self.in_long_match else profile.acceptance
        return self.prob * expected >= self.cutoffs[min(len(self.tokens), len(self.cutoffs)) - 1]

    def finished_by_copying(self, profile: Profile, depth: int) -> "DraftPath":
        path = self
        while path.in_long_match and path.goes_on(profile, depth):
            path = path.then(Candidate(profile.mixture.long_match, path.matches[0].token))
        return path
