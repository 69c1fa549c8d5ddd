"""Running a drafter against its cache: the repair, the glue, and one more depth."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.inference import noise
from foredraft.inference.messages import Draft, Verdict, node_depths, padded, tree_masks
from foredraft.inference.runtime.kv_cache import KVCache, KVView
from foredraft.inference.sampling import temperature, top, warp
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.lookup import Match
from foredraft.inference.speculator.mixture import COPIES, Candidate, Evidence, candidates
from foredraft.inference.speculator.paths import DraftPath
from foredraft.models.common.hardware import to_device
from foredraft.models.drafter import ASSUMED_PROFILE, Drafter, Profile
from foredraft.models.layers import Context


class DraftRows(NamedTuple):
    """Drafter rows that have been run. Each is [requests, rows, ...]."""

    state: Tensor
    logits: Tensor
    positions: Tensor
    tree_mask: Tensor  # the row and its ancestors, among the slots after the anchor


def pick(tensor: Tensor, index: Tensor) -> Tensor:
    """`tensor[request, index[request, i]]`."""
    return tensor[torch.arange(len(index), device=index.device)[:, None], index]


class DraftRunner:
    """A drafter, its cache, and how many settled tokens each request has."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter, self.cache = drafter, KVCache(drafter.stack)
        self.device = self.cache.device
        self.columns: list[int] = drafter.columns().tolist()
        self.ids: list[int] = drafter.vocabulary.tolist()
        self.state_width = drafter.state_width()
        self.unread = 1 if drafter.taps else 0  # a text's first token has no taps to go with it

    @property
    def profile(self) -> Profile:
        return self.drafter.profile or ASSUMED_PROFILE

    def evidence(self, logits: Tensor, matches: Sequence[list[Match]], count: int) -> list[Evidence]:
        """For each row of `logits` [rows, columns], with the drafter's `count` best tokens."""
        probs = logits.softmax(-1, dtype=torch.float32)
        best, columns = top(probs, min(count, len(self.ids)))
        copied = [[self._column(match.token) for match in row] for row in matches]
        index = to_device(
            [[max(column, 0) for column in row] + [0] * (COPIES - len(row)) for row in copied], self.device
        )
        rows = zip(matches, copied, probs.gather(1, index).tolist(), columns.tolist(), best.tolist(), strict=True)
        return [
            Evidence(
                found,
                [None if column < 0 else prob for column, prob in zip(places, match_probs, strict=False)],
                [self.ids[column] for column in best_columns],
                best_probs,
            )
            for found, places, match_probs, best_columns, best_probs in rows
        ]

    def _column(self, token: int) -> int:
        """A language model's vocabulary may be padded less than the target's."""
        return self.columns[token] if token < len(self.columns) else -1

    def candidates(self, logits: Tensor, paths: Sequence[DraftPath], count: int) -> list[list[Candidate]]:
        """The likeliest tokens after each of `paths`, whose rows `logits` [requests, rows, columns] holds in order."""
        evidence = self.evidence(logits.flatten(0, 1), [path.matches for path in paths], count)
        return [candidates(self.profile.mixture, each) for each in evidence]

    def step(self, context: Context, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        step = self.drafter(tokens, state, context)
        return step.state, self.drafter.head(step.hidden)

    def settle(self, context: Context, tokens: Tensor, taps: Tensor) -> tuple[Tensor, ...]:
        return self.drafter(tokens, self.drafter.read(taps), context)

    def repair(
        self, verdicts: list[Verdict], ends: list[int], paths: list[DraftPath], settings: DecodeSettings
    ) -> tuple["DraftBatch", DraftRows]:
        """Store the verdicts' tokens at depth 0, from the real taps. `ends` counts them. Returns the anchors."""
        self.cache.arrange([verdict.request for verdict in verdicts])
        lengths = [end - self.unread for end in ends]
        joins = [len(verdict.tokens) == end for verdict, end in zip(verdicts, ends, strict=True)]
        anchors: dict[int, list[Tensor]] = {}
        if not all(joins):  # joining rows ride along as blanks, and are overwritten below
            fresh = [[] if join else verdict.tokens for verdict, join in zip(verdicts, joins, strict=True)]
            width = max(map(len, fresh))
            if self.cache.graphs:  # few shapes. A busy service may come with two rounds at once
                width += -width % (settings.depth + 1)
            tokens = to_device([row + [0] * (width - len(row)) for row in fresh], self.device)
            taps = self.cache.kv.new_zeros(len(verdicts), width, verdicts[0].taps.shape[-1])
            for row, verdict in enumerate(verdicts):
                if not joins[row]:
                    taps[row, : len(fresh[row])] = verdict.taps
            view = self.cache.view([length - len(row) for length, row in zip(lengths, fresh, strict=True)])
            outputs = view.run(self.settle, *view.causal(width), tokens, taps)
            anchors = {row: [output[row, len(new) - 1] for output in outputs] for row, new in enumerate(fresh)}
        for row, verdict in enumerate(verdicts):
            if joins[row]:
                tokens = to_device([verdict.tokens[self.unread :]], self.device)
                taps = verdict.taps.to(self.cache.kv) if self.unread else self.cache.kv.new_zeros(lengths[row], 0)
                anchors[row] = [output[0, -1] for output in self.cache.fill(self.settle, row, 0, tokens, taps[None])]
        state, hidden = (torch.stack([anchors[row][part] for row in range(len(ends))])[:, None] for part in (0, 1))
        seeds = to_device([verdict.seed for verdict in verdicts], self.device)
        tree_mask = torch.empty(len(ends), 1, 0, dtype=torch.bool, device=self.device)
        batch = DraftBatch(self, settings, self.cache.view(lengths), seeds, paths)
        return batch, DraftRows(state, self.drafter.head(hidden), batch.view.lengths[:, None] - 1, tree_mask)


@dataclass(frozen=True)
class DraftBatch:
    """Requests whose cache is repaired up to their anchors. Deeper rows go into the scratch slots after them."""

    runner: DraftRunner
    settings: DecodeSettings
    view: KVView
    seeds: Tensor
    paths: list[DraftPath]  # each request's empty one, at its anchor

    def only(self, requests: list[int], anchors: DraftRows) -> tuple["DraftBatch", DraftRows]:
        if len(requests) == len(self.seeds):
            return self, anchors
        index = to_device(requests, self.seeds.device)
        view = self.view.copy_of(index, self.settings.depth * self.settings.width)
        batch = DraftBatch(self.runner, self.settings, view, self.seeds[index], [self.paths[row] for row in requests])
        return batch, DraftRows(*(part[index] for part in anchors))

    def extend(self, rows: DraftRows, parents: Tensor | None, tokens: Tensor, forks: bool = False) -> DraftRows:
        """One depth more: each of `tokens` follows the row that `parents` names, or by default its own."""
        state, positions, tree_mask = rows.state, rows.positions + 1, rows.tree_mask
        if parents is not None:
            state, positions, tree_mask = (pick(each, parents) for each in (state, positions, tree_mask))
        if forks:
            state = self.runner.drafter.fork(tokens, state)
        requests, width = tokens.shape
        own = torch.eye(width, dtype=torch.bool, device=tokens.device).expand(requests, width, width)
        tree_mask = torch.cat([tree_mask, own], dim=-1)
        state, logits = self.view.run(self.runner.step, positions, tree_mask, tokens, state)
        return DraftRows(state, logits, positions, tree_mask)

    def glue(self, anchors: DraftRows, drafts: list[Draft], saved: list[Tensor | None]) -> DraftRows:
        """A row for each node of the drafts just sent, node 0 being the anchor. Shorter drafts are padded.

        Where the states that the nodes took in drafting are `saved`, one pass does. Otherwise each pass makes
        one more depth right, so K passes unroll afresh.
        """
        device, drafts = self.seeds.device, padded(drafts)
        tokens, parents = to_device([[d.tokens, d.parents] for d in drafts], device).unbind(1)
        tree_mask = tree_masks(drafts, device)[:, :, 1:]
        positions = anchors.positions + to_device([node_depths(draft) for draft in drafts], device)
        fresh = anchors.state.expand(-1, tokens.shape[1], -1)
        carried = torch.stack(
            [
                own if states is None else F.pad(states, (0, 0, 0, len(own) - len(states)))
                for own, states in zip(fresh, saved, strict=True)
            ]
        )
        keep = to_device([[[states is not None]] for states in saved], device) & (parents > 0)[..., None]
        unrolls = self.runner.drafter.taps and any(states is None for states in saved)
        for _ in range(min(self.settings.depth, tokens.shape[1]) if unrolls else 1):
            inputs = torch.where(keep, carried, fresh)
            state, logits = self.view.run(self.runner.step, positions[:, 1:], tree_mask[:, 1:], tokens, inputs)
            state = torch.cat([anchors.state, state], dim=1)
            fresh = pick(state, parents)
        return DraftRows(state, torch.cat([anchors.logits, logits], dim=1), positions, tree_mask)

    def positions(self, rows: DraftRows) -> Tensor:
        """Where in its text the token stands that each row predicts."""
        return rows.positions + (1 + self.runner.unread)

    def foresee(self, rows: DraftRows) -> Tensor:
        """Logits of the token that the target will choose. Shared noise is known beforehand, so it counts."""
        if not self.settings.shares_noise:
            return rows.logits
        keys = noise.keys(self.seeds, self.positions(rows))
        gumbel_noise = noise.gumbel(keys, self.runner.drafter.vocabulary)
        return (warp(rows.logits, self.settings) + gumbel_noise) * temperature(self.settings)
