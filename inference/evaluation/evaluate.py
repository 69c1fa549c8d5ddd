"""The evaluation stage: every mode on the same prompts, in one run. Several ranks each take some of the prompts."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from itertools import product
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

from foredraft.inference.auto.tuner import TunedSettings
from foredraft.inference.engine import Engine, numbered_requests, open_models
from foredraft.inference.evaluation import metrics
from foredraft.inference.evaluation.other_runtimes import project_elsewhere, projected_speedup
from foredraft.inference.evaluation.report.result_files import read_results, write_results
from foredraft.inference.evaluation.timeline import handoff, timeline
from foredraft.inference.messages import Answer, Prompt, Request, Span
from foredraft.inference.replay import BATCH_SIZE, replay
from foredraft.inference.runtime.placement import Placement
from foredraft.inference.settings import DecodeSettings, EvalSettings
from foredraft.inference.speedups.apply import has_compiled_layers, has_layers_left_to_compile
from foredraft.models.common.hardware import choose_dtype, local_ranks, running_on
from foredraft.models.common.progress import progress
from foredraft.models.common.ranks import Ranks
from foredraft.models.errors import ForedraftError, require
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.settings import TargetSettings

log = logging.getLogger(__name__)

TURN = 8  # prompts; not 1, because a change of mode changes the threads, and oneDNN then sets up its kernels anew


class Arm(NamedTuple):
    """One way to decode the prompts."""

    mode: str
    batch_size: int
    confined: bool = False  # to the cores that ssd's verifier has


class _Part(NamedTuple):
    """What one rank measured."""

    answers: dict[Arm, list[Answer]]
    replayed: list[list[Answer]]  # for each point of the sweep
    setup_seconds: float
    speculator_lost: bool
    compile_failed: bool


@dataclass
class Evaluation:
    prompts: list[Prompt]
    decode: DecodeSettings
    settings: EvalSettings
    target: TargetSettings
    seed: int
    held_out: bool = False  # the prompts are from the user's training data
    trained_on: int = 0  # how many of the prompts the drafter has seen

    def __post_init__(self) -> None:
        """Refuse what cannot work now, which under `run` is before training."""
        self.placement = Placement.choose(self.target, self.decode)
        sizes, count = self.settings.batch_sizes, len(self.prompts)
        require(max(sizes, default=0) <= count, "eval.batch_sizes", sizes, f"at most the {count} prompts")
        if self.settings.verifier_share and self.placement.verifier_cores is None:
            raise ForedraftError(
                "eval.verifier_share is for the CPU: on a device, ar and sd already have only the verifier's"
            )
        if self._sweep(self.decode) and self.decode.temperature > 0 and not self.decode.shares_noise:
            raise ForedraftError("eval.sweep replays recorded answers, which decode.sampler=rejection does not allow")
        if self._sweep(self.decode) and self.settings.modes == ["ar"]:
            raise ForedraftError("eval.sweep needs sd or ssd among eval.modes")

    def run(self, checkpoint: str | None, out: Path, reuse: bool) -> dict[str, Any] | None:
        """Returns the results on the first rank, and None on the others."""
        self.decode = replace(self.decode, batch_size=min(self.decode.batch_size, len(self.prompts)))
        ranks = Ranks(self.placement.verifier)
        if ranks.device.type != "cpu":
            torch.accelerator.empty_cache()  # what training left: this device may get another rank's speculator
        with ranks.holding(out), ranks.own_cores():
            results = self._run(checkpoint, out, reuse, ranks)
            ranks.wait()
        return results if ranks.first else None

    def _run(self, checkpoint: str | None, out: Path, reuse: bool, ranks: Ranks) -> dict[str, Any] | None:
        source, opened = open_models(checkpoint, self.target, self.settings.modes)
        if opened is None and self._sweep(self.decode):
            raise ForedraftError("checkpoint is not set, and eval.sweep replays the drafter here, not in a service")
        workers, decode = self._share(ranks)
        self.placement = Placement.choose(self.target, decode)
        identity = {
            "prompts": hashlib.sha256(repr(self.prompts).encode()).hexdigest()[:16],
            "drafter": opened and opened.digest,
            "target": source.identity(),
            "placement": {mode: self.placement.describe(mode) for mode in self.settings.modes},
            "target.compile": self.target.compile,
            "seed": self.seed,
            "held_out": self.held_out,
            "dtype": choose_dtype(self.decode.dtype, self.placement.verifier),
            "decode": asdict(self.decode),
            "eval": asdict(replace(self.settings, path=self.settings.path and str(self.settings.path))),
        }
        earlier = read_results(out) if reuse and ranks.first else None
        same = earlier and earlier.get("settings", {}).items() >= identity.items()
        if ranks.agree(bool(earlier and same and not earlier["speculator_lost"] and not earlier["compile_failed"])):
            log.info("Reusing the finished %s", out / "results.json")
            return earlier and earlier | {"target": source.name}  # it may have moved

        start, works = perf_counter(), ranks.index in workers
        requests = numbered_requests(source, self.prompts, self.decode.max_new_tokens, self.seed)
        mine = requests[workers.index(ranks.index) :: len(workers)] if works else []
        part, trace = None, list[Span]()
        with Engine(checkpoint, decode, self.target, self.settings.modes) if works else nullcontext() as engine:
            # The first rank chooses each `auto`, or the ranks would measure different things.
            plans = ranks.agree(self._plan(engine, decode) if engine and ranks.first else {})
            arms = {arm: plan.settings for arm, plan in plans.items()}
            if engine:
                for arm in sorted(arms, key=lambda arm: -arm.batch_size):
                    with self._hardware(arm):
                        engine.warm_up(mine, plans[arm])
                setup = perf_counter() - start
                answers = self._measure(engine, mine, plans, trace)
                lost = engine.speculator_lost
                # Only loading shows how many devices the target takes.
                identity["hardware"] = {mode: engine.placement.describe(mode) for mode in self.settings.modes}
                identity["compile"] = has_compiled_layers(engine.verifier.target.model)
                part = _Part(answers, self._replay(engine, answers, arms), setup, lost, self._compile_failed(engine))
            parts = [each for each in ranks.gather(part) if each]
            if not (engine and ranks.first):
                return None
            answers = {arm: _in_order([part.answers[arm] for part in parts]) for arm in arms}
            projections = self._project(engine, answers, arms, parts)

        results = {"prompts": len(requests), "target": source.name, "checkpoint": checkpoint and str(checkpoint)}
        results |= {"ranks": len(parts), "setup_seconds": parts[0].setup_seconds}
        results |= self._figures(answers, arms)
        results |= {"timeline": timeline(trace), "handoff": handoff(trace)}
        results["speculator_lost"] = any(part.speculator_lost for part in parts)
        results["prompts_trained_on"] = self.trained_on
        results["compile_failed"] = any(part.compile_failed for part in parts)
        if isinstance(opened, Checkpoint) and opened.made_for and opened.target_changed:
            results["trained_for"] = opened.made_for["name"]
        results |= projections | {"validation": opened.figures if isinstance(opened, Checkpoint) else {}}
        results["versions"] = {package: version(package) for package in ("foredraft", "torch", "transformers")}
        results["settings"] = identity
        main = {mode: answers[Arm(mode, self.decode.batch_size)] for mode in self.settings.modes}
        write_results(out, results, self.prompts, main, source.tokenizer)
        return results

    def _compile_failed(self, engine: Engine) -> bool:
        models = [engine.verifier.target.model, *([engine.inline.drafter] if "sd" in self.settings.modes else [])]
        return self.target.compile and any(map(has_layers_left_to_compile, models))

    def _share(self, ranks: Ranks) -> tuple[list[int], DecodeSettings]:
        """The ranks that decode, and this one's settings. Each needs devices of its own, and a full batch."""
        device, decode, able = ranks.device, self.decode, True
        if ranks.count > 1 and device.type != "cpu":
            if ":" in (self.target.device or "") or self.target.devices or decode.speculator_device:
                able = ranks.first  # all ranks were given the same names
            elif "ssd" in self.settings.modes and decode.service is None:
                devices = torch.accelerator.device_count()
                pairs = max(1, min(local_ranks(), devices // 2))
                able = ranks.local_index < pairs
                decode = replace(decode, speculator_device=f"{device.type}:{(pairs + ranks.local_index) % devices}")
        batches = len(self.prompts) // max(arm.batch_size for arm in self._arms())
        workers = [rank for rank, can in enumerate(ranks.gather(able)) if can][: max(1, batches)]
        if ranks.count > 1:
            log.info("%d of the %d ranks evaluate", len(workers), ranks.count)
        return workers, decode

    def _arms(self) -> list[Arm]:
        modes, size = self.settings.modes, self.decode.batch_size
        arms = [Arm(mode, each) for each in dict.fromkeys([size, *self.settings.batch_sizes]) for mode in modes]
        return arms + [Arm(mode, size, True) for mode in modes if self.settings.verifier_share and mode != "ssd"]

    def _plan(self, engine: Engine, decode: DecodeSettings) -> dict[Arm, TunedSettings]:
        """An arm on fewer cores is calibrated on those, since other drafts pay there."""
        return {
            arm: engine.tuner.plan(replace(decode, mode=arm.mode, batch_size=arm.batch_size), arm.confined)
            for arm in self._arms()
        }

    def _hardware(self, arm: Arm) -> Any:
        return running_on(self.placement.verifier_cores if arm.confined else None)

    def _measure(
        self, engine: Engine, requests: list[Request], arms: dict[Arm, TunedSettings], trace: list[Span]
    ) -> dict[Arm, list[Answer]]:
        """At batch 1 the arms take turns, so that a machine's drift hits them all alike."""
        every = range(len(requests))
        turns = [(arm, every[at : at + TURN]) for at in every[::TURN] for arm in arms if arm.batch_size == 1]
        turns += [(arm, every) for arm in arms if arm.batch_size > 1]
        answers: dict[Arm, dict[int, Answer]] = {arm: {} for arm in arms}
        with progress("evaluate", len(requests) * len(arms), "answer") as bar:
            for arm, indices in turns:
                traced = trace if arm == Arm("ssd", self.decode.batch_size) else None
                with self._hardware(arm):
                    for answer in engine.run([requests[index] for index in indices], arms[arm], traced):
                        if answer.done:
                            answers[arm][indices[answer.index]] = answer
                            bar.update()
        return {arm: [found[index] for index in sorted(found)] for arm, found in answers.items()}

    def _figures(self, answers: dict[Arm, list[Answer]], arms: dict[Arm, DecodeSettings]) -> dict[str, Any]:
        def table(batch_size: int, indices: Sequence[int], confined: bool = False) -> dict[str, Any]:
            group = [
                arm for arm in arms if arm.batch_size == batch_size and (arm.confined == confined or arm.mode == "ssd")
            ]
            chosen = {arm.mode: [answers[arm][index] for index in indices] for arm in group}
            return {arm.mode: metrics.summarize(chosen[arm.mode], arms[arm], chosen.get("ar")) for arm in group}

        size, everything = self.decode.batch_size, range(len(self.prompts))
        categories: dict[str, list[int]] = {}
        for index, prompt in enumerate(self.prompts):
            if prompt.category is not None:
                categories.setdefault(prompt.category, []).append(index)
        steady = [index for index in everything if not metrics.loops(answers[next(iter(arms))][index].tokens)]
        sizes = sorted({size, *self.settings.batch_sizes}) if self.settings.batch_sizes else []
        return {
            "modes": table(size, everything),
            "categories": {
                name: {"prompts": len(members), "modes": table(size, members)} for name, members in categories.items()
            },
            "without_loops": {"prompts": len(steady), "modes": table(size, steady) if steady else {}},
            "verifier_share": table(size, everything, confined=True) if self.settings.verifier_share else {},
            "batch_sizes": [{"batch_size": each, "modes": table(each, everything)} for each in sizes],
        }

    def _sweep(self, base: DecodeSettings) -> list[DecodeSettings]:
        lists = {key: values for key, values in asdict(self.settings.sweep).items() if values}
        try:
            return [
                replace(base, **dict(zip(lists, values, strict=True))) for values in product(*lists.values()) if lists
            ]
        except ForedraftError as error:
            raise ForedraftError(f"in eval.sweep, {error}") from error

    def _points(self, arms: dict[Arm, DecodeSettings]) -> list[DecodeSettings]:
        """The sweep, in each drafting mode that was measured. Of the swept settings, sd has only K."""
        points: list[DecodeSettings] = []
        for mode in "sd", "ssd":
            if base := arms.get(Arm(mode, self.decode.batch_size)):
                base = replace(base, fallback="fast" if base.fallback == "fast" else "redraft")
                swept = self._sweep(replace(base, cutoffs=None, leaf_cutoffs=None) if self.settings.sweep.k else base)
                points += {point.k: point for point in swept}.values() if mode == "sd" else swept
        return points

    def _project(
        self, engine: Engine, answers: dict[Arm, list[Answer]], arms: dict[Arm, DecodeSettings], parts: list[_Part]
    ) -> dict[str, Any]:
        """The sweep's rows, and what to expect in other runtimes."""
        measured, rows = next(iter(answers.values())), []
        for point, *shares in zip(self._points(arms), *(part.replayed for part in parts), strict=True):
            found = _in_order(shares)
            tokens, hits = metrics.tokens_per_round(found), metrics.hit_rate(found)
            keys = ("mode", *asdict(self.settings.sweep)) if point.mode == "ssd" else ("mode", "k")
            row = {key: getattr(point, key) for key in keys} | {"tokens_per_round": tokens}
            row |= {"hit_rate": hits} if point.mode == "ssd" else {}
            if point.cutoffs:  # costed as drafts of the mean length
                mean = metrics.drafted_per_round(found)
                row["cutoffs"], point = point.cutoffs, replace(point, k=max(1, round(mean or 1)))
            rows.append(row | {"projected_speedup": projected_speedup(engine, point, tokens, hits, measured)})
        exportable = isinstance(engine.checkpoint, Checkpoint) and self.settings.modes != ["ar"]
        return {
            "sweep": rows,
            "other_runtimes": project_elsewhere(engine, measured, self.decode) if exportable else None,
        }

    def _replay(
        self, engine: Engine, measured: dict[Arm, list[Answer]], arms: dict[Arm, DecodeSettings]
    ) -> list[list[Answer]]:
        """The target reads each answer once. After that it is not needed, however many settings are tried."""
        points, answers = self._points(arms), next(iter(measured.values()))
        if not points:
            return []
        engine.inline.drafter.profile = engine.profile
        replayed: list[list[Answer]] = [[] for _ in points]
        with progress("sweep", len(answers) * len(points), "answer") as bar:
            for first in range(0, len(answers), BATCH_SIZE):
                recordings = engine.record(answers[first : first + BATCH_SIZE])
                for point, found in zip(points, replayed, strict=True):
                    found += replay(recordings, engine.inline, point)
                    bar.update(len(recordings))
        return replayed


def _in_order(shares: Sequence[list[Answer]]) -> list[Answer]:
    """Undoes the dealing of prompts to ranks."""
    return [shares[index % len(shares)][index // len(shares)] for index in range(sum(map(len, shares)))]
