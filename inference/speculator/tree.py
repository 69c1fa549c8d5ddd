"""Drafts growing from many roots at once, one depth a step."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.inference import noise
from foredraft.inference.messages import Draft
from foredraft.inference.runtime.kv_cache import KVView
from foredraft.inference.sampling import argmax, top, warp
from foredraft.inference.speculator.mixture import Candidate
from foredraft.inference.speculator.paths import DraftPath
from foredraft.inference.speculator.runner import DraftBatch, DraftRows, pick
from foredraft.models.common.hardware import to_device

RUNNERS_UP = 2  # at each depth of a chain, that may join it as leaves


class TreeLevel(NamedTuple):
    """The candidates of one depth. Each is [requests, roots, candidates, ...]."""

    tokens: Tensor
    states: Tensor  # their parents' outputs, which they take as input: one for each `width` of them
    probabilities: Tensor | None = None  # sampled chains only
    scores: Tensor | None = None  # trees only: the log-chance of the whole path,
    parents: Tensor | None = None  # and the parent's number among the candidates of all depths, from 1


class TreeBuilder:
    """EAGLE-2's dynamic tree: the best `width` nodes of a depth each get `width` children, and in the end the
    best nodes of all depths are kept. At width 1 that is a chain, with nothing to score.

    If drafts copy or vary in length, the host chooses each depth's tokens, and keeps a `DraftPath` for each row.
    """

    def __init__(self, batch: DraftBatch, roots: DraftRows, paths: list[DraftPath]) -> None:
        """`paths` has one for each root, request after request."""
        self.batch, self.settings, self.rows = batch, batch.settings, roots
        self.vocabulary = batch.runner.drafter.vocabulary
        self.shape = roots.state.shape[:2]
        self.levels: list[TreeLevel] = []
        self.paths = [] if self.settings.drafter_alone else list(paths)
        self.going = [True] * len(self.paths)  # chains only
        self.children: list[list[Candidate]] = []  # trees only: those of the last depth, for each path
        self.keys = None
        if self.settings.samples_drafts:
            # Keyed by the root, so that no later round reuses noise on which a hit or a miss has depended.
            self.keys = noise.keys(batch.seeds, batch.positions(roots), noise.DRAFT)
        self.levels.append(self._links() if self.settings.width == 1 else self._children(None, None))

    @property
    def done(self) -> bool:
        return len(self.levels) == self.settings.depth or (bool(self.paths) and not any(self.going))

    def step(self) -> None:
        level, width = self.levels[-1], self.settings.width
        if level.scores is None:
            self.rows = self.batch.extend(self.rows, None, level.tokens[..., 0])
            self.levels.append(self._links())
            return
        scores, best = level.scores.topk(width)
        growing = level.scores.shape[-1] // width
        parents = best // width + growing * torch.arange(self.shape[1], device=best.device)[:, None]
        tokens = level.tokens.gather(-1, best)
        if self.paths:
            rows = parents + growing * self.shape[1] * torch.arange(self.shape[0], device=best.device)[:, None, None]
            chosen = zip(rows.flatten().tolist(), (best % width).flatten().tolist(), strict=True)
            self.paths = [self.paths[row].then(self.children[row][rank]) for row, rank in chosen]
        self.rows = self.batch.extend(self.rows, parents.flatten(1), tokens.flatten(1))
        earlier = sum(level.tokens.shape[-1] for level in self.levels[:-1])
        self.levels.append(self._children(scores, best + earlier + 1))

    def finish(self) -> "TreeBuilder":
        while not self.done:
            self.step()
        return self

    def narrow(self, roots: Tensor) -> "TreeBuilder":
        """Drop all but one root of each request."""
        index = roots[:, None]
        if self.paths:
            kept = [request * self.shape[1] + root for request, root in enumerate(roots.tolist())]
            each = len(self.paths) // len(self.going)
            rows = [root * each + row for root in kept for row in range(each)]
            self.paths, self.going = [self.paths[row] for row in rows], [self.going[root] for root in kept]
            self.children = self.children and [self.children[row] for row in rows]
        self.rows = DraftRows(*(pick(part.unflatten(1, (self.shape[1], -1)), index)[:, 0] for part in self.rows))
        self.levels = [TreeLevel._make(p if p is None else pick(p, index) for p in level) for level in self.levels]
        self.keys = None if self.keys is None else pick(self.keys, index)
        self.shape = index.shape
        return self

    def _links(self) -> TreeLevel:
        state = self.rows.state[:, :, None]
        if self.keys is None and not self.paths:
            return TreeLevel(self.vocabulary[argmax(self.batch.foresee(self.rows))][..., None], state)
        if self.keys is None:
            count = 1 + RUNNERS_UP * bool(self.settings.leaf_cutoffs)
            found = self.batch.runner.candidates(self.batch.foresee(self.rows), self.paths, count)
            return TreeLevel(self._follow([each[:count] for each in found]), state)
        tokens, q = self._sample()
        if self.paths:
            chosen = self._copies_or(tokens)
            drawn = [going and not each.copied for going, each in zip(self.going, chosen, strict=True)]
            tokens, q = self._follow([[each] for each in chosen]), q * to_device(drawn, q.device).view(*self.shape, 1)
        return TreeLevel(tokens, state, q[:, :, None])

    def _copies_or(self, sampled: Tensor) -> list[Candidate]:
        """A copy takes a sample's place if it is likelier to be accepted. That must not depend on what was sampled."""
        runner = self.batch.runner
        usual = runner.profile.acceptance
        found = runner.candidates(warp(self.rows.logits, self.settings), self.paths, 1)
        return [
            best if best.copied and best.prob > usual else Candidate(max(best.prob, usual), token)
            for (best, *_), token in zip(found, sampled.flatten().tolist(), strict=True)
        ]

    def _follow(self, chosen: list[list[Candidate]]) -> Tensor:
        """Add its first token to each chain that goes on. The others' rows run along, and count for nothing."""
        profile, depth = self.batch.runner.profile, self.settings.depth
        for row, candidates in enumerate(chosen):
            if self.going[row]:
                path = self.paths[row].then(*candidates)
                # A long match needs no pass of the drafter. Under ssd it does, for the states that the glue takes.
                if path.cutoffs and self.settings.mode != "ssd" and path.in_long_match:
                    self.paths[row], self.going[row] = path.finished_by_copying(profile, depth), False
                else:
                    self.paths[row], self.going[row] = path, path.goes_on(profile, depth)
        return to_device([each[0].token for each in chosen], self.vocabulary.device).view(*self.shape, 1)

    def _sample(self) -> tuple[Tensor, Tensor]:
        """The tokens, and the distributions that they were drawn from."""
        assert self.keys is not None
        q = warp(self.rows.logits, self.settings).softmax(-1)
        if self.settings.cache_aware < 1 and self.settings.mode == "ssd":
            # Holding back the tokens that will be guessed makes the bonus token fall among them more often.
            guessed = min(-(-int(self.settings.budget) // (self.settings.depth + 1)), q.shape[-1])
            chances, columns = q.topk(guessed)
            q = q.scatter(-1, columns, chances * max(self.settings.cache_aware, 1e-9))
            q /= q.sum(-1, keepdim=True)
        gumbel_noise = noise.gumbel(noise.subkeys(self.keys, len(self.levels)), self.vocabulary)
        return self.vocabulary[argmax(q.log() + gumbel_noise)][..., None], q

    def _children(self, scores: Tensor | None, numbers: Tensor | None) -> TreeLevel:
        width, logits = self.settings.width, self.batch.foresee(self.rows)
        if self.paths:
            self.children = [found[:width] for found in self.batch.runner.candidates(logits, self.paths, width)]
            log_probs = to_device([[math.log(each.prob) for each in row] for row in self.children], logits.device)
            tokens = to_device([[each.token for each in row] for row in self.children], logits.device)
        else:
            log_probs, columns = top(logits.log_softmax(-1, dtype=torch.float32), width)
            tokens = self.vocabulary[columns]
        log_probs, tokens = log_probs.reshape(*self.shape, -1), tokens.reshape(*self.shape, -1)
        states = self.rows.state.unflatten(1, (self.shape[1], -1))
        if scores is None or numbers is None:
            return TreeLevel(tokens, states, None, log_probs, torch.zeros_like(tokens))
        totals = log_probs + scores.repeat_interleave(width, dim=-1)
        return TreeLevel(tokens, states, None, totals, numbers.repeat_interleave(width, dim=-1))

    def drafts(self) -> "DraftTrees":
        settings = self.settings
        tokens, parents, states, probabilities = self.prune()
        if not self.paths or settings.width > 1:
            return DraftTrees.fetch(tokens, parents, states, probabilities)
        trees = [path.tree(settings.leaf_cutoffs or (), settings.size) for path in self.paths]
        return DraftTrees(trees, states, probabilities, by_depth=True)

    def prune(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
        """The arguments of `DraftTrees.fetch`."""
        fields = zip(*self.levels, strict=True)
        pool = TreeLevel._make(None if parts[0] is None else torch.cat(parts, dim=2) for parts in fields)
        if pool.scores is None or pool.parents is None:
            return pool.tokens, None, pool.states, pool.probabilities
        # No child scores above its parent, and a stable sort breaks ties for the parent: the best nodes are a tree.
        order = pool.scores.sort(dim=-1, descending=True, stable=True).indices
        kept = order[..., : self.settings.size].sort(dim=-1).values
        parents = torch.searchsorted(F.pad(kept + 1, (1, 0)), pool.parents.gather(-1, kept))
        states = pool.states.take_along_dim(kept[..., None] // self.settings.width, dim=2)
        return pool.tokens.gather(-1, kept), parents, states, None


@dataclass
class DraftTrees:
    """Finished drafts. They are fetched at once, so that a hit is only a look-up."""

    trees: list[tuple[list[int], list[int]]]  # the tokens and parents from each root, request after request
    states: Tensor  # [requests, roots, nodes, width]
    probabilities: Tensor | None
    by_depth: bool = False  # `states` has a chain's depths, not its nodes: a leaf takes its sibling's

    @classmethod
    def fetch(
        cls, tokens: Tensor, parents: Tensor | None, states: Tensor, probabilities: Tensor | None
    ) -> "DraftTrees":
        rows = tokens.flatten(0, 1).tolist()
        links = [list(range(len(row))) for row in rows] if parents is None else parents.flatten(0, 1).tolist()
        return cls(list(zip(rows, links, strict=True)), states, probabilities)

    def get(self, request: int, root: int, depth: int) -> tuple[Draft, Tensor]:
        """A draft, and the state that each of its nodes takes. Nodes past the drafter's last pass have none."""
        tokens, parents = self.trees[request * self.states.shape[1] + root]
        states, probabilities = self.states[request, root, : len(tokens)], None
        has_leaves = self.by_depth and parents[-1] < len(parents) - 1
        if has_leaves and max(parents) < len(states):
            states = states[parents]
        if self.probabilities is not None:
            sampled = self.probabilities[request, root, : len(tokens)]
            probabilities = F.pad(sampled, (0, 0, 0, len(tokens) - len(sampled)))
        return Draft(tokens, parents, probabilities, depth), states


def build_trees(batch: DraftBatch, roots: DraftRows, paths: list[DraftPath]) -> DraftTrees:
    """All depths in one go, for when the verifier is waiting."""
    settings = batch.settings
    if not settings.drafter_alone:  # the host has a part in each depth, so they cannot be one CUDA graph
        return TreeBuilder(batch, roots, paths).finish().drafts()

    def work(view: KVView, seeds: Tensor, *rows: Tensor) -> tuple:
        return TreeBuilder(replace(batch, view=view, seeds=seeds), DraftRows(*rows), paths).finish().prune()

    tail = roots.tree_mask.shape[-1] + roots.state.shape[1] * (settings.depth - 1) * settings.width
    return DraftTrees.fetch(*batch.view.repeatable(repr(settings), tail, work, batch.seeds, *roots))
