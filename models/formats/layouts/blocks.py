"""DFlash and DSpark, in the plain format of their authors and in that of speculators."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from foredraft.models.block_drafter import BlockDrafter, BlockSettings
from foredraft.models.drafters.dspark import DSpark, DSparkSettings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.layouts.blocks_reading import family_name, read_blocks
from foredraft.models.formats.layouts.eagle3_reading import EMBEDDING, HEAD, draft_vocabulary, stored_names
from foredraft.models.formats.layouts.layout import Layout, Manifest, layer_config, speculators_section
from foredraft.models.formats.layouts.targets import DEEPSEEK_LIKE, gives_taps, model_type
from foredraft.models.formats.weights import Weights
from foredraft.models.source import Source
from foredraft.models.targets.tensor_names import block_tensors, under

MARKOV_HEAD = "markov_head.markov_w2.weight"
# SGLang gives these drafters the taps of fewer targets than EAGLE-3. Beside Gemma it also scales their embeddings.
SGLANG_TARGETS = (
    *DEEPSEEK_LIKE,
    *("gpt_oss", "internlm3", "llama", "mistral", "phi3", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl"),
    *("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_5_text"),
)


class BlockLayout(Layout):
    formats = ("vllm", "sglang", "speculators", "llama.cpp")

    def recognises(self, config: dict[str, Any]) -> bool:
        return any(word in family_name(config).lower() for word in ("dflash", "dspark"))

    def named_target(self, weights: Weights) -> str | None:
        return weights.config.get("speculators_config", {}).get("verifier", {}).get("name_or_path")

    def read(self, weights: Weights, target: Source) -> Manifest:
        return read_blocks(weights, target)

    def tensors(self, drafter: BlockDrafter, format: str) -> dict[str, Tensor]:
        modules: dict[str, Any] = {"fc": drafter.fc, "hidden_norm": drafter.context_norm, "norm": drafter.stack.norm}
        if "head.weight" not in drafter.borrowed:
            modules["lm_head"] = drafter.head
        if drafter.settings.own_embedding:
            modules["embed_tokens"] = drafter.embedding
        if isinstance(drafter, DSpark):
            modules |= {"markov_head.markov_w1": drafter.markov_embedding, "markov_head.markov_w2": drafter.markov_head}
            if drafter.confidence_head:
                modules["confidence_head.proj"] = drafter.confidence_head
        tensors: dict[str, Tensor] = {}
        for name, module in modules.items():
            tensors |= module.state_dict(prefix=f"{name}.")
        for layer, block in enumerate(drafter.stack.blocks):
            tensors |= under(f"layers.{layer}", block_tensors(block))
        return tensors

    def expected(self, drafter: BlockDrafter, manifest: Manifest) -> dict[str, Tensor]:
        stored = stored_names(manifest.names)
        return {stored.get(name, name): view for name, view in self.tensors(drafter, manifest.format).items()}

    def fill(self, drafter: BlockDrafter, manifest: Manifest, weights: Weights) -> None:
        super().fill(drafter, manifest, weights)
        tokens = draft_vocabulary(weights, drafter.source)
        if not torch.equal(tokens, manifest.vocabulary):  # ours ascends, whatever the order of d2t
            for name, view in self.tensors(drafter, manifest.format).items():
                if name in (HEAD, MARKOV_HEAD):
                    view.copy_(view[tokens.argsort()])

    def extras(self, drafter: BlockDrafter, format: str, origin: Weights) -> dict[str, Tensor]:
        extras: dict[str, Tensor] = {}
        kept, target = drafter.vocabulary, drafter.source
        if len(kept) < target.sizes.vocabulary:
            extras |= {"d2t": kept - torch.arange(len(kept)), "t2d": drafter.columns() >= 0}  # offsets, not ids
        # vLLM finds the target's embedding only under Llama's name.
        if not drafter.settings.own_embedding and not hasattr(target.skeleton.get_decoder(), "embed_tokens"):
            extras[EMBEDDING] = target.embedding()
        return extras

    def config(self, drafter: BlockDrafter, format: str, k: int) -> dict[str, Any]:
        settings, target = drafter.settings, drafter.source
        windows = settings.windows or [0] * settings.layers
        layer = {
            "model_type": "qwen3",
            **layer_config(drafter.stack.sizes, settings.rope_on(target), settings.layers, target),
            "attention_bias": settings.attention_bias,
            "layer_types": ["sliding_attention" if window else "full_attention" for window in windows],
            "use_sliding_window": any(windows),
            "sliding_window": max(windows) or None,
        }
        if len(set(drafter.causal)) == 1:  # if not, the sliding layers are the causal ones, which is the default
            layer["is_causal"] = drafter.causal[0]
        # Every option is written out, because the runtimes' defaults differ.
        options = {
            "block_size": settings.block_size,
            "mask_token_id": drafter.mask_token,
            "sample_from_anchor": settings.sample_from_anchor,
            "draft_vocab_size": len(drafter.vocabulary),
            **(_head_options(settings) if isinstance(settings, DSparkSettings) else {}),
        }
        if format == "speculators":
            return options | _speculators_config(drafter, layer, k)
        outputs = {"target_layer_ids": [tap - 1 for tap in drafter.taps]}  # layers, whose outputs are the taps
        nested = {key: options[key] for key in ("block_size", "mask_token_id", "sample_from_anchor")}
        return {
            "architectures": ["Qwen3DSparkModel" if settings.kind == "dspark" else "DFlashDraftModel"],
            **layer,
            **options,
            **outputs,
            "num_target_layers": target.layers,
            "dflash_config": nested | outputs,
            "input_embedding_scale": 1.0,  # or llama.cpp takes the target's
        }

    def needs(self, settings: BlockSettings, target: Source, format: str) -> Iterator[tuple[str, Any]]:
        if not _gives_taps(format, target):
            others = [f"format={other}" for other in ("vllm", "sglang") if _gives_taps(other, target)]
            raise ForedraftError(
                f"format={format} is not known to give drafter={settings.kind} the taps of a {model_type(target)} "
                f"target: set {' or '.join(others) or 'format=null, and decode in Foredraft'}"
            )
        in_vllm = format in ("vllm", "speculators")
        taps = BlockDrafter.choose_taps(settings, target.layers)
        takes_ends = in_vllm and model_type(target) not in DEEPSEEK_LIKE
        if not takes_ends and (taps[0] == 0 or taps[-1] == target.layers):
            yield "taps", None
        reduced = (settings.vocabulary or target.sizes.vocabulary) < target.sizes.vocabulary
        if reduced and (format == "sglang" or (format, settings.kind) == ("llama.cpp", "dflash")):
            yield "vocabulary", None
        if format != "vllm":  # the others put the target's in their place
            yield "own_head", False
            yield "own_embedding", False
        if settings.kind == "dflash" and not in_vllm:
            yield "sample_from_anchor", False
        if format == "llama.cpp":
            yield "attention_bias", False
            if isinstance(settings, DSparkSettings) and settings.confidence:
                yield "confidence_with_markov", True
        rope = settings.rope_on(target)
        partial = rope.get("partial_rotary_factor", 1) != 1
        if (partial and format != "vllm") or (format == "llama.cpp" and rope["rope_type"] != "default"):
            yield "rope", {"rope_type": "default", "rope_theta": rope["rope_theta"]}
        if len({window for window in settings.windows or () if window}) > 1:  # a config holds one length
            yield "windows", None
        if not _can_state_causality(settings, format):
            yield "causal", None


def _head_options(settings: DSparkSettings) -> dict[str, Any]:
    return {
        "markov_rank": settings.markov_rank,
        "markov_head_type": "vanilla",
        "enable_confidence_head": settings.confidence,
        "confidence_head_with_markov": settings.confidence_with_markov,
    }


def _speculators_config(drafter: BlockDrafter, layer: dict[str, Any], k: int) -> dict[str, Any]:
    kind, target = drafter.settings.kind, drafter.source
    return {
        "architectures": ["DSparkDraftModel" if kind == "dspark" else "DFlashDraftModel"],
        "speculators_model_type": kind,
        "dtype": layer["dtype"],
        "aux_hidden_state_layer_ids": list(drafter.taps),
        "sliding_window_non_causal": not any(drafter.causal),  # if false, vLLM makes all of DFlash's layers causal
        "transformer_layer_config": layer,
        "speculators_config": speculators_section(kind, target, k),
    }


def _gives_taps(format: str, target: Source) -> bool:
    return gives_taps(format, target) and (format != "sglang" or model_type(target) in SGLANG_TARGETS)


def _can_state_causality(settings: BlockSettings, format: str) -> bool:
    """A config can say that all layers are causal, or none, or the sliding ones."""
    causal = settings.causal or [False]
    as_sliding = causal == [window > 0 for window in settings.windows or ()]
    if format == "speculators":
        return not any(causal) or (as_sliding and (all(causal) or settings.kind == "dspark"))
    return len(set(causal)) == 1 or (as_sliding and format != "llama.cpp")
