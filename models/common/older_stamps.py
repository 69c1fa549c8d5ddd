"""All that is known about the stamps of earlier releases, so that their folders open and go on as they began."""

from dataclasses import replace
from typing import Any


def upgrade(stamped: dict[str, Any]) -> dict[str, Any]:
    """With today's keys."""
    upgraded: dict[str, Any] = {}
    for key, value in stamped.items():
        if key.startswith("drafter.") and key.count(".") > 1:  # 0.2.0 stamped a dict by its entries
            _, setting, entry = key.split(".", 2)
            upgraded.setdefault(f"drafter.{setting}", {})[entry] = value
        elif key == "data.path (prompts)":  # 0.1.0 hashed a file's tokens, so its data opens only as data.path=FOLDER
            upgraded |= {"data.path (texts)": value, "data.answers": ["target"]}
        else:
            upgraded[key] = value
    if upgraded.get("data.temperature"):  # until 0.4.0, answers were sampled from all tokens
        upgraded = {"data.top_k": 0, "data.top_p": 1.0} | upgraded
    return upgraded


def train_as_begun(train: Any, stamped: dict[str, Any]) -> Any:
    """0.3.0 held out no test prompts, and gave `init` the learning rate for random weights."""
    if not _until_0_3(stamped):
        return train
    if train.learning_rate is None and stamped.get("train.learning_rate") == train.scratch_learning_rate:
        train = replace(train, learning_rate=train.scratch_learning_rate)
    return replace(train, test_prompts=0)


def objective_as_begun(objective: Any, stamped: dict[str, Any]) -> Any:
    if not _until_0_3(stamped):
        return objective
    return replace(objective, **_stamped_defaults(objective, "objective", ("stride",), stamped))


def drafter_as_begun(drafter: Any, given: Any, stamped: dict[str, Any]) -> Any:
    """0.3.0's MTP followed an older vLLM. `given` is what the user set, and `drafter` what follows from that today."""
    if not (_until_0_3(stamped) and drafter.kind == "mtp"):
        return drafter
    return replace(drafter, **_stamped_defaults(given, "drafter", ("taps", "norm_output"), stamped))


def _until_0_3(stamped: dict[str, Any]) -> bool:
    """Whether release 0.3.0 or an earlier one began this training."""
    return bool(stamped) and "train.test_prompts" not in stamped


def _stamped_defaults(given: Any, section: str, keys: tuple[str, ...], stamped: dict[str, Any]) -> dict[str, Any]:
    """The stamped values of those `keys` that the user has left at their defaults."""
    unset = [key for key in keys if getattr(given, key) == getattr(type(given), key)]
    return {key: stamped[f"{section}.{key}"] for key in unset if f"{section}.{key}" in stamped}
