"""Joining a job, and leaving it."""

import atexit
import os
import sys
import weakref
from types import SimpleNamespace
from typing import Literal, Protocol, Self

from . import _native


class Closable(Protocol):
    def close(self) -> None: ...


class Node:
    """This process as a member of a job. `join` makes one. It leaves on `close`, or when Python exits."""

    def __init__(self, native: _native.Node) -> None:
        self._native = native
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
        open_nodes.append(self)

    @property
    def members(self) -> list[int]:
        """The ranks that are in the job now."""
        return self._native.members()

    def barrier(self) -> None:
        """Returns when every member that is still in the job has called it."""
        self._native.barrier()

    def recovered(self, rank: int) -> None:
        """Declares that the job has made up for a lost rank, so that its launcher does not fail."""
        self._native.recovered(rank)

    def close(self) -> None:
        """Closes all that was made with this node, and leaves the job."""
        self._leave(failed=False)

    def _adopt(self, dependant: Closable) -> None:
        self._dependants[dependant] = None

    def _leave(self, *, failed: bool, exiting: bool = False) -> None:
        if self._process != os.getpid() or self not in open_nodes:
            return
        open_nodes.remove(self)
        try:
            for dependant in reversed(list(self._dependants)):
                dependant.close()
            self._native.leave(failed, exiting)
        finally:
            self._native.close()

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


def join(
    *,
    timeout: float | None = None,
    topology: Literal["peers", "star"] = "peers",
    listen: str = "",
    token: str = "",
    token_file: str | os.PathLike[str] = "",
    tls: str | os.PathLike[str] = "",
    plain_text: bool = False,
    ports: str = "",
    lane: Literal["auto", "shm", "tcp", "caf"] | None = None,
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
    options = SimpleNamespace(
        timeout=timeout,
        topology=topology,
        listen=listen,
        token=token,
        token_file=os.fspath(token_file),
        tls=os.fspath(tls),
        plain_text=plain_text,
        ports=ports,
        lane=lane,
        connect_timeout=connect_timeout,
        failure_timeout=failure_timeout,
        metrics=metrics,
        trace=os.fspath(trace),
        log=log,
    )
    return Node(_native.join(options))
