"""Each request keeps its own KV, which is copied into a scratch batch whenever the request is due."""

from dataclasses import dataclass, field

from torch import Tensor

from foredraft.inference.messages import Verdict, merge_verdicts
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.batch import DraftBatch, RequestState
from foredraft.inference.speculator.branch_cache import BranchCache, roots_at_once
from foredraft.inference.speculator.runner import make_runner
from foredraft.models.drafter import Drafter


@dataclass(eq=False, kw_only=True)
class ServedRequest(RequestState):
    """All that the service holds of one request."""

    number: int  # the service's own, since those of different clients clash
    peer: bytes
    kv: Tensor  # one row of a cache, which no other request ever gets
    cached: int = 0  # slots of `kv`
    verdicts: list[Verdict] = field(default_factory=list)  # what the next repair reads
    repaired: bool = True
    branches: BranchCache | None = None

    def add(self, verdict: Verdict) -> None:
        self.text.extend(verdict.tokens)
        self.verdicts = [verdict] if self.repaired else [*self.verdicts, verdict]
        self.repaired = False


class ScratchCache:
    """A pass reads all of a request's keys anyway, so copying them in costs little."""

    def __init__(self, drafter: Drafter) -> None:
        self.runner = make_runner(drafter)

    def load(self, requests: list[ServedRequest], settings: DecodeSettings) -> DraftBatch:
        """The batch is valid until the next `load`."""
        runner, cache = self.runner, self.runner.cache
        scratch = runner.scratch_slots(settings, roots_at_once(settings, runner))
        slots = max(len(request.text) for request in requests) + 2 * (settings.size + 1) + scratch
        # It only grows, and by doubling, because CUDA graphs hold its address.
        cache.reserve(
            max(_next_power_of_two(len(requests)), cache.kv.shape[1]),
            max(_next_power_of_two(slots), cache.kv.shape[4] - cache.padding),
        )
        # Nothing of an earlier batch stays within reach, not even behind a mask.
        cache.kv[:, : len(requests), :, :, : cache.round_up(slots + cache.padding)].zero_()
        for row, request in enumerate(requests):
            cache.kv[:, row, :, :, : request.cached] = request.kv[..., : request.cached, :]

        verdicts = [merge_verdicts(request.verdicts) for request in requests]
        batch = DraftBatch(runner, settings, list(requests), verdicts)
        for row, (request, verdict) in enumerate(zip(requests, verdicts, strict=True)):
            if not request.repaired:
                new = slice(request.cached, runner.cached_slots(len(request.text)))
                request.kv[..., new, :] = cache.kv[:, row, :, :, new]
                request.cached = new.stop
                # A later batch gets the anchor by reading the last token once more.
                request.verdicts = [verdict._replace(tokens=verdict.tokens[-1:], taps=verdict.taps[-1:])]
                request.repaired = True
        return batch

    def request_bytes(self, settings: DecodeSettings, slots: int) -> int:
        """The most that one request holds between passes."""
        return slots * self.empty_row(1).nbytes + self.runner.branch_bytes(settings)

    def empty_row(self, slots: int) -> Tensor:
        layers, _, *middle, _, head_dim = self.runner.cache.kv.shape
        return self.runner.cache.kv.new_empty(layers, *middle, slots, head_dim)


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
