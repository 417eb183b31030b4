import hashlib
import io
import json
import os
import resource
import shutil
import signal
import threading

import numpy as np
import pytest
from commands import TROUPE, program, read_safetensors, refusal, run, started, train, weights_hash


def events_of(kind, events):
    return [event for event in events if event["event"] == kind]


def contents_of(folder):
    return {file: file.read_bytes() for file in folder.glob("*/*") if file.parent.name != "job-log"}


def kill_after_a_checkpoint(*flags):
    with started(TROUPE, "train", "--json", *flags, start_new_session=True) as job:
        saved = next(event for event in map(json.loads, job.stdout) if event["event"] == "checkpoint")
        os.killpg(job.pid, signal.SIGKILL)
    return saved["step"]


@pytest.fixture
def finished(blobs, tmp_path):
    """The flags, the folder and the hash of a run that has checkpoints of steps 6, 9 and 12."""
    folder = tmp_path / "saved"
    flags = ("--data", blobs, "--epochs", 4, "--checkpoint", folder)
    return flags, folder, weights_hash(*flags, "-n", 2)


def test_a_killed_run_resumes_with_another_n_and_ends_as_an_unbroken_one(tmp_path):
    unbroken = train("--epochs", 2, "-n", 2)
    flags = ("--epochs", 2, "--checkpoint", tmp_path, "--checkpoint-every", 50)
    kill_after_a_checkpoint(*flags, "-n", 2)
    promised = kill_after_a_checkpoint(*flags, "-n", 1, "--shards", 2)
    start, resumed, *rest = train(*flags, "-n", 3, "--lane", "tcp")
    assert 100 <= promised <= start["step"] < 938
    assert start["slices"] == 2
    how = {"from": "checkpoint", "steps_redone": 0, "same_bits": True}
    assert resumed == {"event": "resumed", "step": start["step"], "trainers": 3, **how}
    assert rest[-1] == unbroken[-1]
    losses = [[epoch["loss"] for epoch in events_of("epoch", events)] for events in (rest, unbroken)]
    assert losses[0] == losses[1][-len(losses[0]) :]
    assert events_of("checkpoint", rest)[-1]["path"] == str(tmp_path / "step-000000000938")


@pytest.mark.parametrize("mode", ["async", "stale:2"])
def test_without_sync_fashion_mnist_reaches_87_percent(mode):
    assert train("-n", 2, "--consistency", mode)[-1]["test_accuracy"] >= 0.87


