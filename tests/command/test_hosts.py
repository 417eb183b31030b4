"""Jobs on several hosts, under Troupe's own launcher."""

import functools
import json
import re
import signal
import socket
import sys

import pytest
from commands import TROUPE, finish, line_with, program, refusal, run, status, variables, weights_hash
from namespaces import hosts

JOB = ("--epochs", 1, "--batch", 512)
MEMBER = program("test_member")
LOOPER = program("test_looper")


@functools.cache
def on_one_host():
    return weights_hash(*JOB, "-n", 2, "--slices", 4)


def train_on(start, layout, *flags):
    """Starts each host with its own flags, in that order, and checks that all end with the right weights."""
    jobs = [start(*host.enter, TROUPE, "train", "--json", *JOB, *flags, *own) for host, *own in layout]
    events = [[json.loads(line) for line in finish(job).splitlines()] for job in jobs]
    assert [own[-1]["weights_sha256"] for own in events] == [on_one_host()] * len(jobs)
    assert not any(event["event"] in ("lost", "joined") for own in events for event in own)
    return events


def listening(start, *flags):
    head = start(TROUPE, "run", "--listen", "127.0.0.1:0", "--log", "info", *flags)
    return head, line_with(head.stderr, r"the job is at (\S+)")[1]


@pytest.mark.parametrize("encrypted", [False, True])
def test_three_hosts_in_any_order_train_to_the_hash_of_one(start, tmp_path, encrypted):
    assert run(TROUPE, "certs", tmp_path, "host1", "host2", "host3").returncode == 0
    with hosts(3) as (first, second, third):
        address = f"{first.address}:7000"
        layout = [
            (third, "--join", address),
            (first, "-n", 2, "--listen", address),
            (second, "--join", address),
        ]
        layout = [(host, *own, *(["--tls", tmp_path / host.name] * encrypted)) for host, *own in layout]
        begun = train_on(start, layout, "--hosts", 3)[1][0]
    assert (begun["slices"], [node["rank"] for node in begun["nodes"]]) == (4, [0, 1, 2, 3])


def test_hosts_with_unlike_numbers_of_lane_threads_train_to_the_same_hash(start):
    with hosts(3) as (first, second, third):
        address = f"{first.address}:7000"
        layout = [
            (first, "-n", 2, "--listen", address, "--lane-threads", 1),
            (second, "--join", address, "--lane-threads", 4),
            (third, "--join", address, "--lane-threads", 3),
        ]
        train_on(start, layout, "--hosts", 3)


def test_a_link_between_hosts_has_a_connection_for_each_lane_thread(start):
    with hosts(2) as (first, second):
        address = f"{first.address}:7000"
        flags = ("--ports", 7001, "--lane-threads", 4, "--", MEMBER, "wait")
        head = start(*first.enter, TROUPE, "run", "--listen", address, "--hosts", 2, *flags)
        start(*second.enter, TROUPE, "run", "--join", address, *flags)
        line_with(head.stdout, "rank")
        listed = run(*first.enter, "ss", "--no-header", "--tcp", "state", "established", "sport", ":7001")
    assert len(listed.stdout.splitlines()) == 4 + 1  # One is for heartbeats.


def test_a_head_with_no_process_and_a_host_with_only_shards(start):
    with hosts(3) as (first, second, third):
        address = f"{first.address}:7000"
        layout = [
            (first, "-n", 0, "--hosts", 3, "--listen", address),
            (second, "-n", 0, "--shards", 1, "--join", address),
            (third, "-n", 4, "--join", address),
        ]
        train_on(start, layout)


def test_ipv6_alone(start):
    with hosts(2) as (first, second):
        for host in (first, second):
            host.add_ipv6()
            host.do("ip -4 address flush dev eth0")
        address = f"[{first.address6}]:7000"
        train_on(start, [(first, "--listen", address), (second, "--join", address)], "-n", 2, "--hosts", 2)


def test_a_name_that_is_loopback_at_home_and_a_docker_bridge_do_no_harm(start, tmp_path):
    with hosts(2) as (first, second):
        for host, meaning in ((first, "127.0.1.1"), (second, first.address)):
            # Nobody listens at the name's IPv6 address, which is tried first.
            (tmp_path / host.name).write_text(f"{meaning} host1\n" + "::1 host1\n" * (host is second))
            host.do(f"mount --bind {tmp_path / host.name} /etc/hosts")
            host.do("ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0")
        layout = [
            (first, "--listen", "host1:7000"),
            (first, "--join", "host1:7000"),
            (second, "-n", 2, "--join", "host1:7000"),
        ]
        train_on(start, layout, "--hosts", 3)


