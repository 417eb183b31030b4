"""A barrier that names the ranks which do not come. It goes through PyTorch's store, so a group that is stuck
in a collective can still make it. The errors have the words that programs look for in Gloo's."""

import time
from datetime import timedelta

import torch.distributed as dist

from .._error import Error

_POLL_SECONDS = 0.002


class MonitoredBarrier:
    def __init__(self, store: dist.Store, rank: int, size: int) -> None:
        self._store = dist.PrefixStore("troupe barrier", store)
        self._rank = rank
        self._size = size
        self._count = 0

    def _has(self, key: str, deadline: float) -> bool:
        """The store's own wait logs an error at its timeout."""
        while not self._store.check([key]):
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def pass_within(self, timeout: timedelta, *, names_all: bool) -> None:
        self._count += 1
        deadline = time.monotonic() + timeout.total_seconds()
        within = f"in {timeout / timedelta(milliseconds=1):g} ms"
        if self._rank > 0:
            self._store.set(f"{self._count} {self._rank} came", "")
            if not self._has(passed := f"{self._count} {self._rank} passed", deadline):
                raise Error(
                    f"Rank {self._rank} successfully reached monitoredBarrier, but received errors while "
                    f"waiting for send/recv from rank 0: it has not let the ranks pass {within}",
                    "timed_out",
                )
            self._store.delete_key(passed)
            return
        if not timeout and self._size > 1:
            raise Error(f"Rank 0 timed out in monitoredBarrier {within}", "timed_out")
        others = range(1, self._size)
        if late := [rank for rank in others if not self._has(f"{self._count} {rank} came", deadline)]:
            who = f"Ranks {', '.join(map(str, late))}" if names_all else f"Rank {late[0]}"
            raise Error(f"{who} failed to pass monitoredBarrier {within}", "timed_out")
        for rank in others:
            self._store.delete_key(f"{self._count} {rank} came")
            self._store.set(f"{self._count} {rank} passed", "")
