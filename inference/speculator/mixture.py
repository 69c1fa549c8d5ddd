"""The probability that the target chooses a token, from two sources: the drafter, and copies from the text.

It is a logistic model in two steps. The first weighs each copy against all other tokens, and the second calibrates
the drafter's probabilities among those others.
"""

import math
from collections.abc import Iterable, Sequence
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.inference.sampling import top
from foredraft.inference.speculator.lookup import Match
from foredraft.models.common.hardware import to_device
from foredraft.models.drafter import ASSUMED_PROFILE, Drafter, Mixture, Profile

COPIES = 3  # that are weighed at each position
LONG_MATCH = 8  # tokens, from which a copy is trusted without asking the drafter
FLOOR = 1e-4  # of a probability whose logarithm is taken
PRIOR_STRENGTH = 5.0  # how firmly a fit on few tokens keeps to the default weights


class Candidate(NamedTuple):
    prob: float
    token: int
    copied: bool = False


class Evidence(NamedTuple):
    """What is known at one position."""

    matches: list[Match]
    match_probs: list[float | None]  # the drafter's for each; None for a token outside its vocabulary
    tokens: list[int]  # the drafter's best
    probs: list[float]

    @property
    def rest(self) -> float:
        """The drafter's probability of all tokens that are not copies."""
        return max(1 - sum(prob for prob in self.match_probs if prob), FLOOR)

    def copy_features(self) -> list[list[float]]:
        log_rest = math.log(self.rest)
        return [
            [
                1.0,
                math.log(match.length),
                math.log(match.times),
                math.log1p(match.rivals),
                math.log(match.distance),
                float(rank > 0),
                float(prob is None),
                0.0 if prob is None else math.log(prob + FLOOR) - log_rest,
            ]
            for rank, (match, prob) in enumerate(zip(self.matches, self.match_probs, strict=True))
        ]

    def drafter_log_odds(self) -> dict[int, float]:
        """Of the drafter's best tokens that are not copies, among all such tokens."""
        copies = [match.token for match in self.matches]
        rest = self.rest
        return {
            token: math.log((prob + FLOOR**2) / max(rest - prob, FLOOR * rest))
            for token, prob in zip(self.tokens, self.probs, strict=True)
            if token not in copies
        }


def mix(mixture: Mixture, evidence: Evidence) -> list[Candidate]:
    """The copies and the drafter's tokens, best first."""
    copy_odds = [math.exp(sum(map(mul, mixture.copy, features))) for features in evidence.copy_features()]
    total = 1 + sum(copy_odds)
    copies = zip(copy_odds, evidence.matches, strict=True)
    candidates = [Candidate(odds / total, match.token, copied=True) for odds, match in copies]
    bias, slope = mixture.own
    for token, log_odds in evidence.drafter_log_odds().items():
        candidates.append(Candidate(1 / (1 + math.exp(-bias - slope * log_odds)) / total, token))
    return sorted(candidates, reverse=True)


class CandidateScorer:
    """Turns a drafter's logits and the text's matches into candidates, on the host."""

    def __init__(self, drafter: Drafter) -> None:
        self.drafter = drafter
        self.token_ids: list[int] = drafter.vocabulary.tolist()
        self.columns: list[int] = drafter.columns().tolist()

    @property
    def profile(self) -> Profile:
        return self.drafter.profile or ASSUMED_PROFILE

    def candidates(self, logits: Tensor, matches: Sequence[list[Match]], count: int) -> list[list[Candidate]]:
        """For each row of `logits` [requests, rows, draft vocabulary], request after request."""
        mixture = self.profile.mixture
        return [mix(mixture, evidence) for evidence in self.evidence(logits.flatten(0, 1), matches, count)]

    def evidence(self, logits: Tensor, matches: Sequence[list[Match]], count: int) -> list[Evidence]:
        """For each row of `logits` [rows, draft vocabulary], with the drafter's `count` best tokens."""
        probs = logits.softmax(-1, dtype=torch.float32)
        top_probs, top_columns = (part.tolist() for part in top(probs, min(count, len(self.token_ids))))
        match_columns = [[self._column(match.token) for match in row] for row in matches]
        index = [[max(column, 0) for column in row] + [0] * (COPIES - len(row)) for row in match_columns]
        gathered = probs.gather(1, to_device(index, probs.device)).tolist()
        evidence = []
        for row, columns in enumerate(match_columns):
            match_probs = [None if column < 0 else prob for column, prob in zip(columns, gathered[row], strict=False)]
            tokens = [self.token_ids[column] for column in top_columns[row]]
            evidence.append(Evidence(matches[row], match_probs, tokens, top_probs[row]))
        return evidence

    def _column(self, token: int) -> int:
        """Or -1. A language model's vocabulary may be padded less than the target's."""
        return self.columns[token] if token < len(self.columns) else -1


def fit_mixture(seen: Iterable[tuple[Evidence, int]]) -> Mixture:
    """By maximum likelihood, from the evidence at each position and the token that the target chose there."""
    copy_choices: list[_Choice] = []
    drafter_choices: list[_Choice] = []
    long_matches: list[bool] = []
    for evidence, token in seen:
        copied = [match.token for match in evidence.matches]
        if copied:
            copy_choices.append(_Choice(evidence.copy_features(), copied.index(token) if token in copied else None))
        if copied and evidence.matches[0].length >= LONG_MATCH:
            long_matches.append(token == copied[0])
        if token not in copied:
            for guess, log_odds in evidence.drafter_log_odds().items():
                drafter_choices.append(_Choice([[1.0, log_odds]], 0 if guess == token else None))
    prior = Mixture()
    bias, slope = _fit(drafter_choices, prior.own)
    slope = max(slope, 0.05)  # a positive slope keeps the drafter's order
    long_match = (sum(long_matches) + PRIOR_STRENGTH * prior.long_match) / (len(long_matches) + PRIOR_STRENGTH)
    return Mixture(_fit(copy_choices, prior.copy), (bias, slope), long_match)


class _Choice(NamedTuple):
    features: list[list[float]]  # of each option
    chosen: int | None  # None: none of them, whose score is 0


def _fit(choices: Sequence[_Choice], prior: tuple[float, ...]) -> tuple[float, ...]:
    """Multinomial logistic regression."""
    if not choices:
        return prior
    most = max(len(choice.features) for choice in choices)
    blank = [0.0] * len(prior)
    with torch.inference_mode(False), torch.enable_grad():
        padded = [choice.features + [blank] * (most + 1 - len(choice.features)) for choice in choices]
        features = torch.tensor(padded, dtype=torch.float64)
        start = torch.tensor(prior, dtype=torch.float64)
        counts = torch.tensor([len(choice.features) for choice in choices])
        absent = torch.arange(most + 1) > counts[:, None]  # the first blank stands for "none of them"
        labels = torch.tensor([len(options) if chosen is None else chosen for options, chosen in choices])
        weights = start.clone().requires_grad_()
        optimizer = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            scores = (features @ weights).masked_fill(absent, -torch.inf)
            nll = torch.nn.functional.cross_entropy(scores, labels, reduction="sum")
            total = (nll + PRIOR_STRENGTH * (weights - start).square().sum()) / len(choices)
            total.backward()
            return total

        optimizer.step(loss)
    return tuple(round(weight, 4) for weight in weights.tolist())
