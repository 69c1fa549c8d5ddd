"""Which device and cores each side of ssd gets."""

from collections import Counter
from dataclasses import dataclass

import torch

from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.hardware import cores, describe, pick_device
from foredraft.models.errors import require
from foredraft.models.settings import TargetSettings


@dataclass(frozen=True)
class Placement:
    """The cores are None unless both sides run on the CPU."""

    verifier: torch.device
    speculator: torch.device
    verifier_cores: list[int] | None = None
    speculator_cores: list[int] | None = None
    served: bool = False  # the speculator is a service, on hardware that we do not know
    shards: tuple[torch.device, ...] = ()  # where the target's layers are, once it is loaded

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

    @property
    def shared(self) -> bool:
        """Whether the two sides have to take turns on the same hardware."""
        return not self.served and self.verifier == self.speculator and self.verifier_cores == self.speculator_cores

    def describe(self, mode: str) -> str:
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
