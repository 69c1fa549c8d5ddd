"""Seeded messages that break the service's protocol, each in one way."""

import json
from collections.abc import Iterator
from copy import deepcopy
from random import Random
from typing import Any

import torch
import zmq

from foredraft.inference.service import protocol
from foredraft.inference.service.protocol import HEADER, MAGIC, VERSION, pack, unpack
from foredraft.inference.settings import DecodeSettings
from foredraft.models.source import Source

ODD = [-1, 2**70, 1e300, float("nan"), "", "\ud800", [[]], [None] * 7, {"a": {}}, torch.ones(2, 3)]  # right nowhere


def send_malformed(address: str, target: Source, count: int, seed: int = 0) -> Iterator[str]:
    """Yields the kind of each reply. Every message goes into a good session, so that it gets past the door."""
    random, defaults = Random(seed), DecodeSettings("ssd", 5)
    settings = {name: getattr(defaults, name) for name in protocol.DRAFTING}
    hello = {"number": 1, "target": target.fingerprint, "settings": settings, "rows": 2, "slots": 32}
    with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.linger, socket.rcvtimeo = 0, 600_000
        socket.connect(address)

        def exchange(*frames: bytes) -> dict[str, Any]:
            socket.send_multipart(frames)
            while (reply := unpack(socket.recv()))["kind"] == "ping":
                pass
            return reply

        for _ in range(count):
            welcome = exchange(pack("hello", **hello))
            taps = torch.ones(3, len(welcome["taps"]) * target.sizes.hidden)
            good = {"number": 2, "session": welcome["session"], "fast": False}
            good["verdicts"] = [[0, 0, 0, [5, 6, 7, 8], taps]]
            if random.random() < 0.05:  # in the middle of an answer
                exchange(pack("verdicts", **good))
                good["verdicts"] = [[0, 0, 2, [5, 6, 7], taps]]
            yield exchange(*_spoil(random, deepcopy(hello), good))["kind"]


def _spoil(random: Random, hello: dict[str, Any], good: dict[str, Any]) -> list[bytes]:
    frame, verdict = bytes(pack("verdicts", **good)), good["verdicts"][0]
    start, odd = HEADER.size + HEADER.unpack_from(frame)[2], random.choice(ODD)
    match random.randrange(12):
        case 0:
            return [random.choice([b"", frame[: HEADER.size]]) + random.randbytes(random.randrange(200))]
        case 1:
            return [frame[: random.randrange(len(frame))]]
        case 2:
            at = random.randrange(HEADER.size)
            return [frame[:at] + bytes([frame[at] ^ 0x80]) + frame[at + 1 :]]
        case 3:
            return [frame, *[b""] * random.randint(1, 3)]
        case 4:
            texts = [b"[" * 5000, b"[]", b"\xff{}", b'{"number": ' + b"9" * 5000 + b"}", b'{"number": 1, "kind": "x"}']
            return [HEADER.pack(MAGIC, VERSION, 0) + random.choice(texts)]
        case 5:  # a tensor that is not where, or what, the JSON says
            message = json.loads(frame[start:])
            lies = [-64, 1, 2**40, "0"], ["object", "int64", 3], [[2**40, 2**40], [-1, 3], [1, 1, 1], [2**70, 0], 7]
            part = random.randrange(3)
            message["verdicts"][0][4]["tensor"][part] = random.choice(lies[part])
            return [frame[:start] + json.dumps(message).encode()]
        case 6:
            hello[random.choice(list(hello))] = odd
            return [pack("hello", **hello)]
        case 7:
            hello["settings"][random.choice(list(protocol.DRAFTING))] = odd
            return [pack("hello", **hello)]
        case 8:
            good[random.choice(list(good))] = odd
        case 9:
            place = random.choice([verdict, verdict[3]])
            place[random.randrange(len(place))] = odd
        case 10:
            verdict[4][random.randrange(3), -1] = random.choice([torch.nan, torch.inf, -torch.inf, 3e38])
        case _:  # too many, too long, or twice the same
            long = [1, 0, 0, [5] * 40, verdict[4][:1].expand(39, -1)]
            good["verdicts"] = random.choice([[], [verdict] * 2, [verdict] * 3, [long], [[*verdict[:4], verdict[4].T]]])
    return [pack("verdicts", **good)]
