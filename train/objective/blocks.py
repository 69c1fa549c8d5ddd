"""The training forward of a block drafter: blocks start at sampled anchors."""

import math
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.data.packing import Packed
from foredraft.inference.speedups.fused_backward import fused_backward
from foredraft.models.block_drafter import BlockDrafter
from foredraft.models.drafters.dspark import DSpark
from foredraft.train.objective.block_attention import Backbone, Groups
from foredraft.train.objective.chain_attention import pad_chains
from foredraft.train.objective.depth_weights import Objective, make_objective, soft_reach, sync
from foredraft.train.objective.interface import BatchSums
from foredraft.train.objective.loss import Distillation, EarlyGradients
from foredraft.train.objective.loss_functions import make_loss
from foredraft.train.settings import ObjectiveSettings

DSPARK_L1 = 0.9  # the published share of L1 in its loss
GUESS_WEIGHT = 0.5  # of a row from which ssd only guesses the bonus token


class BlockTraining(Distillation):
    """The `TrainingModel` of block drafters. `models/block_drafter.py` describes the layouts.

    Every objective trains the fresh block at each sampled anchor. `ssd` then plays the round on: the drafts that the
    target accepts become a spine, and a blind block and a guessed block start at the bonus token after it.

    Blocks do not depend on each other, so they run in parts, and each part's backward pass follows at once. Only one
    part's activations are ever held, and nothing is computed twice.
    """

    drafter: BlockDrafter

    def __init__(
        self,
        drafter: BlockDrafter,
        settings: ObjectiveSettings,
        k: int,
        teacher_head: Tensor,
        frequent: Tensor | None = None,
    ) -> None:
        published_l1 = DSPARK_L1 if isinstance(drafter, DSpark) else 0.0
        loss = make_loss(settings.loss, published_l1 if settings.l1 is None else settings.l1)
        super().__init__(drafter, teacher_head, frequent, loss)
        self.settings, self.k = settings, min(k, drafter.settings.drafts)
        self.objective = block_objective(settings, k, drafter.settings.drafts)

    def forward(self, packed: Packed) -> BatchSums:
        dtype, block_size = self.teacher_head.dtype, self.drafter.settings.block_size
        anchors, counts = sample_anchors(packed, self.settings.anchors, self.settings.chain_stride)
        gradients = EarlyGradients()
        scorer = _Scorer(self, packed, gradients)
        with torch.autocast(anchors.device.type, dtype, enabled=dtype != torch.float32), fused_backward(self.drafter):
            backbone = Backbone(self.drafter, packed, gradients)
            parts = _parts(packed, len(anchors) * block_size, anchors, counts)
            accepted = torch.cat([self._fresh(backbone, scorer, *part) for part in parts])
            if self.settings.name == "ssd":
                lengths = accepted[:, : self.k].cumprod(dim=1).sum(dim=1).long()
                rows = int(lengths.sum()) + len(anchors) * (1 + 2 * block_size)
                for part in _parts(packed, rows, anchors, counts, lengths):
                    self._stale(backbone, scorer, *part)
        loss = scorer.total() + gradients.attach()
        return BatchSums(loss, (accepted[:, 0] * counts).sum(), counts.new_tensor(backbone.passes))

    def _fresh(self, backbone: Backbone, scorer: "_Scorer", anchors: Tensor, counts: Tensor) -> Tensor:
        hidden = backbone.run(fresh_groups(self.drafter, scorer.packed, anchors))
        accepted = scorer.add_block(hidden, anchors, counts)
        scorer.backward()
        return accepted

    def _stale(self, backbone: Backbone, scorer: "_Scorer", anchors: Tensor, counts: Tensor, accepted: Tensor) -> None:
        """`accepted` is the number of each fresh block's drafts that the target accepts."""
        packed, settings = scorer.packed, self.drafter.settings
        groups = stale_groups(self.drafter, packed, anchors, accepted, self.k)
        spine, blind, guessed = backbone.run(groups).split([self.k + 1, settings.block_size, settings.block_size], 1)
        room = packed.room[anchors]
        if settings.sample_from_anchor:
            depths = torch.arange(self.k + 1, device=anchors.device)
            weights = GUESS_WEIGHT * counts[:, None] * (depths <= accepted.minimum(room)[:, None])
            scorer.add_rows(spine.flatten(0, 1), _ahead(packed, anchors[:, None], depths).flatten(), weights.flatten())
        else:  # this mask stands on the bonus token, and so predicts it
            weights = GUESS_WEIGHT * counts * (accepted <= room)
            scorer.add_rows(blind[:, 0], _ahead(packed, anchors, accepted), weights)
        starts, counts = _ahead(packed, anchors, accepted + 1), counts * (accepted < room)
        scorer.add_block(torch.cat([blind, guessed]), starts.repeat(2), counts.repeat(2))
        scorer.backward()


