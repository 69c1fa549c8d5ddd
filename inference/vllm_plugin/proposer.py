"""For vLLM 0.32's method `custom_class`. It hands over no taps, so the drafter must be a language model."""

from collections import defaultdict
from typing import Any

import numpy as np
from vllm.distributed import get_tp_group

from foredraft.inference.vllm_plugin.remote import RemoteDrafter, RemoteRequest


class Proposer:
    """vLLM moves requests between rows and does not name them, so they are known by their texts."""

    def __init__(self, vllm_config: Any) -> None:
        self.ranks = get_tp_group()
        options = vllm_config.additional_config.get("foredraft", {})
        self.remote = RemoteDrafter(vllm_config, options, taps=()) if self.ranks.is_first_rank else None
        self.by_text: dict[bytes, list[RemoteRequest]] = {}

    def load_model(self, target: Any) -> None:
        """The service holds the drafter."""

    def propose(self, sampled: list[list[int]], lengths: np.ndarray, tokens: np.ndarray, **_: Any) -> list[list[int]]:
        """A row of `tokens` ends with its `sampled` ones, of which it has none while its prompt is being read."""
        requests = {}
        if self.remote:
            requests = self._follow(sampled, lengths, tokens)
            self.remote.draft(list(requests.values()))
        drafts = [list(requests[row].draft) if row in requests else [] for row in range(len(sampled))]
        return self.ranks.broadcast_object(drafts)

    def _follow(self, sampled: list[list[int]], lengths: np.ndarray, tokens: np.ndarray) -> dict[int, RemoteRequest]:
        """By row. A request that has missed a step counts as new."""
        requests, by_text = {}, defaultdict(list)
        for row, new in enumerate(sampled):
            if not new:
                continue
            text = tokens[row, : lengths[row]]
            if request := self._claim(text[: -len(new)], accepted=new[:-1]):
                request.tokens += new
            else:
                request = RemoteRequest(text.tolist())
            requests[row] = request
            by_text[text.tobytes()].append(request)
        self.by_text = by_text
        return requests

    def _claim(self, earlier_text: np.ndarray, accepted: list[int]) -> RemoteRequest | None:
        """Requests with equal texts may have had different drafts."""
        alike = self.by_text.get(earlier_text.tobytes(), [])
        for request in alike:
            if request.draft[: len(accepted)] == accepted:
                alike.remove(request)
                return request
        return None
