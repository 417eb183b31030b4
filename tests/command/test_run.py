import array
import fcntl
import os
import re
import resource
import signal
import sys
import termios

import pytest
from commands import TROUPE, finish, must_end, program, refusal, run, started, variables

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


@pytest.mark.parametrize(("mode", "status"), [("carry-on", 1), ("recover", 0), ("supervise", 0)])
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


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_program_behind_a_script_ends_with_the_job(number):
    with started(TROUPE, "run", "-n", 2, "--", "sh", "-c", f'"{MEMBER}" wait; exit $?') as launcher:
        with must_end([int(launcher.stdout.readline().split()[-1]) for _ in range(2)]):
            launcher.send_signal(number)
            if number == signal.SIGINT:  # A shell may wait for its program before it acts on the first.
                while launcher.poll() is None:
                    launcher.send_signal(number)
        assert launcher.wait(30) == -number


def test_a_helper_outlives_a_job_that_ends_well():
    pid = int(run(TROUPE, "run", "--", "sh", "-c", "sleep 60 >/dev/null 2>&1 & echo $!").stdout.split()[-1])
    with must_end([pid]):
        os.kill(pid, signal.SIGKILL)


def test_lines_and_progress_bars_show_while_the_program_runs(start):
    script = "import sys; print('loss'); print('\\r1 of 2', end=''); sys.stdin.read(); print('\\r2 of 2')"
    plain = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    launcher = start(TROUPE, "run", "--", sys.executable, "-c", script, stdin=-1, env=plain)
    expected = b"[0] loss\n\r[0] 1 of 2"
    assert launcher.stdout.buffer.read(len(expected)) == expected
    assert finish(launcher).endswith("[0] 2 of 2\n")


def test_each_process_gets_its_share_of_threads_unless_the_user_has_chosen():
    def threads(count, environment):
        words = (TROUPE, "run", "-n", count, "--", "printenv", "OMP_NUM_THREADS")
        return {line.split()[-1] for line in run(*words, env=environment).stdout.splitlines()}

    unset = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    (alone,) = threads(1, unset)
    assert threads(2, unset) == {str(max(int(alone) // 2, 1))}
    assert threads(2, variables(OMP_NUM_THREADS=7)) == {"7"}


@pytest.mark.parametrize("hard", [4096, 24])
def test_a_low_limit_on_open_files_is_raised_or_named(hard):
    words = (TROUPE, "run", "-n", 4, "--connect-timeout", 2, "--", MEMBER)
    done = run(*words, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (22, hard)))
    assert done.returncode == 0 if hard > 24 else "limit on open files" in done.stderr


def test_a_listing_that_cannot_be_written_fails():
    for words in ("ops", "devices --json", "--help"):
        done = run("sh", "-c", f'"{TROUPE}" {words} >/dev/full')
        assert (done.returncode, "writing to standard output" in done.stderr) == (1, True)


def test_a_reader_that_the_shell_has_started_outlives_a_job_that_fails():
    done = run("bash", "-c", f'exec "{TROUPE}" run -- false 2> >(sleep 0.5; cat)')
    assert (done.returncode, "the job failed" in done.stdout) == (1, True)
