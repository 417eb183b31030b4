"""A trained model in a process that only reads it."""

import contextlib
import os
from collections.abc import Mapping

from torch import nn

from .. import _native
from .._arrays import Array
from .._error import Error
from .._node import Node
from .._parameters import ParameterClient
from ._embeddings import TableModule, tables_in
from ._lookups import Lookups, Requests
from ._stored_run import StoredRun
from ._warm_start import StoredWeights


class Served:
    """Gives a model the weights and the tables of a checkpoint, and puts it in eval mode. It takes no lock
    and writes nothing, so any number of processes can serve a run that is going on.

        served = troupe.torch.Served(node, model, "saved")
        scores = model(ids)
    """

    def __init__(
        self,
        node: Node,
        model: nn.Module,
        source: str | os.PathLike[str],
        *,
        tables: ParameterClient | None = None,
    ) -> None:
        """`source` is a run's folder, one checkpoint, or an export. The rows are loaded into this process,
        unless they are to come from a client of `tables`."""
        self._node = node
        self._model = model
        self._source = os.fspath(source)
        self._client = tables
        self._loaded: tuple[int, bytes] | None = None
        self.step = 0
        """That of the checkpoint which the model has, or 0 for an export."""
        self.refresh()
        model.eval()

    def refresh(self) -> int:
        """Turns to the folder's newest checkpoint, and gives its step. Call it between the model's calls."""
        while (newest := self._find_newest()) != self._loaded:
            try:
                self.step = self._load(newest[0])
                self._loaded = newest
                break
            except Error:
                if self._find_newest() == newest:  # Else the run may have removed that one meanwhile.
                    raise
        return self.step

    def _find_newest(self) -> tuple[int, bytes]:
        step = self._turn_service()
        return step, b"" if step else StoredRun(self._source).identity

    def _turn_service(self) -> int:
        """The step of the folder that the client's service has turned to, or 0 if it follows no folder."""
        if self._client is None or not StoredRun(self._source).exists:
            return 0
        try:
            return self._client.refresh()
        except Error as failure:
            if failure.code != "invalid_state":  # It is a run's, and not read-only.
                raise
            return 0

    def _load(self, step: int) -> int:
        """The newest for a `step` of 0. It changes the model only when all has been read."""
        place = os.path.join(self._source, f"step-{step:012}") if step else self._source
        names = tables_in(self._model)
        with contextlib.closing(_native.open_model(self._node._native, os.fsencode(place))) as stored:
            source = StoredWeights(stored)
            taken, lacking = source.match(self._model)
            weights = source.read_for(self._model, taken)
            widths = stored.widths()
            lacking += [
                f"there is no table '{name}' of width {module.embedding_dim}"
                for module, name in names.items()
                if widths.get(name) != module.embedding_dim
            ]
            if lacking:
                raise Error(f"{self._source} does not fit the model: {lacking[0]}")
            lookups = _from_client(names, self._client) if self._client else _in_memory(names, stored)
            self._model.load_state_dict(weights)
            lookups.attach()
            for module in names:
                module._was_trained = True
            return stored.step()


def _in_memory(names: Mapping[TableModule, str], stored: _native.StoredModel) -> Lookups:
    tables = {name: stored.table(name) for name in names.values()}

    def fetch(requests: Requests) -> list[Array]:
        return [tables[name].rows(keys) for name, keys in requests]

    return Lookups(names, fetch, lambda name: tables[name].keys())


def _from_client(names: Mapping[TableModule, str], client: ParameterClient) -> Lookups:
    return Lookups(
        names, lambda requests: [rows for rows, _ in client._native.pull_rows(requests)], client.keys
    )
