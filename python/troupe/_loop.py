"""Futures under asyncio, and the event loop of an actor's `async` methods."""

# mypy: disable-error-code="override"

import asyncio
import heapq
import logging
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import TYPE_CHECKING, Any

from . import _native
from ._error import Error

if TYPE_CHECKING:
    from ._node import Node

ROUNDS_PER_TURN = 16
"""Tasks that keep each other ready then let the actor's next message in."""

UNSEEN_LIMIT = 1
"""Seconds after which the exception of a task that is kept, and not awaited, is logged."""

CLOCK_RESOLUTION = 1e-6

queues: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _native.CallbackQueue] = (
    weakref.WeakKeyDictionary()
)


def when_done(node: "Node", future: _native.Future) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    if loop not in queues:
        if node._native.is_simulated():
            raise Error("a simulation can await only in the methods of an actor; use get()", "invalid_state")
        queues[loop] = _native.CallbackQueue()
        loop.add_reader(queues[loop], queues[loop].run)
    waiter: asyncio.Future[None] = loop.create_future()
    future.notify(queues[loop], lambda: None if waiter.done() else waiter.set_result(None))
    return waiter


class ActorLoop(asyncio.AbstractEventLoop):
    """It never waits: it runs in the actor's turns, and its timers are the node's. So it can be simulated.

    It has no sockets, subprocesses or signals.
    """

    def __init__(self, link: _native.ActorLink, node: "Node", fail: Callable[[BaseException], None]) -> None:
        self._link = link
        self._node = node
        self._fail = fail
        self._ready: deque[asyncio.Handle] = deque()
        self._timers: list[asyncio.TimerHandle] = []
        self._cancelled_timers = 0
        self._alarm: float | None = None
        self._tasks: dict[asyncio.Task[Any], None] = {}  # In order, as a simulation needs.
        self._failed_tasks: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        self._is_closed = False
        queues[self] = self._callbacks = link.callbacks()

    def turn(self, work: Callable[[], object]) -> None:
        asyncio._set_running_loop(self)
        try:
            work()
            for _ in range(ROUNDS_PER_TURN):
                self._take_due_timers()
                if not self._ready:
                    break
                for _ in range(len(self._ready)):
                    if not (handle := self._ready.popleft()).cancelled():
                        handle._run()
        finally:
            asyncio._set_running_loop(None)
        self._plan_next_turn()

    def wake(self) -> None:
        self._alarm = float("nan")  # It may have rung.
        self.turn(self._callbacks.run)

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        self.create_task(work)
        if asyncio._get_running_loop() is not self:
            self.turn(lambda: None)

    def _take_due_timers(self) -> None:
        now = self.time() + CLOCK_RESOLUTION if self._timers else 0
        while self._timers and (self._timers[0].cancelled() or self._timers[0].when() <= now):
            self._ready.append(heapq.heappop(self._timers))

    def _plan_next_turn(self) -> None:
        if self._ready:
            self._link.wake(lambda: None)
        elif (due := self._timers[0].when() if self._timers else None) != self._alarm:
            self._alarm = due
            self._link.wake_after(None if due is None else max(due - self.time(), 0))

    def close(self) -> None:
        self._is_closed = True
        self.turn(lambda: [task.cancel() for task in list(self._tasks)])
        self._log_failed_tasks()
        self._tasks.clear()
        self._timers.clear()

    def time(self) -> float:
        return self._node.now()

    def call_soon(self, callback: Any, *arguments: Any, context: Context | None = None) -> asyncio.Handle:
        self._ready.append(handle := asyncio.Handle(callback, arguments, self, context))
        return handle

    def call_soon_threadsafe(
        self, callback: Any, *arguments: Any, context: Context | None = None
    ) -> asyncio.Handle:
        handle = asyncio.Handle(callback, arguments, self, context)
        self._link.wake(lambda: self._ready.append(handle))
        return handle

    def call_at(
        self, when: float, callback: Any, *arguments: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        heapq.heappush(self._timers, timer := asyncio.TimerHandle(when, callback, arguments, self, context))
        return timer

    def call_later(
        self, delay: float, callback: Any, *arguments: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        return self.call_at(self.time() + delay, callback, *arguments, context=context)

    def _timer_handle_cancelled(self, _timer: asyncio.TimerHandle) -> None:
        self._cancelled_timers += 1
        if self._cancelled_timers > 100 + len(self._timers) // 2:
            self._timers = sorted(timer for timer in self._timers if not timer.cancelled())
            self._cancelled_timers = 0

    def create_future(self) -> asyncio.Future[Any]:
        return asyncio.Future(loop=self)

    def create_task(self, work: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(work, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.pop(task, None)
        if task._log_traceback:  # It has an exception that nobody has taken yet.
            self._failed_tasks.add(task)
            self.call_later(UNSEEN_LIMIT, self._log_failed_tasks)

    def _log_failed_tasks(self) -> None:
        for task in list(self._failed_tasks):
            if task._log_traceback:
                logging.getLogger("asyncio").error("a task of an actor has failed", exc_info=task.exception())
        self._failed_tasks.clear()

    def run_in_executor(self, executor: Any, work: Any, *arguments: Any) -> asyncio.Future[Any]:
        if executor is not None:
            return asyncio.wrap_future(executor.submit(work, *arguments), loop=self)
        outcome = self.create_future()

        def settle(how: Callable[[Any], None], what: object) -> None:
            self.call_soon_threadsafe(lambda: None if outcome.done() else how(what))

        def run() -> None:
            try:
                settle(outcome.set_result, work(*arguments))
            except Exception as failure:
                settle(outcome.set_exception, failure)

        self._link.offload(run)
        return outcome

    def call_exception_handler(self, context: dict[str, Any]) -> None:
        """An exception that nobody else would see fails the actor."""
        if "exception" in context and not self._is_closed:
            self._fail(context["exception"])

    def get_debug(self) -> bool:
        return False

    def is_running(self) -> bool:
        return not self._is_closed

    def is_closed(self) -> bool:
        return self._is_closed
