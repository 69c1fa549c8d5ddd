"""The target's side of a round: read prompts, and verify drafts in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, takewhile

import torch
from torch import Tensor

from foredraft.inference.messages import (
    NO_DRAFT,
    NO_PENALTIES,
    Answer,
    Draft,
    Request,
    Verdict,
    node_depths,
    padded,
    tree_masks,
)
from foredraft.inference.penalties import penalize
from foredraft.inference.runtime.kv_cache import require_memory
from foredraft.inference.runtime.memory import logit_bytes
from foredraft.inference.sampling import accept, alike, argmax, choose
from foredraft.inference.settings import DecodeSettings, Sampling
from foredraft.inference.target import Target
from foredraft.models.common.hardware import to_device
from foredraft.models.errors import ForedraftError

PADDED_PROMPT_TOKENS = 1024  # prompts that join together are read together, up to this many tokens


@dataclass
class _Reading:
    """A prompt that is being read a chunk at a time. Its row is the one after those of the running requests."""

    answer: Answer
    position: int  # of its next token
    taps: list[Tensor] = field(default_factory=list)


class Verifier:
    def __init__(self, target: Target) -> None:
        self.target, self.device = target, target.device
        self.settings = DecodeSettings()
        self.taps: tuple[int, ...] = ()
        self.vocabulary: Tensor | None = None
        self.chunk: int | None = None  # the most tokens that one `join` reads
        self.reading: _Reading | None = None
        # What all prompts of a batch start with, a system prompt as a rule, is read only once.
        self.prefix_length = 0
        self.prefix_taps: Tensor | None = None

    def configure(self, settings: DecodeSettings, taps: tuple[int, ...] = (), vocabulary: Tensor | None = None) -> None:
        """`taps` and `vocabulary` are the drafter's, if there is one."""
        if settings.mode != "ar" and not self.target.trees and (settings.width > 1 or settings.leaf_cutoffs):
            raise ForedraftError("this target can verify only chains: set decode.width=1, and no decode.leaf_cutoffs")
        self.settings, self.taps, self.chunk = settings, taps, None
        self.vocabulary = None if vocabulary is None else vocabulary.to(self.device)

    def begin(self, requests: Sequence[Request], rows: int, slots: int) -> None:
        """`requests` are all that will join, or none if they are not known yet."""
        self.target.reserve(rows, slots)
        sampled = not requests or any(self._sampling(request).temperature for request in requests)
        self.require_pass(rows, 1 if self.settings.mode == "ar" else self.settings.size + 1, sampled)
        self.reading = None
        prefix = _common_prefix(requests) if rows > 1 else []
        self.prefix_length, self.prefix_taps = len(prefix), None
        if prefix:
            _, taps = self.target.prefill(to_device([prefix], self.device), self.taps, first_row=0, start=0)
            self.prefix_taps = taps[0]
            self.target.share_prefix(len(prefix), rows)

    def require_pass(self, requests: int, rows: int, sampled: bool = False) -> None:
        """Refuse a pass whose logits cannot fit."""
        needed = logit_bytes(requests * rows, self.target.sizes.vocabulary, sampled)
        require_memory(needed, self.device, f"verifying {rows} tokens for each of {requests} requests")

    def join(self, active: list[Answer], joining: list[Answer]) -> list[Verdict]:
        """Read the texts of the first of `joining`. Each verdict has a whole text and the answer's next token.

        With a `chunk`, those that do not fit get no verdict yet, and must be the first of the next call.
        """
        if self.reading and self.reading.answer is not joining[0]:  # its caller has left
            self.reading = None
        if self.chunk:
            if joining[0].length - self.prefix_length > self.chunk:
                return self._read_chunk(active, joining[0], self.chunk)
            totals = accumulate(answer.length - self.prefix_length for answer in joining)
            joining = joining[: sum(total <= self.chunk for total in totals)]
        self._arrange(active + joining)
        verdicts: list[Verdict] = []
        for group in self._groups(joining):
            verdicts += self._prefill(group, first_row=len(active) + len(verdicts))
        return verdicts

    def _arrange(self, answers: list[Answer]) -> None:
        self.target.arrange([answer.index for answer in answers], max(answer.length for answer in answers))

    def _read_chunk(self, active: list[Answer], answer: Answer, chunk: int) -> list[Verdict]:
        self._arrange([*active, answer])
        self.reading = reading = self.reading or _Reading(answer, self.prefix_length)
        tokens = answer.text_tokens[reading.position : reading.position + chunk]
        states, taps = self.target.prefill(self._pad([tokens]), self.taps, len(active), reading.position)
        reading.position += len(tokens)
        reading.taps.append(taps[0])
        if reading.position < answer.length:
            return []
        self.reading = None
        return self._first_verdicts([answer], states[:, -1], [torch.cat(reading.taps)])

    def _groups(self, joining: list[Answer]) -> Iterator[list[Answer]]:
        group: list[Answer] = []
        for answer in joining:
            longest = max(member.length for member in [*group, answer]) - self.prefix_length
            if group and longest * (len(group) + 1) > PADDED_PROMPT_TOKENS:
                yield group
                group = []
            group.append(answer)
        yield group

    def _prefill(self, group: list[Answer], first_row: int) -> list[Verdict]:
        texts = [answer.text_tokens[self.prefix_length :] for answer in group]
        lengths = [len(text) for text in texts]
        states, taps = self.target.prefill(self._pad(texts), self.taps, first_row, self.prefix_length, lengths)
        last_states = states[list(range(len(group))), [length - 1 for length in lengths]]
        return self._first_verdicts(group, last_states, [taps[row, : len(text)] for row, text in enumerate(texts)])

    def _first_verdicts(self, group: list[Answer], last_states: Tensor, taps: list[Tensor]) -> list[Verdict]:
        """`taps` are those of each text after the common prefix."""
        drafts = [NO_DRAFT] * len(group)
        logits = self.target.logits(last_states[:, None])
        chosen = self._choose(logits, group, drafts, *self._place(group, drafts))
        if self.prefix_taps is not None:
            taps = [torch.cat([self.prefix_taps, own]) for own in taps]
        return [
            _verdict(answer, 0, answer.text_tokens + token, text_taps)
            for answer, token, text_taps in zip(group, chosen, taps, strict=True)
        ]

    def verify(self, active: list[Answer], drafts: list[Draft]) -> list[Verdict]:
        """Node 0 of each draft is the answer's last token, which the target has not read yet."""
        self._arrange([*active, self.reading.answer] if self.reading else active)
        lengths = [answer.length - 1 for answer in active]
        padded_drafts = padded(drafts)
        nodes = [[answer.tokens[-1], *draft.tokens] for answer, draft in zip(active, padded_drafts, strict=True)]
        positions, tree_mask = self._place(active, padded_drafts)
        logits, taps = self.target.score(to_device(nodes, self.device), positions, tree_mask, lengths, self.taps)

        verdicts = []
        for row, chosen in enumerate(self._choose(logits, active, padded_drafts, positions, tree_mask)):
            answer, path = active[row], accept(drafts[row], chosen)
            self.target.roll_back(row, lengths[row], path)
            contiguous = path[-1] < len(path)
            path_taps = taps[row, : len(path)] if contiguous else taps[row, path]
            tokens = [chosen[node] for node in path]
            verdicts.append(_verdict(answer, path[-1], tokens, path_taps))
        return verdicts

    def _place(self, answers: list[Answer], drafts: list[Draft]) -> tuple[Tensor, Tensor]:
        """Each node's position in its text, [requests, nodes], and the mask of its ancestors."""
        positions = [
            [answer.length - 1 + depth for depth in node_depths(draft)]
            for answer, draft in zip(answers, drafts, strict=True)
        ]
        return to_device(positions, self.device), tree_masks(drafts, self.device)

    def _choose(
        self, logits: Tensor, answers: list[Answer], drafts: list[Draft], positions: Tensor, tree_mask: Tensor
    ) -> list[list[int]]:
        """The target's token after each node."""
        if any(answer.request.penalties != NO_PENALTIES for answer in answers):
            logits = penalize(logits, answers, drafts, tree_mask)
        chosen = []
        for sampling, rows in alike([self._sampling(answer.request) for answer in answers]):
            if sampling.temperature == 0:
                chosen.append(argmax(logits[rows]))
            else:
                seeds = to_device([answer.request.seed for answer in answers[rows]], self.device)
                chosen.append(choose(logits[rows], seeds, positions[rows] + 1, drafts[rows], self.vocabulary, sampling))
        return [tokens for part in chosen for tokens in part.tolist()]

    def _sampling(self, request: Request) -> Sampling:
        return request.sampling or self.settings.sampling

    def features(self, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The normed last state and the taps at every position of a known text."""
        return self.read([tokens])[0]

    @torch.inference_mode()
    def read(self, texts: Sequence[Sequence[int]]) -> list[tuple[Tensor, Tensor]]:
        """The `features` of several texts in one pass."""
        self.target.reserve(len(texts), max(map(len, texts)))
        states, taps = self.target.prefill(self._pad(texts), self.taps, first_row=0, start=0)
        if not states.isfinite().all():  # no mask hides a NaN, so it would spoil the texts after these
            self.target.release()
        return [(states[row, : len(text)], taps[row, : len(text)]) for row, text in enumerate(texts)]

    def _pad(self, texts: Sequence[Sequence[int]]) -> Tensor:
        """On the right, where causal attention never looks."""
        longest = max(map(len, texts))
        return to_device([[*text, *[0] * (longest - len(text))] for text in texts], self.device)


def _verdict(answer: Answer, node: int, tokens: list[int], taps: Tensor) -> Verdict:
    return Verdict(answer.index, answer.request.seed, node, tokens, taps, answer.request.sampling)


def _common_prefix(requests: Sequence[Request]) -> list[int]:
    """Without a prompt's last token, whose logits each request needs."""
    columns = zip(*(request.prompt[:-1] for request in requests), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
