"""A model folder or hub id: its config, tokenizer and single tensors, without loading the model."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS
from transformers.utils import cached_file

from foredraft.models.errors import ForedraftError, first_line
from foredraft.models.files import read_json
from foredraft.models.layers import Rope, Sizes

FAMILIES = ("llama", "ministral", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")


class Source:
    """`key` is the setting that named the model, for error messages."""

    def __init__(self, name: str, key: str = "target.name") -> None:
        self.local = Path(name).expanduser().is_dir()
        self.name = str(Path(name).expanduser().resolve()) if self.local else name
        self.key = key
        if not self.local and name.startswith((".", "/", "~")):
            raise ForedraftError(f"{key}={name}: no such folder")
        with self.reading():
            self.config = AutoConfig.from_pretrained(self.name, trust_remote_code=False)
        if self.config.model_type not in FAMILIES:
            raise ForedraftError(
                f"{key}={name} is of type {self.config.model_type}; supported are {', '.join(FAMILIES)}"
            )
        if self.config.rope_parameters["rope_type"] == "longrope":
            raise ForedraftError(f"{key}={name} uses longrope, whose cached keys change with the length")
        self.layers: int = self.config.num_hidden_layers
        self.context: int = self.config.max_position_embeddings

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            raise ForedraftError(f"{self.key}={self.name} cannot be read: {first_line(error)}") from error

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

    def rope(self) -> Rope:
        settings, width = self.config.rope_parameters, self.sizes.head_dim
        with torch.device("cpu"):
            if settings["rope_type"] == "default":
                return Rope(1 / settings["rope_theta"] ** (torch.arange(0, width, 2) / width), 1.0)
            return Rope(*ROPE_INIT_FUNCTIONS[settings["rope_type"]](self.config))

    @cached_property
    def tokenizer(self) -> Any:
        with self.reading():
            return AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        """What ends an answer in transformers' `generate`."""
        file = self._file("generation_config.json")
        stops = read_json(file).get("eos_token_id") if file else self.config.eos_token_id
        return frozenset([stops] if isinstance(stops, int) else stops or ())

    def embedding(self) -> Tensor:
        return self._tensor("model.embed_tokens.weight")

    def head(self) -> Tensor:
        return self.embedding() if self.config.tie_word_embeddings else self._tensor("lm_head.weight")

    @cached_property
    def fingerprint(self) -> str:
        """Tells targets apart, fine-tunes of one model too, whatever their names, dtypes and sharding."""
        digest = hashlib.sha256(f"{self.layers} {self.sizes.vocabulary}".encode())
        last_layer = self._tensor(f"model.layers.{self.layers - 1}.self_attn.v_proj.weight")
        for tensor in (self.embedding()[:64], last_layer[:64], self._tensor("model.norm.weight")):
            digest.update(tensor.bfloat16().float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def _tensor(self, name: str) -> Tensor:
        """Mapped from the file, so that only the rows in use take memory."""
        index = self._file("model.safetensors.index.json")
        file = self._file(read_json(index)["weight_map"].get(name, "") if index else "model.safetensors")
        if file is None:
            raise ForedraftError(f"{self.key}={self.name} has no safetensors file with {name}")
        with self.reading(), safe_open(file, "pt") as tensors:
            return tensors.get_tensor(name)

    def _file(self, name: str) -> Path | None:
        with self.reading():
            found = cached_file(self.name, name, _raise_exceptions_for_missing_entries=False)
        return Path(found) if found else None
