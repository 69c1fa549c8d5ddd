"""The time and peak memory of a training step on random weights, beside speculators' EAGLE-3 of 7 steps and DSpark.

    python benchmarks/training_step.py 135m|1.7b|8b [CASE ...]

The cases are those of `CASES`; some need speculators. Random weights accept nothing, so an acceptance of
0.8 is forced. `dspark-sync` and speculators' DSpark do the same work. The target's pass and the optimiser are
left out, and so is the memory of weights and inputs.
"""

import argparse
import gc
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import median
from time import perf_counter
from unittest import mock

import torch
from safetensors.torch import save_file
from torch import nn
from transformers import LlamaConfig

from foredraft.data.corpus import Sample
from foredraft.data.packing import pack
from foredraft.inference.speedups.allocator import keep_freed_memory
from foredraft.models.common.hardware import DTYPES, choose_dtype, pick_device, synchronize
from foredraft.models.drafter import drafter_class, drafter_settings
from foredraft.models.source import Source
from foredraft.train.objective.blocks import BlockTraining
from foredraft.train.objective.depth_weights import make_objective
from foredraft.train.objective.loss import Agreement, HeadLoss
from foredraft.train.objective.unroll import Unroll
from foredraft.train.settings import ObjectiveSettings

DEVICE = pick_device(None, "device")
DTYPE = DTYPES[choose_dtype("auto", DEVICE)]
ACCEPTANCE = 0.8


@dataclass(frozen=True)
class Case:
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    vocabulary: int
    samples: int
    length: int  # of a sample, a quarter of it prompt
    kind: str = "eagle3"
    objective: str = "ssd"
    k: int = 5
    scored: int = 8192  # `objective.vocabulary`


SIZES = {
    "135m": Case(576, 1536, 9, 3, 8192, samples=8, length=192),
    "1.7b": Case(2048, 8192, 32, 32, 32000, samples=4, length=384),
    "8b": Case(4096, 14336, 32, 8, 32000, samples=8, length=1024),
}
CASES: dict[str, Callable[[Case], Case]] = {
    "ssd": lambda case: case,
    "speculators": lambda case: replace(case, objective="speculators"),
    "speculators-apart": lambda case: replace(case, objective="speculators-apart"),
    "sync": lambda case: replace(case, objective="sync"),
    "dspark": lambda case: replace(case, kind="dspark"),
    "dspark-sync": lambda case: replace(case, kind="dspark", objective="sync"),
    "dspark-speculators": lambda case: replace(case, kind="dspark", objective="speculators"),
    "dspark-speculators-apart": lambda case: replace(case, kind="dspark", objective="speculators-apart"),
    "depth-x2": lambda case: replace(case, k=2 * case.k),
    "vocabulary-x2": lambda case: replace(case, vocabulary=2 * case.vocabulary),
    "one-sample": lambda case: replace(case, samples=1, length=1024),
    "length-x10": lambda case: replace(case, samples=1, length=10240),
}


def write_target(folder: Path, case: Case) -> Source:
    """Only what a drafter takes from its target."""
    sizes = {"hidden_size": case.hidden, "intermediate_size": case.mlp, "vocab_size": case.vocabulary + 128}
    sizes |= {"num_attention_heads": case.heads, "num_key_value_heads": case.kv_heads, "max_position_embeddings": 16384}
    LlamaConfig(**sizes, tie_word_embeddings=True, architectures=["LlamaForCausalLM"]).save_pretrained(folder)
    embedding = torch.randn(sizes["vocab_size"], case.hidden, dtype=torch.bfloat16, device=DEVICE).mul_(0.02).cpu()
    tensors = {"model.embed_tokens.weight": embedding, "model.norm.weight": torch.ones(case.hidden)}
    save_file(tensors, folder / "model.safetensors")
    return Source(str(folder))


def make_step(folder: Path, case: Case) -> tuple[nn.Module, Callable[[], object]]:
    torch.manual_seed(0)
    source, vocabulary = write_target(folder, case), torch.arange(case.vocabulary)
    texts = (case.vocabulary ** torch.rand(case.samples, case.length)).long().sub(1).tolist()  # by Zipf's law
    samples = [Sample(text[: case.length // 4], text[case.length // 4 :]) for text in texts]
    states = partial(torch.randn, case.length - 1, dtype=DTYPE, device=DEVICE)
    kind = drafter_class(case.kind)
    architecture = drafter_settings(case.kind, **({"mask_token": 0} if case.kind == "dspark" else {}))
    taps = kind.choose_taps(architecture, source.layers)
    features = [(states(case.hidden), states(len(taps) * case.hidden)) for _ in samples]
    if case.objective.startswith("speculators"):
        from peer_trainer import DSparkPeer, Peer

        if case.kind == "dspark":
            peer = DSparkPeer(source, vocabulary, DEVICE, architecture, taps)
        else:
            peer = Peer(source, vocabulary, DEVICE)
        return peer.model, partial(peer.backward, samples, features, apart=case.objective != "speculators")
    drafter = kind(architecture, source, vocabulary)
    drafter.embedding.to(DTYPE)
    drafter.head.requires_grad_(False)  # the default, on both sides
    head, frequent = source.head()[vocabulary].to(DTYPE), vocabulary[: case.scored]
    if case.kind == "dspark":
        model = BlockTraining(drafter, ObjectiveSettings(name=case.objective), case.k, head, frequent)
    else:
        settings = ObjectiveSettings(name=case.objective, stride=2)
        model = Unroll(drafter, make_objective(settings, case.k), head, settings.chain_stride, frequent)
    model.to(DEVICE)
    add = HeadLoss.add

    def add_and_accept(*inputs: object) -> Agreement:
        overlap = add(*inputs).overlap
        return Agreement(torch.rand_like(overlap) < ACCEPTANCE, overlap)

    @mock.patch.object(HeadLoss, "add", add_and_accept)
    def step() -> None:
        model(pack(samples, features)).loss.backward()

    return model, step


def peak_bytes(step: Callable[[], object]) -> int:
    """The most that the step's own tensors take at once, its gradients included."""
    gc.collect()
    if DEVICE.type != "cpu":
        torch.accelerator.reset_peak_memory_stats()
        held = torch.accelerator.memory_allocated()
        step()
        return torch.accelerator.max_memory_allocated() - held
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def seconds(model: nn.Module, step: Callable[[], object]) -> float:
    synchronize(DEVICE)
    start = perf_counter()
    step()
    synchronize(DEVICE)
    model.zero_grad()
    return perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--steps", type=int, default=7, help="to time; the median is given. 0 measures only memory")
    arguments = parser.parse_args()
    keep_freed_memory()
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            model, step = make_step(Path(folder), CASES[name](SIZES[arguments.size]))
            times = [seconds(model, step) for _ in range(arguments.steps)]
            print(f"{name}: {peak_bytes(step) / 1e6:.0f} MB", *[f"{median(times):.3f} s"] if times else [], flush=True)


if __name__ == "__main__":
    main()
