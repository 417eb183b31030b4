"""What a receiver gets is equal to what was sent, and its own."""

import os

import numpy as np
import pytest

import troupe

LARGE = 1 << 17


@pytest.fixture(scope="module", params=["shm", "tcp"])
def job(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        with troupe.start(2, lane=request.param) as node:
            yield node


class Shelf(troupe.Actor):
    def __init__(self, *kept):
        self.kept = list(kept)

    def echo(self, value):
        return value

    def keep(self, value):
        value += 1
        self.kept.append(value)

    def all(self):
        return self.kept


@pytest.fixture(params=[0, 1], ids=["here", "there"])
def shelf(job, request):
    handle = job.spawn(Shelf, rank=request.param)
    yield handle
    job.stop(handle).get()


def random_array(random):
    dtype = random.choice(["?", "u1", ">i2", "<f2", "f4", "i8", "c8", "c16", "M8[s]", "U3", "S3", "i1,f8"])
    shape = [int(random.choice([0, 1, 3, 50], p=[0.05, 0.25, 0.3, 0.4])) for _ in range(random.integers(4))]
    values = random.integers(0, 2, shape).astype(dtype) if shape else np.ones((), dtype)
    steps = tuple(slice(None, None, int(random.choice([1, 1, 2, -1]))) for _ in shape)
    values = values[(*steps, ...)].transpose(random.permutation(len(shape)))
    return np.broadcast_to(values, (2, *values.shape)) if random.random() < 0.2 else values


@pytest.mark.parametrize("seed", range(3))
def test_any_array_comes_back_equal_and_writable(shelf, seed):
    random = np.random.default_rng(seed)
    for _ in range(100):
        sent = random_array(random)
        back = shelf.echo(sent).get()
        assert (back.dtype, back.shape, back.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
        assert back.flags.writeable or back.size == 0


def test_other_values_travel_too(shelf):
    shared = np.arange(3)
    back = shelf.echo([shared, shared, np.ma.masked_less([1, 2], 2), np.array([{}, None])]).get()
    assert back[0] is back[1]
    assert (back[2].tolist(), back[3].tolist()) == ([None, 2], [{}, None])
    for value in ("\ud800é", b"x" * (70 << 20), list(range(100_000)), 2**100):
        assert shelf.echo(value).get() == value


@pytest.mark.parametrize("length", [4, LARGE])
def test_neither_side_sees_the_others_writes(shelf, length):
    values = np.zeros(length)
    for number in range(300):  # More than a sender has in shared memory.
        values[:] = number
        shelf.keep(values)
        assert values[-1] == number
    for _ in range(2):
        kept = shelf.all().get()
        assert [(one.min(), one.max()) for one in kept] == [(number + 1, number + 1) for number in range(300)]
        kept[0][:] = -1


def test_members_of_a_group_and_subscribers_each_get_their_own(job):
    group = job.spawn_group(Shelf, np.zeros(LARGE), ranks=[0, 0, 1, 1])
    group.keep(np.zeros(LARGE)).get()
    assert [[one.max() for one in kept] for kept in group.all().get()] == [[0, 1]] * 4
    news = troupe.Publisher(job, "own")
    news.publish(np.zeros(LARGE))
    for _ in range(2):
        seen = troupe.Subscriber(job, "own").next().get()
        assert seen.max() == 0
        seen += 1


def test_a_large_array_outlives_its_sender_and_a_fork_copies_it():
    with troupe.start(2) as node:
        shelf = node.spawn(Shelf, rank=1)
        first = shelf.echo(np.full(LARGE, 1.0)).get()
        address = first.ctypes.data
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd:troupe" in line]
        assert any(int(start, 16) <= address < int(end, 16) for start, end in spans)
        written, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.read(written, 1)
            seen = first.max()
            first[:] = 3
            os._exit(int(seen))
        first[:] = 2
        os.write(writer, b"!")
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
        del first
        second = shelf.echo(np.full(LARGE, 4.0)).get()
        assert second.ctypes.data == address
    assert (second.min(), second.max()) == (4, 4)


def test_a_burst_of_large_arrays_leaves_little_memory_behind():
    def shared_megabytes():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) >> 10 for line in status if line.startswith("RssShmem"))

    class Maker(troupe.Actor):
        def make(self):
            return np.ones(100 << 20, "u1")

    with troupe.start(2) as node:
        maker, before = node.spawn(Maker, rank=1), shared_megabytes()
        results = [maker.make().get() for _ in range(8)]
        assert all(result.min() == 1 for result in results)
        assert shared_megabytes() - before >= 800
        del results
        assert shared_megabytes() - before < 350


def test_tensors_keep_their_type_and_modules_their_ties(shelf):
    torch = pytest.importorskip("torch")
    base = torch.arange(24.0).reshape(4, 6)
    kinds = [
        base.to(dtype).T[::2]
        for dtype in (torch.bfloat16, torch.bool, torch.int8, torch.complex64, torch.complex128)
    ]
    for sent in (
        *kinds,
        base[1, 2],
        base[:0],
        (base * 1j).conj(),
        base.to_sparse(),
        base.clone().requires_grad_() * 2,
    ):
        back = shelf.echo(sent).get()
        assert (back.dtype, back.layout, back.requires_grad) == (sent.dtype, sent.layout, sent.requires_grad)
        assert torch.equal(back.to_dense(), sent.to_dense())
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    model[1].weight = model[0].weight
    model.scale = torch.nn.Buffer(torch.ones(2))
    model.scale.unit = "metres"
    back = shelf.echo(model).get()
    assert (back.scale.tolist(), back.scale.unit) == ([1, 1], "metres")
    assert back[0].weight is back[1].weight
    assert torch.equal(back(base[:, :3]), model(base[:, :3]))
