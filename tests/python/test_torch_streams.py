"""Data that has no length."""

import json
import random

import pytest

import troupe

torch = pytest.importorskip("torch")
Run = pytest.importorskip("troupe.torch").Run
nn = torch.nn


class Counting(torch.utils.data.IterableDataset):
    """It has no state, and draws from a global generator."""

    reads = 0

    def __init__(self, first=0, length=23):
        self.first, self.length, self.position = first, length, 0

    def __iter__(self):
        while self.position < self.length:
            Counting.reads += 1
            self.position += 1
            yield self.first + self.position - 1 + random.random() / 2


class WithState(Counting):
    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Forgetful(WithState):
    def state_dict(self):
        return {"position": self.position + 2}


def read(node, source, steps, folder="", key=None):
    """Each step's samples."""
    seen = []
    for step in Run(
        node, nn.Linear(1, 1), source, batch=5, steps=steps, slices=2, checkpoints=troupe.Checkpoints(folder)
    ):
        seen.append([one for batch in step for one in (batch[key] if key else batch).tolist()])
    return seen


@pytest.mark.filterwarnings("ignore:the stream's state_dict is not whole")
@pytest.mark.parametrize("kind", [Counting, WithState, Forgetful])
def test_batches_are_a_loaders_and_a_resume_goes_on_exactly(node, tmp_path, kind):
    whole = read(node, kind(), 12)
    assert [int(one) for step in whole for one in step] == [count % 23 for count in range(60)]
    assert read(node, kind(), 7, tmp_path) == whole[:7]
    Counting.reads = 0
    assert read(node, kind(), 12, tmp_path) == whole[7:]
    assert (Counting.reads == 25 + 35) == (kind is WithState)  # Seven batches are read ahead.


def test_a_function_gives_each_slice_a_stream_of_its_own(node, tmp_path):
    def streams(index, slices):
        return WithState(100 * index * slices)

    seen = read(node, streams, 1, tmp_path) + read(node, streams, 2, tmp_path)
    assert [[int(one) for one in step] for step in seen] == [[0, 1, 2, 200, 201], [3, 4, 5, 202, 203]]


@pytest.mark.filterwarnings("ignore:the stream's state_dict is not whole")
@pytest.mark.parametrize("shuffles", [False, True])
def test_hugging_faces_streams_resume_exactly(node, tmp_path, shuffles):
    datasets = pytest.importorskip("datasets")
    for number in range(3):
        lines = (json.dumps({"n": 10 * number + line}) for line in range(10))
        (tmp_path / f"{number}.jsonl").write_text("\n".join(lines))
    files = sorted(map(str, tmp_path.glob("*.jsonl")))
    stream = datasets.IterableDataset.from_json(files, cache_dir=str(tmp_path / "cache"))
    stream = stream.shuffle(seed=1, buffer_size=4) if shuffles else stream
    seen = [
        one
        for steps in (2, 7, 12)
        for step in read(node, stream, steps, tmp_path / "saved", "n")
        for one in step
    ]
    assert sorted(seen[:30]) == sorted(seen[30:]) == list(range(30))
    assert (seen[:30] != seen[30:]) == shuffles
    assert seen == [one for step in read(node, stream, 12, key="n") for one in step]


class Boxed:
    def __init__(self, number):
        self.number = number


class Shuffled(WithState):
    """Its state leaves out a buffer of two, so the first sample after a resume is often right by chance."""

    def __init__(self, wrap):
        super().__init__(length=1000)
        self.wrap = wrap

    def __iter__(self):
        held = []
        for number in super().__iter__():
            held.append(int(number) % 2)
            if len(held) > 2:
                yield self.wrap(held.pop(random.randrange(3)))


@pytest.mark.filterwarnings("ignore:the stream's state_dict is not whole")
@pytest.mark.parametrize("wrap", [int, Boxed])
def test_a_state_that_is_not_whole_is_never_trusted(node, tmp_path, wrap):
    def go(steps, folder):
        options = {"batch": 2, "steps": steps, "collate_fn": list, "checkpoints": troupe.Checkpoints(folder)}
        run = Run(node, nn.Linear(1, 1), Shuffled(wrap), **options)
        return [getattr(one, "number", one) for step in run for batch in step for one in batch]

    whole = go(12, "")
    for steps in range(1, 8):
        assert go(steps, tmp_path / str(steps)) + go(12, tmp_path / str(steps)) == whole


def test_a_stream_that_cannot_serve_is_named(node, tmp_path):
    read(node, Counting(), 1, tmp_path)
    for named, source, steps, folder in (
        ("other samples than before", Counting(first=1), 2, tmp_path),
        ("is empty", Counting(length=0), 1, ""),
        ("number of 'steps'", Counting(), 0, ""),
        ("cannot be replayed", iter(Counting()), 1, ""),
        ("DataLoader is no dataset", torch.utils.data.DataLoader(range(9)), 1, ""),
    ):
        with pytest.raises(troupe.Error, match=named):
            read(node, source, steps, folder)
