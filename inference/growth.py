"""Drafts growing from many roots at once, one depth a step."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.inference import noise
from foredraft.inference.cache import View
from foredraft.inference.drafting import Batch, Rows, pick
from foredraft.inference.messages import Draft
from foredraft.inference.sampling import argmax, top, warp


class Level(NamedTuple):
    """The candidates of one depth. Each is [requests, roots, candidates, ...]."""

    columns: Tensor
    states: Tensor  # what each takes as input: its parent's output
    probabilities: Tensor | None = None  # sampled chains only
    scores: Tensor | None = None  # trees only: the log-chance of the whole path,
    parents: Tensor | None = None  # and the parent's number among the candidates of all depths, from 1


class Growth:
    """EAGLE-2's dynamic tree: the best `width` nodes of a depth each get `width` children, and in the end the
    best nodes of all depths are kept. At width 1 that is a chain, with nothing to score."""

    def __init__(self, batch: Batch, roots: Rows) -> None:
        self.batch, self.settings, self.rows = batch, batch.settings, roots
        self.vocabulary = batch.runner.drafter.vocabulary
        self.shape = roots.state.shape[:2]
        self.levels: list[Level] = []
        self.keys = None
        if self.settings.samples_drafts:
            # Keyed by the root, so that no later round reuses noise on which a hit or a miss has depended.
            self.keys = noise.keys(batch.seeds, batch.positions(roots), noise.DRAFT)
        self.levels.append(self._links() if self.settings.width == 1 else self._children(None, None))

    @property
    def done(self) -> bool:
        return len(self.levels) == self.settings.depth

    def step(self) -> None:
        level, width = self.levels[-1], self.settings.width
        if level.scores is None:
            self.rows = self.batch.extend(self.rows, None, self.vocabulary[level.columns[..., 0]])
            self.levels.append(self._links())
            return
        scores, best = level.scores.topk(width)
        growing = level.scores.shape[-1] // width
        parents = best // width + growing * torch.arange(self.shape[1], device=best.device)[:, None]
        tokens = self.vocabulary[level.columns.gather(-1, best)]
        self.rows = self.batch.extend(self.rows, parents.flatten(1), tokens.flatten(1))
        earlier = sum(level.columns.shape[-1] for level in self.levels[:-1])
        self.levels.append(self._children(scores, best + earlier + 1))

    def finish(self) -> "Growth":
        while not self.done:
            self.step()
        return self

    def narrow(self, roots: Tensor) -> "Growth":
        """Drop all but one root of each request."""
        index = roots[:, None]
        self.rows = Rows(*(pick(part.unflatten(1, (self.shape[1], -1)), index)[:, 0] for part in self.rows))
        self.levels = [Level._make(p if p is None else pick(p, index) for p in level) for level in self.levels]
        self.keys = None if self.keys is None else pick(self.keys, index)
        self.shape = index.shape
        return self

    def _links(self) -> Level:
        state = self.rows.state[:, :, None]
        if self.keys is None:
            return Level(argmax(self.batch.foresee(self.rows))[..., None], state)
        q = warp(self.rows.logits, self.settings).softmax(-1)
        if self.settings.cache_aware < 1 and self.settings.mode == "ssd":
            # Holding back the tokens that will be guessed makes the bonus token fall among them more often.
            guessed = min(-(-int(self.settings.budget) // (self.settings.depth + 1)), q.shape[-1])
            chances, columns = q.topk(guessed)
            q = q.scatter(-1, columns, chances * max(self.settings.cache_aware, 1e-9))
            q /= q.sum(-1, keepdim=True)
        luck = noise.gumbel(noise.subkeys(self.keys, len(self.levels)), self.vocabulary)
        return Level(argmax(q.log() + luck)[..., None], state, q[:, :, None])

    def _children(self, scores: Tensor | None, numbers: Tensor | None) -> Level:
        width = self.settings.width
        chances, columns = top(self.batch.foresee(self.rows).log_softmax(-1, dtype=torch.float32), width)
        chances, columns = chances.reshape(*self.shape, -1), columns.reshape(*self.shape, -1)
        states = self.rows.state.unflatten(1, (self.shape[1], -1)).repeat_interleave(width, dim=2)
        if scores is None or numbers is None:
            return Level(columns, states, None, chances, torch.zeros_like(columns))
        paths = chances + scores.repeat_interleave(width, dim=-1)
        return Level(columns, states, None, paths, numbers.repeat_interleave(width, dim=-1))

    def prune(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
        """The arguments of `Drafts`."""
        fields = zip(*self.levels, strict=True)
        pool = Level._make(None if parts[0] is None else torch.cat(parts, dim=2) for parts in fields)
        if pool.scores is None or pool.parents is None:
            return self.vocabulary[pool.columns], None, pool.states, pool.probabilities
        # No child scores above its parent, and a stable sort breaks ties for the parent: the best nodes are a tree.
        order = pool.scores.sort(dim=-1, descending=True, stable=True).indices
        kept = order[..., : self.settings.size].sort(dim=-1).values
        parents = torch.searchsorted(F.pad(kept + 1, (1, 0)), pool.parents.gather(-1, kept))
        states = pool.states.take_along_dim(kept[..., None], dim=2)
        return self.vocabulary[pool.columns.gather(-1, kept)], parents, states, None


class Drafts:
    """Finished drafts, [requests, roots, nodes, ...]. They are fetched at once, so that a hit is only a look-up."""

    def __init__(self, tokens: Tensor, parents: Tensor | None, states: Tensor, probabilities: Tensor | None) -> None:
        self.tokens, self.parents = tokens.tolist(), None if parents is None else parents.tolist()
        self.states, self.probabilities = states, probabilities

    def get(self, request: int, root: int, depth: int) -> tuple[Draft, Tensor]:
        """A draft, and the state that each of its nodes takes."""
        tokens = self.tokens[request][root]
        parents = list(range(len(tokens))) if self.parents is None else self.parents[request][root]
        probabilities = None if self.probabilities is None else self.probabilities[request, root]
        return Draft(tokens, parents, probabilities, depth), self.states[request, root]


def grow(batch: Batch, roots: Rows) -> Drafts:
    """All depths in one go, for when the verifier is waiting."""

    def work(view: View, seeds: Tensor, *rows: Tensor) -> tuple:
        return Growth(replace(batch, view=view, seeds=seeds), Rows(*rows)).finish().prune()

    settings = batch.settings
    tail = roots.sight.shape[-1] + roots.state.shape[1] * (settings.depth - 1) * settings.width
    return Drafts(*batch.view.repeatable(repr(settings), tail, work, batch.seeds, *roots))
