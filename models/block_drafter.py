"""Drafters that draft a whole block in one pass: the backbone of DFlash and DSpark.

The *context* is the text whose taps are known. It gives each layer keys and values, and nothing else. A *block*
is `block_size` rows at consecutive positions, from that of its bonus token on. The first row takes the bonus token
and the others the mask token. Each sees the context and its whole block.

Under ssd the tokens being verified have no taps yet. They run as a *spine*: ordinary causal rows, each of which
takes its own token at its own position. That gives three layouts, where the context ends before position a:

    fresh      no spine                     block at a:          [bonus, mask, mask, ...]
    guessed    spine at a, ..., a + n       block at a + n + 1:  [guessed bonus, mask, mask, ...]
    blind      spine at a, ..., a + n       block at a + n + 1:  [mask, mask, mask, ...]

The spine is the last bonus token and n accepted drafts. A block sees it, but no spine row sees a block.
The bonus token is guessed from the spine's last row, or without `sample_from_anchor` from the blind block's first.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foredraft.models.drafter import TrainableDrafter
from foredraft.models.errors import require, require_at_least
from foredraft.models.layer_settings import LayerSettings
from foredraft.models.layers import Block, Context, Norm, Sizes, Stack, rotate
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source

TAPS = 5
LARGEST_BLOCK = 64


@dataclass
class BlockSettings(LayerSettings):
    layers: int = 2
    block_size: int = 8  # rows, the bonus token's included
    sample_from_anchor: bool = False  # each row predicts the next token. If not, a mask predicts its own position
    mask_token: int | None = None  # null: one that the target does not use
    attention_bias: bool = False
    windows: list[int] | None = None  # how far back each layer looks; 0 is no limit
    causal: list[bool] | None = None  # for each layer, whether a row is blind to the later rows of its block
    own_embedding: bool = False  # frozen like the target's, but stored; only an imported one differs
    own_head: bool = False  # even with the whole vocabulary, where the head is otherwise the target's own

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in "norm_taps", "norm_output":
            require(getattr(self, key), f"drafter.{key}", False, f"left as it is: {self.kind}'s norms are fixed")
        rule = f"from {1 + self.first_draft} to {LARGEST_BLOCK}"
        require(self.first_draft < self.block_size <= LARGEST_BLOCK, "drafter.block_size", self.block_size, rule)
        require_at_least(0, "drafter", mask_token=self.mask_token)
        if self.windows is not None:
            valid = len(self.windows) == self.layers and all(
                not each or each > self.block_size for each in self.windows
            )
            require(valid, "drafter.windows", self.windows, "one number a layer, each 0 or above drafter.block_size")
        if self.causal is not None:
            require(len(self.causal) == self.layers, "drafter.causal", self.causal, "one true or false a layer")

    @property
    def first_draft(self) -> int:
        """The row of a block that predicts the token after the bonus token."""
        return 0 if self.sample_from_anchor else 1

    @property
    def drafts(self) -> int:
        """The largest K."""
        return self.block_size - self.first_draft

    def check_depth(self, k: int, key: str) -> None:
        rule = f"at most {self.drafts}, all that {self.kind} drafts with drafter.block_size={self.block_size}"
        require(k <= self.drafts, key, k, rule)


class BlockDrafter(TrainableDrafter):
    """Drafting is `context_kv` for the new taps, `run` over blocks, `drafts` and `head`, and then token by token
    `markov_bias`. A block always runs whole, however few of its drafts are wanted: its rows see each other."""

    Settings = BlockSettings
    settings: BlockSettings

    def __init__(self, settings: DrafterSettings, source: Source, vocabulary: Tensor) -> None:
        own_head = getattr(settings, "own_head", False) or len(vocabulary) < source.sizes.vocabulary
        own = {"embedding.weight": getattr(settings, "own_embedding", False), "head.weight": own_head}
        self.borrowed = tuple(name for name, is_own in own.items() if not is_own)
        super().__init__(settings, source, vocabulary)
        settings = self.settings
        sizes = settings.sizes_on(source)
        self.mask_token = unused_token(source) if settings.mask_token is None else settings.mask_token
        require(self.mask_token < sizes.vocabulary, "drafter.mask_token", self.mask_token, f"below {sizes.vocabulary}")
        settings.mask_token = self.mask_token  # stored, since a fine-tune of the target may have other tokens
        self.causal = tuple(settings.causal or [False] * settings.layers)
        self.fc = nn.Linear(len(self.taps) * sizes.hidden, sizes.hidden, bias=False)
        self.context_norm = Norm(sizes.hidden, sizes.eps)
        blocks = [_qwen3_layer(settings, sizes, layer) for layer in range(settings.layers)]
        self.stack = Stack(sizes, blocks, settings.make_rope(source))

    @staticmethod
    def choose_taps(settings: DrafterSettings, layers: int) -> tuple[int, ...]:
        """By default as published: evenly from what leaves the second layer to what leaves the third last."""
        if settings.taps is not None:
            require(settings.taps[-1] <= layers, "drafter.taps", settings.taps, f"at most {layers} each")
            return tuple(settings.taps)
        first, last = (2, layers - 2) if layers > 4 else (1, max(layers - 1, 1))
        return tuple(sorted({round(first + (last - first) * tap / (TAPS - 1)) for tap in range(TAPS)}))

    def read(self, taps: Tensor) -> Tensor:
        return self.context_norm(self.fc(taps))

    def context_kv(self, taps: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values, [batch, rows, kv_heads, head_dim], from the taps at `positions` [batch, rows].

        Unlike in EAGLE there is no shift: a position's keys come from its own taps, and from no token.
        """
        features, sizes = self.read(taps), self.stack.sizes
        cos, sin = self.stack.rope(positions, features.dtype)
        layers = []
        for layer in self.stack.blocks:
            block = getattr(layer, "block", layer)  # a compiled layer holds the plain one
            keys_and_values = _skip_queries(block.qkv, features, sizes.heads * sizes.head_dim)
            keys, values = keys_and_values.unflatten(-1, (2, sizes.kv_heads, sizes.head_dim)).unbind(-3)
            layers.append((rotate(block.k_norm(keys), cos, sin), values))
        return layers

    def block_tokens(self, bonus: Tensor) -> Tensor:
        """[..., block_size], from bonus tokens [...]. That of a blind block is `mask_token`."""
        return F.pad(bonus[..., None], (0, self.settings.block_size - 1), value=self.mask_token)

    def run(self, tokens: Tensor, context: Context) -> Tensor:
        """The normed last states [batch, rows, hidden] of spines and blocks, from their tokens [batch, rows].

        In the layers that `causal` marks, the `context` must hide a block's later rows from its earlier ones.
        """
        *_, hidden = self.stack.states(self.embedding(tokens).to(self.stack.norm.weight.dtype), context)
        return hidden

    def drafts(self, hidden: Tensor) -> Tensor:
        """Of blocks [..., block_size, hidden], the rows that draft. The first predicts what follows the bonus token."""
        return hidden[..., self.settings.first_draft :, :]

    def markov_bias(self, previous: Tensor) -> Tensor | None:
        """[..., draft vocabulary], to add to the head's logits. `previous` [...] is the target's id of the token
        before the one predicted: for a block's first draft the real bonus token, in every layout."""
        return None

    def confidence(self, hidden: Tensor, previous: Tensor) -> Tensor | None:
        """[...]: the log-odds that a row's draft is accepted, if those before it are."""
        return None


