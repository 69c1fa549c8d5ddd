"""The memory and disk that each stage takes, in bytes, worked out from shapes."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from foredraft.data.answers.local import SLOTS_PER_ROW
from foredraft.data.settings import DataSettings
from foredraft.data.states import STORED_DTYPE
from foredraft.inference.planner.shapes import measured_shape
from foredraft.inference.replay import BATCH_SIZE
from foredraft.inference.settings import DecodeSettings
from foredraft.models.block_drafter import BlockDrafter
from foredraft.models.common.hardware import DTYPES
from foredraft.models.drafter import TrainableDrafter, drafter_class
from foredraft.models.layers import Sizes
from foredraft.models.settings import DrafterSettings, TargetSettings
from foredraft.models.targets.sharding import MAX_WEIGHTS_FRACTION, usable_devices
from foredraft.train.dry_run.assumptions import Machines, Texts, Weightless
from foredraft.train.features import BATCH_BYTES
from foredraft.train.objective.chain_attention import KEPT_PASSES
from foredraft.train.objective.depth_weights import make_objective, unroll_depths
from foredraft.train.objective.loss import CHUNK_LOGITS, LARGE_CHUNK_LOGITS
from foredraft.train.objective.unroll import THINNED_DEPTH
from foredraft.train.optim.optimizers import make_optimizers
from foredraft.train.settings import ObjectiveSettings, TrainSettings
from foredraft.train.tap_server import TapServer

LOG_BYTES_A_STEP = 250
# Measured: what malloc holds on to, and oneDNN's kernels for all shapes. They stay until the process ends.
CPU_SLACK = {"data": 0.65e9, "train": 1.1e9}
HEAP_GAPS = 1.14  # measured: states that are kept lie among a pass's short-lived tensors, which leave gaps
RARE_LABELS = 0.1  # the share of labels that are not among the frequent tokens


class Part(NamedTuple):
    name: str
    first: float = 0  # on a rank's first device
    others: float = 0  # on each of its further devices, if the target is split
    host: float = 0  # for all ranks of a machine


def pass_bytes(
    drafter: TrainableDrafter, objective: ObjectiveSettings, size: int, tokens: float, anchors: float, cpu: bool
) -> float:
    """The peak of one pass if no chain dies, beside weights and gradients. `size` is the dtype's, and K must be set."""
    hidden = drafter.source.sizes.hidden
    taps = len(drafter.taps) * hidden
    read = size * (2 * taps + hidden) + 4 * (taps + 2 * drafter.state_width())
    columns = min(len(drafter.vocabulary), (objective.vocabulary or math.inf) + anchors * RARE_LABELS)
    chunk = min(CHUNK_LOGITS["cpu"] if cpu else LARGE_CHUNK_LOGITS, anchors * columns)
    # The teacher's probabilities and the head are in the dtype. A chunk's softmax and the head's gradient are not.
    loss = size * (anchors * columns + columns * hidden) + 4 * (3 * chunk + columns * hidden)
    casts = size * _trainable_parameters(drafter)
    return _row_bytes(drafter, objective, size, tokens, anchors) + tokens * read + loss + casts


def _row_bytes(
    drafter: TrainableDrafter, objective: ObjectiveSettings, size: int, tokens: float, anchors: float
) -> float:
    """What the drafted rows keep for the backward pass. States and the inputs of norms are in float32."""
    sizes, k, stride = drafter.stack.sizes, objective.k or 0, objective.chain_stride
    block = 8 * sizes.hidden + size * (3 * sizes.hidden + 3 * sizes.mlp + 4 * sizes.heads * sizes.head_dim)
    state = (4 + size) * sizes.hidden  # all that a row keeps if the backward pass runs it again
    row = len(drafter.stack.blocks) * block + state
    if isinstance(drafter, BlockDrafter):  # one part at a time, of no more rows than the batch has tokens
        width = drafter.settings.block_size
        rows = 2 * width + k + 1 if objective.name == "ssd" else width
        return min(anchors * rows / stride, tokens) * row
    depths = unroll_depths(make_objective(objective, k))
    passes = min(depths, THINNED_DEPTH) + max(depths - THINNED_DEPTH, 0) / stride
    return anchors * (passes * state + min(passes, KEPT_PASSES) * row)


def _trainable_parameters(drafter: TrainableDrafter) -> int:
    return sum(parameter.numel() for parameter in drafter.parameters() if parameter.requires_grad)


def _cache_bytes(sizes: Sizes, layers: float, tokens: float, size: int) -> float:
    return layers * tokens * 2 * sizes.kv_heads * sizes.head_dim * size


