"""Fitting a drafter's `Profile` on recorded answers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from foredraft.inference.evaluation.metrics import all_rounds
from foredraft.inference.messages import Answer, Draft, Round, Verdict
from foredraft.inference.replay import Recording, replay
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.batch import DraftBatch
from foredraft.inference.speculator.fanout import Outcomes, ranked
from foredraft.inference.speculator.interface import SpeculatorWrapper
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speculator.lookup import Lookup
from foredraft.inference.speculator.mixture import COPIES, Evidence, fit_mixture
from foredraft.inference.speculator.runner import DraftRunner, block_settings, longest_draft
from foredraft.models.drafter import ASSUMED_PROFILE, Drafter, Profile

GUESS_COUNTS = (1, 2, 4, 8, 16)  # at which the miss rate is measured
FITTED_TOKENS = 4  # of the drafter's best at each position

# For a drafter that comes without a profile, the engine fits one on the target's answers to these.
CALIBRATION_TOKENS = 48
CALIBRATION_PROMPTS = (
    "Why does bread go stale faster in the fridge?",
    "Write a function that merges two sorted lists.",
    "A tank fills at 12 litres a minute and leaks 3. How long until it holds 180 litres?",
    "Draft a short note that moves a meeting to Thursday.",
    "Compare renting and buying a bicycle for a summer.",
    "Tell a story about a lighthouse keeper's cat.",
)


class Fitted(NamedTuple):
    profile: Profile
    answers: list[Answer]  # replayed under ssd, with copying
    alone: list[Answer]  # replayed under sd, with the drafter alone


def fit_profile(drafter: Drafter, recordings: Sequence[Recording], settings: DecodeSettings) -> Fitted:
    """The drafter keeps the new profile. Its old one plays no part."""
    speculator = LocalSpeculator(drafter)
    probe = _RankProbe(speculator)
    k = settings.depth_within(longest_draft(drafter))
    settings = replace(settings, k=k, fanout_rule=None, fallback="auto")
    mixture = fit_mixture(pair for recording in recordings for pair in _evidence(speculator.runner, recording))
    drafter.profile = replace(ASSUMED_PROFILE, mixture=mixture)
    alone = replay(recordings, speculator, replace(settings, mode="sd", copy=False))
    answers = replay(recordings, probe, replace(settings, mode="ssd", copy=True))
    # Laplace's rule keeps every rate strictly between 0 and 1, however little was seen.
    misses = [(sum(rank >= count for rank in probe.ranks) + 1) / (len(probe.ranks) + 2) for count in GUESS_COUNTS]
    slope, intercept = np.polyfit(np.log(GUESS_COUNTS), np.log(misses), 1)
    copying, staleness, blindness = all_rounds(answers), 0.0, 0.0
    if block_settings(drafter):  # it loses far more to stale taps than the others, so sd is replayed apart
        stale, copying = copying, all_rounds(replay(recordings, speculator, replace(settings, mode="sd", copy=True)))
        after_hit = _acceptance([round_ for round_ in stale if round_.hit], k)
        after_miss = _acceptance([round_ for round_ in stale if round_.hit is False], k)
        staleness, blindness = 1 - after_hit / _acceptance(copying, k), 1 - after_miss / after_hit
    reached = _reached(copying, k)
    drafter.profile = Profile(
        acceptance=_acceptance(all_rounds(alone), k),
        miss=min(float(np.exp(intercept)), 1.0),
        power=max(float(-slope), 0.01),
        lookup_acceptance=_lookup_acceptance(recordings, k),
        copying_acceptance=tuple((reached[depth + 1] + 1) / (reached[depth] + 2) for depth in range(k)),
        mixture=mixture,
        staleness=staleness,
        blindness=blindness,
    )
    return Fitted(drafter.profile, answers, alone)


def _acceptance(rounds: list[Round], k: int) -> float:
    """Of a token, given that those before it were accepted."""
    reached = _reached(rounds, k)
    return (sum(reached[1:]) + 1) / (sum(reached[:-1]) + 2)


def _reached(rounds: list[Round], k: int) -> list[int]:
    """How many rounds accepted at least 0, 1, ... K tokens."""
    return [sum(round_.accepted >= least for round_ in rounds) for least in range(k + 1)]


@torch.inference_mode()
def _evidence(runner: DraftRunner, recording: Recording) -> Iterator[tuple[Evidence, int]]:
    """At each position of the answer that could be drafted, from the real taps, with the token that came there."""
    prompt, answer = recording.prompt, recording.answer
    if len(answer) == 1:
        return
    logits = runner.text_logits(prompt + answer[:-1], recording.taps[:-1], len(answer) - 1)
    text = Lookup(prompt)
    matches = []
    for token in answer[:-1]:
        text.extend([token])
        matches.append(text.matches(most=COPIES))
    yield from zip(runner.scorer.evidence(logits, matches, FITTED_TOKENS), answer[1:], strict=True)


class _RankProbe(SpeculatorWrapper):
    """Guesses by the `ranked` rule, and notes at which rank the bonus token stood among its node's guesses."""

    def __init__(self, local: LocalSpeculator) -> None:
        super().__init__(local)
        self.local = local
        self.ranks: list[int] = []

    def propose(self, verdicts: list[Verdict]) -> list[Draft]:
        self.local.guess(lambda batch: self._fan_out(batch, verdicts))
        return self.local.propose(verdicts)

    def _fan_out(self, batch: DraftBatch, verdicts: list[Verdict]) -> Outcomes:
        budget = int(batch.settings.budget)
        guesses = batch.guesses(max(budget, GUESS_COUNTS[-1]), copies=True)
        tokens = dict(zip(batch.ids, guesses.tokens.tolist(), strict=True))
        for verdict in verdicts:
            if verdict.request in tokens:
                guessed, bonus = tokens[verdict.request][verdict.node], verdict.tokens[-1]
                self.ranks.append(guessed.index(bonus) if bonus in guessed else GUESS_COUNTS[-1])
        return guesses.best(ranked(guesses, batch.runner.scorer.profile, batch.settings), budget)


def _lookup_acceptance(recordings: Sequence[Recording], k: int) -> float:
    accepted, rejected = 1, 1
    for recording in recordings:
        text = Lookup(recording.prompt + recording.answer[:1])
        rest = recording.answer[1:]
        while rest:
            pairs = zip(text.continuation(k), rest, strict=False)
            agreed = next((depth for depth, (drafted, real) in enumerate(pairs) if drafted != real), k)
            accepted += min(agreed, len(rest))
            rejected += agreed < k
            text.extend(rest[: agreed + 1])
            rest = rest[agreed + 1 :]
    return accepted / (accepted + rejected)
