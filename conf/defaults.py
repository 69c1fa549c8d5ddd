"""The defaults that follow the target. A given value wins, then one that stored work began with, then this rule."""

import json
import logging
import math
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from foredraft.conf.schema import Config
from foredraft.data.dataset import SAMPLING_KEYS, TARGETS_LENGTH
from foredraft.data.extents import PROMPTS, read_extents
from foredraft.data.prompts.mixing import OWN_PROMPTS
from foredraft.data.settings import NEW_TOKENS
from foredraft.inference.settings import DecodeSettings
from foredraft.models.chat.template import thinks
from foredraft.models.common.files import flatten
from foredraft.models.common.stamps import Stamp, read_stamp
from foredraft.models.common.unset import by_target, is_unset, open_defaults
from foredraft.models.drafter import drafter_settings
from foredraft.models.drafters.eagle3 import Eagle3Settings
from foredraft.models.errors import ForedraftError
from foredraft.models.formats.runtimes import unmet_needs
from foredraft.models.layers import Sizes
from foredraft.models.settings import DrafterSettings
from foredraft.models.source import Source
from foredraft.train.state import read_progress

log = logging.getLogger(__name__)

Values = dict[str, Any]

# A small target keeps the quick start's values, which stand in the settings' own classes.
MEDIUM_FROM, LARGE_FROM = 0.5e9, 2.5e9  # parameters
MEDIUM = {
    "data.limit": 4096,  # only of prompts that the target writes
    "data.max_new_tokens": 512,
    "decode.max_new_tokens": 256,
    "drafter.vocabulary": 16384,
    "objective.vocabulary": 8192,
    "train.batch_tokens": 4096,
    "train.scratch_learning_rate": 2e-3,
}
LARGE = MEDIUM | {
    "data.limit": 16384,
    "data.max_new_tokens": 1024,
    "data.states_gb": 0.0,  # too few of its states would fit, on disk or in memory
    "train.memory_gb": 0.0,
    "decode.max_new_tokens": 512,
    "drafter.layers": 2,  # under ssd the second costs no time
    "drafter.vocabulary": 32000,
    "train.batch_tokens": 8192,
    "train.epochs": 2,
    "train.head": True,
    "train.scratch_learning_rate": 1e-3,
    "train.weight_decay": 0.01,
}
# Above this hidden size, more does not fit on a device beside its part of the target.
WIDE_ABOVE = 6144
WIDE = {"drafter.layers": 1, "train.batch_tokens": 2048, "train.scratch_learning_rate": 5e-4}
# Reasoning comes before the final answer. Fewer prompts then give as many tokens.
THINKING = {"data.limit": 4096, "data.max_new_tokens": 8192, "decode.max_new_tokens": 2048}

HEAD_DIMS = (64, 80, 96, 128)  # for which training and all of vLLM's backends have fast attention
MOST_KV_HEADS = 8
MLP_RATIOS = 2, 6  # to the hidden size. Outside them it is one expert's width, or too much for a drafter
NARROWEST_RESHAPED = 256
SHALLOW_TAPS = {1: [0, 1], 2: [0, 1, 2], 3: [0, 1, 2], 4: [1, 2, 3], 5: [1, 2, 4], 6: [1, 3, 5]}  # by target layers


def follow_target(config: Config, source: Source, data_folder: Path, train_folder: Path) -> Config:
    """With every open default of `data`, `train` and `run` filled in. The folders may hold stored work."""
    rule = _by_source(config, source)
    config = replace(config, drafter=_with_own_keys(config.drafter))
    answered, trained = read_stamp(data_folder), _latest_stamp(train_folder)
    wanted = {
        "data": _data(config, rule, data_folder, answered or trained),
        "drafter": {} if config.init else _drafter(config, source, rule, trained),
        "objective": _as_begun(config.objective, "objective", _under("objective", rule), trained),
        "train": _train(config, rule, trained),
        "decode": _under("decode", rule),
    }
    chosen = {name: _unset_only(getattr(config, name), values) for name, values in wanted.items()}
    _log(config, chosen)
    return replace(config, **{name: _filled(getattr(config, name), values) for name, values in chosen.items()})


def decoding_for(config: Config, source: Source) -> DecodeSettings:
    """`config.decode`, for the commands that only decode."""
    if not open_defaults(config.decode):
        return config.decode
    chosen = _unset_only(config.decode, _under("decode", _by_source(config, source)))
    _log(config, {"decode": chosen})
    return _filled(config.decode, chosen)


def drafter_for(config: Config, parameters: float, layers: int, sizes: Sizes) -> DrafterSettings:
    """The drafter that `train` would build for a target of which only the sizes are known."""
    rule = _by_size(config, parameters, sizes.hidden)
    drafter = _with_own_keys(config.drafter)
    return _filled(drafter, _architecture(drafter, rule, layers, sizes))


def _with_own_keys(drafter: DrafterSettings) -> DrafterSettings:
    """From Python it may be of the base class."""
    return drafter_settings(**asdict(drafter))


def _by_size(config: Config, parameters: float, hidden: int) -> Values:
    size = config.defaults_for
    if size == "auto":
        size = "large" if parameters >= LARGE_FROM else "medium" if parameters >= MEDIUM_FROM else "small"
    large = LARGE | WIDE if hidden > WIDE_ABOVE else LARGE
    return {"small": {}, "medium": MEDIUM, "large": large}[size]


def _by_source(config: Config, source: Source) -> Values:
    rule = _by_size(config, source.parameters, source.sizes.hidden)
    if thinks(source):
        return rule | THINKING | _sampling(source)
    return rule


