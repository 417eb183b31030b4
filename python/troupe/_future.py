"""The outcome of a call."""

import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeAlias, TypeVar

from . import _native
from ._arrays import Array
from ._error import Error
from ._values import unpack

if TYPE_CHECKING:
    from ._node import Node

T_co = TypeVar("T_co", covariant=True)

Payload: TypeAlias = tuple[str, bytes, list[Array], bytes]
"""A message's Protobuf type if it has one, its data, its arrays, and the traceback if it is an exception."""


class RemoteTraceback(Exception):
    """The cause of an exception that an actor has raised. Its text says where."""

    __module__ = "troupe"


class Future(Generic[T_co]):
    """The outcome of a call that is under way. `get` it, or `await` it, any number of times."""

    __slots__ = ("_failure", "_is_taken", "_lock", "_native", "_node", "_read", "_value", "_what")
    _value: T_co

    def __init__(
        self,
        node: "Node",
        native: _native.Future,
        read: "Callable[[Node, list[Payload]], T_co]",
        what: object,
    ) -> None:
        """`str(what)` says what is awaited."""
        self._what = what
        self._node = node
        self._native = native
        self._read = read
        self._lock = threading.Lock()
        self._is_taken = False
        self._failure: Exception | None = None

    def done(self) -> bool:
        return self._is_taken or self._native.wait(0)

    def get(self, timeout: float | None = None) -> T_co:
        """Returns the value or raises the exception. After `timeout` seconds the call goes on."""
        if not self._is_taken:
            if not self._native.wait(timeout):
                raise Error(f"{self._what} has not come within {timeout} s", "timed_out")
            with self._lock:
                if not self._is_taken:
                    self._take()
        if self._failure is not None:
            raise self._failure
        return self._value

    def _take(self) -> None:
        try:
            self._value = self._read(self._node, self._native.take())
        except Exception as failure:
            self._failure = failure
        except BaseException:
            self._failure = Error("reading the call's outcome was interrupted", "cancelled")
            raise
        finally:
            self._is_taken = True

    def __await__(self) -> Generator[Any, None, T_co]:
        if (
            not self._is_taken
        ):  # Even if it is done, so that a loop of calls that fail at once lets others in.
            from ._loop import when_done

            yield from when_done(self._node, self._native).__await__()
        return self.get()

    def __bool__(self) -> NoReturn:
        raise TypeError("a future is neither true nor false; ask what its `get` or `await` gives")

    def __repr__(self) -> str:
        return f"<troupe.Future of {self._what}>"

    def __reduce__(self) -> NoReturn:
        raise Error("a future cannot travel; send what its `get` or `await` gives")


def read_nothing(_node: "Node", _payloads: list[Payload]) -> None:
    pass


def read_value(node: "Node", payloads: list[Payload]) -> Any:
    _, data, arrays, raised = payloads[0]
    if not raised:
        return unpack(node, data, arrays)
    where = raised.decode(errors="replace")
    try:
        failure = unpack(node, data, arrays)
    except Exception:  # This process may lack its class.
        failure = Error(where.splitlines()[-1], "exception")
    raise failure from RemoteTraceback(where)


def read_values(node: "Node", payloads: list[Payload]) -> list[Any]:
    return [read_value(node, [payload]) for payload in payloads]
