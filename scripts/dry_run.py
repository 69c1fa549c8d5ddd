"""`dry_run=true`: the memory and disk that a command would take. No weights are read, and nothing is written."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from tabulate import tabulate

from foredraft.conf.defaults import follow_target
from foredraft.conf.schema import QUICK_START_TARGET, Config
from foredraft.data.dataset import stored_folder
from foredraft.models.common.hardware import choose_dtype
from foredraft.models.errors import require
from foredraft.models.formats.runtimes import design
from foredraft.pipeline import data_folder, out_folder
from foredraft.train.dry_run.assumptions import Machines, Texts, Weightless
from foredraft.train.dry_run.footprint import Footprint, Part
from foredraft.train.joint import check_joint
from foredraft.train.tap_server import serve_command

STAGES = {"data": ["data"], "train": ["data", "train"], "run": ["data", "train", "evaluate"]}


class Needs(NamedTuple):
    """In bytes. A stage's last part is its total."""

    machines: Machines
    texts: Texts
    memory: dict[str, list[Part]]
    disk: dict[str, float]
    server_command: str | None = None

    def __str__(self) -> str:
        machines, texts = self.machines, self.texts
        hardware = f"{machines.devices} x {machines.device_bytes / 1e9:.0f} GB" if machines.devices else "none"
        lines = [
            f"Machines: {machines.number}. On each, ranks: {machines.ranks}, accelerators: {hardware}. "
            "To change them, see assume.machines, assume.ranks and assume.devices.",
            f"Data: {texts.number:,} prompts of {texts.prompt:.0f} tokens, answers of {texts.answer:.0f} "
            f"({texts.origin}).",
        ]
        headers = "A rank's first device", "Each of its others", "Each host"
        used = [column for column in (1, 2, 3) if any(parts[-1][column] for parts in self.memory.values())]
        for stage, parts in self.memory.items():
            rows = [[part.name, *(part[column] for column in used)] for part in parts]
            lines.append(_table(rows, [f"Memory of {stage}, GB", *(headers[column - 1] for column in used)]))
        lines.append(_table([*self.disk.items(), ("Total", sum(self.disk.values()))], ["Disk, GB", "Size"]))
        for stage, (*_, total) in self.memory.items():
            if max(total.first, total.others) > machines.device_bytes:
                lines.append(f"\n{stage} does not fit on a device of {machines.device_bytes / 1e9:.0f} GB.")
            if machines.host_bytes and total.host > machines.host_bytes:
                lines.append(f"\n{stage} does not fit in this host's {machines.host_bytes / 1e9:.0f} GB.")
        if self.server_command:
            lines.append(f"\nThe target is not counted. Start its server with:\n{self.server_command}")
        return "\n".join(lines)


def needs(config: Config, command: str = "train") -> Needs:
    require(command in STAGES, "dry_run", "true", f"false: only {', '.join(STAGES)} have a dry run")
    require(config.init is None, "init", config.init, "null in a dry run: give its target.name and drafter keys")
    source = Weightless(config.target.name or QUICK_START_TARGET)
    source.template |= config.target.template
    config = follow_target(config, source, data_folder(config), out_folder(config) / "train")
    machines = Machines.assumed(config.assume, config.target)
    texts = Texts.assumed(config.assume, config.data, data_folder(config))
    drafter = design(config.drafter, source, config.format)
    if config.train.joint:
        check_joint(drafter, source)
    config = _with_dtypes(config, machines)
    if stored_folder(config.data):  # nothing is answered
        config = replace(config, data=replace(config.data, answers="file"))
    stored_states = config.data.states_gb * 1e9 if config.data.local and not config.train.joint else 0
    footprint = Footprint(source, config.target, drafter, config.train, machines, texts, stored_states)
    objective = replace(config.objective, k=config.trained_k(drafter))
    parts = {
        "data": footprint.data(config.data),
        "train": footprint.train(objective, after_data=config.data.local and not texts.written),
        "evaluate": footprint.evaluate(config.decode, max([config.decode.batch_size, *config.eval.batch_sizes])),
    }
    server_command = None
    if config.train.server.url:
        del parts["evaluate"]
        server_command = serve_command(source, config.train.server, footprint.drafter.taps)
    memory = {stage: _totalled(parts[stage], machines) for stage in STAGES[command] if stage in parts}
    return Needs(machines, texts, memory, dict(footprint.disk(STAGES[command])), server_command)


def _with_dtypes(config: Config, machines: Machines) -> Config:
    """Each `auto` as on the assumed machines."""

    def chosen(section: Any) -> Any:
        on_device = machines.devices and section.dtype == "auto"
        return replace(section, dtype="bfloat16" if on_device else choose_dtype(section.dtype, torch.device("cpu")))

    return replace(config, data=chosen(config.data), train=chosen(config.train), decode=chosen(config.decode))


def _totalled(parts: Iterable[Part], machines: Machines) -> list[Part]:
    if not machines.devices:
        parts = (Part(part.name, host=part.host + machines.ranks * part.first) for part in parts)
    kept = [part for part in parts if any(part[1:])]
    _, *columns = zip(*kept, strict=True)
    return [*kept, Part("Total", *map(sum, columns))]


def _table(rows: list, headers: list[str]) -> str:
    scaled = [[name, *(size / 1e9 if size else None for size in sizes)] for name, *sizes in rows]
    return "\n" + tabulate(scaled, headers, floatfmt=".2f")
