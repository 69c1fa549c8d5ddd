"""A target and a drafter, loaded and ready to decode."""

import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Self

import torch

from foredraft.inference.auto.payoff import PayoffGuard
from foredraft.inference.auto.profile import fit_profile
from foredraft.inference.auto.timing import Timers
from foredraft.inference.auto.tuner import TunedSettings, Tuner
from foredraft.inference.loop import Speculator, cache_shape, decode, finished
from foredraft.inference.messages import Answer, Penalties, Prompt, Request, Span, request_seed
from foredraft.inference.replay import Recording, record
from foredraft.inference.runtime.loading import load_drafter, load_verifier
from foredraft.inference.runtime.placement import Placement
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speculator.runner import DraftRunner
from foredraft.inference.transport.process import INTERRUPTED, ProcessSpeculator
from foredraft.models.chat.prompts import Messages, check_fits, encode_prompt
from foredraft.models.common.hardware import explaining_out_of_memory, running_on
from foredraft.models.drafter import ASSUMED_PROFILE, Profile
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, LanguageModelCheckpoint, open_checkpoint
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source

if TYPE_CHECKING:
    from foredraft.inference.service.client import ServiceSpeculator

log = logging.getLogger(__name__)

NO_DRAFTER = "checkpoint is not set: name a drafter. With target.name, ar needs none, nor does ssd with decode.service"

