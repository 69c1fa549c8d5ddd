"""The speculation cache: the next draft for each likely outcome of the round being verified."""

import torch
from torch import Tensor

from foredraft.inference.messages import Draft, Verdict, node_paths, padded
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.batch import DraftBatch
from foredraft.inference.speculator.fanout import Outcomes
from foredraft.inference.speculator.paths import DraftPath, DraftTrees
from foredraft.inference.speculator.runner import DraftJob, DraftRunner
from foredraft.models.common.hardware import to_device


def wave_size(device: torch.device) -> int:
    """A request's rows in a pass over branches: about as many as cost no more than reading the weights."""
    return 16 if device.type == "cpu" else 64


def branches_in_wave(settings: DecodeSettings, rows: int, branch_rows: int) -> int:
    """Those that are drafted as one batch of about `rows` rows."""
    return settings.wave(max(rows // branch_rows, 1))


def roots_at_once(settings: DecodeSettings, runner: DraftRunner) -> int:
    """How many drafts grow together for one request."""
    if settings.mode != "ssd":
        return 1
    return min(int(settings.budget), branches_in_wave(settings, wave_size(runner.cache.device), runner.branch_rows))


class BranchCache:
    """Filled for as long as the verifier takes: the drafter's fallback if it has one, then branches in waves, best
    first. A draft is the same however late it is finished, so timing decides how long it takes, never what it holds."""

    def __init__(self, batch: DraftBatch, outcomes: Outcomes) -> None:
        self.glue, self.fallback = batch.glue, batch.glue.fallback
        self.rows = {request: row for row, request in enumerate(batch.ids)}
        self.anchor_paths = batch.paths
        self.node_paths = [node_paths(draft) for draft in padded([request.draft for request in batch.requests])]
        self.nodes, self.tokens = outcomes
        self.outcomes: list[list[list[int]]] = torch.stack(outcomes, -1).tolist()  # [row][rank]: node and token
        self.index: dict[tuple[int, int, int], tuple[int, int]] = {}
        for row, request in enumerate(batch.ids):
            for rank, (node, token) in enumerate(self.outcomes[row]):
                self.index.setdefault((request, node, token), (row, rank))
        self.wave = roots_at_once(batch.settings, batch.runner)
        self.waves: list[DraftTrees] = []
        self.job: DraftJob | None = None  # the wave under way

    @property
    def drafted(self) -> int:
        """The ranks below this have their branches."""
        return len(self.waves) * self.wave

    @property
    def full(self) -> bool:
        return self.drafted >= self.nodes.shape[1]

    def step(self) -> None:
        """One step of the drafter."""
        if self.fallback and not self.fallback.ready:
            self.fallback.prepare()
            return
        if self.job:
            self.job.step()
        else:
            ranks = slice(self.drafted, self.drafted + self.wave)
            paths = [self._path(row, *outcome) for row, ranked in enumerate(self.outcomes) for outcome in ranked[ranks]]
            self.job = self.glue.fork(self.nodes[:, ranks], self.tokens[:, ranks]).start(paths)
        if self.job.done:
            self.waves.append(self.job.finish())
            self.job = None

    def find(self, verdict: Verdict) -> tuple[int, int] | None:
        """The row and rank of a verdict's outcome, if it was guessed."""
        return self.index.get((verdict.request, verdict.node, verdict.tokens[-1]))

    def covers(self, verdict: Verdict) -> bool:
        """Whether `look_up` has a draft for it."""
        return self.find(verdict) is not None or (self.fallback is not None and verdict.request in self.rows)

    def is_ready(self, verdict: Verdict) -> bool:
        """Whether that draft takes no further pass."""
        if place := self.find(verdict):
            return place[1] < self.drafted
        return self.fallback is not None and self.fallback.ready

    def look_up(self, verdicts: list[Verdict]) -> dict[int, tuple[Draft, Tensor]]:
        """By request: the draft of each verdict that is covered, with its states. The texts must not hold them yet."""
        hits = self._hits(verdicts)
        misses = self._fall_back([each for each in verdicts if each.request not in hits and self.covers(each)])
        found = hits | misses
        return {request: (draft._replace(hit=request in hits), states) for request, (draft, states) in found.items()}

    def _fall_back(self, misses: list[Verdict]) -> dict[int, tuple[Draft, Tensor]]:
        if not misses or self.fallback is None:
            return {}
        outcomes = [(self.rows[verdict.request], verdict.node, verdict.tokens[-1]) for verdict in misses]
        roots = self.fallback.roots(*map(list, zip(*outcomes, strict=True)))
        trees = roots.draft([self._path(*outcome) for outcome in outcomes])
        return {miss.request: trees.get(index, root=0, depth=len(miss.tokens)) for index, miss in enumerate(misses)}

    def _hits(self, verdicts: list[Verdict]) -> dict[int, tuple[Draft, Tensor]]:
        hits, unfinished = {}, []
        for verdict in verdicts:
            if (place := self.find(verdict)) is None:
                continue
            row, rank = place
            if rank < self.drafted:
                wave, root = divmod(rank, self.wave)
                hits[verdict.request] = self.waves[wave].get(row, root, depth=len(verdict.tokens))
            else:
                unfinished.append((verdict, row, rank))
        if unfinished:
            trees = self._finish({row: rank for _, row, rank in unfinished})
            for verdict, row, _ in unfinished:
                hits[verdict.request] = trees.get(row, root=0, depth=len(verdict.tokens))
        return hits

    def _finish(self, needed: dict[int, int]) -> DraftTrees:
        """Draft only the rank that each row has `needed`. The other rows run along with their first."""
        ranks = [needed.get(row, 0) for row in range(len(self.outcomes))]
        index = to_device(ranks, self.nodes.device)
        if self.job and all(rank // self.wave == len(self.waves) for rank in needed.values()):
            self.job.narrow(index % self.wave)
            return self.job.finish()
        nodes = self.nodes.gather(1, index[:, None])
        tokens = self.tokens.gather(1, index[:, None])
        paths = [self._path(row, *self.outcomes[row][rank]) for row, rank in enumerate(ranks)]
        return self.glue.fork(nodes, tokens).draft(paths)

    def _path(self, row: int, node: int, bonus: int) -> DraftPath:
        anchor = self.anchor_paths[row]
        return DraftPath(anchor.text, anchor.cutoffs, before=[*self.node_paths[row][node], bonus])
