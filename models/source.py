"""A model folder or hub id: its sizes, tokenizer and single tensors, without loading the model."""

import copy
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from functools import cached_property
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoTokenizer, LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foredraft.models.errors import ForedraftError, first_line, unusable_config
from foredraft.models.formats.weights import Weights, read_object
from foredraft.models.layers import Rope, Sizes
from foredraft.models.targets import architecture
from foredraft.models.targets.adapter import ADAPTER_SCALE_KEYS, open_weights
from foredraft.models.targets.architecture import LogitTransform
from foredraft.models.targets.outer_weights import OuterWeights
from foredraft.models.targets.remote_code import is_trusted

NEUTRAL_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
SIGNS = 1024
INCIDENTAL_KEYS = ("_name_or_path", "dtype", "torch_dtype", "transformers_version", "use_cache")  # of a config
# Stored work identifies these families without a hash of their config.
KNOWN_BY_SIZES = (*architecture.DENSE_FAMILIES, "deepseek_v3", "glm4_moe", "mixtral", "qwen2_moe", "qwen3_moe")


class Source:
    """`key` is the setting that named the model, for error messages.

    Of an adapter, `weights` and the configs are those of its base. Of a vision-language model, `config` is that of
    the text side.
    """

    def __init__(self, name: str, key: str = "target.name") -> None:
        self.weights, self.adapter = open_weights(name, key)
        named = self.adapter or self.weights
        self.name, self.label = named.name, named.label
        self.remote_code = is_trusted(self.name)
        with self.reading():
            self.full_config = architecture.read_config(self.weights, self.remote_code)
        with_vision = bool(self.adapter and self.full_config.sub_configs and self.adapter.has_vision_class)
        self.auto_class = architecture.auto_class(self.full_config, self.label, with_vision)
        self.config = self.full_config.get_text_config(decoder=True)
        self.family: str = "mimo" if self.weights.config["model_type"] == "mimo" else self.config.model_type
        self.quantisation: dict[str, Any] = self.weights.quantisation
        self.fp8_block = self.weights.fp8_block
        self.template: dict[str, Any] = {}  # arguments of the chat template
        self.context = architecture.context_length(self.config)
        self.rope_parameters = architecture.llama_rope(self.config)

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            raise ForedraftError(f"{self.label} cannot be read: {first_line(error)}") from error

    @cached_property
    def sizes(self) -> Sizes:
        return architecture.llama_sizes(self.config)

    @cached_property
    def skeleton(self) -> Any:
        """transformers' model on the meta device, unquantised and without an adapter."""
        with unusable_config(self.label), torch.device("meta"):
            return self.auto_class.from_config(
                copy.deepcopy(self.full_config), trust_remote_code=self.remote_code, attn_implementation=None
            )

    @cached_property
    def decoder_layers(self) -> list[nn.Module]:
        return architecture.decoder_layers(self.skeleton)

    @property
    def layers(self) -> int:
        return len(self.decoder_layers)

    @cached_property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.skeleton.parameters())

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """What the target takes once loaded. A quantised one takes as much as its files."""
        return (self.quantisation and self.weights.stored_bytes) or self.parameters * dtype.itemsize

    def rope(self, parameters: dict[str, Any] | None = None, head_dim: int | None = None) -> Rope:
        """For our layers: the target's, unless a drafter has other RoPE parameters."""
        config = LlamaConfig()
        config.rope_parameters = settings = dict(parameters or self.rope_parameters)
        config.head_dim = head_dim or self.sizes.head_dim
        config.max_position_embeddings = self.context
        width = int(config.head_dim * settings.get("partial_rotary_factor", 1))
        with torch.device("cpu"):
            if settings["rope_type"] == "default":
                return Rope(1 / settings["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0)
            return Rope(*ROPE_INIT_FUNCTIONS[settings["rope_type"]](config))

    @cached_property
    def tokenizer(self) -> Any:
        """Not in Mistral's own format, in which an instruct model seems to have no chat template."""
        owner = self._owner_of("tokenizer_config.json")
        with self.reading():
            return AutoTokenizer.from_pretrained(
                owner.name,
                config=self.full_config,
                trust_remote_code=self.remote_code,
                mistral_format=False,
                clean_up_tokenization_spaces=False,
            )

    def _owner_of(self, file: str) -> Weights:
        """An adapter's own file counts before its base's."""
        return self.adapter if self.adapter and self.adapter.find(file) else self.weights

    @cached_property
    def generation(self) -> dict[str, Any]:
        """The generation config."""
        if file := self._owner_of("generation_config.json").find("generation_config.json"):
            return read_object(file)
        return {"eos_token_id": self.weights.config.get("eos_token_id") or getattr(self.config, "eos_token_id", None)}

    @cached_property
    def _listed_stops(self) -> frozenset[int]:
        stops = self.generation.get("eos_token_id")
        return frozenset([stops] if isinstance(stops, int) else stops or ())

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """What ends an answer in vLLM: the generation config's tokens, and the tokenizer's end token."""
        end = self.tokenizer.eos_token_id
        return self._listed_stops if end is None else self._listed_stops | {end}

    @cached_property
    def penalties(self) -> dict[str, float]:
        """Those of the generation config that have an effect."""
        penalties = {}
        for key, neutral in NEUTRAL_PENALTIES.items():
            if (value := self.generation.get(key)) in (None, neutral):
                continue
            lowest, highest = (0.01, 100) if key == "repetition_penalty" else (-2, 2)
            if not isinstance(value, int | float) or not lowest <= value <= highest:
                raise ForedraftError(
                    f"{self.label} has {key}={value!r} in generation_config.json: "
                    f"it must be a number from {lowest} to {highest}"
                )
            penalties[key] = float(value)
        return penalties

    @cached_property
    def outer(self) -> OuterWeights:
        return OuterWeights(self)

    def embedding(self) -> Tensor:
        """The matrix, without a scale that the family may apply."""
        return self.outer.embedding()

    def head(self) -> Tensor:
        """The matrix. `logit_transform` makes logits of its products."""
        return self.outer.head()

    @cached_property
    def logit_transform(self) -> LogitTransform:
        return self.outer.logit_transform()

    @cached_property
    def fingerprint(self) -> str:
        """A hash of a few rows, whatever their dtype and sharding. It needs few files, and misses some fine-tunes."""
        parts = "self_attn.q", "self_attn.v", "self_attn.o", "mlp.up", "mlp.down"
        names = [f"model.layers.{self.layers - 1}.{part}_proj.weight" for part in parts]
        last_layer = [self.weights.first_rows(name, 16) for name in names if name in self.files]
        tensors = [matrix[:16] for matrix in (self.embedding(), self.head(), *last_layer)]
        if "model.norm.weight" in self.files:
            tensors.append(self.weights.tensor("model.norm.weight"))
        digest = hashlib.sha256(f"{self.layers} {self.sizes.vocabulary}".encode())
        for tensor in tensors:
            digest.update(tensor.bfloat16().float().numpy().tobytes())
        if self.adapter:
            digest.update(json.dumps(self.adapter.file_hashes()).encode())
        return digest.hexdigest()[:16]

    @cached_property
    def digest(self) -> str:
        """A hash of every byte of the weights' files."""
        return _short_hash(self.weights.file_hashes() + (self.adapter.file_hashes() if self.adapter else []))

    @cached_property
    def signs(self) -> str:
        """The signs of entries across the embedding, in hex. A fine-tune keeps most, an unrelated model half."""
        entries = self.embedding()[:SIGNS].flatten()
        step = len(entries) // SIGNS | 1  # odd, so that it moves through the columns
        positive = entries[::step][:SIGNS] > 0
        return np.packbits(positive.numpy()).tobytes().hex()

    @cached_property
    def _vocabulary_digest(self) -> str:
        return _short_hash(sorted(self.tokenizer.get_vocab().items()))

    def identity(self) -> dict[str, Any]:
        """All about the target that its answers depend on."""
        window = [getattr(self.config, key, None) for key in ("sliding_window", "max_window_layers")]
        identity = {
            "target.name (weights)": self.fingerprint,
            "target.name (files of weights)": self.digest,
            "target.name (sizes)": list(astuple(self.sizes)),
            "target.name (vocabulary)": self._vocabulary_digest,
            "target.name (RoPE)": json.dumps(getattr(self.config, "rope_parameters", None), sort_keys=True),
            "target.name (context and window)": [self.context, *window],
            "target.name (stop tokens)": sorted(self._listed_stops),
            "target.name (end token)": self.tokenizer.eos_token_id,
            "target.name (penalties)": json.dumps(self.penalties, sort_keys=True),
            "target.template": json.dumps(self.template, sort_keys=True),
        }
        if self.adapter or self.weights.config["model_type"] not in KNOWN_BY_SIZES:
            identity["target.name (config)"] = self._config_digest
        return identity

    @property
    def _config_digest(self) -> str:
        """Each family has keys of its own that change its answers, and so has an adapter."""
        config = {key: value for key, value in self.weights.config.items() if key not in INCIDENTAL_KEYS}
        adapter = {key: (self.adapter.config if self.adapter else {}).get(key) for key in ADAPTER_SCALE_KEYS}
        return _short_hash(json.dumps([config, adapter], sort_keys=True))

    @property
    def files(self) -> dict[str, str]:
        """The file that holds each tensor. A dry run answers this without fetching any."""
        return self.weights.files


def _short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]
