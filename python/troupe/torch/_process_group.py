"""What the backend needs in order to be a whole process group, as it must be up to PyTorch 2.13."""

from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d


def _forward_to(name: str) -> Any:
    return lambda self, *arguments: getattr(self, name)(*arguments)


class ProcessGroup(dist.ProcessGroup):
    def __init_subclass__(cls) -> None:
        """PyTorch's own group takes a bare tensor too, which is what `DistributedDataParallel.join` gives."""
        reduce_list: Any = cls.allreduce

        def allreduce(self: Any, tensors: Tensor | list[Tensor], options: Any = None) -> Any:
            listed = [tensors] if isinstance(tensors, Tensor) else tensors
            return reduce_list(self, listed, options or c10d.AllreduceOptions())

        cls.allreduce = allreduce  # type: ignore[method-assign, assignment]

    def allgather_into_tensor_coalesced(self, outputs: Any, inputs: Any, options: Any = None) -> Any:
        return _forward_to("all_gather_single_coalesced")(
            self, outputs, inputs, options or c10d.AllgatherOptions()
        )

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
    _reduce_scatter_base = _forward_to("reduce_scatter_single")
    reduce_scatter_tensor_coalesced = _forward_to("reduce_scatter_single_coalesced")
    alltoall_base = _forward_to("all_to_all_single")
