"""The engine's speculator, on batches that are put together anew from whichever requests are due."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from foredraft.inference.messages import NO_DRAFT, Draft, Verdict
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.branch_cache import BranchCache
from foredraft.inference.speculator.local import LocalSpeculator
from foredraft.inference.speculator.lookup import Lookup


@dataclass(eq=False)
class Track:
    """All that the service holds of one request."""

    owner: bytes
    settings: DecodeSettings
    kv: Tensor  # one row of a cache, which no other request ever gets
    stored: int = 0  # of its slots
    text: Lookup = field(default_factory=Lookup)
    verdict: Verdict = field(init=False)  # what the next repair reads
    repaired: bool = True
    sent: Draft = NO_DRAFT
    states: Tensor | None = None
    ahead: BranchCache | None = None

    def hear(self, verdict: Verdict) -> None:
        self.text.extend(verdict.tokens)
        if not self.repaired:
            before = self.verdict
            verdict = verdict._replace(
                tokens=before.tokens + verdict.tokens, taps=torch.cat([before.taps, verdict.taps])
            )
        self.verdict, self.repaired = verdict, False


class Lane(LocalSpeculator):
    """Its cache is only a workbench. A pass reads all of a request's keys anyway, so copying them in costs little."""

    def load(self, tracks: list[Track], settings: DecodeSettings) -> None:
        """Make `tracks` the batch, repaired up to their anchors."""
        self.settings, self._repaired = settings, None
        self.texts = {track.verdict.request: track.text for track in tracks}
        self.verdicts = [track.verdict for track in tracks]
        self.sent, self.states = [track.sent for track in tracks], [track.states for track in tracks]
        self.cutoffs = [track.settings.cutoffs for track in tracks]
        self.spans.clear()

        cache = self.runner.cache
        reach = max(len(track.text) for track in tracks) + 2 * (settings.size + 1) + self.scratch()
        # It only grows, and by doubling, because CUDA graphs hold its address.
        rows, slots = (1 << (count - 1).bit_length() for count in (len(tracks), reach))
        cache.reserve(max(rows, cache.kv.shape[1]), max(slots, cache.kv.shape[4] - cache.padding))
        # Nothing of an earlier batch stays within reach, not even behind a mask.
        cache.kv[:, : len(tracks), :, :, : cache.round_up(reach + cache.padding)].zero_()
        for row, track in enumerate(tracks):
            cache.kv[:, row, :, :, : track.stored] = track.kv[..., : track.stored, :]

        self._repair()
        for row, track in enumerate(tracks):
            if not track.repaired:
                new = slice(track.stored, len(track.text) - self.runner.unread)
                track.kv[..., new, :] = cache.kv[:, row, :, :, new]
                # Reading the last token once more is how a later batch gets the anchor.
                last = track.verdict._replace(tokens=track.verdict.tokens[-1:], taps=track.verdict.taps[-1:])
                track.stored, track.verdict, track.repaired = new.stop, last, True

    def track_bytes(self, settings: DecodeSettings, slots: int) -> int:
        """The most that one request holds between passes."""
        return slots * self.empty_row(1).nbytes + self.held_bytes(settings)

    def empty_row(self, slots: int) -> Tensor:
        layers, _, *middle, _, width = self.runner.cache.kv.shape
        return self.runner.cache.kv.new_empty(layers, *middle, slots, width)
