"""Threads, signals, forks, and the end of the process."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
import tomllib

import numpy as np
import pytest
from commands import ROOT, TROUPE, line_with, run
from namespaces import hosts
from ranks import environment, on_ranks, words_for

import troupe


def waits_in_a_thread(node):
    world = troupe.Group(node)
    values = np.ones(3)
    if node.rank == 0:
        thread = threading.Thread(target=world.allreduce, args=[values])
        thread.start()
        thread.join(0.1)
        node.barrier()  # It would never get here if the other thread held the GIL.
        thread.join()
    else:
        node.barrier()
        world.allreduce(values)
    assert values[0] == 2


def test_a_wait_lets_other_threads_run():
    on_ranks(2, waits_in_a_thread)


def press_ctrl_c(wait):
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    with pytest.raises(KeyboardInterrupt):
        wait()


def interrupted(node):
    world = troupe.Group(node)
    if node.rank == 0:
        work = world.allreduce(values := np.ones(3), async_op=True)
        press_ctrl_c(work.wait)
        node.barrier()
        work.wait()
        assert values[0] == 2
        press_ctrl_c(world.barrier)
        press_ctrl_c(lambda: troupe.Group(node, name="nobody else comes"))
        press_ctrl_c(lambda: troupe.host_shard(node))
        node.barrier()
    else:
        node.barrier()
        world.allreduce(np.ones(3))
        node.barrier()
        with pytest.raises(troupe.Error, match="interrupted"):
            world.barrier()


def test_waits_answer_ctrl_c():
    on_ranks(2, interrupted)


def test_joining_answers_ctrl_c(monkeypatch):
    for name, value in {"RANK": "1", "SIZE": "2", "JOIN": "127.0.0.1:1"}.items():
        monkeypatch.setenv(f"TROUPE_{name}", value)
    press_ctrl_c(troupe.join)


def forks(node):
    world = troupe.Group(node)
    shared = world.allocate(100_000)
    shared += 1
    if (child := os.fork()) == 0:
        for call in (world.barrier, node.barrier, troupe.join, lambda: world.allreduce(shared)):
            with pytest.raises(troupe.Error, match="forked"):
                call()
        assert shared[5] == 1
        del shared, world, call
        sys.exit(7)  # Through every destructor and exit handler.
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    world.allreduce(shared)
    assert (shared == 2).all()


def test_a_forked_child_is_refused_and_harms_nothing():
    on_ranks(2, forks)


def dies_before_its_child(node, pipe):
    world = troupe.Group(node)
    if node.rank == 1:
        if os.fork() == 0:
            os.close(os.open(pipe, os.O_RDONLY))  # Until the test is over.
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(troupe.Error, match=r"rank 1 .* was lost") as lost:
        world.barrier()
    assert (lost.value.code, world.shrink().members) == ("lost_peer", [0])
    node.recovered(1)


@pytest.mark.parametrize("lane", ["shm", "tcp"])
def test_a_forked_child_does_not_hide_its_parents_death(start, tmp_path, lane):
    os.mkfifo(pipe := tmp_path / "pipe")
    # No launcher sees the exits, and heartbeats would take for ever.
    head = start(
        TROUPE, "run", "-n", 0, "--listen", "127.0.0.1:0", "--log", "info", "--failure-timeout", 10**5
    )
    address = line_with(head.stderr, r"the job is at (\S+)")[1]
    ranks = [
        start(
            *words_for(dies_before_its_child, pipe),
            env=environment(TROUPE_JOIN=address, TROUPE_RANK=rank, TROUPE_SIZE=2, TROUPE_LANE=lane),
        )
        for rank in range(2)
    ]
    try:
        assert ranks[0].wait(60) == 0, ranks[0].stderr.read()
    finally:
        with contextlib.suppress(OSError):
            os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))


def test_a_program_that_never_closes_leaves_in_good_order():
    script = "import troupe; n = troupe.join(); g = troupe.Group(n); g.barrier(); x = g.allocate(9)"
    done = run(TROUPE, "run", "-n", 2, "--log", "info", "--", sys.executable, "-c", script, env=environment())
    assert (done.returncode, "was lost" in done.stderr) == (0, False), done.stderr


def test_what_is_closed_says_so():
    with troupe.join() as node:
        world = troupe.Group(node)
        values = world.allocate(3)
    for call in (world.barrier, node.barrier, lambda: troupe.Group(node)):
        with pytest.raises(troupe.Error, match="closed"):
            call()
    assert (values.sum(), node.rank, node.size) == (0, 0, 1)


def test_bad_options_are_named():
    for options, named in (
        ({"lane": "tpc"}, "tcp"),
        ({"timeout": -1}, "timeout"),
        ({"ports": 7}, "'ports' cannot be 7"),
    ):
        with pytest.raises(troupe.Error, match=named) as refusal:
            troupe.join(**options)
    assert pickle.loads(pickle.dumps(refusal.value)).code == "invalid_argument"


def test_arguments_of_the_wrong_class_are_named(node):
    options = {"parameters": {"w": np.ones(1, "f4")}, "samples": 1, "batch": 1}
    for call, named in (
        (lambda: troupe.Group(node).allreduce(None), "None is no array"),
        (lambda: troupe.Group(node).allreduce(np.ones(1), "mean"), "sum, average"),
        (lambda: troupe.Training(node, **options, optimizer="adam"), "troupe.Optimizer"),
        (
            lambda: troupe.Training(node, **options, optimizer=troupe.Optimizer("adam", settings={"eps": 1})),
            "adam has no setting 'eps'; expected one of: (?!.*(divisor|Gradients)).*epsilon",
        ),
        (lambda: troupe.Training(node, **options, tables=["words"]), "troupe.Table"),
        (lambda: troupe.Training(node, **options, checkpoints="folder"), "troupe.Checkpoints"),
    ):
        with pytest.raises(troupe.Error, match=named):
            call()


def test_the_package_and_the_library_have_one_version():
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == troupe.__version__


def forks_with_results(node):
    troupe.serve_parameters(node, wait=False)
    client = troupe.ParameterClient(node)
    if client.begin_init():
        client.init("w", np.ones(100_000, "f4"), troupe.Optimizer("sgd", 1.0))
        client.finish_init()
    (pulled,) = client.pull("w")
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        os.read(reading, 1)
        os._exit(0 if (pulled.values == 1).all() else 1)
    del pulled
    for _ in range(3):
        client.push_pull({"w": np.ones(100_000, "f4")}, "w")
    node.barrier()
    node.close()
    os.write(writing, b"!")
    assert os.waitpid(child, 0)[1] == 0


def test_a_forked_child_keeps_its_arrays_when_the_parent_goes_on_and_leaves():
    on_ranks(2, forks_with_results)


@pytest.mark.parametrize(
    "script", ["troupe.join().barrier(); end()", "with troupe.join() as n: n.barrier(); end()"]
)
@pytest.mark.parametrize("status", [0, 1])
def test_rank_0_holds_the_head_for_the_others_unless_it_fails(start, script, status):
    end = f"def end(): sys.exit({status}) if os.environ['TROUPE_RANK'] == '0' else input('on\\n')"
    with hosts(1) as (host,):
        first, second = (
            start(
                *(*host.enter, sys.executable, "-c", f"import os, sys, troupe\n{end}\n{script}"),
                stdin=subprocess.PIPE,
                env=environment(TROUPE_ADDRESS="127.0.0.1:7000", TROUPE_RANK=rank, TROUPE_SIZE=2),
            )
            for rank in range(2)
        )
        line_with(second.stdout, "on")
        if status == 0:
            with pytest.raises(subprocess.TimeoutExpired):
                first.wait(1)
            second.communicate("\n", 60)
        assert first.wait(60) == status
