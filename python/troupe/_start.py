"""A job of local processes, with no launcher."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from typing import Literal

from . import _native
from ._error import Error
from ._node import Node, join, options_of

BOOT = """\
import json, sys
plan = json.loads(sys.stdin.readline())
sys.path[:] = plan["path"]
from troupe._ranks import run_ranks
run_ranks(plan)"""

EXIT_LIMIT = 5
"""Seconds for which the other ranks may finish their calls, once rank 0 has left."""


def start(
    size: int,
    *,
    timeout: float | None = None,
    lane: Literal["auto", "shm", "tcp"] | None = None,
    lane_threads: int | None = None,
    nccl: Literal["auto", "on", "off"] | None = None,
    failure_timeout: float | None = None,
    metrics: str = "",
    trace: str | os.PathLike[str] = "",
    log: Literal["debug", "info", "warning", "error"] | None = None,
) -> Node:
    """Makes this process rank 0 of a job of `size`, and starts the others, which serve actors.

    They end when the node is closed, or when this process ends in any way. The options mean what they do
    for `join`, and hold for every rank.
    """
    if not isinstance(size, int) or not 1 <= size <= 1024:
        raise Error(f"troupe.start takes from 1 to 1024 processes, not {size!r}")
    if _native.is_simulated():
        node = join(timeout=timeout)
        if (node.rank, node.size) != (0, size):
            raise Error(f"troupe.start({size}) needs a cluster of {size} nodes, and run(serve=True)")
        return node
    flags = {
        "--lane": lane,
        "--lane-threads": lane_threads,
        "--nccl": nccl,
        "--failure-timeout": failure_timeout,
        "--metrics": metrics,
        "--trace": trace,
        "--log": log,
    }
    ranks = OtherRanks(
        size, {flag: str(value) for flag, value in flags.items() if value is not None}, timeout
    )
    try:
        node = Node(_native.join(options_of(timeout=timeout), ranks.head.variables(0)))
    except BaseException:
        ranks.end(failed=True)
        raise
    node._after_leaving = ranks.end
    if missing := set(range(size)) - set(node.members):
        node._leave(failed=True)
        raise Error(f"the process of rank {min(missing)} has ended before it joined the job", "lost_peer")
    return node


class OtherRanks:
    """The job's head, and the process that forks the other ranks."""

    def __init__(self, size: int, flags: dict[str, str], timeout: float | None) -> None:
        self.head = _native.start_head(size, flags)
        self._is_ending = False
        self._parent: subprocess.Popen[bytes] | None = None
        if size == 1:
            return
        exits, exits_end = os.pipe()
        defaults = {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": str(_native.share_of_processors(size))}
        try:
            # A session of its own keeps Ctrl-C for this process, as in a notebook, from the others.
            self._parent = subprocess.Popen(
                [sys.executable, "-c", BOOT],
                bufsize=0,
                stdin=subprocess.PIPE,
                pass_fds=[exits_end],
                env=defaults | dict(os.environ),
                start_new_session=True,
            )
        finally:
            os.close(exits_end)
        self._reporter = threading.Thread(target=self._report_exits, args=(exits, size), daemon=True)
        self._reporter.start()
        plan = {
            "path": [os.fspath(entry) for entry in sys.path],
            "starter": os.getpid(),
            "exits": exits_end,
            "timeout": timeout,
            "ranks": [self.head.variables(rank) for rank in range(1, size)],
        }
        assert self._parent.stdin is not None
        with (
            contextlib.suppress(BrokenPipeError),
            open(self._parent.stdin.fileno(), "w", closefd=False) as pipe,
        ):
            print(json.dumps(plan), file=pipe)

    def _report_exits(self, exits: int, size: int) -> None:
        running = set(range(1, size))
        with open(exits) as lines:
            for rank, pid, status in (map(int, line.split()) for line in lines):
                running.remove(rank)
                how = (
                    f"was killed by {signal.Signals(-status).name}"
                    if status < 0
                    else f"exited with status {status}"
                )
                if status != 0 and not self._is_ending:
                    print(f"troupe: rank {rank} (pid {pid}) {how}", file=sys.stderr)
                self.head.report_exit(rank, pid, f"it {how}")
        for rank in running:
            self.head.report_exit(rank, 0, "the process that was to start it has ended")

    def end(self, failed: bool) -> None:
        self._is_ending = True
        if self._parent is not None:
            try:
                self._reporter.join(0 if failed else EXIT_LIMIT)
            finally:
                os.killpg(
                    self._parent.pid, signal.SIGKILL
                )  # It has not been waited for, so the id is still its own.
                self._reporter.join()
                self._parent.communicate()
        self.head.close()
