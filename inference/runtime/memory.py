"""What a round takes beside weights and caches, so that settings which cannot fit are refused before they run."""

import torch

from foredraft.inference.settings import DecodeSettings

# A logit in the model's dtype and in float32. Sampling adds scores, noise, and the hashes behind that.
GREEDY_LOGIT_BYTES, SAMPLED_LOGIT_BYTES = 8, 24


def logit_bytes(rows: int, vocabulary: int, sampled: bool = False) -> int:
    """For choosing a token at each of `rows`."""
    return rows * vocabulary * (SAMPLED_LOGIT_BYTES if sampled else GREEDY_LOGIT_BYTES)


def branch_bytes(settings: DecodeSettings, vocabulary: int, state_bytes: int) -> int:
    """What ssd keeps of one request until its verdict comes: the glue's logits, and every branch."""
    probabilities = vocabulary * torch.float32.itemsize if settings.samples_drafts else 0
    branches = int(settings.budget) * settings.size * (state_bytes + probabilities)
    return logit_bytes(settings.size + 1, vocabulary) + branches
