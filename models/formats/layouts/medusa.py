"""Medusa as vLLM loaded it up to 0.32, with one head matrix for all depths."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from foredraft.models.drafters.medusa import Medusa, MedusaSettings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.layouts.layout import Layout, Manifest, check_target
from foredraft.models.formats.weights import Weights
from foredraft.models.source import Source

HEAD = "lm_heads.0.weight"


class MedusaLayout(Layout):
    formats = ("vllm", "vllm-ascend")

    def recognises(self, config: dict[str, Any]) -> bool:
        return config.get("model_type") == "medusa"

    def read(self, weights: Weights, target: Source) -> Manifest:
        config = weights.config
        check_target(weights, target, vocabulary=config["vocab_size"], hidden=config["hidden_size"])
        weights.tensor(HEAD, (config["vocab_size"], config["hidden_size"]))
        tokens = weights["token_map"] if "token_map" in weights else torch.arange(config["vocab_size"])
        vocabulary = tokens.sort().values
        settings = MedusaSettings(
            layers=config["num_hidden_layers"], vocabulary=len(vocabulary), heads=config["num_heads"], bonus=False
        )
        dropped = set() if config.get("medusa_fc_bias") else {name for name in weights if name.endswith(".bias")}
        return Manifest(settings, vocabulary, "vllm", set(weights) - {"token_map", HEAD} - dropped)

    def tensors(self, drafter: Medusa, format: str) -> dict[str, Tensor]:
        """Without what only ssd uses."""
        return drafter.blocks.state_dict(prefix="blocks.")

    def expected(self, drafter: Medusa, manifest: Manifest) -> dict[str, Tensor]:
        """Without `medusa_fc_bias`, the biases stay zero."""
        biased = any(name.endswith(".bias") for name in manifest.names)
        views = self.tensors(drafter, manifest.format).items()
        return {name: view for name, view in views if biased or not name.endswith(".bias")}

    def fill(self, drafter: Medusa, manifest: Manifest, weights: Weights) -> None:
        super().fill(drafter, manifest, weights)
        drafter.head.weight.copy_(weights[HEAD][manifest.vocabulary] * weights.config.get("logit_scale", 1))

    def extras(self, drafter: Medusa, format: str, origin: Weights) -> dict[str, Tensor]:
        """vLLM 0.32 fails to load a reduced head, so the other tokens get the mean row, whose logit never wins.

        It then passes over `token_map`, which tells our import the rows to keep.
        """
        rows, kept = drafter.head.weight.detach(), drafter.vocabulary
        narrow = rows.to(drafter.embedding.weight.dtype)
        if torch.equal(narrow, rows):  # a frozen head goes out in the target's dtype
            rows = narrow
        whole = rows.mean(0).repeat(drafter.source.sizes.vocabulary, 1)
        whole[kept] = rows
        return {HEAD: whole, "token_map": kept}

    def config(self, drafter: Medusa, format: str, k: int) -> dict[str, Any]:
        """None of the target's keys: vLLM takes any with "num" and "heads" in it for the number of heads."""
        return {
            "architectures": ["MedusaModel"],
            "model_type": "medusa",
            "hidden_size": drafter.source.sizes.hidden,
            "vocab_size": drafter.source.sizes.vocabulary,
            "num_heads": drafter.settings.heads,
            "num_hidden_layers": drafter.settings.layers,
            "medusa_fc_bias": True,
            "original_lm_head": True,
        }

    def needs(self, settings: MedusaSettings, target: Source, format: str) -> Iterator[tuple[str, Any]]:
        if target.family == "mimo":
            raise ForedraftError(f"format={format} hands Medusa MiMo's last state before its norm: set drafter=mtp")
        yield from ()

    def max_k(self, settings: MedusaSettings) -> int | None:
        return settings.heads