def test_hosts_that_share_a_name_and_pids_and_have_a_tiny_dev_shm(start):
    def container(host, *flags):
        host.do("hostname same; mount -t tmpfs -o size=1m tmpfs /dev/shm")
        words = ("unshare", "--pid", "--fork", "--kill-child", TROUPE, "run", "-n", 2, "--hosts", 2)
        return start(*host.enter, *words, "--log", "debug", *flags, "--", LOOPER)

    with hosts(2) as (first, second):
        jobs = [
            container(first, "--listen", "0.0.0.0:7000"),
            container(second, "--join", f"{first.address}:7000"),
        ]
        outputs, logs = zip(*(job.communicate(timeout=300) for job in jobs), strict=True)
    assert [job.returncode for job in jobs] == [0, 0]
    assert re.findall(r"weights (\d+) on 4", "".join(outputs)) == [run(LOOPER).stdout.split()[-3]] * 4
    lanes = dict(re.findall(r"\[rank 3, links\] linked to rank (\d) .* by (\w+)", logs[1]))
    assert lanes == {"0": "tcp", "1": "tcp", "2": "shm"}
    pids = [sorted(re.findall(r"under way (\d+)", output)) for output in outputs]
    assert set(pids[0]) & set(pids[1])


def test_ports_can_be_pinned(start):
    with hosts(1) as (host,):
        words = (*host.enter, TROUPE, "run", "--listen", "0.0.0.0:7000")
        assert "--ports has 2 ports" in refusal("run", "-n", 3, "--ports", "7001-7002", "--", MEMBER)
        done = run(*words, "-n", 3, "--ports", "7000-7002", "--", MEMBER)
        assert "none of the ports from 7000 to 7002 is free" in done.stderr
        job = start(*words, "-n", 3, "--ports", "7000-7003", "--", MEMBER, "wait")
        line_with(job.stdout, "rank")
        nodes = status("127.0.0.1:7000", enter=host.enter)["nodes"]
    assert sorted(node["address"] for node in nodes) == [f"0.0.0.0:{port}" for port in (7001, 7002, 7003)]


def test_a_peer_that_cannot_be_reached_is_named(start):
    with hosts(3) as (first, second, third):
        third.do(f"ip route add unreachable {second.address}")
        words = (TROUPE, "run", "--hosts", 3)
        jobs = [
            start(*host.enter, *words, flag, f"{first.address}:7000", "--", MEMBER)
            for host, flag in ((first, "--listen"), (second, "--join"), (third, "--join"))
        ]
        errors = [job.communicate(timeout=60)[1] for job in jobs]
    assert re.search(
        r"cannot reach rank 1 \(pid \d+ on host host2\): 10.9.0.2:\d+: No route to host", errors[2]
    )
    assert "the job has dropped this node: rank 2 cannot reach it" in errors[1]


def test_a_head_that_cannot_be_reached_is_named():
    with hosts(1) as (host,):
        for address, cause in (
            ("127.0.0.1:7000", "Connection refused"),
            ("nowhere:7000", "cannot resolve 'nowhere'"),
        ):
            done = run(*host.enter, TROUPE, "run", "--join", address, "--connect-timeout", 0.3, "--", MEMBER)
            assert (done.returncode, address in done.stderr, cause in done.stderr) == (1, True, True)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        for flag in ("--listen", "--metrics"):
            done = run(TROUPE, "run", flag, address, "--", MEMBER)
            assert done.returncode == 1
            assert f"listening on {address}: Address already in use" in done.stderr


def test_run_sets_torchruns_variables(start):
    names = (
        "RANK",
        "LOCAL_RANK",
        "WORLD_SIZE",
        "LOCAL_WORLD_SIZE",
        "GROUP_RANK",
        "MASTER_ADDR",
        "MASTER_PORT",
    )
    script = f"import os; print(*(os.environ[name] for name in {names}))"
    with hosts(2) as (first, second):
        words = (TROUPE, "run", "--hosts", 2)
        jobs = [
            start(
                *host.enter,
                *words,
                "-n",
                count,
                flag,
                f"{first.address}:7000",
                "--",
                sys.executable,
                "-c",
                script,
            )
            for host, count, flag in ((second, 2, "--join"), (first, 1, "--listen"))
        ]
        rows = sorted(line.split()[1:] for job in jobs for line in finish(job).splitlines())
    assert [" ".join(row[:5]) for row in rows] == ["0 0 3 1 0", "1 0 3 2 1", "2 1 3 2 1"]
    assert {tuple(row[5:]) for row in rows} == {(first.address, rows[0][6])}


