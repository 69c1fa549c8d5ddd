"""MTP as DeepSeek trains it: the target learns too, from its own next-token loss and from the drafter's."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from foredraft.data.corpus import Sample
from foredraft.data.packing import pack
from foredraft.data.shards import answer_seed
from foredraft.inference.auto.profile import Fitted, fit_profile
from foredraft.inference.engine import Engine, make_request
from foredraft.inference.loop import finished
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.files import atomic
from foredraft.models.errors import require
from foredraft.models.settings import DrafterSettings, TargetSettings
from foredraft.models.source import Source
from foredraft.models.targets.architecture import DENSE_FAMILIES, LogitTransform, decoder_layers, text_decoder
from foredraft.models.targets.pretrained import load_pretrained
from foredraft.train.objective.interface import TrainingModel

CHUNK_LOGITS = 2**26


class JointSums(NamedTuple):
    """Sums over the batch, as in `BatchSums`."""

    loss: Tensor  # the target's, plus the drafter's times its weight
    accepted: Tensor
    passes: Tensor
    target_loss: Tensor


class Joint(nn.Module):
    """The target is transformers' own model, and lends the drafter its embedding and head."""

    def __init__(self, unroll: TrainingModel, source: Source, weight: float) -> None:
        super().__init__()
        self.target = load_pretrained(source, torch.float32, torch.device("cpu")).requires_grad_()
        # These keep samples apart where their positions start again. Recurrent states and sparse attention do not.
        self.packs = source.family in DENSE_FAMILIES
        for layer in self.layers:  # only their inputs are kept for the backward pass
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        self.unroll, self.source, self.weight = unroll, source, weight
        self.drafter.embedding = self.target.get_input_embeddings()
        self.drafter.head = self.target.get_output_embeddings()

    @property
    def drafter(self) -> Any:
        return self.unroll.drafter

    @property
    def layers(self) -> list[nn.Module]:
        return decoder_layers(self.target)

    def forward(self, samples: Sequence[Sample]) -> JointSums:
        head, dtype = self.drafter.head.weight, self.unroll.teacher_head.dtype
        texts = [torch.tensor((prompt + answer)[:-1], device=head.device) for prompt, answer in samples]
        with torch.autocast(head.device.type, dtype, enabled=dtype != torch.float32):
            states = self._last_states(texts)

        rows = max(1, CHUNK_LOGITS // len(head))
        answer_states = torch.cat([state[-len(sample.answer) :] for state, sample in zip(states, samples, strict=True)])
        labels = torch.tensor([token for sample in samples for token in sample.answer], device=head.device)
        chunks = zip(answer_states.to(dtype).split(rows), labels.split(rows), strict=True)
        transform = self.source.logit_transform
        losses = [checkpoint(_cross_entropy, head, transform, *chunk, use_reentrant=False) for chunk in chunks]
        target_loss = torch.stack(losses).sum()

        self.unroll.teacher_head = head.detach().to(dtype)
        drafted = self.unroll(pack(samples, [(state.detach(), state) for state in states]))
        loss = target_loss + self.weight * drafted.loss
        return JointSums(loss, drafted.accepted, drafted.passes, target_loss.detach())

    def _last_states(self, texts: list[Tensor]) -> list[Tensor]:
        decoder, lengths = text_decoder(self.target), [len(text) for text in texts]
        if not self.packs:
            padded = decoder(pad_sequence(texts, batch_first=True), use_cache=False).last_hidden_state
            return [states[:length] for states, length in zip(padded, lengths, strict=True)]
        positions = torch.cat([torch.arange(length, device=texts[0].device) for length in lengths])
        output = decoder(torch.cat(texts)[None], position_ids=positions[None], use_cache=False)
        return list(output.last_hidden_state[0].split(lengths))

    def save_target(self, folder: Path) -> None:
        """In the dtype that it came in. The drafter is then the new target's."""
        config = self.target.config
        if getattr(config, "num_nextn_predict_layers", 0):
            config.num_nextn_predict_layers = 0  # transformers does not load a target's own MTP layers
        with atomic(folder) as written:
            self.target.to(self.source.embedding().dtype).save_pretrained(written)
            self.source.tokenizer.save_pretrained(written)
        self.drafter.source = Source(str(folder))
        self.drafter.source.template = self.source.template


def check_joint(drafter: DrafterSettings, source: Source) -> None:
    require(drafter.kind == "mtp", "train.joint", "true", "false, unless drafter=mtp")
    full_head = (drafter.vocabulary or math.inf) >= source.sizes.vocabulary
    require(full_head, "drafter.vocabulary", drafter.vocabulary, "null under train.joint, which shares the whole head")
    require(drafter.taps is None, "drafter.taps", drafter.taps, "null under train.joint, which reads the normed state")
    plain = not (source.quantisation or source.adapter or source.remote_code or source.family == "mimo")
    rule = f"false for {source.name}, which is quantised, is an adapter or has its own code"
    require(plain, "train.joint", "true", rule)
    require(source.config is source.full_config, "train.joint", "true", "false for a vision-language model")
    require(source.logit_transform.bias is None, "train.joint", "true", "false for a target whose head has a bias")


def validate_pair(
    folder: Path, prompts: list[list[int]], settings: DecodeSettings, target: TargetSettings, seed: int
) -> Fitted:
    """As `Validation`, but the new target first gives its own answers to the prompts."""
    with Engine(str(folder), replace(settings, mode="ar", batch_size=min(len(prompts), 16)), target) as engine:
        limit = settings.max_new_tokens
        requests = [make_request(engine.source, ids, limit, answer_seed(seed, ids), "a prompt") for ids in prompts]
        recordings = engine.record(finished(engine.run(requests)))
        return fit_profile(engine.drafter, recordings, settings)


def _cross_entropy(head: Tensor, transform: LogitTransform, states: Tensor, labels: Tensor) -> Tensor:
    """Each chunk casts the head for itself, so that autograd sums the chunks' gradients in float32."""
    return F.cross_entropy(transform((states @ head.to(states.dtype).T).float()), labels, reduction="sum")
