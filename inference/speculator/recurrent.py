"""The runner of recurrent drafters, such as EAGLE-3: a row takes its parent's state, and a pass adds one depth."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.inference import noise
from foredraft.inference.messages import Draft, Verdict, node_depths, padded, tree_masks
from foredraft.inference.runtime.kv_cache import KVCache, KVView
from foredraft.inference.runtime.memory import branch_bytes, logit_bytes
from foredraft.inference.sampling import temperature, warp
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.mixture import Candidate, CandidateScorer
from foredraft.inference.speculator.paths import DraftPath, DraftTrees
from foredraft.inference.speculator.tree import TreeBuilder, pick
from foredraft.models.common.hardware import to_device
from foredraft.models.drafter import Drafter
from foredraft.models.layers import Context


class RecurrentRunner:
    """Implements `DraftRunner`."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.cache = KVCache(drafter.stack)
        self.scorer = CandidateScorer(drafter)
        self.device = self.cache.device
        self.state_width = drafter.state_width()
        # A row pairs a token with the taps of the position before it, so a text's first token gets no row.
        self.shift = 1 if drafter.taps else 0

    def step(self, context: Context, tokens: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """From the drafter's own states. Returns the new states, and the logits."""
        step = self.drafter(tokens, state, context)
        return step.state, self.drafter.head(step.hidden)

    def step_from_taps(self, context: Context, tokens: Tensor, taps: Tensor) -> tuple[Tensor, ...]:
        """At depth 0. Returns the new states, and what the head reads."""
        return self.drafter(tokens, self.drafter.read(taps), context)

    def repair(self, verdicts: list[Verdict], lengths: list[int], settings: DecodeSettings) -> "DraftRows":
        self.cache.arrange([verdict.request for verdict in verdicts])
        slots = [self.cached_slots(length) for length in lengths]
        joins = [len(verdict.tokens) == length for verdict, length in zip(verdicts, lengths, strict=True)]
        anchors = {} if all(joins) else self._append(verdicts, joins, slots, settings)
        for row, verdict in enumerate(verdicts):
            if joins[row]:
                anchors[row] = [output[0, -1] for output in self._prefill(row, verdict.tokens, verdict.taps)]

        rows = range(len(verdicts))
        state = torch.stack([anchors[row][0] for row in rows])[:, None]
        hidden = torch.stack([anchors[row][1] for row in rows])[:, None]
        seeds = to_device([verdict.seed for verdict in verdicts], self.device)
        view = self.cache.view(slots)
        positions = view.lengths[:, None] - 1
        tree_mask = torch.empty(len(verdicts), 1, 0, dtype=torch.bool, device=self.device)
        return DraftRows(self, settings, view, seeds, state, self.drafter.head(hidden), positions, tree_mask)

    def _append(
        self, verdicts: list[Verdict], joins: list[bool], slots: list[int], settings: DecodeSettings
    ) -> dict[int, list[Tensor]]:
        """Cache one round of each request in one pass. By row, the outputs at its last token.

        Joining requests run along as padding, which their prefill overwrites.
        """
        new_tokens = [[] if join else verdict.tokens for verdict, join in zip(verdicts, joins, strict=True)]
        width = max(map(len, new_tokens))
        if self.cache.graphs:  # few shapes. A busy service may bring two rounds at once
            width += -width % (settings.depth + 1)
        tokens = to_device([new + [0] * (width - len(new)) for new in new_tokens], self.device)
        taps = self.cache.kv.new_zeros(len(verdicts), width, verdicts[0].taps.shape[-1])
        for row, verdict in enumerate(verdicts):
            if not joins[row]:
                taps[row, : len(verdict.tokens)] = verdict.taps
        view = self.cache.view([end - len(new) for end, new in zip(slots, new_tokens, strict=True)])
        outputs = view.run(self.step_from_taps, *view.causal(width), tokens, taps)
        return {row: [output[row, len(new) - 1] for output in outputs] for row, new in enumerate(new_tokens)}

    def _prefill(self, row: int, text: list[int], taps: Tensor) -> tuple[Tensor, ...]:
        tokens = to_device([text[self.shift :]], self.device)
        taps = taps.to(self.cache.kv) if self.drafter.taps else self.cache.kv.new_zeros(len(text), 0)
        return self.cache.fill(self.step_from_taps, row, 0, tokens, taps[None])

    def text_logits(self, text: list[int], taps: Tensor, count: int) -> Tensor:
        self.cache.reserve(1, len(text))
        _, hidden = self._prefill(0, text, taps)
        return self.drafter.head(hidden[0, -count:])

    def dummy_pass(self, requests: int, rows: int, context: int) -> Callable[[], Tensor]:
        self.cache.reserve(requests, context + rows)
        view = self.cache.view([context] * requests)
        tokens = torch.zeros(requests, rows, dtype=torch.long, device=self.device)
        states = self.cache.kv.new_ones(requests, rows, self.state_width)
        return lambda: view.run(self.step, *view.causal(rows), tokens, states)[1]

    def cached_slots(self, length: int) -> int:
        return length - self.shift

    def scratch_slots(self, settings: DecodeSettings, roots: int) -> int:
        return roots * settings.depth * settings.width

    def pass_bytes(self, settings: DecodeSettings, roots: int) -> int:
        return logit_bytes(roots * settings.width, len(self.drafter.vocabulary), sampled=settings.temperature > 0)

    def branch_bytes(self, settings: DecodeSettings) -> int:
        return branch_bytes(settings, len(self.drafter.vocabulary), self.state_width * self.cache.kv.itemsize)


@dataclass(frozen=True)
class DraftRows:
    """Rows that the drafter has run. Implements `Roots`: a draft can start from each of them."""

    runner: RecurrentRunner
    settings: DecodeSettings
    view: KVView  # repaired up to the anchors. Deeper rows go into the scratch slots after them
    seeds: Tensor  # [requests]
    state: Tensor  # [requests, rows, width]
    logits: Tensor  # [requests, rows, draft vocabulary]
    positions: Tensor  # [requests, rows]
    tree_mask: Tensor  # [requests, rows, scratch slots in use]: the row and its ancestors

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.state, self.logits, self.positions, self.tree_mask

    def with_tensors(self, *tensors: Tensor) -> "DraftRows":
        """Other rows of the same requests."""
        return DraftRows(self.runner, self.settings, self.view, self.seeds, *tensors)

    def select(self, requests: list[int]) -> "DraftRows":
        if len(requests) == len(self.seeds):
            return self
        index = to_device(requests, self.seeds.device)
        view = self.view.copy_of(index, self.runner.scratch_slots(self.settings, roots=1))
        tensors = [tensor[index] for tensor in self.tensors]
        return DraftRows(self.runner, self.settings, view, self.seeds[index], *tensors)

    def candidates(self, paths: list[DraftPath], count: int) -> list[list[Candidate]]:
        return self.runner.scorer.candidates(self.noisy_logits(), [path.matches for path in paths], count)

    def start(self, paths: list[DraftPath]) -> TreeBuilder:
        return TreeBuilder(self, paths)

    def draft(self, paths: list[DraftPath]) -> DraftTrees:
        settings = self.settings
        if not settings.drafter_alone:  # the host has a part in each depth, so they cannot be one CUDA graph
            return TreeBuilder(self, paths).finish()

        def all_depths(view: KVView, *tensors: Tensor) -> tuple:
            return TreeBuilder(DraftRows(self.runner, settings, view, *tensors), paths).finish_on_device()

        tail = self.tree_mask.shape[-1] + self.state.shape[1] * (settings.depth - 1) * settings.width
        return DraftTrees.fetch(*self.view.repeatable(repr(settings), tail, all_depths, self.seeds, *self.tensors))

    def fork(self, nodes: Tensor, tokens: Tensor) -> "DraftRows":
        return self.extend(nodes, tokens, forks=True)

    def extend(self, parents: Tensor | None, tokens: Tensor, forks: bool = False) -> "DraftRows":
        """One depth more: each of `tokens` follows the row that `parents` names, or by default the row in its place."""
        state, positions, tree_mask = self.state, self.positions + 1, self.tree_mask
        if parents is not None:
            state, positions, tree_mask = (pick(tensor, parents) for tensor in (state, positions, tree_mask))
        if forks:
            state = self.runner.drafter.fork(tokens, state)
        requests, width = tokens.shape
        diagonal = torch.eye(width, dtype=torch.bool, device=tokens.device).expand(requests, width, width)
        tree_mask = torch.cat([tree_mask, diagonal], dim=-1)
        state, logits = self.view.run(self.runner.step, positions, tree_mask, tokens, state)
        return self.with_tensors(state, logits, positions, tree_mask)

    def glue(self, drafts: list[Draft], states: list[Tensor | None]) -> "DraftRows":
        """With the `states` that the nodes took in drafting, one pass does. Without, each pass makes one more
        depth right, so K passes unroll afresh."""
        device = self.seeds.device
        drafts = padded(drafts)
        tokens, parents = to_device([[draft.tokens, draft.parents] for draft in drafts], device).unbind(1)
        size = tokens.shape[1]
        tree_mask = tree_masks(drafts, device)[:, :, 1:]
        positions = self.positions + to_device([node_depths(draft) for draft in drafts], device)

        fresh = self.state.expand(-1, size, -1)
        carried = torch.stack(
            [
                fresh[row] if saved is None else F.pad(saved, (0, 0, 0, size - len(saved)))
                for row, saved in enumerate(states)
            ]
        )
        has_states = to_device([[[saved is not None]] for saved in states], device)
        use_carried = has_states & (parents > 0)[..., None]  # the anchor's children take its repaired state
        unrolls = self.runner.drafter.taps and any(saved is None for saved in states)
        for _ in range(min(self.settings.depth, size) if unrolls else 1):
            inputs = torch.where(use_carried, carried, fresh)
            state, logits = self.view.run(self.runner.step, positions[:, 1:], tree_mask[:, 1:], tokens, inputs)
            state = torch.cat([self.state, state], dim=1)
            fresh = pick(state, parents)
        return self.with_tensors(state, torch.cat([self.logits, logits], dim=1), positions, tree_mask)

    def next_positions(self) -> Tensor:
        """Where in its text the token stands that each row predicts."""
        return self.positions + (1 + self.runner.shift)

    def noisy_logits(self) -> Tensor:
        """Logits of the token that the target will choose. Shared noise is known beforehand, so it is added."""
        if not self.settings.shares_noise:
            return self.logits
        keys = noise.keys(self.seeds, self.next_positions())
        gumbel_noise = noise.gumbel(keys, self.runner.drafter.vocabulary)
        return (warp(self.logits, self.settings) + gumbel_noise) * temperature(self.settings)
