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


def require_libraries(source: "Source", device: torch.device) -> None:
    """Refuse a target that cannot be loaded here. This needs none of its weights."""
    if source.adapter and not find_spec("peft"):
        raise ForedraftError(f"{source.label} is a PEFT adapter: pip install peft")
    if not source.quantisation:
        return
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


def load_pretrained(source: "Source", dtype: torch.dtype, device: torch.device, **options: Any) -> Any:
    """Frozen. `options` are those of `from_pretrained`; with any, they decide where the weights go."""
    require_libraries(source, device)
    source.weights.require_safetensors()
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
    _require_whole(report, source.label)
    if source.adapter and source.adapter.name != source.weights.name:  # one beside the weights is loaded with them
        report = model.load_adapter(source.adapter.name, use_safetensors=True, ignore_mismatched_sizes=True).to_dict()
        _require_whole(report, source.label)
        if report["unexpected_keys"]:
            raise ForedraftError(f"{source.label} has {min(report['unexpected_keys'])}, which fits no layer")
    return model


def _require_whole(report: dict[str, Any], label: str) -> None:
    """transformers fills what is missing with random numbers."""
    if report["mismatched_keys"]:
        name, stored, wanted = min(report["mismatched_keys"])
        raise ForedraftError(f"{label} has {name} of shape {list(stored)}, not {list(wanted)}")
    if report["missing_keys"]:
        raise ForedraftError(f"{label} lacks the tensor {min(report['missing_keys'])}")