def unused_token(source: Source) -> int:
    """The tokenizer's mask token, or a row of the embedding that no token has, or its last special token.

    A row of zeros will not do: every mask would ask the same query, wherever it stands.
    """
    if (embedding := source.embedding()).is_meta:  # a dry run
        return 0
    tokenizer = source.tokenizer
    special = [index for index, token in tokenizer.added_tokens_decoder.items() if token.special]
    candidates = [tokenizer.mask_token_id, len(tokenizer), *sorted(special, reverse=True), *range(len(embedding))]
    usable = (token for token in candidates if token is not None and token < len(embedding))
    return next(token for token in usable if token not in source.stop_tokens and embedding[token].any())


def _skip_queries(qkv: nn.Module, x: Tensor, queries: int) -> Tensor:
    if not isinstance(qkv, nn.Linear):  # prepacked, and so cannot be cut
        return qkv(x)[..., queries:]
    return F.linear(x, qkv.weight[queries:], None if qkv.bias is None else qkv.bias[queries:])


def _qwen3_layer(settings: BlockSettings, sizes: Sizes, layer: int) -> Block:
    window = settings.windows[layer] if settings.windows else None
    block = Block(sizes, window=window or None)
    block.q_norm, block.k_norm = Norm(sizes.head_dim, sizes.eps), Norm(sizes.head_dim, sizes.eps)
    if settings.attention_bias:
        for projection in block.qkv, block.out:
            projection.bias = nn.Parameter(torch.zeros(projection.out_features))
    return block
