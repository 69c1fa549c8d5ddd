"""What a published EAGLE-3 means: its config and tensor names, read as vLLM reads them, or else as SGLang does."""

import logging
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig

from foredraft.models.drafters.eagle3 import Eagle3Settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.layouts.layout import SIZE_KEYS, Manifest, check_target
from foredraft.models.formats.layouts.targets import DEEPSEEK_LIKE, model_type
from foredraft.models.formats.weights import Weights
from foredraft.models.source import Source

log = logging.getLogger(__name__)

TAPS, EMBEDDING, HEAD = "eagle_aux_hidden_state_layer_ids", "embed_tokens.weight", "lm_head.weight"
OPTIONS = {
    "norm_taps": "fc_norm",
    "norm_output": "norm_output",
    "norm_before_fc": "norm_before_fc",
    "norm_before_residual": "norm_before_residual",
}
# Keys that change what a runtime computes, with the only value that we do.
FIXED_KEYS = {"hidden_act": "silu", "is_causal": True, "rope_is_neox_style": True}
# The kind of layer by architecture, without the "Eagle3" that may stand anywhere in its name.
ARCHITECTURES = {
    **dict.fromkeys(
        ["LlamaForCausalLM", "MiniMaxM2ForCausalLM", "Qwen2_5vlForCausalLM", "Qwen3vlForCausalLM"], "llama"
    ),
    **dict.fromkeys(["Qwen3ForCausalLM", "Qwen3Model"], "qwen3"),
}
OLDER_NAMES = {
    "midlayer": "layers.0",
    "aux_norm_low": "fc_norm.0",
    "aux_norm_mid": "fc_norm.1",
    "aux_norm_high": "fc_norm.2",
}
NOT_WEIGHTS = re.compile(r"d2t|t2d|verifier_(norm|lm_head)\.weight|.*rotary_emb\.\w+")
ATTENTION_BIAS, MLP_BIAS = r".*self_attn\.\w+\.bias", r".*mlp\.\w+\.bias"


def plain_name(name: str) -> str:
    """One spelling for all that the runtimes take."""
    module, dot, rest = name.removeprefix("model.").partition(".")
    return OLDER_NAMES.get(module, module) + dot + rest


def stored_names(names: Iterable[str]) -> dict[str, str]:
    """The file's name for each tensor, by its plain name."""
    return {plain_name(name): name for name in names}


def read_eagle3(weights: Weights, target: Source) -> Manifest:
    tensors = stored_names(weights)
    config = flat_config(weights)
    layer = read_layer_config(weights)
    check_target(weights, target, vocabulary=layer.vocab_size)
    check_target(weights, target, hidden=config.get("target_hidden_size") or layer.hidden_size)
    _check_computable(config, weights.label)

    def holds(pattern: str) -> bool:
        return any(re.fullmatch(pattern, name) for name in tensors)

    sizes = {size: getattr(layer, key) for size, key in SIZE_KEYS.items()}
    stated: dict[str, Any] = {option: bool(config.get(key)) for option, key in OPTIONS.items()}
    stated |= {size: value for size, value in sizes.items() if value != getattr(target.sizes, size)}
    tapped = bool(config.get("use_aux_hidden_state", True))
    if not tapped:
        stated |= {"norm_taps": False, "norm_before_fc": False}
    vocabulary = draft_vocabulary(weights, target).sort().values
    # A key that was kept from the target's config may promise biases that the drafter never had.
    biased = any(config.get(key) for key in ("attention_bias", "qkv_bias", "bias"))
    biased &= any(weights[stored].any() for name, stored in tensors.items() if re.fullmatch(ATTENTION_BIAS, name))
    settings = Eagle3Settings(
        layers=layer.num_hidden_layers,
        vocabulary=len(vocabulary),
        taps=read_taps(config, target) if tapped else None,
        **stated,
        use_aux_hidden_state=tapped,
        rope=read_rope(layer, target),
        windows=_windows(layer),
        qk_norm=_layer_kind(weights) == "qwen3" and bool(config.get("qk_norm", True)),
        attention_bias=biased,
        mlp_bias=bool(config.get("mlp_bias")) and holds(MLP_BIAS),
        fc_bias=tapped and bool(config.get("bias")) and holds(r"fc\.bias"),
        own_embedding=sizes["hidden"] != target.sizes.hidden or _has_other_embedding(weights, tensors, target),
    )
    format = _name_format(weights, tensors, settings.layers)
    return Manifest(settings, vocabulary, format, _weight_names(weights, settings, format))


