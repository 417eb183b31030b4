"""Parameters whose values only the shards hold.

They are grouped in *blocks*. A PyTorch function that is given one pulls its block first, and the block that
was used longest ago is dropped. The autograd graph keeps a note in place of the values, so the backward pass
pulls them again. What came next in the last pass is fetched ahead.
"""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import DisableTorchFunctionSubclass
from torch.autograd.graph import saved_tensors_hooks

from .. import _native
from .._error import Error
from .._training import Pull, Training
from ._tensors import checksum, replace_tensor

BLOCK_BYTES = 4 << 20  # A block ends with the parameter that takes it to this size.
_KEPT = 3  # Blocks, of which one mostly has the small parameters.
_AHEAD = 2

_PROPERTIES_WITH_VALUES = {"data", "T", "mT", "H", "mH", "real", "imag", "__cuda_array_interface__"}
_METHODS_WITHOUT_VALUES = {
    "__len__",
    "dim",
    "element_size",
    "get_device",
    "is_complex",
    "is_floating_point",
    "ndimension",
    "nelement",
    "numel",
    "register_hook",
    "register_post_accumulate_grad_hook",
    "requires_grad_",
    "size",
}


def _needs_values(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(function.__self__, "__name__", "data") in _PROPERTIES_WITH_VALUES
    return name not in _METHODS_WITHOUT_VALUES


def _pulled_among(arguments: Iterable[object]) -> Iterator["PulledParameter"]:
    for one in arguments:
        if isinstance(one, PulledParameter):
            yield one
        elif isinstance(one, list | tuple):
            yield from _pulled_among(one)


class PulledParameter(nn.Parameter):
    """The class of such a parameter, for as long as it is one."""

    _place: "_Place"

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), options: Mapping[str, Any] | None = None
    ) -> Any:
        options = options or {}
        with DisableTorchFunctionSubclass():
            used = list(_pulled_among((*arguments, *options.values()))) if _needs_values(function) else []
            if not used:
                return function(*arguments, **options)
            marks = [one._place.owner.bring(one, used) for one in used]
            # Hooks of another's, as in activation checkpointing, could keep a parameter that is then dropped.
            with used[0]._place.owner.saving_notes() if torch.is_grad_enabled() else contextlib.nullcontext():
                result = function(*arguments, **options)
            for one, mark in zip(used, marks, strict=True):
                if (one._version, one.data_ptr()) != mark:
                    raise _written(one._place.name)
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.detach().clone(), self.requires_grad))  # type: ignore[no-any-return]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


def _absent(name: str, parameter: Tensor, device: torch.device) -> Tensor:
    """A few of PyTorch's functions pass `__torch_function__` by. They must not read this."""
    values = torch.empty((), dtype=parameter.dtype, device=device).expand(parameter.shape)
    torch._C._set_storage_data_ptr_access_error_msg(
        values.untyped_storage()._cdata,
        f"'{name}' is sharded, and this way of reading it does not pull its values; use its detach()",
    )
    return values


def _written(name: str) -> Error:
    return Error(
        f"the loop has written to '{name}', and with 'shard_weights' only the optimizer can; "
        "gather_weights() ends that"
    )


@dataclass(eq=False)
class _Block:
    parameters: dict[str, PulledParameter] = field(default_factory=dict)
    nbytes: int = 0
    values: dict[str, Tensor] = field(default_factory=dict)  # While it is here.
    checksums: list[int] = field(default_factory=list)  # If it is watched for writes.


class _Place(NamedTuple):
    owner: "PulledWeights"
    block: _Block
    name: str
    absent: Tensor  # Its data meanwhile: it takes no memory.


class _Note(NamedTuple):
    """Stands for a view of a parameter."""

    place: _Place
    layout: tuple[Any, ...]  # For `as_strided`.


def _cut_into_blocks(trained: Mapping[str, Tensor]) -> dict[str, _Block]:
    """Small parameters, such as norms, go apart: a model uses them out of order."""
    open_blocks = {is_small: _Block() for is_small in (False, True)}
    blocks = {}
    for name, parameter in trained.items():
        is_small = parameter.nbytes * 64 < BLOCK_BYTES
        if open_blocks[is_small].nbytes >= BLOCK_BYTES:
            open_blocks[is_small] = _Block()
        blocks[name] = open_blocks[is_small]
        blocks[name].nbytes += parameter.nbytes
    return blocks


