"""Real processes that are killed, stopped, cut off, added and told to leave."""

import contextlib
import functools
import os
import re
import signal
from pathlib import Path

import pytest
from commands import TROUPE, must_end, program, refusal, run, started, train
from jobs import JOB, Job, undisturbed
from namespaces import hosts

LOOPER = program("test_looper")


@pytest.fixture
def launch():
    undisturbed()
    with contextlib.ExitStack() as stack:
        yield lambda *flags: Job(stack.enter_context(started(TROUPE, "train", "--json", *flags)))


@pytest.mark.parametrize(
    ("layout", "rank"), [(("-n", 3), 0), (("-n", 2, "--shards", 1), 2), (("-n", 2, "--lane", "tcp"), 1)]
)
def test_a_killed_worker_changes_no_bit(launch, layout, rank):
    job = launch(*JOB, *layout).under_way()
    os.kill(job.pids[rank], signal.SIGKILL)
    lost = job.until("lost")
    assert (lost["rank"], lost["left"]) == (rank, False)
    resumed = job.until("resumed")
    assert (resumed["from"], resumed["steps_redone"], resumed["same_bits"]) == ("memory", 0, True)
    job.ends_undisturbed()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_so_does_one_that_is_lost_as_it_starts(launch, number):
    job = launch("--epochs", 4, "-n", 4, "--failure-timeout", 1)
    children = Path(f"/proc/{job.process.pid}/task/{job.process.pid}/children")
    while len(pids := children.read_text().split()) < 2:
        pass
    os.kill(int(pids[0]), number)
    assert job.until("start")["slices"] == 4
    assert job.until("lost")["rank"] == 0
    job.ends_undisturbed()


def test_a_stopped_worker_is_dropped_and_changes_nothing_when_it_wakes(launch):
    job = launch(*JOB, "-n", 3, "--failure-timeout", 1).under_way()
    with must_end(job.pids[:1]):
        os.kill(job.pids[0], signal.SIGSTOP)
        assert job.until("resumed")["trainers"] == 2
        os.kill(job.pids[0], signal.SIGCONT)
    job.ends_undisturbed()


def test_dead_workers_are_replaced_up_to_the_limit(launch):
    job = launch(*JOB, "-n", 2, "--max-restarts", 1).under_way()
    os.kill(job.pids[0], signal.SIGKILL)
    joined = job.until("joined", rank=0)
    job.until("resumed", trainers=2)
    os.kill(joined["pid"], signal.SIGKILL)
    job.until("resumed", trainers=1)
    job.ends_undisturbed()
    assert sum(event["event"] == "joined" for event in job.events) == 1


def test_with_all_copies_gone_it_takes_the_checkpoint_or_starts_afresh(launch, tmp_path):
    saving = launch(
        *JOB, "--max-restarts", 1, "--checkpoint", tmp_path, "--checkpoint-every", 100
    ).under_way()
    os.kill(saving.pids[0], signal.SIGKILL)
    assert saving.until("resumed")["from"] == "checkpoint"
    saving.ends_undisturbed()

    bare = launch(*JOB, "--max-restarts", 1).under_way()
    os.kill(bare.pids[0], signal.SIGKILL)
    assert bare.until("resumed")["from"] == "start"
    bare.ends_undisturbed()

    single = launch(*JOB, "-n", 2, "--copies", 1).under_way()
    os.kill(single.pids[0], signal.SIGKILL)
    assert "is gone, and there is no checkpoint" in single.failure()


def test_hosts_join_and_leave_and_too_few_trainers_wait(launch):
    job = launch(*JOB, "-n", 2, "--min-trainers", 2).under_way()
    os.kill(job.pids[0], signal.SIGTERM)
    assert "has left" in job.until("lost", rank=0)["reason"]
    assert job.until("waiting")["trainers"] == 1
    visitor = launch("--join", job.address, "-n", 1, "--shards", 1)
    job.until("resumed", trainers=2)
    stayer = launch("--join", job.address, *JOB)
    job.until("resumed", trainers=3)
    visitor.process.terminate()
    assert visitor.process.wait(60) == -signal.SIGTERM
    job.ends_undisturbed()
    assert stayer.until("done")["weights_sha256"] == undisturbed()
    assert stayer.process.wait(60) == 0


