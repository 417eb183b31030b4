import hashlib
import json
import os
import pty
import re
import signal
import subprocess

import numpy as np
import pytest
from commands import TROUPE, must_end, read_safetensors, refusal, run, started, train, weights_hash


def test_fashion_mnist_reaches_88_percent():
    start, *epochs, done = train("-n", 2)
    assert (start["event"], start["step"], start["slices"]) == ("start", 0, 2)
    assert start["address"].startswith("127.0.0.1:")
    assert [(node["rank"], node["role"]) for node in start["nodes"]] == [(0, "trainer"), (1, "trainer")]
    assert [(epoch["epoch"], epoch["step"]) for epoch in epochs] == [(n, 469 * n) for n in range(1, 11)]
    assert epochs[-1]["loss"] < epochs[0]["loss"] / 2
    assert (done["event"], done["step"]) == ("done", 4690)
    assert done["test_accuracy"] >= 0.88


@pytest.mark.parametrize(("slices", "batch"), [(8, 128), (3, 50), (13, 7)])
def test_the_weights_depend_on_the_slices_alone(blobs, slices, batch):
    job = ("--data", blobs, "--epochs", 2, "--batch", batch)
    hashes = {
        weights_hash(*job, "--slices", slices, "-n", trainers, "--lane", lane, "--shards", shards)
        for trainers in (1, 2, 3, 5)
        for lane in ("shm", "tcp")
        for shards in (0, 2)
    }
    assert len(hashes) == 1
    assert weights_hash(*job, "--slices", 2) not in hashes
    assert weights_hash(*job, "--slices", slices, "--seed", 1) not in hashes


def test_the_same_holds_on_fashion_mnist():
    job = ("--epochs", 1, "--slices", 8)
    assert weights_hash(*job) == weights_hash(*job, "-n", 3, "--shards", 2)


def test_saved_weights_are_the_hashed_ones_and_give_the_accuracy(blobs, tmp_path):
    done = train("--data", blobs, "--epochs", 1, "--lr", 1e-4, "--save", tmp_path / "model")[-1]
    saved = read_safetensors(tmp_path / "model")
    assert saved["fc1.weight"].shape == (256, 40)
    assert all(tensor.dtype == "<f4" for tensor in saved.values())
    flat = b"".join(tensor.tobytes() for tensor in saved.values())
    assert hashlib.sha256(flat).hexdigest() == done["weights_sha256"]
    scores = np.load(blobs / "test_x.npy").reshape(77, 40) / 255
    for layer in ("fc1", "fc2", "fc3"):
        scores = np.maximum(scores, 0) @ saved[f"{layer}.weight"].T + saved[f"{layer}.bias"]
    assert np.mean(scores.argmax(1) == np.load(blobs / "test_y.npy")) == done["test_accuracy"]


def test_sgd_on_unequal_slices_is_one_full_batch_step(blobs, tmp_path):
    job = ("--data", blobs, "--optimizer", "sgd", "--lr", 0.5, "--batch", 301)
    train(*job, "--epochs", 0, "--save", tmp_path / "before")
    train(*job, "--epochs", 1, "--slices", 8, "-n", 3, "--save", tmp_path / "after")
    before, after = read_safetensors(tmp_path / "before"), read_safetensors(tmp_path / "after")
    layers = ("fc1", "fc2", "fc3")
    values = [np.load(blobs / "train_x.npy").reshape(301, 40) / 255]
    for layer in layers:
        values.append(np.maximum(values[-1], 0) @ before[f"{layer}.weight"].T + before[f"{layer}.bias"])
    scores = np.exp(values.pop())
    slope = (scores / scores.sum(1, keepdims=True) - np.eye(3)[np.load(blobs / "train_y.npy")]) / 301
    for layer, given in zip(layers[::-1], values[::-1], strict=True):
        weight = before[f"{layer}.weight"]
        expected = weight - 0.5 * slope.T @ np.maximum(given, 0)
        np.testing.assert_allclose(after[f"{layer}.weight"], expected, atol=1e-6)
        np.testing.assert_allclose(after[f"{layer}.bias"], -0.5 * slope.sum(0), atol=1e-6)
        slope = (slope @ weight) * (given > 0)


