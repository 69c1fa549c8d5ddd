"""Do the real runtimes draft our tokens from our exports of DFlash and DSpark? As `parity.py`, with random weights.

    python benchmarks/block_parity.py --vllm VENV/bin/python --speculators VENV/bin/python

vLLM runs DSpark only on a GPU, so there it gets DFlash alone. Exits with 1 if one draft token differs.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import parity
import torch
from parity import Drafts, Job, K

LENGTH = 24
DFLASH = {"kind": "dflash", "block_size": K + 1, "mask_token": 7}
DSPARK = {"kind": "dspark", "block_size": K, "mask_token": 7, "markov_rank": 16}
# Longer than the texts: speculators counts a window from the bonus token, and vLLM and we from each row.
SLIDING = {"windows": [128, 128], "causal": [True, True]}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "DFlash": ("vllm", DFLASH),
    "DFlash, whole vocabulary, biases, a causal window": (
        "vllm",
        DFLASH | SLIDING | {"windows": [16, 16], "vocabulary": None, "attention_bias": True, "taps": [0, 3, 8]},
    ),
    "DFlash, speculators, own sizes": ("speculators", DFLASH | {"layers": 3, "mlp": 96, "kv_heads": 4}),
    "DSpark, speculators": ("speculators", DSPARK),
    "DSpark, speculators, whole vocabulary, causal": ("speculators", DSPARK | SLIDING | {"vocabulary": None}),
    "DSpark, speculators, masks predict their own place": (
        "speculators",
        DSPARK | {"block_size": K + 1, "sample_from_anchor": False, "confidence_with_markov": False},
    ),
}


@torch.no_grad()
def in_speculators(job: Job) -> Drafts:
    """It only trains, on given tokens. Given our draft, each row of the block must predict the next token of that."""
    from speculators import SpeculatorModel, SpeculatorModelConfig
    from transformers import AutoModelForCausalLM

    config = SpeculatorModelConfig.from_pretrained(job["export"])
    config.transformer_layer_config._attn_implementation = "eager"
    model = SpeculatorModel.from_pretrained(job["export"], config=config).float()
    model.save_pretrained(job["export"] + "-saved")
    target = AutoModelForCausalLM.from_pretrained(job["target"], dtype=torch.float32)

    def block(text: list[int], draft: list[int]) -> list[int]:
        tokens = torch.tensor([text + draft + [0] * config.block_size])  # it starts no block near the end
        states = target(tokens, output_hidden_states=True).hidden_states
        taps = torch.cat([states[tap] for tap in model.target_layer_ids], dim=-1)
        only_the_bonus = torch.arange(tokens.shape[1])[None] == len(text) - 1
        with mock.patch(f"{type(model).__module__}.compute_metrics", return_value=(None, None)) as loss:
            model(taps, tokens, only_the_bonus, states[-1], torch.zeros_like(tokens), max_anchors=1)
        columns = loss.call_args.args[0][0, -K:].argmax(-1)
        return (columns if model.d2t is None else columns + model.d2t[columns]).tolist()

    return [
        [
            block(answer["prompt"] + answer["tokens"][:at], draft)
            for at, draft in zip(answer["at"], answer["drafts"], strict=True)
        ]
        for answer in job["answers"]
    ]


def share_key_norms(checkpoint: str) -> None:
    """On a CPU, vLLM 0.32 norms the context's keys of every layer with the first layer's gains. So make them equal."""
    from foredraft.models.formats.checkpoint import Checkpoint, save_drafter

    drafter = Checkpoint(checkpoint).read()
    for block in drafter.stack.blocks:
        block.k_norm.weight.data = drafter.stack.blocks[0].k_norm.weight.data.clone()
    save_drafter(drafter, Path(checkpoint), {}, {})


def compare(arguments: argparse.Namespace, folder: Path) -> bool:
    torch.manual_seed(0)
    target = parity.make_target(folder / "target", "llama", {"rope_parameters": parity.LLAMA3})
    prompts = [torch.randint(128, (size,)).tolist() for size in (5, 60)]
    jobs = []
    for index, (name, (format, values)) in enumerate(CASES.items()):
        if arguments.only in name:
            checkpoint = parity.make_drafter(target, values, folder / f"drafter-{index}")
            if values["kind"] == "dflash":
                share_key_norms(checkpoint)
            jobs.append(parity.make_job(name, checkpoint, format, folder / f"export-{index}", prompts, LENGTH))
    passed = []
    if arguments.speculators:
        native, path = [job for job in jobs if job["format"] == "speculators"], folder / "speculators.json"
        path.write_text(json.dumps(native))
        subprocess.run([arguments.speculators, __file__, "--inside", path], stdout=sys.stderr, check=True)
        for job, drafts in zip(native, json.loads(path.read_text()), strict=True):
            back = [answer["drafts"] for answer in parity.in_foredraft(job["export"] + "-saved", prompts, K, LENGTH)]
            passed += [parity.judge("speculators", job, drafts), parity.judge("and back", job, back)]
    if arguments.vllm:
        dflash = [job for job in jobs if job["name"].startswith("DFlash")]
        theirs = parity.run_in("vllm", arguments.vllm, dflash, folder)
        passed += [parity.judge("vLLM", job, drafts) for job, drafts in zip(dflash, theirs, strict=True)]
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--vllm", help="the Python of an environment with vLLM")
    parser.add_argument("--speculators", help="the Python of an environment with speculators")
    parser.add_argument("--only", default="", help="run only the cases with this in their name")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if path := arguments.inside:
        path.write_text(json.dumps([in_speculators(job) for job in json.loads(path.read_text())]))
        return
    if not arguments.vllm and not arguments.speculators:
        parser.error("give --vllm, --speculators or both")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(not compare(arguments, Path(folder)))


if __name__ == "__main__":
    main()
