"""The batches of a run, in an order that follows from the seed alone, with the target run online."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice, tee
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foredraft.data.corpus import Corpus, Sample
from foredraft.data.packing import Packed, fill, pack
from foredraft.train.features import Features, Reader
from foredraft.train.phases import Phase
from foredraft.train.settings import TrainSettings

PROMPT_END = 4  # rows that open the assistant's turn, which no gap may part from the answer


class Order:
    """Which samples each pass takes, in the last of a run's `phases`."""

    def __init__(
        self, corpus: Corpus, settings: TrainSettings, seed: int, ranks: int, phases: Sequence[Phase] = ()
    ) -> None:
        self.corpus, self.settings, self.seed = corpus, settings, seed
        self.phases = list(phases) or [Phase(0, corpus.shards, {})]
        # The first phase's data decides what is held out, so no sample changes sides when the run grows.
        split = corpus.split(settings.validation_prompts, settings.test_prompts, self.phases[0].shards)
        self.training, self.validation = split.training, split.validation
        self.batches_a_step = ranks * settings.accumulation
        self.first_step = self.phases[-1].first_step
        # More epochs continue the order of batches. More data starts it again, with the count of epochs.
        self.first_epoch_step = next(phase.first_step for phase in self.phases if phase.shards == corpus.shards)
        self.epoch_batches = [sum(1 for _ in self._epoch(epoch)) for epoch in range(settings.epochs)]
        self.steps = settings.steps or self.first_epoch_step + math.ceil(sum(self.epoch_batches) / self.batches_a_step)

    def _epoch(self, epoch: int) -> Iterator[list[int]]:
        order = np.random.default_rng([self.seed, epoch]).permutation(self.training)
        return fill(order, self.corpus.prompt_lengths + self.corpus.answer_lengths, self.settings.batch_tokens)

    def from_step(self, first: int) -> Iterator[list[list[int]]]:
        """For each step, the batches of all ranks, as indices of samples. Every rank always has as many."""
        taken = (first - self.first_epoch_step) * self.batches_a_step
        batches = islice(chain.from_iterable(map(self._epoch, count())), taken, None)
        return (list(islice(batches, self.batches_a_step)) for _ in range(first, self.steps))

    def anchors(self, batches: list[list[int]]) -> int:
        return sum(int(self.corpus.answer_lengths[index]) - 1 for batch in batches for index in batch)

    def packed(self, batch: list[int]) -> Any:
        """What the model takes. One that holds the target takes the samples themselves."""
        return [self.corpus[index] for index in batch]

    def draft_vocabulary(self, vocabulary: int, size: int | None) -> Tensor:
        """From the first phase's answers, so it stays when the run grows."""
        first_phase = self.training[self.training < self.corpus.samples_in(self.phases[0].shards)]
        return _most_frequent(self.corpus.token_counts(first_phase, vocabulary), np.arange(vocabulary), size)

    def frequent_tokens(self, vocabulary: int, size: int | None, among: Tensor) -> Tensor:
        """The ids `among` these that the training answers use most."""
        return _most_frequent(self.corpus.token_counts(self.training, vocabulary), among.numpy(), size)


class Feed(Order):
    def __init__(
        self,
        corpus: Corpus,
        reader: Reader,
        settings: TrainSettings,
        seed: int,
        ranks: int,
        identity: dict[str, Any] | None = None,
        phases: Sequence[Phase] = (),
        rank: int = 0,
    ) -> None:
        """Only with the target's `identity` can its states outlast the run, on disk or in a sweep."""
        super().__init__(corpus, settings, seed, ranks, phases)
        self.rank, self.ranks = rank, ranks
        self._coming: Iterator[tuple[list[int], list[tuple[Tensor, Tensor]]]] = iter(())
        batches = (self.steps - self.first_epoch_step) * self.batches_a_step
        self.features = Features(reader, identity, corpus, settings, revisits=batches > self.epoch_batches[0])
        used = chain(self.validation, *islice(self._epoch(0), batches))
        self.features.make_room(_target_input(corpus[index]) for index in used)

    def from_step(self, first: int) -> Iterator[list[list[int]]]:
        """From now on the target is asked ahead for this rank's batches."""
        steps = super().from_step(first)
        ours, ahead = tee(batch for batches in steps for batch in batches[self.rank :: self.ranks])
        features = self.features.stream(map(self._texts, ahead))
        self._coming = ((batch, next(features)) for batch in ours)
        return super().from_step(first)

    def _texts(self, batch: list[int]) -> list[list[int]]:
        return [_target_input(self.corpus[index]) for index in batch]

    def packed(self, batch: list[int]) -> Packed:
        samples = super().packed(batch)
        expected, features = next(self._coming, (None, []))
        if expected != batch:
            features = self.features(self._texts(batch))
        random = Random(repr((self.seed, batch)))
        return with_gaps(pack(samples, features), samples, self.settings.position_gap, random)


def with_gaps(packed: Packed, samples: Sequence[Sample], gap: int, random: Random) -> Packed:
    """Half the prompts seem longer than they are: their positions jump twice, each time by less than `gap`."""
    shifts = [torch.zeros(rows, dtype=torch.long) for rows in packed.lengths]
    for shift, (prompt, _) in zip(shifts, samples, strict=True):
        if gap and len(prompt) > 1 + PROMPT_END and random.random() < 0.5:
            for _ in range(2):
                start = random.randrange(1, len(prompt) - PROMPT_END)
                shift[start:] += random.randrange(gap)
    return replace(packed, positions=packed.positions + torch.cat(shifts).to(packed.positions.device))


def _most_frequent(counts: np.ndarray, ids: np.ndarray, size: int | None) -> Tensor:
    """Ascending. Ties go to low ids, which BPE gives to common text."""
    ranked = ids[np.argsort(-counts[ids], kind="stable")]
    return torch.from_numpy(np.sort(ranked[:size]))


def _target_input(sample: Sample) -> list[int]:
    return (sample.prompt + sample.answer)[:-1]
