"""MTP as DeepSeek-V3, GLM-4.5 and MiMo carry it. No runtime has a layout for other targets, so they borrow MiMo's."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from foredraft.models.drafters.mtp import Mtp
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.fp8 import FP8, dequantise, quantise
from foredraft.models.formats.layouts.layout import Layout, Manifest, check_target, layer_config
from foredraft.models.formats.weights import Weights
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source
from foredraft.models.targets.tensor_names import block_tensors, under

NATIVE = ("deepseek_v3", "glm4_moe", "mimo")
MIMO = "MiMoForCausalLM"
# The norms of embedding and state, the join, and the last norm.
DEEPSEEK_NAMES = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
MIMO_NAMES = ("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm")
TARGET_COPIES = ("embed_tokens.weight", "shared_head.head.weight")  # an import uses the target's instead
CONVENTIONS = ("taps", "norm_output", "blank_first")  # how a module is run, which its weights do not say


class MtpLayout(Layout):
    formats = ("vllm", "vllm-ascend", "sglang")
    max_shard_bytes = 5 * 10**9  # the target's embedding and head can outweigh the module

    def recognises(self, config: dict[str, Any]) -> bool:
        known = config.get("model_type") in NATIVE or config.get("architectures") == [MIMO]
        return known and bool(config.get("num_nextn_predict_layers") or config.get("num_mtp_layers"))

    def named_target(self, weights: Weights) -> str:
        return weights.name

    def read(self, weights: Weights, target: Source) -> Manifest:
        config = weights.config
        check_target(weights, target, vocabulary=config["vocab_size"], hidden=config["hidden_size"])
        skipped = (*TARGET_COPIES, "_scale_inv") if weights.fp8_block else TARGET_COPIES
        names = {name for name in weights if name.startswith(f"{_prefix(target)}.") and not name.endswith(skipped)}
        if not names:
            raise ForedraftError(f"{weights.label} holds no MTP weights for target.name={target.name}")
        biases = {name for name in names if name.endswith("_proj.bias")}
        native = target.family in NATIVE or any(weights[name].any() for name in biases)
        conventions = _stored_conventions(config.get("foredraft"), target)
        settings = DrafterSettings(kind="mtp", layers=1, vocabulary=None, native=native, **conventions)
        return Manifest(settings, torch.arange(target.sizes.vocabulary), "vllm", names if native else names - biases)

    def tensors(self, drafter: Mtp, format: str) -> dict[str, Tensor]:
        """MiMo's join takes the state first, and ours the embedding: `fill` and `extras` swap its halves."""
        (block,) = drafter.stack.blocks
        names = MIMO_NAMES if _layout_family(drafter.source) == "mimo" else DEEPSEEK_NAMES
        modules = drafter.embedding_norm, drafter.state_norm, drafter.join, drafter.stack.norm
        outer = {f"{name}.weight": module.state_dict()["weight"] for name, module in zip(names, modules, strict=True)}
        return under(_prefix(drafter.source), outer | block_tensors(block))

    def fill(self, drafter: Mtp, manifest: Manifest, weights: Weights) -> None:
        super().fill(drafter, manifest, weights)
        if _layout_family(drafter.source) == "mimo":
            drafter.join.weight.data = _swapped_join(drafter)

    def quantise(self, drafter: Mtp, origin: Weights) -> dict[str, Tensor]:
        """The runtimes build the layer as they build the target's. Its join and its router are never in FP8."""
        target, block = drafter.source, drafter.source.fp8_block
        if not block:
            return {}
        quantised: dict[str, Tensor] = {}
        power_of_two = target.weights.config["quantization_config"].get("scale_fmt") == "ue8m0"
        for name, view in under(_prefix(target), block_tensors(drafter.stack.blocks[0])).items():
            scale = f"{name}_scale_inv"
            unquantised = (
                name in target.weights and scale not in target.weights
            )  # in the module that the target came with
            if view.ndim < 2 or name.endswith(".gate.weight") or unquantised:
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
        if _layout_family(target) != "mimo":
            embedding, head = TARGET_COPIES
            return under(_prefix(target), {embedding: target.embedding(), head: target.head()})
        tensors = self.tensors(drafter, format)
        zero_biases = {}
        for name, weight in tensors.items():
            bias = name.replace(".weight", ".bias")
            if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")) and bias not in tensors:
                zero_biases[bias] = weight.new_zeros(len(weight))
        return zero_biases | {
            f"{_prefix(target)}.input_proj.weight": _swapped_join(drafter),
            "model.embed_tokens.weight": target.embedding(),  # a pipeline-parallel vLLM uses this copy,
            "lm_head.weight": target.head(),  # and vllm-ascend this one
        }

    def config(self, drafter: Mtp, format: str, k: int) -> dict[str, Any]:
        target = drafter.source
        if _layout_family(target) == "mimo":
            config = layer_config(target.sizes, dict(target.config.rope_parameters), target.layers, target)
            config |= {"architectures": [MIMO], "model_type": "qwen2"}
            if target.fp8_block:
                config["quantization_config"] = target.weights.config["quantization_config"]
        else:  # as it is spelled there, but without the code that it points to
            config = {key: value for key, value in target.weights.config.items() if key != "auto_map"}
        return config | {"num_nextn_predict_layers": 1}

    def needs(self, settings: DrafterSettings, target: Source, format: str) -> Iterator[tuple[str, Any]]:
        family, sizes = _layout_family(target), target.sizes
        if family == "mimo" and target.fp8_block and sizes.mlp % target.fp8_block[1]:
            raise ForedraftError(
                f"format={format} wants MTP in FP8 like {target.name}, whose blocks do not divide an MLP of "
                f"{sizes.mlp}: set drafter=eagle3"
            )
        layer_types = set(getattr(target.config, "layer_types", None) or ())
        if family == "mimo" and format != "sglang" and len(layer_types) > 1:
            raise ForedraftError(
                f"format={format} builds no MTP beside {target.name}, where only some layers have a window: "
                "set drafter=eagle3"
            )
        if family == "mimo" and format == "vllm-ascend" and sizes.heads * sizes.head_dim != sizes.hidden:
            raise ForedraftError(
                f"format={format} builds MTP with heads of {sizes.hidden // sizes.heads}, and those of "
                f"{target.name} are of {sizes.head_dim}: set drafter=eagle3"
            )
        yield "layers", 1
        yield from conventions_in(format, target).items()
        if (settings.vocabulary or sizes.vocabulary) < sizes.vocabulary:  # the target's whole head is used
            yield "vocabulary", None
        if target.family not in ("mimo", "qwen2"):  # there, both kinds of layer fit
            yield "native", family != "mimo"


