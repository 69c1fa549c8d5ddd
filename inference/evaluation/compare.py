"""Drafters side by side. The target answers each prompt once, and every drafter replays those same answers."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

from foredraft.inference.engine import Engine, numbered_requests
from foredraft.inference.evaluation import metrics
from foredraft.inference.loop import finished
from foredraft.inference.messages import Answer, Prompt
from foredraft.inference.replay import BATCH_SIZE, OracleSpeculator, Recording, replay
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.files import read_json, write_json
from foredraft.models.common.hardware import choose_dtype, pick_device
from foredraft.models.common.progress import progress
from foredraft.models.errors import ForedraftError, require
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.settings import TargetSettings

# The ways in which each drafter is replayed. `forced` is ssd with every round a hit.
WAYS: dict[str, dict[str, Any]] = {
    "sd": {"mode": "sd"},
    "ssd": {"mode": "ssd"},
    "geometric": {"mode": "ssd", "fanout": "geometric"},
    "forced": {"mode": "ssd", "fanout": "uniform", "budget": 1},
}
RELEASE = version("foredraft")  # another may draft or guess differently


@dataclass
class CompareSettings:
    runs: list[str] = field(default_factory=list)  # drafters, or folders with runs in them; empty looks in `out`
    targets: list[str] = field(default_factory=list)  # empty: those that the drafters were made for, and target.name
    baseline: str | None = None  # the arm that the others are divided by; null is the first
    k: list[int] = field(default_factory=list)  # empty keeps the value under `decode`
    temperature: list[float] = field(default_factory=list)


@dataclass
class Comparison:
    """On one target. Each replay is stored in `out` under all that it depends on, so only what is new is measured."""

    arms: dict[str, list[Checkpoint]]
    prompts: list[Prompt]
    decode: DecodeSettings
    settings: CompareSettings
    target: TargetSettings
    seed: int
    out: Path

    def __post_init__(self) -> None:
        decode, baseline = self.decode, self.settings.baseline
        require(baseline in (None, *self.arms), "compare.baseline", baseline, f"one of {', '.join(self.arms)}")
        require(decode.budget != "auto", "decode.budget", "auto", "a number, to compare")
        require(decode.sampler == "shared", "decode.sampler", decode.sampler, "shared: compare replays fixed answers")
        fixed = replace(decode, mode="ar", fallback="redraft", batch_size=max(decode.batch_size, BATCH_SIZE))
        values = product(self.settings.temperature or [decode.temperature], self.settings.k or [decode.depth])
        try:
            self.points = [replace(fixed, temperature=float(temperature), k=k) for temperature, k in values]
        except ForedraftError as error:
            raise ForedraftError(f"in compare.k or compare.temperature, {error}") from error
        self.source = next(iter(self.arms.values()))[0].target
        self._dtype = choose_dtype(decode.dtype, pick_device(self.target.device, "target.device"))
        self._asked = _digest(self.source.identity(), [prompt.tokens for prompt in self.prompts])
        self._recorded: tuple[Any, list[Recording]] = None, []

    def run(self) -> list[dict[str, Any]]:
        """What `contrast` takes: for each point and arm, each run's counts by prompt."""
        runs = [run for arm in self.arms.values() for run in arm]
        with progress("compare", len(runs) * len(self.points) * len(WAYS), "replay") as bar:
            for temperature, run in product(dict.fromkeys(point.temperature for point in self.points), runs):
                wanted = [(point, way) for point in self.points if point.temperature == temperature for way in WAYS]
                for _ in self.measure(run, wanted):
                    bar.update()
        return [
            {
                "target": self.source.name,
                "k": point.k,
                "temperature": point.temperature,
                "loops": [metrics.loops(answer) for answer in read_json(self._answers(point))],
                "runs": {name: [_training(run) for run in arm] for name, arm in self.arms.items()},
                "counts": {
                    name: [{way: read_json(self._counts(run, point, way)) for way in WAYS} for run in arm]
                    for name, arm in self.arms.items()
                },
            }
            for point in self.points
        ]

    def measure(self, run: Checkpoint, wanted: list[tuple[DecodeSettings, str]]) -> Iterator[None]:
        engine = None
        for point, way in wanted:
            if not (path := self._counts(run, point, way)).exists():
                target = replace(self.target, name=self.source.name)
                engine = engine or Engine(run.weights.name, replace(point, mode="sd"), target)
                engine.inline.drafter.profile = engine.profile
                speculator = OracleSpeculator(engine.inline.drafter) if way == "forced" else engine.inline
                answers = replay(self.recordings(engine, run, point), speculator, replace(point, **WAYS[way]))
                write_json(path, _count(answers))
            yield

    def recordings(self, engine: Engine, run: Checkpoint, point: DecodeSettings) -> list[Recording]:
        path = self._answers(point)
        if self._recorded[0] != (path, run.taps):
            requests = numbered_requests(self.source, self.prompts, point.max_new_tokens, self.seed)
            if not path.exists():
                order = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
                found = finished(engine.run([requests[index] for index in order], point))
                write_json(path, [answer.tokens for _, answer in sorted(zip(order, found, strict=True))])
            self._recorded = (
                (path, run.taps),
                [
                    recording._replace(taps=recording.taps.cpu())
                    for index, (request, tokens) in enumerate(zip(requests, read_json(path), strict=True))
                    for recording in engine.record([Answer(index, request, tokens)])
                ],
            )
        return self._recorded[1]

    def _answers(self, point: DecodeSettings) -> Path:
        sampling = point.temperature, point.top_k, point.top_p, point.max_new_tokens, self._dtype, self.seed
        return self._file("answers", self._asked, sampling)

    def _counts(self, run: Checkpoint, point: DecodeSettings, way: str) -> Path:
        used = replace(point, **WAYS[way])
        drafting = (
            used.k,
            used.width,
            used.nodes,
            used.budget,
            used.glue,
            used.fanout,
            used.copy,
            used.cutoffs,
            used.leaf_cutoffs,
            way,
            RELEASE,
        )
        return self._file("counts", self._answers(point).name, run.digest, drafting)

    def _file(self, kind: str, *identity: Any) -> Path:
        return self.out / "replays" / f"{kind}-{_digest(*identity)}.json"


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _count(answers: list[Answer]) -> dict[str, Any]:
    rounds = [answer.rounds for answer in answers]
    return {
        "tokens": [sum(each.accepted + 1 for each in own) for own in rounds],
        "rounds": [len(own) for own in rounds],
        "hits": [sum(each.hit is True for each in own) for own in rounds],
        "outcomes": [sum(each.hit is not None for each in own) for own in rounds],
        "by_depth": metrics.acceptance_by_depth([each for own in rounds for each in own]),
    }


def _training(run: Checkpoint) -> dict[str, Any]:
    """What the run's own folder says of its cost and, if it was evaluated there on this target, of its speed."""
    summary, results = (run.folder.parent / name for name in ("train/summary.json", "results.json"))
    trained = read_json(summary) if summary.exists() else {}
    evaluated = read_json(results) if results.exists() else {}
    settings = evaluated.get("settings", {})
    same = settings.get("drafter") == run.digest and settings["target"].items() <= run.target.identity().items()
    modes = evaluated["modes"] if same else {}
    figures = {f"{mode}_speed": modes[mode]["tokens_per_second"] for mode in ("sd", "ssd") if mode in modes}
    return figures | {key: trained[key] for key in ("step", "seconds", "feed_seconds") if key in trained}
