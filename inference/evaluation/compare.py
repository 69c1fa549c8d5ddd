"""Drafters side by side. The target answers each prompt once, and every drafter replays those same answers."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import Any

from tqdm import tqdm

from foredraft.inference.engine import Engine, numbered_requests
from foredraft.inference.evaluation import metrics
from foredraft.inference.evaluation.recorded_answers import RecordedAnswers
from foredraft.inference.evaluation.sweep import settings_grid
from foredraft.inference.loop import finished
from foredraft.inference.messages import Answer, Prompt
from foredraft.inference.replay import BATCH_SIZE
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.runner import longest_draft
from foredraft.models.common.files import read_json, write_json
from foredraft.models.common.hardware import choose_dtype, pick_device
from foredraft.models.common.progress import progress
from foredraft.models.drafter import named_drafters
from foredraft.models.errors import require
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.settings import TargetSettings

# Each drafter is replayed with each of these changes to the settings. `forced` is ssd with every round a hit.
VARIANTS: dict[str, dict[str, Any]] = {
    "sd": {"mode": "sd"},
    "ssd": {"mode": "ssd"},
    "geometric": {"mode": "ssd", "fanout": "geometric", "fanout_rule": None},
    "forced": {"mode": "ssd", "fanout": "uniform", "fanout_rule": None, "budget": 1},
}
# The decode settings that a stored replay depends on, beside those of its answers.
DRAFTING = ("mode", "k", "width", "nodes", "budget", "glue", "fanout", "fanout_rule", "copy", "cutoffs", "leaf_cutoffs")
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
    """On one target. Each replay is stored in `out` under a hash of its inputs, so only what is new is measured."""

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
        self.runs = [run for arm in self.arms.values() for run in arm]
        longest = min(filter(None, map(longest_draft, self.runs)), default=None)
        base = replace(decode, mode="ar", fallback="auto", batch_size=max(decode.batch_size, BATCH_SIZE))
        temperatures = [float(value) for value in self.settings.temperature or [decode.temperature]]
        ks = self.settings.k or [decode.depth_within(longest)]
        values: dict[str, list[Any]] = {"temperature": temperatures, "k": ks}
        self.points = settings_grid(base, values, "compare.k or compare.temperature", longest)
        self.source = self.runs[0].target
        self._dtype = choose_dtype(decode.dtype, pick_device(self.target.device, "target.device"))
        self._inputs_digest = _digest(self.source.identity(), [prompt.tokens for prompt in self.prompts])
        self._recorded: dict[Path, RecordedAnswers] = {}  # only the latest, since taps are large

    def run(self) -> list[dict[str, Any]]:
        """What `summarize_comparison` takes: for each point and arm, each run's counts by prompt."""
        with progress("compare", len(self.runs) * len(self.points) * len(VARIANTS), "replay") as bar:
            for temperature in dict.fromkeys(point.temperature for point in self.points):
                points = [point for point in self.points if point.temperature == temperature]
                for run in self.runs:
                    self._replay_missing(run, points, bar)
        return [self._read_point(point) for point in self.points]

    def _replay_missing(self, run: Checkpoint, points: list[DecodeSettings], bar: tqdm) -> None:
        """Variants that come to the same settings have the same file, and are replayed once."""
        wanted = list(product(points, VARIANTS))
        by_path = {self._counts_path(run, point, variant): (point, variant) for point, variant in wanted}
        users_code = self.decode.fanout_rule or run.settings.kind in named_drafters()  # it may have been edited since
        missing = {path: job for path, job in by_path.items() if users_code or not path.exists()}
        bar.update(len(wanted) - len(missing))
        if not missing:
            return
        target = replace(self.target, name=self.source.name)
        with Engine(run.weights.name, replace(points[0], mode="sd"), target) as engine:
            recorded = self._recorded_answers(engine, points[0])
            for path, (point, variant) in missing.items():
                answers = recorded.replay(engine, replace(point, **VARIANTS[variant]), force_hits=variant == "forced")
                by_depth = metrics.acceptance_by_depth(metrics.all_rounds(answers))
                write_json(path, metrics.counts_by_answer(answers) | {"by_depth": by_depth})
                bar.update()

    def _recorded_answers(self, engine: Engine, point: DecodeSettings) -> RecordedAnswers:
        path = self._answers_path(point)
        if path not in self._recorded:
            requests = numbered_requests(self.source, self.prompts, point.max_new_tokens, self.seed)
            if not path.exists():
                order = sorted(range(len(requests)), key=lambda index: len(requests[index].prompt))
                answers = finished(engine.run([requests[index] for index in order], point))
                write_json(path, [answer.tokens for _, answer in sorted(zip(order, answers, strict=True))])
            answers = [Answer(index, requests[index], tokens) for index, tokens in enumerate(read_json(path))]
            self._recorded = {path: RecordedAnswers(answers)}
        return self._recorded[path]

    def _read_point(self, point: DecodeSettings) -> dict[str, Any]:
        def counts(run: Checkpoint) -> dict[str, Any]:
            return {variant: read_json(self._counts_path(run, point, variant)) for variant in VARIANTS}

        return {
            "target": self.source.name,
            "k": point.k,
            "temperature": point.temperature,
            "loops": [metrics.loops(tokens) for tokens in read_json(self._answers_path(point))],
            "runs": {name: [_cost_and_speed(run) for run in arm] for name, arm in self.arms.items()},
            "counts": {name: [counts(run) for run in arm] for name, arm in self.arms.items()},
        }

    def _answers_path(self, point: DecodeSettings) -> Path:
        sampling = point.temperature, point.top_k, point.top_p, point.max_new_tokens, self._dtype, self.seed
        return self.out / "replays" / f"answers-{_digest(self._inputs_digest, sampling)}.json"

    def _counts_path(self, run: Checkpoint, point: DecodeSettings, variant: str) -> Path:
        settings = replace(point, **VARIANTS[variant])
        drafting = [getattr(settings, key) for key in DRAFTING]
        digest = _digest(self._answers_path(point).name, run.digest, drafting, variant == "forced", RELEASE)
        return self.out / "replays" / f"counts-{digest}.json"


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:24]


def _cost_and_speed(run: Checkpoint) -> dict[str, Any]:
    """From the run's folder: its steps and training time and, if it was evaluated there on this target, its speed."""
    summary, results = run.folder.parent / "train" / "summary.json", run.folder.parent / "results.json"
    trained = read_json(summary) if summary.exists() else {}
    evaluated = read_json(results) if results.exists() else {}
    settings = evaluated.get("settings", {})
    same = settings.get("drafter") == run.digest and settings["target"].items() <= run.target.identity().items()
    modes = evaluated["modes"] if same else {}
    speeds = {f"{mode}_speed": modes[mode]["tokens_per_second"] for mode in ("sd", "ssd") if mode in modes}
    return speeds | {key: trained[key] for key in ("step", "seconds", "feed_seconds") if key in trained}
