"""What decoding asks of a drafter: given roots, give drafts. A root is a place in a text where a draft can start.

    anchors = runner.repair(verdicts, ...)    one root a request, from the target's taps
    anchors.draft(paths)                      sd, or a miss under ssd
    glue = anchors.glue(drafts, states)       one root for each node of the drafts being verified
    glue.candidates(paths, count)             the likely bonus tokens, from which the fan-out picks outcomes
    glue.fork(nodes, tokens).start(paths)     a branch for each outcome

Nothing here says how many passes or cache slots a draft takes. Another way of drafting, such as K tokens in one
pass, is one more implementation of these protocols, and a case in `make_runner`.
"""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from foredraft.inference.messages import Draft, Verdict
from foredraft.inference.runtime.kv_cache import KVCache
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.speculator.mixture import Candidate, CandidateScorer
from foredraft.inference.speculator.paths import DraftPath, DraftTrees
from foredraft.inference.speculator.recurrent import RecurrentRunner
from foredraft.models.drafter import Drafter


class DraftJob(Protocol):
    """Drafts under way. A verdict can interrupt them between two passes, and must not change what they become."""

    @property
    def done(self) -> bool: ...

    def step(self) -> None:
        """One pass of the drafter."""

    def narrow(self, roots: Tensor) -> None:
        """Keep only one root of each request. `roots` is [requests]."""

    def finish(self) -> DraftTrees:
        """Run the passes that are left."""


class Roots(Protocol):
    """The same number of roots for each request. `paths` always has one entry a root, request after request."""

    def select(self, requests: list[int]) -> "Roots":
        """Those of some requests only."""

    def candidates(self, paths: list[DraftPath], count: int) -> list[list[Candidate]]:
        """The likeliest next tokens at each root: the drafter's best `count`, and copies from the text."""

    def draft(self, paths: list[DraftPath]) -> DraftTrees:
        """A draft from each root, at once: the verifier is waiting."""

    def start(self, paths: list[DraftPath]) -> DraftJob:
        """The same drafts, a pass at a time."""

    def glue(self, drafts: list[Draft], states: list[Tensor | None]) -> "Roots":
        """From the anchors, a root at each node of the padded `drafts`. `states` are from `DraftTrees.get`, or None."""

    def fork(self, nodes: Tensor, tokens: Tensor) -> "Roots":
        """From the glue, a root after each outcome: a node and a bonus token, both [requests, outcomes]."""


class DraftRunner(Protocol):
    """A drafter with its KV cache, which has one row for each request."""

    drafter: Drafter
    cache: KVCache
    scorer: CandidateScorer

    def repair(self, verdicts: list[Verdict], lengths: list[int], settings: DecodeSettings) -> Roots:
        """Cache the verdicts' tokens, which bring the texts to `lengths`. Returns the anchors."""

    def text_logits(self, text: list[int], taps: Tensor, count: int) -> Tensor:
        """[count, draft vocabulary]: of a draft's first token, after each of a known text's last `count` tokens."""

    def dummy_pass(self, requests: int, rows: int, context: int) -> Callable[[], Tensor]:
        """For timing: a pass over `rows` new rows of each request, which gives their logits."""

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
    return RecurrentRunner(drafter)
