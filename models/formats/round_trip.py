"""The check that an export, once imported again, computes what the drafter does."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from foredraft.models.block_drafter import BlockDrafter
from foredraft.models.drafter import TrainableDrafter
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint

PROBE_ROWS = 8


def check_round_trip(folder: Path, checkpoint: Checkpoint, logits: Tensor) -> None:
    """`logits` are the drafter's, from `probe_logits`. The import knows only what the files say."""
    export = Checkpoint(str(folder), checkpoint.target.name, "out")
    if export.taps != checkpoint.taps:
        raise ForedraftError(f"the export in {folder} does not read the taps of {checkpoint.label}")
    reloaded = probe_logits(export.read(dtype=None))
    if reloaded.shape != logits.shape or not (reloaded - logits).abs().max() <= 1e-3 * logits.abs().max():
        raise ForedraftError(f"the export in {folder} does not give the logits of {checkpoint.label}")


@torch.no_grad()
def probe_logits(drafter: TrainableDrafter) -> Tensor:
    """Logits at two depths, for fixed random tokens and taps."""
    sizes, generator = drafter.source.sizes, torch.Generator().manual_seed(0)
    tokens = torch.randint(sizes.vocabulary, (2, 1, PROBE_ROWS), generator=generator)
    taps = torch.randn(1, PROBE_ROWS, len(drafter.taps) * sizes.hidden, generator=generator)
    context = _ProbeContext(positions=torch.arange(PROBE_ROWS)[None] ** 4)
    dtype = next(tensor.dtype for tensor in drafter.stored().values() if tensor.ndim > 1)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32, cache_enabled=False):
        if isinstance(drafter, BlockDrafter):
            return _probe_block(drafter, tokens[0], taps, context)
        first = drafter(tokens[0], drafter.read(taps), context)
        second = drafter(tokens[1], first.state, context)
    return _logits(drafter, torch.cat([first.hidden, second.hidden]))


def _probe_block(drafter: BlockDrafter, tokens: Tensor, taps: Tensor, context: "_ProbeContext") -> Tensor:
    """The logits and all else that drafts depend on, end to end. Here the rows do not attend to the context."""
    hidden = drafter.run(tokens, context)
    context_kv = [tensor for layer in drafter.context_kv(taps, context.positions) for tensor in layer]
    mask = drafter.embedding.weight[drafter.mask_token]
    heads = _logits(drafter, hidden), drafter.markov_bias(tokens), drafter.confidence(hidden, tokens)
    settings = drafter.settings
    layout = torch.tensor([settings.block_size, settings.first_draft, *drafter.causal])
    return torch.cat([part.flatten().float() for part in (*heads, *context_kv, mask, layout) if part is not None])


def _logits(drafter: TrainableDrafter, hidden: Tensor) -> Tensor:
    # A borrowed head is the same on both sides, so most of it can stay on disk.
    head = drafter.head.weight[:1024] if "head.weight" in drafter.borrowed else drafter.head.weight
    return F.linear(hidden.to(head.dtype), head).float()


@dataclass
class _ProbeContext:
    """Causal attention among a few rows that stand far apart, where RoPE's scaling and a window both show."""

    positions: Tensor
    window: int | None = None

    def attention(self, layer: int, window: int | None) -> "_ProbeContext":
        return _ProbeContext(self.positions, window)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        distance = self.positions.T - self.positions
        mask = (distance >= 0) & (distance < (self.window or torch.inf))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        output = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        return output.transpose(1, 2).flatten(2)

    def wanted(self, x: Tensor) -> Tensor:
        return x
