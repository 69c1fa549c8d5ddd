"""The penalties of a generation config, as vLLM applies them: to float32 logits, before the temperature."""

import numpy as np
import torch
from torch import Tensor

from foredraft.inference.messages import Answer, Draft
from foredraft.models.common.hardware import to_device


def penalize(logits: Tensor, answers: list[Answer], drafts: list[Draft], tree_mask: Tensor) -> Tensor:
    """`logits` are [requests, nodes, vocabulary], and may be overwritten. `tree_mask` is [requests, nodes, nodes].

    The drafted tokens that lead to a node count as part of its answer.
    """
    tokens, in_answer = _histories(answers, drafts, tree_mask)
    penalties = [answer.request.penalties for answer in answers]
    repetition, presence, frequency = to_device(penalties, logits.device).float().T[..., None, None]
    logits = logits.float()
    seen = logits.gather(-1, tokens)
    seen = torch.where(seen > 0, seen / repetition, seen * repetition)
    if any(penalty.presence_penalty or penalty.frequency_penalty for penalty in penalties):
        counts = torch.zeros_like(logits).scatter_add_(-1, tokens, in_answer.float()).gather(-1, tokens)
        seen = seen - frequency * counts - presence * (counts > 0)
    return logits.scatter_(-1, tokens, seen)  # all occurrences of a token write the same value


def _histories(answers: list[Answer], drafts: list[Draft], tree_mask: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens up to each node [requests, nodes, length], and which of them are the answer's.

    Padding repeats the prompt's first token, which changes no penalty.
    """
    device, nodes = tree_mask.device, tree_mask.shape[1]
    settled = max(answer.length for answer in answers)
    texts = np.empty((len(answers), settled + nodes - 1), np.int64)
    answered = np.zeros(texts.shape, bool)
    for row, (answer, draft) in enumerate(zip(answers, drafts, strict=True)):
        prompt = answer.request.prompt
        texts[row] = prompt + answer.tokens + prompt[:1] * (settled - answer.length) + draft.tokens
        answered[row, len(prompt) : answer.length] = True
    answered[:, settled:] = True
    tokens, in_answer = (torch.from_numpy(part[:, None]).to(device, non_blocking=True) for part in (texts, answered))
    on_path = torch.cat([tree_mask.new_ones(len(answers), nodes, settled), tree_mask[..., 1:]], dim=-1)
    return tokens.where(on_path, tokens[..., :1]), in_answer & on_path
