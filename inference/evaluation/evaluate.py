"""The evaluation stage: it checks the settings, deals the prompts to the ranks, and gathers `results.json`."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

from foredraft.inference.engine import Engine, numbered_requests, open_models
from foredraft.inference.evaluation.live import Benchmark, Case
from foredraft.inference.evaluation.report.result_files import ResultFiles
from foredraft.inference.evaluation.sweep import project_other_runtimes, replay_points, sweep_points, sweep_row
from foredraft.inference.evaluation.timeline import handoff, timeline
from foredraft.inference.messages import Answer, Prompt, Request, Span
from foredraft.inference.runtime.placement import Placement
from foredraft.inference.settings import DecodeSettings, EvalSettings
from foredraft.inference.speculator.runner import longest_draft
from foredraft.inference.speedups.apply import has_compiled_layers, has_layers_left_to_compile
from foredraft.models.common.hardware import choose_dtype, local_ranks
from foredraft.models.common.ranks import Ranks
from foredraft.models.errors import ForedraftError, require
from foredraft.models.formats.checkpoint import Checkpoint
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source

log = logging.getLogger(__name__)

FILES = ResultFiles("results", "report.html", ("generations.jsonl",))


class _RankResult(NamedTuple):
    answers: dict[Case, list[Answer]]
    replayed: list[list[Answer]]  # for each point of the sweep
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
        self.has_sweep = bool(sweep_points(self.settings.sweep, self.decode))
        if self.has_sweep and self.decode.temperature > 0 and not self.decode.shares_noise:
            raise ForedraftError("eval.sweep replays recorded answers, which decode.sampler=rejection does not allow")
        if self.has_sweep and self.settings.modes == ["ar"]:
            raise ForedraftError("eval.sweep needs sd or ssd among eval.modes")
        self.benchmark = Benchmark(self.settings, min(self.decode.batch_size, count))

    def check_depths(self, longest: int | None) -> None:
        """Refuse a K past a block drafter's `longest` draft."""
        self.decode.depth_within(longest)
        sweep_points(self.settings.sweep, self.decode, longest)

    def run(self, checkpoint: str | None, out: Path, reuse: bool) -> dict[str, Any] | None:
        """Returns the results on the first rank, and None on the others."""
        self.decode = replace(self.decode, batch_size=self.benchmark.batch_size)
        ranks = Ranks(self.placement.verifier)
        if ranks.device.type != "cpu":
            torch.accelerator.empty_cache()  # what training left: this device may get another rank's speculator
        with ranks.holding(out), ranks.own_cores():
            results = self._run(checkpoint, out, reuse, ranks)
            ranks.wait()
        return results if ranks.first else None

    def _run(self, checkpoint: str | None, out: Path, reuse: bool, ranks: Ranks) -> dict[str, Any] | None:
        from foredraft.inference.evaluation.report.pages import render_report  # matplotlib takes a while to import

        source, drafter = open_models(checkpoint, self.target, self.settings.modes)
        if drafter is None and self.has_sweep:
            raise ForedraftError("checkpoint is not set, and eval.sweep replays the drafter here, not in a service")
        self.check_depths(longest_draft(drafter))
        workers, decode = self._assign_ranks(ranks)
        identity = self._identity(source, drafter.digest if drafter else None, decode)
        earlier = _reusable(out, identity) if reuse and ranks.first else None
        if ranks.agree(earlier is not None):
            log.info("Reusing the finished %s", out / "results.json")
            return earlier and earlier | {"target": source.name}  # it may have moved

        requests = numbered_requests(source, self.prompts, decode.max_new_tokens, self.seed)
        if ranks.index not in workers:  # an idle rank still joins the two collectives of `_measure`
            ranks.agree(None)
            ranks.gather(None)
            return None
        measured = self._measure(checkpoint, decode, requests[workers.index(ranks.index) :: len(workers)], ranks)
        if measured is None:
            return None

        results, answers = measured
        results |= {"prompts": len(requests), "target": source.name, "checkpoint": checkpoint and str(checkpoint)}
        results["prompts_trained_on"] = self.trained_on
        if isinstance(drafter, Checkpoint) and drafter.made_for and drafter.target_changed:
            results["trained_for"] = drafter.made_for["name"]
        results["validation"] = drafter.figures if isinstance(drafter, Checkpoint) else {}
        results["versions"] = {package: version(package) for package in ("foredraft", "torch", "transformers")}
        results["settings"] = identity | results["settings"]
        FILES.write(out, results, render_report, self._generations(source, answers))
        return results

    def _measure(
        self, checkpoint: str | None, decode: DecodeSettings, requests: list[Request], ranks: Ranks
    ) -> tuple[dict[str, Any], dict[Case, list[Answer]]] | None:
        """Decodes this rank's `requests`. The first rank returns the metrics and the answers of all."""
        benchmark, modes = self.benchmark, self.settings.modes
        start, trace = perf_counter(), list[Span]()
        with Engine(checkpoint, decode, self.target, modes) as engine:
            # The first rank chooses each `auto`, or the ranks would measure different things.
            tuned = ranks.agree(benchmark.tune(engine, decode) if ranks.first else {})
            benchmark.warm_up(engine, requests, tuned)
            setup_seconds = perf_counter() - start
            answers = benchmark.measure(engine, requests, tuned, trace)
            bases = [tuned[benchmark.main[mode]].settings for mode in ("sd", "ssd") if mode in modes]
            points = [point for base in bases for point in sweep_points(self.settings.sweep, base)]
            replayed = replay_points(engine, answers[benchmark.cases[0]], points)

            gathered = ranks.gather(
                _RankResult(answers, replayed, engine.speculator_lost, self._compile_failed(engine))
            )
            if not ranks.first:
                return None
            parts = [part for part in gathered if part]
            answers = {case: _interleave([part.answers[case] for part in parts]) for case in answers}
            replayed = [_interleave([part.replayed[index] for part in parts]) for index in range(len(points))]
            timed = answers[benchmark.cases[0]]
            exportable = isinstance(engine.checkpoint, Checkpoint) and modes != ["ar"]
            results = {
                "ranks": len(parts),
                "target_path": engine.verifier.target.path,
                "setup_seconds": setup_seconds,
                **benchmark.summarize(self.prompts, answers, tuned),
                "timeline": timeline(trace),
                "handoff": handoff(trace),
                "speculator_lost": any(part.speculator_lost for part in parts),
                "compile_failed": any(part.compile_failed for part in parts),
                "sweep": [sweep_row(engine, point, replayed[index], timed) for index, point in enumerate(points)],
                "other_runtimes": project_other_runtimes(engine, timed, decode) if exportable else None,
                "settings": {  # those that only loading shows, such as how many devices the target takes
                    "hardware": {mode: engine.placement.describe(mode) for mode in modes},
                    "compile": has_compiled_layers(engine.verifier.target.model),
                },
            }
        return results, answers

    def _assign_ranks(self, ranks: Ranks) -> tuple[list[int], DecodeSettings]:
        """The ranks that decode, and this one's settings. Each needs devices of its own, and a full batch."""
        device, decode, has_devices = ranks.device, self.decode, True
        if ranks.count > 1 and device.type != "cpu":
            if ":" in (self.target.device or "") or self.target.devices or decode.speculator_device:
                has_devices = ranks.first  # all ranks were given the same names
            elif "ssd" in self.settings.modes and decode.service is None:
                devices = torch.accelerator.device_count()
                pairs = max(1, min(local_ranks(), devices // 2))
                has_devices = ranks.local_index < pairs
                decode = replace(decode, speculator_device=f"{device.type}:{(pairs + ranks.local_index) % devices}")
        batches = len(self.prompts) // max(case.batch_size for case in self.benchmark.cases)
        workers = [rank for rank, able in enumerate(ranks.gather(has_devices)) if able][:batches]
        if ranks.count > 1:
            log.info("%d of the %d ranks evaluate", len(workers), ranks.count)
        return workers, decode

    def _identity(self, source: Source, drafter_digest: str | None, rank_decode: DecodeSettings) -> dict[str, Any]:
        """All that must be the same for earlier results to be reused."""
        placement = Placement.choose(self.target, rank_decode)
        return {
            "prompts": hashlib.sha256(repr(self.prompts).encode()).hexdigest()[:16],
            "drafter": drafter_digest,
            "target": source.identity(),
            "placement": {mode: placement.describe(mode) for mode in self.settings.modes},
            "target.compile": self.target.compile,
            "seed": self.seed,
            "held_out": self.held_out,
            "dtype": choose_dtype(self.decode.dtype, placement.verifier),
            "decode": asdict(self.decode),
            "eval": asdict(replace(self.settings, path=self.settings.path and str(self.settings.path))),
        }

    def _compile_failed(self, engine: Engine) -> bool:
        models = [engine.verifier.target.model, *([engine.drafter] if "sd" in self.settings.modes else [])]
        return self.target.compile and any(map(has_layers_left_to_compile, models))

    def _generations(self, source: Source, answers: dict[Case, list[Answer]]) -> str:
        lines = []
        for index, prompt in enumerate(self.prompts):
            for mode, case in self.benchmark.main.items():
                tokens = answers[case][index].tokens
                text = source.tokenizer.decode(tokens, skip_special_tokens=True)
                row = {"index": index, "mode": mode, "prompt": prompt.text, "token_ids": tokens, "text": text}
                lines.append(json.dumps(row) + "\n")
        return "".join(lines)


def _reusable(out: Path, identity: dict[str, Any]) -> dict[str, Any] | None:
    earlier = FILES.read(out)
    if earlier is None or not earlier.get("settings", {}).items() >= identity.items():
        return None
    return None if earlier["speculator_lost"] or earlier["compile_failed"] else earlier


def _interleave(by_rank: Sequence[list[Answer]]) -> list[Answer]:
    """Undoes the dealing of prompts to ranks."""
    ranks, total = len(by_rank), sum(map(len, by_rank))
    return [by_rank[index % ranks][index // ranks] for index in range(total)]
