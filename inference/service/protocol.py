"""The service's frames, and the checks on all that arrives in them. docs/protocol.md describes both."""

import struct
from collections.abc import Container
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from foredraft.inference.messages import Draft, Verdict
from foredraft.inference.sampling import HUGE
from foredraft.inference.settings import DecodeSettings, Sampling
from foredraft.inference.transport.encoding import decode, encode
from foredraft.models.errors import ForedraftError
from foredraft.models.source import Source

VERSION = 1
MAGIC = b"FDFT"
HEADER = struct.Struct("<4sIQ")  # magic, version, and where after the header the JSON starts
LONGEST_JSON = 2**21
WIDEST_DRAFT = 64  # k * width, and nodes: a branch takes that many slots, and passes take that many rows
LARGEST_TAP = 1e9  # real ones stay below 1e6, and these cannot overflow in the drafter
NUMBER, NOTHING = (int, float), type(None)
# The settings that drafts depend on. `fanout_rule` is not among them: a client must never name code to import.
DRAFTING: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["k", "width", "budget"], (int,)),
    **dict.fromkeys(["nodes", "top_k"], (int, NOTHING)),
    **dict.fromkeys(["fanout", "glue", "sampler"], (str,)),
    **dict.fromkeys(["temperature", "top_p", "cache_aware"], NUMBER),
    "copy": (bool, NOTHING),  # a verifier of release 0.3 sends neither
    "cutoffs": (list, NOTHING),
    "fallback": (str, NOTHING),  # nor does one of release 0.4 send this
}


class Refused(Exception):
    """A message that cannot be served. `cause` is one of a few words, and the text says what to change."""

    def __init__(self, cause: str, text: str) -> None:
        super().__init__(text)
        self.cause = cause


def expect(holds: object, what: str) -> None:
    if not holds:
        raise Refused("malformed", f"expected {what}")


def pack(kind: str, **fields: Any) -> bytearray:
    frame = bytearray()

    def allocate(size: int) -> memoryview:
        frame.extend(bytes(HEADER.size + size))
        return memoryview(frame)[HEADER.size :]

    start, _ = encode({"kind": kind, **fields}, allocate)
    HEADER.pack_into(frame, 0, MAGIC, VERSION, start)
    return frame


def unpack(frame: bytes) -> dict[str, Any]:
    expect(len(frame) > HEADER.size and frame.startswith(MAGIC), "a Foredraft message")
    _, version, start = HEADER.unpack_from(frame)
    if version != VERSION:
        raise Refused("mismatch", f"one side speaks protocol {VERSION} and the other {version}: upgrade the older")
    expect(0 < len(frame) - HEADER.size - start <= LONGEST_JSON, f"JSON of at most {LONGEST_JSON} bytes")
    try:
        message = decode(memoryview(bytearray(frame))[HEADER.size :], start)
    except (ValueError, TypeError, KeyError, RuntimeError):  # JSON nested too deeply is a RuntimeError
        message = None
    expect(type(message) is dict, "a JSON object, and tensors that lie within the message")
    return message


def field(message: dict[str, Any], name: str, *types: type) -> Any:
    expect(type(message.get(name)) in types, f"{name} of type {types[0].__name__}")
    return message.get(name)


def integer(value: Any, least: int, below: int, name: str) -> int:
    expect(type(value) is int and least <= value < below, f"{name} from {least} to {below - 1}")
    return value


def integers(values: Any, below: int, name: str) -> list[int]:
    valid = type(values) is list and all(type(value) is int and 0 <= value < below for value in values)
    expect(valid, f"{name} from 0 to {below - 1}")
    return values


def write_settings(settings: DecodeSettings) -> dict[str, Any]:
    return {name: getattr(settings, name) for name in DRAFTING} | _within_range(settings.sampling)._asdict()


def write_verdict(verdict: Verdict, welcome: dict[str, Any]) -> list[Any]:
    """A service that does not take a request's own sampling drafts by the session's, which changes no answer."""
    fields = list(verdict[:-1])
    return [*fields, _within_range(verdict.sampling)] if verdict.sampling and welcome.get("sampling") else fields


def _within_range(sampling: Sampling) -> Sampling:
    """A temperature or top_k beyond the protocol's range samples as the largest within it does."""
    temperature, top_k, top_p = sampling
    return Sampling(min(temperature, HUGE), top_k and min(top_k, 2**63 - 1), top_p)


