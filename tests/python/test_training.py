"""The training loop, with NumPy alone."""

import gc
import json
import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from commands import ROOT, TROUPE, run
from ranks import environment, launch, on_ranks

import troupe


def test_the_first_program():
    words = (sys.executable, ROOT / "examples/python/allreduce.py")
    assert "[1] rank 1 of 2 has 2.0" in run(TROUPE, "run", "-n", 2, "--", *words, env=environment()).stdout


def test_the_example_learns_the_same_bits_alone_and_as_a_job():
    words = (sys.executable, ROOT / "examples/python/regression.py")
    alone = run(*words, env=environment())
    assert json.loads(alone.stdout) == pytest.approx(range(8), abs=0.01), alone.stderr
    assert run(TROUPE, "run", "-n", 3, "--", *words, env=environment()).stdout == f"[0] {alone.stdout}"


def trains(node, victim="", folder=""):
    count = [0]

    def load(state):
        count[0] = int(state)

    loop = troupe.Training(
        node,
        {"w": np.ones(3000, "f4")},
        samples=50,
        batch=10,
        epochs=6,
        slices=3,
        optimizer=troupe.Optimizer("adam"),
        tables=[troupe.Table("t", 2)],
        save_state=lambda: b"%d" % count[0],
        load_state=load,
        checkpoints=troupe.Checkpoints(folder),
    )
    for step in loop:
        if step.index == 17 and victim in (str(node.rank), "all"):
            os.kill(os.getpid(), signal.SIGKILL)
        count[0] += 1
        step.adjust(rate=1 / count[0])
        for part in step.slices:
            rows = loop.rows("t", part.samples)
            part.gradients()[:] = loop.weights() * np.random.default_rng(part.seed).random(3000, "f4")
            part.add_rows("t", part.samples, rows + 1)
            part.report(rows.sum())
    total = loop.evaluate(50, lambda samples: [loop.rows("t", samples).sum(), len(samples)], batch=7)
    print("result", loop.weights().sum(), total, count, loop.progress.loss)


def results(output):
    return set(re.findall("result.*", output))


def test_a_loss_and_a_restart_change_nothing(tmp_path):
    (expected,) = results(on_ranks(1, trains))
    assert "50.0] [30]" in expected
    assert results(on_ranks(3, trains, 0)) == {expected}
    assert launch(2, trains, "all", tmp_path).returncode == 1
    assert list(tmp_path.glob("step-*"))
    assert results(on_ranks(3, trains, "", tmp_path)) == {expected}


def raises(node):
    if node.rank == 2:
        return troupe.host_shard(node)
    for step in troupe.Training(node, {"w": np.ones(3, "f4")}, samples=9, batch=2):
        assert (node.rank, step.index) != (1, 2), "the first cause"
        for part in step.slices:
            part.report(0)


def test_an_exception_in_one_loop_ends_the_run():
    done = launch(3, raises)
    assert done.returncode == 1
    assert "the first cause" in done.stderr
    assert "rank 1 has gone: its loop ended after 2 of 5 steps" in done.stderr


def test_mistakes_are_errors_and_views_outlast_the_run(node):
    with pytest.raises(troupe.Error, match="needs float32"):
        troupe.Training(node, {"w": np.ones(3)}, samples=2, batch=1)
    loop = troupe.Training(node, {"w": np.ones(3, "f4")}, samples=2, batch=1)
    (part,) = loop.next().slices
    with pytest.raises(troupe.Error, match="has not been reported"):
        loop.next()
    weights, slope = loop.weight("w"), part.gradient("w")
    with pytest.raises(ValueError, match="read-only"):
        weights[0] = 0
    slope += 100
    part.report(0)
    loop.next()
    with pytest.raises(troupe.Error, match="step is over"):
        part.report(0)
    with pytest.raises(ZeroDivisionError):
        loop.evaluate(1, lambda _: [1 / 0], batch=1)
    node.close()
    del loop, part
    gc.collect()
    assert (weights.tolist(), slope.sum()) == ([0, 0, 0], 300)


def takes_runs(node, marks, stops_early):
    """The first process of rank 1 dies: between two runs that need both ranks, or in one that stops early."""
    mark = Path(marks) / "died"
    is_replacement = mark.exists()

    def die():
        if node.rank == 1 and not is_replacement:
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    if is_replacement and stops_early == "True":
        while not (Path(marks) / "stopped").exists():
            time.sleep(0.01)
    for _ in range(1 if stops_early == "True" else 2):
        options = {"samples": 20, "batch": 2, "slices": 2, "min_trainers": 0 if stops_early == "True" else 2}
        with troupe.Training(node, {"w": np.zeros(1, "f4")}, **options) as run:
            for step in run:
                if stops_early == "True" and step.index == 2:
                    die()
                if stops_early == "True" and step.index == 6:
                    time.sleep(0.5)  # The launcher has started the replacement by now.
                    break
                for part in step.slices:
                    part.report(0)
        die()
    (Path(marks) / "stopped").touch()
    print("finished")


@pytest.mark.parametrize(("stops_early", "finishers"), [(False, 2), (True, 1)])
def test_a_replacement_comes_for_the_next_run_and_does_no_harm_after_the_last(
    tmp_path, stops_early, finishers
):
    output = on_ranks(2, takes_runs, tmp_path, stops_early, flags=("--max-restarts", 1))
    assert output.count("finished") == finishers


def test_sharded_weights_are_deferred_pulled_and_given_one_by_one(node):
    parameters = {
        "a": troupe.Deferred((2, 3), lambda: np.full((2, 3), 4, "f4"), "float16"),
        "b": np.ones(5, "f4"),
    }
    options = {"batch": 2, "steps": 2, "slices": 2, "optimizer": troupe.Optimizer("sgd", 0.5)}
    with troupe.Training(node, parameters, shard_weights=True, **options) as loop:
        for step in loop:
            for part in step.slices:
                coming = loop.pull_async(["b"])
                part.done("a", loop.pull(["a"])[0].astype("f4"))
                part.gradient("b")[:] = coming.get()[0]
                part.report(0)
        b, a = loop.pull(["b", "a"])
    assert (a.dtype, a.tolist(), b.tolist()) == (np.float16, [[1] * 3] * 2, [0.25] * 5)
