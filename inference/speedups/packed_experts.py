"""transformers' experts for the CPU, each with its weights prepacked as a linear layer's are."""

from typing import Any

import torch
from torch import Tensor, nn

from foredraft.inference.speedups.prepacking import prepack


class PackedExperts(nn.Module):
    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.up = _linears(experts, "gate_up_proj" if experts.has_gate else "up_proj")
        self.down = _linears(experts, "down_proj")
        self.activate = experts._apply_gate if experts.has_gate else experts.act_fn

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """The states are [tokens, hidden], and the others [tokens, k]."""
        chosen, order = top_k_index.flatten().sort()
        used, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))

        def by_expert(linears: list[nn.Module], rows: Tensor) -> Tensor:
            parts = zip(used, rows.split(counts), strict=True)
            return torch.cat([linears[expert].forward(part) for expert, part in parts])

        tokens = order // top_k_index.shape[1]
        outputs = by_expert(self.down, self.activate(by_expert(self.up, hidden_states[tokens])))
        weighted = outputs.float() * top_k_weights.flatten()[order, None]
        return weighted.new_zeros(hidden_states.shape).index_add_(0, tokens, weighted).to(hidden_states.dtype)


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts, with plain weights on the CPU."""
    weight = getattr(module, "down_proj", None)
    return hasattr(module, "has_gate") and type(weight) is nn.Parameter and weight.is_cpu and weight.itemsize > 1


def prepack_experts(experts: Any) -> nn.Module:
    """The module as it is if it does more than `PackedExperts`, as a later family's may."""
    packed, generator = PackedExperts(experts), torch.Generator().manual_seed(0)
    hidden = experts.down_proj.shape[2 if experts.is_transposed else 1]
    states = torch.randn(2, hidden, generator=generator).to(experts.down_proj.dtype)
    trial = states, torch.tensor([[0], [len(packed.up) - 1]]), states.new_ones(2, 1)
    expected = experts(*trial).float()
    rounding = max(1e-4, 4 * torch.finfo(states.dtype).eps)
    if not torch.dist(packed(*trial).float(), expected) <= rounding * expected.norm():
        return experts
    for name in "gate_up_proj", "up_proj", "down_proj":  # `activate` keeps the module alive
        setattr(experts, name, None)
    return packed


def _linears(experts: Any, name: str) -> list[nn.Module]:
    linears = []
    for index, weight in enumerate(getattr(experts, name)):
        linear = nn.Linear(1, 1, bias=False, device="meta")
        linear.weight = nn.Parameter((weight.T if experts.is_transposed else weight).contiguous(), requires_grad=False)
        if experts.has_bias:
            linear.bias = nn.Parameter(getattr(experts, f"{name}_bias")[index], requires_grad=False)
        linears.append(prepack(linear, lossy=False))
    return linears
