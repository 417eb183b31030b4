"""Runs that take steps in turn. Each saves by itself, so their newest checkpoints may not belong together."""

import itertools
import os
import threading
import weakref
from pathlib import Path

from .._error import Error
from ._stored_run import StoredRun

Peers = dict[str, int]
"""By the name of another run's folder: the step that it must resume from."""

_turns = itertools.count()
_places: "weakref.WeakSet[Place]" = weakref.WeakSet()


class Place:
    """How far one run is."""

    def __init__(self, folder: str | os.PathLike[str], stored: StoredRun) -> None:
        self._name = Path(folder).name
        self._stored_step = stored.step
        self._thread = threading.get_ident()
        self._turn: int | None = None
        self.opened = self.ended = 0
        """The steps before the one that is open, and those whose batches have ended."""
        if folder:
            _places.add(self)

    def start(self) -> None:
        self._turn = next(_turns)

    def end(self) -> None:
        _places.discard(self)

    def _others(self) -> list["Place"]:
        return [one for one in list(_places) if one._name != self._name and one._thread == self._thread]

    def describe_peers(self) -> Peers:
        """One whose turn comes earlier may have gone through its step already."""
        return {
            one._name: one.ended if one._turn > (self._turn or 0) else one.opened
            for one in self._others()
            if one._turn is not None
        }

    def check_peers(self, stored: Peers, steps: int) -> None:
        """With what a state of that many steps has said of them."""
        for one in self._others() if steps == self._stored_step else ():
            if stored.get(one._name, one._stored_step) != one._stored_step:
                raise Error(
                    f"the checkpoint of step {steps} in '{self._name}' belongs with step {stored[one._name]} "
                    f"of the run that takes turns with it, but '{one._name}' has step {one._stored_step}; "
                    "remove checkpoints from both until their newest belong together"
                )