def test_a_job_that_waits_outlasts_the_draining_of_its_only_host(launch, tmp_path):
    job = launch(*JOB, "--min-trainers", 2, "--checkpoint", tmp_path, "--checkpoint-every", 10**6)
    address = job.until("waiting")["address"]
    spot = launch("--join", address)
    job.under_way()
    os.kill(job.pids[0], signal.SIGTERM)
    assert job.until("lost", rank=0)["left"]
    spot.process.terminate()
    saved = job.until("checkpoint")["step"]
    job.until("waiting", trainers=0)
    assert spot.process.wait(60) == -signal.SIGTERM
    launch("--join", address, "-n", 2)
    assert job.until("resumed", **{"from": "checkpoint"})["step"] == saved >= 469
    job.ends_undisturbed()


def test_a_head_with_no_trainer_says_where_to_join(launch):
    job = launch(*JOB, "-n", 0, "--listen", "127.0.0.1:0")
    launch("--join", job.until("waiting", trainers=0)["address"], "-n", 2)
    job.ends_undisturbed()


def test_a_head_that_has_counted_hosts_waits_for_others_when_they_have_all_gone():
    undisturbed()
    with hosts(1) as (host,), contextlib.ExitStack() as stack:

        def on_host(*flags):
            return Job(stack.enter_context(started(*host.enter, TROUPE, "train", "--json", *flags)))

        job = on_host(*JOB, "-n", 0, "--hosts", 2, "--listen", "127.0.0.1:7000")
        spot = on_host("--join", "127.0.0.1:7000")
        job.under_way()
        spot.process.kill()
        job.until("waiting", trainers=0)
        on_host("--join", "127.0.0.1:7000")
        assert job.until("resumed")["from"] == "start"
        job.ends_undisturbed()


@pytest.mark.parametrize("trainers", [0, 1])
def test_sigterm_before_the_start_is_not_called_a_loss(launch, trainers):
    job = launch(*JOB, "-n", trainers, "--min-trainers", 2, "--listen", "127.0.0.1:0")
    job.until("waiting", trainers=trainers)
    job.process.terminate()
    assert job.process.wait(60) == -signal.SIGTERM
    assert "stopped before it started" in job.process.stderr.read()


def test_a_host_with_other_flags_or_data_cannot_join(launch, blobs):
    job = launch("--epochs", 10**6).under_way()
    assert "--batch is '64' here, and '128' in the job" in refusal(
        "train", "--join", job.address, "--batch", 64
    )
    assert "differs from the job's data" in refusal("train", "--join", job.address, "--data", blobs)
    job.until("epoch")


@pytest.mark.parametrize("whom", ["launcher", "workers"])
def test_when_all_get_sigterm_the_job_saves_and_ends(launch, tmp_path, whom):
    flags = (*JOB, "--checkpoint", tmp_path, "--checkpoint-every", 10**6)
    job = launch(*flags, "-n", 2, "--shards", 1).under_way()
    for pid in [job.process.pid] if whom == "launcher" else job.pids:
        os.kill(pid, signal.SIGTERM)
    saved = job.until("checkpoint")["step"]
    assert job.process.wait(60) == (-signal.SIGTERM if whom == "launcher" else 1)
    start, *_, done = train(*flags, "-n", 2)
    assert 469 <= start["step"] == saved < done["step"]
    assert done["weights_sha256"] == undisturbed()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_with_no_folder_everyone_stops_without_the_head(launch, number):
    job = launch(*JOB, "--failure-timeout", 1, "--min-trainers", 2)
    other = launch("--join", job.until("waiting")["address"])
    with must_end(job.under_way().pids):
        job.process.send_signal(number)
    assert "the launcher" in other.failure()


