"""The collectives against NumPy, and the ways in which arrays come."""

import array
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from ranks import on_ranks

import troupe

LAYOUTS = {
    "plain": lambda shape, kind: np.zeros(shape, kind),
    "transposed": lambda shape, kind: np.zeros(shape[::-1], kind).T,
    "stepped": lambda shape, kind: np.zeros((shape[0] * 2, shape[1] * 3), kind)[::2, 1::3],
    "reversed": lambda shape, kind: np.zeros(shape, kind)[::-1, ::-1],
}
OPS = {"sum": np.add, "product": np.multiply, "min": np.minimum, "max": np.maximum}
BIT_OPS = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def check_collectives(world, layout, kind, width, async_op):
    rank, size = world.rank, world.size
    everyone = np.random.default_rng(1).integers(0, 5, (size, size * 2, width)).astype(kind)
    own = slice(rank * 2, rank * 2 + 2)

    def laid(values, writable=True):
        view = layout(values.shape, kind)
        view[...] = values
        view.flags.writeable = writable
        return view

    def call(name, *arguments):
        made = getattr(world, name)(*arguments, async_op=async_op)
        return made.wait() if async_op else made

    def check(name, expected, output, *arguments):
        call(name, *arguments)
        assert_array_equal(output, expected, name)
        if output.base is not None:  # Nothing between its elements was written.
            assert output.base.sum(dtype=float) == output.sum(dtype=float)

    for op, function in (OPS | (BIT_OPS if np.dtype(kind).kind != "f" else {})).items():
        check("allreduce", function.reduce(everyone), x := laid(everyone[rank]), x, op)
    total = everyone.sum(0)
    check("reduce", total if rank == 1 else everyone[rank], x := laid(everyone[rank], rank == 1), x, 1)
    check("broadcast", everyone[1], x := laid(everyone[rank], rank != 1), x, 1)
    whole, part = laid(everyone[rank], False), laid(everyone[rank, :2], False)
    gathered = np.concatenate(everyone[:, :2])
    check("reduce_scatter", total[own], x := laid(part * 0), whole, x)
    check("scatter", everyone[1, own], x := laid(part * 0), whole if rank == 1 else None, x, 1)
    check("gather", gathered * (rank == 1), x := laid(whole * 0), part, x if rank == 1 else None, 1)
    check("allgather", gathered, x := laid(whole * 0), part, x)
    x = laid(whole * 0)
    x[own] = part
    check("allgather", gathered, x, x)
    check("all_to_all", np.concatenate(everyone[:, own]), x := laid(whole * 0), whole, x)

    values, offsets = call("allgatherv", whole[:rank])
    assert_array_equal(values, np.concatenate([everyone[r, :r].ravel() for r in range(size)]))
    assert (values.dtype, offsets) == (kind, [width * r * (r - 1) // 2 for r in range(size + 1)])
    values, _ = call("all_to_allv", whole[:3], [0, width, 2 * width])
    assert_array_equal(values, everyone[:, [slice(0), slice(1), slice(1, 3)][rank]].ravel())
    for room in (
        laid(values.reshape(size, -1) * 0) if rank else np.zeros(0, kind),
        np.zeros(values.size + 1, kind),
    ):
        made = world.all_to_allv(whole[:3], [0, width, 2 * width], room=room, async_op=async_op)
        again, _ = made.wait() if async_op else made
        assert_array_equal(again, values)
        assert np.shares_memory(again, room) == (room.flags.c_contiguous and room.size == values.size > 0)

    sent = world.send(whole, (rank + 1) % size, async_op=True)
    check("receive", everyone[rank - 1], x := laid(whole * 0), x, (rank - 1) % size)
    sent.wait()


def test_a_room_is_given_back_with_its_parts(node):
    room, world = bytearray(2), troupe.Group(node)
    assert world.all_to_allv(b"ab", [2], room=room).offsets == [0, 2]
    room += b"c"  # This fails while anything has its memory.
    assert room == b"abc"


def collectives(node):
    world = troupe.Group(node)
    for layout in LAYOUTS.values():
        for async_op in (False, True):
            for kind in ("i1", "u2", "i4", "i8", "u8", "f2", "f4", "f8"):
                for width in (0, 5):
                    check_collectives(world, layout, kind, width, async_op)
            check_collectives(world, layout, "f4", 30_001, async_op)
    shared = world.allocate((300, 1000))
    shared += world.rank
    world.allreduce(shared, op="average")
    assert_array_equal(shared, 1)


@pytest.mark.parametrize("lane", ["shm", "tcp"])
def test_collectives_match_numpy(lane):
    on_ranks(3, collectives, flags=("--lane", lane))


def bad_arrays(node):
    world = troupe.Group(node)
    frozen = np.ones(4, "f4")
    frozen.flags.writeable = False
    for bad, named in (
        (np.ones(4, ">f4"), "big-endian"),
        (frozen, "read-only"),
        (np.ones(4, bool), "bool"),
        (np.ones(4, "c8"), "complex"),
        (np.ones(4, "M8[s]"), "cannot use this"),
        (np.ma.ones(4, "f4"), "mask"),
        (np.zeros(17, "u1")[1:].view("f4"), "aligned"),
        (np.lib.stride_tricks.as_strided(np.ones(1, "f4"), (4,), (0,)), "stride of 0"),
        ([1.0] * 4, "list is no array"),
    ):
        for async_op in (False, True):
            good = np.ones(4, "f4")
            with pytest.raises(troupe.Error, match=named if node.rank == 1 else "rank 1"):
                (made := world.allreduce(bad if node.rank == 1 else good, async_op=async_op)) and made.wait()
            assert_array_equal(good, 1)
    with pytest.raises(troupe.Error, match="'summ'; the choices are sum, "):
        world.allreduce(good, "summ")
    world.allreduce(good)
    assert_array_equal(good, 2)


def test_a_bad_array_is_named_and_fails_the_call_on_all_ranks():
    on_ranks(2, bad_arrays)


class Offering:
    """Has only the named parts of an array."""

    def __init__(self, values, *names):
        self.values = values
        for name in names:
            setattr(self, name, getattr(values, name))


def protocols(node):
    world = troupe.Group(node)
    for names in (["__array_interface__"], ["__dlpack__", "__dlpack_device__"]):
        values = np.arange(12.0).reshape(3, 4)
        world.allreduce(Offering(values.T[1:], *names))
        assert_array_equal(values, np.arange(12).reshape(3, 4) * [1, 2, 2, 2])
    numbers, text = array.array("h", [1, 2]), bytearray(b"ab" if node.rank else b"..")
    world.allreduce(numbers)
    world.broadcast(text, 1)
    world.allreduce(single := np.array(1.5))
    assert (list(numbers), text, single) == ([2, 4], b"ab", 3)


def test_arrays_are_used_in_place_through_each_protocol():
    on_ranks(2, protocols)


def test_a_gpus_array_is_ordered_on_the_stream_that_troupe_waits_for(node):
    asked = []

    class OnGpu:
        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **options):
            asked.append(options)
            return np.ones(2).__dlpack__()

    class Stray:
        @property
        def __cuda_array_interface__(self):
            return {"version": 3, "shape": (2,), "typestr": "<f4", "data": (64, False), "stream": 7}

    world = troupe.Group(node)
    world.allreduce(OnGpu())
    assert asked == [{"stream": 1}]
    with pytest.raises(troupe.Error, match="GPU"):
        world.allreduce(Stray())


def lifetimes(node):
    world = troupe.Group(node)
    values = np.ones(100_000)
    unused = sys.getrefcount(values)
    if node.rank == 0:
        work = world.allreduce(values, async_op=True)
        world.allreduce(np.full(100_000, 7.0), async_op=True)  # Nothing else holds this one.
        with pytest.raises(troupe.Error) as late:
            work.wait(0.01)
        assert (late.value.code, work.done(), sys.getrefcount(values) > unused) == ("timed_out", False, True)
        node.barrier()
        work.wait()
        work.wait()
    else:
        node.barrier()
        world.allreduce(values)
        world.allreduce(other := np.ones(100_000))
        assert_array_equal(other, 8)
    assert (values[-1], sys.getrefcount(values)) == (2, unused)
    world.barrier()


def test_a_call_holds_its_arrays_for_just_as_long_as_it_lasts():
    on_ranks(2, lifetimes)
