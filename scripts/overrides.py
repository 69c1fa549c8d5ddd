"""The command line, made ready for Hydra. Its grammar would turn the folder `20270102_1530` into a number."""

import re
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, get_type_hints

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from foredraft.conf.composition import escape_interpolations
from foredraft.conf.schema import Config

FOLDER_FLAGS = {"--config-dir", "-cd", "--config-path", "-cp"}
SWEEP_FLAGS = {"-m", "--multirun", "hydra.mode=MULTIRUN"}
QUOTED = r"'[^']*'|\"[^\"]*\""
# Quoted text is matched too, so that nothing inside it is.
LIST_ITEM = re.compile(rf"{QUOTED}|(?P<before>(?:^|[\[,])\s*)(?P<word>[\w.+-]+)(?=\s*(?:$|[\],]))")
MIX_ITEM = re.compile(rf"{QUOTED}|(?P<before>\b(?:path|column|split)\s*:\s*)(?P<word>[\w.+-]+)(?=\s*[,}}])")


def is_sweep(arguments: list[str]) -> bool:
    return bool(SWEEP_FLAGS.intersection(arguments))


def keys_first(arguments: list[str]) -> list[str]:
    """Hydra takes overrides only in one unbroken run, and users append them to a command that has a flag."""
    keys, flags = list[str](), list[str]()
    for before, argument in pairwise(["", *arguments]):
        is_key = re.match(r"~\w|[^-].*=", argument) and before not in FOLDER_FLAGS
        if is_key:
            keys.append(argument)
        else:
            flags.append(argument)
    return keys + flags


def as_typed(argument: str, sweeps: bool) -> str:
    """Quote whatever Hydra would change in a prompt, a path or a name. `null` and interpolations keep their meaning."""
    key, equals, value = argument.partition("=")
    name = key.lstrip("+")
    annotation = _annotations().get(name)
    if name == "prompt":
        return f"{key}={_quoted(_unquoted(value))}" if equals else argument
    if name == "data.mix":
        return key + equals + MIX_ITEM.sub(_item_as_typed, value)
    if annotation == list[str]:
        return key + equals + LIST_ITEM.sub(_item_as_typed, value)
    if annotation not in (str, str | None) or not equals:
        return argument
    if value.startswith("~/"):
        value = str(Path.home() / value[2:])
    parsed = _parse(value)
    if sweeps and parsed and parsed.is_sweep_override():
        return f"{key}={LIST_ITEM.sub(_item_as_typed, value)}"
    return f"{key}={_text_as_typed(value)}"


def _item_as_typed(match: re.Match[str]) -> str:
    return match["before"] + _text_as_typed(match["word"]) if match["word"] else match[0]


def _text_as_typed(text: str) -> str:
    parsed = _parse(text)
    understood = parsed and (text == "null" or parsed._value == text or isinstance(parsed._value, QuotedString))
    return text if understood else _quoted(text)


def _parse(value: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return None


def _unquoted(text: str) -> str:
    parsed = _parse(text)
    return parsed._value.text if parsed and isinstance(parsed._value, QuotedString) else text


def _quoted(text: str) -> str:
    return QuotedString(escape_interpolations(text), Quote.single).with_quotes()


@cache
def _annotations() -> dict[str, Any]:
    return dict(_typed_keys(Config, ""))


def _typed_keys(section: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for name, annotation in get_type_hints(section).items():
        if is_dataclass(annotation):
            yield from _typed_keys(annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, annotation
