"""vLLM's requests as the service's client takes them. Nothing here depends on a release of vLLM."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from time import monotonic
from typing import Any

import torch
from torch import Tensor

from foredraft.inference.messages import Verdict
from foredraft.inference.service.client import History, ServiceSpeculator
from foredraft.inference.service.settings import ServeSettings
from foredraft.inference.settings import DecodeSettings
from foredraft.models.errors import require_choice
from foredraft.models.source import Source

OPTIONS = ("service", "service_keys", "service_timeout", "batch_size", "budget", "fanout", "glue", "fallback", "copy")
# The service reserves a whole context for each row, so it could not admit all of vLLM's hundreds.
DEFAULTS: dict[str, Any] = {"service": ServeSettings.address, "batch_size": 32}
IDLE = 10.0  # seconds without a round, after which the service may have ended the session

_numbers = count()


@dataclass(eq=False)
class RemoteRequest:
    """One of vLLM's requests."""

    tokens: list[int] = field(default_factory=list)  # that the client has not been given yet,
    taps: list[Tensor] = field(default_factory=list)  # and theirs
    history: History = field(default_factory=History)  # what it has been given
    draft: list[int] = field(default_factory=list)
    number: int = field(default_factory=lambda: next(_numbers))

    def take_verdict(self) -> Verdict:
        """Drafts are chains, so the last accepted node is the number of accepted tokens."""
        tokens, taps = self.tokens, self.taps
        self.tokens, self.taps = [], []
        rows = len(tokens) if len(self.history.text) else len(tokens) - 1
        return Verdict(self.number, 0, len(tokens) - 1, tokens, torch.cat(taps) if taps else torch.empty(rows, 0))


def connect(model: str, k: int, options: Mapping[str, Any], taps: Sequence[int] | None = None) -> ServiceSpeculator:
    """`options` are keys of `decode`. Drafts are greedy, since vLLM samples with noise of its own."""
    for key in options:
        require_choice("an option of Foredraft in vLLM", key, *OPTIONS)
    settings = DecodeSettings("ssd", k, **{**DEFAULTS, **options})
    client = ServiceSpeculator(settings, Source(model, "vLLM's model"))
    client.taps = None if taps is None else tuple(taps)
    client.connect(settings)
    return client


class RemoteDrafter:
    def __init__(self, vllm_config: Any, options: Mapping[str, Any], taps: Sequence[int]) -> None:
        model, k = vllm_config.model_config, vllm_config.speculative_config.num_speculative_tokens
        self.client = connect(model.model, k, options, taps)
        self.rows = min(self.client.given.batch_size, vllm_config.scheduler_config.max_num_seqs)
        self.slots = model.max_model_len
        self.idle_from = 0.0

    def draft(self, requests: list[RemoteRequest]) -> None:
        """Set the `draft` of each request that has just got new tokens. Only the oldest `rows` get one."""
        for request in requests:
            request.draft = []
        served = sorted(requests, key=lambda request: request.number)[: self.rows]
        if not served:
            return
        if monotonic() > self.idle_from:
            self.client.begin(self.client.given, self.rows, self.slots, None)
        # The client forgets a request that misses a round, but vLLM may only have let it wait.
        self.client.histories = {request.number: request.history for request in served}
        drafts = self.client.propose([request.take_verdict() for request in served])
        for request, draft in zip(served, drafts, strict=True):
            request.draft = draft.tokens
        self.idle_from = monotonic() + IDLE
