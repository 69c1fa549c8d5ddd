"""Samples side by side in one row of training. The one place where tokens are shifted against states."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from foredraft.data.corpus import Sample


@dataclass(frozen=True)
class Packed:
    """Row t of a sample takes the taps of position t and token t + 1, and predicts token t + 2.

    A chain at depth d stands on row `anchor + d`. All tensors but `anchors` are [rows, ...].
    """

    taps: Tensor
    tokens: Tensor
    labels: Tensor
    teacher: Tensor  # the target's normed last state at t + 1, from which it chose the label
    positions: Tensor
    room: Tensor  # how many rows of the same sample follow
    anchors: Tensor  # the rows whose token is part of the answer
    lengths: list[int]  # each sample's rows
    seed: int = 0  # for an objective that samples anchors


def pack(samples: Sequence[Sample], features: Sequence[tuple[Tensor, Tensor]]) -> Packed:
    """`features` holds the target's last state and taps for each sample, at all positions but the last."""
    texts = [torch.tensor(sample.prompt + sample.answer) for sample in samples]
    positions = [torch.arange(len(text) - 2) for text in texts]
    in_answer = torch.cat([rows >= len(sample.prompt) - 1 for rows, sample in zip(positions, samples, strict=True)])
    device = features[0][0].device
    return Packed(
        taps=torch.cat([taps[:-1] for _, taps in features]),
        tokens=torch.cat([text[1:-1] for text in texts]).to(device),
        labels=torch.cat([text[2:] for text in texts]).to(device),
        teacher=torch.cat([state[1:] for state, _ in features]),
        positions=torch.cat(positions).to(device),
        room=torch.cat([rows.flip(0) for rows in positions]).to(device),
        anchors=in_answer.nonzero()[:, 0].to(device),
        lengths=[len(rows) for rows in positions],
    )


def fill(indices: np.ndarray, lengths: np.ndarray, tokens: int) -> Iterator[list[int]]:
    """Consecutive batches of at most `tokens` tokens. A longer sample is a batch of its own."""
    batch: list[int] = []
    used = 0
    for index in indices.tolist():
        if batch and used + lengths[index] > tokens:
            yield batch
            batch, used = [], 0
        batch.append(index)
        used += lengths[index]
    if batch:
        yield batch
