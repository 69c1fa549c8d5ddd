"""Code that a user names in the settings, in Hydra's form: `{"_target_": "package.module.name", **arguments}`.

Only settings may name code. What is read from a checkpoint or from a service's client never comes here.
"""

import pkgutil
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from foredraft.models.errors import ForedraftError, first_line

TARGET = "_target_"


def locate(name: str, key: str) -> Any:
    """`key` is the setting that holds the name."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ForedraftError(
            f"{key}.{TARGET}={name} cannot be imported ({first_line(error)}): install its package, or set PYTHONPATH"
        ) from error


def bind(plugin: Mapping[str, Any], key: str) -> Callable[..., Any]:
    """The named function, with the plugin's other keys as its keyword arguments."""
    arguments = {name: value for name, value in plugin.items() if name != TARGET}
    return partial(locate(plugin[TARGET], key), **arguments)
