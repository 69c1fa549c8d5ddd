"""Defaults that can be told from the same number given by the user, so that `conf/defaults.py` replaces only them."""

from dataclasses import fields
from typing import Any, TypeVar

Number = TypeVar("Number", bool, int, float)


class _Default:
    plain: Any


class _IntDefault(_Default, int):
    pass


class _FloatDefault(_Default, float):
    pass


def by_target(value: Number) -> Number:
    """A default that the stages fit to the target. It is also the number `value`, which suits the quick start."""
    default: Any = _FloatDefault(value) if isinstance(value, float) else _IntDefault(value)
    default.plain = value
    return default


def follows_target(value: Any) -> bool:
    return isinstance(value, _Default)


def open_defaults(settings: Any) -> dict[str, Any]:
    """The keys of a settings dataclass that still hold a `by_target` default, with its plain value."""
    values = {field.name: getattr(settings, field.name) for field in fields(settings)}
    return {key: value.plain for key, value in values.items() if isinstance(value, _Default)}


def is_unset(settings: Any, key: str) -> bool:
    """Whether the settings have this key and leave it open. None counts only where it is the default."""
    if not hasattr(settings, key):
        return False
    value = getattr(settings, key)
    return follows_target(value) or (value is None and getattr(type(settings), key, ...) is None)
