"""What passes between the loop, the verifier and the speculator."""

import hashlib
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from foredraft.inference.settings import Sampling
from foredraft.models.common.hardware import to_device


class Prompt(NamedTuple):
    text: str
    tokens: list[int]
    category: str | None = None


class Penalties(NamedTuple):
    """Under their names in a generation config. The defaults change nothing."""

    repetition_penalty: float = 1.0  # divides a positive logit of a token in prompt or answer, and multiplies another
    presence_penalty: float = 0.0  # subtracted from the logit of a token in the answer
    frequency_penalty: float = 0.0  # likewise, once for each time that it occurs there


NO_PENALTIES = Penalties()


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_new_tokens: int
    stop_tokens: frozenset[int] = frozenset()
    seed: int = 0  # below 2**31
    penalties: Penalties = NO_PENALTIES
    sampling: Sampling | None = None  # None: as the settings under `decode` say
    stop_strings: tuple[str, ...] = ()  # for the calls of an `Engine`: the loop knows no text

    @property
    def longest(self) -> int:
        """The most tokens that its text can reach."""
        return len(self.prompt) + self.max_new_tokens


def request_seed(*parts: object) -> int:
    """A seed for one request of many, such as `request_seed(seed, index)`."""
    return int.from_bytes(hashlib.blake2s(repr(parts).encode(), digest_size=4).digest()) >> 1


class Draft(NamedTuple):
    """A tree of proposed tokens. Node 0 is the last settled token, and node i + 1 is `tokens[i]`."""

    tokens: list[int]
    parents: list[int]  # the node that each token follows; a chain has 0, 1, 2, ...
    probabilities: Tensor | None = None  # [tokens, draft vocabulary], if sampled; a copied token has zeros
    depth: int | None = None  # the drafter's depth at the first tokens; None if it had no part in them
    hit: bool | None = None  # None if no outcome was guessed for this round

    @property
    def fresh(self) -> bool:
        """Whether the drafter's layers ran from the newest taps for it, while the verifier waited."""
        return bool(self.tokens) and self.depth == 0


NO_DRAFT = Draft([], [])  # there is no speculator, or it has failed
EMPTY_DRAFT = Draft([], [], depth=0)  # there is one, and drafting does not pay. That counts as a round


def padded(drafts: list[Draft]) -> list[Draft]:
    """All of the largest one's size. The padding hangs from node 0, so that no real node sees it."""
    size = max(len(draft.tokens) for draft in drafts)
    paddings = [[0] * (size - len(draft.tokens)) for draft in drafts]
    return [
        draft._replace(tokens=draft.tokens + padding, parents=draft.parents + padding) if padding else draft
        for draft, padding in zip(drafts, paddings, strict=True)
    ]


def node_depths(draft: Draft) -> list[int]:
    """For each node, how many positions it stands after node 0."""
    depths = [0]
    for parent in draft.parents:
        depths.append(depths[parent] + 1)
    return depths


def node_paths(draft: Draft) -> list[list[int]]:
    """For each node, the tokens that lead to it."""
    paths: list[list[int]] = [[]]
    for token, parent in zip(draft.tokens, draft.parents, strict=True):
        paths.append([*paths[parent], token])
    return paths


class Verdict(NamedTuple):
    """A round's outcome for one request. A request's first verdict has its whole prompt in `tokens`."""

    request: int
    seed: int
    node: int  # the last accepted node
    tokens: list[int]  # the accepted tokens, then the bonus token
    taps: Tensor  # [rows, width]: for each token the position before it, so a prompt's first token has none
    sampling: Sampling | None = None  # the request's own


def merge_verdicts(verdicts: list[Verdict]) -> Verdict:
    """Consecutive verdicts of one request, as if its prompt or its round had been that much longer."""
    if len(verdicts) == 1:
        return verdicts[0]
    tokens = [token for verdict in verdicts for token in verdict.tokens]
    return verdicts[0]._replace(tokens=tokens, taps=torch.cat([verdict.taps for verdict in verdicts]))


class Round(NamedTuple):
    draft: list[int]
    accepted: int  # the round gave one token more
    depth: int | None
    hit: bool | None
    longest: int  # tokens on the draft's longest path


class Span(NamedTuple):
    """A stretch of work, on a clock that all processes of a machine share."""

    side: str
    work: str
    start: float
    end: float


@dataclass
class Answer:
    index: int
    request: Request
    tokens: list[int] = field(default_factory=list)  # new tokens only, the stop token included
    rounds: list[Round] = field(default_factory=list)  # the first token comes from the prompt, not from a round
    done: bool = False
    seconds: float = 0.0  # its share of the batch's time
    latency: float = 0.0  # from joining the batch to its last token
    prefill_seconds: float = 0.0  # of `seconds`, up to its first token
    wait_seconds: float = 0.0  # of `seconds`, the verifier's wait for drafts, but for rounds in which a request joins
    redrafts: int = 0  # its rounds, the first aside, in which the batch waited for a redraft

    @property
    def text_tokens(self) -> list[int]:
        return self.request.prompt + self.tokens

    @property
    def length(self) -> int:
        return len(self.request.prompt) + len(self.tokens)


@lru_cache(maxsize=1024)
def ancestor_mask(parents: tuple[int, ...], device: torch.device) -> Tensor:
    """[node, other]: whether `other` is the node or one of its ancestors."""
    rows = [[True] + [False] * len(parents)]
    for node, parent in enumerate(parents, start=1):
        rows.append([*rows[parent][:node], True, *rows[parent][node + 1 :]])
    return to_device(rows, device)


def tree_masks(drafts: list[Draft], device: torch.device) -> Tensor:
    return torch.stack([ancestor_mask(tuple(draft.parents), device) for draft in drafts])