def test_when_every_launcher_is_killed_the_same_command_resumes(launch, tmp_path):
    flags = (*JOB, "--checkpoint", tmp_path, "--failure-timeout", 1)
    job = launch(*flags, "--min-trainers", 2)
    other = launch("--join", job.until("waiting")["address"])
    job.under_way().until("checkpoint")
    with must_end(job.pids):
        job.process.kill()
        other.process.kill()
    start, *_, done = train(*flags, "-n", 2)
    assert start["step"] > 0
    assert done["weights_sha256"] == undisturbed()


def test_a_launcher_with_no_folder_that_wakes_too_late_ends_too(launch):
    job = launch(*JOB, "--failure-timeout", 0.5, "--min-trainers", 1).under_way()
    with must_end(job.pids):
        job.process.send_signal(signal.SIGSTOP)
    job.process.send_signal(signal.SIGCONT)
    assert "this launcher was silent" in job.failure()


@pytest.mark.parametrize("mode", ["async", "stale:2"])
def test_without_sync_the_event_says_that_the_bits_may_differ(launch, mode):
    job = launch(*JOB, "-n", 3, "--consistency", mode).under_way()
    os.kill(job.pids[0], signal.SIGKILL)
    assert job.until("resumed")["same_bits"] is False
    assert job.until("done")["test_accuracy"] > 0.85


def test_two_hosts_that_cannot_hear_each_other_cost_one_of_them():
    undisturbed()
    with hosts(3) as (head, *others), contextlib.ExitStack() as stack:

        def on(host, *flags):
            return Job(stack.enter_context(started(*host.enter, TROUPE, "train", "--json", *flags)))

        job = on(head, *JOB, "-n", 0, "--min-trainers", 3, "--listen", "0.0.0.0:7000", "--failure-timeout", 1)
        first = on(others[0], "-n", 3, "--join", f"{head.address}:7000")
        job.until("start")
        second = on(others[1], "-n", 3, "--join", f"{head.address}:7000")
        job.until("resumed", trainers=6)
        for host, other in (others, others[::-1]):
            host.do(f"ip neighbour replace {other.address} dev eth0 lladdr 02:00:00:00:00:01")
        job.ends_undisturbed()
        assert sum(event["event"] == "lost" for event in job.events) == 3
        assert sorted(host.process.wait(60) for host in (first, second)) == [0, 1]


@pytest.mark.parametrize("fault", ["partition", "power"])
def test_a_whole_host_is_cut_off_or_dies(fault):
    undisturbed()
    with hosts(2) as (near, far), contextlib.ExitStack() as stack:

        def on(host, *flags):
            words = (*host.enter, TROUPE, "train", "--json", "-n", 2, *flags)
            return Job(stack.enter_context(started(*words)))

        job = on(near, *JOB, "--listen", "0.0.0.0:7000", "--failure-timeout", 1)
        job.until("start")
        other = on(far, "--join", f"{near.address}:7000")
        job.until("resumed", trainers=4)
        far.cut_off() if fault == "partition" else other.process.kill()
        assert job.until("resumed", trainers=2)["from"] == "memory"
        if fault == "partition":
            assert "silent for 1 s" in other.failure()
            far.heal()
        job.ends_undisturbed()


@functools.cache
def loop_weights():
    return run(LOOPER).stdout.split()[-3]