def read_settings(values: dict[str, Any], budget: int, vocabulary: int, longest: int | None = None) -> DecodeSettings:
    """`budget` is the most that is granted, and `longest` a block drafter's largest K."""
    given = {name: field(values, name, *types) for name, types in DRAFTING.items()}
    expect(all(type(cutoff) in NUMBER for cutoff in given["cutoffs"] or ()), "cutoffs that are numbers")
    given["copy"] = bool(given["copy"])
    given["fallback"] = given["fallback"] or "auto"
    try:
        settings = DecodeSettings("ssd", **given)
        if longest is None:  # only blocks are prepared differently for it, so the others can share their batches
            settings = replace(settings, fallback="auto")
        elif settings.depth > longest:  # its `auto` could not know. It refuses a user's own K itself
            settings = replace(settings, k=longest)
    except ForedraftError as error:
        raise Refused("settings", str(error)[:200]) from None
    integer(settings.top_k or 1, 1, 2**63, "top_k")
    expect(settings.temperature <= HUGE, "a temperature of at most 2^64")
    if max(settings.depth * settings.width, settings.size) > (most := min(WIDEST_DRAFT, vocabulary)):
        raise Refused("settings", f"decode.k times decode.width, and decode.nodes, must be at most {most}")
    return replace(settings, budget=min(int(settings.budget), budget))


def read_verdict(value: Any, known: Container[int], settings: DecodeSettings, vocabulary: int, width: int) -> Verdict:
    """A request that is not `known` comes with its whole text. `width` is that of a row of taps."""
    expect(type(value) is list and len(value) in (5, 6), "a verdict of five or six fields")
    request, seed, node, tokens, taps, sampling = Verdict(*value)
    joins = integer(request, 0, 2**63, "a request") not in known
    integer(seed, 0, 2**31, "a seed")
    integer(node, 0, settings.size + 1, "a node")
    count = len(integers(tokens, vocabulary, "tokens"))
    expect(count >= 2 if joins else 1 <= count <= settings.depth + 1, "a round's tokens, or a new request's text")
    expect(_floats(taps, count - joins, width), f"taps of {width} floats for each token but a text's first")
    # No mask hides a NaN, and a batch is shared with other clients.
    expect(not width or taps.abs().max().item() < LARGEST_TAP, "taps that are finite")
    return Verdict(request, seed, node, tokens, taps, None if sampling is None else _read_sampling(sampling))


def _read_sampling(value: Any) -> Sampling:
    expect(type(value) is list and len(value) == len(Sampling._fields), "a sampling of three fields")
    temperature, top_k, top_p = value
    expect(type(temperature) in NUMBER and 0 <= temperature <= HUGE, "a temperature from 0 to 2^64")
    expect(type(top_p) in NUMBER and 0 < top_p <= 1, "a top_p above 0 and at most 1")
    return Sampling(temperature, None if top_k is None else integer(top_k, 1, 2**63, "top_k"), top_p)


def read_draft(value: Any, settings: DecodeSettings, vocabulary: int, columns: int) -> Draft:
    """Whatever passes leaves a greedy or shared-noise answer as it is. `columns` counts the drafter's vocabulary."""
    expect(type(value) is list and len(value) == len(Draft._fields), "a draft of five fields")
    tokens, parents, probabilities, depth, hit = value
    size = len(integers(tokens, vocabulary, "tokens"))
    expect(1 <= size == len(integers(parents, size, "parents")) <= settings.size, f"from 1 to {settings.size} nodes")
    depths = [0]
    for parent in parents:
        expect(parent < len(depths) and depths[parent] < settings.depth, f"a tree of depth {settings.depth}")
        depths.append(depths[parent] + 1)
    integer(0 if depth is None else depth, 0, settings.depth + 2, "a depth")
    expect(hit is None or type(hit) is bool, "a hit that is true, false or null")
    if probabilities is not None:
        expect(settings.samples_drafts and depths[-1] == size, "probabilities only with a sampled chain")
        expect(_floats(probabilities, size, columns) and probabilities.dtype == torch.float32, "a row for each token")
        sums = probabilities.sum(-1)
        normalized = ((sums - 1).abs() < 1e-2) | (sums == 0)
        expect((probabilities >= 0).all() and normalized.all(), "rows that sum to 1 or 0")
    return Draft(*value)


def read_drafter(welcome: dict[str, Any], target: Source) -> tuple[tuple[int, ...], Tensor]:
    """Its taps and its vocabulary."""
    taps = integers(welcome.get("taps"), target.layers + 2, "taps")
    vocabulary = field(welcome, "vocabulary", Tensor)
    expect(all(a < b for a, b in pairwise(taps)), "ascending taps")
    expect(vocabulary.dtype == torch.int64 and vocabulary.ndim == 1 and len(vocabulary), "a row of token ids")
    known = vocabulary.min() >= 0 and vocabulary.max() < target.sizes.vocabulary
    expect(known and (vocabulary.diff() > 0).all(), "ascending token ids of the target")
    return tuple(taps), vocabulary


def _floats(value: Any, *shape: int) -> bool:
    return type(value) is Tensor and value.is_floating_point() and value.shape == shape
