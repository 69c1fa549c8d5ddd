"""The runner of recurrent drafters, such as EAGLE-3: a row takes its parent's state, and a pass adds one depth."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.inference.messages import Draft, Verdict, node_depths, padded, tree_masks
from foredraft.inference.runtime.kv_cache import KVCache, KVView
from foredraft.inference.runtime.memory import branch_bytes, logit_bytes
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.mixture import CandidateScorer
from foredraft.inference.speculator.rows import DraftRows, Samplers
from foredraft.inference.speculator.runners.rounds import joining, padded_taps
from foredraft.inference.speculator.tree import pick
from foredraft.models.common.hardware import to_device
from foredraft.models.drafter import Drafter
from foredraft.models.layers import Context


class RecurrentRunner:
    """Implements `DraftRunner`."""

    branch_rows = 1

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

    def repair(self, verdicts: list[Verdict], lengths: list[int], settings: DecodeSettings) -> "RecurrentRows":
        self.cache.arrange([verdict.request for verdict in verdicts], max(lengths))
        slots = [self.cached_slots(length) for length in lengths]
        joins = joining(verdicts, lengths)
        anchors = {} if all(joins) else self._append(verdicts, joins, slots, settings)
        for row, verdict in enumerate(verdicts):
            if joins[row]:
                anchors[row] = [output[0, -1] for output in self._prefill(row, verdict.tokens, verdict.taps)]

        rows = range(len(verdicts))
        state = torch.stack([anchors[row][0] for row in rows])[:, None]
        hidden = torch.stack([anchors[row][1] for row in rows])[:, None]
        samplers = Samplers.of(verdicts, settings, self.device)
        view = self.cache.view(slots)
        logits, next_positions = self.drafter.head(hidden), view.lengths[:, None] + self.shift
        tree_mask = torch.empty(len(verdicts), 1, 0, dtype=torch.bool, device=self.device)
        return RecurrentRows(self.scorer, settings, samplers, logits, next_positions, state, self, view, tree_mask)

    def _append(
        self, verdicts: list[Verdict], joins: list[bool], slots: list[int], settings: DecodeSettings
    ) -> dict[int, list[Tensor]]:
        """Cache one round of each request in one pass. By row, the outputs at its last token."""
        new_tokens = [[] if join else verdict.tokens for verdict, join in zip(verdicts, joins, strict=True)]
        taps = padded_taps(verdicts, joins, self.cache, settings)
        width = taps.shape[1]
        tokens = to_device([new + [0] * (width - len(new)) for new in new_tokens], self.device)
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

    def dummy_step(self, requests: int, rows: int, context: int) -> Callable[[], Tensor]:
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
class RecurrentRows(DraftRows):
    """Rows that the drafter has run. They are its `Anchors`, its `Glue` and its `Roots` alike."""

    runner: RecurrentRunner
    view: KVView  # repaired up to the anchors. Deeper rows go into the scratch slots after them
    tree_mask: Tensor  # [requests, rows, scratch slots in use]: the row and its ancestors

    fallback = None  # every row takes the bonus token, so nothing can be prepared without it

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.state, self.logits, self.next_positions, self.tree_mask

    def with_tensors(self, *tensors: Tensor) -> "RecurrentRows":
        state, logits, next_positions, tree_mask = tensors
        return replace(self, state=state, logits=logits, next_positions=next_positions, tree_mask=tree_mask)

    def select(self, requests: list[int]) -> "RecurrentRows":
        if len(requests) == len(self.logits):
            return self
        index = to_device(requests, self.runner.device)
        view = self.view.copy_of(index, self.runner.scratch_slots(self.settings, roots=1))
        tensors = [tensor[index] for tensor in self.tensors]
        return replace(self, view=view, samplers=self.samplers.select(requests)).with_tensors(*tensors)

    def as_one_graph(self, key: Hashable, work: Callable[..., tuple], *inputs: Tensor) -> tuple:
        def on_view(view: KVView, *tensors: Tensor) -> tuple:
            return work(replace(self, view=view), *tensors)

        tail = self.tree_mask.shape[-1] + self.state.shape[1] * (self.settings.depth - 1) * self.settings.width
        return self.view.repeatable(key, tail, on_view, *inputs)

    def fork(self, nodes: Tensor, tokens: Tensor) -> "RecurrentRows":
        return self.extend(nodes, tokens, forks=True)

    def extend(self, parents: Tensor | None, tokens: Tensor, forks: bool = False) -> "RecurrentRows":
        state, next_positions, tree_mask = self.state, self.next_positions, self.tree_mask
        if parents is not None:
            state, next_positions, tree_mask = (pick(tensor, parents) for tensor in (state, next_positions, tree_mask))
        if forks:
            state = self.runner.drafter.fork(tokens, state)
        requests, width = tokens.shape
        diagonal = torch.eye(width, dtype=torch.bool, device=tokens.device).expand(requests, width, width)
        tree_mask = torch.cat([tree_mask, diagonal], dim=-1)
        state, logits = self.view.run(self.runner.step, next_positions - self.runner.shift, tree_mask, tokens, state)
        return self.with_tensors(state, logits, next_positions + 1, tree_mask)

    def glue(self, drafts: list[Draft], states: list[Tensor | None]) -> "RecurrentRows":
        """With the `states` that the nodes took in drafting, one pass does. Without, each pass makes one more
        depth right, so K passes unroll afresh."""
        device = self.runner.device
        drafts = padded(drafts)
        tokens, parents = to_device([[draft.tokens, draft.parents] for draft in drafts], device).unbind(1)
        size = tokens.shape[1]
        tree_mask = tree_masks(drafts, device)[:, :, 1:]
        next_positions = self.next_positions + to_device([node_depths(draft) for draft in drafts], device)
        positions = next_positions - (1 + self.runner.shift)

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
        return self.with_tensors(state, torch.cat([self.logits, logits], dim=1), next_positions, tree_mask)