def test_a_loss_that_is_not_finite_gives_the_step_and_a_hint(blobs, tmp_path):
    flags = ("-n", 3, "--optimizer", "sgd", "--lr", 1e30, "--save", tmp_path / "model")
    done = run(TROUPE, "train", "--data", blobs, *flags)
    assert done.returncode == 1
    assert re.fullmatch(r"troupe: step 1: .*not finite.*lower learning rate.*\n", done.stderr)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("-n", "-1"), "-n: '-1' is not a whole number"),
        (("-n", "0"), "-n: 0 needs --listen"),
        (("-n", "0", "--listen", "127.0.0.1:0"), "-n: 0 needs --slices"),
        (("--failure-timeout", "0"), "--failure-timeout: 0 is not from"),
        (("--listen", "127.0.0.1"), "--listen: '127.0.0.1' is not HOST:PORT"),
        (("--join", "::1:7000"), "an IPv6 host stands in square brackets"),
        (("--listen", "127.0.0.1:70000"), "is not HOST:PORT"),
        (("--hosts", "2"), "--hosts needs --listen"),
        (("--ports", "9-7"), "--ports: '9-7' is not FIRST-LAST"),
        (("--token-file", "missing"), "reading the secret in missing: No such file"),
        (("--tls", "missing"), "missing/ca.crt as PEM certificates: No such file"),
        (("--trace", "missing/trace"), "writing the timeline to missing/trace"),
        (("--log", "loud"), "unknown level 'loud'"),
        (("--batch", "1e3"), "--batch"),
        (("--lr", "nan"), "--lr"),
        (("--epoch", "1"), "--epoch"),
        (("--optimizer", "lion"), "'lion' is not one of"),
        (("--consistency", "stale"), "--consistency: 'stale' is not sync"),
        (("--checkpoint-every", "5"), "requires --checkpoint"),
        (("--checkpoint", "/dev/null/x"), "cannot write checkpoints to /dev/null/x"),
        (("--lane", "udp"), "unknown lane 'udp'"),
        (("--device", "gpu:7"), "present: /job:troupe/replica:0/task:0/device:CPU:0"),
        (("--save", "missing/model"), "cannot save to missing/model"),
    ],
)
def test_bad_flags(blobs, flags, cause):
    assert cause in refusal("train", "--data", blobs, *flags)


def test_a_terminal_gets_a_bar_and_a_pipe_plain_lines(blobs):
    assert "\r" not in run(TROUPE, "train", "--data", blobs).stdout
    terminal, line = pty.openpty()
    with subprocess.Popen([TROUPE, "train"], stdout=line) as job:
        os.close(line)
        shown = b""
        while b" left" not in shown:
            shown += os.read(terminal, 4096)
        job.terminate()
    os.close(terminal)
    assert re.search(rb"epoch \d+/10 \[[#-]+\] +\d+%  loss [\d.]+  \d+ samples/s  \d+:\d\d left", shown)


@pytest.fixture
def endless(blobs, tmp_path):
    """A job that is under way, and its workers' pids. They must all end, and leave nothing."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    flags = ("--json", "-n", 2, "--shards", 1, "--data", blobs, "--epochs", 10**9, "--save", "model")
    options = {"cwd": scratch, "env": {**os.environ, "TMPDIR": scratch}, "start_new_session": True}
    with started(TROUPE, "train", *flags, **options) as job:
        pids = [node["pid"] for node in json.loads(job.stdout.readline())["nodes"]]
        assert json.loads(job.stdout.readline())["event"] == "epoch"
        for pid in (job.pid, *pids):
            with open(f"/proc/{pid}/maps") as maps:  # Memory with no name cannot be left behind.
                assert all("/memfd:" in entry for entry in maps if " rw-s " in entry)
        with must_end(pids):
            yield job, pids
    assert not list(scratch.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_ending_the_launcher_ends_everything(endless, number):
    job, _ = endless
    (os.killpg if number == signal.SIGINT else os.kill)(job.pid, number)
    job.communicate(timeout=30)
    assert job.returncode == -number