def _sampling(source: Source) -> Values:
    """As the generation config says. Under greedy decoding, reasoning often loops."""
    card = {key: value for key, value in source.generation.items() if value is not None}
    if not card.get("do_sample", "temperature" in card):
        return {}
    temperature, top_p, top_k = card.get("temperature", 1.0), card.get("top_p", 1.0), card.get("top_k", 0)
    if not (isinstance(temperature, int | float) and isinstance(top_p, int | float) and isinstance(top_k, int)):
        raise ForedraftError(
            f"{source.label} has a temperature, top_p or top_k in generation_config.json that is no number"
        )
    return {"data.temperature": float(temperature), "data.top_p": float(top_p), "data.top_k": max(top_k, 0)}


def _data(config: Config, rule: Values, folder: Path, stamped: Stamp) -> Values:
    data = config.data
    values = _under("data", rule) if "target" in data.answerers else {}
    values = _as_begun(data, "data", {"max_new_tokens": NEW_TOKENS} | values, stamped)
    if "file" in data.answerers and not stamped.get("data.max_new_tokens"):
        length = stamped.get(TARGETS_LENGTH) or values["max_new_tokens"] or NEW_TOKENS
        values["max_new_tokens"] = by_target(length)  # as long as it is a default, it spares the file's answers
    if not (values.get("temperature") if is_unset(data, "temperature") else data.temperature):
        values = {key: value for key, value in values.items() if key not in SAMPLING_KEYS}
    counts = {stamped.get(PROMPTS), *(extent.prompts for extent in read_extents(folder))}
    begun_with_fewer = OWN_PROMPTS in counts and values.get("limit") not in counts
    if data.path is not None or data.mix or begun_with_fewer:
        values.pop("limit", None)
    return values


def _train(config: Config, rule: Values, stamped: Stamp) -> Values:
    values = _as_begun(config.train, "train", _under("train", rule), stamped)
    if config.init or config.train.learning_rate:
        values.pop("scratch_learning_rate", None)
    if stamped:  # it has only the rate that was used
        values["learning_rate" if config.init else "scratch_learning_rate"] = stamped["train.learning_rate"]
    return values


def _drafter(config: Config, source: Source, rule: Values, stamped: Stamp) -> Values:
    drafter = config.drafter
    values = _architecture(drafter, rule, source.layers, source.sizes)
    if stamped.get("drafter.kind") == drafter.kind:
        return _as_begun(drafter, "drafter", values, stamped)
    if config.format is not None:
        with suppress(ForedraftError):  # training refuses such a drafter, and the data stage needs none
            unmet = unmet_needs(replace(drafter, **values), source, config.format)
            values = {key: value for key, value in values.items() if key not in unmet}
    return values


def _architecture(drafter: DrafterSettings, rule: Values, layers: int, sizes: Sizes) -> Values:
    values = _under("drafter", rule)
    if not isinstance(drafter, Eagle3Settings):
        values.pop("layers", None)
    elif drafter.use_aux_hidden_state and layers in SHALLOW_TAPS:
        values["taps"] = list(SHALLOW_TAPS[layers])
    if drafter.kind == "mtp":  # it shares the target's whole head
        values["vocabulary"] = None
    if hasattr(drafter, "kv_heads") and sizes.hidden >= NARROWEST_RESHAPED:
        values |= _layer_sizes(drafter, sizes)
    return _unset_only(drafter, values)


def _layer_sizes(drafter: Any, target: Sizes) -> Values:
    """Those in which the drafter's layer should differ from the target's."""
    hidden = target.hidden
    resized = drafter.head_dim is None and target.head_dim not in HEAD_DIMS
    head_dim = 128 if resized else drafter.head_dim or target.head_dim
    heads = drafter.heads or target.heads
    # transformers, and so vLLM, refuses a Llama whose heads do not divide its width.
    if drafter.heads is None and (resized or hidden % heads):
        heads = math.gcd(hidden, 2 ** round(math.log2(max(hidden / head_dim, 1))))
    kv_heads = target.kv_heads
    if kv_heads > MOST_KV_HEADS or heads % kv_heads:
        kv_heads = math.gcd(heads, MOST_KV_HEADS)
    narrowest, widest = (ratio * hidden for ratio in MLP_RATIOS)
    mlp = target.mlp if narrowest <= target.mlp <= widest else 3 * hidden
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_dim": head_dim, "mlp": mlp}
    return {key: size for key, size in sizes.items() if size != getattr(target, key)}


def _latest_stamp(folder: Path) -> Stamp:
    """That of a training, as far as it has grown."""
    if not (stamped := read_stamp(folder)):
        return {}
    phases = read_progress(folder).phases
    return stamped | phases[-1].settings if phases else stamped


def _as_begun(settings: Any, section: str, values: Values, stamped: Stamp) -> Values:
    """Stamped values in place of the rule's, which may have been another when the work began."""
    keys = {*values, *open_defaults(settings)}
    return values | {key: value for key, value in _under(section, stamped).items() if key in keys}


def _under(section: str, values: Values) -> Values:
    prefix = f"{section}."
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def _unset_only(settings: Any, values: Values) -> Values:
    return {key: value for key, value in values.items() if is_unset(settings, key)}


def _filled(settings: Any, values: Values) -> Any:
    return replace(settings, **open_defaults(settings) | values)


def _log(config: Config, chosen: dict[str, Values]) -> None:
    """Those that are not the quick start's, as they would be typed."""
    usual = {f"{name}.{key}": getattr(getattr(config, name), key) for name in chosen for key in chosen[name]}
    usual["data.max_new_tokens"] = NEW_TOKENS
    changed = {key: value for key, value in flatten(chosen, levels=1).items() if value != usual[key]}
    if changed:
        spelled = (f"{key}={json.dumps(value, separators=(',', ':'))}" for key, value in changed.items())
        log.info("Defaults for this target, or as its stored run began: %s", " ".join(spelled))
