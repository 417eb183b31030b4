from typing import Literal, get_args

# In the order of troupe::errc.
Code = Literal[
    "invalid_argument",
    "not_found",
    "invalid_state",
    "out_of_memory",
    "lost_peer",
    "timed_out",
    "cancelled",
    "not_finite",
    "system",
    "exception",
]


class Error(RuntimeError):
    """Every failure of Troupe's. The text reads from the outermost activity to the first cause."""

    __module__ = "troupe"

    def __init__(self, text: str, code: Code = "invalid_argument") -> None:
        super().__init__(text)
        self.code = code


def from_native(text: bytes, code: int) -> Error:
    return Error(text.decode(errors="replace"), get_args(Code)[code - 1])


def number_of(code: Code) -> int:
    return get_args(Code).index(code) + 1


class Crashed(BaseException):
    """Unwinds the threads of a node that has crashed in a simulation. Let it pass."""

    __module__ = "troupe.testing"
