"""For vLLM 0.36's method `foredraft`, which hands over the taps and so takes any drafter."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.v1.worker.gpu.spec_decode.speculator import BaseSpeculator

from foredraft.inference.vllm_plugin.remote import RemoteDrafter, RemoteRequest
from foredraft.models.errors import ForedraftError

NO_TOKEN = -1  # vLLM's filling of a short draft


class Speculator(BaseSpeculator):
    """Each tensor-parallel rank has one. Only the first asks the service, so that all verify the same drafts."""

    def __init__(self, vllm_config: Any, device: torch.device) -> None:
        spec = vllm_config.speculative_config
        self.device, self.k = device, spec.num_speculative_tokens
        self.taps = spec.draft_model_config.hf_config.foredraft_taps
        if self.taps and vllm_config.cache_config.enable_prefix_caching:
            raise ForedraftError("the drafter needs every token's taps: start vLLM with --no-enable-prefix-caching")
        self.ranks = get_tp_group()
        options = spec.speculator_options or {}
        self.remote = RemoteDrafter(vllm_config, options, self.taps) if self.ranks.is_first_rank else None
        self.requests: dict[str, RemoteRequest] = {}

    def init_cudagraph_manager(self, cudagraph_mode: Any) -> None:
        """Nothing runs on vLLM's device."""

    def capture(self) -> None:
        """Nothing runs on vLLM's device."""

    def add_request(self, req_index: int, new_req_data: Any) -> None:
        """Also after a preemption. A request whose KV cache comes from elsewhere lacks taps, and gets no drafts."""
        self.requests.pop(new_req_data.req_id, None)
        if not (self.taps and new_req_data.num_computed_tokens):
            self.requests[new_req_data.req_id] = RemoteRequest(list(new_req_data.prefill_token_ids))

    def on_requests_finished(self, finished_req_ids: set[str]) -> None:
        for name in finished_req_ids:
            self.requests.pop(name, None)

    def shutdown(self) -> None:
        if self.remote:
            self.remote.client.close()
        super().shutdown()

    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: Tensor,
        aux_hidden_states: list[Tensor] | None,
        num_sampled: Tensor,
        num_rejected: Tensor,
        last_sampled: Tensor,
        *_: Any,
        dummy_run: bool = False,
        **__: Any,
    ) -> Tensor:
        drafts = torch.full((input_batch.num_reqs, self.k), NO_TOKEN)
        if dummy_run:
            return drafts.to(self.device)
        if self.remote:
            taps = self._taps([*(aux_hidden_states or ()), last_hidden_states], input_batch.num_tokens)
            requests = self._follow(input_batch, taps, num_sampled, num_rejected, last_sampled)
            self.remote.draft(list(requests.values()))
            for row, request in requests.items():
                drafts[row, : len(request.draft)] = torch.tensor(request.draft)
        return self.ranks.broadcast(drafts.to(self.device))

    def _taps(self, states: list[Tensor], tokens: int) -> Tensor | None:
        """[tokens, width], on the host, in a dtype that the protocol has."""
        if not self.taps:
            return None
        taps = torch.cat([state[:tokens] for state in states[: len(self.taps)]], dim=1)
        return taps.to("cpu", torch.bfloat16 if taps.dtype == torch.float16 else taps.dtype)

    def _follow(
        self, batch: Any, taps: Tensor | None, num_sampled: Tensor, num_rejected: Tensor, last_sampled: Tensor
    ) -> dict[int, RemoteRequest]:
        """Note what this step has settled. By row, the requests that have got new tokens."""
        bounds = pairwise(batch.query_start_loc[: batch.num_reqs + 1].tolist())
        inputs = batch.input_ids[: batch.num_tokens].tolist()
        bonus = last_sampled.flatten()[batch.idx_mapping].tolist()
        sampled, rejected = num_sampled.tolist(), num_rejected.tolist()
        grown = {}
        for row, (start, end) in enumerate(bounds):
            if (request := self.requests.get(batch.req_ids[row])) is None:
                continue
            end -= rejected[row]
            if taps is not None:
                request.taps.append(taps[start:end].clone())
            if sampled[row]:  # or else it is in the middle of its prompt
                accepted = inputs[end - (sampled[row] - 1) : end]
                request.tokens += [*accepted, bonus[row]]
                grown[row] = request
        return grown
