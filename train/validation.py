"""Validation is real SSD, replayed on held-out answers."""

import copy
from typing import Any

import torch

from foredraft.data.answering import answer_seed
from foredraft.inference.metrics import hit_rate, tokens_per_round
from foredraft.inference.profile import fit_profile
from foredraft.inference.replay import Recording
from foredraft.inference.settings import DecodeSettings
from foredraft.models.drafter import Profile, TrainableDrafter
from foredraft.models.speed import speed_up
from foredraft.train.feed import Feed


class Validation:
    def __init__(self, feed: Feed, settings: DecodeSettings, data_seed: int) -> None:
        """`settings` and `data_seed` must be those that the answers were sampled with."""
        self.settings = settings
        self.recordings: list[Recording] = []
        for index in feed.validation:
            prompt, answer = feed.corpus[index]
            ((_, taps),) = feed.features([prompt + answer[:-1]])
            self.recordings.append(Recording(prompt, answer, taps.cpu(), answer_seed(data_seed, prompt)))

    def run(self, drafter: TrainableDrafter, dtype: torch.dtype) -> tuple[dict[str, Any], Profile]:
        """The drafter's embedding, which is not copied, must be in `dtype` already."""
        shared = {id(part): part for part in (drafter.source, drafter.embedding)}
        frozen = copy.deepcopy(drafter, shared).requires_grad_(False).to(dtype)
        speed_up(frozen, compile=False)
        profile, answers = fit_profile(frozen, self.recordings, self.settings)
        return {"tokens_per_round": tokens_per_round(answers), "hit_rate": hit_rate(answers)}, profile
