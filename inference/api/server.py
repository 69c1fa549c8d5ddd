"""`foredraft api`: the engine decodes in the calling thread, and uvicorn serves HTTP in another."""

import logging
import os
import signal
import socket
from contextlib import ExitStack
from threading import Thread
from typing import Self

import uvicorn

from foredraft.inference.api.endpoint import Endpoint
from foredraft.inference.api.settings import KEY_VARIABLE, ApiSettings
from foredraft.inference.auto.tuner import TunedSettings
from foredraft.inference.engine import Engine, open_models
from foredraft.inference.service.access import Address
from foredraft.inference.settings import DecodeSettings
from foredraft.models.common.hardware import free_memory
from foredraft.models.errors import ForedraftError, require
from foredraft.models.settings import TargetSettings

log = logging.getLogger(__name__)

USUAL_CONTEXT = 4096
CPU_ROWS, ACCELERATOR_ROWS = 16, 32
USUAL_SHARE, LARGEST_SHARE = 0.5, 0.9  # of the free memory, for the rows


class Server:
    """Ready once it is made: connections wait until `run` is called. Close it, or use `with`."""

    def __init__(
        self, checkpoint: str | None, settings: ApiSettings, decode: DecodeSettings, target: TargetSettings
    ) -> None:
        key = os.environ.get(KEY_VARIABLE, "").strip() or None
        with ExitStack() as cleanup:
            self.socket, self.url = _bind(settings.address, key)  # first, so that a mistake shows before loading
            cleanup.enter_context(self.socket)
            source, _ = open_models(checkpoint, target, [decode.mode])
            context = settings.context or min(source.context, USUAL_CONTEXT)
            require(context <= source.context, "api.context", context, f"at most the target's {source.context}")
            self.engine = engine = cleanup.enter_context(Engine(checkpoint, decode, target))
            engine.plan(decode)  # loads the drafter, which must not count as free memory
            rows = _rows(engine, settings.batch or (decode.batch_size if decode.batch_size > 1 else None), context)
            plans = engine.scheduler.reserve(rows, context)
            engine.generate([[0]], max_new_tokens=min(context - 1, 16), ignore_eos=True)  # first rounds are slow
            log.info("Room for %d answers of %d tokens: %s", rows, context, ", ".join(map(_describe, plans)))
            self.endpoint = Endpoint(engine, settings, key)
            config = uvicorn.Config(
                self.endpoint.app,
                log_config=None,
                access_log=False,
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=settings.grace,
            )
            self.http = uvicorn.Server(config)
            self.socket.listen(config.backlog)
            self.close = cleanup.pop_all().close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def stop_on_signals(self) -> None:
        """SIGTERM and Ctrl-C are `stop`. A second Ctrl-C does not wait."""
        for number in signal.SIGTERM, signal.SIGINT:
            signal.signal(number, self.http.handle_exit)

    def stop(self) -> None:
        """Take no more requests, and end `run` once those that were taken have their answers."""
        self.http.should_exit = True

    def run(self) -> None:
        self.engine.scheduler.serve(Thread(target=self.http.run, args=[[self.socket]], name="http", daemon=True))


def _bind(text: str, key: str | None) -> tuple[socket.socket, str]:
    """The socket, which does not listen yet, and its URL."""
    require(not text.startswith("ipc://"), "api.address", text, "HOST:PORT")
    address = Address.parse(text, "api.address")
    if key is None and not address.local:
        raise ForedraftError(f"api.address={text} is not loopback, so it needs a key: set the variable {KEY_VARIABLE}")
    bound = socket.socket(socket.AF_INET6 if address.ipv6 else socket.AF_INET, proto=socket.IPPROTO_TCP)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise ForedraftError(f"api.address={text} cannot be opened: {error.strerror}") from error
    return bound, str(address._replace(port=bound.getsockname()[1])).replace("tcp", "http", 1)


def _rows(engine: Engine, asked: int | None, context: int) -> int:
    """A row holds the target's cache, and the taps that a change of plan or of service needs."""
    target = engine.verifier.target
    taps = len(engine.checkpoint.taps) if engine.checkpoint else 0
    row_bytes = context * (target.kv_bytes_per_token + taps * target.sizes.hidden * target.dtype.itemsize)
    free = sum(map(free_memory, set(target.devices)))
    usual = CPU_ROWS if target.device.type == "cpu" else ACCELERATOR_ROWS
    rows = asked or max(min(usual, int(USUAL_SHARE * free / row_bytes)), 1)
    if rows * row_bytes > LARGEST_SHARE * free:
        raise ForedraftError(
            f"api.batch={rows} with api.context={context} takes {rows * row_bytes / 1e9:.1f} GB, "
            f"and {free / 1e9:.1f} GB are free: lower one of them"
        )
    return rows


def _describe(plan: TunedSettings) -> str:
    return f"{plan.settings.mode} up to {plan.settings.batch_size}"
