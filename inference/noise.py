"""Randomness as a function of seed, position and token id: the same on every device and in every batch."""

from torch import Tensor

# Streams. Rejection sampling needs its three draws to be independent of each other.
CHOICE, DRAFT, ACCEPT = range(3)


def keys(seeds: Tensor, positions: Tensor, stream: int = CHOICE) -> Tensor:
    """A key for each of `positions` [requests, rows], from `seeds` [requests]."""
    return _mix(_mix(_mix(seeds.int()) + stream)[:, None] + positions.int())


def subkeys(keys: Tensor, number: int) -> Tensor:
    return _mix(keys + number)


def uniform(keys: Tensor) -> Tensor:
    return (keys & 0x7FFFFFFF).float().add_(0.5).mul_(2**-31).clamp_(max=1 - 2**-24)


def gumbel(keys: Tensor, ids: Tensor) -> Tensor:
    """Noise [..., tokens]. Adding it to log-probabilities and taking the argmax draws a sample."""
    # The winners come from the smallest uniforms, where float32 is finest.
    return uniform(_mix(keys[..., None] ^ _mix(ids.int()))).neg_().log1p_().neg_().log_().neg_()


def _mix(x: Tensor) -> Tensor:
    """An integer hash with Wellons's lowbias32 constants. The masks make the shifts unsigned."""
    x = x ^ (x >> 16).bitwise_and_(0xFFFF)
    x *= 0x7FEB352D
    x ^= (x >> 15).bitwise_and_(0x1FFFF)
    x *= 0x846CA68B - 2**32
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    return x
