"""Troupe's calls as `torch.distributed` expects to wait for them."""

import contextlib
import queue
import threading
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._group import Group, Parts, Work
from ._cards import callers_card, cards_of, ordered

Epilogue = Callable[[Any], object]
"""It gets what the call gives."""


class Operation(dist.Work):
    """Some calls of a group, each with what must be done once it has ended.

    It ends when its outputs are whole, on a card too. So after `wait` every stream may use them.
    """

    def __init__(self, outputs: list[torch.Tensor], run_soon: Callable[[Callable[[], None]], None]) -> None:
        super().__init__()
        self._outputs = outputs
        self._run_soon = run_soon
        self._calls: list[tuple[Work, Epilogue | None]] = []
        self.source = -1
        """Of a receive."""
        self._lock = threading.Lock()
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None

    def add(self, made: Work | Parts | None, epilogue: Epilogue | None = None) -> "Operation":
        if epilogue and (cards := cards_of(self._outputs)):
            epilogue = ordered(epilogue, cards)
        if isinstance(made, Work):
            self._calls.append((made, epilogue))
            if epilogue:  # The outputs are due even if nobody waits.
                self._run_soon(self._finish)
        elif epilogue:
            epilogue(made)
        return self

    def _finish(self) -> None:
        with contextlib.suppress(Exception):  # `wait` raises it again.
            self.wait()

    def wait(self, timeout: timedelta | None = None) -> bool:
        for entry in self._calls.copy():
            call, epilogue = entry
            parts = call.wait(timeout.total_seconds() if timeout else None)
            with self._lock:
                if entry in self._calls:
                    if epilogue:
                        with torch.inference_mode():  # The outputs may have been made in it.
                            epilogue(parts)
                    self._calls.remove(entry)
        return True

    def is_completed(self) -> bool:
        if not all(call.done() for call, _ in self._calls.copy()):
            return False
        self._finish()
        return True

    def _source_rank(self) -> int:
        return self.source

    source_rank = sourceRank = _source_rank

    def result(self) -> list[torch.Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self._future is None:
            cards = cards_of(self._outputs)
            future = self._future = torch.futures.Future(devices=list(cards))
            card = callers_card(cards)

            def complete() -> None:
                with card:  # The callbacks run under the card that is current here.
                    try:
                        self.wait()
                    except Exception as cause:
                        future.set_exception(cause)  # type: ignore[arg-type]
                    else:
                        future.set_result(self._outputs)

            complete() if self.is_completed() else self._run_soon(complete)
        return self._future


class Waiters:
    """The threads that wait for a group's calls. Each keeps this alive, so that the node can close it.

    A thread that is inside PyTorch when Python exits would abort the process.
    """

    def __init__(self, group: Group) -> None:
        self._group = group
        self._all: weakref.WeakSet[Waiter] = weakref.WeakSet()

    def add(self) -> "Waiter":
        self._all.add(waiter := Waiter(self))
        return waiter

    def close(self) -> None:
        self._group.close()  # It ends the calls that they wait for.
        for waiter in list(self._all):
            waiter.close()


class Waiter:
    """A thread that waits for calls in their order, for the sake of their futures and epilogues."""

    def __init__(self, owner: Waiters) -> None:
        self._owner = owner
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="troupe-futures", daemon=True)
        self._start = threading.Lock()

    def run_soon(self, task: Callable[[], None]) -> None:
        if self._thread is threading.current_thread():  # A future's callback, which may go on to wait for it.
            task()
            return
        if self._start.acquire(blocking=False):
            self._thread.start()
        self._tasks.put(task)

    def catch_up(self) -> None:
        """Returns when the tasks given so far have run."""
        if self._thread.is_alive():
            reached = threading.Event()
            self.run_soon(reached.set)
            reached.wait()

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
            del task  # It holds tensors.

    def end_when_done(self) -> None:
        self._tasks.put(None)

    def close(self) -> None:
        self.end_when_done()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(timeout=10)  # A user's callback may never return.
