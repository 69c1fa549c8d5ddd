"""The chance that the target chooses a token, from two sources: the drafter, and copies from the text.

It is a logistic model in two steps. The first weighs each copy against all other tokens, and the second calibrates
the drafter's probabilities among those others.
"""

import math
from collections.abc import Iterable, Sequence
from operator import mul
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.inference.speculator.lookup import Match
from foredraft.models.drafter import Mixture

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

    def own_log_odds(self) -> dict[int, float]:
        """Of the drafter's best tokens that are not copies, among all such tokens."""
        copies, rest = [match.token for match in self.matches], self.rest
        return {
            token: math.log((prob + FLOOR**2) / max(rest - prob, FLOOR * rest))
            for token, prob in zip(self.tokens, self.probs, strict=True)
            if token not in copies
        }


def candidates(mixture: Mixture, evidence: Evidence) -> list[Candidate]:
    """Best first."""
    odds = [math.exp(sum(map(mul, mixture.copy, features))) for features in evidence.copy_features()]
    total, (bias, slope) = 1 + sum(odds), mixture.own
    found = [Candidate(each / total, match.token, True) for each, match in zip(odds, evidence.matches, strict=True)]
    for token, log_odds in evidence.own_log_odds().items():
        found.append(Candidate(1 / (1 + math.exp(-bias - slope * log_odds)) / total, token))
    return sorted(found, reverse=True)


def fit_mixture(seen: Iterable[tuple[Evidence, int]]) -> Mixture:
    """By maximum likelihood, from the evidence at each position and the token that the target chose there."""
    prior = Mixture()
    copies, owns, long_matches = list[_Choice](), list[_Choice](), list[bool]()
    for evidence, token in seen:
        copied = [match.token for match in evidence.matches]
        if copied:
            copies.append(_Choice(evidence.copy_features(), copied.index(token) if token in copied else None))
        if copied and evidence.matches[0].length >= LONG_MATCH:
            long_matches.append(token == copied[0])
        if token not in copied:
            own = evidence.own_log_odds().items()
            owns += [_Choice([[1.0, log_odds]], 0 if guess == token else None) for guess, log_odds in own]
    bias, slope = _fit(owns, prior.own)
    long_match = (sum(long_matches) + PRIOR_STRENGTH * prior.long_match) / (len(long_matches) + PRIOR_STRENGTH)
    return Mixture(_fit(copies, prior.copy), (bias, max(slope, 0.05)), long_match)  # the drafter's order stays


class _Choice(NamedTuple):
    features: list[list[float]]  # of each option
    chosen: int | None  # None: none of them, whose score is 0


def _fit(choices: Sequence[_Choice], prior: tuple[float, ...]) -> tuple[float, ...]:
    """Multinomial logistic regression."""
    if not choices:
        return prior
    most, blank = max(len(choice.features) for choice in choices), [0.0] * len(prior)
    with torch.inference_mode(False), torch.enable_grad():
        padded = [choice.features + [blank] * (most + 1 - len(choice.features)) for choice in choices]
        features, start = torch.tensor(padded, dtype=torch.float64), torch.tensor(prior, dtype=torch.float64)
        counts = torch.tensor([len(choice.features) for choice in choices])
        absent = torch.arange(most + 1) > counts[:, None]  # the first blank stands for "none of them"
        labels = torch.tensor([len(each.features) if each.chosen is None else each.chosen for each in choices])
        weights = start.clone().requires_grad_()
        optimizer = torch.optim.LBFGS([weights], max_iter=100, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            scores = (features @ weights).masked_fill(absent, -torch.inf)
            surprise = torch.nn.functional.cross_entropy(scores, labels, reduction="sum")
            total = (surprise + PRIOR_STRENGTH * (weights - start).square().sum()) / len(choices)
            total.backward()
            return total

        optimizer.step(loss)
    return tuple(round(weight, 4) for weight in weights.tolist())
