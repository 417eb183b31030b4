"""Protobuf messages, which C++ actors take and give."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ._arrays import Array
from ._error import Error
from ._future import Payload

Body = TypeVar("Body")
Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass
class Message(Generic[Body]):
    """A Protobuf message, and any number of arrays beside it."""

    body: Body
    arrays: Sequence[Array] = ()


def takes(request: type) -> Callable[[Method], Method]:
    """Makes a method the handler of that Protobuf message. It gets a `Message`, and returns one or None."""
    name_of(request)

    def mark(method: Method) -> Method:
        method._troupe_takes = request  # type: ignore[attr-defined]
        return method

    return mark


def handlers_of(actor: type) -> dict[str, tuple[type, str]]:
    """The class and the method for each name of a message."""
    marked = (
        (getattr(member, "_troupe_takes", None), name)
        for base in reversed(actor.__mro__)
        for name, member in vars(base).items()
    )
    return {name_of(request): (request, name) for request, name in marked if isinstance(request, type)}


def name_of(kind: type) -> str:
    if not hasattr(kind, "DESCRIPTOR"):
        raise Error(f"{kind.__name__} is no Protobuf message")
    return str(kind.DESCRIPTOR.full_name)


def encode(message: Any) -> tuple[str, bytes, list[Array]]:
    """It takes a bare body too."""
    body, arrays = (message.body, message.arrays) if isinstance(message, Message) else (message, ())
    return name_of(type(body)), body.SerializeToString(deterministic=True), list(arrays)


def decode(kind: Any, payload: Payload) -> Message[Any]:
    name, data, arrays, _ = payload
    if name != name_of(kind):
        raise Error(f"expected a {name_of(kind)}, and got {f'a {name}' if name else 'no message'}")
    return Message(kind.FromString(data), arrays)
