"""What a Python loop saves, where, and under which names."""

import os
import signal

import numpy as np
import pytest
from commands import TROUPE, line_with, run
from ranks import environment, launch, on_ranks, words_for

import troupe


def start_run(node, folder, name="w", **options):
    return troupe.Training(
        node, {name: np.zeros(8, "f4")}, batch=2, checkpoints=troupe.Checkpoints(folder), **options
    )


def take(step):
    for part in step.slices:
        part.report(1.0)


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def changes_directory(node, home):
    os.chdir(home if node.rank == 0 else "/")
    for step in start_run(node, "saved", samples=4, epochs=3):
        os.chdir("/usr")
        take(step)


def test_a_relative_folder_is_the_first_trainers_at_the_start(tmp_path):
    on_ranks(2, changes_directory, tmp_path)
    assert saved_steps(tmp_path / "saved") == [2, 4, 6]
    assert run(TROUPE, "checkpoint", "inspect", tmp_path / "saved").returncode == 0


def trains_for_ever(node, folder):
    for step in start_run(node, folder, samples=2000, epochs=10**6, checkpoint_every=10**9):
        if step.index == 50 and node.rank == 0:
            print("under way")
        take(step)


@pytest.mark.parametrize("launcher", [(), (TROUPE, "run", "-n", 2, "--")])
def test_ctrl_c_saves_and_then_raises(start, tmp_path, launcher):
    job = start(*launcher, *words_for(trains_for_ever, tmp_path), env=environment(), start_new_session=True)
    line_with(job.stdout, "under way")
    os.killpg(job.pid, signal.SIGINT)  # So each rank gets it from the launcher too.
    errors = job.communicate(timeout=60)[1]
    (saved,) = saved_steps(tmp_path)
    assert (job.returncode, saved >= 50, "KeyboardInterrupt" in errors) == (-signal.SIGINT, True, True)
    assert f"its newest checkpoint is of step {saved}" in errors


def dies_now_and_then(node, folder):
    with open(f"{folder}/lives", "a+") as lives:
        lives.write("x")
        fatal = dict(enumerate([19, 12, 14, 12, 15, 12], 1)).get(lives.tell())
    for step in start_run(node, folder, samples=60, checkpoint_every=10, slices=1):
        if step.index == fatal:
            while not os.path.exists(f"{folder}/step-000000000010"):
                pass
            node.barrier()  # So the director has heard which slice this is.
            os.kill(os.getpid(), signal.SIGKILL)
        take(step)


def test_a_slice_that_succeeds_between_its_losses_is_not_called_fatal(tmp_path):
    done = launch(1, dies_now_and_then, tmp_path, flags=("--max-restarts", 20))
    assert (done.returncode, (tmp_path / "lives").read_text()) == (0, "x" * 7), done.stderr


@pytest.mark.parametrize("name", ["a\0b", "caf\udce9"])
def test_a_name_is_refused_and_not_cut_short(node, tmp_path, name):
    with pytest.raises(troupe.Error, match="a name is UTF-8"):
        start_run(node, tmp_path, name, samples=2)


def test_a_name_cannot_steer_the_terminal(node, tmp_path):
    for step in start_run(node, tmp_path, "a\nforged\x1b[2J", samples=2):
        take(step)
    assert r"'a\x0aforged\x1b[2J'" in run(TROUPE, "checkpoint", "inspect", tmp_path).stdout
