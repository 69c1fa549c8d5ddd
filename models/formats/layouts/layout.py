"""What import and export ask of a layout, and the parts that layouts share."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from foredraft.models.errors import ForedraftError
from foredraft.models.formats.weights import Weights
from foredraft.models.layers import Sizes
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source

SIZE_KEYS = {
    "vocabulary": "vocab_size",
    "hidden": "hidden_size",
    "mlp": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "eps": "rms_norm_eps",
}


class Manifest(NamedTuple):
    """What a drafter's files hold."""

    settings: DrafterSettings
    vocabulary: Tensor
    format: str  # whose spelling the tensors have
    names: set[str]  # those of the file's tensors that must be the drafter's weights


class Layout:
    formats: tuple[str, ...]
    max_shard_bytes = sys.maxsize  # an export is one file, unless all its runtimes read shards

    def recognises(self, config: dict[str, Any]) -> bool:
        raise NotImplementedError

    def named_target(self, weights: Weights) -> str | None:
        return None

    def read(self, weights: Weights, target: Source) -> Manifest:
        """The inverse of `config` and `extras`."""
        raise NotImplementedError

    def tensors(self, drafter: Any, format: str) -> dict[str, Tensor]:
        """Views of the drafter's weights, by the layout's names. Export writes them, and import fills them."""
        raise NotImplementedError

    def expected(self, drafter: Any, manifest: Manifest) -> dict[str, Tensor]:
        """Those of the views that the file must hold, under the names that it gives them."""
        return self.tensors(drafter, manifest.format)

    def fill(self, drafter: Any, manifest: Manifest, weights: Weights) -> None:
        weights.fill(self.expected(drafter, manifest))

    def quantise(self, drafter: Any, origin: Weights) -> dict[str, Tensor]:
        """The tensors that the runtime wants in FP8, and their scales. The drafter is rounded to match."""
        return {}

    def conventions(self, settings: Any) -> dict[str, Any]:
        """Settings that the runtime's config has no keys for. An export notes them, for our import."""
        return {}

    def extras(self, drafter: Any, format: str, origin: Weights) -> dict[str, Tensor]:
        """What else the runtime wants in the file. `origin` is where the drafter was read from."""
        return {}

    def config(self, drafter: Any, format: str, k: int) -> dict[str, Any]:
        raise NotImplementedError

    def needs(self, settings: Any, target: Source, format: str) -> Iterator[tuple[str, Any]]:
        """The values that keys under `drafter` must have, for the runtime to compute what we do."""
        yield from ()

    def max_k(self, settings: Any) -> int | None:
        """The most tokens that the runtime can draft in a round."""
        return None


def layer_config(sizes: Sizes, rope: dict[str, Any], layers: int, target: Source) -> dict[str, Any]:
    """The keys that Llama's and Qwen's configs share."""
    config = {
        "dtype": str(target.config.dtype or target.full_config.dtype or "bfloat16").removeprefix("torch."),
        **{key: getattr(sizes, size) for size, key in SIZE_KEYS.items()},
        "num_hidden_layers": layers,
        "hidden_act": "silu",
        # SGLang refuses a drafter with less than the target states, and under LongRoPE our context is less.
        "max_position_embeddings": max(target.context, getattr(target.config, "max_position_embeddings", None) or 0),
        "tie_word_embeddings": False,
        # In the spellings of transformers 5 and of transformers 4.
        "rope_parameters": rope,
        "rope_theta": rope["rope_theta"],
    }
    if rope["rope_type"] != "default":
        config["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
    return config


def speculators_section(algorithm: str, target: Source, k: int) -> dict[str, Any]:
    """What speculators' format holds under `speculators_config`."""
    return {
        "algorithm": algorithm,
        "default_proposal_method": "greedy",
        "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": k}],
        "verifier": {"name_or_path": target.weights.name, "architectures": target.full_config.architectures or []},
    }


def check_target(weights: Weights, target: Source, **declared: int) -> None:
    """`declared` holds the sizes of the target that the drafter's config gives away."""
    for size, value in declared.items():
        if value != (actual := getattr(target.sizes, size)):
            raise ForedraftError(
                f"{weights.label} was made for another target: one with {SIZE_KEYS[size]} {value}, "
                f"where target.name={target.name} has {actual}"
            )
