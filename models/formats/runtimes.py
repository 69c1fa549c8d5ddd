"""The runtimes that serve an export: which drafters each computes as we do."""

import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from foredraft.models.drafter import drafter_settings
from foredraft.models.errors import ForedraftError, require, require_choice
from foredraft.models.formats.layouts import LAYOUTS
from foredraft.models.formats.layouts.layout import Layout
from foredraft.models.formats.layouts.mtp import CONVENTIONS, conventions_in
from foredraft.models.formats.layouts.targets import check_servable
from foredraft.models.native import check_native
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source

log = logging.getLogger(__name__)

FORMATS = ("vllm", "vllm-ascend", "sglang", "speculators", "ssd", "llama.cpp")
DEFAULT_FORMAT = "vllm"
MAX_K = {"vllm-ascend": 15}  # its attention verifies 16 tokens at most


def check_exportable(settings: DrafterSettings, target: Source, format: str) -> Layout:
    """Refuse what the runtime cannot run as we do. It needs no weights, so `run` can ask before it trains."""
    if unmet := unmet_needs(settings, target, format):
        raise _refusal(settings, format, unmet)
    return LAYOUTS[settings.kind]


def design(settings: DrafterSettings, target: Source, format: str | None) -> DrafterSettings:
    """The settings of a new drafter. Defaults give way to what `format` needs, and other values are refused."""
    settings, defaults = drafter_settings(**asdict(settings)), drafter_settings(settings.kind)
    hidden = getattr(settings, "hidden", None)
    require(hidden is None, "drafter.hidden", hidden, "null: a new drafter starts from the target's embedding and head")
    if settings.native:
        check_native(target)
    if format is None:  # nothing is refused, but MTP reads the state that the default runtime will give it
        unset = settings.kind == "mtp" and settings.taps is None
        return replace(settings, taps=conventions_in(DEFAULT_FORMAT, target)["taps"]) if unset else settings
    unmet = unmet_needs(settings, target, format)
    if explicit := {key: value for key, value in unmet.items() if getattr(settings, key) != getattr(defaults, key)}:
        raise _refusal(settings, format, explicit)
    if unmet:
        log.info("For format=%s: %s", format, overrides(unmet))
    return replace(settings, **unmet)


def adapt(settings: DrafterSettings, target: Source, format: str) -> DrafterSettings:
    """The settings of a drafter under `init`. MTP's weights do not say how they are run, so `format` decides."""
    if settings.kind == "mtp":
        unmet = unmet_needs(settings, target, format)
        if conventions := {key: unmet[key] for key in CONVENTIONS if key in unmet}:
            log.info("For format=%s: %s", format, overrides(conventions))
            settings = replace(settings, **conventions)
    check_exportable(settings, target, format)
    return settings


def unmet_needs(settings: DrafterSettings, target: Source, format: str) -> dict[str, Any]:
    """The keys under `drafter` that the runtime needs changed, with the values that it needs."""
    require_choice("format", format, *FORMATS)
    settings = drafter_settings(**asdict(settings))
    formats = LAYOUTS[settings.kind].formats if settings.kind in LAYOUTS else ()
    if format not in formats:
        others = f"it goes to format={' or '.join(formats)}" if formats else "it has no export"
        raise ForedraftError(f"format={format} cannot run drafter={settings.kind}: {others}")
    check_servable(format, target)
    needs = LAYOUTS[settings.kind].needs(settings, target, format)
    return {key: value for key, value in needs if getattr(settings, key) != value}


def _refusal(settings: DrafterSettings, format: str, unmet: dict[str, Any]) -> ForedraftError:
    current = overrides({key: getattr(settings, key) for key in unmet})
    return ForedraftError(
        f"format={format} would not compute what a drafter with {current} does: train one with {overrides(unmet)}"
    )


def overrides(values: Mapping[Any, Any]) -> str:
    """As they are typed on the command line."""
    spelled = {key: json.dumps(value, separators=(",", ":")).replace('"', "") for key, value in values.items()}
    return " ".join(f"drafter.{key}={value}" for key, value in spelled.items())
