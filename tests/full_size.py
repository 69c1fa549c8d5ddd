"""For `check_device.py`: random models at Llama-3.1-8B's sizes, held to their plain forms, and timed."""

from dataclasses import replace
from functools import partial
from statistics import median
from time import perf_counter

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from foredraft.inference.engine import Engine
from foredraft.inference.evaluation.timeline import handoff
from foredraft.inference.messages import Draft, Request, Verdict, node_depths, tree_masks
from foredraft.inference.runtime.loading import load_drafter, load_verifier
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.runner import make_runner
from foredraft.inference.speculator.runners.block import Spine
from foredraft.inference.speedups.apply import has_compiled_layers
from foredraft.models.common.hardware import synchronize
from foredraft.models.drafter import Profile, drafter_class, drafter_settings
from foredraft.models.formats.checkpoint import open_checkpoint, save_drafter
from foredraft.models.settings import TargetSettings
from foredraft.models.source import Source

LLAMA_8B = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TOY = {"vocab_size": 512, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 8, "num_attention_heads": 2}
DRAFTERS = {"eagle3": {}, "dspark": {"mask_token": 2}}
TREE = [0, 0, 1, 1, 3]
LOUD = 2  # tokens
AR, SD = DecodeSettings("ar", 5, copy=False), DecodeSettings("sd", 5, copy=False)
SSD = replace(SD, mode="ssd", fallback="redraft", timeout=120)


def write_models(folder, device, toy):
    """All heads favour two tokens, so that even random drafters are accepted and have hits."""
    config = LlamaConfig(**TOY if toy else LLAMA_8B, max_position_embeddings=16384)
    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    head = model.lm_head.weight.data
    head[0] *= 1000
    head[1] = -head[0]
    model.save_pretrained(folder / "target")
    source, vocabulary = Source(str(folder / "target")), torch.arange(min(32000, config.vocab_size))
    for kind, settings in DRAFTERS.items():
        drafter = drafter_class(kind)(drafter_settings(kind, **settings), source, vocabulary)
        drafter.profile = Profile(acceptance=0.7, miss=0.6, power=0.7, lookup_acceptance=0.2)
        save_drafter(drafter, folder / kind, {}, {})


def is_toy(source):
    return source.sizes.hidden == TOY["hidden_size"]


def random_tokens(seed, *shape):
    return torch.randint(500, shape, generator=torch.Generator().manual_seed(seed))


def target_passes(target, requests, length):
    """Three trees after a prompt: a graph's eager pass, its capture and a replay."""
    device, taps, tree = target.device, (2, 4), Draft([0] * len(TREE), TREE)
    target.reserve(requests, length + 16)
    outputs = [*target.prefill(random_tokens(0, requests, length).to(device), taps, 0, 0)]
    for step in range(3):
        tokens = random_tokens(step + 1, requests, len(TREE) + 1).to(device)
        positions = (length + step + torch.tensor([node_depths(tree)] * requests)).to(device)
        masks = tree_masks([tree] * requests, device)
        logits, tapped = target.score(tokens, positions, masks, [length + step] * requests, taps)
        outputs += [logits[..., LOUD:], tapped]
    return outputs


def drafter_passes(runner, requests, length):
    """A prompt and three rounds, each with its glue and a branch after every node."""
    width = len(runner.drafter.taps) * runner.drafter.source.sizes.hidden
    runner.cache.reserve(requests, length + 128)
    nodes = torch.arange(len(TREE) + 1, device=runner.device).expand(requests, -1)
    outputs = []
    for step in range(4):
        tokens = random_tokens(step, requests, 1 if step else length).tolist()
        taps = torch.randn(requests, 1 if step else length - 1, width, generator=torch.Generator().manual_seed(step))
        verdicts = [Verdict(row, 0, 0, tokens[row], taps[row]) for row in range(requests)]
        drafts = [Draft(row, TREE) for row in random_tokens(step, requests, len(TREE)).tolist()]
        glue = runner.repair(verdicts, [length + step] * requests, SSD).glue(drafts, [None] * requests)
        outputs.append((glue.next_tokens() if isinstance(glue, Spine) else glue).logits[..., LOUD:])
        outputs.append(glue.fork(nodes, nodes + step).logits[..., LOUD:])
    return outputs


@torch.inference_mode()
def comparisons(folder, model, device):
    """Name, the allowed difference, and the difference. One request reaches the Triton kernel, and twenty do not."""
    source = Source(str(folder / "target"))

    def load(compile):
        if model == "target":
            target = load_verifier(source, "auto", device, compile, [str(device)]).target
            return target.model, target.cache, partial(target_passes, target)
        runner = make_runner(load_drafter(open_checkpoint(str(folder / model), None), "auto", device, compile))
        return runner.drafter, runner.cache, partial(drafter_passes, runner)

    def run(cache, passes, graphs):
        cache.graphs = graphs
        return [output.float() for shape in ((1, 300), (20, 24)) for output in passes(*shape)]

    expected = run(*load(compile=False)[1:], graphs=None)
    module, cache, passes = load(compile=True)
    graphs = cache.graphs
    eager = run(cache, passes, None)
    if not is_toy(source) and not has_compiled_layers(module):
        raise RuntimeError("compiling failed")
    yield f"{model}: compiled beside plain", 0.1, difference(expected, eager) if has_compiled_layers(module) else None
    replayed = graphs and run(cache, passes, graphs)
    if graphs and not graphs.captures:
        raise RuntimeError("no graph was captured")
    yield f"{model}: graphs beside eager", 0.02, graphs and difference(eager, replayed)