class PulledWeights:
    def __init__(self, trained: Mapping[str, Tensor], run: Training, device: torch.device) -> None:
        """The parameters give up their memory."""
        self._run: Training | None = run
        self._blocks = _cut_into_blocks(trained)
        for name, parameter in trained.items():
            absent = _absent(name, parameter, device)
            replace_tensor(parameter, absent)
            parameter.__class__ = PulledParameter
            assert isinstance(parameter, PulledParameter)
            parameter._place = _Place(self, self._blocks[name], name, absent)
            self._blocks[name].parameters[name] = parameter
        _native.return_freed_memory()
        self._here: dict[_Block, None] = {}  # The last that was used comes last.
        self._places: dict[int, _Place] = {}  # Of those that are here, by address.
        self._coming: dict[_Block, Pull] = {}
        self._last_pulled: tuple[_Block, bool] | None = None  # With whether that was in a backward pass.
        self._followers: dict[tuple[_Block, bool] | None, tuple[_Block, bool]] = {}
        self._watches = True
        self._is_computing = False
        self.is_gathered = False

    def bring(self, parameter: PulledParameter, others: Iterable[PulledParameter]) -> tuple[int, int]:
        """Gives it its values, and keeps those of the others. Returns what a write would change."""
        self._use(parameter._place.block, [one._place.block for one in others])
        return parameter._version, parameter.data_ptr()

    def _use(self, block: _Block, needed: list[_Block]) -> None:
        if block not in self._here:
            spare = [one for one in self._here if one not in needed]
            for oldest in spare[: max(len(self._here) + 1 - _KEPT, 0)]:
                self._drop(oldest)
            self._pull(block)
        self._here.pop(block, None)
        self._here[block] = None

    def _ask_for(self, block: _Block) -> Pull:
        if self._run is None:
            raise Error(
                f"the values of '{next(iter(block.parameters))}' have ended with the run; export its "
                "checkpoint, or call gather_weights() before you close the trainer or break out of its loop",
                "invalid_state",
            )
        return self._run.pull_async(list(block.parameters))

    def _pull(self, block: _Block) -> None:
        pull = self._coming.pop(block, None) or self._ask_for(block)
        now = (block, torch._C._current_graph_task_id() >= 0)
        self._followers[self._last_pulled] = self._last_pulled = now
        expected: tuple[_Block, bool] | None = now
        for _ in range(_AHEAD):
            expected = expected and self._followers.get(expected)
            if expected and (due := expected[0]) is not block and due not in self._coming and not due.values:
                if len(self._coming) == _AHEAD:
                    self._coming.pop(next(iter(self._coming))).get()
                self._coming[due] = self._ask_for(due)
        arrived = pull.get()
        if not self._is_computing and self._run and self._run.interrupted:
            raise Error(
                f"'{next(iter(block.parameters))}' cannot be read now: this process has yet to take its "
                "first step, or the run is going back to a checkpoint",
                "invalid_state",
            )
        with torch.inference_mode(False):
            for (name, parameter), values in zip(block.parameters.items(), arrived, strict=True):
                parameter.data = block.values[name] = torch.from_dlpack(values)
                if parameter.numel():
                    self._places[parameter.data_ptr()] = parameter._place
        block.checksums = list(map(checksum, block.values.values())) if self._watches else []

    def _drop(self, block: _Block) -> None:
        """Views that the loop has taken keep their memory."""
        del self._here[block]
        values, block.values = block.values, {}
        for name, parameter in block.parameters.items():
            self._places.pop(values[name].data_ptr(), None)
            parameter.data = parameter._place.absent
        for (name, now), before in zip(values.items(), block.checksums, strict=False):
            if checksum(now) != before:
                raise _written(name)

    def forget(self) -> None:
        """Before the weights change."""
        self._last_pulled = None
        while self._coming:
            self._coming.popitem()[1].get()
        with DisableTorchFunctionSubclass():
            for block in list(self._here):
                self._drop(block)

    @contextlib.contextmanager
    def computing(self, *, is_audited: bool) -> Iterator[None]:
        """Around slices or an evaluation, whose results the run discards if a pull has given zeros.

        PyTorch does not record a write through `data`, and only an audit pays for checksums to find one.
        """
        self._watches, self._is_computing = is_audited, True
        try:
            with self.saving_notes():
                yield
        finally:
            self._watches, self._is_computing = True, False
        if self._run and self._run.interrupted:
            self.forget()

    def saving_notes(self) -> contextlib.AbstractContextManager[None]:
        outer = torch._C._autograd._top_saved_tensors_default_hooks(True)
        if outer and getattr(outer[0], "owner", None) is self:
            return contextlib.nullcontext()
        pack_other, unpack_other = outer or (_keep, _take_kept)

        def pack(tensor: Tensor) -> Any:
            with DisableTorchFunctionSubclass():
                return self._note_for(tensor) or pack_other(tensor)

        def unpack(packed: Any) -> Tensor:
            if not isinstance(packed, _Note):
                return unpack_other(packed)
            with DisableTorchFunctionSubclass():
                packed.place.owner._use(packed.place.block, [])
            values = packed.place.block.values[packed.place.name]
            return values.as_strided(*packed.layout) if packed.layout else values

        pack.owner = self  # type: ignore[attr-defined]
        return saved_tensors_hooks(pack, unpack)

    def _note_for(self, tensor: Tensor) -> _Note | None:
        if isinstance(tensor, PulledParameter):
            return _Note(tensor._place, ())
        if type(tensor) is not Tensor or tensor.layout != torch.strided:
            return None
        place = self._places.get(tensor.untyped_storage().data_ptr())
        if place is None or place.absent.dtype != tensor.dtype:
            return None
        return _Note(place, (tensor.shape, tensor.stride(), tensor.storage_offset()))

    def gather(self) -> None:
        """Makes them ordinary parameters again."""
        blocks = list(dict.fromkeys(self._blocks.values()))
        whole = {name: one.detach().clone() for block in blocks for name, one in block.parameters.items()}
        self.forget()
        for block in blocks:
            for name, parameter in block.parameters.items():
                del parameter._place
                parameter.__class__ = nn.Parameter  # type: ignore[assignment]
                parameter.data = whole[name]
        self._blocks = {}
        self.is_gathered = True

    def close(self) -> None:
        self._run = None
        self._coming.clear()
        with DisableTorchFunctionSubclass(), contextlib.suppress(Error):
            for block in list(self._here):
                self._drop(block)


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version


def _take_kept(kept: tuple[Tensor, int]) -> Tensor:
    """PyTorch leaves this check to the hooks."""
    tensor, version = kept
    if tensor._version != version:
        raise RuntimeError(
            f"a tensor of the shape {list(tensor.shape)}, which is needed for gradient computation, has been "
            "modified by an inplace operation"
        )
    return tensor
