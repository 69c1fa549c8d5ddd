"""From Hydra's composed tree to a `Config`.

In that tree, `drafter`, `objective`, `loss` and `fanout` are untyped, so that a user's YAML file can bring a
`_target_` and keys of its own. So are the sections whose defaults follow the target, which are spelled `auto` there.
Their keys and types are checked once the `_target_` is known.
"""

import re
from dataclasses import asdict, fields, replace
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import DictConfig, OmegaConf

from foredraft.conf.schema import Config
from foredraft.models.common.plugins import TARGET
from foredraft.models.common.unset import open_defaults
from foredraft.models.drafter import drafter_kinds, drafter_settings, register_drafter
from foredraft.models.errors import require
from foredraft.models.settings import DrafterSettings
from foredraft.train.settings import ObjectiveSettings

PLUGIN_GROUPS = ("drafter", "objective", "loss", "fanout")
SECTIONS_BY_TARGET = ("drafter", "objective", "data", "train", "decode")
OBJECTIVE_KEYS = [field.name for field in fields(ObjectiveSettings) if field.name not in ("function", "loss")]


def store_schema() -> None:
    """The nodes that our YAML files list among their defaults: `schema`, and `KIND_settings` for each drafter."""
    defaults = Config()
    sections = {name: _with_auto(getattr(defaults, name)) for name in SECTIONS_BY_TARGET}
    objective = {key: sections["objective"][key] for key in OBJECTIVE_KEYS}
    groups = {
        "drafter": sections["drafter"] | {"kind": None},
        "objective": objective | {"name": None, TARGET: None},
        "loss": {TARGET: None},
        "fanout": {TARGET: None},
    }
    store = ConfigStore.instance()
    store.store("schema", vars(defaults) | sections | groups)
    for kind in drafter_kinds():
        store.store(f"{kind}_settings", _with_auto(drafter_settings(kind)))


def _with_auto(settings: Any) -> dict[str, Any]:
    return asdict(settings) | dict.fromkeys(open_defaults(settings), "auto")


def to_config(composed: DictConfig) -> Config:
    """Merged into the typed schema, which so also checks a user's own config file, and keys added with `+`."""
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    drafter, objective, loss, fanout = (_pop_group(values, group) for group in PLUGIN_GROUPS)
    kind = _drafter_kind(drafter)
    values["drafter"] = drafter | {"kind": kind}
    values["objective"] = _objective_fields(objective) | {"loss": loss or None}
    if fanout:
        values.setdefault("decode", {})["fanout_rule"] = fanout
    return _merged(Config(drafter=drafter_settings(kind)), values)


def _merged(defaults: Config, values: dict[str, Any]) -> Config:
    """OmegaConf takes only plain numbers, so the defaults that follow the target are put back afterwards."""
    sections = {name: getattr(defaults, name) for name in SECTIONS_BY_TARGET}
    for name, section in sections.items():
        given = values.get(name, {})
        require(isinstance(given, dict), name, given, "a mapping of keys")
        may_be_auto = open_defaults(DrafterSettings()) | open_defaults(section)
        values[name] = {key: value for key, value in given.items() if value != "auto" or key not in may_be_auto}
    plain = {name: replace(section, **open_defaults(section)) for name, section in sections.items()}
    config: Any = OmegaConf.to_object(OmegaConf.merge(replace(defaults, **plain), _literal(values)))
    for name, section in sections.items():
        for key in open_defaults(section).keys() - values[name].keys():
            setattr(getattr(config, name), key, getattr(section, key))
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
