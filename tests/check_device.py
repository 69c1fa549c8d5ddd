"""Check and time a device: `python tests/check_device.py cuda`, or `npu`, `xpu` and so on. Nothing is downloaded.

Tiny random models go through every stage, on the device and on the CPU. Then models at Llama-3.1-8B's sizes are held to
their plain forms and timed, which takes 20 GB of disk and 60 GB on a CUDA device. On other devices, or with --toy,
those are toys too, and nothing is compiled. Exits with 1 if a check fails, but not if a time misses its goal.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic
from unittest import mock

import full_size
import tiny
import torch
import zoo
from tabulate import tabulate

from foredraft import stages
from foredraft.data.corpus import Corpus
from foredraft.inference import noise
from foredraft.inference.engine import Engine
from foredraft.inference.evaluation import metrics
from foredraft.inference.loop import finished
from foredraft.inference.runtime.kv_cache import causal_rows
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.hardware import cores, describe, first_rank, pick_device
from foredraft.models.drafter import drafter_settings
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source
from foredraft.train.objective.prefix_attention import FlexPrefix

RANKS = "two ranks: losses"
RUNS = {
    "eagle3": {"optimizer": "adamw"},
    "mtp": {"optimizer": "muon"},
    "medusa": {"optimizer": "muon", "dtype": "bfloat16"},
    "eagle3-bfloat16": {"optimizer": "muon", "dtype": "bfloat16"},
    "dspark-bfloat16": {"optimizer": "muon", "dtype": "bfloat16"},
}
DRAFTERS = {"dspark": {"block_size": 6, "markov_rank": 8}}
DECODED = "eagle3", "medusa", "dspark-bfloat16"
# Every token takes all experts, since rounding would change a choice among them.
FAMILIES = {"gemma3_text": {}, "gpt_oss": {"num_experts_per_tok": 4}, "qwen3_5_text": {}}
DECODINGS = {
    "chains": {},
    "trees": {"k": 3, "width": 2},
    "shared noise": {"temperature": 0.8, "top_p": 0.9},
    "rejection sampling": {"temperature": 0.8, "top_k": 8, "sampler": "rejection"},
}


class Checks:
    """Each gives a list of numbers. `folder` holds the target and prompts, and a folder for each side."""

    def __init__(self, folder, side, device):
        self.folder, self.out, self.device = folder, folder / side, device
        self.source = Source(str(folder / "target"))
        self.target = TargetSettings(name=self.source.name, device=str(device))
        self.decoded = {}

    def training(self):
        """Name, the difference allowed as a share of the CPU's largest value, and the check."""
        yield "noise: integer hash", 0, lambda: self.keys().flatten().tolist()
        yield "noise: Gumbel", 1e-4, self.gumbel
        yield "target: states, float32", 1e-3, partial(self.states, "float32")
        yield "target: states, bfloat16", 0.1, partial(self.states, "bfloat16")
        yield "data: tokens", 0, self.answers
        for name, run in RUNS.items():
            # Muon's orthogonalising magnifies small differences.
            allowed = 0.05 if run["optimizer"] == "muon" else 5e-3
            yield f"train {name}, {run['optimizer']}: losses", allowed, partial(self.losses, name, **run)

    def decoding(self):
        """Needs the CPU's drafters."""
        for kind in DECODED:
            name = kind.split("-")[0]
            yield f"{name} under ar, sd and ssd: tokens", 0, partial(self.tokens, kind)
            yield f"{name} under sd and ssd: tokens a round", 0.03, partial(self.same_rounds, kind)
        yield "sd and ssd: tokens a round, bfloat16", 0.2, self.rounds
        for family in FAMILIES:
            yield f"{family} on transformers: states, bfloat16", 0.1, partial(self.family_states, family)

    def ranks(self, count):
        yield RANKS, 5e-3, partial(self.losses, "eagle3-ranks", optimizer="adamw", accumulation=2 // count)

    def keys(self):
        return noise.keys(*(x.to(self.device) for x in (torch.tensor([0, 7, 2**31 - 1]), torch.arange(96).view(3, -1))))

    def gumbel(self):
        return noise.gumbel(self.keys(), torch.arange(0, 2**17, 2**11, device=self.device)).flatten().tolist()

    def states(self, dtype):
        verifier = load_verifier(self.source, dtype, self.device, compile=True)
        verifier.configure(DecodeSettings(), (2, 4))
        return torch.cat(verifier.features([*range(32)] * 10), dim=-1).flatten().tolist()

    def family_states(self, family):
        """Of a prompt, and of a draft after it. A slower path would hide a fault in the batched one."""
        target = load_verifier(Source(str(self.folder / family)), "bfloat16", self.device, compile=False).target
        if target.path != "transformers":
            raise RuntimeError(f"it runs on {target.path}")
        tokens = torch.arange(32, device=self.device).view(2, 16)
        with torch.inference_mode():
            target.reserve(2, 16)
            _, prompt = target.prefill(tokens[:, :12], (1, 3), 0, 0)
            _, draft = target.score(tokens[:, 12:], *causal_rows(tokens.new_full((2,), 12), 4), [12, 12], (1, 3))
        return torch.cat([prompt, draft], dim=1).flatten().tolist()

    def config(self, name, **train):
        config = tiny.config(self.source, self.out / name, str(self.folder / "prompts.jsonl"), **train)
        config.data.folder = str(self.out / "data")
        kind = name.split("-")[0]
        return replace(config, target=self.target, drafter=drafter_settings(kind, **DRAFTERS.get(kind, {})))

    def answers(self):
        corpus = Corpus.open(stages.data(self.config("eagle3")))
        return [token for index in range(len(corpus)) for token in corpus[index].answer]

    def losses(self, name, **train):
        with mock.patch.object(FlexPrefix, "__init__", autospec=True, side_effect=FlexPrefix.__init__) as flex:
            stages.train(self.config(name, **{"steps": 12, "validate_every": 12} | train))
        if self.device.type == "cuda" and name.endswith("bfloat16") and not flex.called:
            raise RuntimeError("FlexAttention was not reached")
        rows = map(json.loads, (self.out / name / "train" / "log.jsonl").read_text().splitlines())
        return [row["loss"] for row in rows if "loss" in row]

    def engine(self, kind, dtype):
        """With the drafter that the CPU trained, so that a difference is decoding's own. Both sides share a device."""
        settings = DecodeSettings(
            "ssd", 5, dtype=dtype, max_new_tokens=24, batch_size=3, fallback="redraft", timeout=600
        )
        settings.speculator_device = str(self.device)
        return Engine(str(self.folder / "expected" / kind / "drafter"), settings, self.target, ["ar", "sd", "ssd"])

    def tokens(self, kind):
        with self.engine(kind, "float32") as engine:
            runs = [
                replace(engine.settings, mode=m, **each) for each in DECODINGS.values() for m in ("ar", "sd", "ssd")
            ]
            self.decoded[kind] = [_answers(engine, run) for run in runs]
            if self.device.type == "cuda" and not engine.speculators.remote.worker.maps_taps:
                raise RuntimeError("taps passed through the host")
        return [token for answers in self.decoded[kind] for answer in answers for token in answer.tokens]

    def same_rounds(self, kind):
        """A stale graph or a late tap in the drafter would leave the tokens right."""
        return [metrics.tokens_per_round(answers) for answers in self.decoded[kind] if answers[0].rounds]

    def rounds(self):
        with self.engine("eagle3", "bfloat16") as engine:
            runs = [replace(engine.settings, mode=mode) for mode in ("sd", "ssd")]
            return [metrics.tokens_per_round(_answers(engine, run)) for run in runs]


def _answers(engine, settings):
    answers = finished(engine.run(tiny.requests(6), settings))
    if settings.mode == "ssd" and not metrics.hit_rate(answers):  # a lost speculator would leave the text right
        raise RuntimeError("ssd had no hits")
    return answers


def beside_cpu(folder, side, device):
    """A check that fails gives its error, and the others still run."""
    checks = Checks(folder, side, device)
    chosen = {
        "expected": [*checks.training(), *checks.ranks(1), *checks.decoding()],
        "training": checks.training(),
        "decoding": checks.decoding(),
        "ranks": checks.ranks(2),
    }
    for title, allowed, check in chosen[side]:
        try:
            yield title, allowed, check()
        except Exception as error:
            traceback.print_exc()
            yield title, allowed, repr(error)[:80]


def work(folder, part, name, toy):
    """One process's rows, into `PART.json`."""
    device, models, rows = pick_device(name, "device"), folder / "full size", []
    try:
        if part == "writing":
            full_size.write_models(models, device, toy or device.type != "cuda")
        elif part == "timing":
            rows.extend(full_size.timings(models, device))
        elif part in ("target", *full_size.DRAFTERS):
            rows.extend(full_size.comparisons(models, part, device))
        else:
            rows.extend(beside_cpu(folder, part, device))
    finally:
        if first_rank():
            (folder / f"{part}.json").write_text(json.dumps(rows))


class Parts:
    """Each runs in a process of its own, and all but the timing side by side: compiling takes minutes on few cores."""

    def __init__(self, folder, name, toy):
        self.folder, self.name, self.toy = folder, name, toy
        self.failed = []

    def run(self, part):
        name = {"expected": "cpu", "ranks": self.name.partition(":")[0]}.get(part, self.name)
        launcher = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master_addr=127.0.0.1"] * (part == "ranks")
        arguments = [name, "--part", part, "--folder", self.folder, *["--toy"] * self.toy]
        threads = {} if part in ("writing", "timing") else {"OMP_NUM_THREADS": str(max(len(cores()) // 8, 1))}
        if subprocess.run([sys.executable, *launcher, __file__, *arguments], env=threads | os.environ).returncode:
            self.failed.append(part)
        file = self.folder / f"{part}.json"
        return json.loads(file.read_text()) if file.exists() else []

    def tiny_rows(self, pool, two_ranks):
        others = pool.map(self.run, ["training", *["ranks"] * two_ranks])
        expected = self.run("expected")
        found = {title: values for rows in [self.run("decoding"), *others] for title, _, values in rows}
        for title, allowed, values in expected:
            yield title, allowed, *(compare(values, found[title], allowed) if title in found else (None, "not run"))

    def full_size_rows(self, pool):
        self.run("writing")
        rows = [row for part in pool.map(self.run, ["target", *full_size.DRAFTERS]) for row in part]
        return [(title, allowed, difference, verdict(difference, allowed)) for title, allowed, difference in rows]


def compare(expected, found, allowed):
    """The difference, and the verdict."""
    if errors := [each for each in (found, expected) if isinstance(each, str)]:
        return None, f"FAILED: {errors[0]}"
    if len(found) != len(expected):
        return None, f"FAILED: {len(found)} values, not {len(expected)}"
    expected, found = torch.tensor([expected, found], dtype=torch.float64)
    difference = float((found - expected).abs().max() / expected.abs().max())
    return difference, verdict(difference, allowed)


def verdict(difference, allowed):
    if difference is None:
        return "not run"
    return "ok" if difference <= allowed else "FAILED"


def main(name, toy):
    device, start = pick_device(name, "device"), monotonic()
    with tempfile.TemporaryDirectory() as temporary, ThreadPoolExecutor(8) as pool:
        folder = Path(temporary)
        parts = Parts(folder, name, toy)
        large = pool.submit(parts.full_size_rows, pool)
        tiny.make_target(folder / "target", hidden_size=64, head_dim=64)  # FlexAttention takes no narrower heads
        tiny.write_prompts(folder / "prompts.jsonl", tiny.texts(64))
        for family, changes in FAMILIES.items():
            zoo.make(folder / family, family, **changes)
        two_ranks = device.type == "cpu" or torch.accelerator.device_count() > 1
        rows = [*parts.tiny_rows(pool, two_ranks), *large.result()]
        checks = tabulate(rows, ["Check", "Allowed", "Difference", "Result"], floatfmt=".1g")
        print(f"{describe(device)}, under torch {torch.__version__}\n{checks}", flush=True)
        print(tabulate(parts.run("timing"), ["Measure", "Figure", "Goal"], floatfmt=".3g"))
    print(*(f"FAILED: the part `{part}`, whose error is above\n" for part in parts.failed), sep="", end="")
    print(f"That took {monotonic() - start:.0f} s")
    return bool(parts.failed) or any(row[-1].startswith("FAILED") for row in rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device")
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.part:
        work(given.folder, given.part, given.device, given.toy)
    else:
        sys.exit(main(given.device, given.toy))
