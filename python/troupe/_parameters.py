"""The parameter service."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple, Self

from numpy.typing import ArrayLike, DTypeLike

from . import _native
from ._arrays import Array, as_keys, as_requests, as_spec
from ._node import Node
from ._options import Argument, Checkpoints, NonFinite, Optimizer, Table


class Rows(NamedTuple):
    """A table's gradient: a row of float32 for each key."""

    keys: ArrayLike
    values: Array


class Pulled(NamedTuple):
    values: Array
    version: int
    """How many updates the parameter or the table has had."""


@dataclass(frozen=True)
class Outcome:
    weight: float
    """Of all pushes in the update."""
    norm: float | None
    """Before clipping, if there is a `clip_norm`."""
    skipped: bool


@dataclass(frozen=True)
class StartingPoint:
    step: int
    state: bytes
    version: int


def serve_parameters(node: Node, *, wait: bool = True) -> None:
    """Starts this node's shard, which lives as long as the node. Waits until all trainers have left."""
    _native.serve_parameters(node._native, wait)


class ParameterClient:
    """A way to the parameters on some shards, for one thread at a time. A refused call changes nothing."""

    def __init__(
        self,
        node: Node,
        *,
        ranks: Iterable[int] = (),
        addresses: Iterable[str] = (),
        trainer: int | None = None,
        trainers: int | None = None,
        pull_only: bool = False,
        arrays_on: str = "",
    ) -> None:
        """The shards are `ranks` of this job, by default all, or nodes of any job at `addresses`."""
        options = SimpleNamespace(
            ranks=list(ranks),
            addresses=list(addresses),
            trainer=trainer,
            trainers=trainers,
            pull_only=pull_only,
            arrays_on=arrays_on,
        )
        self._native = _native.ParameterClient(node._native, options)
        node._adopt(self)

    def begin_init(self) -> bool:
        """True for one client, which then calls `init` and `finish_init`. The others wait until it has."""
        return self._native.begin_init()

    def init(self, name: str, values: Array, optimizer: Optimizer | None = None) -> None:
        self._native.init(name, values, optimizer)

    def init_table(self, table: Table) -> None:
        self._native.init_table(table)

    def finish_init(
        self,
        *,
        consistency: str = "sync",
        clip_norm: float | None = None,
        non_finite: NonFinite = "error",
        shard_device: str = "",
        checkpoints: Checkpoints | None = None,
        copies: int | None = None,
    ) -> None:
        """`consistency` is "sync", "stale:N" or "async". A run's `checkpoints` are served read-only."""
        options = SimpleNamespace(
            consistency=consistency,
            clip_norm=clip_norm,
            non_finite=non_finite,
            shard_device=shard_device,
            checkpoints=checkpoints,
            copies=copies,
        )
        self._native.finish_init(options)

    def push(
        self,
        gradients: Mapping[str, Array | Rows],
        *,
        weight: float = 1,
        settings: Mapping[str, Mapping[str, Argument]] | None = None,
        id: int | None = None,
    ) -> Outcome:
        """Returns when the update is applied. `settings` change groups of optimizers, for this update."""
        return self.push_pull(gradients, (), weight=weight, settings=settings, id=id)[0]

    def push_pull(
        self,
        gradients: Mapping[str, Array | Rows],
        names: Iterable[str],
        *,
        weight: float = 1,
        settings: Mapping[str, Mapping[str, Argument]] | None = None,
        id: int | None = None,
    ) -> tuple[Outcome, list[Pulled]]:
        entries = [
            (name, given.values, as_keys(given.keys)) if isinstance(given, Rows) else (name, given, None)
            for name, given in gradients.items()
        ]
        outcome, pulled = self._native.push_pull(entries, _listed(names), weight, dict(settings or {}), id)
        return Outcome(*outcome), [Pulled(*one) for one in pulled]

    def pull(self, names: Iterable[str]) -> list[Pulled]:
        return [Pulled(*one) for one in self._native.pull(_listed(names))]

    def pull_rows(self, table: str, keys: ArrayLike) -> Pulled:
        """A matrix with a row for each key."""
        return Pulled(*self._native.pull_rows([(table, as_keys(keys))])[0])

    def pull_tables(self, keys: Mapping[str, ArrayLike]) -> list[Pulled]:
        """`pull_rows` for several tables, in one message to each shard."""
        return [Pulled(*one) for one in self._native.pull_rows(as_requests(keys))]

    def keys(self, table: str) -> Array:
        """Those that have rows, rising."""
        return self._native.keys(table)

    def load_rows(self, table: str, keys: ArrayLike, values: Array) -> None:
        """Gives the keys these rows, with new optimizer state. It is a push with no weight."""
        self._native.load_rows(table, as_keys(keys), values)

    def remove_rows(self, table: str, keys: ArrayLike) -> None:
        """It is a push with no weight."""
        self._native.remove_rows(table, as_keys(keys))

    def refresh(self) -> int:
        """Turns a read-only service to its folder's newest checkpoint, and gives the step that it serves."""
        return self._native.refresh()

    def allocate(self, shape: int | Iterable[int], dtype: DTypeLike = "float32") -> Array:
        """Zeros that shards on this host read in place, which saves a large push its copy."""
        return self._native.allocate(*as_spec(shape, dtype))

    @property
    def last_push(self) -> int:
        """The `id` under which to retry the newest push."""
        return self._native.last_push()

    def save(self, state: bytes = b"") -> Path:
        """For the client that initialised with `checkpoints`. Gives the new checkpoint's folder."""
        return Path(os.fsdecode(self._native.save(state)))

    def origin(self) -> StartingPoint:
        """Where the service has started, or has gone back to."""
        return StartingPoint(*self._native.origin())

    def leave(self) -> None:
        """This trainer pushes no more, and nobody waits for it. It may still pull."""
        self._native.leave()

    def close(self) -> None:
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listed(names: Iterable[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
