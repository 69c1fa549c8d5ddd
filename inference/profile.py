"""Fitting a drafter's `Profile` from one replay."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from foredraft.inference.fanout import Guesses
from foredraft.inference.lookup import Lookup
from foredraft.inference.messages import Answer, Draft, Verdict
from foredraft.inference.replay import Recording, replay
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator import Speculator
from foredraft.models.drafter import Drafter, Profile

TEMPERATURES = (1.0, 0.85, 1.2, 0.7, 1.4, 1.7, 2.0)  # a tie goes to the earlier
FANOUTS = (1, 2, 4, 8, 16)


def fit_profile(
    drafter: Drafter, recordings: Sequence[Recording], settings: DecodeSettings
) -> tuple[Profile, list[Answer]]:
    """Also returns the replayed answers. Their fan-out is ranked, at the temperature of the drafter's last profile."""
    probe = _Probe(drafter)
    answers = replay(recordings, probe, replace(settings, mode="ssd", fanout="ranked", fallback="redraft"))
    rounds = [each for answer in answers for each in answer.rounds]
    accepted = sum(each.accepted for each in rounds)
    rejected = sum(each.accepted < settings.depth for each in rounds)
    # Laplace's rule keeps every rate strictly between 0 and 1, however little was seen.
    misses = [(sum(rank >= size for rank in probe.ranks) + 1) / (len(probe.ranks) + 2) for size in FANOUTS]
    slope, intercept = np.polyfit(np.log(FANOUTS), np.log(misses), 1)
    profile = Profile(
        temperature=max(TEMPERATURES, key=probe.hits.__getitem__),
        acceptance=(accepted + 1) / (accepted + rejected + 2),
        miss=min(float(np.exp(intercept)), 1.0),
        power=max(float(-slope), 0.01),
        lookup_acceptance=_lookup_acceptance(recordings, settings.depth),
    )
    return profile, answers


class _Probe(Speculator):
    """Notes which temperatures would have hit, and at which rank the bonus token stood among the guesses."""

    def __init__(self, drafter: Drafter) -> None:
        super().__init__(drafter)
        self.hits: Counter[float] = Counter()
        self.ranks: list[int] = []
        self.guessed: dict[int, list[list[int]]] = {}
        self.chosen: dict[float, dict[int, set[tuple[int, int]]]] = {}

    def guess_count(self) -> int:
        return max(super().guess_count(), FANOUTS[-1])

    def score(self, guesses: Guesses) -> Tensor:
        self.guessed = dict(zip(self.texts, guesses.tokens.tolist(), strict=True))
        scores = {temperature: guesses.ranked(temperature) for temperature in TEMPERATURES}
        for temperature in TEMPERATURES:
            nodes, tokens = guesses.best(scores[temperature], int(self.settings.budget))
            rows = zip(self.texts, nodes.tolist(), tokens.tolist(), strict=True)
            self.chosen[temperature] = {request: set(zip(*outcomes, strict=True)) for request, *outcomes in rows}
        return super().score(guesses) if self.drafter.profile else scores[1.0]

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        for request, _, node, tokens, _ in verdicts:
            if request in self.guessed:
                guessed = self.guessed[request][node]
                self.ranks.append(guessed.index(tokens[-1]) if tokens[-1] in guessed else FANOUTS[-1])
                self.hits.update(t for t, chosen in self.chosen.items() if (node, tokens[-1]) in chosen[request])
        return super().propose(verdicts)


def _lookup_acceptance(recordings: Sequence[Recording], k: int) -> float:
    accepted, rejected = 1, 1
    for recording in recordings:
        text, at = Lookup(), 1
        text.tokens = recording.prompt + recording.answer[:1]
        while at < len(recording.answer):
            pairs = zip(text.continuation(k), recording.answer[at:], strict=False)
            run = next((place for place, (drafted, real) in enumerate(pairs) if drafted != real), k)
            accepted, rejected = accepted + min(run, len(recording.answer) - at), rejected + (run < k)
            text.tokens += recording.answer[at : at + run + 1]
            at += run + 1
    return accepted / (accepted + rejected)
