"""Collectives."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, Self, overload

from numpy.typing import DTypeLike

from . import _native
from ._arrays import Array, as_spec
from ._error import Error
from ._node import Node

Op = Literal["sum", "average", "product", "min", "max", "and", "or", "xor"]


class Parts(NamedTuple):
    """One part from each rank, in a row. Rank r's is `values[offsets[r]:offsets[r + 1]]`."""

    values: Array
    offsets: list[int]


class Work:
    """A call that is under way. It keeps its arrays until it has ended; until then, leave them alone."""

    def __init__(self, native: _native.Call) -> None:
        self._native = native

    def done(self) -> bool:
        return self._native.wait(0)

    def wait(self, timeout: float | None = None) -> Parts | int | None:
        """Returns or raises what the blocking call would. After `timeout` seconds the call goes on."""
        if not self._native.wait(timeout):
            raise Error(f"the call has not ended within {timeout} s", "timed_out")
        given = self._native.result()
        return Parts(*given) if isinstance(given, tuple) else given


class Group:
    """Nodes that exchange arrays. All of them make the same calls in the same order.

    Only the type and the number of an array's elements matter, in C order. One with a part for each rank
    has equal parts. Results are written in place. With `async_op` a call returns a `Work` at once.
    """

    def __init__(
        self, node: Node, ranks: Iterable[int] = (), *, name: str = "", timeout: float | None = None
    ) -> None:
        """Returns when all `ranks` of the job, by default all that it has, have asked for the group.

        `name` tells apart groups of the same ranks that form at the same time. `timeout` is how long a call
        may go without progress.
        """
        self._attach(node, _native.form_group(node._native, list(ranks), name, timeout, None))

    def _attach(self, node: Node, native: _native.Group) -> None:
        self._node = node
        self._native = native
        rank, members, generation = native.place()
        self.rank = rank
        self.size = len(members)
        self.members = members
        """The job's rank for each rank of the group."""
        self.generation = generation
        """0, and one more after each `shrink`."""
        node._adopt(self)

    def _call(
        self,
        kind: str,
        async_op: bool,
        input: Array = None,
        output: Array = None,
        *,
        op: Op = "sum",
        peer: int = 0,
        tag: int = 0,
    ) -> Work | None:
        made = self._native.call(kind, input, output, op, peer, tag, (), bool(async_op))
        return Work(made) if async_op else None

    def _call_for_parts(
        self, kind: str, async_op: bool, input: Array, lengths: Iterable[int], room: Array = None
    ) -> Parts | Work:
        made = self._native.call(kind, input, room, "sum", 0, 0, list(lengths), bool(async_op))
        return Work(made) if async_op else Parts(*made)

    def barrier(self, *, async_op: bool = False) -> Work | None:
        return self._call("barrier", async_op)

    def allreduce(self, values: Array, op: Op = "sum", *, async_op: bool = False) -> Work | None:
        return self._call("allreduce", async_op, values, op=op)

    def reduce(self, values: Array, root: int, op: Op = "sum", *, async_op: bool = False) -> Work | None:
        """Only the root's values change."""
        return self._call("reduce", async_op, values, op=op, peer=root)

    def reduce_scatter(
        self, input: Array, output: Array, op: Op = "sum", *, async_op: bool = False
    ) -> Work | None:
        """Rank r gets the reduction of everyone's part r."""
        return self._call("reduce_scatter", async_op, input, output, op=op)

    def broadcast(self, values: Array, root: int, *, async_op: bool = False) -> Work | None:
        return self._call("broadcast", async_op, values, peer=root)

    def scatter(
        self, input: Array | None, output: Array, root: int, *, async_op: bool = False
    ) -> Work | None:
        """Only the root needs an `input`."""
        return self._call("scatter", async_op, input, output, peer=root)

    def gather(self, input: Array, output: Array | None, root: int, *, async_op: bool = False) -> Work | None:
        """Only the root needs an `output`."""
        return self._call("gather", async_op, input, output, peer=root)

    def allgather(self, input: Array, output: Array | None = None, *, async_op: bool = False) -> Work | None:
        """Without an `output` it works in place: each rank has filled its own part of `input`."""
        return self._call("allgather", async_op, input, output)

    @overload
    def allgatherv(self, input: Array, *, async_op: Literal[False] = False) -> Parts: ...
    @overload
    def allgatherv(self, input: Array, *, async_op: Literal[True]) -> Work: ...
    def allgatherv(self, input: Array, *, async_op: bool = False) -> Parts | Work:
        """Gives everyone's inputs, of any lengths."""
        return self._call_for_parts("allgatherv", async_op, input, ())

    def all_to_all(self, input: Array, output: Array, *, async_op: bool = False) -> Work | None:
        """Part r of `input` goes to rank r, and part r of `output` comes from it."""
        return self._call("all_to_all", async_op, input, output)

    @overload
    def all_to_allv(
        self, input: Array, lengths: Iterable[int], *, room: Array = None, async_op: Literal[False] = False
    ) -> Parts: ...
    @overload
    def all_to_allv(
        self, input: Array, lengths: Iterable[int], *, room: Array = None, async_op: Literal[True]
    ) -> Work: ...
    def all_to_allv(
        self, input: Array, lengths: Iterable[int], *, room: Array = None, async_op: bool = False
    ) -> Parts | Work:
        """The next `lengths[r]` elements go to rank r. Gives what has come.

        That lies in `room`, which saves an allocation, if it fills it exactly, `room` is contiguous and
        apart from `input`, and neither is on a GPU.
        """
        return self._call_for_parts("all_to_allv", async_op, input, lengths, room)

    def send(self, values: Array, receiver: int, *, tag: int = 0, async_op: bool = False) -> Work | None:
        """Waits for its `receive`. Those from one rank to another with the same tag match in order."""
        return self._call("send", async_op, values, peer=receiver, tag=tag)

    def receive(self, values: Array, sender: int, *, tag: int = 0, async_op: bool = False) -> Work | None:
        return self._call("receive", async_op, values, peer=sender, tag=tag)

    @overload
    def receive_any(self, values: Array, *, tag: int = 0, async_op: Literal[False] = False) -> int: ...
    @overload
    def receive_any(self, values: Array, *, tag: int = 0, async_op: Literal[True]) -> Work: ...
    def receive_any(self, values: Array, *, tag: int = 0, async_op: bool = False) -> int | Work:
        """Takes a send with that tag which no other receive waits for, and gives its sender."""
        made = self._native.call("receive_any", values, None, "sum", 0, tag, (), bool(async_op))
        return Work(made) if async_op else int(made)

    def allocate(self, shape: int | Iterable[int], dtype: DTypeLike = "float32") -> Array:
        """Zeros that ranks on this host use in place, which saves a copy. Each takes a file descriptor."""
        return self._native.allocate(*as_spec(shape, dtype))

    def shrink(self) -> Self:
        """After a loss: a new group of the members that call this. This rank leaves the old one."""
        smaller = object.__new__(type(self))
        smaller._attach(self._node, self._native.shrink())
        return smaller

    def close(self) -> None:
        """Leaves the group, once the calls under way have ended."""
        self._native.close()
