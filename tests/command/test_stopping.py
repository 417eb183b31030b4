"""A job that is told to stop, or fails: what it saves, and what it says."""

import fcntl
import json
import os
import signal
import time

import pytest
from commands import TROUPE, line_with, run


def endless(blobs, folder):
    return "train", "--json", "-n", 2, "--data", blobs, "--epochs", 10**9, "--checkpoint", folder


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def test_the_first_ctrl_c_saves_and_says_so(start, blobs, tmp_path):
    job = start(TROUPE, *endless(blobs, tmp_path), "--checkpoint-every", 10**9, start_new_session=True)
    seen = json.loads(line_with(job.stdout, '.*"epoch":2,.*')[0])["step"]
    os.killpg(job.pid, signal.SIGINT)
    output, errors = job.communicate(timeout=60)
    (saved,) = saved_steps(tmp_path)
    assert (job.returncode, saved >= seen) == (-signal.SIGINT, True)
    assert "Ctrl-C again ends at once" in errors
    assert f"its newest checkpoint is of step {saved}" in errors
    assert json.loads(output.splitlines()[-1])["event"] == "failed"


def test_the_second_ctrl_c_does_not_wait_for_the_save(start, blobs, tmp_path):
    job = start(TROUPE, *endless(blobs, tmp_path), "--failure-timeout", 10**5)
    os.kill(json.loads(job.stdout.readline())["nodes"][1]["pid"], signal.SIGSTOP)  # So no save can end.
    job.send_signal(signal.SIGINT)
    line_with(job.stderr, "Ctrl-C again")
    time.sleep(0.3)  # Sooner, it would count as the same.
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == -signal.SIGINT


def test_a_stalled_reader_does_not_keep_the_job_from_stopping(start, blobs, tmp_path):
    job = start(TROUPE, *endless(blobs, tmp_path))
    fcntl.fcntl(job.stdout, fcntl.F_SETPIPE_SZ, 4096)
    while max(saved_steps(tmp_path), default=0) < 3 * 60:  # The lines of 60 epochs do not fit.
        assert job.poll() is None
    job.terminate()
    assert job.wait(60) == -signal.SIGTERM


@pytest.mark.parametrize(
    ("flags", "status", "reason"), [(("--lr", 1e38), 1, "not finite"), (("--model", "absent"), 2, "absent")]
)
def test_a_failure_is_an_event(blobs, flags, status, reason):
    done = run(TROUPE, "train", "--json", "--data", blobs, *flags)
    last = json.loads(done.stdout.splitlines()[-1])
    assert (done.returncode, last["event"], reason in last["reason"]) == (status, "failed", True)


def test_a_pipe_for_the_weights_that_nobody_reads_does_not_keep_the_job_from_stopping(start, blobs, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    job = start(TROUPE, "train", "--data", blobs, "--epochs", 1, "--save", pipe)
    with open(pipe, "rb"):  # The weights do not fit.
        job.terminate()
        assert job.wait(60) == -signal.SIGTERM
