"""What decoding asks of a drafter: given roots, give drafts. A root is a place in a text where a draft can start.

    anchors = runner.repair(verdicts, ...)    one root a request, from the target's taps
    anchors.draft(paths)                      sd, or a redraft under ssd
    glue = anchors.glue(drafts, states)       the nodes of the drafts being verified
    glue.candidates(paths, count)             the likely bonus tokens, from which the fan-out picks outcomes
    glue.fork(nodes, tokens).start(paths)     a branch for each outcome
    glue.fallback                             for a miss, if the drafter can prepare for one

Nothing here says how many passes or cache slots a draft takes. Each way of drafting is a file in `runners`, and a case
in `make_runner`.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from foredraft.inference.messages import Draft, Verdict
from foredraft.inference.runtime.kv_cache import KVCache
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.mixture import Candidate, CandidateScorer
from foredraft.inference.speculator.paths import DraftPath, DraftTrees
from foredraft.inference.speculator.runners.block import BlockRunner
from foredraft.inference.speculator.runners.recurrent import RecurrentRunner
from foredraft.models.block_drafter import BlockDrafter, BlockSettings
from foredraft.models.drafter import Drafter
from foredraft.models.formats.checkpoint import Checkpoint, LanguageModelCheckpoint


class DraftJob(Protocol):
    """Drafts under way. A verdict can interrupt them between two steps, and must not change what they become."""

    @property
    def done(self) -> bool: ...

    def step(self) -> None:
        """One depth more."""

    def narrow(self, roots: Tensor) -> None:
        """Keep only one root of each request. `roots` is [requests]."""

    def finish(self) -> DraftTrees:
        """Run the steps that are left."""


class Roots(Protocol):
    """The same number of roots for each request. `paths` always has one entry a root, request after request."""

    def draft(self, paths: list[DraftPath]) -> DraftTrees:
        """A draft from each root, at once: the verifier is waiting."""

    def start(self, paths: list[DraftPath]) -> DraftJob:
        """The same drafts, a step at a time."""


class Fallback(Protocol):
    """Roots for outcomes that were not guessed. They are the same whether or not they were prepared in time."""

    @property
    def ready(self) -> bool: ...

    def prepare(self) -> object:
        """One pass for all nodes, after which `roots` runs no layer."""

    def roots(self, requests: list[int], nodes: list[int], tokens: list[int]) -> Roots:
        """One for each of some requests, after its node and its bonus token."""


class Glue(Protocol):
    """The nodes of the padded drafts that are being verified."""

    @property
    def fallback(self) -> Fallback | None: ...

    def candidates(self, paths: list[DraftPath], count: int) -> list[list[Candidate]]:
        """The likeliest next tokens at each node: the drafter's best `count`, and copies from the text."""

    def fork(self, nodes: Tensor, tokens: Tensor) -> Roots:
        """A root after each outcome: a node and a bonus token, both [requests, outcomes]."""


class Anchors(Protocol):
    """The end of each request's text."""

    def select(self, requests: list[int]) -> "Anchors":
        """Those of some requests only."""

    def draft(self, paths: list[DraftPath]) -> DraftTrees: ...

    def glue(self, drafts: list[Draft], states: list[Tensor | None]) -> Glue:
        """`states` are from `DraftTrees.get`, or None."""


class DraftRunner(Protocol):
    """A drafter with its KV cache, which has one row for each request."""

    cache: KVCache
    scorer: CandidateScorer
    branch_rows: int  # that one chain takes in a pass

    @property
    def drafter(self) -> Drafter: ...

    def repair(self, verdicts: list[Verdict], lengths: list[int], settings: DecodeSettings) -> Anchors:
        """Cache the verdicts' tokens, which bring the texts to `lengths`."""

    def text_logits(self, text: list[int], taps: Tensor, count: int) -> Tensor:
        """[count, draft vocabulary]: of a draft's first token, after each of a known text's last `count` tokens."""

    def dummy_step(self, requests: int, rows: int, context: int) -> Callable[[], Tensor]:
        """For timing: one depth more for `rows` rows of each request, which gives their logits."""

    def cached_slots(self, length: int) -> int:
        """The slots that a repaired text of `length` tokens fills."""

    def scratch_slots(self, settings: DecodeSettings, roots: int) -> int:
        """The further slots that a request needs for drafting from `roots` at once."""

    def pass_bytes(self, settings: DecodeSettings, roots: int) -> int:
        """The memory that a pass takes for one request, drafting from `roots` at once."""

    def branch_bytes(self, settings: DecodeSettings) -> int:
        """The memory that ssd holds for one request between two rounds, beside its cache."""


def make_runner(drafter: Drafter) -> DraftRunner:
    """The one place that chooses how a drafter is run."""
    return BlockRunner(drafter) if isinstance(drafter, BlockDrafter) else RecurrentRunner(drafter)


def block_settings(drafter: Drafter | Checkpoint | LanguageModelCheckpoint | None) -> BlockSettings | None:
    """If it is a block drafter."""
    settings = getattr(drafter, "settings", None)
    return settings if isinstance(settings, BlockSettings) else None


def longest_draft(drafter: Drafter | Checkpoint | LanguageModelCheckpoint | None) -> int | None:
    """The largest K of a block drafter. The others have no limit."""
    return settings.drafts if (settings := block_settings(drafter)) else None
