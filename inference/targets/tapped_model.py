"""transformers' model, run with taps and without its head."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from foredraft.models.source import Source
from foredraft.models.targets.architecture import decoder_layers, text_decoder

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # it depends on the family and the release


class TappedModel:
    """The base of the targets that run on it."""

    def __init__(self, model: Any, source: Source) -> None:
        self.model: nn.Module = model
        self.decoder, self.head = text_decoder(model), model.get_output_embeddings()
        self.decoder_layers = decoder_layers(model)
        self.sizes, self.layers, self.context = source.sizes, source.layers, source.context
        embedding = model.get_input_embeddings().weight
        self.dtype: torch.dtype = model.dtype
        self.device: torch.device = embedding.device
        self.devices = tuple(dict.fromkeys([self.device, *(parameter.device for parameter in model.parameters())]))
        self._transform = source.logit_transform.without_bias()  # the head adds its own
        arguments = inspect.signature(self.decoder.forward).parameters
        self._cache_argument = next((name for name in CACHE_ARGUMENTS if name in arguments), CACHE_ARGUMENTS[-1])
        self._takes_positions = "position_ids" in arguments

    def close(self) -> None:
        """It holds only memory."""

    def logits(self, states: Tensor) -> Tensor:
        return self._transform(self.head(states)).to(self.device)

    def forward(
        self, tokens: Tensor, positions: Tensor, cache: Cache | None, taps: tuple[int, ...]
    ) -> tuple[Tensor, Tensor, Cache | None]:
        """The normed last states, the taps, and the cache, which the model makes if it is given none."""
        arguments: dict[str, Any] = {self._cache_argument: cache, "use_cache": True}
        if self._takes_positions:  # only padding and surplus drafts pass the end, and they must not stretch RoPE
            arguments["position_ids"] = positions.clamp(max=self.context - 1)
        tapped: dict[int, Tensor] = {}
        with ExitStack() as hooks:
            for tap in taps:
                if tap < self.layers:
                    hook = partial(_keep_input, tapped, tap)
                    hooks.enter_context(self.decoder_layers[tap].register_forward_pre_hook(hook, with_kwargs=True))
                elif tap == self.layers:
                    hook = partial(_keep_output, tapped, tap)
                    hooks.enter_context(self.decoder_layers[-1].register_forward_hook(hook))
            output = self.decoder(input_ids=tokens, **arguments)
        states = tapped[self.layers + 1] = output.last_hidden_state.to(self.device)
        by_tap = [self._one_stream(tapped[tap]).to(states) for tap in sorted(taps)]
        cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        return states, torch.cat(by_tap, dim=-1) if taps else states[..., :0], cache

    def _one_stream(self, state: Tensor) -> Tensor:
        """The mean of several residual streams. Gemma 3n stacks them in front, and hyper-connections last."""
        if hasattr(self.decoder.config, "altup_num_inputs"):
            return state.mean(0)
        streams = state.reshape(*state.shape[:2], -1, self.sizes.hidden)
        return state if streams.shape[2] == 1 else streams.mean(2)


def _keep_input(tapped: dict[int, Tensor], tap: int, _: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
    tapped[tap] = (args[0] if args else kwargs["hidden_states"]).clone()  # a layer may add to it in place


def _keep_output(tapped: dict[int, Tensor], tap: int, _: nn.Module, __: tuple, output: Tensor | tuple) -> None:
    tapped[tap] = output if isinstance(output, Tensor) else output[0]
