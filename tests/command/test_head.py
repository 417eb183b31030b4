"""Jobs with a folder for checkpoints, whose head is killed, frozen or cut off."""

import contextlib
import functools
import os
import re
import signal
import time

import pytest
from commands import (
    TROUPE,
    finish,
    line_with,
    must_end,
    program,
    read_safetensors,
    refusal,
    run,
    status,
    variables,
)
from commands import weights_hash as hash_of
from jobs import Job
from namespaces import hosts

LOOPER = program("test_looper")
LONG = ("--epochs", 8, "--slices", 4)


@functools.cache
def undisturbed():
    return hash_of(*LONG, "-n", 2)


@functools.cache
def loopers_weights():
    return weights_in(run(LOOPER).stdout)


def weights_in(output):
    return set(re.findall(r"weights (\d+)", output))


@pytest.fixture
def saved(tmp_path):
    return tmp_path / "saved"


@pytest.fixture
def train_on(start, saved):
    """Starts a job on these hosts, and gives their launchers once it is under way."""
    undisturbed()

    def launch(among, *flags):
        words = (TROUPE, "train", "--json")
        own = (*LONG, "--checkpoint", saved, "--hosts", len(among), "--listen", "0.0.0.0:7000", *flags)
        jobs = [Job(start(*among[0].enter, *words, *own))]
        jobs += [Job(start(*host.enter, *words, "--join", f"{among[0].address}:7000")) for host in among[1:]]
        jobs[0].under_way()
        return jobs

    return launch


