"""Running what the build has made."""

import contextlib
import json
import os
import select
import subprocess
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TROUPE_TEST_BUILD", ROOT / "build"))
TROUPE = BUILD / "bin" / "troupe"
LIMIT = 600


def program(name):
    return BUILD / "bin" / name


def run(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=LIMIT, **options)


def train(*flags):
    """The events of a run that succeeds."""
    done = run(TROUPE, "train", "--json", *flags)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def weights_hash(*flags):
    return train(*flags)[-1]["weights_sha256"]


def read_safetensors(path):
    contents = path.read_bytes()
    start = 8 + int.from_bytes(contents[:8], "little")
    tensors = {}
    for name, entry in json.loads(contents[8:start]).items():
        first, end = entry["data_offsets"]
        kind = {"F16": "<f2", "F32": "<f4", "U64": "<u8"}[entry["dtype"]]
        tensors[name] = np.frombuffer(contents[start + first : start + end], kind).reshape(entry["shape"])
    return tensors


def refusal(*words):
    """The one message of a command whose input is bad."""
    done = run(TROUPE, *words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


@contextlib.contextmanager
def started(*words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(list(map(str, words)), text=True, **pipes, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def must_end(pids):
    """Checks that these processes, which are running now, end during the block or after it."""
    handles = [os.pidfd_open(pid) for pid in pids]
    yield
    for handle in handles:
        assert select.select([handle], [], [], 30)[0], "a process was left behind"
        os.close(handle)
