"""speculators' EAGLE-3 of 7 steps and its DSpark, with optimisers and options as `speculators train` sets them up.

Its `Trainer` runs only on an accelerator and takes its states from a vLLM server, so the loop around them is ours.
"""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from speculators.models.dspark import DSparkDraftModel
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.models.eagle3.data import shift_batch
from speculators.train.cli import build_draft_model
from speculators.train.config import TrainConfig
from speculators.train.data import CollateFn
from speculators.train.optimizers import build_optimizers
from torch import Tensor

from foredraft.data.corpus import Sample
from foredraft.models.common.hardware import DTYPES, choose_dtype
from foredraft.models.drafters.dspark import DSparkSettings
from foredraft.models.source import Source

STEPS = 7
ANCHORS = 512  # the most of a sample, as published
WARM_UP = 0.01


class Peer:
    model_class: Any = Eagle3DraftModel

    def __init__(self, source: Source, vocabulary: Tensor, device: torch.device, **options: Any) -> None:
        options |= {"verifier_name_or_path": source.name, "ttt_steps": STEPS, "mask_token_id": 0}
        if device.type == "cpu":  # FlexAttention has no backward pass there, and the fused loss needs Triton
            options |= {"draft_attn_impl": "sdpa", "loss_implementation": "eager"}
        options = TrainConfig.from_flat(options).flatten()
        kept = torch.zeros(source.sizes.vocabulary, dtype=torch.bool).index_fill_(0, vocabulary, True)
        offsets = vocabulary - torch.arange(len(vocabulary))
        self.model = build_draft_model(SimpleNamespace(**options), self.model_class, kept, offsets, len(vocabulary))
        self.model.to(device).train().verifier_norm = torch.nn.Identity()  # our target gives its last state normed
        self.call, _ = self.model_class.get_trainer_kwargs(**options)
        self.optimizers = build_optimizers(self.model, SimpleNamespace(**options))
        self.device, self.dtype = device, DTYPES[choose_dtype("auto", device)]

    def backward(self, samples: Sequence[Sample], features: Sequence[tuple[Tensor, Tensor]], apart: bool) -> float:
        """Adds the gradient of one batch, and returns its loss.

        On a CPU its mask is dense and costs the square of a row's length, so it is fastest with the samples `apart`.
        """
        items = [_item(sample, *own) for sample, own in zip(samples, features, strict=True)]
        rows = [[item] for item in items] if apart else [items]
        tokens, total = sum(len(sample.answer) - 1 for sample in samples), 0.0
        for row in rows:
            batch, call = self._collate(row)
            batch = {name: part.to(self.device) for name, part in batch.items() if isinstance(part, Tensor)}
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                _, loss, _ = self.model(**batch, **call)
            loss = loss * (batch["loss_mask"].sum() / tokens)
            loss.backward()
            total += loss.item()
        return total

    def _collate(self, row: list[dict[str, Tensor]]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The batch, and the further arguments of the model."""
        length = self._padded(sum(len(item["input_ids"]) - 1 for item in row))
        return CollateFn(length, self.model.hidden_size, dtype=self.dtype, preprocess=shift_batch)(row), self.call

    def _padded(self, length: int) -> int:
        return length + -length % (8 if self.device.type == "cpu" else 128)

    def update(self, rate: float) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()


class DSparkPeer(Peer):
    """With our sizes and the published loss. It runs `max_anchors` blocks whatever the text, so it gets just enough."""

    model_class = DSparkDraftModel

    def __init__(
        self, source: Source, vocabulary: Tensor, device: torch.device, settings: DSparkSettings, taps: Sequence[int]
    ) -> None:
        options = {"num_layers": settings.layers, "full_attention_indices": list(range(settings.layers))}
        options |= {"block_size": settings.block_size, "markov_rank": settings.markov_rank}
        options |= {"target_layer_ids": list(taps), "loss_fn": '{"ce": 0.1, "tv": 0.9}'}
        super().__init__(source, vocabulary, device, speculator_type="dspark", **options)

    def _collate(self, row: list[dict[str, Tensor]]) -> tuple[dict[str, Any], dict[str, Any]]:
        length = self._padded(sum(len(item["input_ids"]) for item in row))
        anchors = sum(min(int(item["loss_mask"].sum()), ANCHORS) for item in row)
        return CollateFn(length, self.model.hidden_size, dtype=self.dtype)(row), self.call | {"max_anchors": anchors}


def _item(sample: Sample, state: Tensor, taps: Tensor) -> dict[str, Tensor]:
    """The same rows as ours: the answer's last token is only ever a label."""
    positions = torch.arange(len(state))
    return {
        "input_ids": torch.tensor(sample.prompt + sample.answer[:-1]),
        "hidden_states": taps,
        "verifier_last_hidden_states": state,
        "loss_mask": positions >= len(sample.prompt),
        "lengths": torch.tensor([len(state)]),
        "position_ids": positions,
    }