@dataclass
class Footprint:
    source: Weightless
    target: TargetSettings
    architecture: DrafterSettings
    settings: TrainSettings
    machines: Machines
    texts: Texts
    max_stored_states: float = 0  # on disk, for the states that the data stage keeps

    def __post_init__(self) -> None:
        source, self.size = self.source, DTYPES[self.settings.dtype].itemsize
        self.shape = measured_shape(source)
        columns = min(self.architecture.vocabulary or source.sizes.vocabulary, source.sizes.vocabulary)
        with torch.device("meta"):
            self.drafter = drafter_class(self.architecture.kind)(self.architecture, source, torch.arange(columns))
        self.drafter.head.weight.requires_grad &= self.settings.head
        self.trainable = 4 * _trainable_parameters(self.drafter)
        self.stored = sum(tensor.nbytes for tensor in self.drafter.stored().values())
        # Muon keeps one moment of a matrix, and AdamW two.
        _, *muon = make_optimizers(self.drafter, self.settings)
        under_muon = sum(matrix.nbytes for optimizer in muon for matrix in optimizer.param_groups[0]["params"])
        self.moments = 2 * self.trainable - under_muon
        self.joint = 4 * source.parameters if self.settings.joint else 0
        self.ranks = self.machines.number * self.machines.ranks
        self.libraries = Part("Python and libraries", host=self.machines.ranks * psutil.Process().memory_info().rss)
        tapped = len({*self.drafter.taps, source.layers + 1})
        values = self.texts.number * self.texts.length * tapped * source.sizes.hidden
        self.stored_states = min(values * STORED_DTYPE.itemsize, self.max_stored_states)
        self.states = (values - self.stored_states / STORED_DTYPE.itemsize) * self.size  # those that training computes

    def data(self, data: DataSettings) -> Iterator[Part]:
        yield self.libraries
        if data.local:
            yield Part("Allocator and kernels", 0 if self.machines.devices else CPU_SLACK["data"])
            length = self.texts.prompt + data.new_tokens
            rows = max(1, min(data.batch_size, self.texts.number, data.batch_size * SLOTS_PER_ROW // length))
            shard = min(1, data.batch_size / self.texts.number) * self.stored_states
            yield Part("Target's states, one shard", host=self.machines.ranks * 2 * shard)
            yield from self._target(data.dtype, rows, rows * length, rows)

    def train(self, objective: ObjectiveSettings, after_data: bool) -> Iterator[Part]:
        """`after_data` says whether the same process first has the target write the answers."""
        settings, texts, sizes, size = self.settings, self.texts, self.source.sizes, self.size
        cpu, tokens = not self.machines.devices, max(settings.batch_tokens, texts.length)
        yield self.libraries
        yield Part("Allocator and kernels", (CPU_SLACK["train"] + CPU_SLACK["data"] * after_data) * cpu)
        if settings.joint:
            objective = replace(objective, vocabulary=None)
            layer = 4 * sizes.hidden * self.source.layers + 8 * size * sizes.mlp
            yield Part("Target's activations", tokens * layer + 2 * size * sizes.vocabulary * sizes.hidden)
            yield Part("Target while it loads", host=0 if cpu else self.machines.ranks * self.joint)
        else:
            if settings.server.url is None:
                together = min(tokens, BATCH_BYTES / max(self.shape.kv_per_token * size, 1))
                read = texts.length if cpu else max(texts.length, together)
                yield from self._target(settings.dtype, read / texts.length, read, 0)
            else:
                ahead = (TapServer.ahead + 1) * tokens * (len(self.drafter.taps) + 1) * sizes.hidden * size
                yield Part("Target's states, asked ahead", host=self.machines.ranks * ahead)
            revisits = settings.epochs > 1 if settings.steps is None else settings.steps > self._steps_an_epoch()
            kept = min(settings.memory_gb * 1e9, self.states) * revisits * (HEAP_GAPS if cpu else 1)
            yield Part("Target's states, kept", host=self.machines.ranks * kept)
        yield Part("Drafter's frozen tensors", self.stored - self.trainable + self._borrowed(size))
        yield from self._trainable()
        anchors = tokens * texts.answer / texts.length
        yield Part("One pass", pass_bytes(self.drafter, objective, size, tokens, anchors, cpu))
        held_out = min(settings.validation_prompts, texts.number / 10)
        cache = _cache_bytes(self.drafter.stack.sizes, len(self.drafter.stack.blocks), BATCH_SIZE * texts.length, size)
        yield Part("Validation", cache, host=held_out * texts.length * len(self.drafter.taps) * sizes.hidden * size)
        yield Part("Saving", host=0 if cpu and settings.strategy == "ddp" else self._state())

    def evaluate(self, decode: DecodeSettings, batch: int) -> Iterator[Part]:
        size, tokens = DTYPES[decode.dtype].itemsize, batch * (self.texts.prompt + decode.max_new_tokens)
        yield self.libraries._replace(host=2 * self.libraries.host)  # ssd's speculator is a process
        rows = batch * (decode.size + 1 if decode.k != "auto" else 8)
        yield from self._target(decode.dtype, batch, tokens, rows, speculator=decode.service is None)
        yield Part("Drafter, for sd and for ssd", 2 * (self.stored * size / 4 + self._borrowed(size, teacher=False)))
        yield Part("Drafter while it loads", host=self.machines.ranks * 2 * self.stored)

    def disk(self, stages: list[str]) -> Iterator[tuple[str, float]]:
        if not Path(self.source.name).is_dir():
            yield "Target, in the hub's cache", self.source.weight_bytes(self.source.stored_dtype)
        yield "Answers", self.texts.number * (4 * self.texts.length + 32)
        if self.stored_states:
            yield "Target's states, for training", self.stored_states
        if "train" in stages:
            steps = self.settings.steps or self.settings.epochs * self._steps_an_epoch()
            yield "Training state, twice during a save, and log", 2 * self._state() + steps * LOG_BYTES_A_STEP
            yield "Drafter", self.stored
            if self.joint:
                yield "New target", self.joint
            elif self.settings.cache:
                yield "train.cache", self.states
        if "evaluate" in stages:
            yield "Export", self.stored

    def _target(
        self, dtype: str, requests: float, cached_tokens: float, logit_rows: float, speculator: bool = False
    ) -> Iterator[Part]:
        """Under tensor parallelism the weights are divided evenly, and the cache by its KV heads."""
        shape, sizes, size = self.shape, self.source.sizes, DTYPES[dtype].itemsize
        weights = self.source.weight_bytes(DTYPES[dtype])
        devices = self._devices(weights, speculator)
        yield self._on_each("Target's weights", devices, weights / len(devices))
        cache = cached_tokens * shape.kv_per_token * size / min(len(devices), shape.kv_heads)
        yield self._on_each("Target's cache", devices, cache + 4 * requests * shape.state)
        work = min(cached_tokens, 2048) * 4 * (shape.mlp * shape.active / len(devices) + 2 * sizes.hidden) * size
        activations = self._on_each("Target's activations", devices, work)
        yield activations._replace(first=activations.first + logit_rows * sizes.vocabulary * 16)

    def _devices(self, weights: int, speculator: bool) -> list[str]:
        """Those over which the first rank splits its target. Its own is number 0."""
        machines = self.machines
        if self.target.devices:
            return self.target.devices[:: machines.ranks]
        if not machines.devices or weights <= MAX_WEIGHTS_FRACTION * machines.device_bytes:
            return [":0"]
        own = [f":{index}" for index in range(machines.devices // machines.ranks)]
        taken = own[1] if speculator and len(own) > 1 else None
        return usable_devices(self.source, weights, own, taken, machines.device_bytes)

    def _on_each(self, name: str, devices: list[str], size: float) -> Part:
        """A device that is named twice holds twice as much."""
        held = Counter(device if device == "cpu" else device.partition(":")[2] or "0" for device in devices)
        first, host = held.pop("0", 0), held.pop("cpu", 0)
        return Part(name, first * size, max(held.values(), default=0) * size, self.machines.ranks * host * size)

    def _trainable(self) -> Iterator[Part]:
        ranks = self.ranks
        strategy = self.settings.strategy if ranks > 1 else None
        weights, moments = self.trainable + self.joint, self.moments + 2 * self.joint
        gathered = self.trainable + self.joint / self.source.layers * 2
        by_strategy = {
            None: (weights, weights, moments),
            "ddp": (weights, 2 * weights, moments),  # with its buckets
            "zero1": (weights, weights + weights / ranks, (moments + weights) / ranks),
            "zero2": (weights, gathered + weights / ranks, (moments + weights) / ranks),
            "fsdp": (gathered + weights / ranks, gathered + weights / ranks, moments / ranks),
        }
        return map(Part, ("Weights that learn", "Gradients", "Optimiser"), by_strategy[strategy])

    def _borrowed(self, size: int, teacher: bool = True) -> float:
        """On a CPU, the target's embedding stays in its file."""
        drafter = self.drafter
        heads = teacher + ("head.weight" in drafter.borrowed)
        embedding = drafter.embedding.weight.numel() if self.machines.devices else 0
        return size * (heads * drafter.head.weight.numel() + embedding)

    def _state(self) -> float:
        return self.stored + self.moments + 3 * self.joint

    def _steps_an_epoch(self) -> int:
        samples = max(1, self.settings.batch_tokens // self.texts.length) * self.settings.accumulation * self.ranks
        return math.ceil(self.texts.number / samples)