def _layout_family(target: Source) -> str:
    return target.family if target.family in NATIVE else "mimo"


def _prefix(target: Source) -> str:
    return "model.mtp_layers.0" if _layout_family(target) == "mimo" else f"model.layers.{target.layers}"


def _swapped_join(drafter: Mtp) -> Tensor:
    return drafter.join.weight.detach().roll(drafter.join.out_features, dims=1)


def conventions_in(format: str, target: Source) -> dict[str, Any]:
    """How the runtime runs a module beside this target."""
    if format == "sglang":
        return {"taps": None, "norm_output": True, "blank_first": _layout_family(target) == "mimo"}
    return {
        "taps": [target.layers] if target.family == "mimo" else None,  # its model leaves the last norm to the head
        "norm_output": format == "vllm" or target.family != "glm4_moe",  # vllm-ascend builds on an older vLLM
        "blank_first": True,
    }


def _stored_conventions(export: dict[str, Any] | None, target: Source) -> dict[str, Any]:
    """Our exports say how they are run. For all other modules, vLLM's way counts."""
    if export is None:
        return conventions_in("vllm", target)
    if "conventions" in export:
        return {key: export["conventions"][key] for key in CONVENTIONS}
    # Up to release 0.3.0 the format implied them, and every module read the normed state.
    return conventions_in("sglang" if export["format"] == "sglang" else "vllm-ascend", target) | {"taps": None}
