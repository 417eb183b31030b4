"""Outages and resets between healthy hosts."""

import contextlib
import re
import time

import pytest
from commands import TROUPE, finish, line_with, program, run, started
from jobs import JOB, Job, undisturbed
from namespaces import hosts


@contextlib.contextmanager
def two_hosts(timeout, *far_flags):
    """A job that is under way, and cannot end without the far host."""
    undisturbed()
    with hosts(2) as (near, far), contextlib.ExitStack() as stack:

        def on(host, *flags):
            return Job(stack.enter_context(started(*host.enter, TROUPE, "train", "--json", *flags)))

        job = on(near, *JOB, "--min-trainers", 2, "--listen", "0.0.0.0:7000", "--failure-timeout", timeout)
        other = on(far, "--join", f"{near.address}:7000", *far_flags)
        job.under_way()
        yield job, other, far
        job.ends_undisturbed()
        assert other.until("done")["weights_sha256"] == undisturbed()
        assert other.process.wait(60) == 0


def connections(host, pid=r"\d+"):
    """The ports at its end and at the other."""
    listed = run(*host.enter, "ss", "-Htnp", "state", "established").stdout
    return re.findall(rf":(\d+)\s+\S+:(\d+)\s+users:.*pid={pid},", listed)


def losses(job):
    return sum(event["event"] == "lost" for event in job.events)


def test_an_outage_shorter_than_the_timeout_drops_nobody():
    """Left alone, TCP would try again after 6.2 s and after 12.6."""
    with two_hosts(12) as (job, _, far):
        far.cut_off()
        time.sleep(7)
        far.heal()
    assert losses(job) == 0


@pytest.mark.parametrize("recover", [True, False])
def test_silent_connections_get_twice_as_long_if_a_new_one_gets_through(recover):
    with two_hosts(4, "--max-restarts", 5) as (job, _, far):
        rules = [f"ipproto tcp sport {own} dport {other} blackhole" for own, other in connections(far)]
        assert len(rules) == 6
        far.do("; ".join(f"ip rule add {rule}" for rule in rules))
        if recover:
            time.sleep(5.5)
            far.do("; ".join(f"ip rule delete {rule}" for rule in rules))
    assert losses(job) == (0 if recover else 1)


def test_a_launcher_whose_connections_are_reset_keeps_its_processes():
    with two_hosts(10) as (job, other, far):
        own = " or ".join(f"sport = :{port}" for port, _ in connections(far, other.process.pid))
        if not run(*far.enter, "ss", "-HKt", own).stdout:
            pytest.skip("this kernel cannot reset a connection")
        line_with(other.process.stderr, "back in the job")
    assert losses(job) == 0


def test_a_host_that_was_dropped_comes_back():
    with two_hosts(1, "--max-restarts", 2) as (job, other, far):
        far.cut_off()
        job.until("waiting")
        time.sleep(2)
        far.heal()
        line_with(other.process.stderr, "back in the job")
    assert losses(job) == 1


def test_so_does_one_of_troupe_run(start):
    with hosts(2) as (near, far):
        address = f"{near.address}:7000"
        program_words = ("--", program("test_looper"), "patient")
        first = start(
            *near.enter,
            TROUPE,
            "run",
            "--hosts",
            2,
            "--listen",
            address,
            "--failure-timeout",
            1,
            *program_words,
        )
        second = start(*far.enter, TROUPE, "run", "--join", address, "--max-restarts", 2, *program_words)
        line_with(second.stdout, "under way")
        far.cut_off()
        time.sleep(2.5)
        far.heal()
        line_with(second.stderr, "back in the job")
        assert re.findall(r"weights \d+", finish(first)) == re.findall(r"weights \d+", finish(second)) != []
