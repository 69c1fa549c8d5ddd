"""Timed decoding in the engine: each mode, at each batch size, on the same prompts."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, NamedTuple

from foredraft.inference.auto.tuner import TunedSettings
from foredraft.inference.engine import Engine
from foredraft.inference.evaluation import metrics
from foredraft.inference.messages import Answer, Prompt, Request, Span
from foredraft.inference.settings import DecodeSettings, EvalSettings
from foredraft.models.common.hardware import running_on
from foredraft.models.common.progress import progress

TURN = 8  # prompts; not 1, because a change of mode changes the threads, and oneDNN then sets up its kernels anew


class Case(NamedTuple):
    """One way to decode the prompts."""

    mode: str
    batch_size: int
    confined: bool = False  # to the cores that ssd's verifier has


class Benchmark:
    """`main` holds the cases of the main table, by mode, and `cases` all that are timed."""

    def __init__(self, settings: EvalSettings, batch_size: int) -> None:
        self.settings, self.batch_size = settings, batch_size
        self.main = {mode: Case(mode, batch_size) for mode in settings.modes}
        sizes = dict.fromkeys([batch_size, *settings.batch_sizes])
        self.cases = [Case(mode, size) for size in sizes for mode in settings.modes]
        if settings.verifier_share:
            self.cases += [Case(mode, batch_size, confined=True) for mode in settings.modes if mode != "ssd"]

    def tune(self, engine: Engine, decode: DecodeSettings) -> dict[Case, TunedSettings]:
        """A case on fewer cores is calibrated on those, since other drafts pay there."""
        return {
            case: engine.tuner.plan(replace(decode, mode=case.mode, batch_size=case.batch_size), case.confined)
            for case in self.cases
        }

    def warm_up(self, engine: Engine, requests: list[Request], tuned: dict[Case, TunedSettings]) -> None:
        for case in sorted(self.cases, key=lambda case: -case.batch_size):
            with _on_its_cores(engine, case):
                engine.warm_up(requests, tuned[case])

    def measure(
        self, engine: Engine, requests: list[Request], tuned: dict[Case, TunedSettings], trace: list[Span]
    ) -> dict[Case, list[Answer]]:
        """At batch 1 the cases take turns, so that a machine's drift hits them all alike. `trace` gets ssd's spans."""
        chunks = [requests[start : start + TURN] for start in range(0, len(requests), TURN)]
        turns = [(case, chunk) for chunk in chunks for case in self.cases if case.batch_size == 1]
        turns += [(case, requests) for case in self.cases if case.batch_size > 1]
        answers: dict[Case, list[Answer]] = {case: [] for case in self.cases}
        with progress("evaluate", len(requests) * len(self.cases), "answer") as bar:
            for case, chunk in turns:
                done = []
                with _on_its_cores(engine, case):
                    for answer in engine.run(chunk, tuned[case], trace if case == self.main.get("ssd") else None):
                        if answer.done:
                            done.append(answer)
                            bar.update()
                answers[case] += sorted(done, key=lambda answer: answer.index)
        return answers

    def summarize(
        self, prompts: list[Prompt], answers: dict[Case, list[Answer]], tuned: dict[Case, TunedSettings]
    ) -> dict[str, Any]:
        """The measured parts of `results.json`."""
        settings, everything = self.settings, range(len(prompts))

        def by_mode(indices: Sequence[int], size: int = self.batch_size, confined: bool = False) -> dict[str, Any]:
            cases = {mode: Case(mode, size, confined and mode != "ssd") for mode in settings.modes}
            chosen = {mode: [answers[case][index] for index in indices] for mode, case in cases.items()}
            baseline = chosen.get("ar")
            return {mode: metrics.summarize(chosen[mode], tuned[cases[mode]].settings, baseline) for mode in cases}

        def subset(indices: list[int]) -> dict[str, Any]:
            return {"prompts": len(indices), "modes": by_mode(indices) if indices else {}}

        categories: dict[str, list[int]] = {}
        for index, prompt in enumerate(prompts):
            if prompt.category is not None:
                categories.setdefault(prompt.category, []).append(index)
        loop_free = [index for index in everything if not metrics.loops(answers[self.cases[0]][index].tokens)]
        sizes = sorted({self.batch_size, *settings.batch_sizes}) if settings.batch_sizes else []
        return {
            "modes": by_mode(everything),
            "categories": {name: subset(indices) for name, indices in categories.items()},
            "without_loops": subset(loop_free),
            "verifier_share": by_mode(everything, confined=True) if settings.verifier_share else {},
            "batch_sizes": [{"batch_size": size, "modes": by_mode(everything, size)} for size in sizes],
        }


def _on_its_cores(engine: Engine, case: Case) -> AbstractContextManager[None]:
    return running_on(engine.placement.verifier_cores if case.confined else None)
