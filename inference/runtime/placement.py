"""Which device and cores each side of ssd gets."""

from collections import Counter
from dataclasses import dataclass, replace

import torch

from foredraft.inference.settings import DecodeSettings
from foredraft.inference.target import Target
from foredraft.models.common.hardware import cores, describe, pick_device
from foredraft.models.errors import require
from foredraft.models.settings import TargetSettings
from foredraft.models.targets.sharding import TENSOR_PARALLEL


@dataclass(frozen=True)
class Placement:
    """The cores are None unless both sides run on the CPU."""

    verifier: torch.device
    speculator: torch.device
    verifier_cores: list[int] | None = None
    speculator_cores: list[int] | None = None
    served: bool = False  # the speculator is a service, on hardware that we do not know
    shards: tuple[torch.device, ...] = ()  # where the target's layers are, once it is loaded
    tensor_parallel: bool = False  # or else its devices take turns

    @classmethod
    def choose(cls, target: TargetSettings, settings: DecodeSettings) -> "Placement":
        verifier = speculator = pick_device(target.device, "target.device")
        if settings.service is not None:
            return cls(verifier, speculator, served=True)
        if settings.speculator_device is not None:
            speculator = pick_device(settings.speculator_device, "decode.speculator_device")
        elif verifier.type != "cpu":
            count, used = torch.accelerator.device_count(), target.devices or ()
            following = [torch.device(verifier.type, (verifier.index + step + 1) % count) for step in range(count)]
            speculator = next((device for device in following[:-1] if str(device) not in used), following[0])
        if verifier.type != "cpu" or speculator.type != "cpu":
            return cls(verifier, speculator)
        usable = cores()[: max(torch.get_num_threads(), 2)]
        if len(usable) == 1:
            return cls(verifier, speculator, usable, usable)
        share = settings.speculator_cores or max(1, len(usable) // 4)
        require(share < len(usable), "decode.speculator_cores", share, f"below the {len(usable)} cores in use")
        return cls(verifier, speculator, usable[:-share], usable[-share:])

    def after_loading(self, target: Target) -> "Placement":
        return replace(self, shards=target.devices, tensor_parallel=TENSOR_PARALLEL in target.path)

    @property
    def shared(self) -> bool:
        """Whether the two sides have to take turns on the same hardware."""
        on_targets_device = self.speculator in (self.shards if self.tensor_parallel else [self.verifier])
        return not self.served and on_targets_device and self.verifier_cores == self.speculator_cores

    def describe(self, mode: str) -> str:
        if self.tensor_parallel:
            first, count = self.shards[0], len(self.shards)
            over = f"{count} processes" if first.type == "cpu" else f"{count} x {describe(first)}"
            return f"{self._sides(mode)}, with the target {TENSOR_PARALLEL} over {over}"
        further = Counter(describe(device) for device in dict.fromkeys(self.shards) if device != self.verifier)
        return self._sides(mode) + "".join(f", with layers on {count} more {name}" for name, count in further.items())

    def _sides(self, mode: str) -> str:
        if mode != "ssd":
            return _describe(self.verifier, None)
        if self.served:
            return f"{_describe(self.verifier, None)} + a service"
        if self.shared:
            return f"{_describe(self.verifier, self.verifier_cores)}, shared by both sides"
        return f"{_describe(self.verifier, self.verifier_cores)} + {_describe(self.speculator, self.speculator_cores)}"


def _describe(device: torch.device, share: list[int] | None) -> str:
    if device.type != "cpu":
        return describe(device)
    count = len(share) if share else torch.get_num_threads()
    return f"{count} {'core' if count == 1 else 'cores'} of {describe(device)}"
