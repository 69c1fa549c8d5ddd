"""The fast path: a dense Llama-like model, with its weights read straight into our layers."""

from collections.abc import Sequence
from dataclasses import fields

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from foredraft.models.errors import ForedraftError
from foredraft.models.layers import Context, Stack
from foredraft.models.source import Source
from foredraft.models.targets.architecture import DENSE_FAMILIES, ROPE_TYPES
from foredraft.models.targets.blocks import llama_block, sliding_window
from foredraft.models.targets.tensor_names import block_tensors, under

# The keys of those families' configs that our layers follow, and those that do not change a forward pass.
KNOWN_KEYS = frozenset(
    [
        *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
        *("num_key_value_heads", "head_dim", "max_position_embeddings", "rms_norm_eps", "rope_parameters"),
        *("attention_bias", "mlp_bias", "tie_word_embeddings"),
        *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
        *("attention_dropout", "initializer_range", "pretraining_tp", "use_cache"),
        *("bos_token_id", "eos_token_id", "pad_token_id"),
    ]
)
COMMON_KEYS = ("attention_chunk_size", "per_layer_config", "text_config")  # transformers reads these of any family
UNUSED_TENSORS = ("rotary_emb.inv_freq", "model.mtp_layers.", "lm_head.weight")  # the last where it is tied


class FusedModel(nn.Module):
    def __init__(self, embedding: nn.Embedding, stack: Stack, head: nn.Linear) -> None:
        super().__init__()
        self.embedding, self.stack, self.head = embedding, stack, head

    def forward(self, tokens: Tensor, context: Context, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The normed last state, and the tapped states side by side, for tokens [batch, rows]."""
        tapped = []
        for index, state in enumerate(self.stack.states(self.embedding(tokens), context)):
            if index in taps:
                tapped.append(state)
        return state, torch.cat(tapped, dim=-1) if tapped else state[..., :0]


def why_not_fused(source: Source) -> str | None:
    """What our layers would ignore of this model. None if they compute it."""
    config = source.config
    if source.family not in DENSE_FAMILIES:
        return f"is of type {source.family}"
    if source.adapter or source.quantisation or source.remote_code:
        return "has an adapter, is quantised, or runs its own code"
    if config.rope_parameters["rope_type"] not in ROPE_TYPES:
        return f"has rope_type={config.rope_parameters['rope_type']}"
    if keys := _ignored_keys(source):
        return f"has the config key {keys[0]}"
    used = _tensors(_empty_stack(source, torch.float32)).keys() | {"model.embed_tokens.weight"}
    if names := [name for name in source.files.keys() - used if not any(part in name for part in UNUSED_TENSORS)]:
        return f"has the tensor {min(names)}"
    return None


def _ignored_keys(source: Source) -> list[str]:
    """A key that a later transformers gives these families counts too, unless it is at its default."""
    config, known = source.config, KNOWN_KEYS | {field.name for field in fields(PreTrainedConfig)}
    declared = {field.name: field.default for field in fields(config)}
    changed = [key for key, default in declared.items() if key not in known and getattr(config, key) != default]
    foreign = [key for key in (*COMMON_KEYS, "sliding_window") if key not in declared]
    return changed + [key for key in foreign if source.weights.config.get(key)]


def load_fused(source: Source, dtype: torch.dtype, device: torch.device) -> FusedModel:
    """The host holds one tensor at a time."""
    stack, sizes = _empty_stack(source, dtype).to_empty(device=device), source.sizes
    # On a CPU the embedding stays in its file, and only the rows in use take memory.
    embedding = nn.Embedding.from_pretrained(source.embedding().to(device, dtype))
    head = nn.Linear(sizes.hidden, sizes.vocabulary, bias=False, device="meta", dtype=dtype)
    head.weight = embedding.weight if source.outer.tied else nn.Parameter(torch.empty_like(head.weight, device=device))
    tensors = _tensors(stack) | ({} if source.outer.tied else {"lm_head.weight": head.weight.detach()})
    if missing := tensors.keys() - source.weights.keys():  # now, not after all the others have been read
        raise ForedraftError(f"{source.label} lacks the tensor {min(missing)}")
    source.weights.fill(tensors)
    return FusedModel(embedding, stack, head).requires_grad_(False).eval()


def _tensors(stack: Stack) -> dict[str, Tensor]:
    """Views of its weights, under their names in a checkpoint."""
    tensors = {"model.norm.weight": stack.norm.weight.detach()}
    for layer, block in enumerate(stack.blocks):
        tensors |= under(f"model.layers.{layer}", block_tensors(block))
    return tensors


def _empty_stack(source: Source, dtype: torch.dtype) -> Stack:
    with torch.device("meta"):
        blocks = [llama_block(layer, source.sizes, sliding_window(layer)) for layer in source.decoder_layers]
        return Stack(source.sizes, blocks, source.rope()).to(dtype)
