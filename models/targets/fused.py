"""The target: its weights read straight into our layers, and run with taps."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from foredraft.models.errors import ForedraftError
from foredraft.models.layers import Context, Shard, Stack
from foredraft.models.source import Source
from foredraft.models.targets.blocks import empty_blocks, size_in_bytes
from foredraft.models.targets.sharding import ShardedStack, choose_devices, split
from foredraft.models.targets.tensor_names import block_tensors, under


class FusedModel(nn.Module):
    def __init__(self, embedding: nn.Embedding, stack: Stack, head: nn.Linear) -> None:
        super().__init__()
        self.embedding, self.stack, self.head = embedding, stack, head

    def forward(self, tokens: Tensor, context: Context, taps: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The normed last state, and the tapped states side by side, for tokens [batch, rows]."""
        tapped = []
        for index, state in enumerate(self.stack.states(self.embedding(tokens), context)):
            if index in taps:
                tapped.append(state.to(tokens.device))
        return state, torch.cat(tapped, dim=-1) if tapped else state[..., :0]


def load_fused(
    source: Source,
    dtype: torch.dtype,
    device: torch.device,
    devices: Sequence[str] | None = None,
    taken: torch.device | None = None,
) -> FusedModel:
    """Embedding and head go to `device`, the layers where `choose_devices` says. The host holds a tensor at a time."""
    blocks, sizes = empty_blocks(source, dtype), source.sizes
    layer_bytes = [size_in_bytes(block) for block in blocks]
    total_bytes = sum(layer_bytes) + _embedding_and_head_bytes(source, dtype)
    shards = split(layer_bytes, choose_devices(total_bytes, device, devices, taken))
    layer_devices = [shard.device for shard in shards for _ in range(shard.layers)]
    for block, layer_device in zip(blocks, layer_devices, strict=True):
        block.to_empty(device=layer_device)
    parts = blocks[0].sizes, blocks, source.rope()
    stack = Stack(*parts) if shards == [Shard(device, len(blocks))] else ShardedStack(*parts, shards)
    stack.norm.to(device, dtype)
    # On a CPU the embedding stays in its file, and only the rows in use take memory.
    embedding = nn.Embedding.from_pretrained(source.embedding().to(device, dtype))
    head = nn.Linear(sizes.hidden, sizes.vocabulary, bias=False, device="meta", dtype=dtype)
    head.weight = embedding.weight if source.tied else nn.Parameter(torch.empty_like(head.weight, device=device))
    target = FusedModel(embedding, stack, head).requires_grad_(False).eval()
    stacked = any(name.endswith("mlp.experts.down_proj") for name in source.weights)
    tensors = fused_tensors(target, source.family, stacked)
    del tensors["model.embed_tokens.weight"]
    if missing := tensors.keys() - source.weights.keys():  # now, not after all the others have been read
        raise ForedraftError(f"{source.weights.label} lacks the tensor {min(missing)}")
    source.weights.fill(tensors)
    return target


def fused_tensors(target: FusedModel, family: str, stacked: bool = False) -> dict[str, Tensor]:
    """Views of all its weights, under their names in a checkpoint."""
    outer = {"model.embed_tokens.weight": target.embedding.weight, "model.norm.weight": target.stack.norm.weight}
    if target.head.weight is not target.embedding.weight:
        outer["lm_head.weight"] = target.head.weight
    tensors = {name: tensor.detach() for name, tensor in outer.items()}
    for layer, block in enumerate(target.stack.blocks):
        tensors |= under(f"model.layers.{layer}", block_tensors(block, family, stacked))
    return tensors


def weight_bytes(source: Source, dtype: torch.dtype) -> int:
    """What the target takes once loaded, from its config alone."""
    return sum(map(size_in_bytes, empty_blocks(source, dtype))) + _embedding_and_head_bytes(source, dtype)


def _embedding_and_head_bytes(source: Source, dtype: torch.dtype) -> int:
    matrices = 1 if source.config.tie_word_embeddings else 2
    return matrices * source.sizes.vocabulary * source.sizes.hidden * dtype.itemsize
