"""Handles, whose attributes are an actor's methods."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _native
from ._future import Future, read_value, read_values
from ._values import arrival, pack_arguments

if TYPE_CHECKING:
    from ._node import Node

A_co = TypeVar("A_co", covariant=True)

CONSTRUCTED = ""
"""The call that is answered once the actor's constructor has returned."""


@dataclass
class Answer:
    """Names a call, once an error needs that."""

    actor: _native.Handle
    method: str

    def __str__(self) -> str:
        return f"the answer of {self.actor.label()} to {self.method}"


class Handle(Generic[A_co]):
    """An actor, wherever it is. `handle.method(...)` starts a call, and gives its `Future`."""

    def __init__(self, node: "Node", address: bytes) -> None:
        self._node = node
        self._address = address
        self._native = _native.handle_at(node._native, address)

    def __getattr__(self, method: str) -> Callable[..., Future[Any]]:
        check_is_public(method)
        node, native, answer = self._node, self._native, Answer(self._native, method)

        def call(*arguments: object, **keywords: object) -> Future[Any]:
            started = _native.call(native, method, *pack_arguments(arguments, keywords))
            return Future(node, started, read_value, answer)

        call.__qualname__ = f"{method} of an actor, whose handle has only methods"
        self.__dict__[method] = call
        return call

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            raise AttributeError(f"a handle cannot set {name!r}; give the actor a method that does")
        super().__setattr__(name, value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._address == other._address

    def __hash__(self) -> int:
        return zlib.crc32(
            self._address
        )  # The same in every process, so that a seed replays the order of a set.

    def __repr__(self) -> str:
        return f"<troupe.Handle of {self._native.label()}>"

    def __reduce__(self) -> tuple[object, ...]:
        return arrived_handle, (self._address,)

    def __copy__(self) -> "Handle[A_co]":
        return self

    def __deepcopy__(self, _memo: object) -> "Handle[A_co]":
        return self


class ActorGroup(Generic[A_co]):
    """A sequence of handles. `group.method(...)` calls all, and gives one `Future` of their values in order.

    That future fails as soon as one call does.
    """

    def __init__(self, node: "Node", members: list[Handle[A_co]]) -> None:
        self._node = node
        self._members = members

    def __getattr__(self, method: str) -> Callable[..., Future[list[Any]]]:
        check_is_public(method)
        return lambda *arguments, **keywords: self._call(method, arguments, keywords)

    def _call(
        self, method: str, arguments: tuple[object, ...], keywords: dict[str, object]
    ) -> Future[list[Any]]:
        natives = [member._native for member in self._members]
        started = _native.call_all(self._node._native, natives, method, *pack_arguments(arguments, keywords))
        return Future(self._node, started, read_values, f"the answer of a group to {method or 'its start'}")

    def __len__(self) -> int:
        return len(self._members)

    def __getitem__(self, index: int) -> Handle[A_co]:
        return self._members[index]

    def __iter__(self) -> Iterator[Handle[A_co]]:
        return iter(self._members)

    def __repr__(self) -> str:
        return f"<troupe.ActorGroup of {self._members}>"

    def __reduce__(self) -> tuple[object, ...]:
        return arrived_group, (self._members,)


def check_is_public(method: str) -> None:
    if method.startswith("_"):
        raise AttributeError(f"a handle calls only public methods, and not {method!r}")


def arrived_handle(address: bytes) -> Handle[Any]:
    if not hasattr(arrival, "node"):
        raise TypeError("a handle can be unpickled only as a part of a message")
    return Handle(arrival.node, address)


def arrived_group(members: list[Handle[Any]]) -> ActorGroup[Any]:
    return ActorGroup(members[0]._node, members)
