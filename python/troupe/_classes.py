"""Classes that travel by value, as those of `__main__` do.

Such a class comes with every message that has an instance. cloudpickle would build it again each time, which
is slow, and resets its attributes and its methods' globals under the actors that use them. So the process
that has defined a class counts its changes, and others take only a version that is new to them.
"""

import enum
import functools
import hashlib
import io
import marshal
import pickle
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any

import cloudpickle


@dataclass
class Record:
    version: int = 0
    digest: bytes = b""
    """Of its contents when it last left, in the process that has defined it. Empty in any other."""
    definition: bytes = b""
    """A pickle of that version, once one is known."""


records: weakref.WeakKeyDictionary[type, Record] = weakref.WeakKeyDictionary()
by_definition: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
loading = threading.RLock()


class SourcePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It keeps the names of source files, which tracebacks need, and the slots of classes."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            return marshal.loads, (marshal.dumps(value, 2),)
        reduced = super().reducer_override(value)
        if is_by_value(value, reduced) and vars(value).get("__slots__") and not issubclass(value, enum.Enum):
            reduced[1][3]["__slots__"] = value.__slots__  # Else its copy's instances have another state.
        return reduced


class DefinitionPickler(SourcePickler):
    """It gives a version to the class, and to each that this refers to."""

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if is_by_value(value, reduced):
            return *reduced[:5], functools.partial(fill_class, reduced[5], current_record(value).version)
        return reduced


def is_by_value(value: object, reduced: object) -> bool:
    return isinstance(value, type) and isinstance(reduced, tuple) and len(reduced) == 6


def dump(pickler: type[SourcePickler], kind: type) -> bytes:
    file = io.BytesIO()
    pickler(file, 5).dump(kind)
    return file.getvalue()


def current_record(kind: type) -> Record:
    record = records.setdefault(kind, Record())
    if record.digest or record.version == 0:
        digest = hashlib.sha256(dump(SourcePickler, kind)).digest()
        if digest != record.digest:
            record.digest = digest
            renew(record, record.version + 1)
    return record


def renew(record: Record, version: int) -> None:
    by_definition.pop(record.definition, None)
    record.version, record.definition = version, b""


def definition_of(kind: type) -> tuple[bytes, int]:
    record = current_record(kind)
    if not (definition := record.definition):
        record.definition = definition = dump(DefinitionPickler, kind)
        by_definition[definition] = kind
    return definition, record.version


def load_class(definition: bytes, version: int) -> type:
    if (known := by_definition.get(definition)) is not None:
        return known
    with loading:
        kind: type = pickle.loads(definition)
        record = records[kind]
        if not record.definition and record.version == version:
            record.definition = definition
            by_definition[definition] = kind
    return kind


def fill_class(fill: Callable[[type, object], object], version: int, kind: type, state: object) -> None:
    record = records.setdefault(kind, Record())
    if version > record.version:
        fill(kind, state)
        renew(record, version)