def _weight_names(weights: Weights, settings: Eagle3Settings, format: str) -> set[str]:
    """Those of the file's tensors that the drafter loads."""
    tensors, unused = stored_names(weights), _unused(settings, format)
    skipped = sorted(name for name in tensors if unused.fullmatch(name))
    # Zeros and ones are how biases and norms start, so nothing is lost with those.
    if trained := [name for name in skipped if not _constant(weights[tensors[name]])]:
        log.warning("%s holds tensors that its config does not use: %s", weights.label, ", ".join(trained))
    if not settings.own_embedding:
        skipped.append(EMBEDDING)
    if weights.fp8_block:
        skipped += [name for name in tensors if name.endswith("_scale_inv")]
    return {stored for name, stored in tensors.items() if name not in skipped and not NOT_WEIGHTS.fullmatch(name)}


def flat_config(weights: Weights) -> dict[str, Any]:
    """The keys of all levels side by side, with the runtimes' defaults and synonyms."""
    config = weights.config.get("transformer_layer_config", {}) | weights.config
    nested = config.get("eagle_config") or {}
    config |= {key: value for key, value in nested.items() if key in ("use_aux_hidden_state", "norm_before_fc")}
    config.setdefault("norm_before_residual", "speculators_model_type" in config)
    return config | {"fc_norm": config.get("fc_norm") or config.get("use_aux_norm")}


def draft_vocabulary(weights: Weights, target: Source) -> Tensor:
    """The target's id of each row of the file's head. As in the runtimes, `d2t` alone decides."""
    tensors = stored_names(weights)
    size = flat_config(weights).get("draft_vocab_size")
    if "d2t" in tensors:
        offsets = weights[tensors["d2t"]]
        size = size or len(offsets)
        if list(offsets.shape) != [size]:
            raise ForedraftError(f"{weights.label} has d2t of shape {list(offsets.shape)}, not {[size]}")
        return offsets.long() + torch.arange(size)
    size = size or target.sizes.vocabulary
    if "t2d" in tensors and not weights[tensors["t2d"]][:size].all():
        raise ForedraftError(f"{weights.label} lacks the tensor d2t, without which its head is of other tokens")
    return torch.arange(size)


def _check_computable(config: dict[str, Any], label: str) -> None:
    for key, value in FIXED_KEYS.items():
        if config.get(key, value) != value:
            raise ForedraftError(f"{label} has {key}={config[key]} in its config.json; only {value} is supported")
    if not config.get("logit_scale", 1) > 0:
        raise ForedraftError(f"{label} has logit_scale={config['logit_scale']} in its config.json; it must be above 0")


def _layer_kind(weights: Weights) -> str:
    """The runtimes go by `architectures`, because `model_type` is often the target's. speculators has only that."""
    layer = weights.config.get("transformer_layer_config")
    architectures = weights.config.get("architectures")
    architecture = architectures[0] if architectures and not layer else ""
    if kind := ARCHITECTURES.get(architecture.replace("Eagle3", "")):
        return kind
    kind = (layer or weights.config).get("model_type", "llama")
    if kind not in ("llama", "qwen3"):
        raise ForedraftError(f"{weights.label} has layers of type {architecture or kind}; supported are llama, qwen3")
    return kind


