"""A target's embedding, final norm and head, read from its files without its layers."""

import copy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn

from foredraft.models.common.hardware import pick_device
from foredraft.models.errors import unusable_config
from foredraft.models.targets.architecture import LogitTransform, scale_and_cap, text_decoder
from foredraft.models.targets.pretrained import load_pretrained

if TYPE_CHECKING:
    from foredraft.models.source import Source


class _Computed(NamedTuple):
    embedding: Tensor
    head: Tensor
    bias: Tensor


class OuterWeights:
    def __init__(self, source: "Source") -> None:
        self.source = source
        self._embedding = source.skeleton.get_input_embeddings()
        self._head = source.skeleton.get_output_embeddings()

    def embedding(self) -> Tensor:
        name = self._stored_name(self._embedding)
        return self._matrix(name) if name else self._computed.embedding

    def head(self) -> Tensor:
        if self.tied:
            return self.embedding()
        name = self._stored_name(self._head)
        return self._matrix(name) if name else self._computed.head

    @cached_property
    def tied(self) -> bool:
        """As in transformers, a stored head counts even if the config says that it is tied."""
        if self._head.weight is not self._embedding.weight or self._adapts(self._embedding) or self._adapts(self._head):
            return False
        name = self._stored_name(self._head)
        return name is None or torch.equal(self._matrix(name), self.embedding())

    @property
    def plain(self) -> bool:
        """Whether embedding and head can be had without loading the whole model."""
        return bool(self._stored_name(self._embedding) and (self.tied or self._stored_name(self._head)))

    def logit_transform(self) -> LogitTransform:
        with unusable_config(self.source.label, "makes its logits in a way that no drafter can learn from"):
            transform = scale_and_cap(self.source.skeleton)
        if self._head.bias is None:
            return transform
        name = self._stored_name(self._head, "bias")
        return replace(transform, bias=self.source.weights[name].float() if name else self._computed.bias)

    def final_norm(self) -> nn.Module | None:
        """The family's own module, in float32, since they differ in how they centre and scale. None if not found."""
        children = text_decoder(self.source.skeleton).named_children()
        norms = {name: child for name, child in children if "Norm" in type(child).__name__}
        if not norms:
            return None
        empty, tensors = norms.get("norm", list(norms.values())[-1]), {}
        for kind, tensor in empty.state_dict().items():
            if (name := self._stored_name(empty, kind)) is None:
                return None
            tensors[kind] = self.source.weights.tensor(name, tensor.shape).float()
        norm = copy.deepcopy(empty)
        norm.load_state_dict(tensors, assign=True)
        return norm.requires_grad_(False)

    def _stored_name(self, module: nn.Module, kind: str = "weight") -> str | None:
        """None unless the files hold this tensor of the skeleton just as the model uses it.

        Files and classes differ in their prefixes, so it is found by its module's own name.
        """
        path, files = self._path_of(module), self.source.files
        ending = f".{path.rpartition('.')[2]}.{kind}"
        names = [name for name in files if f".{name}".endswith(ending) and not _is_in_side_module(name)]
        if f"{path}.{kind}" in files:
            names = [f"{path}.{kind}"]
        if len(names) != 1 or self._adapts(module):
            return None
        (name,) = names
        beside = [other for other in files if other.startswith(name.removesuffix(kind))]
        has_scales = any(not other.endswith((".weight", ".bias")) for other in beside)
        return None if has_scales else name

    def _path_of(self, module: nn.Module) -> str:
        return next(path for path, other in self.source.skeleton.named_modules() if other is module)

    def _adapts(self, module: nn.Module) -> bool:
        own_name = self._path_of(module).rpartition(".")[2]
        return any(f".{own_name}." in name for name in self.source.adapter or ())

    def _matrix(self, name: str) -> Tensor:
        sizes = self.source.sizes
        return self.source.weights.tensor(name, (sizes.vocabulary, sizes.hidden))

    @cached_property
    def _computed(self) -> _Computed:
        """For modules that are quantised or adapted: what they make of every token, and of every unit vector."""
        source = self.source
        device = pick_device(None if source.quantisation else "cpu", "target.device")
        model = load_pretrained(source, source.full_config.dtype or torch.float32, device)
        embed, head = model.get_input_embeddings(), model.get_output_embeddings()
        embedding = embed(torch.arange(source.sizes.vocabulary, device=device))
        embedding = embedding / getattr(self._embedding, "scalar_embed_scale", 1)
        basis = torch.eye(source.sizes.hidden, dtype=embedding.dtype, device=device)
        bias = head(torch.zeros_like(basis[:1]))
        return _Computed(embedding.cpu(), (head(basis) - bias).T.contiguous().cpu(), bias[0].cpu())


def _is_in_side_module(name: str) -> bool:
    """In a numbered layer, an MTP module or an encoder, which may have an embedding or a norm of the same name."""
    return any(part.isdigit() or part.startswith(("mtp", "vis", "audio")) for part in name.split("."))