def difference(expected, found):
    errors = [(ours - plain).norm() / plain.norm() for plain, ours in zip(expected, found, strict=True)]
    return float(torch.stack(errors).max())


class Clock:
    """Times an engine on prompts of random tokens."""

    def __init__(self, engine):
        self.engine, self.toy = engine, is_toy(engine.source)
        self.caches = engine.verifier.target.cache, engine.speculators.inline.runner.cache
        self.late_captures = 0
        self.trace = []

    def captures(self):
        return sum(cache.graphs.captures for cache in self.caches if cache.graphs)

    def round_ms(self, settings, length=64):
        length, new_tokens = (min(length, 32), 12) if self.toy else (length, 128)
        requests = [Request(prompt, new_tokens) for prompt in random_tokens(0, settings.batch_size, length).tolist()]
        self.engine.warm_up(requests, settings)
        before, self.trace = self.captures(), []
        ticks = [perf_counter() for answer in self.engine.run(requests, settings, self.trace) if answer.index == 0]
        self.late_captures += self.captures() - before
        if self.engine.speculator_lost:
            raise RuntimeError("ssd lost its speculator")
        return 1000 * median(torch.tensor(ticks, dtype=torch.float64).diff().tolist())

    def hit_ms(self):
        """Of the last run."""
        return 1000 * handoff(self.trace)["seconds"]


def timings(folder, device):
    """Name, figure, and the goal if there is one."""
    target = TargetSettings(device=str(device), devices=[str(device)])
    with Engine(str(folder / "eagle3"), SSD, target, ["ar", "sd", "ssd"]) as engine:
        clock, model = Clock(engine), engine.verifier.target.model
        ar, sd = clock.round_ms(AR), clock.round_ms(SD)
        read = sum(weight.nbytes for part in (model.stack, model.head) for weight in part.parameters())
        yield "ar: ms a step", ar, None
        yield "ar: share of the bandwidth of a copy", 1000 * read / ar / copy_bandwidth(device), None
        yield "sd, K=5: ms a round", sd, None
        yield "an sd round beside an ar step", sd / ar, 1.2
        yield "sd, copying: ms a round", clock.round_ms(replace(SD, copy=True)), None
        yield "sd, tree of 20: ms a round", clock.round_ms(replace(SD, width=4)), None
        yield f"ssd on {engine.placement.describe('ssd')}: ms a round", clock.round_ms(SSD), None
        yield "the verifier's wait on a hit: ms", clock.hit_ms(), 0.2
        if (worker := engine.speculators.remote.worker).maps_taps:
            worker.maps_taps = False
            yield "ssd, taps through the host: ms a round", clock.round_ms(SSD), None
            yield "that wait, taps through the host: ms", clock.hit_ms(), None
            worker.maps_taps = True
        for length in 2000, 4000, 8000:
            yield f"ar, prompt of {length}: ms a step", clock.round_ms(AR, length), None
        for batch in 8, 64:
            yield f"ar, batch {batch}: ms a step", clock.round_ms(replace(AR, batch_size=batch)), None
        yield "graphs captured while the clock ran", clock.late_captures, 0
        for cache in clock.caches:
            cache.graphs = None
        yield "ar without graphs: ms a step", clock.round_ms(AR), None
        yield "sd without graphs: ms a round", clock.round_ms(SD), None
    del engine, clock, model, cache
    with Engine(str(folder / "dspark"), SSD, target, ["sd", "ssd"]) as engine:
        clock = Clock(engine)
        yield "DSpark, sd: ms a round", clock.round_ms(SD), None
        yield "DSpark, ssd: ms a round", clock.round_ms(replace(SSD, fallback="auto")), None
    del engine, clock
    yield "transformers: ms a step", transformers_ms(folder, device), None


def transformers_ms(folder, device):
    model = AutoModelForCausalLM.from_pretrained(folder / "target", dtype=torch.bfloat16).to(device)
    tokens, steps = random_tokens(0, 1, 64).to(device), 32
    for _ in range(2):
        start = perf_counter()
        model.generate(tokens, max_new_tokens=steps, min_new_tokens=steps, do_sample=False).tolist()
    return 1000 * (perf_counter() - start) / steps


def copy_bandwidth(device):
    """Bytes read and written a second."""
    source = torch.rand(2**20 if device.type == "cpu" else 2**28, device=device)
    copy, times = torch.empty_like(source), []
    for _ in range(20):
        synchronize(device)
        start = perf_counter()
        for _ in range(10):
            copy.copy_(source)
        synchronize(device)
        times.append(perf_counter() - start)
    return 20 * source.nbytes / median(times)
