"""The process that `troupe.start` starts. It forks the ranks, which so import Troupe and NumPy only once.

It leads their process group, and kills that when the starter has gone.
"""

import os
import select
import signal
import sys
from typing import Any

from . import _host, _native, _pickler  # noqa: F401  Every rank would import them.
from ._node import join

STARTER_POLL = 0.2
"""The starter's end closes standard input, unless a child that it has forked holds that open."""


def run_ranks(plan: dict[str, Any]) -> None:
    own = os.getpid()
    ranks = {}
    for rank, variables in enumerate(plan["ranks"], 1):
        if (pid := os.fork()) == 0:
            _native.die_with_parent()
            if os.getppid() == own:
                os.close(plan["exits"])
                serve(variables, plan["timeout"])
            return
        ranks[pid] = rank
    try:
        follow(ranks, plan["starter"], plan["exits"])
    finally:
        os.killpg(own, signal.SIGKILL)


def serve(variables: list[str], timeout: float | None) -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.environ.update(variable.partition("=")[::2] for variable in variables)
    if generators := sys.modules.get("numpy.random"):
        generators.seed()
    with join(timeout=timeout) as node:
        node.serve()


def follow(ranks: dict[int, int], starter: int, exits: int) -> None:
    """Reports each exit, until none is left or the starter has gone."""
    signals, signals_end = os.pipe2(os.O_NONBLOCK)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(signals_end)
    while ranks and os.getppid() == starter:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid != 0:
            os.write(exits, f"{ranks.pop(pid)} {pid} {os.waitstatus_to_exitcode(status)}\n".encode())
            continue
        readable = select.select([0, signals], [], [], STARTER_POLL)[0]
        if 0 in readable:
            return
        if readable:
            os.read(signals, 4096)
