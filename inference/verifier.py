"""The target's side of a round: read prompts, and judge drafts in one pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from foredraft.inference.messages import NO_DRAFT, NO_PENALTIES, Answer, Draft, Request, Verdict, padded, tree_masks
from foredraft.inference.penalties import penalize
from foredraft.inference.runtime.kv_cache import KVCache, require_memory
from foredraft.inference.runtime.memory import logit_bytes
from foredraft.inference.sampling import accept, argmax, choose
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.hardware import to_device
from foredraft.models.layers import Context
from foredraft.models.targets.fused import FusedModel

PADDED_PROMPT_TOKENS = 1024  # prompts that join together are read together, up to this many tokens


class Verifier:
    def __init__(self, target: FusedModel) -> None:
        self.target = target
        self.cache = KVCache(target.stack)
        self.device = self.cache.device
        self.penalized = False
        self.configure(DecodeSettings())

    def configure(self, settings: DecodeSettings, taps: tuple[int, ...] = (), vocabulary: Tensor | None = None) -> None:
        """`taps` and `vocabulary` are the drafter's, if there is one."""
        self.settings, self.taps = settings, taps
        self.vocabulary = None if vocabulary is None else vocabulary.to(self.device)
        self._read, self.judge = _Pass(self.target, taps, head=False), _Pass(self.target, taps, head=True)

    def begin(self, requests: Sequence[Request], rows: int, slots: int) -> None:
        self.cache.reserve(rows, slots)
        self.require_pass(rows, 1 if self.settings.mode == "ar" else self.settings.size + 1)
        self.penalized = any(request.penalties != NO_PENALTIES for request in requests)
        # What all prompts start with, a system prompt as a rule, is read once for all the rows of a batch.
        columns = zip(*(request.prompt[:-1] for request in requests), strict=False) if rows > 1 else ()
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        self.shared, self.shared_taps = len(shared), None
        if shared:
            _, taps = self.cache.fill(self._read, 0, 0, to_device([shared], self.device))
            self.shared_taps = taps[0]
            for kv in self.cache.parts:
                kv[:, 1:rows, :, :, : self.shared] = kv[:, :1, :, :, : self.shared]

    def require_pass(self, requests: int, rows: int) -> None:
        """Refuse a pass whose logits cannot fit."""
        needed = logit_bytes(requests * rows, self.cache.sizes.vocabulary, sampled=self.settings.temperature > 0)
        require_memory(needed, self.device, f"verifying {rows} tokens for each of {requests} requests")

    def join(self, active: list[Answer], joining: list[Answer]) -> list[Verdict]:
        self.cache.arrange([answer.index for answer in active + joining])
        verdicts: list[Verdict] = []
        for group in self._groups(joining):
            prompts = [answer.request.prompt[self.shared :] for answer in group]
            tokens = to_device([p + [0] * (max(map(len, prompts)) - len(p)) for p in prompts], self.device)
            states, taps = self.cache.fill(self._read, len(active) + len(verdicts), self.shared, tokens)
            last = states[list(range(len(group))), [len(prompt) - 1 for prompt in prompts]]
            drafts = [NO_DRAFT] * len(group)
            chosen = self._choose(self.target.head(last[:, None]), group, drafts, tree_masks(drafts, self.device))
            for answer, prompt, own, (token,) in zip(group, prompts, taps, chosen, strict=True):
                own = own[: len(prompt)]
                own = own if self.shared_taps is None else torch.cat([self.shared_taps, own])
                verdicts.append(Verdict(answer.index, answer.request.seed, 0, [*answer.request.prompt, token], own))
        return verdicts

    def _groups(self, joining: list[Answer]) -> Iterator[list[Answer]]:
        group: list[Answer] = []
        for answer in joining:
            longest = max(member.length for member in [*group, answer]) - self.shared
            if group and longest * (len(group) + 1) > PADDED_PROMPT_TOKENS:
                yield group
                group = []
            group.append(answer)
        yield group

    def verify(self, active: list[Answer], drafts: list[Draft]) -> list[Verdict]:
        self.cache.arrange([answer.index for answer in active])
        level = padded(drafts)
        rows = [[answer.tokens[-1], *draft.tokens] for answer, draft in zip(active, level, strict=True)]
        tree_mask = tree_masks(level, self.device)
        view = self.cache.view([answer.length - 1 for answer in active])
        logits, taps = view.run(self.judge, tree_mask, to_device(rows, self.device))
        verdicts = []
        for row, chosen in enumerate(self._choose(logits, active, level, tree_mask)):
            answer, path = active[row], accept(drafts[row], chosen)
            if path[-1] < len(path):
                own = taps[row, : len(path)]
            else:  # a tree's path is scattered over its nodes: close the gaps
                own = taps[row, path]
                for tail in (kv[:, row, :, :, answer.length - 1 :] for kv in self.cache.parts):
                    tail[..., : len(path), :] = tail[..., path, :]
            verdicts.append(Verdict(answer.index, answer.request.seed, path[-1], [chosen[n] for n in path], own))
        return verdicts

    def _choose(self, logits: Tensor, answers: list[Answer], drafts: list[Draft], tree_mask: Tensor) -> list[list[int]]:
        if self.penalized:
            logits = penalize(logits, answers, drafts, tree_mask)
        if self.settings.temperature == 0:
            return argmax(logits).tolist()
        seeds, ends = to_device([[a.request.seed, a.length] for a in answers], self.device).unbind(1)
        positions = ends[:, None] + tree_mask.sum(-1) - 1
        return choose(logits, seeds, positions, drafts, self.vocabulary, self.settings).tolist()

    def features(self, tokens: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The normed last state and the taps at every position of a known text."""
        return self.read([tokens])[0]

    @torch.inference_mode()
    def read(self, texts: Sequence[Sequence[int]]) -> list[tuple[Tensor, Tensor]]:
        """The `features` of several texts in one pass. Padding comes after a text, where none of it looks."""
        longest = max(map(len, texts))
        self.cache.reserve(len(texts), longest)
        tokens = to_device([[*text, *[0] * (longest - len(text))] for text in texts], self.device)
        states, taps = self.cache.fill(self._read, 0, 0, tokens)
        if not states.isfinite().all():  # no mask hides a NaN, so it would spoil the texts after these
            self.cache.release()
        return [(states[row, : len(text)], taps[row, : len(text)]) for row, text in enumerate(texts)]


@dataclass(frozen=True)
class _Pass:
    """A step of the target. Equal passes compare equal, so their CUDA graphs outlive a change of mode."""

    target: FusedModel
    taps: tuple[int, ...]
    head: bool

    def __call__(self, context: Context, tokens: Tensor) -> tuple[Tensor, Tensor]:
        state, taps = self.target(tokens, context, self.taps)
        return self.target.head(state) if self.head else state, taps
