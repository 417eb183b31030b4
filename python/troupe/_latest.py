"""One writer, many readers, and only the newest value matters: weights for rollout workers, say."""

from functools import partial
from typing import Any

from . import _native
from ._error import Error
from ._future import Future, Payload, read_value
from ._messages import Message, decode, encode
from ._node import Node
from ._values import pack_value

PICKLE = "Python value"

open_publishers: set["Publisher"] = set()
"""A value stays published though the program has dropped its publisher."""


class Publisher:
    """It has its name in the job until it is closed, or its node or actor is."""

    def __init__(self, node: Node, name: str) -> None:
        self._native = _native.start_publishing(node._native, name)
        node._adopt(self)
        open_publishers.add(self)

    def publish(self, value: object) -> None:
        """Replaces the value with a copy of this one, and waits for no reader. C++ can read a `Message`."""
        self._native.publish(*(encode(value) if isinstance(value, Message) else (PICKLE, *pack_value(value))))

    def close(self) -> None:
        open_publishers.discard(self)
        self._native.close()


class Subscriber:
    """With a Protobuf class as `body`, its values are `Message`s of that class."""

    def __init__(self, node: Node, name: str, *, body: type | None = None) -> None:
        self._node = node
        self._name = name
        self._body = body
        self._native = _native.start_reading(node._native, name)
        self._next: Future[Any] | None = None
        node._adopt(self)

    def next(self) -> Future[Any]:
        """The newest value, as soon as there is one that this subscriber has not had.

        It gives the same future until that has been read, so asking whether it is `done` loses nothing.
        """
        if self._next is None or self._next._is_taken:
            self._next = Future(
                self._node, self._native.next(), partial(read, self._body), f"a new value of {self._name!r}"
            )
        return self._next

    def close(self) -> None:
        self._native.close()


def read(body: type | None, node: Node, payloads: list[Payload]) -> Any:
    if body is not None:
        return decode(body, payloads[0])
    if payloads[0][0] != PICKLE:
        raise Error(f"the published value is a {payloads[0][0]}; give the subscriber its class as `body`")
    return read_value(node, payloads)
