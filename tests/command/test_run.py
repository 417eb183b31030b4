import array
import fcntl
import re
import signal
import sys
import termios

import pytest
from commands import TROUPE, must_end, program, refusal, run, started

MEMBER = program("test_member")


def job(*words, flags=()):
    return run(TROUPE, "run", "-n", 3, *flags, "--", *words)


def test_a_program_runs_alone_or_as_a_job():
    assert run(MEMBER).stdout.startswith("rank 0 of 1")
    done = job(MEMBER)
    assert done.returncode == 0
    assert sorted(re.findall(r"\[(\d)\] rank (\d) of 3", done.stdout)) == [(rank, rank) for rank in "012"]


def test_output_comes_in_whole_lines():
    script = "import os\nfor _ in range(3000): os.write(1, os.environ['TROUPE_RANK'].encode() * 30)"
    lines = job(sys.executable, "-c", script).stdout.splitlines()
    assert sorted(lines) == [f"[{rank}] " + rank * 90000 for rank in "012"]


def test_the_first_cause_comes_last():
    done = job(MEMBER, "throw")
    assert done.returncode == 1
    assert re.search(r"first on rank 1 .* status 3; its last message: the first cause\n$", done.stderr)


@pytest.mark.parametrize(("mode", "status"), [("carry-on", 1), ("recover", 0)])
def test_the_others_hear_of_a_loss_and_may_recover(mode, status):
    done = job(MEMBER, mode)
    assert len(re.findall(r"heard: rank 1 \(pid \d+ on host .*\) was lost", done.stdout)) == 2
    assert done.returncode == status


def test_a_rank_that_leaves_and_fails_is_no_loss_to_recover_from():
    assert "first on rank 1" in job(MEMBER, "excuse").stderr


def test_output_that_cannot_be_written_fails_the_job():
    done = run("sh", "-c", f'"{TROUPE}" run -- echo hello >/dev/full')
    assert (done.returncode, "No space left" in done.stderr) == (1, True)


def test_a_stalled_reader_does_not_block_signals():
    with started(TROUPE, "run", "--", "yes") as launcher:
        capacity = fcntl.fcntl(launcher.stdout, fcntl.F_GETPIPE_SZ)
        unread = array.array("i", [0])
        while unread[0] < capacity - 8192:
            fcntl.ioctl(launcher.stdout, termios.FIONREAD, unread)
        launcher.terminate()
        assert launcher.wait(60) == -signal.SIGTERM


def test_fail_fast_stops_the_others():
    done = job(MEMBER, "ignore", flags=["--fail-fast"])
    assert done.returncode == 1
    assert re.search(r"first on rank 1 .* was killed by SIGKILL\n$", done.stderr)


def test_a_process_that_never_joins_is_a_loss_like_any_other():
    done = job("sh", "-c", f'[ "$TROUPE_RANK" = 2 ] && exit 7; exec "{MEMBER}" hear')
    assert done.returncode == 1
    assert len(re.findall(r"heard: rank 2 .* it exited with status 7", done.stdout)) == 2
    assert "first on rank 2" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_signals_reach_every_process(number):
    with started(TROUPE, "run", "-n", 2, "--", MEMBER, "wait") as launcher:
        with must_end([int(launcher.stdout.readline().split()[-1]) for _ in range(2)]):
            launcher.send_signal(number)
        assert launcher.wait(30) == -number


def test_bad_usage():
    assert "no program to run" in refusal("run", "-n", 2)
    assert "cannot run ./absent" in refusal("run", "--", "./absent")


def test_slips_of_the_command_line_are_met_halfway():
    assert "a program goes after '--'" in refusal("run", "-n", 2, "true")
    assert "--fail-fast" in run(TROUPE, "help", "run").stdout
