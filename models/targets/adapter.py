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
        if self.config.get("num_virtual_tokens") or self.config.get("alora_invocation_tokens"):
            raise ForedraftError(f"{self.label} adapts only some positions: name an adapter that changes the weights")

    @property
    def has_vision_class(self) -> bool:
        """Whether it was trained on a vision-language model's class. Its tensors then fit only that."""
        return any("language_model." in name for name in self)


def open_weights(name: str, key: str) -> tuple[Weights, Adapter | None]:
    """The model's weights, and its adapter if it is one."""
    try:
        weights = Weights(name, key, drafter=False)
    except MissingConfigError as no_model:
        try:
            adapter = Adapter(name, key)
        except MissingConfigError:
            raise no_model from None
        return _base_of(adapter), adapter
    if weights.find(Adapter.CONFIG):
        raise ForedraftError(
            f"{weights.label} holds both a model and an adapter, which may be merged already: "
            f"name a folder without its config.json, or one without its {Adapter.CONFIG}"
        )
    return weights, None


def _base_of(adapter: Adapter) -> Weights:
    base = adapter.config.get("base_model_name_or_path")
    if not base or not isinstance(base, str) or (Path(base).is_absolute() and not Path(base).exists()):
        raise ForedraftError(
            f"{adapter.label} is an adapter for {base}, which is not here: "
            f"set base_model_name_or_path in its {Adapter.CONFIG}"
        )
    return Weights(base, f"{adapter.label}, with base_model_name_or_path", drafter=False)
