"""EAGLE-3 in the plain format, of which SpecForge's is a spelling, and in that of speculators."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from foredraft.models.drafters.eagle3 import Eagle3, Eagle3Settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.layouts.eagle3_reading import (
    EMBEDDING,
    HEAD,
    OPTIONS,
    TAPS,
    draft_vocabulary,
    flat_config,
    plain_name,
    read_eagle3,
    stored_names,
)
from foredraft.models.formats.layouts.layout import Layout, Manifest, layer_config, speculators_section
from foredraft.models.formats.layouts.mtp import MTP_TARGETS
from foredraft.models.formats.layouts.targets import DEEPSEEK_LIKE, gives_taps, model_type
from foredraft.models.formats.weights import Weights
from foredraft.models.source import Source
from foredraft.models.targets.tensor_names import block_tensors

# Settings that a runtime ignores, or fails on.
UNSUPPORTED_OPTIONS = {
    "sglang": ("norm_before_residual", "qk_norm", "attention_bias", "mlp_bias"),
    "llama.cpp": ("norm_taps", "norm_output", "qk_norm", "attention_bias", "mlp_bias"),
    "ssd": (*OPTIONS, "qk_norm", "attention_bias", "mlp_bias"),
}
# A file may have the biases of one group without those of the other.
BIAS_GROUPS = (("q_proj.bias", "k_proj.bias", "v_proj.bias"), ("o_proj.bias",))


class Eagle3Layout(Layout):
    formats = ("vllm", "vllm-ascend", "sglang", "speculators", "ssd", "llama.cpp")

    def recognises(self, config: dict[str, Any]) -> bool:
        if "speculators_model_type" in config:
            return config["speculators_model_type"] == "eagle3"
        return "draft_vocab_size" in config or "eagle3" in str(config.get("architectures")).lower()

    def named_target(self, weights: Weights) -> str | None:
        return weights.config.get("speculators_config", {}).get("verifier", {}).get("name_or_path")

    def read(self, weights: Weights, target: Source) -> Manifest:
        return read_eagle3(weights, target)

    def tensors(self, drafter: Eagle3, format: str) -> dict[str, Tensor]:
        blocks, specforge = drafter.stack.blocks, format in ("sglang", "ssd")
        layers = ["midlayer"] if specforge and len(blocks) == 1 else [f"layers.{n}" for n in range(len(blocks))]
        tensors = {}
        for layer, block in zip(layers, blocks, strict=True):
            first_norm = "hidden_norm" if specforge or layer == layers[0] else "input_layernorm"
            for name, view in block_tensors(block).items():
                tensors[f"{layer}.{name.replace('input_layernorm', first_norm)}"] = view
        modules = {
            "input_norm": drafter.joined_norm,
            "fc_norm": drafter.tap_norms,
            "fc": drafter.fc,
            f"{layers[0]}.input_layernorm": drafter.embedding_norm,
            f"{layers[0]}.hidden_norm": drafter.state_norm,
            "norm": drafter.stack.norm,
            "lm_head": drafter.head,
        }
        if drafter.settings.own_embedding:
            modules["embed_tokens"] = drafter.embedding
        for name, module in modules.items():
            tensors |= module.state_dict(prefix=f"{name}.")
        return tensors

    def expected(self, drafter: Eagle3, manifest: Manifest) -> dict[str, Tensor]:
        stored = stored_names(manifest.names)
        absent = [group for group in BIAS_GROUPS if not any(name.endswith(group) for name in stored)]
        optional = [suffix for group in absent for suffix in group]  # they stay zero
        if HEAD not in stored and _fits_targets_head(drafter):
            optional.append(HEAD)
        views = self.tensors(drafter, manifest.format).items()
        return {stored.get(plain_name(name), name): view for name, view in views if not name.endswith(tuple(optional))}

    def fill(self, drafter: Eagle3, manifest: Manifest, weights: Weights) -> None:
        super().fill(drafter, manifest, weights)
        head, tokens = drafter.head.weight, draft_vocabulary(weights, drafter.source)
        if HEAD not in stored_names(manifest.names):
            head.copy_(drafter.source.head()[: len(head)])
        elif not torch.equal(tokens, manifest.vocabulary):  # ours ascends, whatever the order of d2t
            head.copy_(head[tokens.argsort()])
        head.mul_(flat_config(weights).get("logit_scale", 1))

    def extras(self, drafter: Eagle3, format: str, origin: Weights) -> dict[str, Tensor]:
        extras: dict[str, Tensor] = {}
        kept = drafter.vocabulary
        # vLLM has no place for the maps of a whole vocabulary, and the paper's engine fails without them.
        if len(kept) < drafter.source.sizes.vocabulary or format in ("sglang", "ssd"):
            extras |= {"d2t": kept - torch.arange(len(kept)), "t2d": drafter.columns() >= 0}  # offsets, not ids
        # Without an embedding, speculators takes zeros. The others take the target's, as training did.
        # vLLM finds that only under Llama's name.
        findable = any(hasattr(module, "embed_tokens") for module in drafter.source.skeleton.modules())
        lends = findable and format != "speculators"
        if not drafter.settings.own_embedding and (EMBEDDING in origin or not lends):
            extras[EMBEDDING] = origin[EMBEDDING] if EMBEDDING in origin else drafter.source.embedding()
        if drafter.settings.fc_bias:  # SGLang's key for it also gives a bias to each o_proj
            outputs = {name: view for name, view in self.tensors(drafter, format).items() if "o_proj" in name}
            extras |= {name.replace("weight", "bias"): view.new_zeros(len(view)) for name, view in outputs.items()}
        return extras

    def config(self, drafter: Eagle3, format: str, k: int) -> dict[str, Any]:
        settings, target = drafter.settings, drafter.source
        taps = list(drafter.taps) if settings.use_aux_hidden_state else []
        layer = {
            "model_type": "qwen3" if settings.qk_norm else "llama",
            **layer_config(drafter.stack.sizes, settings.rope_on(target), settings.layers, target),
            "attention_bias": settings.attention_bias,
            "mlp_bias": settings.mlp_bias,
            "num_aux_hidden_states": len(drafter.taps),
        }
        if settings.fc_bias:
            layer["bias"] = True
        if settings.windows:
            kinds = ["sliding_attention" if window else "full_attention" for window in settings.windows]
            layer |= {"use_sliding_window": True, "sliding_window": max(settings.windows), "layer_types": kinds}
        # Every option is written out, because the runtimes' defaults differ.
        options = {key: getattr(settings, option) for option, key in OPTIONS.items()}
        options |= {"draft_vocab_size": len(drafter.vocabulary), "target_hidden_size": target.sizes.hidden, TAPS: taps}
        if format != "speculators":
            return {
                "architectures": ["Eagle3Qwen3ForCausalLM" if settings.qk_norm else "LlamaForCausalLMEagle3"],
                **layer,
                **options,
                "eagle_config": {TAPS: [tap - 1 for tap in taps], "use_aux_hidden_state": bool(taps)},
            }
        return {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "dtype": layer["dtype"],
            **options,
            "embed_requires_grad": settings.own_embedding,
            "transformer_layer_config": layer,
            "speculators_config": speculators_section("eagle3", target, k),
        }

    def needs(self, settings: Eagle3Settings, target: Source, format: str) -> Iterator[tuple[str, Any]]:
        family, sizes, rope = model_type(target), settings.sizes_on(target), settings.rope_on(target)
        if format == "ssd" and family != "llama":
            raise ForedraftError(f"format=ssd runs only Llama targets, and target.name={target.name} is {family}")
        last_state_only = not settings.use_aux_hidden_state and format in ("vllm", "sglang")
        # For MiMo even the last state is wrong: vLLM hands it over before its norm.
        if not gives_taps(format, target) and (not last_state_only or family == "mimo"):
            raise ForedraftError(
                f"format={format} is not known to give EAGLE-3 the taps of a {family} target: "
                f"set {_without_taps_remedy(target)}"
            )
        yield from ((option, False) for option in ("token_residual", *UNSUPPORTED_OPTIONS.get(format, ())))
        if format != "sglang":
            yield "fc_bias", False
        if format not in ("vllm", "sglang"):
            yield "use_aux_hidden_state", True
        if settings.qk_norm:  # vLLM's Qwen3 layer drops the biases of o_proj and the MLP
            yield "attention_bias", False
            yield "mlp_bias", False
        if sizes.hidden % sizes.heads and not settings.qk_norm:  # transformers refuses such a Llama config
            fewer = [heads for heads in range(sizes.kv_heads, sizes.heads, sizes.kv_heads) if not sizes.hidden % heads]
            yield "heads", max(fewer, default=None)
        if settings.use_aux_hidden_state and not _can_tap(format, Eagle3.choose_taps(settings, target.layers), target):
            yield "taps", None
        # A config holds one length, and vLLM wants one kind of cache for all of a drafter's layers.
        windows = {window for window in settings.windows or () if window or format != "speculators"}
        if format in ("sglang", "llama.cpp", "ssd") or len(windows) > 1:
            yield "windows", None
        if format in ("ssd", "llama.cpp"):
            yield "layers", 1
        if format == "vllm-ascend" and "mscale" in rope:
            raise ForedraftError(f"format={format} would drop the mscale of {target.name}'s RoPE: set drafter=mtp")
        if not _supports_rope(format, rope, target):
            yield "rope", _unscaled_rope(target)
        if format == "sglang" and sizes.hidden == target.sizes.hidden:
            yield "own_embedding", False
        if format == "speculators":
            yield "hidden", None
            yield "norm_taps", settings.norm_taps and not settings.norm_before_fc
        if format == "vllm-ascend":  # its fused kernels read one table of angles, the target's
            yield "rope", None
            yield "head_dim", None


def _without_taps_remedy(target: Source) -> str:
    remedies = [f"format={other}" for other in ("vllm", "sglang") if gives_taps(other, target)]
    if model_type(target) in MTP_TARGETS:
        remedies.append("drafter=mtp")
    return " or ".join(remedies) or "format=vllm drafter.use_aux_hidden_state=false, to read its last state alone"


def _can_tap(format: str, taps: tuple[int, ...], target: Source) -> bool:
    """Whether the runtime can read these taps from the target."""
    deepseek = model_type(target) in DEEPSEEK_LIKE
    if format == "sglang":
        # It skips `fc` for one tap, and for DeepSeek it guesses the numbering from the first.
        return len(taps) > 1 and taps[-1] < target.layers and (not deepseek or taps[0] == 2)
    if format in ("ssd", "llama.cpp"):
        return len(taps) == 3 and taps[-1] < target.layers
    return not deepseek or taps[0] > 0  # vLLM's DeepSeek fails on the embedding


def _supports_rope(format: str, rope: dict[str, Any], target: Source) -> bool:
    """Whether the runtime's Llama layer follows this RoPE. GLM's is partial, and DeepSeek's has an mscale."""
    if format == "ssd":
        return rope == _unscaled_rope(target)
    if rope.get("partial_rotary_factor", 1) != 1:
        return format in ("vllm", "vllm-ascend")
    return format != "llama.cpp" or "mscale" not in rope


def _unscaled_rope(target: Source) -> dict[str, Any]:
    return {"rope_type": "default", "rope_theta": target.rope_parameters["rope_theta"]}


def _fits_targets_head(drafter: Eagle3) -> bool:
    """Without an lm_head it gets the target's, of which vLLM takes the first rows whatever d2t says."""
    kept = drafter.vocabulary
    return drafter.settings.hidden is None and int(kept[-1]) == len(kept) - 1