def successor(saved, jobs, among):
    """The launcher that has the role, and its host, once a launcher other than the first has it."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        newest = max((saved / "job-log").glob("?" * 12))
        with contextlib.suppress(FileNotFoundError):
            head = re.search(rb"host\d", newest.read_bytes())[0].decode()  # The record starts with it.
            for job, host in zip(jobs, among, strict=True):
                if host.name == head:
                    return job, host
        time.sleep(0.01)
    raise AssertionError("nobody has taken the role")


def ends_well(job):
    assert job.until("done")["weights_sha256"] == undisturbed()
    assert job.process.wait(60) == 0


def test_three_hosts_lose_their_head_twice(train_on, saved, tmp_path):
    with hosts(3) as among:
        first, *others = train_on(among, "--save", tmp_path / "weights", "--metrics", "0.0.0.0:9100")
        first.process.kill()
        second, host = successor(saved, others, among[1:])
        second.until("head")
        resumed = second.until("resumed")
        assert (resumed["from"], resumed["trainers"]) == ("memory", 2)
        seen = status(saved, enter=among[0].enter)
        assert ([node["rank"] for node in seen["nodes"]], seen["lost"]) == ([1, 2], 1)
        fetch = "import urllib.request as web; print(web.urlopen('http://127.0.0.1:9100/metrics').read())"
        assert "troupe_total_steps" in run(*host.enter, "python3", "-c", fetch).stdout
        second.process.kill()
        (last,) = (job for job in others if job is not second)
        assert last.until("resumed")["from"] == "memory"
        ends_well(last)
    assert read_safetensors(tmp_path / "weights")
    assert "no training run is writing" in refusal("status", saved)


def test_a_head_that_is_cut_off_is_followed_and_its_side_stops(train_on, saved):
    with hosts(3) as among:
        first, *others = train_on(among, "--failure-timeout", 1)
        among[0].cut_off()
        second, _ = successor(saved, others, among[1:])
        assert second.until("resumed")["from"] == "memory"
        assert "the role of head has gone to" in first.failure()
        assert "resumed" not in first.process.stdout.read()
        for job in others:
            ends_well(job)


def test_a_host_that_is_cut_off_does_not_take_the_role(train_on):
    with hosts(3) as among:
        first, second, third = train_on(among, "--failure-timeout", 1)
        among[1].cut_off()
        assert "the job has dropped this node" in second.failure()
        ends_well(first)
        ends_well(third)


def test_a_frozen_launcher_comes_back_as_one_of_the_hosts(train_on):
    with hosts(2) as among:
        first, second = train_on(among, "--failure-timeout", 1)
        first.process.send_signal(signal.SIGSTOP)
        assert second.until("resumed")["trainers"] == 2
        first.process.send_signal(signal.SIGCONT)
        ends_well(second)
        ends_well(first)


def test_a_lone_launcher_that_wakes_goes_on(start, saved):
    job = Job(start(TROUPE, "train", "--json", *LONG, "--checkpoint", saved, "--failure-timeout", 0.5))
    job.under_way().process.send_signal(signal.SIGSTOP)
    time.sleep(2)
    job.process.send_signal(signal.SIGCONT)
    ends_well(job)


def test_a_host_joins_by_the_folder_and_a_successor_that_is_told_to_end_leaves_the_job_to_it(
    train_on, start, saved
):
    with hosts(3) as among:
        first, second = train_on(among[:2], "--min-trainers", 2)
        first.process.kill()
        second.until("waiting")
        assert "another job is writing" in refusal("train", *LONG, "--checkpoint", saved)
        third = Job(start(*among[2].enter, TROUPE, "train", "--json", "-n", 2, "--join", saved))
        second.until("resumed", trainers=3)
        second.process.terminate()
        assert second.process.wait(60) == -signal.SIGTERM
        assert third.until("resumed")["from"] == "memory"
        ends_well(third)


def test_a_successor_that_is_the_last_host_ends_the_job_when_told_to(train_on, saved):
    with hosts(2) as among:
        first, second = train_on(among, "--min-trainers", 2)
        first.process.kill()
        second.until("waiting")
        second.process.terminate()
        assert second.process.wait(60) == -signal.SIGTERM
    assert "its newest checkpoint is of step" in second.process.stderr.read()
    assert "no training run is writing" in refusal("status", saved)


def test_a_frozen_launcher_with_no_process_comes_back_and_is_watched_meanwhile(train_on, start, saved):
    with hosts(2) as among:
        first, second = train_on(among, "-n", 0, "--failure-timeout", 8)  # Longer than status waits.
        watch = start(*among[1].enter, TROUPE, "status", saved, "--watch")
        line_with(watch.stdout, "RANK")
        first.process.send_signal(signal.SIGSTOP)
        second.until("resumed")
        first.process.send_signal(signal.SIGCONT)
        ends_well(second)
        ends_well(first)
        assert "RANK" in finish(watch)


def test_a_folder_that_is_made_again_gets_a_new_log(train_on, saved, tmp_path):
    with hosts(2) as among:
        first, second = train_on(among)
        saved.rename(tmp_path / "moved")
        while run(*among[0].enter, TROUPE, "status", saved).returncode != 0:
            assert first.process.poll() is None
        first.process.kill()
        ends_well(second)


def test_a_killed_job_resumes_on_a_full_disk(train_on, start, saved):
    saved.mkdir()
    with hosts(1) as (host,):
        host.do(f"mount -t tmpfs -o size=16m tmpfs {saved}")
        (job,) = train_on([host])
        step = job.until("checkpoint")["step"]
        with must_end(job.pids):
            job.process.kill()
        host.do(f"cat /dev/zero > {saved}/filler || true")
        again = Job(start(*host.enter, TROUPE, "train", "--json", *LONG, "--checkpoint", saved))
        assert again.until("start")["step"] >= step
        host.do(f"rm {saved}/filler")
        ends_well(again)


def test_a_host_that_could_not_write_the_result_says_so_when_it_joins(train_on, tmp_path):
    (tmp_path / "out").mkdir()
    with hosts(2) as among:
        among[1].do(f"mount -t tmpfs -o ro tmpfs {tmp_path / 'out'}")
        _, second = train_on(among, "--save", tmp_path / "out" / "weights")
        line_with(second.process.stderr, "--save would fail if this host became the head")


def run_on(start, near, far, mode, saved):
    words, address = ("--", LOOPER, mode, saved), f"{near.address}:7000"
    first = start(*near.enter, TROUPE, "run", "--hosts", 2, "--listen", address, *words)
    second = start(*far.enter, TROUPE, "run", "-n", 2, "--join", address, *words)
    line_with(second.stdout, "under way")
    return first, second


def test_the_launchers_of_troupe_run_go_on_too(start, saved):
    with hosts(2) as among:
        first, second = run_on(start, *among, "plain", saved)
        first.kill()
        assert weights_in(finish(second)) == loopers_weights()


def test_a_second_ctrl_c_for_the_first_launcher_ends_the_whole_job(start, saved):
    with hosts(2) as among:
        first, second = run_on(start, *among, "lag", saved)
        while status(saved, enter=among[0].enter)["step"] < 30:  # Where rank 1 holds the save up.
            pass
        first.send_signal(signal.SIGINT)
        line_with(first.stderr, "Ctrl-C again")
        first.send_signal(signal.SIGINT)
        assert (first.wait(60), second.wait(60)) == (-signal.SIGINT, 1)
        assert "takes the role" not in second.stderr.read()


def rank(start, host, number, saved, mode="plain", inside=(), **more):
    settings = {"TROUPE_SIZE": 3, "TROUPE_ADDRESS": "127.0.0.1:7000", "TROUPE_FAILURE_TIMEOUT": 2, **more}
    own = variables(JOB_COMPLETION_INDEX=number, **settings)
    return start(*host.enter, *inside, LOOPER, mode, saved, env=own)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_under_a_scheduler_the_ranks_go_on_without_rank_0(start, saved, number):
    with hosts(1) as (host,):
        first, *others = (rank(start, host, own, saved) for own in range(3))
        line_with(first.stdout, "under way")
        os.kill(first.pid, number)
        assert [weights_in(finish(process)) for process in others] == [loopers_weights()] * 2
        if number == signal.SIGSTOP:
            files = {file: file.stat().st_mtime_ns for file in saved.rglob("*")}
            os.kill(first.pid, signal.SIGCONT)
            assert first.wait(60) == 3
            assert files == {file: file.stat().st_mtime_ns for file in saved.rglob("*")}


def test_containers_that_share_a_name_and_a_pid_go_on_without_rank_0(start, saved):
    container = ("unshare", "--pid", "--fork", "--kill-child")
    with hosts(1) as (host,):
        first, *others = (rank(start, host, own, saved, inside=container) for own in range(3))
        line_with(first.stdout, "under way 1$")
        first.kill()
        assert [weights_in(finish(process)) for process in others] == [loopers_weights()] * 2


def test_new_pods_find_the_job_wherever_its_head_is(start, saved):
    with hosts(3) as among:
        more = {"KUBERNETES_SERVICE_HOST": "", "TROUPE_ADDRESS": f"{among[0].address}:7000"}
        pods = [rank(start, host, own, saved, "patient", **more) for own, host in enumerate(among)]
        line_with(pods[0].stdout, "under way")
        for lost in (0, 1):  # The second time the role goes to rank 0's new pod.
            pods[lost].kill()
            pods[lost].wait()
            pods[lost] = rank(start, among[lost], lost, saved, "patient", **more)
            line_with(pods[lost].stdout, "is in the loop")
        outputs = list(map(finish, pods))
    assert [weights_in(output) for output in outputs] == [loopers_weights()] * 3
    assert all("on 3" in output for output in outputs)


def test_a_job_on_several_hosts_says_that_it_needs_a_folder_to_outlive_its_head(start):
    with hosts(2) as (near, far):
        words = (TROUPE, "train", "--epochs", 0, "--hosts", 2)
        first = start(*near.enter, *words, "--listen", f"{near.address}:7000")
        start(*far.enter, *words, "--join", f"{near.address}:7000")
        line_with(first.stderr, "no folder for checkpoints, so it ends if host host1 is lost")
