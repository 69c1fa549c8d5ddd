"""Attention for many blocks at once. A row sees its sample's context up to its anchor, and rows of its own group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call

from foredraft.data.packing import Packed
from foredraft.models.block_drafter import BlockDrafter
from foredraft.train.objective.chain_attention import pad_chains
from foredraft.train.objective.loss import EarlyGradients
from foredraft.train.objective.prefix_attention import FlexPrefix, PlainPrefix, flex_suits

Prefix = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class Groups(NamedTuple):
    """For each anchor, the rows that run on its context: a block, or a spine with the blocks after it."""

    anchors: Tensor  # [groups], ascending: the last row of `Packed` whose taps are known
    tokens: Tensor  # [groups, width]
    offsets: Tensor  # [groups, width]: how far a row stands after the first token without taps
    present: Tensor  # [groups, width]: spines differ in length
    visible: Tensor  # [width, width]: which rows each row sees


class Backbone(nn.Module):
    """Runs groups on one batch's context, whose keys and values they all share. Gradients go to `gradients`."""

    def __init__(self, drafter: BlockDrafter, packed: Packed, gradients: EarlyGradients) -> None:
        super().__init__()
        self.drafter, self.packed, self.passes = drafter, packed, 0
        self.context_kv = [
            [gradients.stand_in(x[0].to(_compute_dtype(values))) for x in (keys, values)]
            for keys, values in drafter.context_kv(packed.taps[None], packed.positions[None])
        ]
        layers = drafter.stack.named_parameters(prefix="drafter.stack")
        self.stand_ins = {name: gradients.stand_in(parameter) for name, parameter in layers}

    def run(self, groups: Groups) -> Tensor:
        """The normed last states, [groups, width, hidden]."""
        return functional_call(self, self.stand_ins, (groups,), tie_weights=False)

    def forward(self, groups: Groups) -> Tensor:
        prefix_class = FlexPrefix if flex_suits(self.context_kv[0][0]) else PlainPrefix
        prefixes = [prefix_class(self.packed, keys, values) for keys, values in self.context_kv]
        context = GroupContext(self.packed, groups, prefixes, self.drafter.causal)
        self.passes += len(context.slots)
        return context.by_group(self.drafter.run(context.tokens, context)[0])


def _compute_dtype(values: Tensor) -> torch.dtype:
    """On a CPU each new shape of a bfloat16 product costs more to set up than these small ones take."""
    return torch.float32 if values.is_cpu else values.dtype


class GroupContext:
    """The `Context` of training. Only the rows that are present run, side by side as a batch of one."""

    def __init__(self, packed: Packed, groups: Groups, prefixes: Sequence[Prefix], causal: Sequence[bool]) -> None:
        self.groups, self.prefixes, self.causal = groups, prefixes, causal
        present = groups.present.flatten()
        slots = present.nonzero()[:, 0]
        self.slots, _ = pad_chains(slots, slots)  # each row's place among the groups' [groups * width]
        self.row_of_slot = (present.cumsum(0) - 1).clamp(min=0).view_as(groups.present)
        self.anchors = groups.anchors[self.slots // groups.present.shape[1]]
        self.offsets = groups.offsets.flatten()[self.slots]
        self.tokens = groups.tokens.flatten()[None, self.slots]
        self.positions = (packed.positions[self.anchors] + 1 + self.offsets)[None]
        # How many rows of the same sample come before the anchor. Positions do not say: they may have gaps.
        past_rows = torch.cat([torch.arange(rows) for rows in packed.lengths])
        self.past_rows = past_rows.to(slots.device)[self.anchors]

    def attention(self, layer: int, window: int | None) -> "_Layer":
        return _Layer(self, self.prefixes[layer], self.causal[layer], window)

    def by_group(self, rows: Tensor) -> Tensor:
        """From [rows, ...] to [groups, width, ...]. An absent row repeats the one before it."""
        return rows.index_select(0, self.row_of_slot.flatten()).unflatten(0, self.row_of_slot.shape)


@dataclass
class _Layer:
    context: GroupContext
    prefix: Prefix
    causal: bool
    window: int | None

    def wanted(self, x: Tensor) -> Tensor:
        return x

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        dtype, compute_dtype = v.dtype, _compute_dtype(v)
        q, k, v = (x[0].to(compute_dtype) for x in (q, k, v))
        q = q.unflatten(1, (k.shape[1], -1)) * q.shape[-1] ** -0.5  # [rows, kv_heads, heads that share them, head_dim]
        with torch.autocast(q.device.type, enabled=False):
            from_context, context_lse = self._attend_context(q)
            from_group, group_lse = self._attend_group(q, k, v)
            output = from_group.lerp(from_context, (context_lse - group_lse).sigmoid().to(compute_dtype))
        return output.flatten(1)[None].to(dtype)

    def _attend_context(self, q: Tensor) -> tuple[Tensor, Tensor]:
        anchors, past_rows = self.context.anchors, self.context.past_rows
        if self.window is None:
            return self.prefix(q, anchors - past_rows, anchors)
        past_rows = past_rows.minimum(self.window - 2 - self.context.offsets)
        output, lse = self.prefix(q, anchors - past_rows.clamp(min=0), anchors)
        return output, lse.masked_fill((past_rows < 0)[:, None, None, None], -torch.inf)

    def _attend_group(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = map(self.context.by_group, (q, k, v))
        scores = torch.einsum("gqhsd,gkhd->gqhsk", q, k).float()
        scores = scores.masked_fill(~self._mask()[:, :, None, None], -torch.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        output = torch.einsum("gqhsk,gkhd->gqhsd", (scores - lse).exp().to(v.dtype), v)
        output, lse = (x.flatten(0, 1).index_select(0, self.context.slots) for x in (output, lse))
        return output, lse

    def _mask(self) -> Tensor:
        """[groups, width, width]. An absent row sees itself, or its softmax would not be finite."""
        groups = self.context.groups
        mask = groups.visible & groups.present[:, None]
        distance = groups.offsets[:, :, None] - groups.offsets[:, None]
        if self.causal:
            mask &= distance >= 0
        if self.window is not None:
            mask &= distance < self.window
        return mask | torch.eye(len(groups.visible), dtype=torch.bool, device=mask.device)
