"""Code that a user names in the settings, in Hydra's form: `{"_target_": "package.module.name", **arguments}`.

Only settings may name code. What is read from a checkpoint or from a service's client never comes here.
"""

import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from foredraft.models.errors import ForedraftError, first_line, require

TARGET = "_target_"
HYDRA_KEYS = (TARGET, "_partial_")  # a function is always bound, so the second changes nothing
CHECKED_TYPES: dict[str, tuple[type, ...]] = {"bool": (bool,), "int": (int,), "float": (int, float), "str": (str,)}


def locate(name: str, key: str) -> Any:
    """`key` is the setting that holds the name."""
    try:
        return _import(name)
    except (AttributeError, ImportError, TypeError, ValueError) as error:
        advice = "check the name, and install its package or set PYTHONPATH"
        raise ForedraftError(f"{key}={name} cannot be imported ({first_line(error)}): {advice}") from error


def _import(name: str) -> Any:
    """Unlike `pkgutil.resolve_name`, it does not hide an import that fails inside the user's module."""
    parent, _, attribute = name.rpartition(".")
    if not parent:
        return importlib.import_module(name)
    owner = _import(parent)
    is_submodule = hasattr(owner, "__path__") and not hasattr(owner, attribute)
    return importlib.import_module(name) if is_submodule else getattr(owner, attribute)


def bind(plugin: Mapping[str, Any], key: str, **shared: Any) -> Callable[..., Any]:
    """The named function, with the plugin's other keys as keyword arguments. A class is instantiated with them.

    Of the `shared` settings, it also gets those that it has a parameter for.
    """
    name = plugin.get(TARGET, "null")
    require(isinstance(name, str) and "." in name, f"{key}.{TARGET}", name, "a dotted name, as in package.function")
    function = locate(name, f"{key}.{TARGET}")
    require(callable(function), f"{key}.{TARGET}", name, "a function or a class")
    with explaining_failure(plugin, key):
        parameters = inspect.signature(function).parameters
        arguments = {argument: value for argument, value in shared.items() if argument in parameters}
        arguments |= {argument: value for argument, value in plugin.items() if argument not in HYDRA_KEYS}
        _check_arguments(arguments, parameters, key, name)
        bound = partial(function, **arguments)
        return bound() if inspect.isclass(function) else bound


def _check_arguments(arguments: dict[str, Any], parameters: Mapping[str, Any], key: str, name: str) -> None:
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for argument, value in arguments.items():
        if argument in parameters:
            annotation = parameters[argument].annotation
            type_name = getattr(annotation, "__name__", str(annotation))  # annotations may be strings
            valid = isinstance(value, CHECKED_TYPES.get(type_name, object))
            require(valid, f"{key}.{argument}", value, f"of type {type_name}")
        elif not takes_any:
            raise ForedraftError(f"unknown key {key}.{argument}: {name} takes {', '.join(parameters)}")


@contextmanager
def explaining_failure(plugin: Mapping[str, Any], key: str) -> Iterator[None]:
    """For a trial of the user's code before long work: whatever it raises becomes one line."""
    try:
        yield
    except ForedraftError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise ForedraftError(f"{key}.{TARGET}={plugin[TARGET]} fails when it is called ({cause})") from error
