"""What the backend needs in order to be a whole process group, as it must be up to PyTorch 2.13."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d


def _forward_to(name: str) -> Any:
    return lambda self, *given, **named: getattr(self, name)(*given, **named)


_OPTIONS: dict[str, Any] = {
    "all_gather_single": c10d.AllgatherOptions,
    "all_gather_single_coalesced": c10d.AllgatherOptions,
    "all_to_all_single": c10d.AllToAllOptions,
    "allgather": c10d.AllgatherOptions,
    "allreduce": c10d.AllreduceOptions,
    "alltoall": c10d.AllToAllOptions,
    "barrier": c10d.BarrierOptions,
    "broadcast": c10d.BroadcastOptions,
    "gather": c10d.GatherOptions,
    "reduce": c10d.ReduceOptions,
    "reduce_scatter": c10d.ReduceScatterOptions,
    "reduce_scatter_single": c10d.ReduceScatterOptions,
    "scatter": c10d.ScatterOptions,
}


def _with_short_forms(name: str, method: Any) -> Any:
    """PyTorch's own group needs no options, and takes a root, an operation and bare tensors too."""

    def call(self: Any, *given: Any, opts: Any = None, **named: Any) -> Any:
        options, tensors = opts or _OPTIONS[name](), []
        for value in (*given, *named.values()):
            if isinstance(value, Tensor | list | tuple):
                tensors.append(value)
            elif isinstance(value, timedelta):
                options.timeout = value
            elif isinstance(value, int):
                options.rootRank = value
            elif isinstance(value, c10d.ReduceOp | c10d.ReduceOp.RedOpType):
                options.reduceOp = value
            else:
                options = value
        is_bare = "single" not in name and any(isinstance(value, Tensor) for value in tensors)
        return method(self, *([value] if is_bare else value for value in tensors), options)

    return call


class ProcessGroup(dist.ProcessGroup):
    def __init_subclass__(cls) -> None:
        for name in _OPTIONS:
            setattr(cls, name, _with_short_forms(name, getattr(cls, name)))

    # PyTorch's own group leaves these two to its backends.
    _name = ""
    _description = ""

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    # What these calls were named up to PyTorch 2.12.
    _allgather_base = _forward_to("all_gather_single")
    allgather_into_tensor_coalesced = _forward_to("all_gather_single_coalesced")
    _reduce_scatter_base = _forward_to("reduce_scatter_single")
    reduce_scatter_tensor_coalesced = _forward_to("reduce_scatter_single_coalesced")
    alltoall_base = _forward_to("all_to_all_single")
