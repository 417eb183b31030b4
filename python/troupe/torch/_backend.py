"""The `torch.distributed` backend. PyTorch calls its methods by these names."""

import collections
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._error import Error
from .._group import Group, Op, Parts
from .._node import Node, join, open_nodes
from ._tensors import usable
from ._work import Epilogue, Operation, Waiter

_OPS: dict[str, Op] = {
    "SUM": "sum",
    "AVG": "average",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}


def _lacks(what: str) -> NoReturn:
    raise Error(f"the backend 'troupe' lacks {what}")


def _op(options: Any, tensor: Tensor) -> Op:
    name = options.reduceOp.op.name
    if name not in _OPS:
        _lacks(f"ReduceOp.{name}")
    if tensor.is_floating_point() and tensor.itemsize == 1:
        _lacks(f"reductions of {tensor.dtype}")
    if tensor.is_complex() and name not in ("SUM", "AVG"):  # Only these can be done part by part.
        _lacks(f"ReduceOp.{name} of {tensor.dtype}")
    return "max" if name == "SUM" and tensor.dtype == torch.bool else _OPS[name]


def _plain(tensor: Tensor) -> Tensor:
    """The same memory, in a type that Troupe has."""
    if tensor.layout != torch.strided:
        _lacks(f"tensors of the layout {tensor.layout}")
    if tensor.requires_grad:
        tensor = tensor.detach()
    if tensor.is_complex():
        return torch.view_as_real(tensor)
    if tensor.dtype == torch.bool or (tensor.itemsize == 1 and tensor.is_floating_point()):
        return tensor.view(torch.uint8)
    return tensor


def _readable(tensor: Tensor) -> Tensor:
    return usable(_plain(tensor))


def _writable(tensor: Tensor) -> tuple[Tensor, Epilogue | None]:
    stand_in = usable(plain := _plain(tensor))
    return stand_in, None if stand_in is plain else lambda _: plain.copy_(stand_in)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_plain(tensor).reshape(-1) for tensor in tensors])


def _deal(values: Tensor, outputs: Sequence[Tensor]) -> None:
    targets = [_plain(output) for output in outputs]
    for part, target in zip(values.split([target.numel() for target in targets]), targets, strict=True):
        target.copy_(part.view(target.shape))


def _deal_parts(outputs: Sequence[Tensor]) -> Epilogue:
    def epilogue(parts: Parts | None) -> None:
        assert parts is not None
        lengths = [end - first for first, end in itertools.pairwise(parts.offsets)]
        if lengths != (expected := [_plain(output).numel() for output in outputs]):
            raise Error(f"the ranks have sent {lengths} elements, and the outputs take {expected}")
        _deal(torch.from_dlpack(parts.values), outputs)

    return epilogue


def _check_equal(tensors: Sequence[Tensor], call: str) -> None:
    if len({tensor.numel() for tensor in tensors}) > 1:
        _lacks(f"{call} with parts of unequal size")


# Before PyTorch 2.14, Python can only stand in for a whole process group.
if TYPE_CHECKING or torch.__version__ >= (2, 14):
    _Base = c10d.Backend
else:
    from ._process_group import ProcessGroup as _Base


