"""PyTorch's deterministic algorithms, for as long as a trainer runs."""

import contextlib
import importlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.deterministic

_NO_ALGORITHM = re.compile(r"(\S.*?) does not have a deterministic implementation")


@contextlib.contextmanager
def _setting(owner: Any, name: str, value: bool) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextlib.contextmanager
def _algorithms_with_warnings() -> Iterator[None]:
    were_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    compiler = importlib.import_module("torch._inductor.config")  # It takes a second, so not at the top.
    with _setting(compiler, "deterministic", True):  # PyTorch overwrites it in both calls.
        torch.use_deterministic_algorithms(True, warn_only=True)
        try:
            yield
        finally:
            torch.use_deterministic_algorithms(were_on, warn_only=only_warned)


# The settings are the process's. The first trainer to start makes them, and the last to end undoes them.
_settings = contextlib.ExitStack()
_users: set["Determinism"] = set()


class Determinism:
    """PyTorch's own way to get warnings, `warn_only`, also leaves attention on its faster kernels, whose
    bits vary. So a slice runs in the strict mode until an operation turns out to have no algorithm."""

    def __init__(self, wanted: bool) -> None:
        self._wanted = wanted
        self._strict = False

    def turn_on(self) -> None:
        if not self._wanted:
            return
        _users.add(self)
        enter = _settings.enter_context
        enter(_setting(torch.backends.cudnn, "benchmark", False))  # It picks by the clock.
        # Only the strict mode keeps a forward pass off cuDNN's attention, whose backward pass varies.
        _settings.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
        if not torch.are_deterministic_algorithms_enabled():
            # That would cost a pass over every new tensor.
            enter(_setting(torch.utils.deterministic, "fill_uninitialized_memory", False))
            enter(_algorithms_with_warnings())
        self._strict = torch.is_deterministic_algorithms_warn_only_enabled()

    def restore(self) -> None:
        self._strict = False
        _users.discard(self)
        if not _users:
            _settings.close()

    def attempt(self, work: Callable[[], object]) -> bool:
        """False if `work` was cut short by an operation that has no deterministic algorithm. The next
        attempt will not be."""
        if not self._strict:
            work()
            return True
        try:
            # `use_deterministic_algorithms` would also set the compiler's option again, which is slow.
            torch._C._set_deterministic_algorithms(True, warn_only=False)
            work()
            return True
        except RuntimeError as failure:
            if not (found := _NO_ALGORITHM.search(str(failure))):
                raise
        finally:
            torch._C._set_deterministic_algorithms(True, warn_only=True)
        self._strict = False
        warnings.warn(
            f"PyTorch has no deterministic algorithm for {found[1]}, so the weights may differ from run to "
            "run; replace that operation, or give the run deterministic=False",
            stacklevel=1,
        )
        return False
