import gzip
import struct

import numpy as np
import pytest
from commands import TROUPE, refusal, run, weights_hash


def idx(values):
    header = struct.pack(f">HBB{values.ndim}I", 0, 8, values.ndim, *values.shape)
    return header + values.astype(np.uint8).tobytes()


def as_idx(blobs, separator="-", suffix=""):
    folder = blobs.parent / "idx"
    folder.mkdir()
    for part, prefix in (("train", "train"), ("test", "t10k")):
        for axis, name in (("x", f"images{separator}idx3"), ("y", f"labels{separator}idx1")):
            contents = idx(np.load(blobs / f"{part}_{axis}.npy"))
            (folder / f"{prefix}-{name}-ubyte{suffix}").write_bytes(
                gzip.compress(contents) if suffix else contents
            )
    return folder


def rewrite(folder, pattern, change):
    for file in folder.glob(pattern):
        np.save(file, change(np.load(file)))


def trained_on(folder):
    return weights_hash("--data", folder, "--epochs", 1)


@pytest.mark.parametrize("separator", ["-", "."])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_give_what_npy_files_do(blobs, separator, suffix):
    assert trained_on(as_idx(blobs, separator, suffix)) == trained_on(blobs)


@pytest.mark.parametrize(
    ("pattern", "change"),
    [
        ("*_x.npy", np.asfortranarray),
        ("*_x.npy", lambda x: x.reshape(len(x), 1, -1, 2)),
        ("*_x.npy", lambda x: x.astype("f4") / np.float32(255)),
        ("*_x.npy", lambda x: np.asfortranarray((x.astype("f4") / np.float32(255)).astype(">f8"))),
        ("*_y.npy", lambda y: y.astype("f2")),
        ("*_y.npy", lambda y: y.astype(">u2")[:, None]),
        ("*_y.npy", lambda y: np.eye(3, dtype=bool)[y]),
    ],
)
def test_type_shape_and_order_do_not_matter(blobs, pattern, change):
    expected = trained_on(blobs)
    rewrite(blobs, pattern, change)
    assert trained_on(blobs) == expected


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("train_y.npy", lambda y: y[:-1], "it has 300 labels, but train_x.npy has 301 samples"),
        ("test_x.npy", lambda x: x[:, :4], "its samples have 32 values each"),
        ("test_x.npy", lambda x: x.swapaxes(1, 2), "the shape [8, 5], but those of train_x.npy have [5, 8]"),
        ("train_x.npy", lambda x: x[:0], "no samples"),
        ("train_x.npy", lambda x: x * np.nan, "not finite"),
        ("train_x.npy", lambda x: x.astype(complex), "<c16"),
        ("test_y.npy", lambda y: y - 1, "the label of sample 0 is -1"),
        ("test_y.npy", lambda y: y / 2, "the label of sample 1 is 0.5"),
    ],
)
def test_bad_arrays(blobs, name, change, cause):
    rewrite(blobs, name, change)
    message = refusal("train", "--data", blobs)
    assert f"{blobs / name}: " in message
    assert cause in message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda contents: contents[:-1], "truncated"),
        (lambda contents: contents[:6], "ends inside its header"),
        (lambda contents: contents + b"x", "holds more"),
        (lambda contents: contents[:4] + b"\x7f\xff\xff\xff" + contents[8:], "more than it holds"),
        (
            lambda contents: gzip.compress(contents[:4] + b"\x7f\xff\xff\xff" + contents[8:]),
            "more than it holds",
        ),
        (lambda contents: gzip.compress(contents)[:-20], "truncated"),
        (lambda _: b"<html>Not found</html>", "neither an IDX nor an NPY file"),
    ],
)
def test_bad_bytes(blobs, change, cause):
    file = as_idx(blobs) / "train-images-idx3-ubyte"
    file.write_bytes(change(file.read_bytes()))
    message = refusal("train", "--data", file.parent)
    assert f"{file}: " in message
    assert cause in message


def test_missing_files(blobs):
    assert "No such file" in refusal("train", "--data", blobs / "absent")
    assert "it holds neither" in refusal("train", "--data", blobs.parent)
    (blobs / "test_y.npy").unlink()
    assert "test_y.npy: the file is missing" in refusal("train", "--data", blobs)


@pytest.mark.parametrize(
    ("name", "change", "warning"),
    [
        ("test_x.npy", lambda x: x[:, None], ""),
        ("test_x.npy", lambda x: x.reshape(len(x), -1), "taken to be flattened"),
        ("test_x.npy", lambda x: x.astype("f4"), "only uint8 is divided"),
        (
            "train_y.npy",
            lambda y: y + 1,
            "26 of its 77 samples have a label, such as 0, that train_y.npy lacks",
        ),
    ],
)
def test_a_test_set_that_may_not_fit_is_warned_of(blobs, name, change, warning):
    rewrite(blobs, name, change)
    done = run(TROUPE, "train", "--data", blobs, "--epochs", 1)
    assert (done.returncode, bool(done.stderr), warning in done.stderr) == (0, bool(warning), True), (
        done.stderr
    )


def save_each(folder, arrays):
    for (part, axis), values in arrays.items():
        np.save(folder / f"{axis.upper()}_{part}.npy", values)


def save_each_zipped(folder, arrays):
    for (part, axis), values in arrays.items():
        np.savez_compressed(folder / f"{part}_{axis}.npz", values)


def save_by_part(folder, arrays):
    for part in ("train", "test"):
        np.savez(folder / f"{part}.npz", X=arrays[part, "x"], y=arrays[part, "y"])


def save_together(folder, arrays):
    np.savez_compressed(
        folder / "all.npz", **{f"{axis}_{part}": values for (part, axis), values in arrays.items()}
    )
    return folder / "all.npz"


def arrays_in(folder):
    return {
        (part, axis): np.load(folder / f"{part}_{axis}.npy") for part in ("train", "test") for axis in "xy"
    }


@pytest.mark.parametrize("save", [save_each, save_each_zipped, save_by_part, save_together])
def test_other_names_and_npz_files_give_what_npy_files_do(blobs, tmp_path, save):
    (folder := tmp_path / "other").mkdir()
    places = {folder, save(folder, arrays_in(blobs)) or folder}
    assert {trained_on(place) for place in places} == {trained_on(blobs)}


def test_bad_archives(blobs, tmp_path):
    (folder := tmp_path / "other").mkdir()
    save_by_part(folder, arrays_in(blobs))
    contents = (folder / "train.npz").read_bytes()
    (folder / "train.npz").write_bytes(contents[:999] + bytes([contents[999] ^ 1]) + contents[1000:])
    assert "train.npz/X.npy: its zipped data is corrupt" in refusal("train", "--data", folder)
    save_together(folder, arrays_in(blobs))
    assert "could both be meant" in refusal("train", "--data", folder)
    (folder / "train.npz").write_bytes(contents[:-30])
    assert "train.npz: cannot open it as an NPZ file" in refusal("train", "--data", folder)


def test_arrays_that_are_passed_over_are_named(blobs):
    np.save(blobs / "X_train.npy", np.eye(3))
    assert "train_x.npy is read, and not" in run(TROUPE, "train", "--data", blobs, "--epochs", 0).stderr
    np.savez(blobs / "other.npz", images=np.eye(3), labels=np.arange(3))
    assert "are other.npz/images.npy, other.npz/labels.npy" in refusal("train", "--data", blobs / "other.npz")
