"""Embeddings with a `max_norm`, which shrink the rows that a forward pass looks up.

Each slice's writes are taken back. After the slices, every trainer shrinks the rows of all of them, as one
pass over the whole batch would have.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ._notes import Notes


def renorming(root: nn.Module) -> list[nn.Embedding | nn.EmbeddingBag]:
    return [
        module
        for module in root.modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
    ]


class RenormedRows:
    def __init__(self, roots: Iterable[nn.Module]) -> None:
        found = dict.fromkeys(module for root in roots for module in renorming(root))
        self.modules = {str(number): module for number, module in enumerate(found)}

    @contextlib.contextmanager
    def taken_back(self, notes: Notes) -> Iterator[None]:
        seen: list[tuple[str, Tensor, Tensor]] = []

        def keep_rows(key: str, module: Any, given: tuple[Any, ...], named: dict[str, Any]) -> None:
            rows = (given[0] if given else named["input"]).unique()
            seen.append((key, rows, module.weight.detach()[rows]))

        with contextlib.ExitStack() as hooks:
            for key, module in self.modules.items():
                hook = functools.partial(keep_rows, key)
                hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield
        if self.modules:
            notes["rows"] = {}
        for key, rows, values in reversed(seen):
            self.modules[key].weight.detach()[rows] = values
            notes["rows"].setdefault(key, []).extend(rows.tolist())

    def shrink(self, of_slices: Iterable[Notes]) -> None:
        looked_up = [notes.get("rows", {}) for notes in of_slices] if self.modules else []
        for key, module in self.modules.items():
            if rows := sorted({row for by_module in looked_up for row in by_module.get(key, ())}):
                weight = module.weight.detach()
                torch.embedding_renorm_(
                    weight, torch.tensor(rows, device=weight.device), module.max_norm or 0, module.norm_type
                )
