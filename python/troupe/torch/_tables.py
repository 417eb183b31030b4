"""A run's tables: their rows come ahead of each slice, and their gradients go with it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._arrays import Array
from .._error import Error
from .._slices import Slice
from .._training import Training
from ._embeddings import TableModule
from ._lookups import Forecast, Lookups, Requests, as_ids


@dataclass
class _Ahead:
    part: Slice
    batch: Any
    forecast: Forecast
    has_rows: bool = False


class Tables:
    def __init__(self, names: Mapping[TableModule, str], run: Training) -> None:
        self._native = run._native
        self._lookups = Lookups(names, self._fetch, self._list_keys)
        self._ahead: _Ahead | None = None
        self._edits: list[tuple[str, Array, Array | None]] = []
        self._lookups.attach()
        self._finished: Training | None = None

    def note_training(self) -> None:
        for module in self._lookups.names:
            module._was_trained = True

    def outlive_loop(self, run: Training) -> None:
        """The model keeps the run open from now on, since its rows are there."""
        self._finished = run

    def detach(self) -> None:
        self._lookups.detach()

    def _await_ahead(self) -> None:
        """A run takes one call at a time."""
        if self._ahead and not self._ahead.has_rows:
            self._ahead.has_rows = True
            self._ahead.forecast.take_rows(self._native.await_rows())

    def _fetch(self, requests: Requests) -> list[Array]:
        self._await_ahead()
        self._native.ask_for_rows(requests)
        return self._native.await_rows()

    def _list_keys(self, table: str) -> Array:
        self._await_ahead()
        return self._native.keys(table)

    def fetch_for(self, batch: Any) -> None:
        self._lookups.use(self._lookups.fill(self._lookups.foresee(batch)))

    def forget_rows(self) -> None:
        """They are about to change."""
        self._lookups.use(Forecast())

    def open_slice(self, part: Slice, following: Slice | None, read: Callable[[Slice], Any]) -> Any:
        """Gives its batch, and asks for the rows of the `following` slice, which is of the same step."""
        self._await_ahead()
        ahead, self._ahead = self._ahead, None
        self._edits = []
        self._lookups.gradients = []
        if ahead and ahead.part is part:
            batch = ahead.batch
            self._lookups.use(ahead.forecast)
        else:
            self.fetch_for(batch := read(part))
        if following:
            forecast = self._lookups.foresee(later := read(following))
            self._native.ask_for_rows(self._lookups.requests(forecast))
            self._ahead = _Ahead(following, later, forecast)
        return batch

    @contextlib.contextmanager
    def collecting(self, factor: float) -> Iterator[None]:
        """Around a backward pass."""
        self._lookups.gradients, self._lookups.factor = [], factor
        try:
            yield
        finally:
            self._lookups.factor = None

    def are_finite(self) -> bool:
        return all(rows.are_finite() for _, rows in self._lookups.gradients)

    def edit(self, module: TableModule, ids: Tensor, values: Tensor | None) -> None:
        if module not in self._lookups.names:
            raise Error(f"this {type(module).__name__} is not one of the run's tables")
        rows = None if values is None else values.detach().to("cpu", torch.float32).numpy().copy()
        self._edits.append((self._lookups.names[module], as_ids(ids).flatten(), rows))

    def close_slice(self, part: Slice) -> None:
        """Before it is reported."""
        native, position = part._run(), part._position
        native.take_rows(position, self._lookups.gradients)
        for table, keys, rows in self._edits:
            if rows is None:
                native.remove_rows(position, table, keys)
            else:
                native.load_rows(position, table, keys, rows)
        self._lookups.gradients = []
        self.forget_rows()