def read_layer_config(weights: Weights) -> Any:
    """With the defaults that transformers gives to its `model_type`, as in every runtime."""
    given = dict(weights.config.get("transformer_layer_config", weights.config))
    kind = given.pop("model_type", "llama")
    if kind not in CONFIG_MAPPING or CONFIG_MAPPING[kind].sub_configs:
        kind = "llama"
    if given.get("layer_types"):  # the target's list is longer
        given["layer_types"] = given["layer_types"][: given.get("num_hidden_layers")]
    layer = AutoConfig.for_model(kind, **given)
    head_dim = given.get("head_dim") or getattr(layer, "head_dim", None)
    layer.head_dim = head_dim or layer.hidden_size // layer.num_attention_heads
    return layer


def read_taps(config: dict[str, Any], target: Source) -> list[int] | None:
    """From the first key that has any, in vLLM's order. Some count a layer's output, where we count its input."""
    nested, dflash = config.get("eagle_config") or {}, config.get("dflash_config") or {}
    sglang = nested.get(TAPS) or []
    # Beside DeepSeek, SGLang takes the list for outputs only if it starts with 1.
    sglang_shift = int(model_type(target) not in DEEPSEEK_LIKE or sglang[:1] == [1])
    for ids, shift in (
        (config.get(TAPS), 0),
        (dflash.get("target_layer_ids"), 1),
        (config.get("dspark_target_layer_ids"), 1),
        (config.get("target_layer_ids"), 1),
        (dflash.get("layer_ids") or nested.get("layer_ids"), 0),
        (sglang, sglang_shift),
    ):
        if ids:
            return sorted(layer + shift for layer in ids)
    return None


def read_rope(layer: Any, target: Source) -> dict[str, Any] | None:
    rope = dict(layer.rope_parameters)
    if width := rope.pop("rope_dim", None):
        rope["partial_rotary_factor"] = width / layer.head_dim
    return None if rope == target.rope_parameters else rope


def _windows(layer: Any) -> list[int] | None:
    length = getattr(layer, "sliding_window", None) or 0
    windows = [length if kind == "sliding_attention" else 0 for kind in getattr(layer, "layer_types", None) or ()]
    return windows if any(windows) else None


def _has_other_embedding(weights: Weights, tensors: dict[str, str], target: Source) -> bool:
    return EMBEDDING in tensors and differs(weights[tensors[EMBEDDING]], target.embedding())


def differs(stored: Tensor, of_target: Tensor) -> bool:
    if stored.shape != of_target.shape:
        return True
    chunks = zip(stored.split(4096), of_target.split(4096), strict=True)
    return not all(torch.equal(ours, theirs.to(ours.dtype)) for ours, theirs in chunks)


def _name_format(weights: Weights, tensors: dict[str, str], layers: int) -> str:
    """Later layers start with `input_layernorm` in vLLM, and with `hidden_norm` in SGLang."""
    if layers == 1:
        return "sglang" if any("midlayer." in name for name in weights) else "vllm"
    # A file may hold both. The one that training never used is still constant.
    vllm_norm = tensors.get("layers.1.input_layernorm.weight")
    untrained = vllm_norm is None or _constant(weights[vllm_norm])
    return "sglang" if untrained and "layers.1.hidden_norm.weight" in tensors else "vllm"


def _constant(tensor: Tensor) -> bool:
    return bool((tensor == tensor.flatten()[0]).all())


def _unused(settings: Eagle3Settings, format: str) -> re.Pattern[str]:
    """The tensors of the parts that are switched off. A runtime loads the drafter without them."""
    unused_norm = "input_layernorm" if format == "sglang" else "hidden_norm"
    used = {
        r"mask_hidden": False,
        rf"layers\.[1-9]\d*\.{unused_norm}\.weight": False,
        r"fc\.weight": settings.use_aux_hidden_state,
        r"fc\.bias": settings.fc_bias,
        r"fc_norm\..*": settings.norm_taps,
        r"input_norm\.weight": settings.norm_before_fc,
        r".*self_attn\.[qk]_norm\.weight": settings.qk_norm,
        ATTENTION_BIAS: settings.attention_bias,
        MLP_BIAS: settings.mlp_bias,
    }
    return re.compile("|".join(pattern for pattern, on in used.items() if not on))
