"""How the ranks share a model, its gradients and its optimisers. All give what one process gives."""

import copy
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from itertools import chain
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedDataParallelKwargs, DistributedType, PartialState
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import Optimizer

from foredraft.models.common.ranks import Ranks
from foredraft.models.drafter import TrainableDrafter
from foredraft.models.errors import ForedraftError, require
from foredraft.train.optim.sharded import gathered, sharded_like
from foredraft.train.settings import TrainSettings

LAUNCHER_ENGINES = {"FSDP": ("fsdp",), "DEEPSPEED": ("zero1", "zero2"), "MEGATRON_LM": ()}
MOMENTS = ("exp_avg", "exp_avg_sq")


def check_strategy(settings: TrainSettings) -> None:
    for engine, strategies in LAUNCHER_ENGINES.items():
        if os.environ.get(f"ACCELERATE_USE_{engine}", "").lower() == "true":
            if not strategies:
                raise ForedraftError(f"accelerate is set to use {engine}, which no train.strategy does: turn it off")
            rule = f"{' or '.join(strategies)}, because accelerate is set to use {engine}"
            require(settings.strategy in strategies, "train.strategy", settings.strategy, rule)
    for key, package, needed in ("wandb", "wandb", settings.wandb), ("strategy", "deepspeed", settings.zero):
        if needed and find_spec(package) is None:
            raise ForedraftError(f"train.{key}={getattr(settings, key)} needs the package {package}: install it")


@contextmanager
def open_strategy(settings: TrainSettings, ranks: Ranks) -> Iterator["Replicated"]:
    """accelerate keeps its choices in the environment and in globals, and transformers reads them too.

    Those of a launcher's config must not reach a run, nor a run's the next job of a sweep.
    """
    name = settings.strategy if ranks.launched else "ddp"
    launcher_variables = _reset_accelerate()
    try:
        yield {"ddp": Replicated, "fsdp": Fsdp, "zero1": Zero, "zero2": Zero}[name](settings, ranks)
    finally:
        _reset_accelerate()
        os.environ.update(launcher_variables)


def _reset_accelerate() -> dict[str, str]:
    """Returns the variables that were set."""
    AcceleratorState._reset_state(reset_partial_state=True)
    return {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("ACCELERATE_")}


class Replicated:
    """One process, or DDP: each rank holds everything."""

    def __init__(self, settings: TrainSettings, ranks: Ranks) -> None:
        self.settings, self.ranks = settings, ranks
        self.accelerator = Accelerator(log_with="wandb" if settings.wandb else None, **self._accelerator_options())

    def _accelerator_options(self) -> dict[str, Any]:
        constant_buffers = DistributedDataParallelKwargs(broadcast_buffers=False)
        return {"cpu": self.ranks.device.type == "cpu", "kwargs_handlers": [constant_buffers]}

    def prepare(self, model: nn.Module, make_optimizers: Callable[[], list[Optimizer]]) -> None:
        """`model` has a `drafter`, and returns sums over a batch as a named tuple with a `loss`."""
        self.model = self._wrap(_AllParametersUsed(model) if self.ranks.launched else model)
        self.optimizers = make_optimizers()
        # Each parameter with its optimiser, by its key in a stored state.
        self.slots = {
            f"{number}/{index}": (optimizer, parameter)
            for number, optimizer in enumerate(self.optimizers)
            for index, parameter in enumerate(chain.from_iterable(group["params"] for group in optimizer.param_groups))
        }

    def _wrap(self, model: Any) -> Any:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about broadcast_buffers
            return self.accelerator.prepare_model(model.to(self.ranks.device), device_placement=False)

    def accumulate(self, batch: Any, scale: float, last: bool) -> Any:
        """Add the gradient of `scale` times the loss. After a step's `last` pass, ranks hold the mean of theirs."""
        with nullcontext() if last else self.accelerator.no_sync(self.model):
            sums = self.model(batch)
            (sums.loss * scale).backward()
        return sums

    def step(self) -> bool:
        """Returns whether the gradient was finite, and so was applied. That is the same on all ranks."""
        parameters = [parameter for _, parameter in self.slots.values()]
        for parameter in parameters:
            if parameter.grad is None:  # as under `_AllParametersUsed`
                parameter.grad = torch.zeros_like(parameter)
        grad_norm = gathered(nn.utils.clip_grad_norm_(parameters, self.settings.clip))
        finite = bool(grad_norm.isfinite())
        for optimizer in self.optimizers:
            if finite:
                optimizer.step()
            optimizer.zero_grad()
        return finite

    def release(self) -> None:
        del self.model, self.optimizers, self.slots
        self.accelerator.free_memory()

    def unsharded(self, drafter: TrainableDrafter) -> TrainableDrafter:
        """The drafter as an ordinary module."""
        return drafter

    def moments(self, slot: str) -> dict[str, Tensor]:
        """What the optimiser keeps for one parameter, whole."""
        optimizer, parameter = self.slots[slot]
        return {name: gathered(tensor) for name, tensor in optimizer.state[parameter].items()}

    def restore(self, slot: str, moments: dict[str, Tensor]) -> None:
        optimizer, parameter = self.slots[slot]
        optimizer.state[parameter] = {name: sharded_like(tensor, parameter) for name, tensor in moments.items()}


