"""The runner of block drafters: one pass gives every depth's logits, and only the Markov head runs token by token.

`models/block_drafter.py` describes the layouts. The cache's settled slots hold the context. Under ssd the spine takes
the first scratch slots, and the blocks of each pass take those after it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.inference.messages import Draft, Verdict, node_depths, padded, tree_masks
from foredraft.inference.runtime.attention import CacheContext, CachedAttention
from foredraft.inference.runtime.kv_cache import KVCache, KVView
from foredraft.inference.runtime.memory import branch_bytes, logit_bytes
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.mixture import Candidate, CandidateScorer
from foredraft.inference.speculator.paths import DraftPath, DraftTrees
from foredraft.inference.speculator.rows import DraftRows, NextTokens, Samplers
from foredraft.inference.speculator.runners.rounds import joining, padded_taps
from foredraft.inference.speculator.tree import pick
from foredraft.models.block_drafter import BlockDrafter
from foredraft.models.common.hardware import to_device

TEXT_BLOCKS = 16  # in one pass over a known text


class Blocks(NamedTuple):
    """Blocks that the layers have run."""

    starts: Tensor  # [requests, blocks]: the position of the bonus token
    hidden: Tensor  # [requests, blocks, block size, width]
    logits: Tensor  # [requests, blocks, K, draft vocabulary], without the Markov head's part


class BlockRunner:
    """Implements `DraftRunner`."""

    def __init__(self, drafter: BlockDrafter) -> None:
        self.drafter = drafter
        self.cache = KVCache(drafter.stack)
        self.scorer = CandidateScorer(drafter)
        self.device = self.cache.device
        self.branch_rows = self.block_size = drafter.settings.block_size

    def step(self, context: CacheContext, tokens: Tensor) -> tuple[Tensor]:
        return (self.drafter.run(tokens, _BlockContext(context, self.drafter.causal)),)

    def run_blocks(self, view: KVView, bonus: Tensor, starts: Tensor, seen: Tensor, depth: int) -> Blocks:
        """One pass. A block sees the settled slots, itself, and of the scratch slots in use those that `seen` marks.

        `bonus` and `starts` are [requests, blocks], and `seen` is [requests, blocks, slots].
        """
        (requests, count), size = bonus.shape, self.block_size

        def work(view: KVView, bonus: Tensor, starts: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
            itself = torch.eye(count, dtype=torch.bool, device=self.device).expand(requests, -1, -1)
            tree_mask = torch.cat([seen, itself.repeat_interleave(size, dim=2)], dim=2).repeat_interleave(size, dim=1)
            positions = starts[..., None] + torch.arange(size, device=self.device)
            tokens = self.drafter.block_tokens(bonus)
            (hidden,) = view.run_once(self.step, positions.flatten(1), tree_mask, tokens.flatten(1))
            hidden = hidden.unflatten(1, (count, size))
            return hidden, self.drafter.head(self.drafter.drafts(hidden)[:, :, :depth].contiguous())

        return Blocks(
            starts, *view.repeatable(("blocks", depth), seen.shape[2] + count * size, work, bonus, starts, seen)
        )

    def with_markov(self, logits: Tensor, previous: Tensor) -> Tensor:
        """`logits` are [..., draft vocabulary], and broadcast against the `previous` tokens [...]."""
        bias = self.drafter.markov_bias(previous)
        return logits.expand(*previous.shape, -1) if bias is None else logits + bias

    def roots(self, blocks: Blocks, bonus: Tensor, samplers: Samplers, settings: DecodeSettings) -> "BlockRows":
        """The first row of each block, now that its real `bonus` token is known or guessed."""
        logits = self.with_markov(blocks.logits[:, :, 0], bonus)
        return BlockRows(
            self.scorer, settings, samplers, logits, blocks.starts + 1, logits[..., :0], self, blocks, depth=0
        )

    def repair(self, verdicts: list[Verdict], lengths: list[int], settings: DecodeSettings) -> "BlockAnchors":
        self.cache.arrange([verdict.request for verdict in verdicts], max(lengths))
        slots, joins = [self.cached_slots(length) for length in lengths], joining(verdicts, lengths)
        if not all(joins):
            taps = padded_taps(verdicts, joins, self.cache, settings)
            view = self.cache.view([end - len(verdict.taps) for end, verdict in zip(slots, verdicts, strict=True)])
            view.repeatable("context", taps.shape[1], self._store_context, taps)
        for row, verdict in enumerate(verdicts):
            if joins[row]:
                self._prefill(row, verdict.taps)
        bonus = to_device([verdict.tokens[-1:] for verdict in verdicts], self.device)
        return BlockAnchors(self, settings, self.cache.view(slots), Samplers.of(verdicts, settings, self.device), bonus)

    def _store_context(self, view: KVView, taps: Tensor) -> tuple[()]:
        """In the slots after the settled ones. The context attends to nothing, so this is no pass of the layers."""
        positions = view.lengths[:, None] + torch.arange(taps.shape[1], device=self.device)
        requests = torch.arange(len(taps), device=self.device)[:, None]
        for kv, keys_and_values in zip(view.kv, self.drafter.context_kv(taps, positions), strict=True):
            kv[requests, :, :, positions] = torch.stack(keys_and_values, dim=2)
        return ()

    def _prefill(self, row: int, taps: Tensor) -> None:
        for start in range(0, len(taps), self.cache.chunk):
            chunk = taps[None, start : start + self.cache.chunk].to(self.cache.kv)
            self._store_context(self.cache.view([start], row), chunk)

    def text_logits(self, text: list[int], taps: Tensor, count: int) -> Tensor:
        self.cache.reserve(1, len(text) + TEXT_BLOCKS * self.block_size)
        self._prefill(0, taps)
        tokens = to_device([text], self.device)
        logits: list[Tensor] = []
        for first in reversed(range(len(text) - count, len(text), TEXT_BLOCKS)):  # blocks overwrite the later context
            starts = torch.arange(first, min(first + TEXT_BLOCKS, len(text)), device=self.device)[None]
            bonus, earlier = tokens.gather(1, starts), starts[:, None] < starts[..., None]
            blocks = self.run_blocks(self.cache.view([first]), bonus, starts, earlier, depth=1)
            logits.insert(0, self.with_markov(blocks.logits[:, :, 0], bonus)[0])
        return torch.cat(logits)

    def dummy_step(self, requests: int, rows: int, context: int) -> Callable[[], Tensor]:
        previous = torch.zeros(requests, rows, dtype=torch.long, device=self.device)
        logits = self.cache.kv.new_zeros(requests, rows, len(self.drafter.vocabulary))
        return lambda: self.with_markov(logits, previous)

    def dummy_blocks(self, requests: int, count: int, context: int) -> Callable[[], Blocks]:
        """For timing: a pass over `count` blocks of each request."""
        self.cache.reserve(requests, context + count * self.block_size)
        view = self.cache.view([context] * requests)
        bonus = torch.zeros(requests, count, dtype=torch.long, device=self.device)
        return lambda: self.run_blocks(view, bonus, bonus + context, _no_spine(bonus), self.drafter.settings.drafts)

    def cached_slots(self, length: int) -> int:
        return length - 1  # the bonus token has no taps yet

    def scratch_slots(self, settings: DecodeSettings, roots: int) -> int:
        nodes = _spine_rows(settings)
        return nodes + max(nodes, roots) * self.block_size

    def pass_bytes(self, settings: DecodeSettings, roots: int) -> int:
        rows = roots * (settings.depth + settings.width)
        return logit_bytes(rows, len(self.drafter.vocabulary), sampled=settings.temperature > 0)

    def branch_bytes(self, settings: DecodeSettings) -> int:
        vocabulary = len(self.drafter.vocabulary)
        blind = _spine_rows(settings) * settings.depth * vocabulary * self.cache.kv.itemsize
        return blind + branch_bytes(settings, vocabulary, state_bytes=0)


def _spine_rows(settings: DecodeSettings) -> int:
    return settings.size + 1 if settings.mode == "ssd" else 0


def _no_spine(bonus: Tensor) -> Tensor:
    return bonus.new_empty(*bonus.shape, 0, dtype=torch.bool)


class _BlockContext(NamedTuple):
    """In a causal layer, a row does not see the slots after its own."""

    inner: CacheContext
    causal: tuple[bool, ...]

    @property
    def positions(self) -> Tensor:
        return self.inner.positions

    def attention(self, layer: int, window: int | None) -> CachedAttention:
        attention = self.inner.attention(layer, window)
        if not self.causal[layer]:
            return attention
        slots = torch.arange(attention.bias.shape[-1], device=attention.bias.device)
        return attention._replace(bias=attention.bias.masked_fill(slots > attention.slots[..., None, None], -torch.inf))


@dataclass(frozen=True)
class BlockAnchors:
    """Implements `Anchors`. The fresh block runs only if a draft is asked for, which under ssd is rare."""

    runner: BlockRunner
    settings: DecodeSettings
    view: KVView
    samplers: Samplers
    bonus: Tensor  # [requests, 1]

    def select(self, requests: list[int]) -> "BlockAnchors":
        if len(requests) == len(self.bonus):
            return self
        index = to_device(requests, self.runner.device)
        view = self.view.copy_of(index, self.runner.block_size)
        return replace(self, view=view, samplers=self.samplers.select(requests), bonus=self.bonus[index])

    def roots(self) -> "BlockRows":
        starts = self.view.lengths[:, None]
        blocks = self.runner.run_blocks(self.view, self.bonus, starts, _no_spine(self.bonus), self.settings.depth)
        return self.runner.roots(blocks, self.bonus, self.samplers, self.settings)

    def draft(self, paths: list[DraftPath]) -> DraftTrees:
        return self.roots().draft(paths)

    def glue(self, drafts: list[Draft], states: list[Tensor | None]) -> "Spine":
        return Spine(self, padded(drafts))


class Spine:
    """Implements `Glue`: the bonus token and the drafts being verified, run from their embeddings alone."""

    def __init__(self, anchors: BlockAnchors, drafts: list[Draft]) -> None:
        self.runner, self.settings = anchors.runner, anchors.settings
        self.view, self.samplers = anchors.view, anchors.samplers
        device = self.runner.device
        self.tokens = torch.cat([anchors.bonus, to_device([draft.tokens for draft in drafts], device)], dim=1)
        positions = self.view.lengths[:, None] + to_device([node_depths(draft) for draft in drafts], device)
        self.next_positions = positions + 1
        self.tree_mask = tree_masks(drafts, device)
        (self.hidden,) = self.view.run(self.runner.step, positions, self.tree_mask, self.tokens)
        self.blind = BlindBlocks(self)
        self.fallback = self.blind if self.settings.fallback == "auto" else None

    def next_tokens(self) -> NextTokens:
        """The bonus token after each node."""
        drafter = self.runner.drafter
        hidden = self.hidden if drafter.settings.sample_from_anchor else self.blind.prepare().hidden[:, :, 0]
        logits = self.runner.with_markov(drafter.head(hidden.contiguous()), self.tokens)
        return NextTokens(self.runner.scorer, self.settings, self.samplers, logits, self.next_positions)

    def candidates(self, paths: list[DraftPath], count: int) -> list[list[Candidate]]:
        return self.next_tokens().candidates(paths, count)

    def fork(self, nodes: Tensor, tokens: Tensor) -> "BlockRows":
        starts, seen = pick(self.next_positions, nodes), pick(self.tree_mask, nodes)
        blocks = self.runner.run_blocks(self.view, tokens, starts, seen, self.settings.depth)
        return self.runner.roots(blocks, tokens, self.samplers, self.settings)


class BlindBlocks:
    """Implements `Fallback`: after each node of the spine, a block that does not know the bonus token."""

    def __init__(self, spine: Spine) -> None:
        self.runner, self.settings = spine.runner, spine.settings
        self.view, self.samplers = spine.view, spine.samplers
        self.starts, self.seen = spine.next_positions, spine.tree_mask
        self.blocks: Blocks | None = None

    @property
    def ready(self) -> bool:
        return self.blocks is not None

    def prepare(self) -> Blocks:
        if self.blocks is None:
            self.blocks = self._run(self.view, self.starts, self.seen)
        return self.blocks

    def roots(self, requests: list[int], nodes: list[int], tokens: list[int]) -> "BlockRows":
        rows, columns, bonus = to_device([requests, nodes, tokens], self.runner.device)[..., None]
        if self.blocks is not None:
            blocks = Blocks._make(tensor[rows, columns] for tensor in self.blocks)
        else:
            view = self.view.copy_of(rows[:, 0], self.seen.shape[2] + self.runner.block_size)
            blocks = self._run(view, self.starts[rows, columns], self.seen[rows, columns])
        return self.runner.roots(blocks, bonus, self.samplers.select(requests), self.settings)

    def _run(self, view: KVView, starts: Tensor, seen: Tensor) -> Blocks:
        unknown = torch.full_like(starts, self.runner.drafter.mask_token)
        return self.runner.run_blocks(view, unknown, starts, seen, self.settings.depth)


@dataclass(frozen=True)
class BlockRows(DraftRows):
    """The rows of one depth. Those of one root share its block's logits, and differ by the token before them."""

    runner: BlockRunner
    blocks: Blocks  # one for each root
    depth: int

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.logits, self.next_positions, *self.blocks

    def with_tensors(self, *tensors: Tensor) -> "BlockRows":
        logits, next_positions, *blocks = tensors
        return replace(
            self, logits=logits, next_positions=next_positions, state=logits[..., :0], blocks=Blocks(*blocks)
        )

    def extend(self, parents: Tensor | None, tokens: Tensor) -> "BlockRows":
        depth, starts = self.depth + 1, self.blocks.starts
        by_root = tokens.unflatten(1, (starts.shape[1], -1))
        logits = self.runner.with_markov(self.blocks.logits[:, :, depth, None], by_root).flatten(1, 2)
        next_positions = (starts + (depth + 1))[..., None].expand_as(by_root).flatten(1)
        return replace(self, logits=logits, next_positions=next_positions, state=logits[..., :0], depth=depth)

    def confidences(self, tokens: Tensor) -> list[float] | None:
        drafter = self.runner.drafter
        log_odds = drafter.confidence(drafter.drafts(self.blocks.hidden)[:, :, self.depth + 1], tokens)
        return None if log_odds is None else log_odds.sigmoid().flatten().tolist()

    def as_one_graph(self, key: Hashable, work: Callable[..., tuple], *inputs: Tensor) -> tuple:
        graphs = self.runner.cache.graphs
        return graphs.run(key, partial(work, self), *inputs) if graphs else work(self, *inputs)
