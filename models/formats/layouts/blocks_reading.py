"""What a published DFlash or DSpark means: its config read as vLLM reads it, or as speculators reads its own."""

from typing import Any

from foredraft.models.block_drafter import BlockSettings
from foredraft.models.drafters.dflash import DFlashSettings
from foredraft.models.drafters.dspark import DSparkSettings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.layouts.eagle3_reading import (
    EMBEDDING,
    HEAD,
    NOT_WEIGHTS,
    differs,
    draft_vocabulary,
    read_layer_config,
    read_rope,
    read_taps,
    stored_names,
)
from foredraft.models.formats.layouts.layout import SIZE_KEYS, Manifest, check_target
from foredraft.models.formats.weights import Weights
from foredraft.models.layer_settings import SIZES
from foredraft.models.source import Source

# Each has Qwen3's layers. Others with these words in their names have further parts, or other layers.
ARCHITECTURES = ("DFlashDraftModel", "Qwen3DSparkModel", "DSparkDraftModel", "LingDSparkModel")
# Keys that change what a runtime computes, with the only value that we do.
FIXED_KEYS = {
    "hidden_act": "silu",
    "markov_head_type": "vanilla",
    **dict.fromkeys(["use_aux_hidden_state", "rope_is_neox_style", "is_neox_style"], True),
    **dict.fromkeys(["attention_sink_bias", "add_swa_attention_sink_bias", "final_logit_softcapping"], False),
    **dict.fromkeys(["logit_scale", "output_multiplier", "input_embedding_scale", "attention_value_scale"], 1),
}
MASK_FILE = "mask_embedding.pt"


def family_name(config: dict[str, Any]) -> str:
    return str(config.get("speculators_model_type") or next(iter(config.get("architectures") or ()), ""))


def read_blocks(weights: Weights, target: Source) -> Manifest:
    tensors, config, layer = stored_names(weights), _flat_config(weights), read_layer_config(weights)
    _check_computable(weights, config)
    check_target(weights, target, vocabulary=layer.vocab_size, hidden=layer.hidden_size)
    vocabulary = draft_vocabulary(weights, target).sort().values
    sizes = {size: getattr(layer, SIZE_KEYS[size]) for size in SIZES}
    windows = _windows(config, layer.num_hidden_layers)
    causal = _causal(config, windows)
    shared: dict[str, Any] = {
        "layers": layer.num_hidden_layers,
        "vocabulary": len(vocabulary) if len(vocabulary) < target.sizes.vocabulary else None,
        "taps": read_taps(config, target) or sorted(config["aux_hidden_state_layer_ids"]),
        "block_size": config["block_size"],
        "sample_from_anchor": config.get("sample_from_anchor", "dspark" in family_name(config).lower()),
        "mask_token": int(config["mask_token_id"]),
        "attention_bias": bool(config.get("attention_bias")) and "layers.0.self_attn.q_proj.bias" in tensors,
        "windows": windows if any(windows) else None,
        "causal": causal if any(causal) else None,
        "rope": read_rope(layer, target),
        "own_embedding": EMBEDDING in tensors and differs(weights[tensors[EMBEDDING]], target.embedding()),
        **{size: value for size, value in sizes.items() if value != getattr(target.sizes, size)},
    }
    whole_head = shared["vocabulary"] is None
    shared["own_head"] = whole_head and HEAD in tensors and differs(weights[tensors[HEAD]], target.head())
    settings = _with_heads(config, tensors, shared)
    used = {
        EMBEDDING: settings.own_embedding,
        HEAD: settings.own_head or not whole_head,
        "confidence_head.": getattr(settings, "confidence", False),
    }
    unused = tuple(prefix for prefix, is_used in used.items() if not is_used)
    names = {stored for name, stored in tensors.items() if not (name.startswith(unused) or NOT_WEIGHTS.fullmatch(name))}
    return Manifest(settings, vocabulary, "vllm", names)


def _flat_config(weights: Weights) -> dict[str, Any]:
    """The keys of all levels side by side. A key that is null is as good as absent."""
    config = weights.config
    levels = config.get("transformer_layer_config"), config, config.get("dflash_config"), config.get("dspark_config")
    return {key: value for level in levels for key, value in (level or {}).items() if value is not None}


def _check_computable(weights: Weights, config: dict[str, Any]) -> None:
    if (name := family_name(config)) not in ("dflash", "dspark", *ARCHITECTURES):
        raise ForedraftError(f"{weights.label} is a {name}; supported are {', '.join(ARCHITECTURES)}")
    for key, value in FIXED_KEYS.items():
        if config.get(key, value) != value:
            raise ForedraftError(f"{weights.label} has {key}={config[key]} in its config.json, which is not supported")
    if weights.find(MASK_FILE):
        raise ForedraftError(f"{weights.label} has a mask embedding of its own, in {MASK_FILE}, which is not supported")


def _with_heads(config: dict[str, Any], tensors: dict[str, str], shared: dict[str, Any]) -> BlockSettings:
    """DeepSpec stores its DFlash as a DSpark of rank 0."""
    is_speculators_dspark = config.get("speculators_model_type") == "dspark"  # whose defaults are a whole DSpark
    rank = config.get("markov_rank", DSparkSettings.markov_rank if is_speculators_dspark else 0)
    if not rank:
        return DFlashSettings(**shared)
    confidence = config.get("enable_confidence_head", is_speculators_dspark) and "confidence_head.proj.bias" in tensors
    with_markov = config.get("confidence_head_with_markov", is_speculators_dspark)
    return DSparkSettings(**shared, markov_rank=rank, confidence=confidence, confidence_with_markov=with_markov)


def _windows(config: dict[str, Any], layers: int) -> list[int]:
    sliding = [kind == "sliding_attention" for kind in config.get("layer_types", [])[:layers]]
    if not any(sliding):
        sliding = [bool(config.get("use_swa"))] * layers
    return [config.get("swa_window_size") or config["sliding_window"] if slides else 0 for slides in sliding]


def _causal(config: dict[str, Any], windows: list[int]) -> list[bool]:
    """Unless the config says otherwise, just the layers that `layer_types` calls sliding."""
    if "speculators_model_type" in config:
        return [window > 0 and not config.get("sliding_window_non_causal") for window in windows]
    if (stated := config.get("is_causal", config.get("causal"))) is not None:
        return [bool(stated)] * len(windows)
    return [window > 0 and "sliding_attention" in config.get("layer_types", []) for window in windows]
