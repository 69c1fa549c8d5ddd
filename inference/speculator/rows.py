"""What `TreeBuilder` grows drafts from, however the drafter gets from one depth to the next."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from foredraft.inference.messages import Verdict
from foredraft.inference.sampling import with_shared_noise
from foredraft.inference.settings import DecodeSettings, Sampling
from foredraft.inference.speculator.mixture import Candidate, CandidateScorer
from foredraft.inference.speculator.paths import DraftPath, DraftTrees
from foredraft.inference.speculator.tree import TreeBuilder
from foredraft.models.common.hardware import to_device


class Samplers(NamedTuple):
    """How each request of a batch chooses its tokens."""

    samplings: tuple[Sampling, ...]
    seeds: Tensor  # [requests]

    @classmethod
    def of(cls, verdicts: list[Verdict], settings: DecodeSettings, device: torch.device) -> "Samplers":
        samplings = tuple(verdict.sampling or settings.sampling for verdict in verdicts)
        return cls(samplings, to_device([verdict.seed for verdict in verdicts], device))

    def select(self, requests: list[int]) -> "Samplers":
        seeds = self.seeds[to_device(requests, self.seeds.device)]
        return Samplers(tuple(self.samplings[request] for request in requests), seeds)


@dataclass(frozen=True)
class NextTokens:
    """The drafter's prediction at some places in each request's text."""

    scorer: CandidateScorer
    settings: DecodeSettings
    samplers: Samplers
    logits: Tensor  # [requests, rows, draft vocabulary]
    next_positions: Tensor  # [requests, rows]: where in its text the token stands that each row predicts

    def candidates(self, paths: list[DraftPath], count: int) -> list[list[Candidate]]:
        return self.scorer.candidates(self.noisy_logits(), [path.matches for path in paths], count)

    def noisy_logits(self) -> Tensor:
        """Logits of the token that the target will choose. Shared noise is known beforehand, so it is added."""
        samplings, seeds = self.samplers
        if self.settings.sampler != "shared" or not any(sampling.temperature for sampling in samplings):
            return self.logits
        return with_shared_noise(self.logits, seeds, self.next_positions, self.scorer.drafter.vocabulary, samplings)


@dataclass(frozen=True)
class DraftRows(NextTokens, ABC):
    """Implements `Roots`. The rows that have grown from one root stand together."""

    state: Tensor  # [requests, rows, width]: what a row's children take. `width` may be 0

    @property
    @abstractmethod
    def tensors(self) -> tuple[Tensor, ...]:
        """All that differs by root. Each is [requests, roots or rows, ...]."""

    @abstractmethod
    def with_tensors(self, *tensors: Tensor) -> Self:
        """Other rows of the same requests, in the form of `tensors`."""

    @abstractmethod
    def extend(self, parents: Tensor | None, tokens: Tensor) -> Self:
        """One depth more: each of `tokens` follows the row that `parents` names, or by default the row in its place."""

    @abstractmethod
    def as_one_graph(self, key: Hashable, work: Callable[..., tuple], *inputs: Tensor) -> tuple:
        """`work(rows, *inputs)`, which grows whole drafts from these rows, as one CUDA graph where that is possible."""

    def confidences(self, tokens: Tensor) -> list[float] | None:
        """If the drafter can tell: for each row, the probability that the draft after its token is accepted."""
        return None

    def start(self, paths: list[DraftPath]) -> TreeBuilder:
        return TreeBuilder(self, paths)

    def draft(self, paths: list[DraftPath]) -> DraftTrees:
        if not self.settings.drafter_alone:  # the host has a part in each depth, so they cannot be one CUDA graph
            return TreeBuilder(self, paths).finish()
        samplings, seeds = self.samplers

        def all_depths(rows: DraftRows, seeds: Tensor, *tensors: Tensor) -> tuple:
            roots = replace(rows.with_tensors(*tensors), samplers=Samplers(samplings, seeds))
            return TreeBuilder(roots, paths).finish_on_device()

        return DraftTrees.fetch(*self.as_one_graph((repr(self.settings), samplings), all_depths, seeds, *self.tensors))
