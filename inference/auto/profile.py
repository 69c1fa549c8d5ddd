"""Fitting a drafter's `Profile` on recorded answers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from foredraft.inference.messages import Answer, Draft, Verdict
from foredraft.inference.replay import Recording, replay
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.fanout import Guesses
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speculator.lookup import Lookup
from foredraft.inference.speculator.mixture import COPIES, Evidence, fit_mixture
from foredraft.inference.speculator.runner import DraftRunner
from foredraft.models.common.hardware import to_device
from foredraft.models.drafter import ASSUMED_PROFILE, Drafter, Profile

FANOUTS = (1, 2, 4, 8, 16)
FITTED_TOKENS = 4  # of the drafter's best at each position


class Fitted(NamedTuple):
    profile: Profile
    answers: list[Answer]  # replayed under ssd, with copying
    alone: list[Answer]  # replayed under sd, with the drafter alone


def fit_profile(drafter: Drafter, recordings: Sequence[Recording], settings: DecodeSettings) -> Fitted:
    """The drafter keeps the new profile. What it had before is of no account."""
    probe, k = _Probe(drafter), settings.depth
    mixture = fit_mixture(pair for recording in recordings for pair in _evidence(probe.runner, recording))
    drafter.profile = replace(ASSUMED_PROFILE, mixture=mixture)
    alone = replay(recordings, probe, replace(settings, mode="sd", copy=False))
    answers = replay(recordings, probe, replace(settings, mode="ssd", copy=True, fanout="ranked", fallback="redraft"))
    # Laplace's rule keeps every rate strictly between 0 and 1, however little was seen.
    misses = [(sum(rank >= size for rank in probe.ranks) + 1) / (len(probe.ranks) + 2) for size in FANOUTS]
    slope, intercept = np.polyfit(np.log(FANOUTS), np.log(misses), 1)
    reached_alone, reached = _reached(alone, k), _reached(answers, k)
    drafter.profile = Profile(
        acceptance=(sum(reached_alone[1:]) + 1) / (sum(reached_alone[:-1]) + 2),
        miss=min(float(np.exp(intercept)), 1.0),
        power=max(float(-slope), 0.01),
        lookup_acceptance=_lookup_acceptance(recordings, k),
        copying_acceptance=tuple((reached[place + 1] + 1) / (reached[place] + 2) for place in range(k)),
        mixture=mixture,
    )
    return Fitted(drafter.profile, answers, alone)


def _reached(answers: list[Answer], k: int) -> list[int]:
    """How many rounds accepted at least 0, 1, ... K tokens."""
    accepted = [each.accepted for answer in answers for each in answer.rounds]
    return [sum(count >= least for count in accepted) for least in range(k + 1)]


@torch.inference_mode()
def _evidence(runner: DraftRunner, recording: Recording) -> Iterator[tuple[Evidence, int]]:
    """At each position of the answer that could be drafted, from the real taps, with the token that came there."""
    text, first = recording.prompt + recording.answer, len(recording.prompt) + 1
    if len(text) == first:
        return
    tokens = to_device([text[runner.unread : -1]], runner.device)
    taps = recording.taps[:-1].to(runner.cache.kv) if runner.unread else runner.cache.kv.new_zeros(len(text) - 1, 0)
    runner.cache.reserve(1, len(text))
    _, hidden = runner.cache.fill(runner.settle, 0, 0, tokens, taps[None])
    lookup, matches = Lookup(recording.prompt), []
    for token in recording.answer[:-1]:
        lookup.extend([token])
        matches.append(lookup.matches(most=COPIES))
    logits = runner.drafter.head(hidden[0, first - len(text) :])
    yield from zip(runner.evidence(logits, matches, FITTED_TOKENS), text[first:], strict=True)


class _Probe(LocalSpeculator):
    """Notes at which rank the bonus token stood among the guesses."""

    def __init__(self, drafter: Drafter) -> None:
        super().__init__(drafter)
        self.ranks: list[int] = []
        self.guessed: dict[int, list[list[int]]] = {}

    def guess_count(self) -> int:
        return max(super().guess_count(), FANOUTS[-1])

    def score(self, guesses: Guesses) -> Tensor:
        self.guessed = dict(zip(self.texts, guesses.tokens.tolist(), strict=True))
        return super().score(guesses)

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        for request, _, node, tokens, _ in verdicts:
            if request in self.guessed:
                guessed = self.guessed[request][node]
                self.ranks.append(guessed.index(tokens[-1]) if tokens[-1] in guessed else FANOUTS[-1])
        return super().propose(verdicts)


def _lookup_acceptance(recordings: Sequence[Recording], k: int) -> float:
    accepted, rejected = 1, 1
    for recording in recordings:
        text, at = Lookup(recording.prompt + recording.answer[:1]), 1
        while at < len(recording.answer):
            pairs = zip(text.continuation(k), recording.answer[at:], strict=False)
            run = next((place for place, (drafted, real) in enumerate(pairs) if drafted != real), k)
            accepted, rejected = accepted + min(run, len(recording.answer) - at), rejected + (run < k)
            text.extend(recording.answer[at : at + run + 1])
            at += run + 1
    return accepted / (accepted + rejected)
