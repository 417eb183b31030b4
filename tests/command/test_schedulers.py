"""Programs under launchers that are not Troupe's. Each test has a network of its own, for the fixed ports."""

import re
import shutil
import signal

import pytest
from commands import ROOT, TROUPE, finish, line_with, program, run, variables
from hosts import mpirun
from namespaces import hosts

MEMBER = program("test_member")
LOOPER = program("test_looper")


def needs(name):
    return pytest.mark.skipif(not shutil.which(name), reason=f"{name} is not on the PATH")


def places(output):
    return sorted(re.findall(r"rank (\d) of (\d), local (\d)", output))


def pods(start, host, count, *words, **settings):
    """As a Kubernetes Indexed Job starts them, with the last first."""
    common = {"TROUPE_SIZE": count, "TROUPE_ADDRESS": "127.0.0.1:7000", **settings}
    return [
        start(*host.enter, *words, env=variables(JOB_COMPLETION_INDEX=index, **common))
        for index in reversed(range(count))
    ][::-1]


@needs("mpirun.openmpi")
def test_two_jobs_of_mpirun_on_one_host(start):
    with hosts(1) as (host,):
        words = (*host.enter, "mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n")
        waiting = start(*words, 2, MEMBER, "wait")
        line_with(waiting.stdout, "rank")
        assert places(finish(start(*words, 3, MEMBER))) == [(rank, "3", rank) for rank in "012"]
        waiting.terminate()
        waiting.wait(60)


@needs("mpirun.openmpi")
def test_mpirun_on_two_hosts(start, tmp_path):
    with hosts(2) as both:
        words = (*mpirun(both, tmp_path / "agent", slots=2), "-x", "XDG_CONFIG_HOME")
        assert "set TROUPE_ADDRESS" in run(*words, MEMBER).stderr
        output = finish(start(*words, "-x", f"TROUPE_ADDRESS={both[0].address}:7000", MEMBER))
    assert places(output) == [(str(rank), "4", str(rank % 2)) for rank in range(4)]


@needs("torchrun")
def test_torchrun_on_two_hosts_whose_first_is_known_by_name(start, tmp_path):
    with hosts(2) as both:
        jobs = []
        for number, host in enumerate(both):
            first = "127.0.1.1" if number == 0 else both[0].address
            (tmp_path / host.name).write_text(
                f"127.0.0.1 localhost\n{first} host1\n{both[1].address} host2\n"
            )
            host.do(f"mount --bind {tmp_path / host.name} /etc/hosts")
            layout = ("--nnodes", 2, "--node-rank", number, "--nproc-per-node", 2, "--master-addr", "host1")
            jobs.append(start(*host.enter, "torchrun", *layout, "--no-python", MEMBER))
        output = "".join(map(finish, jobs))
    assert places(output) == [(str(rank), "4", str(rank % 2)) for rank in range(4)]


@needs("torchrun")
def test_a_pytorch_program_runs_under_troupe_run():
    script = (
        "import torch.distributed as d; d.init_process_group('gloo'); d.barrier(); print(d.get_world_size())"
    )
    python = shutil.which("torchrun").removesuffix("torchrun") + "python"
    with hosts(1) as (host,):
        done = run(
            *host.enter,
            TROUPE,
            "run",
            "-n",
            2,
            "--",
            python,
            "-c",
            script,
            env=variables(GLOO_SOCKET_IFNAME="lo"),
        )
    assert {"[0] 2", "[1] 2"} <= set(done.stdout.splitlines()), done.stderr


def test_the_manifests_variables_make_a_job_once_its_name_resolves(start, tmp_path):
    manifest = (ROOT / "examples/deploy/job.yaml").read_text()
    settings = dict(re.findall(r'name: (TROUPE_\w+)\n +value: "?([^"\n]+)', manifest))
    (tmp_path / "token").write_text("a test's secret")
    settings |= {"TROUPE_TOKEN_FILE": tmp_path / "token", "KUBERNETES_SERVICE_HOST": "", "TROUPE_SIZE": 2}
    names = tmp_path / "hosts"
    names.write_text("")
    with hosts(2) as both:
        both[1].do(f"mount --bind {names} /etc/hosts")
        jobs = [
            start(*host.enter, MEMBER, env=variables(JOB_COMPLETION_INDEX=index, **settings))
            for index, host in enumerate(both)
        ]
        line_with(jobs[1].stderr, "still trying to reach the job")
        names.write_text(f"{both[0].address} {settings['TROUPE_ADDRESS'].split(':')[0]}\n")
        assert places("".join(map(finish, jobs))) == [("0", "2", "0"), ("1", "2", "0")]


def test_rank_0_holds_the_job_together_after_its_own_part(start):
    with hosts(1) as (host,):
        assert len(places("".join(map(finish, pods(start, host, 3, MEMBER, "outlast"))))) == 3


def test_programs_in_a_row_are_jobs_of_their_own(start):
    script = f"{MEMBER} linger && {MEMBER} && {MEMBER}"
    with hosts(1) as (host,):
        output = "".join(map(finish, pods(start, host, 3, "sh", "-ec", script)))
    assert len(places(output)) == 9


def test_two_jobs_at_one_address_do_not_mix(start):
    with hosts(1) as (host,):
        first = pods(start, host, 2, MEMBER, "wait", TROUPE_JOB="a")
        line_with(first[0].stdout, "rank 0")
        errors = [pod.communicate(timeout=60)[1] for pod in pods(start, host, 2, MEMBER, TROUPE_JOB="b")]
        assert "listening on 127.0.0.1:7000: Address already in use" in errors[0]
        assert "belongs to the job 'a', and this process to 'b'" in errors[1]
        twin = variables(TROUPE_RANK=1, TROUPE_SIZE=2, TROUPE_ADDRESS="127.0.0.1:7000", TROUPE_JOB="a")
        assert "duplicate rank: rank 1" in run(*host.enter, MEMBER, env=twin).stderr
        assert [pod.poll() for pod in first] == [None, None]


@pytest.mark.parametrize(("victim", "pointed"), [(1, False), (0, False), (0, True)])
def test_training_outlasts_any_rank_but_the_one_that_holds_membership(start, victim, pointed):
    expected = run(LOOPER).stdout.split()[-3]
    with hosts(1) as (host,):
        pointer = {"TROUPE_JOIN": "127.0.0.1:7001", "TROUPE_ADDRESS": ""} if pointed else {}
        head = pointed and start(*host.enter, TROUPE, "run", "-n", 0, "--listen", "127.0.0.1:7001")
        ranks = pods(start, host, 3, LOOPER, **pointer)
        line_with(ranks[victim].stdout, "under way")
        ranks.pop(victim).send_signal(signal.SIGKILL)
        for rank in ranks:
            if pointed or victim > 0:
                assert f"weights {expected} on 2" in finish(rank)
            else:
                assert "membership in rank 0's process" in rank.communicate(timeout=60)[1]
        assert not pointed or finish(head) == ""


def test_sigterm_for_rank_0_stops_the_run_in_good_order(start):
    with hosts(1) as (host,):
        first, second = pods(start, host, 2, LOOPER)
        line_with(first.stdout, "under way")
        first.terminate()
        assert first.wait(60) == -signal.SIGTERM
        assert "the run was told to stop" in second.communicate(timeout=60)[1]
