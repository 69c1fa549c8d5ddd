"""Chains and trees, growing from many roots at once, one depth a step."""

import math
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.inference import noise
from foredraft.inference.sampling import argmax, top, warp_each
from foredraft.inference.speculator.mixture import Candidate
from foredraft.inference.speculator.paths import DraftPath, DraftTrees
from foredraft.models.common.hardware import to_device

if TYPE_CHECKING:
    from foredraft.inference.speculator.rows import DraftRows

RUNNERS_UP = 2  # at each depth of a chain, that may join it as leaves


def pick(tensor: Tensor, index: Tensor) -> Tensor:
    """`tensor[request, index[request, i]]`."""
    return tensor[torch.arange(len(index), device=index.device)[:, None], index]


class TreeLevel(NamedTuple):
    """The candidates of one depth. Each field is [requests, roots, candidates, ...]."""

    tokens: Tensor
    states: Tensor  # their parents' outputs, which they take as input: one for each `width` of them
    probabilities: Tensor | None = None  # sampled chains only
    scores: Tensor | None = None  # trees only: the log-probability of the whole path
    parents: Tensor | None = None  # trees only: the parent's number among the candidates of all depths, from 1


class TreeBuilder:
    """Implements `DraftJob` with EAGLE-2's dynamic tree: the best `width` nodes of a depth each get `width` children,
    and in the end the best nodes of all depths are kept. At width 1 that is a chain, with nothing to score.

    If drafts copy or vary in length, the host chooses each depth's tokens, and keeps a `DraftPath` for each row.
    """

    def __init__(self, roots: "DraftRows", paths: list[DraftPath]) -> None:
        self.rows = roots  # those of the latest depth
        self.settings = roots.settings
        self.scorer = roots.scorer
        self.vocabulary = roots.scorer.drafter.vocabulary
        self.shape = roots.state.shape[:2]  # requests, and roots of each
        self.paths = [] if self.settings.drafter_alone else list(paths)
        self.growing = [True] * len(self.paths)  # chains only
        self.children: list[list[Candidate]] = []  # trees only: those of the last depth, for each path
        self.keys = None
        if self.settings.samples_drafts:
            # Keyed by the root, so that no later round reuses noise on which a hit or a miss has depended.
            self.keys = noise.keys(roots.samplers.seeds, roots.next_positions, noise.DRAFT)
        self.levels: list[TreeLevel] = []
        self.levels.append(self._chain_level() if self.settings.width == 1 else self._tree_level(None, None))

    @property
    def done(self) -> bool:
        all_ended = bool(self.paths) and not any(self.growing)
        return all_ended or len(self.levels) == self.settings.depth

    def step(self) -> None:
        level, width = self.levels[-1], self.settings.width
        if level.scores is None:
            self.rows = self.rows.extend(None, level.tokens[..., 0])
            self.levels.append(self._chain_level())
            return
        requests, roots = self.shape
        scores, best = level.scores.topk(width)
        rows_per_root = level.scores.shape[-1] // width
        parents = best // width + rows_per_root * torch.arange(roots, device=best.device)[:, None]
        tokens = level.tokens.gather(-1, best)
        if self.paths:
            rows = parents + rows_per_root * roots * torch.arange(requests, device=best.device)[:, None, None]
            chosen = zip(rows.flatten().tolist(), (best % width).flatten().tolist(), strict=True)
            self.paths = [self.paths[row].then(self.children[row][rank]) for row, rank in chosen]
        self.rows = self.rows.extend(parents.flatten(1), tokens.flatten(1))
        earlier = sum(level.tokens.shape[-1] for level in self.levels[:-1])
        self.levels.append(self._tree_level(scores, best + earlier + 1))

    def narrow(self, roots: Tensor) -> None:
        index, count = roots[:, None], self.shape[1]
        if self.paths:
            kept = [request * count + root for request, root in enumerate(roots.tolist())]
            rows_per_root = len(self.paths) // len(self.growing)
            rows = [root * rows_per_root + row for root in kept for row in range(rows_per_root)]
            self.paths = [self.paths[row] for row in rows]
            self.growing = [self.growing[root] for root in kept]
            self.children = self.children and [self.children[row] for row in rows]
        by_root = [tensor.unflatten(1, (count, -1)) for tensor in self.rows.tensors]
        self.rows = self.rows.with_tensors(*(pick(tensor, index)[:, 0] for tensor in by_root))
        self.levels = [
            TreeLevel._make(None if field is None else pick(field, index) for field in level) for level in self.levels
        ]
        self.keys = None if self.keys is None else pick(self.keys, index)
        self.shape = index.shape

    def finish(self) -> DraftTrees:
        settings = self.settings
        tokens, parents, states, probabilities = self.finish_on_device()
        if not self.paths or settings.width > 1:
            return DraftTrees.fetch(tokens, parents, states, probabilities)
        trees = [path.tree(settings.leaf_cutoffs or (), settings.size) for path in self.paths]
        return DraftTrees(trees, states, probabilities, by_depth=True)

    def finish_on_device(self) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None]:
        """Run the steps that are left, and keep the best nodes. Returns the arguments of `DraftTrees.fetch`."""
        while not self.done:
            self.step()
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

    def _chain_level(self) -> TreeLevel:
        state = self.rows.state[:, :, None]
        if self.settings.samples_drafts:
            tokens, q = self._sample()
            if self.paths:
                tokens, q = self._replace_by_copies(tokens, q)
            return TreeLevel(tokens, state, q[:, :, None])
        if not self.paths:
            return TreeLevel(self.vocabulary[argmax(self.rows.noisy_logits())][..., None], state)
        count = 1 + RUNNERS_UP if self.settings.leaf_cutoffs else 1
        chosen = [candidates[:count] for candidates in self.rows.candidates(self.paths, count)]
        return TreeLevel(self._extend_paths(chosen), state)

    def _sample(self) -> tuple[Tensor, Tensor]:
        """The tokens, and the distributions that they were drawn from."""
        assert self.keys is not None
        settings = self.settings
        q = warp_each(self.rows.logits, self.rows.samplers.samplings).softmax(-1)
        if settings.cache_aware < 1 and settings.mode == "ssd":
            # Holding back the tokens that will be guessed makes the bonus token fall among them more often.
            guesses_per_node = math.ceil(int(settings.budget) / (settings.depth + 1))
            probs, columns = q.topk(min(guesses_per_node, q.shape[-1]))
            q = q.scatter(-1, columns, probs * max(settings.cache_aware, 1e-9))
            q /= q.sum(-1, keepdim=True)
        gumbel_noise = noise.gumbel(noise.subkeys(self.keys, len(self.levels)), self.vocabulary)
        return self.vocabulary[argmax(q.log() + gumbel_noise)][..., None], q

    def _replace_by_copies(self, sampled: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        """A copy takes a sample's place if it is likelier to be accepted, and its row of `q` becomes zero.

        That choice must not depend on what was sampled.
        """
        acceptance = self.scorer.profile.acceptance
        matches = [path.matches for path in self.paths]
        candidates = self.scorer.candidates(warp_each(self.rows.logits, self.rows.samplers.samplings), matches, 1)
        chosen = [
            best if best.copied and best.prob > acceptance else Candidate(max(best.prob, acceptance), token)
            for (best, *_), token in zip(candidates, sampled.flatten().tolist(), strict=True)
        ]
        drawn = [growing and not choice.copied for growing, choice in zip(self.growing, chosen, strict=True)]
        tokens = self._extend_paths([[choice] for choice in chosen])
        return tokens, q * to_device(drawn, q.device).view(*self.shape, 1)

    def _extend_paths(self, chosen: list[list[Candidate]]) -> Tensor:
        """Add its first candidate to each chain that is growing. The rows of the others run along as padding."""
        profile, depth = self.scorer.profile, self.settings.depth
        tokens = to_device([candidates[0].token for candidates in chosen], self.vocabulary.device).view(self.shape)
        may_stop = len(self.levels) + 1 < depth and any(path.cutoffs for path in self.paths)
        confidences = self.rows.confidences(tokens) if may_stop else None
        # A long match needs no step of the drafter, unless for the states that the glue takes.
        needs_states = self.settings.mode == "ssd" and self.rows.state.shape[-1] > 0
        for row, candidates in enumerate(chosen):
            if not self.growing[row]:
                continue
            path = self.paths[row].then(*candidates)
            if path.cutoffs and path.in_long_match and not needs_states:
                self.paths[row] = path.finished_by_copying(profile, depth)
                self.growing[row] = False
            else:
                self.paths[row] = path
                self.growing[row] = path.goes_on(profile, depth, confidences[row] if confidences else None)
        return tokens[..., None]

    def _tree_level(self, parent_scores: Tensor | None, parent_numbers: Tensor | None) -> TreeLevel:
        """The children of the latest rows. The roots have neither scores nor numbers."""
        width, device = self.settings.width, self.vocabulary.device
        if self.paths:
            self.children = [candidates[:width] for candidates in self.rows.candidates(self.paths, width)]
            log_probs = to_device([[math.log(child.prob) for child in row] for row in self.children], device)
            tokens = to_device([[child.token for child in row] for row in self.children], device)
        else:
            log_probs, columns = top(self.rows.noisy_logits().log_softmax(-1, dtype=torch.float32), width)
            tokens = self.vocabulary[columns]
        log_probs = log_probs.reshape(*self.shape, -1)
        tokens = tokens.reshape(*self.shape, -1)
        states = self.rows.state.unflatten(1, (self.shape[1], -1))
        if parent_scores is None or parent_numbers is None:
            return TreeLevel(tokens, states, None, log_probs, torch.zeros_like(tokens))
        scores = log_probs + parent_scores.repeat_interleave(width, dim=-1)
        return TreeLevel(tokens, states, None, scores, parent_numbers.repeat_interleave(width, dim=-1))
