"""Validation is real SSD, replayed on held-out answers."""

import copy
import shlex
from pathlib import Path
from typing import Any

import torch
from torch import nn

from foredraft.data.shards import answer_seed
from foredraft.inference.auto.cost_model import BlockCosts, Costs, Curves, Timer
from foredraft.inference.auto.profile import Fitted, fit_profile
from foredraft.inference.evaluation.metrics import hit_rate, tokens_per_round
from foredraft.inference.replay import Recording
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.runner import longest_draft
from foredraft.inference.speedups.apply import speed_up
from foredraft.models.block_drafter import BlockDrafter
from foredraft.models.drafter import ASSUMED_PROFILE, Profile, TrainableDrafter
from foredraft.models.formats.weights import Weights
from foredraft.train.feed import Feed


class Validation:
    def __init__(self, feed: Feed, settings: DecodeSettings, data_seed: int) -> None:
        """`settings` and `data_seed` must be those that the answers were sampled with."""
        self.settings = settings
        self.recordings: list[Recording] = []
        samples = [feed.corpus[index] for index in feed.validation]
        features = feed.features.stream([prompt + answer[:-1]] for prompt, answer in samples)
        for (prompt, answer), ((_, taps),) in zip(samples, features, strict=True):
            self.recordings.append(Recording(prompt, answer, taps.cpu(), answer_seed(data_seed, prompt)))

    def run(self, drafter: TrainableDrafter, dtype: torch.dtype) -> tuple[dict[str, Any], Profile]:
        """The drafter's embedding, which is not copied, must be in `dtype` already."""
        shared = {id(part): part for part in (drafter.source, drafter.embedding)}
        frozen = copy.deepcopy(drafter, shared).requires_grad_(False).to(dtype)
        speed_up(frozen, compile=False, lossy=True)
        fitted = fit_profile(frozen, self.recordings, self.settings)
        k = self.settings.depth_within(longest_draft(drafter))
        return validation_figures(fitted, drafter, k), fitted.profile


def validation_figures(fitted: Fitted, drafter: TrainableDrafter, k: int) -> dict[str, Any]:
    tokens, hits = tokens_per_round(fitted.answers) or 0.0, hit_rate(fitted.answers)
    return {
        "tokens_per_round": tokens,
        "hit_rate": hits,
        "projected_speedup": projected_speedup(tokens, hits or 0.0, k, costs_by_weights(drafter)),
        "drafter_alone": tokens_per_round(fitted.alone),
    }


def describe_validation(checkpoint: Path) -> str:
    """What stands in for the results of a run that cannot decode with its target."""
    figures = Weights(str(checkpoint)).notes()["figures"]
    return (
        f"Replayed on validation answers: {figures['tokens_per_round']:.2f} tokens a round under ssd, "
        f"hit rate {figures['hit_rate'] or 0:.2f}, projected speed-up {figures['projected_speedup']:.2f}x.\n"
        "Skipped: measuring speeds, and the report. "
        f"Where the target fits, run: foredraft evaluate checkpoint={shlex.quote(str(checkpoint))}"
    )


def costs_by_weights(drafter: TrainableDrafter) -> Costs:
    """In passes of the target. By the weights that are read, so that a run's choice is repeatable."""

    def cost(*modules: nn.Module) -> Timer:
        parts = (part for module in modules for part in module.modules() if not isinstance(part, nn.Embedding))
        weights = sum(weight.numel() for part in parts for weight in part.parameters(recurse=False))
        return lambda *_: weights / drafter.source.parameters

    curves = Curves.of(ASSUMED_PROFILE)  # not read: tokens and hits are replayed
    if not isinstance(drafter, BlockDrafter):
        return Costs(curves, lambda *_: 1.0, cost(drafter), wave=1)
    markov, layers = cost(getattr(drafter, "markov_head", nn.Identity())), cost(drafter.stack, drafter.head)
    size, context = drafter.settings.block_size, cost(drafter.fc)
    return BlockCosts(curves, lambda *_: 1.0, markov, wave=1, layers=layers, block_size=size, context=context)


def projected_speedup(tokens: float, hits: float, k: int, costs: Costs) -> float:
    """Of ssd over ar."""
    return tokens / costs.uninterrupted_seconds(k, hits)
