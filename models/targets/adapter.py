"""A PEFT adapter's folder, and the base model that it names."""

from pathlib import Path

from foredraft.models.errors import ForedraftError
from foredraft.models.formats.weights import MissingConfigError, Weights

ADAPTER_SCALE_KEYS = ("lora_alpha", "alpha_pattern", "use_rslora")  # these change it, and not its tensors


class Adapter(Weights):
    CONFIG = "adapter_config.json"

    def __init__(self, name: str, key: str) -> None:
        super().__init__(name, key, drafter=False)
        self._file_names = ("adapter_model.safetensors",)
        if self.config.get("num_virtual_tokens"):
            raise ForedraftError(f"{self.label} is an adapter that learns a prompt: name one that changes weights")


def open_weights(name: str, key: str) -> tuple[Weights, Adapter | None]:
    """The model's weights, and its adapter if it is one. As in transformers, a base in the same folder counts first."""
    try:
        weights = Weights(name, key, drafter=False)
    except MissingConfigError as no_model:
        try:
            adapter = Adapter(name, key)
        except MissingConfigError:
            raise no_model from None
        return _base_of(adapter), adapter
    return weights, Adapter(name, key) if weights.find(Adapter.CONFIG) else None


def _base_of(adapter: Adapter) -> Weights:
    base = adapter.config.get("base_model_name_or_path")
    if not base or not isinstance(base, str) or (Path(base).is_absolute() and not Path(base).exists()):
        raise ForedraftError(
            f"{adapter.label} is an adapter for {base}, which is not here: "
            f"set base_model_name_or_path in its {Adapter.CONFIG}"
        )
    return Weights(base, f"{adapter.label}, with base_model_name_or_path", drafter=False)