def test_a_host_that_does_not_fit_is_refused_and_not_counted(start):
    head, address = listening(start, "--hosts", 2, "--", MEMBER)
    assert "--hosts is 3 here, and 2 in the job" in refusal(
        "run", "--join", address, "--hosts", 3, "--", MEMBER
    )
    assert "'5' here, and '10' in the job" in refusal(
        "run", "--join", address, "--failure-timeout", 5, "--", MEMBER
    )
    assert "cannot run absent" in refusal("run", "--join", address, "--", "absent")
    assert "that job was started by `troupe run`" in refusal("train", "--join", address)
    stranger = run(TROUPE, "run", "--join", address, "--", MEMBER, env=variables(TROUPE_JOB="other"))
    assert "and this process to 'other'" in stranger.stderr
    assert status(address)["missing_hosts"] == 1
    assert "rank 1 of 2, local 1" in run(TROUPE, "run", "--join", address, "--", MEMBER).stdout
    assert "rank 0 of 2" in finish(head)


def test_the_host_of_another_job_with_the_same_address_is_refused(start):
    head, address = listening(start, "--hosts", 2, "--", MEMBER, "wait")
    start(TROUPE, "run", "--join", address, "--hosts", 2, "--", MEMBER, "wait")
    line_with(head.stdout, "rank 0 of 2")
    assert "has all of its --hosts 2" in refusal("run", "--join", address, "--hosts", 2, "--", MEMBER)


def test_a_head_with_no_program_waits_for_all_ranks_and_reports_a_loss(start):
    head, address = listening(start, "-n", 0)
    first = start(MEMBER, env=variables(TROUPE_JOIN=address, TROUPE_RANK=0, TROUPE_SIZE=2))
    line_with(head.stderr, "rank 0 .* has come")
    first.kill()
    line_with(head.stderr, "rank 0 .* was lost")
    assert status(address)["missing_ranks"] == [1]
    finish(start(MEMBER, env=variables(TROUPE_JOIN=address, TROUPE_RANK=1, TROUPE_SIZE=2)))
    line_with(head.stderr, "the job failed: rank 0 .* was lost")
    assert head.wait(60) == 1


def test_a_watcher_fails_when_the_head_is_lost(start):
    head, address = listening(start, "--", MEMBER, "wait")
    watcher = start(TROUPE, "status", address, "--watch")
    line_with(watcher.stdout, "RANK")
    head.kill()
    assert watcher.wait(60) == 1


@pytest.mark.parametrize("name", ["localhost", "localhost.localdomain"])
def test_a_name_for_loopback_opens_no_other_interface(start, tmp_path, name):
    (tmp_path / "hosts").write_text(f"127.0.0.1 {name}\n")
    with hosts(1) as (host,):
        host.do(f"mount --bind {tmp_path / 'hosts'} /etc/hosts")
        head = start(*host.enter, TROUPE, "run", "-n", 0, "--listen", f"{name}:7000", "--log", "info")
        assert line_with(head.stderr, r"the job is at (\S+)")[1] == "127.0.0.1:7000"


def test_a_launcher_among_several_says_that_it_makes_its_own_job():
    done = run(TROUPE, "run", "--", MEMBER, env=variables(SLURM_PROCID=1, SLURM_STEP_NUM_TASKS=4))
    assert "rank 0 of 1" in done.stdout
    assert "one of 4 launchers" in done.stderr


def test_run_cannot_join_train(start):
    job = start(TROUPE, "train", "--json", "--epochs", 10**6)
    address = json.loads(job.stdout.readline())["address"]
    assert "that job was started by `troupe train`" in refusal("run", "--join", address, "--", MEMBER)


def test_a_launcher_that_waits_for_hosts_can_be_interrupted(start):
    head, _ = listening(start, "--hosts", 2, "--", MEMBER)
    line_with(head.stderr, "waiting at .* for 1 more host")
    head.terminate()
    assert head.wait(60) == -signal.SIGTERM


def test_a_host_that_dies_before_its_processes_have_joined_is_a_loss(start):
    head, address = listening(start, "--hosts", 2, "--", MEMBER, "hear")
    other = start(TROUPE, "run", "--join", address, "--", "sh", "-c", "echo up; exec sleep 300")
    line_with(other.stdout, "up")
    other.kill()
    assert re.search("heard: rank 1 .* its launcher has gone", finish(head))


def test_an_unknown_variable_is_an_error():
    for words in ((TROUPE, "run", "--", "true"), (MEMBER,)):
        done = run(*words, env=variables(TROUPE_LANES="tcp"))
        assert done.returncode != 0
        assert "TROUPE_LANES is unknown; did you mean 'TROUPE_LANE'?" in done.stderr


def test_sixty_four_processes_form_one_job():
    done = run(TROUPE, "run", "-n", 64, "--", MEMBER)
    assert done.returncode == 0, done.stderr
    assert sorted(map(int, re.findall(r"rank (\d+) of 64", done.stdout))) == list(range(64))
