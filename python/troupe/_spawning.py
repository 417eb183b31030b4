"""What a node does with actors."""

import inspect
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from . import _native
from ._actor import Actor
from ._error import Error
from ._future import Future, read_nothing
from ._handles import CONSTRUCTED, ActorGroup, Answer, Handle
from ._messages import Message, decode, encode, name_of
from ._native import Future as NativeFuture
from ._values import Packed, pack_value

if TYPE_CHECKING:
    from ._node import Node

A = TypeVar("A", bound=Actor)
Body = TypeVar("Body")


class Spawner:
    """A part of `Node`."""

    _native: _native.Node
    rank: int

    @property
    def members(self) -> list[int]:
        """The ranks that are in the job now."""
        return self._native.members()

    def spawn(self, kind: type[A], /, *arguments: Any, rank: int | None = None, **keywords: Any) -> Handle[A]:
        """Starts `kind(*arguments, **keywords)` on `rank`, by default this one, and raises what that does."""
        check_start(kind, arguments, keywords, rank=rank)
        return self._spawn(kind, arguments, keywords, [self.rank if rank is None else rank])[0]

    def spawn_group(
        self, kind: type[A], /, *arguments: Any, ranks: Iterable[int] | None = None, **keywords: Any
    ) -> ActorGroup[A]:
        """Starts one on each of `ranks`, by default all, or none. A rank that is listed twice gets two."""
        check_start(kind, arguments, keywords, ranks=ranks)
        return self._spawn(kind, arguments, keywords, self.members if ranks is None else list(ranks))

    def _spawn(
        self, kind: type[A], arguments: tuple[object, ...], keywords: dict[str, object], ranks: list[int]
    ) -> ActorGroup[A]:
        if not ranks:
            raise Error("'ranks' is empty")
        node = cast("Node", self)
        started = _native.spawn(self._native, ranks, *pack_start(kind, arguments, keywords))
        group: ActorGroup[A] = ActorGroup(
            node,
            Future(node, started, lambda _, got: [Handle[A](node, one[1]) for one in got], "a start").get(),
        )
        try:
            group._call(CONSTRUCTED, (), {}).get()
        except BaseException:
            for member in group:
                self.stop(member)
            raise
        return group

    def supervise(
        self,
        kind: type[A],
        /,
        *arguments: Any,
        name: str,
        ranks: Iterable[int] | None = None,
        max_restarts: int = 3,
        **keywords: Any,
    ) -> Handle[A]:
        """Starts an actor under `name`, on the first of `ranks` that is in the job, or else here.

        When it fails or its process is lost, it starts afresh from the same arguments. The handle follows it.
        """
        check_start(kind, arguments, keywords, name=name, ranks=ranks)
        _native.supervise(
            self._native,
            name,
            [] if ranks is None else list(ranks),
            max_restarts,
            *pack_start(kind, arguments, keywords),
        )
        handle = self.find(name, kind)
        for _ in range(max_restarts + 1):  # Each instance may fail one call.
            try:
                getattr(handle, CONSTRUCTED)().get()
                return handle
            except Error as failure:
                if failure.code in ("timed_out", "cancelled"):
                    raise
        self.await_end(handle).get()
        return handle

    @overload
    def find(self, name: str, *, rank: int | None = None) -> Handle[Any]: ...
    @overload
    def find(self, name: str, kind: type[A], *, rank: int | None = None) -> Handle[A]: ...
    def find(self, name: str, kind: type[A] | None = None, *, rank: int | None = None) -> Handle[Any]:
        """A handle, at once. Calls wait until the name is given. `kind` is for a type checker.

        With `rank` it finds a name that was given there with `on_node`.
        """
        return Handle(cast("Node", self), _native.find(self._native, name, rank))

    def give_name(self, actor: Handle[Any], name: str, *, on_node: bool = False) -> None:
        """Names an actor until it ends: in the job, or with `on_node` among those named by this rank."""
        self._when(_native.give_name(actor._native, name, on_node), f"the name {name!r}").get()

    def stop(self, actor: Handle[Any] | ActorGroup[Any]) -> Future[None]:
        """Ends an actor or a group, after the calls that this node has made."""
        members = actor if isinstance(actor, ActorGroup) else [actor]
        return self._when(
            _native.stop(self._native, [member._native for member in members]), "the end of an actor"
        )

    def await_end(self, actor: Handle[Any]) -> Future[None]:
        """Done when the actor has ended. It fails with the cause if the actor has failed."""
        return self._when(_native.await_end(actor._native), f"the end of {actor._native.label()}")

    @overload
    def call(self, actor: Handle[Any], request: object) -> Future[None]: ...
    @overload
    def call(self, actor: Handle[Any], request: object, reply: type[Body]) -> Future[Message[Body]]: ...
    def call(self, actor: Handle[Any], request: object, reply: type | None = None) -> Future[Any]:
        """Sends a Protobuf message or a `Message`, as a C++ actor takes it. `reply` is the answer's class."""
        if reply is not None:
            name_of(reply)
        name, body, arrays = encode(request)
        started = _native.call_with_message(actor._native, name, body, arrays)
        return Future(
            cast("Node", self),
            started,
            lambda _, got: decode(reply, got[0]) if reply else None,
            Answer(actor._native, name),
        )

    def address_of(self, actor: Handle[Any]) -> bytes:
        """The handle as a serialized `troupe.proto.ActorAddress`, for a field of a Protobuf message."""
        return actor._address

    def handle_at(self, address: bytes) -> Handle[Any]:
        return Handle(cast("Node", self), address)

    def _when(self, done: NativeFuture, what: str) -> Future[None]:
        return Future(cast("Node", self), done, read_nothing, what)


def pack_start(kind: type, arguments: tuple[object, ...], keywords: dict[str, object]) -> tuple[str, *Packed]:
    return kind.__name__, *pack_value((kind, arguments, keywords))


def check_start(
    kind: type, arguments: tuple[object, ...], keywords: dict[str, object], **taken: object
) -> None:
    """`taken` are the keywords that the spawner keeps for itself, or None where they were not given."""
    if isinstance(kind, Actor):
        raise Error(f"give the class {type(kind).__name__} and its arguments, and not an instance")
    if not isinstance(kind, type) or not issubclass(kind, Actor):
        raise Error(f"{kind!r} is not a subclass of troupe.Actor")
    if isinstance(taken.get("ranks"), int):
        raise Error(f"'ranks' is a list of ranks, such as [{taken['ranks']}]")
    parameters = list(inspect.signature(kind).parameters.values())
    by_position = [one for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD][: len(arguments)]
    by_name = {one.name for one in parameters} - {one.name for one in by_position}
    for name, value in taken.items():
        if value is not None and name in by_name:
            raise Error(f"'{name}' is Troupe's, and {kind.__name__} has one too; give that one by position")
    if (
        not any(one.kind is one.VAR_KEYWORD for one in parameters)
        and ({"rank", "ranks"} - by_name) & keywords.keys()
    ):
        raise Error("spawn takes 'rank', and spawn_group and supervise take 'ranks'")
