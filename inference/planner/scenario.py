"""One target and one drafter on one kind of hardware."""

from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

from foredraft.inference.auto.cost_model import BlockCosts, Costs, Curves, Expected
from foredraft.inference.planner.hardware_profile import Device, Hardware
from foredraft.inference.planner.shapes import Shape
from foredraft.inference.settings import DecodeSettings

PLANNED_KS = range(1, 17)
PLANNED_BUDGETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
USABLE_MEMORY = 0.9  # of a device's memory


class Point(NamedTuple):
    """A way to decode, and its projected speed."""

    settings: DecodeSettings
    round: Expected
    tokens_per_second: float  # of one verifier's batch, prefill included
    devices: float  # for each verifier
    verifiers: int = 1  # that share a speculator

    @property
    def per_device(self) -> float:
        return self.tokens_per_second / self.devices


@dataclass(frozen=True)
class Scenario:
    target: Shape
    drafter: Shape
    curves: Curves
    hardware: Hardware
    prompt: int
    answer: int
    devices: int = 1  # that the target is split over

    def sides(self, mode: str) -> tuple[Device, Device]:
        """Under sd the drafter runs on one of the target's devices."""
        hardware = self.hardware
        return (hardware.verifier, hardware.speculator) if mode == "ssd" else (hardware.device, hardware.device)

    def adds_device(self, mode: str) -> bool:
        return mode == "ssd" and not self.hardware.split

    def memory_bytes(self, mode: str, batch: int, verifiers: int = 1) -> tuple[float, float]:
        """The bytes on each of the target's devices, and on the speculator's own."""
        tokens, itemsize = batch * (self.prompt + self.answer), self.hardware.device.itemsize
        kv_cache = tokens * self.target.kv_per_token / min(self.devices, self.target.kv_heads)
        target = self.target.params / self.devices + kv_cache
        drafter = 0 if mode == "ar" else self.drafter.params + verifiers * tokens * self.drafter.kv_per_token
        if self.adds_device(mode):
            return target * itemsize, drafter * itemsize
        return (target + drafter) * itemsize, 0

    def fits(self, mode: str, batch: int, verifiers: int = 1) -> bool:
        needs = self.memory_bytes(mode, batch, verifiers)
        return all(need <= USABLE_MEMORY * side.memory for need, side in zip(needs, self.sides(mode), strict=True))

    @cached_property
    def costs(self) -> dict[str, Costs]:
        return {mode: self._costs(*self.sides(mode)) for mode in ("ar", "sd", "ssd")}

    @property
    def fallbacks(self) -> tuple[str, ...]:
        """Those between which `decode.fallback=auto` chooses."""
        return ("auto",) if self.drafter.block_size else ("redraft", "fast")

    def _costs(self, verifier: Device, speculator: Device) -> Costs:
        context, drafter = self.prompt + self.answer / 2, self.drafter
        verify = cache(lambda requests, rows: verifier.pass_seconds(self.target, requests, rows, context, self.devices))
        layers = cache(lambda requests, rows: speculator.pass_seconds(drafter, requests, rows, context))
        repair = partial(self._repair_seconds, speculator, context=context)

        def guess(requests: int, nodes: int) -> float:
            return speculator.guess_latency + requests * speculator.request_latency

        def markov(requests: int, rows: int) -> float:
            product = speculator.matmul_seconds(drafter.markov, drafter.markov * requests * rows)
            return product + requests * speculator.request_latency + speculator.pass_latency

        wave, link = int(speculator.wave), self._link_seconds
        if not drafter.block_size:
            return Costs(self.curves, verify, layers, wave, repair, guess, link, reads_taps=bool(drafter.taps))
        return BlockCosts(
            self.curves,
            verify,
            markov,
            wave,
            guess=guess,
            link=link,
            longest=drafter.drafts,
            layers=layers,
            block_size=drafter.block_size,
            context=repair,
        )

    def _repair_seconds(self, device: Device, requests: int, rows: int, context: float) -> float:
        """The drafter's work on tokens that come with taps. A block drafter only makes their keys and values."""
        drafter = self.drafter
        if drafter.block_size:
            params = drafter.reading + drafter.hidden * drafter.kv_per_token
            return device.repair_latency + device.matmul_seconds(params, params * requests * rows)
        projection = device.matmul_seconds(drafter.reading, drafter.reading * requests * rows)
        return device.repair_latency + projection + device.pass_seconds(drafter, requests, rows, context, scored=1)

    def _link_seconds(self, requests: int, tokens: int) -> float:
        link = self.hardware.speculator
        tap_bytes = requests * tokens * self.drafter.taps * self.drafter.hidden * link.itemsize
        return link.handoff_latency + 2 * link.link_latency + tap_bytes / link.link_bandwidth

    def prefill_seconds(self, mode: str, batch: int) -> float:
        """The target's, and the drafter's, which follows it."""
        verifier, speculator = self.sides(mode)
        seconds = verifier.pass_seconds(self.target, batch, self.prompt, self.prompt / 2, self.devices, scored=1)
        if mode != "ar":
            seconds += batch * self._repair_seconds(speculator, 1, self.prompt, self.prompt / 2)
        if mode == "ssd":
            seconds += self._link_seconds(batch, self.prompt)
        return seconds

    def point(self, settings: DecodeSettings, expected: Expected | None = None, verifiers: int = 1) -> Point:
        """`settings` has no `auto` left. By default the round is that of a verifier with a speculator of its own."""
        mode, batch = settings.mode, settings.batch_size
        expected = expected or self.costs[mode].expect(settings, batch, settings.fallback == "fast")
        seconds = self.prefill_seconds(mode, batch) + (self.answer - 1) / expected.tokens * expected.seconds
        devices = self.devices + self.adds_device(mode) / verifiers
        return Point(settings, expected, batch * self.answer / seconds, devices, verifiers)

    def best(self, settings: DecodeSettings) -> Point:
        """With each `auto` chosen. The fast fallback has to win by more than 1%."""
        chooses = settings.fallback == "auto" and settings.mode == "ssd"
        options = [replace(settings, fallback=name) for name in self.fallbacks] if chooses else [settings]
        points = [
            self.point(self.costs[settings.mode].choose(option, PLANNED_KS, PLANNED_BUDGETS)) for option in options
        ]
        redraft, fast = points[0], points[-1]
        return fast if fast.tokens_per_second > 1.01 * redraft.tokens_per_second else redraft
