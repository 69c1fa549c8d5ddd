"""An engine's speculators. This is the one place that knows where each of them runs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch

from foredraft.inference.runtime.loading import load_drafter
from foredraft.inference.runtime.placement import Placement
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.interface import Speculator
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speculator.runner import DraftRunner, make_runner
from foredraft.inference.transport.process import ProcessSpeculator
from foredraft.models.drafter import Drafter
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.checkpoint import Checkpoint, LanguageModelCheckpoint
from foredraft.models.source import Source

log = logging.getLogger(__name__)

NO_DRAFTER = "checkpoint is not set: set checkpoint=FOLDER, or set target.name and decode without a drafter, in mode ar"


class Speculators:
    """sd's runs in line, and ssd's in a process or behind a service. Each is made on first use."""

    def __init__(
        self,
        name: str | None,
        checkpoint: Checkpoint | LanguageModelCheckpoint | None,
        source: Source,
        settings: DecodeSettings,
        placement: Placement,
        compile: bool,
    ) -> None:
        """`name` is what `checkpoint` was opened by."""
        self.name, self.checkpoint, self.source = name, checkpoint, source
        self.settings, self.placement, self.compile = settings, placement, compile
        self.remote: Speculator | None = None  # ssd's
        self._runners: dict[torch.device, DraftRunner] = {}

    def start(self, modes: Sequence[str]) -> None:
        """Start ssd's, if these modes are sure to use it."""
        if "ssd" in modes or ("auto" in modes and self.placement.served):
            self.of("ssd")

    def device_taken(self, modes: Sequence[str]) -> torch.device | None:
        """The device of this machine that the target must leave to ssd's."""
        may_start_process = self.checkpoint and not self.placement.served and {"ssd", "auto"} & set(modes)
        return self.placement.speculator if may_start_process else None

    def of(self, mode: str) -> Speculator:
        if mode == "sd":
            return self.inline
        if self.remote is None:
            self.remote = self._connect() if self.placement.served else self._start_process()
        return self.remote

    @cached_property
    def inline(self) -> LocalSpeculator:
        return LocalSpeculator(self._load_drafter(self.placement.verifier))

    def runner(self, device: torch.device) -> DraftRunner:
        """The drafter in this process, for timing it on a device."""
        if device == self.placement.verifier:
            return self.inline.runner
        if device not in self._runners:
            self._runners[device] = make_runner(self._load_drafter(device))
        return self._runners[device]

    def require_checkpoint(self) -> Checkpoint | LanguageModelCheckpoint:
        if self.checkpoint is None:
            raise ForedraftError(NO_DRAFTER)
        return self.checkpoint

    def close(self) -> None:
        if self.remote:
            self.remote.close()

    def _load_drafter(self, device: torch.device) -> Drafter:
        return load_drafter(self.require_checkpoint(), self.settings.dtype, device, self.compile)

    def _connect(self) -> Speculator:
        from foredraft.inference.service.client import ServiceSpeculator  # only a service needs ZeroMQ

        client = ServiceSpeculator(self.settings, self.source, self.checkpoint)
        client.connect(replace(self.settings, k=self.settings.depth))
        return client

    def _start_process(self) -> Speculator:
        self.require_checkpoint()
        placement = self.placement
        if placement.shared:
            log.warning("ssd has no second device here: both sides share %s, so it will be slow.", placement.verifier)
        return ProcessSpeculator(
            checkpoint=self.name,
            target=self.source.name,
            dtype=self.settings.dtype,
            device=str(placement.speculator),
            cores=placement.speculator_cores,
            compile=self.compile,
        )
