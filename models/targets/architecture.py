"""What transformers knows of a target from its config alone: its class, its sizes and the form of its logits."""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedModel,
)

from foredraft.models.errors import ForedraftError
from foredraft.models.formats.weights import Weights
from foredraft.models.layers import Sizes

DENSE_FAMILIES = ("llama", "mimo", "ministral", "mistral", "qwen2", "qwen3")  # whose layer is ours
ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")  # those that our layers have
USUAL_HEAD_DIM = 64
USUAL_CONTEXT = 2**15  # for a model without positions, which states none


def read_config(weights: Weights, remote_code: bool) -> Any:
    """MiMo's own code, which is never run, is Qwen2 with an MTP module beside it."""
    model_type = weights.config.get("model_type")
    if model_type == "mimo":
        kept = {key: value for key, value in weights.config.items() if key not in ("auto_map", "model_type")}
        return AutoConfig.for_model("qwen2", **kept)
    if model_type not in CONFIG_MAPPING and not remote_code:
        if "auto_map" in weights.config:
            raise ForedraftError(
                f"{weights.label} needs its own code to run: if you trust that, "
                "set target.name to it and add target.trust_remote_code=true"
            )
        raise ForedraftError(f"{weights.label} is of type {model_type}, which is not in transformers: upgrade that")
    config = AutoConfig.from_pretrained(weights.name, trust_remote_code=remote_code)
    vars(config).pop("transformers_weights", None)  # it names another file of weights, which may be a pickle
    return config


def auto_class(config: Any, label: str, with_vision: bool = False) -> Any:
    """The one that builds the model. It leaves out a vision tower where it can, unless that is asked for."""
    kind, text = type(config), config.get_text_config(decoder=True)
    causal = kind in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    sees = kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    encoder = kind in MODEL_FOR_MASKED_LM_MAPPING or not getattr(text, "is_causal", True)
    if encoder or config.is_encoder_decoder or not (causal or sees):
        raise ForedraftError(
            f"{label} is of type {config.model_type}, not a decoder-only language model: name one that generates text"
        )
    return AutoModelForImageTextToText if sees and (with_vision or not causal) else AutoModelForCausalLM


def text_decoder(model: Any) -> Any:
    """The part that goes from tokens to normed last states."""
    decoder = model.get_decoder()
    has_head = decoder.get_output_embeddings() is not None
    return next(part for part in decoder.children() if isinstance(part, PreTrainedModel)) if has_head else decoder


def decoder_layers(model: Any) -> list[nn.Module]:
    decoder = text_decoder(model)
    lists = [module for module in decoder.modules() if isinstance(module, nn.ModuleList)]
    heaviest = max(lists, key=lambda layers: sum(parameter.numel() for parameter in layers.parameters()))
    return list(heaviest)[: decoder.config.num_hidden_layers]


def llama_sizes(config: Any) -> Sizes:
    """Of a Llama layer that is like the target's first. A size that the family lacks follows from its width."""
    first = config.per_layer_config[0]

    def size(*names: str) -> Any:
        values = [getattr(first, name, None) for name in names]
        return next((value[0] if isinstance(value, list) else value for value in values if value), None)

    hidden = config.hidden_size
    heads = size("num_attention_heads") or max(1, hidden // USUAL_HEAD_DIM)
    return Sizes(
        vocabulary=config.vocab_size,
        hidden=hidden,
        mlp=size("intermediate_size") or 4 * hidden,
        heads=heads,
        kv_heads=size("num_key_value_heads") or heads,
        head_dim=size("head_dim") or hidden // heads,
        eps=size("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps") or 1e-6,
    )


def llama_rope(config: Any) -> dict[str, Any]:
    """RoPE parameters for a Llama layer, as near as can be to those of the target's layers with full attention."""
    rope = dict(getattr(config, "rope_parameters", None) or {})
    if by_layer_type := [value for value in rope.values() if isinstance(value, dict)]:
        rope = dict(rope.get("full_attention") or by_layer_type[0])
    if rope.get("rope_type") not in ROPE_TYPES:
        return {"rope_type": "default", "rope_theta": rope.get("rope_theta") or 10000.0}
    if config.model_type != "glm4_moe":  # whose drafters rotate only part of a head, as it does
        rope.pop("partial_rotary_factor", None)
    return {key: value for key, value in rope.items() if not key.startswith(("mrope_", "llama_4_"))}


def context_length(config: Any) -> int:
    """Past its original length, LongRoPE changes the keys of all earlier tokens, so texts end there."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        return rope["original_max_position_embeddings"]
    stated = getattr(config, "max_position_embeddings", None)
    return stated if stated and stated > 0 else USUAL_CONTEXT


@dataclass(frozen=True)
class LogitTransform:
    """What a model makes of the product of its last state and its head's matrix."""

    scale: float = 1.0
    cap: float | None = None
    bias: Tensor | None = None  # [vocabulary], added first

    def __call__(self, products: Tensor) -> Tensor:
        logits = products if self.bias is None else products + self.bias.to(products)
        if self.scale != 1:
            logits = logits * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def without_bias(self) -> "LogitTransform":
        return replace(self, bias=None)

    def select(self, columns: Tensor | slice) -> "LogitTransform":
        """For a head with only these rows."""
        if self.bias is None:
            return self
        return replace(self, bias=self.bias[columns.cpu() if isinstance(columns, Tensor) else columns])


class _DecoderOutput(tuple):
    """A last state, and None for whatever else a model asks of its decoder's output."""

    def __getattr__(self, name: str) -> Tensor | None:
        return self[0] if name == "last_hidden_state" else None


def scale_and_cap(skeleton: Any) -> LogitTransform:
    """Each family names and applies these in its own way, so they are read off its forward pass.

    That runs with no layers, and with a head that gives a tiny product and a huge one.
    """
    model = copy.deepcopy(skeleton)
    tiny, huge = 2.0**-40, 2.0**60
    state = torch.ones(1, 1, model.get_output_embeddings().weight.shape[1], dtype=torch.float64)
    for module in text_decoder(model), model.base_model:
        if module.get_output_embeddings() is None:
            module.forward = lambda *_, **__: _DecoderOutput([state])
    model.get_output_embeddings().forward = lambda x: x[..., :1] * x.new_tensor([tiny, huge])
    small, large = model(input_ids=torch.zeros(1, 1, dtype=torch.long)).logits.flatten().tolist()
    scale = small / tiny
    return LogitTransform(scale, cap=large if large < huge * scale / 2 else None)
