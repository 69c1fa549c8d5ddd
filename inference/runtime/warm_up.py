"""What to run before the clock does, so that no timed round has to capture a CUDA graph."""

from collections.abc import Sequence
from itertools import cycle, islice, product

import torch

from foredraft.inference.messages import Request
from foredraft.inference.runtime.cuda_graphs import MOST_SHAPES
from foredraft.inference.runtime.kv_cache import DEVICE_GRANULE, causal_rows
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.target import Target

SHORT_PROMPT, SHORT_ANSWER = 32, 24  # tokens
HEADROOM = 64  # slots, so that a later mode with longer drafts does not move the cache, and lose its graphs
TARGETS_SHAPES = MOST_SHAPES // 3  # for one mode, since ar, sd and ssd may take turns


def short_requests(requests: Sequence[Request], length: int | None = None) -> list[Request]:
    """Each prompt is cut short, or else repeated so that the text ends at `length`."""
    short = []
    for request in requests:
        new_tokens = min(request.max_new_tokens, SHORT_ANSWER)
        prompt = request.prompt[:SHORT_PROMPT]
        if length is not None:
            prompt = list(islice(cycle(request.prompt), max(length - new_tokens, 1)))
        short.append(Request(prompt, new_tokens, penalties=request.penalties))
    return short


def text_lengths(requests: Sequence[Request]) -> list[int]:
    """A graph serves one granule of lengths. These fall into each that the requests can reach."""
    shortest = min(len(request.prompt) for request in requests)
    longest = max(request.longest for request in requests)
    return [*range(shortest, longest, DEVICE_GRANULE), longest]


@torch.inference_mode()
def capture_passes(
    target: Target, settings: DecodeSettings, taps: tuple[int, ...], rows: int, lengths: list[int]
) -> None:
    """Score a draft of every size, at every length, for every batch that is left as answers end. The fullest first."""
    sizes = [0] if settings.mode == "ar" else range(settings.size + 1) if settings.cutoffs else [settings.size]
    for requests, length, size in islice(product(range(rows, 0, -1), lengths, sizes), TARGETS_SHAPES):
        tokens = torch.zeros(requests, size + 1, dtype=torch.long, device=target.device)
        positions, tree_mask = causal_rows(tokens.new_full((requests,), length - 1), size + 1)
        for _ in range(2):  # a shape is captured when it comes back
            target.score(tokens, positions, tree_mask, [length - 1] * requests, taps)
