"""The target as transformers loads it: of any family, quantised or not, with its adapter."""

import copy
import warnings
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from transformers.quantizers import AutoHfQuantizer
from transformers.utils import logging as transformers_logging

from foredraft.models.errors import ForedraftError, first_line

if TYPE_CHECKING:
    from foredraft.models.source import Source

ACTIVATION_SCALES = ("input_scale", "k_scale", "kv_scale", "v_scale")  # without these, activations are not rounded


def require_libraries(source: "Source", device: torch.device) -> None:
    """Refuse a target that cannot be loaded here. This needs none of its weights."""
    if source.adapter and not find_spec("peft"):
        raise ForedraftError(f"{source.label} is a PEFT adapter: pip install peft")
    if source.quantisation:
        _quantizer(source, device)


def loaded_bytes(source: "Source", dtype: torch.dtype, device: torch.device) -> int:
    """Without kernels for its quantisation on this device, transformers widens the weights."""
    if source.quantisation:
        scheme = _quantizer(source, device).quantization_config
        if getattr(scheme, "dequantize", False) or scheme.quant_method == "compressed-tensors":
            return source.parameters * dtype.itemsize
    return source.weight_bytes(dtype)


def _quantizer(source: "Source", device: torch.device) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            quantizer = AutoHfQuantizer.from_config(copy.deepcopy(source.quantisation), pre_quantized=True)
            quantizer.validate_environment(device_map={"": device}, weights_only=True)
    except (ImportError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        method = source.quantisation.get("quant_method", "bitsandbytes")
        cause = " ".join(str(error).split())[:300]
        raise ForedraftError(
            f"{source.label} is quantised with {method}, which cannot be loaded here: {cause}"
        ) from error
    return quantizer


def load_pretrained(source: "Source", dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    """Frozen. `options` are those of `from_pretrained`; with any, they decide where the weights go."""
    require_libraries(source, device)
    source.weights.fetch_all()
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # its report on the tensors is a table, and ours one line
    try:
        with source.reading():
            return _load(source, dtype, options or {"device_map": {"": device}}).requires_grad_(False).eval()
    except (ImportError, RuntimeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ForedraftError(f"{source.label} cannot be loaded: {first_line(error)}") from error
    finally:
        transformers_logging.set_verbosity(verbosity)


def _load(source: "Source", dtype: torch.dtype, options: dict[str, Any]) -> Any:
    # Kernels from the hub are remote code too, and a config may name one as its attention.
    kernels = {"use_kernels": False, "attn_implementation": None, "experts_implementation": None}
    model, report = source.auto_class.from_pretrained(
        source.weights.name,
        config=source.full_config,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=source.remote_code,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
        **({} if source.remote_code else kernels),
        **options,
    )
    if fault := _fault(report) or _dropped_scale(report, model):
        raise ForedraftError(f"{source.label} {fault}")
    if source.adapter:
        report = model.load_adapter(source.adapter.name, use_safetensors=True, ignore_mismatched_sizes=True).to_dict()
        if fault := _fault(report):
            raise ForedraftError(f"{source.label} {fault}: merge it into its base with PEFT")
        if report["unexpected_keys"]:
            raise ForedraftError(f"{source.label} has {min(report['unexpected_keys'])}, which fits no layer")
    return model


def _fault(report: dict[str, Any]) -> str | None:
    """transformers fills what is missing with random numbers."""
    if report["mismatched_keys"]:
        name, stored, wanted = min(report["mismatched_keys"])
        return f"has {name} of shape {list(stored)}, not {list(wanted)}"
    return f"lacks the tensor {min(report['missing_keys'])}" if report["missing_keys"] else None


def _dropped_scale(report: dict[str, Any], model: Any) -> str | None:
    """Of a quantisation that it does not know, transformers takes the weights and drops their scales."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in sorted(report["unexpected_keys"]):
        module, _, kind = name.rpartition(".")
        if module in modules and "scale" in kind and kind not in ACTIVATION_SCALES:
            return f"has {name}, of a quantisation that transformers does not read: name the model it was made from"
    return None