# A language model comes without a profile, so one is fitted on the target's answers to these.
CALIBRATION_PROMPTS = (
    "Why does bread go stale faster in the fridge?",
    "Write a function that merges two sorted lists.",
    "A tank fills at 12 litres a minute and leaks 3. How long until it holds 180 litres?",
    "Draft a short note that moves a meeting to Thursday.",
    "Compare renting and buying a bicycle for a summer.",
    "Tell a story about a lighthouse keeper's cat.",
)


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
        self.settings, self.target = settings or DecodeSettings(), target or TargetSettings()
        modes = modes or [self.settings.mode]
        self.source, self.checkpoint = open_models(checkpoint, self.target, modes)
        self.placement = Placement.choose(self.target, self.settings)
        self._name, self._remote = str(checkpoint), None
        self._service: ServiceSpeculator | None = None
        if self.placement.served:
            from foredraft.inference.service import client

            self._service = client.ServedSpeculator(self.settings, self.source, self.checkpoint)
        self._running: Generator[Answer, None, None] | None = None
        self._guards: dict[str, PayoffGuard] = {}
        try:
            if {"ssd", "auto"} & {*modes} and self._service:
                self._service.connect(replace(self.settings, k=self.settings.depth))
            elif "ssd" in modes:
                self._remote = self._start_remote()
            may_overlap = self._remote or ("auto" in modes and self.checkpoint and not self._service)
            taken = self.placement.speculator if may_overlap else None
            dtype, home = self.settings.dtype, self.placement.verifier
            self.verifier = load_verifier(self.source, dtype, home, self.target.compile, self.target.devices, taken)
            self.placement = replace(self.placement, shards=self.verifier.target.devices)
            if self._remote:
                self._remote.connect(self.profile)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for speculator in self._remote, self._service:
            if speculator:
                speculator.close()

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
        self._speculator(plan.settings)  # like `plan`, this may need a run of its own
        self._running = running = self._run(requests, plan, trace)
        yield from running
        if self._running is not running:
            raise ForedraftError("an engine decodes one run at a time, and a later one has ended this one")

    def _run(
        self, requests: Sequence[Request], plan: TunedSettings, trace: list[Span] | None
    ) -> Generator[Answer, None, None]:
        settings, speculator = plan.settings, self._speculator(plan.settings)
        if self._service and speculator is self._service:
            if self._service.taps is None:
                self._service.connect(settings)
            self.verifier.configure(settings, self._service.taps or (), self._service.vocabulary)
        elif speculator:
            self.verifier.configure(settings, self._drafter().taps, speculator.vocabulary)
        else:
            self.verifier.configure(settings)
        share = self.placement.verifier_cores if settings.mode == "ssd" else None
        with running_on(share), explaining_out_of_memory("decode.batch_size", "decode.max_new_tokens", "decode.budget"):
            drafts = self._guarded(speculator, plan) if speculator else None
            yield from decode(requests, settings, self.verifier, drafts, plan.fast_from, trace)

    def _guarded(self, speculator: Speculator, plan: TunedSettings) -> Speculator:
        """A guard outlasts its run, so that what drafting gained on earlier prompts counts."""
        if plan.round_costs is None:
            return speculator
        guard = self._guards.get(key := repr(plan))
        if guard is None or guard.speculator is not speculator:
            guard = self._guards[key] = PayoffGuard(speculator, plan.round_costs)
        return guard

    def warm_up(self, requests: Sequence[Request], settings: DecodeSettings | TunedSettings) -> None:
        """Allocate the caches that `requests` need, and pay what only the first rounds cost."""
        plan = self._plan_for(requests, settings)._replace(round_costs=None)
        settings, fast_from = plan.settings, plan.fast_from
        speculator = self._speculator(settings)
        rows, slots = cache_shape(requests, settings, speculator is not None)
        self.verifier.target.reserve(rows, slots)
        if speculator:
            speculator.begin(settings, rows, slots, fast_from)
        short = [
            Request(each.prompt[:32], min(each.max_new_tokens, 24), penalties=each.penalties)
            for each in requests[:rows]
        ]
        finished(self.run(short, plan))
        if self._service:
            self._service.lost = 0  # it, too, may have been slow in its first rounds

    @property
    def speculator_lost(self) -> bool:
        return any(speculator and speculator.lost for speculator in (self._remote, self._service))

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
        place, checkpoint = self.placement, self.checkpoint

        def profile() -> Profile:
            return ((checkpoint and checkpoint.profile) or ASSUMED_PROFILE) if place.served else self.profile

        def runner(device: torch.device) -> DraftRunner:
            return (self.inline if device == place.verifier else self._load_speculator(device)).runner

        timers = Timers(self.verifier, checkpoint.taps if checkpoint else (), cache(runner))
        return Tuner(timers, place, profile if checkpoint or place.served else None)

    def record(self, answers: Sequence[Answer]) -> list[Recording]:
        self.verifier.configure(self.settings, self._drafter().taps)
        return [record(self.verifier, a.request.prompt, a.tokens, a.request.seed) for a in answers]

    @cached_property
    def profile(self) -> Profile:
        if stored := self._drafter().profile:
            return stored
        greedy = DecodeSettings(mode="ar", batch_size=len(CALIBRATION_PROMPTS))
        prompts = [encode_prompt(self.source, prompt)[: self.source.context // 2] for prompt in CALIBRATION_PROMPTS]
        requests = [make_request(self.source, prompt, 48, 0, "a calibration prompt") for prompt in prompts]
        return fit_profile(self.inline.drafter, self.record(finished(self.run(requests, greedy))), greedy).profile

    @cached_property
    def inline(self) -> LocalSpeculator:
        """The speculator of sd and of replay: in this process, beside the target."""
        return self._load_speculator(self.placement.verifier)

    def _load_speculator(self, device: torch.device) -> LocalSpeculator:
        return LocalSpeculator(load_drafter(self._drafter(), self.settings.dtype, device, self.target.compile))

    def _drafter(self) -> Checkpoint | LanguageModelCheckpoint:
        if self.checkpoint is None:
            raise ForedraftError(NO_DRAFTER)
        return self.checkpoint

    def _speculator(self, settings: DecodeSettings) -> "LocalSpeculator | ProcessSpeculator | ServiceSpeculator | None":
        mode = settings.mode
        if mode == "sd" and not settings.drafter_alone:
            self.inline.drafter.profile = self.profile
        if mode == "ssd" and self._service:
            return self._service
        if mode == "ssd" and (self._remote is None or self._remote.lost == INTERRUPTED):
            self.close()
            self._remote = self._start_remote()
            self._remote.connect(self.profile)
        return self._remote if mode == "ssd" else self.inline if mode == "sd" else None

    def _start_remote(self) -> ProcessSpeculator:
        self._drafter()
        if self.placement.shared:
            log.warning(
                "ssd has no second device here: both sides share %s, so it will be slow.", self.placement.verifier
            )
        return ProcessSpeculator(
            checkpoint=self._name,
            target=self.source.name,
            dtype=self.settings.dtype,
            device=str(self.placement.speculator),
            cores=self.placement.speculator_cores,
            compile=self.target.compile,
        )
