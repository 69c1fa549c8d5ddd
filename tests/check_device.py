"""Hold a device to the CPU: `python tests/check_device.py npu`, or `cuda`, `xpu` and so on.

Both run the same stages on a tiny random target, in processes of their own. Nothing is downloaded.
"""

import json
import subprocess
import sys
import tempfile
import traceback
from dataclasses import replace
from functools import partial
from pathlib import Path

import tiny
import torch
from tabulate import tabulate

from foredraft import stages
from foredraft.data.corpus import Corpus
from foredraft.inference import noise
from foredraft.inference.engine import Engine
from foredraft.inference.evaluation import metrics
from foredraft.inference.loop import finished
from foredraft.inference.runtime.loading import load_verifier
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.hardware import describe, first_rank, pick_device
from foredraft.models.drafter import drafter_settings
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source

RANKS = "two ranks: losses"
RUNS = {
    "eagle3": {"optimizer": "adamw"},
    "mtp": {"optimizer": "muon"},
    "medusa": {"optimizer": "muon", "dtype": "bfloat16"},
    "eagle3-bfloat16": {"optimizer": "muon", "dtype": "bfloat16"},
}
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

    def all(self):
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
        for kind in "eagle3", "medusa":
            yield f"{kind} under ar, sd and ssd: tokens", 0, partial(self.tokens, kind)
        yield "sd and ssd: tokens a round, bfloat16", 0.2, self.rounds

    def keys(self):
        return noise.keys(*(x.to(self.device) for x in (torch.tensor([0, 7, 2**31 - 1]), torch.arange(96).view(3, -1))))

    def gumbel(self):
        return noise.gumbel(self.keys(), torch.arange(0, 2**17, 2**11, device=self.device)).flatten().tolist()

    def states(self, dtype):
        verifier = load_verifier(self.source, dtype, self.device, compile=True)
        verifier.configure(DecodeSettings(), (2, 4))
        return torch.cat(verifier.features([*range(32)] * 10), dim=-1).flatten().tolist()

    def config(self, name, **train):
        config = tiny.config(self.source, self.out / name, str(self.folder / "prompts.jsonl"), **train)
        config.data.folder = str(self.out / "data")
        return replace(config, target=self.target, drafter=drafter_settings(name.split("-")[0]))

    def answers(self):
        corpus = Corpus.open(stages.data(self.config("eagle3")))
        return [token for index in range(len(corpus)) for token in corpus[index].answer]

    def losses(self, name, **train):
        stages.train(self.config(name, **{"steps": 12, "validate_every": 12} | train))
        rows = map(json.loads, (self.out / name / "train" / "log.jsonl").read_text().splitlines())
        return [row["loss"] for row in rows if "loss" in row]

    def engine(self, kind, dtype):
        """With the drafter that the CPU trained, so that a difference is decoding's own."""
        settings = DecodeSettings(
            "ssd", 5, dtype=dtype, max_new_tokens=24, batch_size=3, fallback="redraft", timeout=600
        )
        return Engine(str(self.folder / "expected" / kind / "drafter"), settings, self.target, ["ar", "sd", "ssd"])

    def tokens(self, kind):
        with self.engine(kind, "float32") as engine:
            runs = [
                replace(engine.settings, mode=m, **each) for each in DECODINGS.values() for m in ("ar", "sd", "ssd")
            ]
            return [token for run in runs for answer in _answers(engine, run) for token in answer.tokens]

    def rounds(self):
        with self.engine("eagle3", "bfloat16") as engine:
            runs = [replace(engine.settings, mode=mode) for mode in ("sd", "ssd")]
            return [metrics.tokens_per_round(_answers(engine, run)) for run in runs]


def _answers(engine, settings):
    answers = finished(engine.run(tiny.requests(6), settings))
    if settings.mode == "ssd" and not metrics.hit_rate(answers):  # a lost speculator would leave the text right
        raise RuntimeError("ssd had no hits")
    return answers


def work(folder, side, name, ranks):
    """One side's figures, into `SIDE.json`. A check that fails gives its error, and the others still run."""
    device = pick_device(None if ranks > 1 and name != "cpu" else name, "device")
    checks, found = Checks(folder, side, device), {}
    together = RANKS, 5e-3, partial(checks.losses, "eagle3-ranks", optimizer="adamw", accumulation=2 // ranks)
    for title, allowed, check in [together] if ranks > 1 else [*checks.all(), *[together] * (side == "expected")]:
        try:
            found[title] = allowed, check()
        except Exception as error:
            traceback.print_exc()
            found[title] = allowed, repr(error)[:80]
    if first_rank():
        (folder / f"{side}.json").write_text(json.dumps(found))


def run(folder, side, name, ranks=1):
    launcher = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1"]
    subprocess.run([sys.executable, *launcher * (ranks > 1), __file__, folder, side, name, str(ranks)], check=True)
    return json.loads((folder / f"{side}.json").read_text())


def compare(expected, found, allowed):
    """The difference, and the verdict."""
    if errors := [each for each in (found, expected) if isinstance(each, str)]:
        return None, f"FAILED: {errors[0]}"
    if len(found) != len(expected):
        return None, f"FAILED: {len(found)} values, not {len(expected)}"
    expected, found = torch.tensor([expected, found], dtype=torch.float64)
    difference = float((found - expected).abs().max() / expected.abs().max())
    return difference, "ok" if difference <= allowed else "FAILED"


def main(name):
    device = pick_device(name, "device")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        tiny.make_target(folder / "target", hidden_size=64, head_dim=32)
        tiny.write_prompts(folder / "prompts.jsonl", tiny.texts(64))
        expected, found = run(folder, "expected", "cpu"), run(folder, "found", name)
        if device.type == "cpu" or torch.accelerator.device_count() > 1:
            found |= run(folder, "ranks", name, ranks=2)
    rows = [
        (
            title,
            allowed,
            *(compare(values, found[title][1], allowed) if title in found else (None, "needs two devices")),
        )
        for title, (allowed, values) in expected.items()
    ]
    print(f"{describe(device)} beside the CPU, under torch {torch.__version__}")
    print(tabulate(rows, ["Check", "Allowed", "Difference", "Result"], floatfmt=".1g"))
    return any(row[-1].startswith("FAILED") for row in rows)


if __name__ == "__main__":
    match sys.argv[1:]:
        case [name]:
            sys.exit(main(name))
        case [folder, side, name, ranks]:
            work(Path(folder), side, name, int(ranks))
        case _:
            sys.exit(__doc__)
