"""Input that claims or holds too much is refused by a process that may take 400 MB and 10 s of processor."""

import gzip
import resource
import struct

import pytest
from commands import TROUPE, run, train

HUGE = 1 << 40


def cap():
    resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))


def refusal(*words, status=2):
    done = run(TROUPE, *words, preexec_fn=cap)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def write(file, contents, size=None):
    """The file has a hole after its contents, up to `size`."""
    with file.open("wb") as stream:
        stream.write(contents)
        stream.truncate(size)


def npy(shape):
    header = f"{{'descr': '|u1', 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(header)) + header


DATA = {
    "claim": (npy((HUGE, 40)), None, "more than it holds"),
    "gzipped claim": (gzip.compress(npy((HUGE, 40))), None, "more than it holds"),
    "idx claim": (struct.pack(">4I", 0x803, 1 << 31, 5, 8), None, "more than it holds"),
    "overflow": (npy((HUGE, HUGE)), None, "overflows 64 bits"),
    "dimensions": (npy((1,) * 10_000), None, "10000 dimensions"),
    "header": (b"\x93NUMPY\2\0\xff\xff\xff\xff", HUGE, "header claims 4294967295 bytes"),
    "true size": (npy((301, 1 << 24)), len(npy((301, 1 << 24))) + (301 << 24), "memory"),
}


@pytest.mark.parametrize("case", DATA)
def test_data(blobs, case):
    contents, size, cause = DATA[case]
    write(blobs / "train_x.npy", contents, size)
    message = refusal("train", "--data", blobs)
    assert "train_x.npy: " in message
    assert cause in message


MODELS = {
    "size": (b"", HUGE, "at most 4194304 bytes"),
    "nesting": (b"operator { x " + b"{ x " * 500_000, None, "model:1: "),
    "parameter": (
        b'parameter { name: "w" shape: [1000000, 1000000] }',
        None,
        "more than this machine's memory",
    ),
}


@pytest.mark.parametrize("case", MODELS)
def test_model_files(blobs, tmp_path, case):
    contents, size, cause = MODELS[case]
    write(tmp_path / "model", contents, size)
    assert cause in refusal("train", "--data", blobs, "--model", tmp_path / "model")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("manifest.json", "the limit is 100000000"), ("shard-00000.safetensors", f"{HUGE} bytes")],
)
def test_checkpoints(blobs, tmp_path, name, cause):
    train("--data", blobs, "--epochs", 1, "--checkpoint", tmp_path / "saved")
    write(next(tmp_path.glob(f"saved/step-*/{name}")), b"", HUGE)
    assert cause in refusal("checkpoint", "inspect", tmp_path / "saved", status=1)
