"""Calls from any thread or event loop, which join and leave one decoding loop.

A lone blocking call runs the loop in its own thread, because a second thread gets a second pool of OpenMP threads,
and both pools then run slower. As soon as calls overlap, or one cannot block, a thread of ours takes over.
"""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from threading import Condition, Event, RLock, Thread, current_thread
from time import monotonic
from typing import TYPE_CHECKING

import torch

from foredraft.inference.api.call import Call, Update
from foredraft.inference.auto.ladder import Ladder, Rung, plans_by_size
from foredraft.inference.auto.tuner import TunedSettings
from foredraft.inference.loop import next_power_of_two, steps
from foredraft.inference.messages import Answer, Request
from foredraft.models.common.hardware import explaining_out_of_memory, make_current, running_on
from foredraft.models.errors import ForedraftError

if TYPE_CHECKING:
    from foredraft.inference.engine import Engine

CPU_CHUNK, ACCELERATOR_CHUNK = 256, 2048  # tokens of prompts that are read between two rounds
IDLE_SECONDS = 0.5  # between two looks at the speculator while `serve` has nothing to do
CLOSED = "the engine is closed"


class Scheduler:
    """The loop can be dropped between any two steps: the next one reads the unfinished texts again, and goes on."""

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.turn = RLock()  # held by whoever uses the models
        self.chunk = CPU_CHUNK if engine.placement.verifier.type == "cpu" else ACCELERATOR_CHUNK
        self.most_rows = engine.settings.batch_size
        self.busy_since: float | None = None  # when the step under way began
        # The room that calls share. Until two of them overlap there is none, and each gets just what it needs.
        self.rows = self.context = 0
        self._reserved = False
        # Between the callers and the loop.
        self._changed = Condition()
        self._calls: set[Call] = set()
        self._arrivals: deque[Call] = deque()
        self._departures: deque[Call] = deque()
        self._thread: Thread | None = None
        self._threads = torch.get_num_threads()
        self._closed = False
        # The loop's own.
        self._live: dict[int, tuple[Answer, Call]] = {}
        self._waiting: deque[Answer] = deque()
        self._loop: Generator[list[Answer], None, None] | None = None
        self._ladder: Ladder | None = None

    def follow(self, call: Call) -> Iterator[Update]:
        """Submit the call, and yield its updates. Closing this frees its rows."""
        woken = Event()
        call.wake = woken.set
        with self._submitted(call, blocks=True), closing(self._steps()) as own_steps:
            while call.open:
                while self._thread is None and not woken.is_set():
                    next(own_steps)
                woken.wait()
                woken.clear()
                yield from call.take()

    async def follow_async(self, call: Call) -> AsyncGenerator[Update, None]:
        woken, event_loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            with suppress(RuntimeError):  # the event loop has been closed
                event_loop.call_soon_threadsafe(woken.set)

        call.wake = wake
        with self._submitted(call, blocks=False):
            while call.open:
                await woken.wait()
                woken.clear()
                for update in call.take():
                    yield update

    @contextmanager
    def _submitted(self, call: Call, blocks: bool) -> Iterator[None]:
        with self._changed:
            if self._closed:
                raise ForedraftError(CLOSED)
            self._calls.add(call)
            self._arrivals.append(call)
            if self._thread is None and (len(self._calls) > 1 or not blocks):
                self._thread = Thread(target=self._work, name="foredraft-decode", daemon=True)
                self._thread.start()
            self._changed.notify()
        try:
            yield
        finally:  # takes no lock, since the garbage collector may close a generator in any thread
            self._calls.discard(call)
            if call.open:
                self._departures.append(call)

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def running(self) -> int:
        return max(len(self._live) - len(self._waiting), 0)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Lend out the models and their caches."""
        with self.turn:
            self._drop_loop()
            yield

    def reserve(self, rows: int, context: int) -> list[TunedSettings]:
        """Calibrate, and allocate now what `rows` requests of `context` tokens take. Returns the plans."""
        with self.paused(), torch.inference_mode():
            self.most_rows = self.rows = rows
            self.context, self._reserved = context, True
            plans = plans_by_size(self.engine.plan, self.engine.settings, rows)
            for plan in plans:
                self._set_up(plans, [], rows, context, plan.settings.batch_size).end()
        return plans

    def serve(self, server: Thread) -> None:
        """Start the thread that brings the calls, and decode in this one until that ends."""
        self._thread = current_thread()
        server.start()
        try:
            while server.is_alive():
                with closing(self._steps()) as own_steps:
                    while self._busy:
                        next(own_steps)
                self.engine.ready_speculator()
                with self._changed:
                    self._changed.wait_for(lambda: self._busy, IDLE_SECONDS)
        finally:
            self._thread = None

    def close(self) -> None:
        with self._changed:
            self._closed, thread = True, self._thread
        if thread:
            thread.join()
        with self.turn:
            self._admit()
            self._fail(ForedraftError(CLOSED))

    @property
    def _busy(self) -> bool:
        return bool(self._live or self._arrivals) and not self._closed

    def _work(self) -> None:
        torch.set_num_threads(self._threads)  # not the fewer that a caller under ssd may have set
        with closing(self._steps()) as own_steps:
            while True:
                next(own_steps)
                with self._changed:
                    if not self._busy:
                        self._thread = None
                        return

    def _steps(self) -> Generator[None, None, None]:
        """Each `next` takes a step in the calling thread, on the cores that the plan gives the verifier."""
        make_current(self.engine.placement.verifier)
        while True:
            cores = self._cores
            with running_on(cores):
                while self._cores == cores:
                    with self.turn:
                        self._step_or_fail()
                    yield

    @property
    def _cores(self) -> list[int] | None:
        ladder = self._ladder
        return self.engine.cores_for(ladder.rung.plan) if ladder else None

    def _step_or_fail(self) -> None:
        self.busy_since = monotonic()
        try:
            with explaining_out_of_memory("the batch size", "the length of answers", "decode.budget"):
                self._step()
        except Exception as error:
            self._fail(error)
        except BaseException:  # Ctrl-C ends only the call whose thread this is
            self._drop_loop()
            raise
        finally:
            self.busy_since = None

    def _step(self) -> None:
        was_running = self._loop is not None
        self._admit()
        if self._loop:
            for answer in next(self._loop):
                self._live[answer.index][1].grew(answer)
                if answer.done:
                    del self._live[answer.index]
            if not self._live:
                self._drop_loop()
        elif self._live and not was_running:  # or else a step later, when calibration has all cores again
            self._begin()

    def _admit(self) -> None:
        while self._departures:
            for answer in self._departures.popleft().answers:
                answer.done = True
                if self._live.pop(answer.index, None):
                    self._leave_queue(answer)
        if not self._live:
            self._drop_loop()
        while self._arrivals:
            call = self._arrivals.popleft()
            answers = [answer for answer in call.answers if not answer.done]
            shares = bool(self.rows or self._live)
            self._live |= {answer.index: (answer, call) for answer in answers}
            self._waiting += answers
            if shares and answers:
                self._make_room()

    def _leave_queue(self, answer: Answer) -> None:
        with suppress(ValueError):  # it is running
            self._waiting.remove(answer)

    def _make_room(self) -> None:
        """The room only grows, and by doubling, because the loop has to begin again each time."""
        rows = max(self.rows, min(next_power_of_two(len(self._live)), self.most_rows))
        context, longest = self.context, max(answer.request.longest for answer, _ in self._live.values())
        if longest > context:
            context = max(min(next_power_of_two(longest), self.engine.source.context), longest)
        if (rows, context) != (self.rows, self.context):
            self.rows, self.context = rows, context
            self._drop_loop()

    @torch.inference_mode()
    def _begin(self) -> None:
        engine = self.engine
        engine.end_run()
        self._waiting = deque(answer for answer, _ in self._live.values())
        if self.rows:
            plans = plans_by_size(engine.plan, engine.settings, self.rows)
            ladder = self._set_up(plans, [], self.rows, self.context, len(self._live))
            engine.verifier.chunk = self.chunk
        else:
            requests = [answer.request for answer in self._waiting]
            rows, context = min(self.most_rows, len(requests)), max(request.longest for request in requests)
            ladder = self._set_up([engine.plan_for(requests, engine.settings)], requests, rows, context, rows)
        self._ladder, self._loop = ladder, steps(self._waiting, ladder.rows, engine.verifier, ladder)

    def _set_up(
        self, plans: list[TunedSettings], known: list[Request], rows: int, context: int, requests: int
    ) -> Ladder:
        """`known` is as `Verifier.begin` takes it."""
        # The first plan last, so that the verifier is left with its taps, which all plans that draft share.
        rungs = [Rung(plan, self.engine.prepare(plan)) for plan in reversed(plans)]
        ladder = Ladder(rungs[::-1], rows, context, requests)
        self.engine.verifier.begin(known, rows, ladder.slots)
        ladder.begin()
        return ladder

    def _drop_loop(self) -> None:
        loop, self._loop, self._ladder = self._loop, None, None
        if loop:
            loop.close()

    def _fail(self, error: Exception) -> None:
        calls = {call for _, call in self._live.values()}
        self._live.clear()
        self._waiting.clear()
        if not self._reserved:  # perhaps the room had grown too large
            self.rows = self.context = 0
        for call in calls:
            call.fail(error)
        self._drop_loop()
