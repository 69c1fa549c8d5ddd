"""From Hydra's composed tree to a `Config`.

In that tree, `drafter`, `objective`, `loss` and `fanout` are untyped, so that a user's YAML file can bring a
`_target_` and keys of its own. Their keys and types are checked once the `_target_` is known.
"""

import re
from dataclasses import asdict, fields
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from foredraft.conf.schema import Config
from foredraft.models.common.plugins import TARGET
from foredraft.models.drafter import drafter_kinds, drafter_settings, register_drafter
from foredraft.models.errors import require
from foredraft.models.settings import DrafterSettings
from foredraft.train.settings import ObjectiveSettings

PLUGIN_GROUPS = ("drafter", "objective", "loss", "fanout")
OBJECTIVE_KEYS = [field.name for field in fields(ObjectiveSettings) if field.name not in ("function", "loss")]


def store_schema() -> None:
    """The nodes that our YAML files list among their defaults: `schema`, and `KIND_settings` for each drafter."""
    defaults = Config()
    objective = {key: getattr(defaults.objective, key) for key in OBJECTIVE_KEYS}
    groups = {
        "drafter": asdict(defaults.drafter) | {"kind": None},
        "objective": objective | {"name": None, TARGET: None},
        "loss": {TARGET: None},
        "fanout": {TARGET: None},
    }
    store = ConfigStore.instance()
    store.store("schema", vars(defaults) | groups)
    for kind in drafter_kinds():
        store.store(f"{kind}_settings", asdict(drafter_settings(kind)))


def to_config(composed: DictConfig) -> Config:
    """Merged into the typed schema, which so also checks a user's own config file, and keys added with `+`."""
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    drafter, objective, loss, fanout = (_pop_group(values, group) for group in PLUGIN_GROUPS)
    kind = _drafter_kind(drafter)
    values["drafter"] = drafter | {"kind": kind}
    values["objective"] = _objective_fields(objective) | {"loss": loss or None}
    if fanout:
        values.setdefault("decode", {})["fanout_rule"] = fanout
    schema = Config(drafter=drafter_settings(kind))
    config: Any = OmegaConf.to_object(OmegaConf.merge(schema, _literal(values)))
    return config


def _pop_group(values: dict[str, Any], name: str) -> dict[str, Any]:
    group = values.pop(name, None) or {}
    require(isinstance(group, dict), name, group, f"a mapping of keys. To choose a file, add {name}=NAME")
    if group.get(TARGET) is None:
        group.pop(TARGET, None)
    return group


def _drafter_kind(drafter: dict[str, Any]) -> str:
    if TARGET in drafter:
        return register_drafter(str(drafter[TARGET]))
    return str(drafter.get("kind") or DrafterSettings.kind)


def _objective_fields(objective: dict[str, Any]) -> dict[str, Any]:
    """Beside a `_target_`, the keys that are not ours are its arguments."""
    objective = objective | {"name": objective.get("name") or ObjectiveSettings.name}
    if TARGET not in objective:
        return objective
    shared = {key: value for key, value in objective.items() if key in OBJECTIVE_KEYS}
    function = {key: value for key, value in objective.items() if key not in OBJECTIVE_KEYS}
    return shared | {"function": function}


def _literal(value: Any) -> Any:
    """Resolved values, in a form that OmegaConf does not resolve again."""
    if isinstance(value, dict):
        return {key: _literal(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_literal(each) for each in value]
    return escape_interpolations(value) if isinstance(value, str) else value


def escape_interpolations(text: str) -> str:
    """Each `${` gets a backslash, and so does each backslash directly before it."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
