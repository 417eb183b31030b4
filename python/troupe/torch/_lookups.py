"""Gets the rows for the calls of a model's table modules, all at once where it can foresee their ids."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._arrays import Array
from .._error import Error

if TYPE_CHECKING:
    from ._embeddings import TableModule

Requests = list[tuple[str, Array]]


def as_ids(ids: Tensor) -> Array:
    if ids.dtype != torch.int64 or not ids.is_cpu:
        if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
            raise Error(f"ids must be integers, not {ids.dtype}")
        ids = ids.to("cpu", torch.int64)
    return ids.numpy()


def _tensors_in(batch: Any) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors_in(part)


class _View(NamedTuple):
    """Where in a batch a module's ids were. A guess that is wrong for the next batch costs only time."""

    tensor: int
    layout: tuple[Any, ...] | None = None
    """None if they were all of it. Else its strides, and its shape without the samples."""
    samples: int | None = None
    """None if the ids have a row for each, however many there are."""
    offset: int = 0
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()

    @classmethod
    def find(cls, ids: Tensor, tensors: list[Tensor]) -> "_View | None":
        for number, whole in enumerate(tensors):
            if whole.layout != torch.strided or whole.dtype != ids.dtype or not whole.dim() or not ids.dim():
                continue
            offset = (ids.data_ptr() - whole.data_ptr()) // ids.itemsize
            if not whole.is_contiguous() or not 0 <= offset < whole.numel():
                continue
            if ids.is_contiguous() and ids.numel() == whole.numel():
                return cls(number)
            follows = (len(ids), ids.stride(0)) == (len(whole), whole.stride(0))
            layout = (whole.stride(), whole.shape[1:])
            return cls(
                number, layout, None if follows else len(whole), offset, tuple(ids.shape), ids.stride()
            )
        return None

    def of(self, tensors: list[Tensor]) -> Tensor | None:
        whole = tensors[self.tensor] if self.tensor < len(tensors) else None
        if whole is None or whole.is_floating_point():
            return None
        if self.layout is None:
            return whole
        if (whole.stride(), whole.shape[1:]) != self.layout or self.samples not in (None, whole.shape[0]):
            return None
        shape = self.shape if self.samples else (whole.shape[0], *self.shape[1:])
        return whole.as_strided(shape, self.strides, int(whole.storage_offset()) + self.offset)


@dataclass
class Forecast:
    """The lookups that a batch will probably need."""

    tensors: list[Tensor] = field(default_factory=list)
    lookups: dict["TableModule", list[tuple[_native.Lookup, _View | None]]] = field(default_factory=dict)

    def take_rows(self, rows: list[Array]) -> None:
        lookups = (lookup for own in self.lookups.values() for lookup, _ in own)
        for lookup, own in zip(lookups, rows, strict=True):
            lookup.take_rows(own)


class Lookups:
    """It serves the modules from `attach` to `detach`."""

    def __init__(
        self,
        names: Mapping["TableModule", str],
        fetch: Callable[[Requests], list[Array]],
        list_keys: Callable[[str], Array],
    ) -> None:
        self.names = names
        self._fetch = fetch
        self._list_keys = list_keys
        self._views: dict[tuple[TableModule, _View], None] = {}
        self._ready = Forecast()
        self.factor: float | None = None
        """While it is set, gradients are multiplied by it and added to `gradients`."""
        self.gradients: list[tuple[str, _native.RowGradients]] = []

    def attach(self) -> None:
        for module in self.names:
            module._lookups = self

    def detach(self) -> None:
        for module in self.names:
            if module._lookups is self:
                module._lookups = None

    def foresee(self, batch: Any) -> Forecast:
        made = Forecast(list(_tensors_in(batch)))
        for module, view in list(self._views):
            if (ids := view.of(made.tensors)) is None:
                del self._views[module, view]
            else:
                made.lookups.setdefault(module, []).append(
                    (_native.Lookup(as_ids(ids), module.padding_idx), view)
                )
        return made

    def requests(self, forecast: Forecast) -> Requests:
        return [
            (self.names[module], one.keys()) for module, own in forecast.lookups.items() for one, _ in own
        ]

    def fill(self, forecast: Forecast) -> Forecast:
        if forecast.lookups:
            forecast.take_rows(self._fetch(self.requests(forecast)))
        return forecast

    def use(self, forecast: Forecast) -> None:
        """Its rows serve the next calls. The guesses that the last batch had no use for are given up."""
        for module, unused in self._ready.lookups.items():
            for _, view in unused:
                if view is not None:
                    self._views.pop((module, view), None)
        self._ready = forecast

    def prefetch(self, ids: Mapping["TableModule", Tensor]) -> None:
        wanted = Forecast(
            [], {one: [(_native.Lookup(as_ids(own), one.padding_idx), None)] for one, own in ids.items()}
        )
        for module, own in self.fill(wanted).lookups.items():
            foreseen = [entry for entry in self._ready.lookups.get(module, ()) if entry[1] is not None]
            self._ready.lookups[module] = own + foreseen

    def look_up(self, module: "TableModule", ids: Tensor) -> _native.Lookup:
        values = as_ids(ids)
        ready = self._ready.lookups.get(module, [])
        for position, (lookup, _) in enumerate(ready):
            if lookup.has(values):
                return ready.pop(position)[0]
        if view := _View.find(ids, self._ready.tensors):
            self._views[module, view] = None
        lookup = _native.Lookup(values, module.padding_idx)
        self.fill(Forecast([], {module: [(lookup, None)]}))
        return lookup

    def collect(self, module: "TableModule", bags: _native.Bags, gradient: Array) -> bool:
        """False if no gradients are being collected."""
        if self.factor is not None:
            self.gradients.append((self.names[module], bags.spread(gradient, self.factor)))
        return self.factor is not None

    def ids(self, module: "TableModule") -> Tensor:
        return torch.from_numpy(self._list_keys(self.names[module]).view("int64").copy()).sort().values
