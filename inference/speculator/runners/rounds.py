"""The verdicts of a batch, in the form in which a runner caches them."""

from torch import Tensor

from foredraft.inference.messages import Verdict
from foredraft.inference.runtime.kv_cache import KVCache
from foredraft.inference.settings import DecodeSettings


def joining(verdicts: list[Verdict], lengths: list[int]) -> list[bool]:
    """For each verdict, whether it is its request's first, and so holds the whole text."""
    return [len(verdict.tokens) == length for verdict, length in zip(verdicts, lengths, strict=True)]


def padded_taps(verdicts: list[Verdict], joins: list[bool], cache: KVCache, settings: DecodeSettings) -> Tensor:
    """[requests, tokens, width]. Joining requests run along as padding, which their prefill overwrites."""
    rounds = {row: verdict for row, verdict in enumerate(verdicts) if not joins[row]}
    tokens = max(len(verdict.tokens) for verdict in rounds.values())
    if cache.graphs:  # few shapes. A busy service may bring two rounds at once
        tokens += -tokens % (settings.depth + 1)
    taps = cache.kv.new_zeros(len(verdicts), tokens, verdicts[0].taps.shape[-1])
    for row, verdict in rounds.items():
        taps[row, : len(verdict.tokens)] = verdict.taps
    return taps
