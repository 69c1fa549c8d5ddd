"""One target and one drafter on one kind of hardware."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import NamedTuple

from foredraft.inference.auto.cost_model import Costs, Curves, Expected
from foredraft.inference.planner.hardware_profile import Device, Hardware
from foredraft.inference.planner.shapes import Shape
from foredraft.inference.settings import DecodeSettings

KS = range(1, 17)
BUDGETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
USABLE = 0.9  # of a device's memory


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

    def needs(self, mode: str, batch: int, verifiers: int = 1) -> tuple[float, float]:
        """The bytes on each of the target's devices, and on the speculator's own."""
        tokens, itemsize = batch * (self.prompt + self.answer), self.hardware.device.itemsize
        cache = tokens * self.target.cached / min(self.devices, self.target.kv_heads)
        target = self.target.weights / self.devices + cache
        drafter = 0 if mode == "ar" else self.drafter.weights + verifiers * tokens * self.drafter.cached
        apart = mode == "ssd" and not self.hardware.split
        return (target * itemsize, drafter * itemsize) if apart else ((target + drafter) * itemsize, 0)

    def fits(self, mode: str, batch: int, verifiers: int = 1) -> bool:
        needs = self.needs(mode, batch, verifiers)
        return all(need <= USABLE * side.memory for need, side in zip(needs, self.sides(mode), strict=True))

    @cached_property
    def costs(self) -> dict[str, Costs]:
        return {mode: self._costs(*self.sides(mode)) for mode in ("ar", "sd", "ssd")}

    def _costs(self, verifier: Device, speculator: Device) -> Costs:
        context, drafter = self.prompt + self.answer / 2, self.drafter
        return Costs(
            self.curves,
            cache(lambda requests, rows: verifier.seconds(self.target, requests, rows, context, self.devices)),
            cache(lambda requests, rows: speculator.seconds(drafter, requests, rows, context)),
            int(speculator.wave),
            repair=lambda requests, rows: self._read(speculator, requests, rows, context),
            guess=lambda requests, _: speculator.guess_latency + requests * speculator.request_latency,
            link=self._link,
            reads_taps=bool(drafter.taps),
        )

    def _read(self, device: Device, requests: int, rows: int, context: float) -> float:
        """The drafter's pass over tokens that come with taps."""
        reading = device.product(self.drafter.reading, self.drafter.reading * requests * rows)
        return device.repair_latency + reading + device.seconds(self.drafter, requests, rows, context, scored=1)

    def _link(self, requests: int, tokens: int) -> float:
        link = self.hardware.speculator
        taps = requests * tokens * self.drafter.taps * self.drafter.hidden * link.itemsize
        return link.handoff_latency + 2 * link.link_latency + taps / link.link_bandwidth

    def prefill(self, mode: str, batch: int) -> tuple[float, float]:
        """The target's reading of the prompts, and the drafter's, which follows it."""
        verifier, speculator = self.sides(mode)
        target = verifier.seconds(self.target, batch, self.prompt, self.prompt / 2, self.devices, scored=1)
        drafter = batch * self._read(speculator, 1, self.prompt, self.prompt / 2) * (mode != "ar")
        return target, drafter + self._link(batch, self.prompt) * (mode == "ssd")

    def point(self, settings: DecodeSettings, expected: Expected | None = None, verifiers: int = 1) -> Point:
        """`settings` has no `auto` left. By default the round is that of a verifier with a speculator of its own."""
        mode, batch = settings.mode, settings.batch_size
        expected = expected or self.costs[mode].expect(settings, batch, settings.fallback == "fast")
        seconds = sum(self.prefill(mode, batch)) + (self.answer - 1) / expected.tokens * expected.seconds
        devices = self.devices + (mode == "ssd" and not self.hardware.split) / verifiers
        return Point(settings, expected, batch * self.answer / seconds, devices, verifiers)

    def best(self, settings: DecodeSettings) -> Point:
        """With each `auto` chosen. The fast fallback has to win by more than 1%."""
        chooses = settings.fallback == "auto" and settings.mode == "ssd"
        options = [replace(settings, fallback=each) for each in ("redraft", "fast")] if chooses else [settings]
        points = [self.point(self.costs[settings.mode].choose(option, KS, BUDGETS)) for option in options]
        return points[-1] if points[-1].tokens_per_second > 1.01 * points[0].tokens_per_second else points[0]
