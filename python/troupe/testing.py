"""A whole job in one process, on a virtual clock, network and disk. A seed decides every order.

    for cluster in troupe.testing.explore(100, nodes=3):
        cluster.run(program, serve=True)

Under pytest, the fixture `explore` does the same, and prints the seed that has failed.
"""

import contextlib
import gc
import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import _native
from ._error import Crashed, Error
from ._node import Node, close_nodes_of_thread, join

__all__ = ["LAUNCHER", "Cluster", "Crashed", "Failure", "Faults", "explore"]

LAUNCHER = -1
"""In place of a rank: the process that is the job's first head."""


class Failure(AssertionError):
    """A program has raised an exception, which is its cause, or the cluster is stuck."""


@dataclass(frozen=True, kw_only=True)
class Faults:
    """How many of each kind strike. The seed picks their victims, times and lengths."""

    delays: int = 0
    partitions: int = 0
    freezes: int = 0
    broken_links: int = 0
    crashes: int = 0
    restarts: int = 0
    terminations: int = 0
    failed_writes: int = 0
    after: float = 0
    """They strike between `after` and `until`, in virtual seconds."""
    until: float = 0.05
    longest: float = 1
    """The longest that a delay, a partition, a freeze or the pause before a restart lasts."""


class Cluster:
    """Its faults may be called before `run`, from `at`, from a program or from an actor.

    Times are in virtual seconds, and a length of None is for ever.
    """

    def __init__(
        self,
        nodes: int = 1,
        *,
        seed: int | None = None,
        faults: Faults | None = None,
        failure_timeout: float | None = 10,
        max_events: int = 100_000_000,
        shared_memory: bool = False,
        nodes_per_host: int = 1,
    ) -> None:
        """The default `seed` is TROUPE_SEED, or else 1."""
        options = SimpleNamespace(
            nodes=nodes,
            seed=seed,
            faults=faults or Faults(),
            failure_timeout=failure_timeout,
            max_events=max_events,
            shared_memory=shared_memory,
            nodes_per_host=nodes_per_host,
        )
        self._native = _native.make_cluster(options)
        self._raised: list[tuple[str, BaseException]] = []
        self._has_returned = False
        self.seed = self._native.state()[0]

    def run(self, program: Callable[[Node], object] | Callable[[], object], *, serve: bool = False) -> None:
        """Runs `program` on every rank, or with `serve` on rank 0 while the others serve. Call it once.

        A program that takes no node calls `troupe.join` or `troupe.start` itself. Each has a thread, and only
        one thread runs at a time, so programs and actors may share the test's variables.
        """
        if serve:
            self._native.spare_rank_0()
        with repeatable(self.seed):
            failure = self._native.run(lambda rank: self._run_rank(rank, program, serve))
        if self._raised:
            text, cause = self._raised[0]
            raise Failure(text) from cause
        if failure:
            raise Failure(failure.decode(errors="replace"))
        if serve and not self._has_returned:
            raise Failure(f"rank 0 has crashed, so the program has not run to its end{self.report()}")

    def _run_rank(self, rank: int, program: Callable[..., object], serve: bool) -> None:
        try:
            if serve and rank > 0:
                with contextlib.suppress(Error):  # A fault may have cost it its place in the job.
                    join().serve()
            else:
                program(*([join()] if takes_node(program) else []))
                self._has_returned = True
        except BaseException as raised:
            self._note(f"rank {rank}", raised)
            raise
        finally:
            close_nodes_of_thread()

    def _note(self, who: str, raised: BaseException) -> None:
        if not self._native.is_unwinding():
            self._raised.append((f"{who} failed: {type(raised).__name__}: {raised}{self.report()}", raised))

    def at(self, when: float, action: Callable[[], object]) -> None:
        """Calls `action`, which must not wait, at that time from the start."""

        def act() -> None:
            try:
                action()
            except Exception as raised:
                self._note(f"the action at {when} s", raised)

        self._native.at(when, act)

    def crash(self, rank: int) -> None:
        """Ends a node without a word. Its threads unwind with `Crashed`, which is no `Exception`."""
        self._native.crash(rank)

    def restart(self, rank: int) -> None:
        """Crashes the node if it still runs, and starts its program again."""
        self._native.restart(rank)

    def terminate(self, rank: int) -> None:
        """Like SIGTERM: the node leaves its training run first, if it has one."""
        self._native.terminate(rank)

    def freeze(self, rank: int, length: float | None = None) -> None:
        """Nothing runs on the node, and its connections stay open."""
        self._native.freeze(rank, length)

    def partition(self, ranks: Iterable[int], length: float | None = None) -> None:
        """Nothing passes between these ranks and the rest. It arrives afterwards."""
        self._native.partition(list(ranks), length)

    def delay(self, first: int, second: int, extra: float, length: float | None = None) -> None:
        """What two ranks send each other takes `extra` longer."""
        self._native.delay(first, second, extra, length)

    def break_link(self, first: int, second: int) -> None:
        self._native.break_link(first, second)

    def fail_writes(self, rank: int, count: int = 1) -> None:
        """The node's next writes to a checkpoint store only a part, and fail."""
        self._native.fail_writes(rank, count)

    def stall_disk(self, rank: int, length: float) -> None:
        self._native.stall_disk(rank, length)

    @property
    def elapsed(self) -> float:
        return self._native.state()[1]

    @property
    def trace_hash(self) -> int:
        """Covers every message and fault so far, with its time and payload."""
        return self._native.state()[2]

    def report(self) -> str:
        """The last messages, and how to replay the run."""
        return self._native.report().decode(errors="replace")


def explore(seeds: int, nodes: int = 1, **options: Any) -> Iterator[Cluster]:
    """A new cluster for each of `seeds` seeds, from `seed` or 1 on. With TROUPE_SEED, only for that one."""
    first = options.pop("seed", 1)
    only = _native.seed_from_environment()
    for seed in range(first, first + seeds) if only is None else [only]:
        yield Cluster(nodes, seed=seed, **options)


def takes_node(program: Callable[..., object]) -> bool:
    try:
        inspect.signature(program).bind()
    except TypeError:
        return True
    return False


@contextlib.contextmanager
def repeatable(seed: int) -> Iterator[None]:
    """Seeds the global generators, and holds off the collector, which would close objects at any time."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield
