"""The `torch.distributed` backend. PyTorch calls its methods by these names."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from .._error import Error
from .._group import Group, Op, Parts
from .._node import Node, join, open_nodes
from ._monitored_barrier import MonitoredBarrier
from ._tensors import usable
from ._work import Epilogue, Operation, Waiters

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
        if part.data_ptr() != target.data_ptr():  # Else it has been received there.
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


def _reduction(
    options: Any, tensor: Tensor, values: Tensor, ranks: int, then: Epilogue | None
) -> tuple[Op, Epilogue | None]:
    """Integers are averaged as NCCL does it: summed, and divided towards zero."""
    op = _op(options, tensor)
    if op != "average" or values.is_floating_point():
        return op, then

    def divide(given: object) -> None:
        values.div_(ranks, rounding_mode="trunc")
        if then:
            then(given)

    return "sum", divide


# Before PyTorch 2.14, Python can only stand in for a whole process group.
if TYPE_CHECKING or torch.__version__ >= (2, 14):
    _Base = c10d.Backend
else:
    from ._process_group import ProcessGroup as _Base


class Backend(_Base):
    def __init__(self, node: Node, group: Group, store: dist.Store | None = None) -> None:
        super().__init__(group.rank, group.size)
        self._group = group
        self._monitor = MonitoredBarrier(store or dist.HashStore(), group.rank, group.size)
        self._calls = 0
        self._waiters = Waiters(group)
        self._waiter = self._waiters.add()
        weakref.finalize(self, self._waiter.end_when_done).atexit = False
        node._adopt(self._waiters)

    def _operation(self, outputs: Sequence[Tensor]) -> Operation:
        self._calls += 1
        return Operation(list(outputs), self._waiter.run_soon)

    def _transfer(self, tensors: list[Tensor]) -> Operation:
        """Transfers end in any order, so one that needs a thread has its own."""

        def run_soon(task: Callable[[], None]) -> None:
            waiter = self._waiters.add()
            waiter.run_soon(task)
            waiter.end_when_done()

        return Operation(tensors, run_soon)

    def _get_sequence_number_for_group(self) -> int:
        return self._calls

    def _set_sequence_number_for_group(self) -> None:
        """All ranks count from 0."""

    _get_sequence_number = getSequenceNumberForGroup = _get_sequence_number_for_group
    setSequenceNumberForGroup = _set_sequence_number_for_group

    def getBackendName(self) -> str:
        return "troupe"

    def barrier(self, options: Any) -> Operation:
        self._waiter.catch_up()  # As on Gloo, earlier calls have written their outputs.
        try:
            return self._operation([]).add(self._group.barrier(async_op=options.asyncOp))
        except Error as cause:
            if cause.code == "timed_out":
                raise Error(f"the group's timeout has passed: {cause}", cause.code) from None
            raise

    def monitored_barrier(self, options: Any = None, wait_all_ranks: bool = False, **named: Any) -> None:
        """Before PyTorch 2.14 it is given the timeout itself."""
        given = named.get("timeout", options)
        self._monitor.pass_within(getattr(given, "timeout", given), names_all=wait_all_ranks)

    def allreduce(self, tensors: list[Tensor], options: Any) -> Operation:
        operation = self._operation(tensors)
        for tensor in tensors:
            if tensor.is_sparse:
                self._allreduce_sparse(operation, tensor, options)
                continue
            values, epilogue = _writable(tensor)
            op, epilogue = _reduction(options, tensor, values, self._group.size, epilogue)
            operation.add(self._group.allreduce(values, op, async_op=options.asyncOp), epilogue)
        return operation

    allreduce_coalesced = allreduce_sparse = allreduce

    def _allreduce_sparse(self, operation: Operation, tensor: Tensor, options: Any) -> None:
        """Every rank gets all entries, and adds them in order of rank."""
        if _op(options, tensor) != "sum":
            _lacks("other reductions of sparse tensors than SUM")
        own = tensor.detach().coalesce()
        gathered: list[Tensor] = []

        def add_up(parts: Parts) -> None:
            indices = gathered[0].view(-1, own.sparse_dim()).t().to(own.device)
            values = own.values().new_empty(indices.shape[1], *own.values().shape[1:])
            _deal(torch.from_dlpack(parts.values), [values])
            with torch.no_grad():
                tensor.copy_(
                    torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True).coalesce()
                )

        operation.add(
            self._group.allgatherv(_readable(own.indices().t()), async_op=options.asyncOp),
            lambda parts: gathered.append(torch.from_dlpack(parts.values)),
        )
        operation.add(self._group.allgatherv(_readable(own.values()), async_op=options.asyncOp), add_up)

    def reduce(self, tensors: list[Tensor], options: Any) -> Operation:
        values, epilogue = _writable(tensors[0])
        op, of_root = _reduction(options, tensors[0], values, self._group.size, epilogue)
        made = self._group.reduce(values, options.rootRank, op, async_op=options.asyncOp)
        return self._operation(tensors).add(made, of_root if options.rootRank == self._group.rank else None)

    def broadcast(self, tensors: list[Tensor], options: Any) -> Operation:
        values, epilogue = _writable(tensors[0])
        made = self._group.broadcast(values, options.rootRank, async_op=options.asyncOp)
        return self._operation(tensors).add(made, epilogue)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any) -> Operation:
        made = self._group.allgatherv(_readable(inputs[0]), async_op=options.asyncOp)
        return self._operation(outputs[0]).add(made, _deal_parts(outputs[0]))

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], options: Any
    ) -> Operation:
        """`outputs` has a list like `inputs` for each rank."""
        if len(outputs) != self._group.size or any(len(of_rank) != len(inputs) for of_rank in outputs):
            raise Error("all_gather_coalesced needs, for each rank, an output for each input")
        operation = self._operation([output for of_rank in outputs for output in of_rank])
        for input, targets in zip(inputs, zip(*outputs, strict=True), strict=True):
            operation.add(
                self._group.allgatherv(_readable(input), async_op=options.asyncOp), _deal_parts(targets)
            )
        return operation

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
            op, epilogue = _reduction(options, output, values, self._group.size, epilogue)
            made = self._group.reduce_scatter(_readable(input), values, op, async_op=options.asyncOp)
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
        room = _readable(output) if output.is_cpu else None
        made = self._group.all_to_allv(_readable(input), lengths, room=room, async_op=options.asyncOp)
        return self._operation([output]).add(made, _deal_parts(self._split(_plain(output), output_splits)))

    def _split(self, tensor: Tensor, rows: list[int]) -> Sequence[Tensor]:
        parts = self._group.size
        return torch.split(tensor, rows or [len(tensor) // parts] * parts)

    def send(self, tensors: list[Tensor], receiver: int, tag: int) -> Operation:
        made = self._group.send(_readable(tensors[0]), receiver, tag=tag, async_op=True)
        return self._transfer(tensors).add(made)

    def recv(self, tensors: list[Tensor], sender: int, tag: int) -> Operation:
        values, epilogue = _writable(tensors[0])
        operation = self._transfer(tensors)
        operation.source = sender
        return operation.add(self._group.receive(values, sender, tag=tag, async_op=True), epilogue)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> Operation:
        values, epilogue = _writable(tensors[0])
        operation = self._transfer(tensors)

        def note_sender(sender: int) -> None:
            operation.source = sender
            if epilogue:
                epilogue(None)

        return operation.add(self._group.receive_any(values, tag=tag, async_op=True), note_sender)

    def close(self) -> None:
        self._waiters.close()

    shutdown = abort = close


def _create(options: Any, _: object) -> Backend:
    node = open_nodes[0] if open_nodes else join()
    ranks = options.global_ranks_in_group
    if not ranks and (node.rank, node.size) != (options.group_rank, options.group_size):
        raise Error(
            f"init_process_group makes this rank {options.group_rank} of {options.group_size}, and its "
            f"launcher rank {node.rank} of {node.size}; start it with torchrun or `troupe run`"
        )
    group = Group(node, ranks, name=options.group_id, timeout=options.timeout.total_seconds())
    return Backend(node, group, options.store)


def register() -> None:
    """PyTorch also calls this, through the package's entry point."""
    if "TROUPE" not in dist.Backend._plugins:
        dist.Backend.register_backend("troupe", _create, extended_api=True, devices=["cpu", "cuda"])
