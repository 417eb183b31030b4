"""Running what the build has made."""

import contextlib
import json
import os
import re
import select
import subprocess
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TEST_TROUPE_BUILD", ROOT / "build"))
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
    entries = json.loads(contents[8:start])
    entries.pop("__metadata__", None)
    for name, entry in entries.items():
        first, end = entry["data_offsets"]
        kind = {"F16": "<f2", "F32": "<f4", "U64": "<u8"}[entry["dtype"]]
        tensors[name] = np.frombuffer(contents[start + first : start + end], kind).reshape(entry["shape"])
    return tensors


def refusal(*words):
    """The one message of a command whose input is bad."""
    done = run(TROUPE, *words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


def line_with(stream, pattern):
    """Reads up to the first line that matches, and gives the match."""
    seen = []
    for line in stream:
        seen.append(line)
        if found := re.search(pattern, line):
            return found
    raise AssertionError(f"no '{pattern}' in {seen}")


def finish(process):
    """The output of a process that succeeds."""
    output, errors = process.communicate(timeout=LIMIT)
    assert process.returncode == 0, errors
    return output


def status(address, *flags, enter=()):
    done = run(*enter, TROUPE, "status", address, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def status_when(address, condition, *flags):
    """The first status that meets the condition."""
    deadline = time.monotonic() + 120
    while not condition(seen := status(address, *flags)):
        assert time.monotonic() < deadline, seen
    return seen


def variables(**added):
    return {**os.environ, **{name: str(value) for name, value in added.items()}}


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
