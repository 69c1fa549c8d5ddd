"""The real speculator against recorded answers. Under greedy or shared-noise decoding the text does not depend
on the drafter, so this gives the rounds of a live run with no target in the loop."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.inference.loop import decode, finished
from foredraft.inference.messages import Answer, Draft, Request, Verdict, node_depths
from foredraft.inference.sampling import accept
from foredraft.inference.settings import MOST_BRANCH_TOKENS, DecodeSettings
from foredraft.inference.speculator.batch import DraftBatch
from foredraft.inference.speculator.fanout import Outcomes
from foredraft.inference.speculator.interface import Speculator, SpeculatorWrapper
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.verifier import Verifier
from foredraft.models.common.hardware import to_device
from foredraft.models.drafter import Drafter

BATCH_SIZE = 32
MOST_NODES = 1024  # in the drafts of one batch


class Recording(NamedTuple):
    prompt: list[int]
    answer: list[int]
    taps: Tensor  # [positions, width], up to the last position but one
    seed: int = 0


def record(verifier: Verifier, prompt: list[int], answer: list[int], seed: int = 0) -> Recording:
    return Recording(prompt, answer, verifier.features(prompt + answer[:-1])[1], seed)


def replay(recordings: Sequence[Recording], speculator: Speculator, settings: DecodeSettings) -> list[Answer]:
    """In batches of like length, because attention pays for the longest. The answers come in the order given."""
    settings = replace(settings, batch_size=max(settings.batch_size, _batch_size(settings)))
    order = sorted(range(len(recordings)), key=lambda index: len(recordings[index].prompt))
    ordered = [recordings[index] for index in order]
    requests = [Request(recording.prompt, len(recording.answer), seed=recording.seed) for recording in ordered]
    _, vocabulary = speculator.prepare(settings)
    verifier = RecordedVerifier(ordered, None if vocabulary is None else vocabulary.device)
    answers = finished(decode(requests, settings, verifier, speculator))
    return [replace(answer, index=index) for index, answer in sorted(zip(order, answers, strict=True))]


def _batch_size(settings: DecodeSettings) -> int:
    """Smaller for large drafts and budgets, so that a replay takes little more memory than a live run."""
    budget = int(settings.budget) if settings.mode == "ssd" else 1
    return min(BATCH_SIZE, MOST_NODES // settings.size, MOST_BRANCH_TOKENS // (budget * settings.size))


class OracleSpeculator(SpeculatorWrapper):
    """ssd in which every outcome was guessed. What it accepts less than sd is the cost of staleness alone."""

    def __init__(self, drafter: Drafter) -> None:
        self.local = LocalSpeculator(drafter)
        super().__init__(self.local)

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        def real_outcomes(batch: DraftBatch) -> Outcomes:
            real = {verdict.request: [verdict.node, verdict.tokens[-1]] for verdict in verdicts}
            rows = [[real.get(request, [0, 0])] for request in batch.ids]  # a request that has left gets any
            return Outcomes(*to_device(rows, batch.runner.cache.device).unbind(-1))

        self.local.guess(real_outcomes)
        return self.local.propose(verdicts)


class RecordedVerifier:
    def __init__(self, recordings: Sequence[Recording], device: torch.device | None = None) -> None:
        """A recording's taps are on `device` only while it is replayed."""
        self.recordings, self.device = recordings, device
        self.taps: dict[int, Tensor] = {}

    def begin(self, requests: Sequence[Request], rows: int, slots: int) -> None:
        """A recording needs no cache."""

    def join(self, active: list[Answer], joining: list[Answer]) -> list[Verdict]:
        self.taps = {answer.index: self.taps[answer.index] for answer in active}
        verdicts = []
        for answer in joining:
            prompt, tokens, taps, seed = self.recordings[answer.index]
            self.taps[answer.index] = taps = taps.to(self.device)
            verdicts.append(Verdict(answer.index, seed, 0, prompt + tokens[:1], taps[: len(prompt)]))
        return verdicts

    def verify(self, active: list[Answer], drafts: list[Draft]) -> list[Verdict]:
        verdicts = []
        for answer, draft in zip(active, drafts, strict=True):
            recording = self.recordings[answer.index]
            rest = recording.answer[len(answer.tokens) :]
            chosen = [rest[depth] if depth < len(rest) else -1 for depth in node_depths(draft)]
            path = accept(draft, chosen)
            taps = self.taps[answer.index][answer.length - 1 :][: len(path)]
            verdicts.append(Verdict(answer.index, recording.seed, path[-1], [chosen[node] for node in path], taps))
        return verdicts
