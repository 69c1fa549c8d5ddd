"""A target and a drafter, loaded and ready to decode."""

from collections.abc import AsyncIterator, Generator, Iterator, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from foredraft.inference.api.call import AnyPrompt, Call, CallSettings, prompt_tokens
from foredraft.inference.api.scheduler import Scheduler
from foredraft.inference.api.text import TextStream
from foredraft.inference.auto.payoff import PayoffGuard
from foredraft.inference.auto.profile import CALIBRATION_PROMPTS, CALIBRATION_TOKENS, fit_profile
from foredraft.inference.auto.timing import Timers
from foredraft.inference.auto.tuner import TunedSettings, Tuner
from foredraft.inference.loop import cache_shape, decode, finished, next_power_of_two
from foredraft.inference.messages import Answer, Penalties, Prompt, Request, Span, request_seed
from foredraft.inference.replay import Recording, record
from foredraft.inference.runtime.cuda_graphs import has_graphs
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.runtime.placement import Placement
from foredraft.inference.runtime.warm_up import HEADROOM, capture_passes, short_requests, text_lengths
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.interface import Speculator
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speculator.runner import longest_draft
from foredraft.inference.targets.fused import FusedTarget
from foredraft.inference.transport.speculators import NO_DRAFTER, Speculators
from foredraft.models.chat.prompts import check_fits, encode_prompt
from foredraft.models.common.hardware import explaining_out_of_memory, running_on
from foredraft.models.drafter import Drafter, Profile
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, LanguageModelCheckpoint, open_checkpoint
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source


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
    """Decodes in `settings.mode`, or in any of `modes`. Close it, or use `with`: ssd starts a process.

    `generate`, `stream` and their async forms may be called from any thread, and share one batch. Their `options` are
    the fields of `CallSettings`. `run` is for measurements, and has the engine to itself.
    """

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
        settings.depth_within(longest_draft(self.checkpoint))  # refuses a K past the block before anything is loaded
        self.placement = placement = Placement.choose(target, settings)
        self.speculators = Speculators(checkpoint, self.checkpoint, self.source, settings, placement, target.compile)
        self.scheduler = Scheduler(self)
        self._lost_in_warm_up = 0
        self._running: Generator[Answer, None, None] | None = None
        self._guards: dict[str, PayoffGuard] = {}
        self._loaded = ExitStack()
        try:
            self.speculators.start(modes)  # first, so that the two models load at once
            taken = self.speculators.device_taken(modes)
            self.verifier = load_verifier(
                self.source, settings.dtype, placement.verifier, target.compile, target.devices, taken
            )
            self._loaded.callback(self.verifier.target.close)
            self.placement = placement.after_loading(self.verifier.target)
            self.ready_speculator()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.scheduler.close()
        self.speculators.close()
        self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def request(self, prompt: AnyPrompt, seed: int = 0, index: int = 0, **options: Any) -> Request:
        own = CallSettings(**options)
        tokens = prompt_tokens(self.source, prompt, own.tools)
        length = own.max_new_tokens or self.settings.max_new_tokens
        request = make_request(self.source, tokens, length, request_seed(seed, index), "prompt")
        return own.apply(request, self.settings.sampling)

    def generate(self, prompts: Sequence[AnyPrompt], seed: int = 0, **options: Any) -> list[Answer]:
        call = self._call(prompts, seed, options, streams=False)
        return finished(update.answer for update in self.scheduler.follow(call))

    def stream(self, prompt: AnyPrompt, seed: int = 0, **options: Any) -> Iterator[tuple[str, Answer]]:
        """Each round's new text, with the answer so far. A character split over tokens waits until it is whole."""
        for update in self.scheduler.follow(self._call([prompt], seed, options, streams=True)):
            yield update.text, update.answer

    async def agenerate(self, prompts: Sequence[AnyPrompt], seed: int = 0, **options: Any) -> list[Answer]:
        call = self._call(prompts, seed, options, streams=False)
        return finished([update.answer async for update in self.scheduler.follow_async(call)])

    async def astream(self, prompt: AnyPrompt, seed: int = 0, **options: Any) -> AsyncIterator[tuple[str, Answer]]:
        async with aclosing(self.scheduler.follow_async(self._call([prompt], seed, options, streams=True))) as updates:
            async for update in updates:
                yield update.text, update.answer

    def _call(self, prompts: Sequence[AnyPrompt], seed: int, options: dict[str, Any], streams: bool) -> Call:
        if isinstance(prompts, str) or any(isinstance(prompt, int | dict) for prompt in prompts):
            raise TypeError("generate takes a list of prompts")
        requests = [self.request(prompt, seed, index, **options) for index, prompt in enumerate(prompts)]
        return Call(self.source.tokenizer, requests, streams)

    def text(self, answer: Answer) -> str:
        return TextStream(self.source.tokenizer, answer.request).advance(answer.tokens, final=True)

    def run(
        self,
        requests: Sequence[Request],
        settings: DecodeSettings | TunedSettings | None = None,
        trace: list[Span] | None = None,
    ) -> Iterator[Answer]:
        """Yield answers as they grow. `settings` may differ from the engine's in all but dtype and placement."""
        with self.scheduler.paused():
            self.end_run()
            plan = self.plan_for(requests, settings or self.settings)
            self._running = running = self._decode(requests, plan, self.prepare(plan), trace)
        try:
            while answer := self._advance(running):
                yield answer
        finally:
            with self.scheduler.turn:
                running.close()

    def _advance(self, running: Generator[Answer, None, None]) -> Answer | None:
        with self.scheduler.turn:
            if self._running is not running:
                raise ForedraftError("an engine decodes one run at a time, and a later run or call has ended this one")
            return next(running, None)

    def end_run(self) -> None:
        if self._running:
            self._running.close()
        self._running = None

    def _decode(
        self, requests: Sequence[Request], plan: TunedSettings, speculator: Speculator | None, trace: list[Span] | None
    ) -> Generator[Answer, None, None]:
        remedies = "decode.batch_size", "decode.max_new_tokens", "decode.budget"
        with running_on(self.cores_for(plan)), explaining_out_of_memory(*remedies):
            yield from decode(requests, plan.settings, self.verifier, speculator, plan.fast_from, trace)

    def cores_for(self, plan: TunedSettings) -> list[int] | None:
        return self.placement.verifier_cores if plan.settings.mode == "ssd" else None

    def prepare(self, plan: TunedSettings) -> Speculator | None:
        """Make both sides ready for a run."""
        settings = plan.settings
        if settings.mode == "ar":
            self.verifier.configure(settings)
            return None
        speculator = self.speculators.of(settings.mode)
        taps, vocabulary = speculator.prepare(settings, lambda: self.profile)
        self.verifier.configure(settings, taps, vocabulary)
        if plan.round_costs is None:
            return speculator
        # A guard outlasts its run, so that what drafting gained on earlier prompts counts.
        return self._guards.setdefault(repr(plan), PayoffGuard(speculator, plan.round_costs))

    def ready_speculator(self) -> None:
        """Wait for the first start of ssd's speculator, or start it again if it has died since."""
        if remote := self.speculators.remote:
            remote.prepare(replace(self.settings, k=self.settings.depth), lambda: self.profile)

    def warm_up(self, requests: Sequence[Request], settings: DecodeSettings | TunedSettings) -> None:
        """Allocate the caches that `requests` need, and pay what only the first rounds cost."""
        with self.scheduler.paused():
            plan = self.plan_for(requests, settings)._replace(round_costs=None)
            speculator = self.prepare(plan)
            rows, slots = cache_shape(requests, plan.settings, speculator is not None)
            lengths = text_lengths(requests) if has_graphs(self.verifier.device) else []
            if lengths:
                slots = max(slots, lengths[-1] + HEADROOM)
            self.verifier.target.reserve(rows, slots)
            if speculator:
                speculator.begin(plan.settings, rows, slots, plan.fast_from)
            if self.verifier.target.path == FusedTarget.path:
                capture_passes(self.verifier.target, plan.settings, self.verifier.taps, rows, lengths)
            for length in [None, *(lengths if speculator else ())]:
                finished(self.run(short_requests(requests[:rows], length), plan))
        self._lost_in_warm_up = self.drafts_lost  # a service, too, may be slow in its first rounds

    @property
    def drafts_lost(self) -> int:
        return self.speculators.remote.lost if self.speculators.remote else 0

    @property
    def speculator_lost(self) -> bool:
        """Whether a round since the warm-up had to go without its draft."""
        return self.drafts_lost > self._lost_in_warm_up

    def plan(self, settings: DecodeSettings | TunedSettings) -> TunedSettings:
        """With each `auto` chosen, which the first time takes a few timed passes."""
        if isinstance(settings, TunedSettings):
            return settings
        with self.scheduler.paused():
            return self.tuner.plan(settings)

    def plan_for(self, requests: Sequence[Request], settings: DecodeSettings | TunedSettings) -> TunedSettings:
        """A batch that the requests cannot fill is not timed. Powers of two keep the number of plans small."""
        if isinstance(settings, TunedSettings):
            return settings
        return self.plan(replace(settings, batch_size=min(settings.batch_size, next_power_of_two(len(requests)))))

    @cached_property
    def tuner(self) -> Tuner:
        timers = Timers(self.verifier, self.checkpoint.taps if self.checkpoint else (), self.speculators.runner)
        return Tuner(timers, self.placement, self.checkpoint, lambda: self.profile)

    def record(self, answers: Sequence[Answer]) -> list[Recording]:
        with self.scheduler.paused():
            self.verifier.configure(self.settings, self.speculators.require_checkpoint().taps)
            return [record(self.verifier, each.request.prompt, each.tokens, each.request.seed) for each in answers]

    @cached_property
    def profile(self) -> Profile:
        """The drafter's. If none is stored, fitting one takes a run of the target."""
        if stored := self.speculators.require_checkpoint().profile:
            return stored
        source, greedy = self.source, DecodeSettings(mode="ar", batch_size=len(CALIBRATION_PROMPTS))
        prompts = [encode_prompt(source, prompt)[: source.context // 2] for prompt in CALIBRATION_PROMPTS]
        requests = [make_request(source, prompt, CALIBRATION_TOKENS, 0, "a calibration prompt") for prompt in prompts]
        recordings = self.record(finished(self.run(requests, greedy)))
        return fit_profile(self.drafter, recordings, greedy).profile

    @property
    def drafter(self) -> Drafter:
        """In this process, beside the target."""
        return self.speculators.inline.drafter

    @cached_property
    def inline(self) -> LocalSpeculator:
        """The speculator of sd, for a replay in any mode: its drafter has a profile."""
        self.drafter.profile = self.profile
        return self.speculators.inline
