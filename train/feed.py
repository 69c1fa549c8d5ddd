"""The batches of a run, in an order that follows from the seed alone, with the target run online."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foredraft.data.corpus import Corpus, Sample
from foredraft.data.packing import Packed, fill, pack
from foredraft.inference.verifier import Verifier
from foredraft.train.features import Features
from foredraft.train.settings import TrainSettings

PROMPT_END = 4  # rows, which open the assistant's turn and so always stand next to the answer


class Order:
    """Which samples each pass takes."""

    def __init__(self, corpus: Corpus, settings: TrainSettings, seed: int, ranks: int) -> None:
        self.corpus, self.settings, self.seed = corpus, settings, seed
        self.training, self.validation, _ = corpus.split(settings.validation_prompts, settings.test_prompts)
        self.groups_a_step = ranks * settings.accumulation
        self.epochs = [sum(1 for _ in self._epoch(epoch)) for epoch in range(settings.epochs)]
        self.steps = settings.steps or -(-sum(self.epochs) // self.groups_a_step)

    def _epoch(self, epoch: int) -> Iterator[list[int]]:
        order = np.random.default_rng([self.seed, epoch]).permutation(self.training)
        return fill(order, self.corpus.prompt_lengths + self.corpus.answer_lengths, self.settings.batch_tokens)

    def from_step(self, first: int) -> Iterator[list[list[int]]]:
        """For each step, the groups of samples of all ranks. Every rank always has as many as the others."""
        groups = islice((group for epoch in count() for group in self._epoch(epoch)), first * self.groups_a_step, None)
        return (list(islice(groups, self.groups_a_step)) for _ in range(first, self.steps))

    def anchors(self, groups: list[list[int]]) -> int:
        return sum(int(self.corpus.answer_lengths[index]) - 1 for group in groups for index in group)

    def packed(self, group: list[int]) -> Any:
        """What the model takes. One that holds the target takes the samples themselves."""
        return [self.corpus[index] for index in group]

    def frequent_tokens(self, vocabulary: int, size: int | None, among: Tensor | None = None) -> Tensor:
        """The ids that the training answers use most, ascending. Ties go to low ids, which BPE gives to common text."""
        counts = self.corpus.token_counts(self.training, vocabulary)
        ids = np.arange(vocabulary) if among is None else among.numpy()
        return torch.from_numpy(np.sort(ids[np.argsort(-counts[ids], kind="stable")[:size]]))


class Feed(Order):
    def __init__(
        self,
        corpus: Corpus,
        verifier: Verifier,
        settings: TrainSettings,
        seed: int,
        ranks: int,
        identity: dict[str, Any] | None = None,
    ) -> None:
        """Only with the target's `identity` can its states outlast the run, on disk or in a sweep."""
        super().__init__(corpus, settings, seed, ranks)
        self.verifier, groups = verifier, self.steps * self.groups_a_step
        self.features = Features(verifier, identity, corpus.folder, settings, again=groups > self.epochs[0])
        self.features.make_room(_read(corpus[i]) for i in chain(self.validation, *islice(self._epoch(0), groups)))

    def packed(self, group: list[int]) -> Packed:
        samples = super().packed(group)
        packed = pack(samples, self.features([_read(sample) for sample in samples]))
        return with_gaps(packed, samples, self.settings.position_gap, Random(repr((self.seed, group))))


def with_gaps(packed: Packed, samples: Sequence[Sample], gap: int, random: Random) -> Packed:
    """Half the prompts seem longer than they are: their positions jump twice, each time by less than `gap`."""
    jumps = [torch.zeros(rows, dtype=torch.long) for rows in packed.lengths]
    for own, (prompt, _) in zip(jumps, samples, strict=True):
        if gap and len(prompt) > 1 + PROMPT_END and random.random() < 0.5:
            for _ in range(2):
                own[random.randrange(1, len(prompt) - PROMPT_END) :] += random.randrange(gap)
    return replace(packed, positions=packed.positions + torch.cat(jumps).to(packed.positions.device))


def _read(sample: Sample) -> list[int]:
    return (sample.prompt + sample.answer)[:-1]
