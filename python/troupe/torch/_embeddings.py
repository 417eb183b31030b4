"""Modules whose rows lie in Troupe's tables, by any 64-bit id."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from .. import _native
from .._error import Error
from .._options import Optimizer, Table
from ._generators import seed_for
from ._lookups import Lookups
from ._stored_run import plain_name


class _Pool(torch.autograd.Function):
    """Its input `switch` stands for the table, so that the output needs a gradient."""

    @staticmethod
    def forward(ctx: Any, switch: Tensor, weights: Tensor | None, call: tuple[Any, ...]) -> Tensor:
        ctx.call = module, bags, count = call
        pooled = torch.empty(count, module.embedding_dim, dtype=torch.float32, device="cpu")
        bags.pool(pooled.detach().numpy())
        return pooled

    @staticmethod
    def backward(ctx: Any, *given: Tensor) -> tuple[None, Tensor | None, None]:
        module, bags, _ = ctx.call
        gradient = given[0].detach()
        values = (gradient if gradient.stride(1) == 1 else gradient.contiguous()).numpy()
        for_table, for_weights, _ = ctx.needs_input_grad
        if for_table and not module._source().collect(module, bags, values) and not for_weights:
            raise Error(
                "a table takes gradients only from step.backward; call that in place of loss.backward()"
            )
        return None, torch.from_numpy(bags.weigh(values)) if for_weights else None, None


class TableModule(nn.Module):
    """It has no parameters. A run makes a table for it, which has the module's name in the model."""

    def __init__(
        self,
        embedding_dim: int,
        *more: object,
        optimizer: Optimizer | None = None,
        padding_idx: int | None = None,
        seed: int | None = None,
        bound: float = 0.05,
        admit_after: int = 1,
        evict_after: int = 0,
        max_rows: int = 0,
        memory_limit: int = 0,
    ) -> None:
        """The shards run `optimizer`, by default row-wise Adagrad. The id `padding_idx` counts for nothing.
        The default `seed` comes from the table's name. The other options are those of a `troupe.Table`."""
        if more:
            raise Error(f"an {type(self).__name__} has no number of rows, so give it only the width")
        super().__init__()
        self.embedding_dim = embedding_dim
        self.padding_idx = padding_idx
        self._seed = seed
        self._table = Table(
            "",
            embedding_dim,
            bound=bound,
            optimizer=optimizer or Optimizer("rowwise_adagrad"),
            memory_limit=memory_limit,
            admit_after=admit_after,
            evict_after=evict_after,
            max_rows=max_rows,
        )
        self._switch = torch.zeros((), device="cpu", requires_grad=True)
        self._like: Tensor | None = None  # The outputs' device and type, once the module has been moved.
        self._lookups: Lookups | None = None
        self._was_trained = False

    def _definition(self, name: str) -> Table:
        return dataclasses.replace(
            self._table, name=name, seed=seed_for(name) if self._seed is None else self._seed
        )

    def _source(self) -> Lookups:
        if self._lookups is None:
            raise Error(
                f"this {type(self).__name__} has no rows: it must be in the model of an open Run or Trainer, "
                "or of a troupe.torch.Served",
                "invalid_state",
            )
        return self._lookups

    def _pool(
        self, ids: Tensor, count: int, offsets: Tensor | None, weights: Tensor | None, *, mean: bool
    ) -> Tensor:
        lookup = self._source().look_up(self, ids)
        if weights is not None:
            weights = weights.to("cpu", torch.float32).reshape(-1).contiguous()
        bags = _native.Bags(
            lookup,
            None if offsets is None else offsets.to("cpu", torch.int64).contiguous().numpy(),
            count,
            None if weights is None else weights.detach().numpy(),
            mean,
        )
        pooled: Tensor = _Pool.apply(self._switch, weights, (self, bags, count))
        return pooled if self._like is None else pooled.to(self._like)

    def ids(self) -> Tensor:
        """Those that have rows, rising."""
        return self._source().ids(self)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes the table. Call it on this module itself."""
        self._switch.requires_grad_(requires_grad)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._like = fn(
            torch.empty(0, dtype=torch.float32, device="cpu") if self._like is None else self._like
        )
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the definition, and no rows."""
        return {**vars(self), "_compiled_call_impl": None, "_lookups": None, "_was_trained": False}

    def extra_repr(self) -> str:
        return str(self.embedding_dim)


class Embedding(TableModule):
    """Like `nn.Embedding`, with no number of rows."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, input: Tensor) -> Tensor:
        pooled = self._pool(input, input.numel(), None, None, mean=False)
        return pooled if input.dim() == 1 else pooled.view(*input.shape, self.embedding_dim)


class EmbeddingBag(TableModule):
    """Like `nn.EmbeddingBag`, with no number of rows."""

    def __init__(
        self,
        embedding_dim: int,
        *more: object,
        mode: Literal["sum", "mean"] = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        """`options` are those of `Embedding`."""
        if mode not in ("sum", "mean"):
            raise Error(f"'mode' is {mode!r}, and must be 'sum' or 'mean'")
        super().__init__(embedding_dim, *more, **options)
        self.mode = mode
        self.include_last_offset = include_last_offset

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Each row of a matrix of ids is a bag. A list of ids needs `offsets`, at which the bags start."""
        if input.dim() != (2 if offsets is None else 1) or (offsets is not None and offsets.dim() != 1):
            raise Error("an EmbeddingBag takes a matrix of ids, or a list of ids and a list of offsets")
        if per_sample_weights is not None and (self.mode != "sum" or per_sample_weights.shape != input.shape):
            raise Error("'per_sample_weights' need the mode 'sum', and the shape of the ids")
        if offsets is not None and offsets.is_floating_point():
            raise Error(f"'offsets' must be integers, not {offsets.dtype}")
        if offsets is not None and self.include_last_offset:
            if len(offsets) == 0 or offsets[-1] != len(input):
                raise Error("with 'include_last_offset', the last offset must be the number of ids")
            offsets = offsets[:-1]
        count = (input if offsets is None else offsets).shape[0]
        return self._pool(input, count, offsets, per_sample_weights, mean=self.mode == "mean")


def tables_in(model: nn.Module) -> dict[TableModule, str]:
    """With their tables' names. A model that is one has the table "table"."""
    return {
        module: plain_name(f"{name}.").removesuffix(".") or "table"
        for name, module in model.named_modules()
        if isinstance(module, TableModule)
    }


def prefetch(ids: Mapping[TableModule, Tensor]) -> None:
    """Fetches the rows for each module's next call, in one message to each shard. A run does that itself
    for ids that are a part of the batch."""
    for source in dict.fromkeys(module._source() for module in ids):
        source.prefetch({module: own for module, own in ids.items() if module._lookups is source})
