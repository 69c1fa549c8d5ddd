"""The speculation cache: the next draft for each likely outcome of the round being verified."""

import torch
from torch import Tensor

from foredraft.inference.messages import Draft, Verdict, node_paths, padded
from foredraft.inference.speculator.paths import DraftPath
from foredraft.inference.speculator.runner import DraftBatch, DraftRows
from foredraft.inference.speculator.tree import DraftTrees, TreeBuilder, build_trees
from foredraft.models.common.hardware import to_device


def wave_size(device: torch.device) -> int:
    """Branches drafted as one batch: about as many as cost no more than reading the weights."""
    return 16 if device.type == "cpu" else 64


class BranchCache:
    """Filled best first, in waves, for as long as the verifier takes. A draft is the same however late it is
    finished, so timing decides how long a hit takes, and never what it holds."""

    def __init__(
        self, batch: DraftBatch, drafts: dict[int, Draft], glue: DraftRows, nodes: Tensor, tokens: Tensor
    ) -> None:
        """`drafts` are being verified, by request. `nodes` and `tokens` are their outcomes, [requests, budget]."""
        self.batch, self.drafts, self.glue, self.nodes, self.tokens = batch, drafts, glue, nodes, tokens
        self.wave = batch.settings.wave(wave_size(nodes.device))
        self.waves: list[DraftTrees] = []
        self.growing: TreeBuilder | None = None
        self.accepted = [node_paths(draft) for draft in padded(list(drafts.values()))]
        self.outcomes: list[list[list[int]]] = torch.stack([nodes, tokens], -1).tolist()
        self.places = {
            (request, *outcome): (row, rank)
            for row, (request, outcomes) in enumerate(zip(drafts, self.outcomes, strict=True))
            for rank, outcome in reversed(list(enumerate(outcomes)))  # of equal outcomes, the first counts
        }

    @property
    def full(self) -> bool:
        return len(self.waves) * self.wave >= self.nodes.shape[1]

    def step(self) -> None:
        """One pass of the drafter."""
        if self.growing:
            self.growing.step()
        else:
            ranks = slice(len(self.waves) * self.wave, (len(self.waves) + 1) * self.wave)
            paths = [self._path(row, *outcome) for row, own in enumerate(self.outcomes) for outcome in own[ranks]]
            self.growing = TreeBuilder(self.batch, self._roots(self.nodes[:, ranks], self.tokens[:, ranks]), paths)
        if self.growing.done:
            self.waves.append(self.growing.drafts())
            self.growing = None

    def place(self, verdict: Verdict) -> tuple[int, int] | None:
        """The row and rank of a verdict's outcome, if it was guessed."""
        return self.places.get((verdict.request, verdict.node, verdict.tokens[-1]))

    def drafted(self, rank: int) -> bool:
        return rank < len(self.waves) * self.wave

    def look_up(self, verdicts: list[Verdict]) -> dict[int, tuple[Draft, Tensor]]:
        """By request: the draft of each hit, and its nodes' states. The texts must not hold the verdicts yet."""
        hits, late = {}, []
        for verdict in verdicts:
            if place := self.place(verdict):
                if self.drafted(place[1]):
                    wave, root = divmod(place[1], self.wave)
                    hits[verdict.request] = self.waves[wave].get(place[0], root, len(verdict.tokens))
                else:
                    late.append((verdict, *place))
        if late:
            drafts = self._finish({row: rank for _, row, rank in late})
            hits |= {verdict.request: drafts.get(row, 0, len(verdict.tokens)) for verdict, row, _ in late}
        return hits

    def _finish(self, ranks: dict[int, int]) -> DraftTrees:
        """Drop every branch but the one that each row needs."""
        index = to_device([ranks.get(row, 0) for row in range(len(self.nodes))], self.nodes.device)
        if self.growing and all(rank // self.wave == len(self.waves) for rank in ranks.values()):
            return self.growing.narrow(index % self.wave).finish().drafts()
        nodes, tokens = (outcomes.gather(1, index[:, None]) for outcomes in (self.nodes, self.tokens))
        paths = [self._path(row, *own[ranks.get(row, 0)]) for row, own in enumerate(self.outcomes)]
        return build_trees(self.batch, self._roots(nodes, tokens), paths)

    def _path(self, row: int, node: int, bonus: int) -> DraftPath:
        anchor = self.batch.paths[row]
        return DraftPath(anchor.text, anchor.cutoffs, [*self.accepted[row][node], bonus])

    def _roots(self, nodes: Tensor, tokens: Tensor) -> DraftRows:
        return self.batch.extend(self.glue, nodes, tokens, forks=True)
