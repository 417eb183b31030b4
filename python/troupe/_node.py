"""Joining a job, and leaving it."""

import atexit
import os
import select
import sys
import threading
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Literal, NoReturn, Protocol, Self

from . import _native
from ._error import Error
from ._spawning import Spawner


class Closable(Protocol):
    def close(self) -> None: ...


class Node(Spawner):
    """This process as a member of a job, from `join` or `start` until `close` or the exit of Python."""

    def __init__(self, native: _native.Node, *, is_lent: bool = False) -> None:
        self._native = native
        self._is_lent = is_lent  # To an actor.
        self._thread = threading.get_ident()
        self._after_leaving: Callable[[bool], None] = lambda failed: None
        self._process = os.getpid()
        self._dependants: weakref.WeakKeyDictionary[Closable, None] = weakref.WeakKeyDictionary()
        rank, local_rank, size, address = native.place()
        self.rank = rank
        self.local_rank = local_rank
        """From 0 on each host."""
        self.size = size
        """The number of ranks that the job started with."""
        self.address = address
        """Where it listens, or an empty string."""
        if not is_lent:
            open_nodes.append(self)

    def serve(self) -> None:
        """Hosts actors until rank 0 has gone."""
        if self.rank == 0:
            raise Error("rank 0 cannot serve, which is to wait until rank 0 has gone", "invalid_state")
        gone = self._when(self._native.await_departure(0), "the end of rank 0")
        if (
            not self._native.is_simulated()
        ):  # Outside the node, whose loop an actor's thread then has to itself.
            news = _native.CallbackQueue()
            gone._native.notify(news, lambda: None)
            waiting = select.poll()
            waiting.register(news)
            waiting.poll()
        gone.get()

    def now(self) -> float:
        """Seconds on the node's clock, which is virtual in a simulation."""
        return self._native.now()

    def sleep(self, seconds: float) -> None:
        """On that clock."""
        self._native.sleep(seconds)

    def random_number(self) -> int:
        """Of 64 bits, to seed a generator with. It is unpredictable, except in a simulation."""
        return self._native.random_number()

    def barrier(self) -> None:
        """Returns when every member that is still in the job has called it."""
        self._native.barrier()

    def recovered(self, rank: int) -> None:
        """Declares that the job has made up for a lost rank, so that its launcher does not fail."""
        self._native.recovered(rank)

    def close(self) -> None:
        """Closes all that was made with this node, and leaves the job."""
        if self._is_lent:
            raise Error("an actor cannot close its node", "invalid_state")
        self._leave(failed=False)

    def __reduce__(self) -> NoReturn:
        raise Error("a node cannot travel; an actor has its own as self.node")

    def _close_dependants(self) -> None:
        for dependant in reversed(list(self._dependants)):
            dependant.close()

    def _adopt(self, dependant: Closable) -> None:
        self._dependants[dependant] = None

    def _leave(self, *, failed: bool, exiting: bool = False) -> None:
        if self._process != os.getpid() or self not in open_nodes:
            return
        open_nodes.remove(self)
        try:
            self._close_dependants()
            self._native.leave(failed, exiting)
        finally:
            self._native.close()
            self._after_leaving(failed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, raised: BaseException | None, _traceback: object) -> None:
        self._leave(
            failed=raised.code not in (None, 0) if isinstance(raised, SystemExit) else raised is not None
        )


open_nodes: list[Node] = []


@atexit.register
def _leave_all() -> None:
    for node in reversed(open_nodes.copy()):
        node._leave(failed=hasattr(sys, "last_value"), exiting=True)


def close_nodes_of_thread() -> None:
    for node in reversed(open_nodes.copy()):
        if node._thread == threading.get_ident():
            node.close()


def options_of(**given: Any) -> SimpleNamespace:
    """Those of `join`, with its defaults."""
    options = (join.__kwdefaults__ or {}) | given
    paths = {name: os.fspath(options[name]) for name in ("token_file", "tls", "trace")}
    return SimpleNamespace(**options | paths)


def join(
    *,
    timeout: float | None = None,
    topology: Literal["peers", "star"] = "peers",
    listen: str = "",
    token: str = "",
    token_file: str | os.PathLike[str] = "",
    tls: str | os.PathLike[str] = "",
    plain_text: bool = False,
    nccl: Literal["auto", "on", "off"] | None = None,
    ports: str = "",
    lane: Literal["auto", "shm", "tcp", "caf"] | None = None,
    lane_threads: int | None = None,
    connect_timeout: float | None = None,
    failure_timeout: float | None = None,
    metrics: str = "",
    trace: str | os.PathLike[str] = "",
    log: Literal["debug", "info", "warning", "error"] | None = None,
) -> Node:
    """Joins the job that the launcher describes, and returns when all its members are connected.

    Without a launcher this is a job of one. Times are in seconds. `timeout` is how long a call may go
    unanswered, 30 minutes by default. `listen` is where this process listens. The rest, except `topology`,
    override the TROUPE_* variables of their names.
    """
    return Node(_native.join(options_of(**locals()), []))
