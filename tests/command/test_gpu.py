import json
import os

import pytest
from commands import TROUPE, program, run, train

WITH_FAKES = program("test_troupe_with_fake_gpus")
NO_GPU = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}


def train_with_fakes(*flags):
    done = run(WITH_FAKES, "train", "--json", *flags)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def test_without_a_gpu_devices_says_why():
    done = run(TROUPE, "devices", env=NO_GPU)
    assert done.returncode == 0
    assert done.stdout.splitlines()[-1].startswith(
        ("No GPU: no ", "No GPU: this build", "No GPU: the NVIDIA")
    )
    assert [device["type"] for device in json.loads(run(TROUPE, "devices", "--json", env=NO_GPU).stdout)] == [
        "CPU"
    ]


@pytest.mark.parametrize("flag", ["--device", "--shard-device"])
def test_without_a_gpu_asking_for_one_is_bad_input(blobs, flag):
    reason = run(TROUPE, "devices", env=NO_GPU).stdout.splitlines()[-1].removeprefix("No GPU: ")
    done = run(TROUPE, "train", "--data", blobs, flag, "gpu", env=NO_GPU)
    assert (done.returncode, done.stdout) == (2, "")
    assert f"{flag}: no device fits '/device:GPU:*': {reason}" in done.stderr


def test_gpus_are_listed_first():
    listed = json.loads(run(WITH_FAKES, "devices", "--json").stdout)
    assert [(device["type"], device["priority"]) for device in listed] == [
        ("GPU", 210),
        ("GPU", 210),
        ("CPU", 60),
    ]


def test_shards_on_a_gpu_change_no_bit(blobs):
    flags = ("--data", blobs, "--epochs", 2, "--slices", 4, "--device", "cpu")
    on_gpu = train_with_fakes(*flags, "-n", 2, "--shards", 2, "--shard-device", "gpu")
    assert on_gpu[-1] == train(*flags)[-1]


def test_training_on_a_gpu_learns_as_on_a_cpu_and_has_the_same_bits_on_any_layout(blobs):
    flags = ("--data", blobs, "--epochs", 3, "--slices", 4)
    alone = train_with_fakes(*flags, "--device", "gpu")
    on_cpu = train(*flags, "--device", "cpu")
    assert [epoch["loss"] for epoch in alone[1:-1]] == pytest.approx(
        [epoch["loss"] for epoch in on_cpu[1:-1]], 1e-3
    )
    assert train_with_fakes(*flags, "-n", 3)[-1] == alone[-1]
    assert (
        train_with_fakes(*flags, "-n", 2, "--shards", 1, "--shard-device", "cpu", "--lane", "tcp")[-1]
        == alone[-1]
    )


def test_the_benchmark_runs_and_checks_its_results():
    done = run(program("bench_gpu"), 2048, "fake")
    assert done.returncode == 0, done.stderr
    assert {"copy", "adam on 1000 tensors", "sum of 8 and adam"} < {
        line.split("\t")[0] for line in done.stdout.splitlines()
    }
