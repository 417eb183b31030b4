"""A value in a message: a pickle, and the bytes of its arrays beside it."""

import io
import pickle
import threading
from typing import TYPE_CHECKING, Any, TypeAlias

from ._arrays import Array

if TYPE_CHECKING:
    from ._node import Node

Packed: TypeAlias = tuple[bytes, list[Array]]

PLAIN = frozenset({type(None), bool, int, float, str, bytes})
"""Types that need nothing but `pickle`, which is several times quicker to start than cloudpickle."""

LONG_PICKLE = 64 << 10
"""A longer one travels as the last array, since arrays have no limit."""


class Arrival(threading.local):
    """What the value that this thread is unpickling refers to."""

    node: "Node"
    arrays: list[Array]


arrival = Arrival()


def pack(value: object, is_plain: bool) -> Packed:
    arrays: list[Array] = []
    if is_plain:
        data = pickle.dumps(value, 5)
    else:
        from ._pickler import Pickler

        file = io.BytesIO()
        Pickler(file, arrays).dump(value)
        data = file.getvalue()
    return (data, arrays) if len(data) < LONG_PICKLE else (b"", [*arrays, data])


def pack_value(value: object) -> Packed:
    return pack(value, type(value) in PLAIN)


def pack_arguments(arguments: tuple[object, ...], keywords: dict[str, object]) -> Packed:
    return pack((arguments, keywords), not keywords and PLAIN.issuperset(map(type, arguments)))


def unpack(node: "Node", data: bytes, arrays: list[Array]) -> Any:
    context = arrival.__dict__
    outer = context.copy()  # Unpickling may run code that calls an actor.
    context["node"], context["arrays"] = node, arrays
    try:
        return pickle.loads(data or arrays[-1])
    finally:
        context.clear()
        context.update(outer)
