"""The base class of actors."""

from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

from ._error import Error
from ._handles import Handle

if TYPE_CHECKING:
    from ._group import Group
    from ._host import Host
    from ._node import Node


class Place(NamedTuple):
    """An actor's place in the group that it was spawned with. `spawn` makes a group of one."""

    position: int
    ranks: list[int]
    """The job's rank for each member."""


class Actor:
    """Derive from it, and start an instance with `Node.spawn`.

    The constructor and the methods run one at a time on a thread of the actor's own, and may block. An
    `async` method lets other calls in wherever it awaits. An exception goes to the caller only.
    """

    _troupe_host: "Host"

    @cached_property
    def node(self) -> "Node":
        """The node that it lives on. What is made with it is closed when the actor ends."""
        return host_of(self).node

    @cached_property
    def handle(self) -> Handle[Self]:
        return Handle(host_of(self).node, host_of(self).address)

    @cached_property
    def place(self) -> Place:
        return host_of(self).place

    def siblings(self, *, timeout: float | None = None) -> "Group":
        """Forms a group for collectives with the actors that `spawn_group` has started with this one."""
        return host_of(self).form_group(timeout)

    def quit(self, failure: BaseException | None = None) -> None:
        """Ends the actor when its method returns. After a `failure`, a supervisor starts it again."""
        host_of(self).quit(failure)


def host_of(actor: Actor) -> "Host":
    if not hasattr(actor, "_troupe_host"):
        raise Error(
            f"this {type(actor).__name__} is not a running actor; start it with node.spawn", "invalid_state"
        )
    return actor._troupe_host
