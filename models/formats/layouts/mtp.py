"""MTP as DeepSeek, GLM, MiMo and Qwen carry it. No runtime has a layout for other targets, so they borrow MiMo's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foredraft.models.drafters.mtp import Mtp
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.fp8 import FP8, dequantise, quantise
from foredraft.models.formats.layouts.layout import Layout, Manifest, check_target, layer_config
from foredraft.models.formats.layouts.targets import model_type
from foredraft.models.formats.weights import Weights
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source
from foredraft.models.targets.tensor_names import block_tensors, under


class Spelling(NamedTuple):
    """The names of a module's tensors."""

    module: str  # the prefix of them all
    layer: str  # that of its layer's
    outer: tuple[str, str, str, str]  # the norms of embedding and state, the join, and the last norm


DEEPSEEK = Spelling("model.layers.{layers}", "model.layers.{layers}", ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
MIMO = Spelling(
    "model.mtp_layers.0", "model.mtp_layers.0", ("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm")
)
QWEN = Spelling("mtp", "mtp.layers.0", ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"))
QWEN3_5 = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")
NATIVE = {  # by model type
    **dict.fromkeys(["deepseek_v3", "glm4_moe", "glm4_moe_lite"], DEEPSEEK),
    **dict.fromkeys(["qwen3_next", *QWEN3_5], QWEN),
    "mimo": MIMO,
}
# vLLM builds MiMo's layer from the target's config, which must read like Qwen2's.
BORROWING = ("llama", "ministral", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
MTP_TARGETS = (*NATIVE, *BORROWING, "granite", "granitemoe", "smollm3")
MIMO_ARCHITECTURE = "MiMoForCausalLM"
TARGET_COPIES = ("embed_tokens.weight", "shared_head.head.weight")  # an import uses the target's instead
STACKED = "stacked"  # the format of a module whose experts lie together in two tensors
CONVENTIONS = ("taps", "norm_output", "blank_first")  # how a module is run, which its weights do not say


class MtpLayout(Layout):
    formats = ("vllm", "vllm-ascend", "sglang")
    max_shard_bytes = 5 * 10**9  # the target's embedding and head can outweigh the module

    def recognises(self, config: dict[str, Any]) -> bool:
        borrowed = config.get("architectures") == [MIMO_ARCHITECTURE]
        spelling = MIMO if borrowed else NATIVE.get(config.get("model_type", ""))
        counted = config.get("num_nextn_predict_layers") or config.get("num_mtp_layers")
        return spelling is QWEN or bool(spelling and counted)  # Qwen3-Next's config does not mention its module

    def named_target(self, weights: Weights) -> str:
        return weights.name

    def read(self, weights: Weights, target: Source) -> Manifest:
        config = weights.config
        sizes = config.get("text_config", config)
        check_target(weights, target, vocabulary=sizes["vocab_size"], hidden=sizes["hidden_size"])
        module, layer = _prefixes(target)
        prefixes = f"{layer}.", *(f"{module}.{name}." for name in _spelling(target).outer)
        skipped = (*TARGET_COPIES, "_scale_inv") if weights.fp8_block else TARGET_COPIES
        names = {name for name in weights if name.startswith(prefixes) and not name.endswith(skipped)}
        if not names:
            raise ForedraftError(f"{weights.label} holds no MTP weights for target.name={target.name}")
        biases = {name for name in names if name.endswith("_proj.bias")}
        native = model_type(target) in NATIVE or any(weights[name].any() for name in biases)
        conventions = _stored_conventions(config.get("foredraft"), target)
        settings = DrafterSettings(kind="mtp", layers=1, vocabulary=None, native=native, **conventions)
        format = STACKED if f"{layer}.mlp.experts.down_proj" in names else "vllm"
        return Manifest(settings, torch.arange(target.sizes.vocabulary), format, names if native else names - biases)

    def tensors(self, drafter: Mtp, format: str) -> dict[str, Tensor]:
        """MiMo's join takes the state first, and ours the embedding: `fill` and `extras` swap its halves."""
        (block,) = drafter.stack.blocks
        module, layer = _prefixes(drafter.source)
        parts = drafter.embedding_norm, drafter.state_norm, drafter.join, drafter.stack.norm
        names = _spelling(drafter.source).outer
        outer = {f"{name}.weight": part.state_dict()["weight"] for name, part in zip(names, parts, strict=True)}
        return under(module, outer) | under(layer, block_tensors(block, stacked=format == STACKED))

    def fill(self, drafter: Mtp, manifest: Manifest, weights: Weights) -> None:
        super().fill(drafter, manifest, weights)
        if _spelling(drafter.source) is MIMO:
            drafter.join.weight.data = _swapped_join(drafter)

    def quantise(self, drafter: Mtp, origin: Weights) -> dict[str, Tensor]:
        """The runtimes build the layer as they build the target's. No gate is in FP8, and no join but Qwen's."""
        target, block = drafter.source, drafter.source.fp8_block
        if not block:
            return {}
        quantised: dict[str, Tensor] = {}
        power_of_two = target.quantisation.get("scale_fmt") == "ue8m0"
        views = under(_prefixes(target)[1], block_tensors(drafter.stack.blocks[0]))
        if "mtp.fc.weight_scale_inv" in target.weights:
            views["mtp.fc.weight"] = drafter.join.weight.detach()
        for name, view in views.items():
            scale = f"{name}_scale_inv"
            left_out_by_target = name in target.weights and scale not in target.weights
            if view.ndim < 2 or name.endswith("gate.weight") or left_out_by_target:
                continue
            if scale in origin and origin.fp8_block == block and origin[name].dtype == FP8:
                quantised[name], quantised[scale] = origin[name], origin[scale]
            else:
                quantised[name], quantised[scale] = quantise(view, block, power_of_two)
            view.copy_(dequantise(quantised[name], quantised[scale], block[0]))
        return quantised

    def conventions(self, settings: DrafterSettings) -> dict[str, Any]:
        return {key: getattr(settings, key) for key in CONVENTIONS}

    def extras(self, drafter: Mtp, format: str, origin: Weights) -> dict[str, Tensor]:
        target = drafter.source
        module, _ = _prefixes(target)
        if _spelling(target) is DEEPSEEK:
            embedding, head = TARGET_COPIES
            return under(module, {embedding: target.embedding(), head: target.head()})
        # A pipeline-parallel vLLM uses this copy of the embedding, and vllm-ascend that of the head.
        copies = {"model.embed_tokens.weight": target.embedding(), "lm_head.weight": target.head()}
        if _spelling(target) is QWEN:
            return copies
        tensors = self.tensors(drafter, format)
        zero_biases = {}
        for name, weight in tensors.items():
            bias = name.replace(".weight", ".bias")
            if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")) and bias not in tensors:
                zero_biases[bias] = weight.new_zeros(len(weight))
        return copies | zero_biases | {f"{module}.input_proj.weight": _swapped_join(drafter)}

    def config(self, drafter: Mtp, format: str, k: int) -> dict[str, Any]:
        target = drafter.source
        if _spelling(target) is MIMO:
            config = layer_config(target.sizes, dict(target.rope_parameters), target.layers, target)
            config |= {"architectures": [MIMO_ARCHITECTURE], "model_type": "qwen2"}
            if target.fp8_block:
                config["quantization_config"] = target.quantisation
        else:  # as it is spelled there, but without the code that it points to
            config = {key: value for key, value in target.weights.config.items() if key != "auto_map"}
        overrides = one_module(target)
        if "text_config" in overrides:
            overrides["text_config"] = config["text_config"] | overrides["text_config"]
        return config | overrides

    def needs(self, settings: DrafterSettings, target: Source, format: str) -> Iterator[tuple[str, Any]]:
        kind, sizes, as_mimo = model_type(target), target.sizes, _spelling(target) is MIMO
        if kind not in MTP_TARGETS:
            raise ForedraftError(
                f"format={format} is not known to run our MTP beside a {kind} target: set drafter=eagle3"
            )
        if target.quantisation and not target.fp8_block:
            raise ForedraftError(
                f"format={format} wants MTP quantised like {target.name}, and only block FP8 can be written: "
                "set drafter=eagle3"
            )
        if as_mimo and target.fp8_block and sizes.mlp % target.fp8_block[1]:
            raise ForedraftError(
                f"format={format} wants MTP in FP8 like {target.name}, whose blocks do not divide an MLP of "
                f"{sizes.mlp}: set drafter=eagle3"
            )
        layer_types = set(getattr(target.config, "layer_types", None) or ())
        if as_mimo and format != "sglang" and len(layer_types) > 1:
            raise ForedraftError(
                f"format={format} builds no MTP beside {target.name}, where only some layers have a window: "
                "set drafter=eagle3"
            )
        if as_mimo and format == "vllm-ascend" and sizes.heads * sizes.head_dim != sizes.hidden:
            raise ForedraftError(
                f"format={format} builds MTP with heads of {sizes.hidden // sizes.heads}, and those of "
                f"{target.name} are of {sizes.head_dim}: set drafter=eagle3"
            )
        yield "layers", 1
        yield from conventions_in(format, target).items()
        if (settings.vocabulary or sizes.vocabulary) < sizes.vocabulary:  # the target's whole head is used
            yield "vocabulary", None
        if target.family not in ("mimo", "qwen2"):  # there, both kinds of layer fit
            yield "native", not as_mimo


def one_module(target: Source) -> dict[str, Any]:
    """The keys of the target's config by which a runtime builds one module."""
    if model_type(target) not in QWEN3_5:
        return {"num_nextn_predict_layers": 1}
    count = {"mtp_num_hidden_layers": 1}
    return {"text_config": count} if "text_config" in target.weights.config else count


def _spelling(target: Source) -> Spelling:
    return NATIVE.get(model_type(target), MIMO)


def _prefixes(target: Source) -> tuple[str, str]:
    """Those of the module and of its layer."""
    module, layer, _ = _spelling(target)
    return module.format(layers=target.layers), layer.format(layers=target.layers)


def _swapped_join(drafter: Mtp) -> Tensor:
    return drafter.join.weight.detach().roll(drafter.join.out_features, dims=1)


def conventions_in(format: str, target: Source) -> dict[str, Any]:
    """How the runtime runs a module beside this target."""
    is_glm = target.family.startswith("glm4_moe")
    if format == "sglang":
        return {"taps": None, "norm_output": True, "blank_first": _spelling(target) is MIMO}
    return {
        "taps": [target.layers] if target.family == "mimo" else None,  # its model leaves the last norm to the head
        "norm_output": format == "vllm" or not is_glm,  # vllm-ascend builds on an older vLLM
        "blank_first": _spelling(target) is not QWEN,
    }


def _stored_conventions(export: dict[str, Any] | None, target: Source) -> dict[str, Any]:
    """Our exports say how they are run. For all other modules, vLLM's way counts."""
    if export is None:
        return conventions_in("vllm", target)
    if "conventions" in export:
        return {key: export["conventions"][key] for key in CONVENTIONS}
    # Up to release 0.3.0 the format implied them, and every module read the normed state.
    return conventions_in("sglang" if export["format"] == "sglang" else "vllm-ascend", target) | {"taps": None}