def test_damage_is_reported_and_the_newest_whole_checkpoint_is_used(finished):
    flags, folder, expected = finished
    with open(folder / "step-000000000012/shard-00001.safetensors", "r+b") as file:
        file.seek(-1, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    (folder / "step-000000000009/state.safetensors").unlink()
    (folder / "draft-000000000015-0123456789abcdef").mkdir()

    inspected = run(TROUPE, "checkpoint", "inspect", "--json", folder)
    assert inspected.returncode == 1
    assert [json.loads(line)["whole"] for line in inspected.stdout.splitlines()] == [False, False, True]

    done = run(TROUPE, "train", "--json", *flags)
    events = [json.loads(line) for line in done.stdout.splitlines()]
    assert (events[0]["step"], events[-1]["weights_sha256"]) == (6, expected)
    assert "shard-00001.safetensors: its checksum is wrong" in done.stderr
    assert "state.safetensors: No such file or directory" in done.stderr
    assert "is a save that did not finish" in done.stderr
    assert (folder / "step-000000000012.damaged/manifest.json").exists()
    assert run(TROUPE, "checkpoint", "inspect", folder).returncode == 0


def test_if_none_is_whole_the_run_stops_and_deletes_nothing(finished):
    flags, folder, _ = finished
    for manifest in folder.glob("*/manifest.json"):
        manifest.unlink()
    before = contents_of(folder)
    done = run(TROUPE, "train", *flags)
    assert (done.returncode, done.stdout) == (1, "")
    assert "is whole, and nothing was deleted" in done.stderr
    assert contents_of(folder) == before


def test_a_disk_that_takes_no_more_is_reported_and_training_goes_on(finished):
    flags, folder, expected = finished
    for step in ("09", "12"):
        shutil.rmtree(folder / f"step-0000000000{step}")
    before = contents_of(folder)

    def limit_files():  # Shared memory counts too, so this is between a lane's rings and one shard's file.
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    done = run(TROUPE, "train", "--json", "--lane", "tcp", *flags, preexec_fn=limit_files)
    finished, failed = map(json.loads, done.stdout.splitlines()[-2:])
    assert (finished["weights_sha256"], failed["event"]) == (expected, "failed")
    assert "saving the checkpoint of step 9" in done.stderr
    assert "its last checkpoint was not saved" in done.stderr
    assert done.returncode == 1
    assert contents_of(folder) == before


def test_flags_that_would_change_the_result_are_refused_by_name(finished, blobs):
    flags, folder, _ = finished
    before = contents_of(folder)
    for flag, value in (
        ("--lr", 0.1),
        ("--optimizer", "sgd"),
        ("--batch", 64),
        ("--slices", 3),
        ("--seed", 1),
        ("--consistency", "async"),
    ):
        assert f"{flag[2:]} was" in refusal("train", *flags, flag, value)
    np.save(blobs / "train_y.npy", np.load(blobs / "train_y.npy")[::-1])
    assert "--data was" in refusal("train", *flags)
    assert contents_of(folder) == before


def test_two_jobs_cannot_write_one_folder(blobs, tmp_path):
    flags = (
        "--data",
        blobs,
        "--epochs",
        10**9,
        "--checkpoint",
        tmp_path / "saved",
        "--checkpoint-every",
        10**9,
    )
    with started(TROUPE, "train", "--json", *flags) as job:
        job.stdout.readline()
        assert "another job is writing checkpoints" in refusal("train", *flags)
    with started(TROUPE, "train", "--json", *flags) as job:  # The first was killed, and left its lock file.
        assert json.loads(job.stdout.readline())["event"] == "start"


def test_a_node_that_sees_another_folder_is_found_at_the_start(tmp_path):
    (tmp_path / "0").mkdir()
    (tmp_path / "1").mkdir()
    done = run(
        TROUPE,
        "run",
        "-n",
        2,
        "--",
        "sh",
        "-c",
        f"cd $TROUPE_RANK; exec {program('test_saver')} /proc/self/cwd/saved",
        cwd=tmp_path,
    )
    assert done.returncode == 1
    assert "the shard on rank 1 does not see the same folder /proc/self/cwd/saved" in done.stderr


def test_export_gives_the_weights_that_were_hashed(finished, tmp_path):
    _, folder, expected = finished
    for source, is_final in ((folder, True), (folder / "step-000000000009", False)):
        assert run(TROUPE, "checkpoint", "export", source, tmp_path / "weights").returncode == 0
        tensors = read_safetensors(tmp_path / "weights")
        assert tensors["fc1.weight"].shape == (256, 40)
        digest = hashlib.sha256(b"".join(tensor.tobytes() for tensor in tensors.values())).hexdigest()
        assert (digest == expected) == is_final
    assert "holds no checkpoint" in refusal("checkpoint", "export", tmp_path, tmp_path / "weights")
    assert "does not exist" in refusal("checkpoint", "inspect", tmp_path / "missing")
    for inside in ("step-000000000012/x", "step-000000000009/shard-00000.safetensors"):
        assert "inside the checkpoint" in refusal("checkpoint", "export", folder, folder / inside)


def test_a_folder_can_be_read_while_its_job_replaces_the_checkpoints(blobs, tmp_path):
    folder = tmp_path / "saved"
    flags = ("--data", blobs, "--epochs", 10**9, "--checkpoint", folder, "--checkpoint-every", 1)
    with started(TROUPE, "train", "--json", *flags) as job:
        next(line for line in job.stdout if '"checkpoint"' in line)
        threading.Thread(target=shutil.copyfileobj, args=(job.stdout, io.StringIO())).start()
        for words in [("inspect", folder), ("export", folder, tmp_path / "weights")] * 15:
            done = run(TROUPE, "checkpoint", *words)
            assert (done.returncode, "damaged" in done.stderr) == (0, False), done.stdout + done.stderr


def test_export_merges_the_rows_of_all_shards_by_key(tmp_path):
    assert run(TROUPE, "run", "-n", 3, "--", program("test_saver"), tmp_path / "saved").returncode == 0
    assert "rows of 'table': 300000" in run(TROUPE, "checkpoint", "inspect", tmp_path / "saved").stdout
    assert run(TROUPE, "checkpoint", "export", tmp_path / "saved", tmp_path / "weights").returncode == 0
    tensors = read_safetensors(tmp_path / "weights")
    np.testing.assert_array_equal(tensors["table.keys"], np.arange(300_000))
    np.testing.assert_array_equal(tensors["table"], -np.arange(300_000 * 5).reshape(-1, 5))
    np.testing.assert_array_equal(tensors["half"], np.full(5000, 1.5, "f2"), strict=True)


def test_saved_weights_keep_the_mode_and_the_link_of_the_file_that_they_replace(blobs, tmp_path):
    for mode in (0o600, 0o664, 0o444):
        (file := tmp_path / f"{mode:o}").touch()
        file.chmod(mode)
        train("--data", blobs, "--epochs", 0, "--save", file)
        assert (file.stat().st_mode & 0o777, file.stat().st_size > 0) == (mode, True)
    (link := tmp_path / "link").symlink_to("to come")
    train("--data", blobs, "--epochs", 0, "--save", link)
    assert link.is_symlink()
    assert (tmp_path / "to come").read_bytes() == file.read_bytes()


def test_a_checkpoint_that_cannot_be_read_is_not_called_damaged(finished):
    flags, folder, digest = finished
    file = folder / "step-000000000012/shard-00000.safetensors"
    aside = file.rename(folder / "aside")
    file.symlink_to(file.name)  # It cannot be opened, even by root.
    done = run(TROUPE, "train", *flags)
    assert (done.returncode, "reading the checkpoint" in done.stderr) == (1, True)
    aside.replace(file)
    events = train(*flags)
    assert (events[0]["step"], events[-1]["weights_sha256"]) == (12, digest)