class Fsdp(Replicated):
    """FSDP2. It is called directly, because accelerate would silently fall back to DDP on a CPU."""

    def _wrap(self, model: Any) -> Any:
        device = self.ranks.device
        mesh = init_device_mesh(device.type, (self.ranks.count,))
        for layer in getattr(model.model, "layers", ()):  # of a target that learns
            fully_shard(layer, mesh=mesh)
        # The drafter is gathered once a pass, not once a depth: ranks unroll to different depths.
        model.to(device)
        frozen = {parameter for parameter in model.parameters() if not parameter.requires_grad}
        return fully_shard(model, mesh=mesh, ignored_params=frozen)

    def accumulate(self, batch: Any, scale: float, last: bool) -> Any:
        """Every pass scatters its gradient, so that no rank keeps a whole one."""
        return super().accumulate(batch, scale, last=True)

    def unsharded(self, drafter: TrainableDrafter) -> TrainableDrafter:
        parameters = {
            id(shard): nn.Parameter(gathered(shard.detach()), shard.requires_grad) for shard in drafter.parameters()
        }
        return copy.deepcopy(drafter, parameters | {id(drafter.source): drafter.source})


class Zero(Replicated):
    """DeepSpeed, which shards AdamW's moments, and at stage 2 the gradients, into a flat partition for each rank."""

    def _accelerator_options(self) -> dict[str, Any]:
        device = self.ranks.device
        os.environ.setdefault("DS_ACCELERATOR", device.type)
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # for inference; it takes a minute to compile
        # On a CPU, accelerate has to be told so here and not below: it would count one rank, or fall back to DDP.
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False)
        PartialState(cpu=device.type == "cpu")
        config = {
            "zero_optimization": {"stage": self.settings.zero, "reduce_bucket_size": 2**25},
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": self.settings.accumulation,
            "gradient_clipping": self.settings.clip,
        }
        return {"deepspeed_plugin": DeepSpeedPlugin(config), "gradient_accumulation_steps": self.settings.accumulation}

    def _wrap(self, model: Any) -> Any:
        return model.to(self.ranks.device)

    def prepare(self, model: nn.Module, make_optimizers: Callable[[], list[Optimizer]]) -> None:
        from deepspeed.utils import lazy_init_hp_params_optimizer_state

        if self.accelerator.distributed_type != DistributedType.DEEPSPEED:
            raise ForedraftError(f"train.strategy={self.settings.strategy}: accelerate did not start DeepSpeed")
        super().prepare(model, make_optimizers)
        (adamw,) = self.optimizers
        groups = [list(group["params"]) for group in adamw.param_groups]
        self.model, _ = self.accelerator.prepare(self.model, adamw)
        # Made now rather than by the first step, so that they can be saved and restored at any time.
        self._steps = []
        for parameters, group in zip(groups, adamw.param_groups, strict=True):
            (flat,) = group["params"]
            self._steps.append(flat.new_zeros(()))
            adamw.state[flat] = {"step": self._steps[-1]} | {name: torch.zeros_like(flat) for name in MOMENTS}
            lazy_init_hp_params_optimizer_state(parameters, flat, adamw.state)

    def accumulate(self, batch: Any, scale: float, last: bool) -> Any:
        sums = self.model(batch)
        self.accelerator.sync_gradients = last  # DeepSpeed then also clips and steps
        self.accelerator.backward(sums.loss * scale, scale_wrt_gas=False)
        return sums

    def step(self) -> bool:
        return not self.model.optimizer.overflow

    def moments(self, slot: str) -> dict[str, Tensor]:
        from deepspeed.utils import safe_get_full_optimizer_state

        _, parameter = self.slots[slot]
        moments = {name: safe_get_full_optimizer_state(parameter, name) for name in MOMENTS}
        return {"step": self._steps[0].clone(), **moments}

    def restore(self, slot: str, moments: dict[str, Tensor]) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state

        for step in self._steps:
            step.copy_(moments["step"])
        for name in MOMENTS:
            safe_set_full_optimizer_state(self.slots[slot][1], moments[name], name)


class _AllParametersUsed(nn.Module):
    """Gives every parameter of the drafter a gradient, in one order, so that ranks of unequal depth reduce alike."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, batch: Any) -> Any:
        trainable = (parameter for parameter in self.model.drafter.parameters() if parameter.requires_grad)
        zero = sum(parameter.flatten()[:0].sum() for parameter in trainable)
        sums = self.model(batch)
        return sums._replace(loss=sums.loss + zero)
