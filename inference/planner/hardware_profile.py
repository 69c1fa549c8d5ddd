"""Hardware profiles, and the time that a pass takes on them."""

import math
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml

from foredraft.inference.planner.shapes import Shape
from foredraft.models.errors import ForedraftError, first_line, require

PROFILES = Path(__file__).with_name("profiles")
ORIGINS = ("claimed", "measured", "assumed")
SIDES = ("verifier", "speculator")
LARGEST_FILE = 2**16


def _figure(least: float, most: float, unit: str, default: float = math.nan) -> Any:
    return field(default=default, metadata={"bounds": (least, most), "unit": unit})


def _share(default: float) -> Any:
    return _figure(0.001, 1, "of the peak", default)


def _seconds(default: float = math.nan) -> Any:
    return _figure(0, 1, "seconds", default)


@dataclass(frozen=True)
class Device:
    """A profile must give the first six. The rest say how well the engine uses them: by default, as on an H100."""

    memory: float = _figure(1e6, 1e15, "bytes")
    bandwidth: float = _figure(1e8, 1e17, "bytes a second")
    compute: float = _figure(1e8, 1e20, "operations a second")
    link_latency: float = _seconds()
    link_bandwidth: float = _figure(1e5, 1e16, "bytes a second")
    devices: float = _figure(1, 2**24, "devices")
    itemsize: float = _figure(0.25, 4, "bytes", 2)
    bandwidth_share: float = _share(0.9)
    compute_share: float = _share(0.605)
    cache_share: float = _share(0.68)
    attention_share: float = _share(0.3)
    pointwise_share: float = _share(0.9)
    overlap: float = _figure(1, 8, "as an exponent", 2)
    layer_latency: float = _seconds(35.4e-6)
    pass_latency: float = _seconds(100e-6)
    request_latency: float = _seconds(38e-6)
    repair_latency: float = _seconds(230e-6)
    guess_latency: float = _seconds(800e-6)
    handoff_latency: float = _seconds(350e-6)
    reduce_latency: float = _seconds(8e-6)
    wave: float = _figure(1, 4096, "branches", 64)

    def pass_seconds(
        self, shape: Shape, requests: int, rows: int, context: float, devices: int = 1, scored: int | None = None
    ) -> float:
        """A pass over `rows` of each request, of which the head reads `scored`. Each layer is split over `devices`."""
        tokens = requests * rows
        scored_tokens = tokens if scored is None else requests * scored
        params_read = shape.body_params(shape.experts_used(tokens))
        body = self.matmul_seconds(params_read, shape.body_params(shape.active) * tokens)
        head = self.matmul_seconds(shape.head_params, shape.head_params * scored_tokens)
        attention = 4 * tokens * context * shape.layers * shape.heads * shape.head_dim / self.attention_share
        kv_elements = requests * context * shape.kv_per_token / min(devices, shape.kv_heads)
        # Norms, residuals and activations read and write each of a layer's elements about six times.
        pointwise = 6 * tokens * shape.layers * (shape.hidden + shape.mlp * shape.active / devices)
        ring = 2 * (devices - 1) / devices * tokens * shape.hidden * self.itemsize / self.link_bandwidth
        all_reduce = self.reduce_latency + 2 * self.link_latency + ring if devices > 1 else 0
        return (
            (body + head + attention / self.compute) / devices
            + (kv_elements / self.cache_share + pointwise / self.pointwise_share) * self.itemsize / self.bandwidth
            + shape.layers * (self.layer_latency + 2 * all_reduce)
            + requests * self.request_latency
            + self.pass_latency
        )

    def matmul_seconds(self, params: float, multiply_adds: float) -> float:
        """A roofline with a round corner: at an overlap of 1 reading and multiplying add up, and at 8 hardly at all."""
        reading = params * self.itemsize / (self.bandwidth * self.bandwidth_share)
        multiplying = 2 * multiply_adds / (self.compute * self.compute_share)
        return (reading**self.overlap + multiplying**self.overlap) ** (1 / self.overlap)


FIGURES = {figure.name: figure for figure in fields(Device)}


@dataclass(frozen=True)
class Hardware:
    name: str
    device: Device
    verifier: Device  # each side of ssd: the device itself, or a part of it, such as some of a CPU's cores
    speculator: Device
    origins: dict[str, str]  # where each figure comes from

    @property
    def split(self) -> bool:
        """Whether ssd divides one device, in place of adding one."""
        return self.verifier != self.device


def read_hardware(name: str, changes: dict[str, Any] | None = None) -> Hardware:
    """A built-in profile or a YAML file. `changes` replace figures, on both sides."""
    known = {path.stem: path for path in sorted(PROFILES.glob("*.yaml"))}
    path = known.get(name.lower(), Path(name).expanduser())
    require(path.is_file(), "plan.hardware", name, f"a YAML file, or one of {', '.join(known)}, measure")
    require(path.stat().st_size <= LARGEST_FILE, "plan.hardware", name, f"at most {LARGEST_FILE} bytes long")
    try:
        profile = yaml.safe_load(path.read_bytes())
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise ForedraftError(f"{path} is not valid YAML: {first_line(error)}") from error
    sections = ("name", *ORIGINS, *SIDES)
    if not isinstance(profile, dict) or profile.keys() - set(sections):
        raise ForedraftError(f"{path} must be a mapping with no other keys than {', '.join(sections)}")

    figures: dict[str, float] = {}
    origins = dict.fromkeys(FIGURES, "assumed")
    for origin in ORIGINS:
        given = _checked(profile.get(origin), f"{path}: {origin}")
        if repeated := given.keys() & figures.keys():
            raise ForedraftError(f"{path} gives {min(repeated)} twice")
        figures |= given
        origins |= dict.fromkeys(given, origin)
    changed = _checked(changes, "plan.figures")
    device = Device(**figures | changed)
    if missing := [key for key in FIGURES if math.isnan(getattr(device, key))]:
        raise ForedraftError(f"{path} lacks {', '.join(missing)}: add under {', '.join(ORIGINS[:-1])} or {ORIGINS[-1]}")
    sides = [_checked(profile.get(side), f"{path}: {side}") for side in SIDES]
    verifier, speculator = (replace(device, **side | changed) for side in sides)
    title = profile["name"] if isinstance(profile.get("name"), str) else path.stem
    return Hardware(title, device, verifier, speculator, origins | dict.fromkeys(changed, "set"))


def _checked(section: Any, label: str) -> dict[str, float]:
    if not isinstance(section, dict | None):
        raise ForedraftError(f"{label} must be a mapping of figures")
    checked = {}
    for key, value in (section or {}).items():
        require(key in FIGURES, f"{label} key", repr(key), f"one of {', '.join(FIGURES)}")
        (least, most), unit = FIGURES[key].metadata.values()
        try:
            checked[key] = float(value)  # YAML reads 80e9 as text
        except (TypeError, ValueError, OverflowError):
            raise ForedraftError(f"{label}.{key} must be a plain number, in {unit}") from None
        require(least <= checked[key] <= most, f"{label}.{key}", checked[key], f"from {least:g} to {most:g} {unit}")
    return checked
