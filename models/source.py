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
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from foredraft.models.errors import ForedraftError, first_line
from foredraft.models.formats.weights import Weights, read_object
from foredraft.models.layers import Rope, Sizes

FAMILIES = (
    *("deepseek_v3", "glm4_moe", "llama", "mimo", "ministral", "mistral", "mixtral"),
    *("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"),
)
NEUTRAL_PENALTIES = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
SIGNS = 1024


class Source:
    """`key` is the setting that named the model, for error messages."""

    def __init__(self, name: str, key: str = "target.name") -> None:
        self.weights = weights = Weights(name, key, drafter=False)
        self.name = weights.name
        with self.reading():
            self.family, self.config = _read_config(weights)
        if self.family not in FAMILIES:
            raise ForedraftError(f"{key}={name} is of type {self.family}; supported are {', '.join(FAMILIES)}")
        if self.config.rope_parameters["rope_type"] == "longrope":
            raise ForedraftError(f"{key}={name} uses longrope, whose cached keys change with the length")
        self.fp8_block = weights.fp8_block
        if weights.config.get("quantization_config") and not self.fp8_block:
            raise ForedraftError(f"{key}={name} is quantised, and not as block FP8: name the model it was made from")
        self.template: dict[str, Any] = {}  # arguments of the chat template
        self.layers: int = self.config.num_hidden_layers
        self.context: int = self.config.max_position_embeddings

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            raise ForedraftError(f"{self.weights.label} cannot be read: {first_line(error)}") from error

    @cached_property
    def sizes(self) -> Sizes:
        config = self.config
        return Sizes(
            vocabulary=config.vocab_size,
            hidden=config.hidden_size,
            mlp=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            eps=config.rms_norm_eps,
        )

    def rope(self, parameters: dict[str, Any] | None = None, head_dim: int | None = None) -> Rope:
        """The target's, unless a drafter has other RoPE parameters."""
        config = copy.deepcopy(self.config)
        config.rope_parameters = dict(parameters or config.rope_parameters)
        config.head_dim = head_dim or self.sizes.head_dim
        settings, width = config.rope_parameters, config.head_dim
        if parameters or self.family == "glm4_moe":  # the other families ignore this key
            width = int(width * settings.get("partial_rotary_factor", 1))
        with torch.device("cpu"):
            if settings["rope_type"] == "default":
                return Rope(1 / settings["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0)
            return Rope(*ROPE_INIT_FUNCTIONS[settings["rope_type"]](config))

    @cached_property
    def tokenizer(self) -> Any:
        """Not in Mistral's own format, in which an instruct model seems to have no chat template."""
        with self.reading():
            return AutoTokenizer.from_pretrained(
                self.name, config=self.config, trust_remote_code=False, mistral_format=False
            )

    @cached_property
    def _generation(self) -> dict[str, Any]:
        file = self.weights.find("generation_config.json")
        return read_object(file) if file else {"eos_token_id": self.config.eos_token_id}

    @cached_property
    def _listed_stops(self) -> frozenset[int]:
        stops = self._generation.get("eos_token_id")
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
            if (value := self._generation.get(key)) in (None, neutral):
                continue
            lowest, highest = (0.01, 100) if key == "repetition_penalty" else (-2, 2)
            if not isinstance(value, int | float) or not lowest <= value <= highest:
                raise ForedraftError(
                    f"{self.weights.label} has {key}={value!r} in generation_config.json: "
                    f"it must be a number from {lowest} to {highest}"
                )
            penalties[key] = float(value)
        return penalties

    def embedding(self) -> Tensor:
        return self._matrix("model.embed_tokens.weight")

    def head(self) -> Tensor:
        return self.embedding() if self.tied else self._matrix("lm_head.weight")

    @cached_property
    def tied(self) -> bool:
        """As in transformers, a stored head counts even if the config says that it is tied."""
        return self.config.tie_word_embeddings and (
            "lm_head.weight" not in self.weights or torch.equal(self._matrix("lm_head.weight"), self.embedding())
        )

    def _matrix(self, name: str) -> Tensor:
        return self.weights.tensor(name, (self.sizes.vocabulary, self.sizes.hidden))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of a few rows, whatever their dtype and sharding. It needs few files, and misses some fine-tunes."""
        parts = "self_attn.q", "self_attn.v", "self_attn.o", "mlp.up", "mlp.down"
        names = [f"model.layers.{self.layers - 1}.{part}_proj.weight" for part in parts]
        last_layer = [self.weights.tensor(name) for name in names if name in self.weights]
        first_rows = [matrix[:16] for matrix in (self.embedding(), self.head(), *last_layer)]
        digest = hashlib.sha256(f"{self.layers} {self.sizes.vocabulary}".encode())
        for tensor in (*first_rows, self.weights.tensor("model.norm.weight")):
            digest.update(tensor.bfloat16().float().numpy().tobytes())
        return digest.hexdigest()[:16]

    @cached_property
    def digest(self) -> str:
        """A hash of every byte of the weights' files."""
        return _short_hash(self.weights.file_hashes())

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
        return {
            "target.name (weights)": self.fingerprint,
            "target.name (files of weights)": self.digest,
            "target.name (sizes)": list(astuple(self.sizes)),
            "target.name (vocabulary)": self._vocabulary_digest,
            "target.name (RoPE)": json.dumps(self.config.rope_parameters, sort_keys=True),
            "target.name (context and window)": [self.context, *window],
            "target.name (stop tokens)": sorted(self._listed_stops),
            "target.name (end token)": self.tokenizer.eos_token_id,
            "target.name (penalties)": json.dumps(self.penalties, sort_keys=True),
            "target.template": json.dumps(self.template, sort_keys=True),
        }

    @property
    def files(self) -> dict[str, str]:
        """The file that holds each tensor. A dry run answers this without fetching any."""
        return self.weights.files


def _short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _read_config(weights: Weights) -> tuple[str, Any]:
    """MiMo's own code, which is never run, is Qwen2 with an MTP module beside it."""
    if weights.config.get("model_type") == "mimo":
        kept = {key: value for key, value in weights.config.items() if key not in ("auto_map", "model_type")}
        return "mimo", AutoConfig.for_model("qwen2", **kept)
    config = AutoConfig.from_pretrained(weights.name, trust_remote_code=False)
    return config.model_type, config