class Backend(_Base):
    def __init__(self, node: Node, group: Group) -> None:
        super().__init__(group.rank, group.size)
        self._group = group
        # One for the collectives, and one for each direction of transfers, since those end in any order.
        self._waiters: dict[object, Waiter] = collections.defaultdict(Waiter)
        node._adopt(self)

    def _operation(self, outputs: Sequence[Tensor], track: object = None) -> Operation:
        return Operation(list(outputs), self._waiters[track].run_soon)

    def getBackendName(self) -> str:
        return "troupe"

    def barrier(self, options: Any) -> Operation:
        self._waiters[None].catch_up()  # As on Gloo, earlier calls have written their outputs.
        return self._operation([]).add(self._group.barrier(async_op=options.asyncOp))

    def monitored_barrier(self, options: Any, wait_all_ranks: bool) -> NoReturn:
        _lacks("monitored_barrier; at the group's timeout, any call names the ranks that have not made it")

    def allreduce(self, tensors: list[Tensor], options: Any) -> Operation:
        operation = self._operation(tensors)
        for tensor in tensors:
            values, epilogue = _writable(tensor)
            operation.add(
                self._group.allreduce(values, _op(options, tensor), async_op=options.asyncOp), epilogue
            )
        return operation

    allreduce_coalesced = allreduce_sparse = allreduce

    def reduce(self, tensors: list[Tensor], options: Any) -> Operation:
        values, epilogue = _writable(tensors[0])
        made = self._group.reduce(
            values, options.rootRank, _op(options, tensors[0]), async_op=options.asyncOp
        )
        return self._operation(tensors).add(made, epilogue)

    def broadcast(self, tensors: list[Tensor], options: Any) -> Operation:
        values, epilogue = _writable(tensors[0])
        made = self._group.broadcast(values, options.rootRank, async_op=options.asyncOp)
        return self._operation(tensors).add(made, epilogue)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Operation:
        made = self._group.allgatherv(_readable(inputs[0]), async_op=options.asyncOp)
        return self._operation(outputs[0]).add(made, _deal_parts(outputs[0]))

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any
    ) -> NoReturn:
        _lacks("all_gather_coalesced")

    def all_gather_single(self, output: Tensor, input: Tensor, options: Any) -> Operation:
        return self.all_gather_single_coalesced([output], [input], options)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], options: Any
    ) -> Operation:
        operation = self._operation(outputs)
        for output, input in zip(outputs, inputs, strict=True):
            values, epilogue = _writable(output)
            operation.add(self._group.allgather(_readable(input), values, async_op=options.asyncOp), epilogue)
        return operation

    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Operation:
        targets = outputs[0] if outputs else []
        _check_equal(targets, "gather")
        input = _readable(inputs[0])
        values = input.new_empty(sum(_plain(target).numel() for target in targets))
        made = self._group.gather(input, values, options.rootRank, async_op=options.asyncOp)
        return self._operation(targets).add(made, lambda _: _deal(values, targets) if targets else None)

    def gather_single(self, output: Tensor, input: Tensor, options: Any) -> Operation:
        values, epilogue = _writable(output)
        made = self._group.gather(_readable(input), values, options.rootRank, async_op=options.asyncOp)
        return self._operation([output]).add(made, epilogue)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> Operation:
        _check_equal(inputs[0] if inputs else [], "scatter")
        values, epilogue = _writable(outputs[0])
        whole = _joined(inputs[0]) if inputs else None
        made = self._group.scatter(whole, values, options.rootRank, async_op=options.asyncOp)
        return self._operation(outputs).add(made, epilogue)

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], options: Any) -> Operation:
        _check_equal(inputs[0], "reduce_scatter")
        return self.reduce_scatter_single(outputs[0], _joined(inputs[0]), options)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any) -> Operation:
        return self.reduce_scatter_single_coalesced([output], [input], options)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], options: Any
    ) -> Operation:
        operation = self._operation(outputs)
        for output, input in zip(outputs, inputs, strict=True):
            values, epilogue = _writable(output)
            made = self._group.reduce_scatter(
                _readable(input), values, _op(options, output), async_op=options.asyncOp
            )
            operation.add(made, epilogue)
        return operation

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], options: Any) -> Operation:
        lengths = [_plain(input).numel() for input in inputs]
        made = self._group.all_to_allv(_joined(inputs), lengths, async_op=options.asyncOp)
        return self._operation(outputs).add(made, _deal_parts(outputs))

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_splits: list[int], input_splits: list[int], options: Any
    ) -> Operation:
        # Always by lengths: a rank cannot know whether the others have given splits.
        lengths = [part.numel() for part in self._split(_plain(input), input_splits)]
        made = self._group.all_to_allv(_readable(input), lengths, async_op=options.asyncOp)
        return self._operation([output]).add(made, _deal_parts(self._split(_plain(output), output_splits)))

    def _split(self, tensor: Tensor, rows: list[int]) -> Sequence[Tensor]:
        parts = self._group.size
        return torch.split(tensor, rows or [len(tensor) // parts] * parts)

    def send(self, tensors: list[Tensor], receiver: int, tag: int) -> Operation:
        self._check_tag(tag)
        made = self._group.send(_readable(tensors[0]), receiver, async_op=True)
        return self._operation(tensors, ("to", receiver)).add(made)

    def recv(self, tensors: list[Tensor], sender: int, tag: int) -> Operation:
        self._check_tag(tag)
        values, epilogue = _writable(tensors[0])
        made = self._group.receive(values, sender, async_op=True)
        return self._operation(tensors, ("from", sender)).add(made, epilogue)

    def _check_tag(self, tag: int) -> None:
        if tag != 0:
            _lacks("tags; sends and receives between two ranks match in their order")

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> NoReturn:
        _lacks("recv from any source; give `src`")

    def close(self) -> None:
        self._group.close()
        for waiter in self._waiters.values():
            waiter.close()

    shutdown = abort = close


def _create(options: Any, _: object) -> Backend:
    node = open_nodes[0] if open_nodes else join()
    ranks = options.global_ranks_in_group
    if not ranks and (node.rank, node.size) != (options.group_rank, options.group_size):
        raise Error(
            f"init_process_group makes this rank {options.group_rank} of {options.group_size}, and its "
            f"launcher rank {node.rank} of {node.size}; start it with torchrun or `troupe run`"
        )
    return Backend(node, Group(node, ranks, name=options.group_id, timeout=options.timeout.total_seconds()))


def register() -> None:
    dist.Backend.register_backend("troupe", _create, extended_api=True, devices=["cpu", "cuda"])
