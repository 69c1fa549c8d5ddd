"""The speculation cache: the next draft for each likely outcome of the round being verified."""

from collections.abc import Callable

import torch
from torch import Tensor

from foredraft.inference.drafting import Batch, Rows
from foredraft.inference.growth import Growth
from foredraft.inference.messages import Draft, Verdict


def wave_size(device: torch.device) -> int:
    """Branches drafted as one batch: about as many as cost no more than reading the weights."""
    return 16 if device.type == "cpu" else 64


class SpeculationCache:
    """Filled best first, in waves, for as long as the verifier takes. A draft is the same however late it is
    finished, so timing decides how long a hit takes, and never what it holds."""

    def __init__(self, batch: Batch, requests: list[int], glue: Rows, nodes: Tensor, tokens: Tensor) -> None:
        """`nodes` and `tokens` are the outcomes, [requests, budget]."""
        self.batch, self.glue, self.nodes, self.tokens = batch, glue, nodes, tokens
        self.wave = wave_size(nodes.device)
        self.waves: list[Growth] = []
        self.places = {
            (request, *outcome): (row, rank)
            for row, (request, outcomes) in enumerate(
                zip(requests, torch.stack([nodes, tokens], -1).tolist(), strict=True)
            )
            for rank, outcome in enumerate(outcomes)
        }

    def fill(self, answered: Callable[[], bool]) -> None:
        for first in range(0, self.nodes.shape[1], self.wave):
            if answered():
                return
            ranks = slice(first, first + self.wave)
            self.waves.append(growth := self._grow(self.nodes[:, ranks], self.tokens[:, ranks]))
            while not growth.done:
                if answered():
                    return
                growth.step()
            _ = growth.grown

    def look_up(self, verdicts: list[Verdict]) -> dict[int, tuple[Draft, Tensor]]:
        """By request: the draft of each hit, and its nodes' states."""
        hits, late = {}, []
        for verdict in verdicts:
            if place := self.places.get((verdict.request, verdict.node, verdict.tokens[-1])):
                wave, root = divmod(place[1], self.wave)
                if wave < len(self.waves) and self.waves[wave].done:
                    hits[verdict.request] = self.waves[wave].draft(place[0], root, len(verdict.tokens))
                else:
                    late.append((verdict, *place))
        if late:
            growth = self._finish({row: rank for _, row, rank in late})
            hits |= {verdict.request: growth.draft(row, 0, len(verdict.tokens)) for verdict, row, _ in late}
        return hits

    def _finish(self, ranks: dict[int, int]) -> Growth:
        """Drop every branch but the one that each row needs."""
        index = torch.tensor([ranks.get(row, 0) for row in range(len(self.nodes))], device=self.nodes.device)
        if all(rank // self.wave == len(self.waves) - 1 for rank in ranks.values()):
            return self.waves[-1].narrow(index % self.wave).finish()
        return self._grow(self.nodes.gather(1, index[:, None]), self.tokens.gather(1, index[:, None])).finish()

    def _grow(self, nodes: Tensor, tokens: Tensor) -> Growth:
        return Growth(self.batch, self.batch.extend(self.glue, nodes, tokens))
