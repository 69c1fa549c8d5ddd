"""How transformers' model is run. No list of families decides that, but a trial against the model's plain forward."""

import logging
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foredraft.inference.messages import Draft, node_depths, tree_masks
from foredraft.inference.target import Target
from foredraft.inference.targets.batched import BatchedTarget
from foredraft.inference.targets.sequential import SequentialTarget
from foredraft.models.common.hardware import to_device
from foredraft.models.errors import MALFORMED, ForedraftError, first_line, unusable_config
from foredraft.models.source import Source
from foredraft.models.targets.architecture import text_decoder

log = logging.getLogger(__name__)

PROMPT_LENGTHS = 5, 3
TEXT_LENGTH = 12
TEXT_TOKENS = 2000  # the upper half of these ids is ordinary text: special tokens come before, or last
# Relative errors of the logits: the largest in float32. Rounding may change a token's experts, so otherwise the median.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 1e-3, 0.15


class _Round(NamedTuple):
    parents: list[int]  # of a draft's tokens
    paths: list[list[int]]  # the nodes that each request accepts


TREE_ROUND = _Round(parents=[0, 0, 2], paths=[[0, 2], [0, 2, 3]])
CHAIN_ROUND = _Round(parents=[0, 1, 2], paths=[[0, 1], [0, 1, 2]])
PLAIN_ROUND = _Round(parents=[], paths=[[0], [0]])
ACCEPTED_ROUND = _Round(parents=[0, 1], paths=[[0, 1, 2], [0, 1, 2]])


@torch.inference_mode()
def transformers_target(model: Any, source: Source) -> Target:
    """The first way to run the model that gives its own logits, in a batch and after rolling back."""
    device, random = model.get_input_embeddings().weight.device, Random(0)
    highest = min(source.sizes.vocabulary, TEXT_TOKENS)
    tokens = range(highest // 2, highest)
    texts = [random.choices(tokens, k=TEXT_LENGTH) for _ in PROMPT_LENGTHS]
    with unusable_config(source.label, "fails in transformers' own forward pass"):
        expected = model(input_ids=to_device(texts, device), use_cache=False).logits.to(device)
    attention = text_decoder(model).config._attn_implementation
    for kind in BatchedTarget, SequentialTarget:
        try:
            target = kind(model, source)
            errors = _errors(target, texts, expected)
            exact = target.dtype == torch.float32 and not source.quantisation
            error, tolerance = (errors.max(), EXACT_TOLERANCE) if exact else (errors.median(), ROUNDED_TOLERANCE)
            if error <= tolerance:
                target.release()
                return target
            cause = f"its logits are then off by {error:.1%}"
        except (*MALFORMED, AssertionError) as failure:
            if isinstance(failure, torch.OutOfMemoryError):
                raise
            cause = first_line(failure)
        log.debug("%s does not run as a %s: %s", source.name, kind.__name__, cause)
        text_decoder(model).set_attn_implementation(attention)
    raise ForedraftError(
        f"{source.label} is of type {source.family}, whose cache cannot be rolled back exactly ({cause}): "
        "name another target, or try a later transformers"
    )


def _errors(target: Target, texts: list[list[int]], expected: Tensor) -> Tensor:
    """For each token that is accepted in three rounds. In the first, each request rejects a different number."""
    device, lengths = target.device, list(PROMPT_LENGTHS)
    target.reserve(len(texts), TEXT_LENGTH + 1)
    target.arrange(list(range(len(texts))))
    target.prefill(to_device([text[: max(lengths)] for text in texts], device), (), 0, 0, lengths)
    errors = []
    for parents, paths in TREE_ROUND if target.trees else CHAIN_ROUND, PLAIN_ROUND, ACCEPTED_ROUND:
        draft = Draft([0] * len(parents), parents)
        nodes = [_nodes(text[length:], path, draft) for text, length, path in zip(texts, lengths, paths, strict=True)]
        positions = to_device([[length + depth for depth in node_depths(draft)] for length in lengths], device)
        masks = tree_masks([draft] * len(texts), device)
        logits, _ = target.score(to_device(nodes, device), positions, masks, list(lengths), ())
        for row, path in enumerate(paths):
            target.roll_back(row, lengths[row], path)
            ours, plain = logits[row, path].float(), expected[row, lengths[row] :][: len(path)].float()
            errors.append((ours - plain).std(-1) / plain.std(-1))
            lengths[row] += len(path)
    return torch.cat(errors)


def _nodes(continuation: list[int], path: list[int], draft: Draft) -> list[int]:
    """The text's tokens on the `path`, and the draft's elsewhere."""
    nodes = [0, *draft.tokens]
    for node, token in zip(path, continuation, strict=False):
        nodes[node] = token
    return nodes
