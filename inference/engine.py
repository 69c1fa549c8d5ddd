"""A target and a drafter, loaded and ready to decode."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Self

import torch

from foredraft.inference.auto.payoff import PayoffGuard
from foredraft.inference.auto.profile import CALIBRATION_PROMPTS, CALIBRATION_TOKENS, fit_profile
from foredraft.inference.auto.timing import Timers
from foredraft.inference.auto.tuner import TunedSettings, Tuner
from foredraft.inference.loop import cache_shape, decode, finished
from foredraft.inference.messages import Answer, Penalties, Prompt, Request, Span, request_seed
from foredraft.inference.replay import Recording, record
from foredraft.inference.runtime.loading import load_drafter, load_verifier
from foredraft.inference.runtime.placement import Placement
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.interface import Speculator
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speculator.runner import DraftRunner, make_runner
from foredraft.inference.transport.process import ProcessSpeculator
from foredraft.models.chat.prompts import Messages, check_fits, encode_prompt
from foredraft.models.common.hardware import explaining_out_of_memory, running_on
from foredraft.models.drafter import Drafter, Profile
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, LanguageModelCheckpoint, open_checkpoint
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source

log = logging.getLogger(__name__)

NO_DRAFTER = "checkpoint is not set: set checkpoint=FOLDER, or set target.name and decode without a drafter, in mode ar"


def open_models(
    checkpoint: str | None, target: TargetSettings, modes: Sequence[str]
) -> tuple[Source, Checkpoint | LanguageModelCheckpoint | None]:
    """Check the names, without loading any weights."""
    if checkpoint is not None:
        opened = open_checkpoint(checkpoint, target.name)
        source = opened.target
    elif target.name is not None and "sd" not in modes:  # ssd may have a service, and auto is then ar
        opened, source = None, Source(target.name)
    else:
        raise ForedraftError(NO_DRAFTER)
    source.template |= target.template
    return source, opened


def make_request(source: Source, prompt: list[int], max_new_tokens: int, seed: int, origin: str) -> Request:
    check_fits(source, prompt, origin)
    limit = min(max_new_tokens, source.context - len(prompt))
    return Request(prompt, limit, source.stop_tokens, seed, Penalties(**source.penalties))


def numbered_requests(source: Source, prompts: Sequence[Prompt], max_new_tokens: int, seed: int) -> list[Request]:
    """Each is seeded by its place, so `evaluate` and `compare` sample the same answers."""
    return [
        make_request(source, prompt.tokens, max_new_tokens, request_seed(seed, index), f"prompt {index}")
        for index, prompt in enumerate(prompts)
    ]


class Engine:
    """Decodes in `settings.mode`, or in any of `modes`. Close it, or use `with`: ssd starts a process."""

    def __init__(
        self,
        checkpoint: str | None = None,
        settings: DecodeSettings | None = None,
        target: TargetSettings | None = None,
        modes: Sequence[str] | None = None,
    ) -> None:
        self.settings = settings = settings or DecodeSettings()
        self.target = target = target or TargetSettings()
        modes = modes or [settings.mode]
        self.source, self.checkpoint = open_models(checkpoint, target, modes)
        self.placement = placement = Placement.choose(target, settings)
        self._checkpoint_name = str(checkpoint)
        self._remote: Speculator | None = None  # ssd's
        self._lost_in_warm_up = 0
        self._running: Generator[Answer, None, None] | None = None
        self._guards: dict[str, PayoffGuard] = {}

        uses_ssd = "ssd" in modes or ("auto" in modes and placement.served)
        needs_device = self.checkpoint and not placement.served and {"ssd", "auto"} & set(modes)
        taken = placement.speculator if needs_device else None
        try:
            remote = self._speculator("ssd") if uses_ssd else None  # first, so that the two models load at once
            self.verifier = load_verifier(
                self.source, settings.dtype, placement.verifier, target.compile, target.devices, taken
            )
            self.placement = replace(placement, shards=self.verifier.target.devices)
            if remote:
                remote.prepare(replace(settings, k=settings.depth), lambda: self.profile)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._remote:
            self._remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def request(self, prompt: str | Messages, seed: int = 0, index: int = 0) -> Request:
        tokens = encode_prompt(self.source, prompt)
        return make_request(self.source, tokens, self.settings.max_new_tokens, request_seed(seed, index), "prompt")

    def generate(self, prompts: Sequence[str | Messages], seed: int = 0) -> list[Answer]:
        if isinstance(prompts, str):
            raise TypeError("generate takes a list of prompts")
        return finished(self.run([self.request(prompt, seed, index) for index, prompt in enumerate(prompts)]))

    def text(self, answer: Answer) -> str:
        tokenizer = self.source.tokenizer
        return tokenizer.decode(answer.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def stream(self, prompt: str | Messages, seed: int = 0) -> Iterator[tuple[str, Answer]]:
        """Each round's new text, with the answer so far. A character split over tokens waits until it is whole."""
        shown = 0
        for answer in self.run([self.request(prompt, seed)]):
            text = self.text(answer)
            new = (text if answer.done else text.rstrip("\N{REPLACEMENT CHARACTER}"))[shown:]
            shown += len(new)
            yield new, answer

    def run(
        self,
        requests: Sequence[Request],
        settings: DecodeSettings | TunedSettings | None = None,
        trace: list[Span] | None = None,
    ) -> Iterator[Answer]:
        """Yield answers as they grow. `settings` may differ from the engine's in all but dtype and placement."""
        if self._running:
            self._running.close()
        plan = self._plan_for(requests, settings or self.settings)
        speculator = self._prepare(plan.settings)
        if speculator and plan.round_costs:
            # A guard outlasts its run, so that what drafting gained on earlier prompts counts.
            speculator = self._guards.setdefault(repr(plan), PayoffGuard(speculator, plan.round_costs))
        self._running = running = self._decode(requests, plan, speculator, trace)
        yield from running
        if self._running is not running:
            raise ForedraftError("an engine decodes one run at a time, and a later one has ended this one")

    def _decode(
        self, requests: Sequence[Request], plan: TunedSettings, speculator: Speculator | None, trace: list[Span] | None
    ) -> Generator[Answer, None, None]:
        cores = self.placement.verifier_cores if plan.settings.mode == "ssd" else None
        with running_on(cores), explaining_out_of_memory("decode.batch_size", "decode.max_new_tokens", "decode.budget"):
            yield from decode(requests, plan.settings, self.verifier, speculator, plan.fast_from, trace)

    def warm_up(self, requests: Sequence[Request], settings: DecodeSettings | TunedSettings) -> None:
        """Allocate the caches that `requests` need, and pay what only the first rounds cost."""
        plan = self._plan_for(requests, settings)._replace(round_costs=None)
        speculator = self._prepare(plan.settings)
        rows, slots = cache_shape(requests, plan.settings, speculator is not None)
        self.verifier.target.reserve(rows, slots)
        if speculator:
            speculator.begin(plan.settings, rows, slots, plan.fast_from)
        short = [
            Request(request.prompt[:32], min(request.max_new_tokens, 24), penalties=request.penalties)
            for request in requests[:rows]
        ]
        finished(self.run(short, plan))
        if self._remote:
            self._lost_in_warm_up = self._remote.lost  # a service, too, may be slow in its first rounds

    @property
    def speculator_lost(self) -> bool:
        """Whether a round since the warm-up had to go without its draft."""
        return self._remote is not None and self._remote.lost > self._lost_in_warm_up

    def plan(self, settings: DecodeSettings | TunedSettings) -> TunedSettings:
        """With each `auto` chosen, which the first time takes a few timed passes."""
        return settings if isinstance(settings, TunedSettings) else self.tuner.plan(settings)

    def _plan_for(self, requests: Sequence[Request], settings: DecodeSettings | TunedSettings) -> TunedSettings:
        """A batch that the requests cannot fill is not timed. Powers of two keep the number of plans small."""
        if isinstance(settings, TunedSettings):
            return settings
        filled = 1 << (len(requests) - 1).bit_length()
        return self.plan(replace(settings, batch_size=min(settings.batch_size, filled)))

    @cached_property
    def tuner(self) -> Tuner:
        @cache
        def runner(device: torch.device) -> DraftRunner:
            return self._local.runner if device == self.placement.verifier else make_runner(self._load_drafter(device))

        timers = Timers(self.verifier, self.checkpoint.taps if self.checkpoint else (), runner)
        return Tuner(timers, self.placement, self.checkpoint, lambda: self.profile)

    def record(self, answers: Sequence[Answer]) -> list[Recording]:
        self.verifier.configure(self.settings, self._require_checkpoint().taps)
        return [record(self.verifier, answer.request.prompt, answer.tokens, answer.request.seed) for answer in answers]

    @cached_property
    def profile(self) -> Profile:
        """The drafter's. If none is stored, fitting one takes a run of the target."""
        if stored := self._require_checkpoint().profile:
            return stored
        source, greedy = self.source, DecodeSettings(mode="ar", batch_size=len(CALIBRATION_PROMPTS))
        prompts = [encode_prompt(source, prompt)[: source.context // 2] for prompt in CALIBRATION_PROMPTS]
        requests = [make_request(source, prompt, CALIBRATION_TOKENS, 0, "a calibration prompt") for prompt in prompts]
        recordings = self.record(finished(self.run(requests, greedy)))
        return fit_profile(self.drafter, recordings, greedy).profile

    @property
    def drafter(self) -> Drafter:
        """In this process, beside the target."""
        return self._local.drafter

    @cached_property
    def inline(self) -> LocalSpeculator:
        """The speculator of sd, for a replay in any mode: its drafter has a profile."""
        self.drafter.profile = self.profile
        return self._local

    @cached_property
    def _local(self) -> LocalSpeculator:
        return LocalSpeculator(self._load_drafter(self.placement.verifier))

    def _load_drafter(self, device: torch.device) -> Drafter:
        return load_drafter(self._require_checkpoint(), self.settings.dtype, device, self.target.compile)

    def _require_checkpoint(self) -> Checkpoint | LanguageModelCheckpoint:
        if self.checkpoint is None:
            raise ForedraftError(NO_DRAFTER)
        return self.checkpoint

    def _prepare(self, settings: DecodeSettings) -> Speculator | None:
        """Make both sides ready for a run."""
        if settings.mode == "ar":
            self.verifier.configure(settings)
            return None
        speculator = self._speculator(settings.mode)
        taps, vocabulary = speculator.prepare(settings, lambda: self.profile)
        self.verifier.configure(settings, taps, vocabulary)
        return speculator

    def _speculator(self, mode: str) -> Speculator:
        """The one place that knows where a speculator runs. Each is made on first use."""
        if mode == "sd":
            return self._local
        if self._remote:
            return self._remote
        settings, placement = self.settings, self.placement
        if placement.served:
            from foredraft.inference.service.client import ServiceSpeculator  # only a service needs ZeroMQ

            self._remote = client = ServiceSpeculator(settings, self.source, self.checkpoint)
            client.connect(replace(settings, k=settings.depth))
            return client
        self._require_checkpoint()
        if placement.shared:
            log.warning("ssd has no second device here: both sides share %s, so it will be slow.", placement.verifier)
        self._remote = ProcessSpeculator(
            checkpoint=self._checkpoint_name,
            target=self.source.name,
            dtype=settings.dtype,
            device=str(placement.speculator),
            cores=placement.speculator_cores,
            compile=self.target.compile,
        )
        return self._remote