def _parts(packed: Packed, rows: int, *by_anchor: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Equal parts of anchors that take `rows` in all. None has many more rows than the batch has tokens."""
    parts = min(math.ceil(rows / len(packed.tokens)), len(by_anchor[0]))
    return zip(*(tensor.tensor_split(parts) for tensor in by_anchor), strict=True)


def block_objective(settings: ObjectiveSettings, k: int, drafts: int) -> Objective:
    """The weights of one block's rows. `sync` and `ssd` train all of them, whatever K is."""
    if settings.name == "ssd":
        return partial(soft_reach, decay=settings.decay)
    if settings.name == "sync":
        return partial(sync, steps=drafts, decay=settings.decay)
    return make_objective(settings, k)


def sample_anchors(packed: Packed, most: int, stride: int) -> tuple[Tensor, Tensor]:
    """Of each sample one anchor in `stride` and at most `most`, evenly spaced from a random start.

    Also returns how many anchors each counts for.
    """
    generator = torch.Generator().manual_seed(packed.seed)
    sample_ends = torch.tensor(packed.lengths).cumsum(0)
    anchors, counts = [], []
    for own in packed.anchors.cpu().tensor_split(torch.searchsorted(packed.anchors.cpu(), sample_ends[:-1])):
        if taken := min(most, math.ceil(len(own) / stride)):
            start = torch.randint(len(own), (), generator=generator)
            anchors.append(own[(torch.arange(taken) * len(own) + start) // taken])
            counts.append(torch.full((taken,), len(own) / taken))
    return torch.cat(anchors).to(packed.anchors), torch.cat(counts).to(packed.anchors.device)


def fresh_groups(drafter: BlockDrafter, packed: Packed, anchors: Tensor) -> Groups:
    tokens = drafter.block_tokens(packed.tokens[anchors])
    size, present = tokens.shape[1], torch.ones_like(tokens, dtype=torch.bool)
    offsets = torch.arange(size, device=tokens.device).expand_as(tokens)
    return Groups(anchors, tokens, offsets, present, present.new_ones(size, size))


def stale_groups(drafter: BlockDrafter, packed: Packed, anchors: Tensor, accepted: Tensor, k: int) -> Groups:
    """K + 1 places for the spine, of which `accepted` + 1 are taken. Then the blind block, and the guessed one."""
    size, device = drafter.settings.block_size, anchors.device
    spine_offsets = torch.arange(k + 1, device=device).expand(len(anchors), -1)
    spine = packed.tokens[_ahead(packed, anchors[:, None], spine_offsets)]
    block_offsets = accepted[:, None] + 1 + torch.arange(size, device=device)
    guessed = drafter.block_tokens(packed.tokens[_ahead(packed, anchors, accepted + 1)])
    blind = torch.full_like(guessed, drafter.mask_token)

    block = torch.ones(size, size, dtype=torch.bool, device=device)
    visible = torch.block_diag(block.new_ones(k + 1, k + 1).tril(), block, block)
    visible[k + 1 :, : k + 1] = True
    return Groups(
        anchors,
        tokens=torch.cat([spine, blind, guessed], dim=1),
        offsets=torch.cat([spine_offsets, block_offsets, block_offsets], dim=1),
        present=F.pad(spine_offsets <= accepted[:, None], (0, 2 * size), value=True),
        visible=visible,
    )


def _ahead(packed: Packed, rows: Tensor, distance: Tensor | int) -> Tensor:
    """The rows that far on, but no further than their sample's last."""
    return rows + packed.room[rows].minimum(torch.as_tensor(distance, device=rows.device))


class _Scorer:
    """Sums the losses of one batch. The Markov head is teacher-forced: it reads the answer's token."""

    def __init__(self, model: BlockTraining, packed: Packed, gradients: EarlyGradients) -> None:
        self.packed, self.drafter, self.objective = packed, model.drafter, model.objective
        self.published = model.settings.name == "sync"
        self.labels = model.columns[packed.labels]
        self.markov_embeds: Tensor | None = None
        self.confidence_head: list[Tensor] = []  # its weight and bias
        markov_head = []
        if isinstance(drafter := model.drafter, DSpark):
            # Looked up once, since each lookup makes a gradient as large as the table.
            self.markov_embeds = gradients.stand_in(drafter.markov_embedding(packed.tokens))
            markov_head = [drafter.markov_head.weight]
            if drafter.confidence_head:
                self.confidence_head = [gradients.stand_in(tensor) for tensor in drafter.confidence_head.parameters()]
        self.loss = model.head_loss(packed, self.labels, *markov_head)
        self.confidence_loss = torch.zeros((), device=packed.tokens.device)

    def add_block(self, hidden: Tensor, starts: Tensor, counts: Tensor) -> Tensor:
        """Blocks [blocks, block_size, hidden] whose bonus tokens are those of the rows `starts`.

        Returns where their drafts are the target's, [blocks, drafts].
        """
        accepted = counts.new_ones(len(starts), 0)
        for depth, states in enumerate(self.drafter.drafts(hidden).unbind(1)):
            weights = self.objective(accepted) * counts * (depth <= self.packed.room[starts])
            agrees = self.add_rows(states, _ahead(self.packed, starts, depth), weights, drafted=True)
            accepted = torch.cat([accepted, agrees[:, None]], dim=1)
        return accepted

    def add_rows(self, hidden: Tensor, rows: Tensor, weights: Tensor, drafted: bool = False) -> Tensor:
        """`hidden` predicts the labels of `rows`. Returns where it does so best; a row of no weight never does."""
        agrees = torch.zeros_like(weights, dtype=torch.bool)
        living = weights.nonzero()[:, 0]
        if len(living) == 0:
            return agrees
        living, weights = pad_chains(living, weights[living])
        hidden, rows = hidden.index_select(0, living), rows[living]
        if self.markov_embeds is not None:
            hidden = torch.cat([hidden, self.markov_embeds.index_select(0, rows)], dim=-1)
        draftable = self.labels[rows] >= 0  # a token outside the draft vocabulary is a sure rejection
        best, overlap = self.loss.add(hidden, torch.searchsorted(self.packed.anchors, rows), weights * draftable)
        if drafted and self.confidence_head:
            # As published it learns the acceptance at temperature 1. Otherwise it learns the greedy one.
            acceptance = (overlap if self.published else best.float()) * draftable
            weight, bias = self.confidence_head
            log_odds = F.linear(hidden[:, : weight.shape[1]], weight, bias)[:, 0].float()
            losses = F.binary_cross_entropy_with_logits(log_odds, acceptance, reduction="none")
            self.confidence_loss = self.confidence_loss + (losses * weights).sum()
        return agrees.index_put_((living,), best & draftable)

    def backward(self) -> None:
        """Of the rows added since the last call."""
        loss = self.loss.take_surrogate() + self.confidence_loss
        self.confidence_loss = self.confidence_loss.detach()
        if loss.requires_grad:
            with torch.autocast(loss.device.type, enabled=False):
                loss.backward()

    def total(self) -> Tensor:
        return self.loss.total() + self.confidence_loss
