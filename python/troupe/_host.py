"""Runs one actor. python/native/python_actor.cpp calls it, on that actor's thread."""

import inspect
import traceback
from collections.abc import Awaitable, Callable
from types import CoroutineType
from typing import TYPE_CHECKING, Any, NoReturn

from . import _native
from ._actor import Actor, Place
from ._error import Error, number_of
from ._future import Payload
from ._group import Group
from ._handles import CONSTRUCTED
from ._messages import decode, encode, handlers_of
from ._node import Node
from ._values import pack_value, unpack

if TYPE_CHECKING:
    from ._loop import ActorLoop


class Host:
    def __init__(self, link: _native.ActorLink) -> None:
        self._link = link
        self.node = Node(link.node(), is_lent=True)
        position, ranks, self._group_name, self.address = link.place()
        self.place = Place(position, ranks)
        self._label = f"an actor on rank {self.node.rank}"
        self._actor: Any = None
        self._start_failure: Exception | None = None
        self._handlers: dict[str, tuple[type, str]] = {}
        self._loop: ActorLoop | None = None

    def start(self, value: Payload, is_supervised: bool) -> None:
        try:
            kind, arguments, keywords = unpack(self.node, value[1], value[2])
            self._label = f"{kind.__name__} on rank {self.node.rank}"
            self._handlers = handlers_of(kind)
            actor: Actor = kind.__new__(kind)
            actor.__dict__["_troupe_host"] = self
            self._actor = actor
            if has_async_methods(kind):
                self._own_loop().turn(lambda: kind.__init__(actor, *arguments, **keywords))
            else:
                kind.__init__(actor, *arguments, **keywords)
        except Exception as failure:
            self._start_failure = failure  # For whoever has spawned it.
            if is_supervised:
                self.quit(failure)

    def take(self, call: _native.OpenCall, method: str, request: Payload) -> None:
        if self._loop is None:
            self._handle(call, method, request)
        else:
            self._loop.turn(lambda: self._handle(call, method, request))

    def __reduce__(self) -> NoReturn:
        raise Error("an actor cannot travel; send its `handle`")

    def wake(self) -> None:
        self._own_loop().wake()

    def end(self) -> None:
        try:
            if self._loop is not None:
                self._loop.close()
        finally:
            self._actor = self._start_failure = None
            self.node._close_dependants()

    def quit(self, failure: BaseException | None) -> None:
        self._link.quit(as_bytes(self._describe(failure)) if failure else b"")

    def form_group(self, timeout: float | None) -> Group:
        position, ranks = self.place
        group = object.__new__(Group)
        group._attach(
            self.node, _native.form_group(self.node._native, ranks, self._group_name, timeout, position)
        )
        return group

    def _own_loop(self) -> "ActorLoop":
        if self._loop is None:
            from ._loop import ActorLoop

            self._loop = ActorLoop(self._link, self.node, self.quit)  # type: ignore[abstract]
        return self._loop

    def _handle(self, call: _native.OpenCall, method: str, request: Payload) -> None:
        message_type, data, arrays, _ = request
        reply, fail = (self._reply_with_message, self._reject) if message_type else (self._reply, self._raise)
        try:
            if self._start_failure is not None:
                self._link.quit(b"")
                raise self._start_failure
            if message_type:
                outcome = self._handle_message(request)
            elif method == CONSTRUCTED:
                outcome = None
            else:
                arguments, keywords = unpack(self.node, data, arrays)
                outcome = getattr(self._actor, method)(*arguments, **keywords)
            if type(outcome) is CoroutineType:
                self._own_loop().start(answer_later(call, outcome, reply, fail))
            else:
                reply(call, outcome)
        except Exception as failure:
            fail(call, failure)

    def _handle_message(self, request: Payload) -> object:
        if request[0] not in self._handlers:
            raise Error(f"{self._label} does not take {request[0]}")
        kind, method = self._handlers[request[0]]
        return getattr(self._actor, method)(decode(kind, request))

    def _reply(self, call: _native.OpenCall, value: object) -> None:
        call.reply(*pack_value(value), b"")

    def _raise(self, call: _native.OpenCall, failure: Exception) -> None:
        try:
            packed = pack_value(failure)
        except Exception:
            packed = pack_value(Error(f"{type(failure).__name__}: {failure}", "exception"))
        call.reply(*packed, as_bytes(f"in {self._label}\n{self._describe(failure)}"))

    def _reply_with_message(self, call: _native.OpenCall, message: object) -> None:
        call.reply_with_message(*(("", b"", []) if message is None else encode(message)))

    def _reject(self, call: _native.OpenCall, failure: Exception) -> None:
        if isinstance(failure, Error):
            call.fail(as_bytes(str(failure)), number_of(failure.code))
        else:
            call.fail(as_bytes(f"{self._label}: {self._describe(failure)}"), number_of("exception"))

    @staticmethod
    def _describe(failure: BaseException) -> str:
        """Its traceback, from the actor's own code on."""
        frames = failure.__traceback__
        while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "troupe._loop"):
            frames = frames.tb_next
        return "".join(traceback.format_exception(type(failure), failure, frames)).rstrip()


async def answer_later(
    call: _native.OpenCall,
    outcome: Awaitable[object],
    reply: Callable[[_native.OpenCall, object], None],
    fail: Callable[[_native.OpenCall, Exception], None],
) -> None:
    try:
        reply(call, await outcome)
    except Exception as failure:
        fail(call, failure)
    finally:
        call.close()  # If the task was cancelled, that fails the call.


def has_async_methods(kind: type) -> bool:
    return any(inspect.iscoroutinefunction(member) for base in kind.__mro__ for member in vars(base).values())


def as_bytes(text: str) -> bytes:
    return text.encode(errors="backslashreplace")
