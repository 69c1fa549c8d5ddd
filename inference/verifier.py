"""The target's side of a round: read prompts, and verify drafts in one pass."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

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
from foredraft.inference.sampling import accept, argmax, choose
from foredraft.inference.settings import DecodeSettings
from foredraft.inference.target import Target
from foredraft.models.common.hardware import to_device

PADDED_PROMPT_TOKENS = 1024  # prompts that join together are read together, up to this many tokens


class Verifier:
    def __init__(self, target: Target) -> None:
        self.target, self.device = target, target.device
        self.settings = DecodeSettings()
        self.taps: tuple[int, ...] = ()
        self.vocabulary: Tensor | None = None
        self.penalized = False
        # What all prompts of a batch start with, a system prompt as a rule, is read only once.
        self.prefix_length = 0
        self.prefix_taps: Tensor | None = None

    def configure(self, settings: DecodeSettings, taps: tuple[int, ...] = (), vocabulary: Tensor | None = None) -> None:
        """`taps` and `vocabulary` are the drafter's, if there is one."""
        self.settings, self.taps = settings, taps
        self.vocabulary = None if vocabulary is None else vocabulary.to(self.device)

    def begin(self, requests: Sequence[Request], rows: int, slots: int) -> None:
        self.target.reserve(rows, slots)
        self.require_pass(rows, 1 if self.settings.mode == "ar" else self.settings.size + 1)
        self.penalized = any(request.penalties != NO_PENALTIES for request in requests)
        prefix = _common_prefix(requests) if rows > 1 else []
        self.prefix_length, self.prefix_taps = len(prefix), None
        if prefix:
            _, taps = self.target.prefill(to_device([prefix], self.device), self.taps, first_row=0, start=0)
            self.prefix_taps = taps[0]
            self.target.share_prefix(len(prefix), rows)

    def require_pass(self, requests: int, rows: int) -> None:
        """Refuse a pass whose logits cannot fit."""
        needed = logit_bytes(requests * rows, self.target.sizes.vocabulary, sampled=self.settings.temperature > 0)
        require_memory(needed, self.device, f"verifying {rows} tokens for each of {requests} requests")

    def join(self, active: list[Answer], joining: list[Answer]) -> list[Verdict]:
        """Prefill the joining requests. Each verdict has the prompt and the answer's first token."""
        self.target.arrange([answer.index for answer in active + joining])
        verdicts: list[Verdict] = []
        for group in self._groups(joining):
            verdicts += self._prefill(group, first_row=len(active) + len(verdicts))
        return verdicts

    def _groups(self, joining: list[Answer]) -> Iterator[list[Answer]]:
        group: list[Answer] = []
        for answer in joining:
            longest = max(member.length for member in [*group, answer]) - self.prefix_length
            if group and longest * (len(group) + 1) > PADDED_PROMPT_TOKENS:
                yield group
                group = []
            group.append(answer)
        yield group

    def _prefill(self, group: list[Answer], first_row: int) -> Iterator[Verdict]:
        prompts = [answer.request.prompt[self.prefix_length :] for answer in group]
        states, taps = self.target.prefill(self._pad(prompts), self.taps, first_row, self.prefix_length)
        last_states = states[list(range(len(group))), [len(prompt) - 1 for prompt in prompts]]
        drafts = [NO_DRAFT] * len(group)
        logits = self.target.logits(last_states[:, None])
        chosen = self._choose(logits, group, drafts, *self._place(group, drafts))
        for row, (answer, (token,)) in enumerate(zip(group, chosen, strict=True)):
            prompt_taps = taps[row, : len(prompts[row])]
            if self.prefix_taps is not None:
                prompt_taps = torch.cat([self.prefix_taps, prompt_taps])
            yield Verdict(answer.index, answer.request.seed, 0, [*answer.request.prompt, token], prompt_taps)

    def verify(self, active: list[Answer], drafts: list[Draft]) -> list[Verdict]:
        """Node 0 of each draft is the answer's last token, which the target has not read yet."""
        self.target.arrange([answer.index for answer in active])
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
            verdicts.append(Verdict(answer.index, answer.request.seed, path[-1], tokens, path_taps))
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
        if self.penalized:
            logits = penalize(logits, answers, drafts, tree_mask)
        if self.settings.temperature == 0:
            return argmax(logits).tolist()
        seeds = to_device([answer.request.seed for answer in answers], self.device)
        return choose(logits, seeds, positions + 1, drafts, self.vocabulary, self.settings).tolist()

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


def _common_prefix(requests: Sequence[Request]) -> list[int]:
    """Without a prompt's last token, whose logits each request needs."""
    columns = zip(*(request.prompt[:-1] for request in requests), strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
