"""Devices, and their operators."""

from collections.abc import Iterable
from dataclasses import dataclass

from . import _native
from ._arrays import Array
from ._node import Node
from ._options import Argument


@dataclass(frozen=True)
class DeviceInfo:
    name: str
    type: str
    priority: int
    memory_bytes: int
    description: str
    kernels: list[str]
    """The operators that it can run."""


def devices(node: Node, *, everywhere: bool = False) -> list[DeviceInfo]:
    """This node's devices, or those of all members, best first."""
    return [DeviceInfo(*info) for info in _native.list_devices(node._native, everywhere)]


class Operator:
    """One use of an operator, checked against its schema: `Operator("add_two", X="a", Y="b", Out="z")`."""

    def __init__(self, type: str, /, **arguments: Argument) -> None:
        self._native = _native.describe(type, arguments)
        inputs, outputs, attributes = self._native.contents()
        self.type = type
        self.inputs = inputs
        self.outputs = outputs
        self.attributes = attributes

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operator) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        return (
            f"<Operator {self.type} inputs={self.inputs} outputs={self.outputs} attributes={self.attributes}>"
        )


class Device:
    """A private set of named variables on the best device that `name` matches, such as "gpu" or "/task:1"."""

    def __init__(self, node: Node, name: str = "") -> None:
        self._native = _native.open_device(node._native, name)
        self.info = DeviceInfo(*self._native.info())
        node._adopt(self)

    def write(self, name: str, values: Array) -> None:
        self._native.write(name, values)

    def read(self, name: str) -> Array:
        return self._native.read(name)

    def run(self, operators: Operator | Iterable[Operator], /, **arrays: Array) -> None:
        """Runs them in order. They read and write `arrays` as if those were variables."""
        listed = [operators] if isinstance(operators, Operator) else operators
        self._native.run([operator._native for operator in listed], arrays)

    def close(self) -> None:
        """Frees the variables."""
        self._native.close()