def test_a_loop_of_ones_own_survives_a_freeze():
    with started(TROUPE, "run", "-n", 4, "--failure-timeout", 0.5, "--", LOOPER) as launcher:
        pids = [int(launcher.stdout.readline().split()[-1]) for _ in range(4)]
        os.kill(pids[0], signal.SIGSTOP)
        # The launcher closes its connections to it when it is dropped.
        sockets = Path(f"/proc/{launcher.pid}/fd")
        before = len(list(sockets.iterdir()))
        while len(list(sockets.iterdir())) >= before:
            pass
        os.kill(pids[0], signal.SIGCONT)
        output, errors = launcher.communicate(timeout=300)
    assert launcher.returncode == 0, errors
    assert re.findall(r"weights (\d+) on (\d)", output) == [(loop_weights(), "3")] * 3


def test_the_head_of_a_loop_stays_for_the_hosts_that_have_joined():
    with hosts(1) as (host,):
        words = (*host.enter, TROUPE, "run")
        with started(*words, "-n", 0, "--listen", "127.0.0.1:7000", "--", LOOPER) as head:
            done = run(*words, "-n", 1, "--join", "127.0.0.1:7000", "--", LOOPER)
            assert (done.returncode, head.wait(60)) == (0, 0), done.stderr
    assert re.findall(r"weights (\d+)", done.stdout) == [loop_weights()]


def test_a_replacement_that_comes_too_late_is_no_failure(tmp_path):
    # Rank 1 dies at once, and its replacement waits until rank 0 has finished.
    script = f"""
        [ "$TROUPE_RANK" = 1 ] && mkdir once 2>/dev/null && kill -KILL $$
        [ "$TROUPE_RANK" = 1 ] && read line < finished
        "{LOOPER}" && echo > finished
    """
    os.mkfifo(tmp_path / "finished")
    done = run(TROUPE, "run", "-n", 2, "--max-restarts", 3, "--", "sh", "-c", script, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("the run has ended") == 1


def test_a_process_that_is_lost_in_the_second_run_of_a_program_is_replaced():
    with started(TROUPE, "run", "-n", 3, "--max-restarts", 1, "--", LOOPER, "second") as launcher:
        lines = [launcher.stdout.readline() for _ in range(6)]
        os.kill(int(next(line for line in lines if "under way" in line).split()[-1]), signal.SIGKILL)
        output, errors = launcher.communicate(timeout=300)
    assert launcher.returncode == 0, errors
    assert re.findall(r"weights (\d+) on (\d)", output) == [(loop_weights(), "3")] * 3
    results = re.findall(r"the first run has left (\S+)", "".join(lines) + output)
    assert len(results) == 4
    assert len(set(results)) == 1
    assert float(results[0]) < 0


def test_a_handler_that_outlasts_the_timeout_is_no_death():
    done = run(TROUPE, "run", "-n", 2, "--failure-timeout", 1, "--", LOOPER, "slow")
    assert re.findall(r"weights (\d+) on (\d)", done.stdout) == [(loop_weights(), "2")] * 2


def test_a_loop_that_hangs_is_named_and_killed():
    done = run(TROUPE, "run", "-n", 3, "--", LOOPER, "hang")
    assert done.returncode == 0, done.stderr
    assert re.search(r"dropping rank 1 \(pid \d+ on host \S+\): its loop has hung", done.stderr)
    assert re.findall(r"weights (\d+) on (\d)", done.stdout) == [(loop_weights(), "2")] * 2


def test_a_slice_that_kills_is_named():
    done = run(TROUPE, "run", "-n", 3, "--max-restarts", 20, "--", LOOPER, "poison")
    assert done.returncode == 1
    assert "slice 2 of step 30 kills every process that takes it" in done.stderr
    assert done.stderr.count("was killed by SIGKILL\n") < 10
    assert "slice 2 of step 30" in run(TROUPE, "run", "-n", 2, "--", LOOPER, "poison").stderr.splitlines()[-1]


def test_a_first_trainer_that_is_lost_after_the_loop_fails_the_job():
    done = run(TROUPE, "run", "-n", 2, "--", LOOPER, "unsaved")
    assert done.returncode == 1
    assert "first on rank 0" in done.stderr
