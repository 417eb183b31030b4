"""Runs a test's function on every rank of a real job."""

import importlib
import os
import sys

from commands import TROUPE, run, variables

import troupe


def words_for(function, *arguments):
    return sys.executable, __file__, function.__module__, function.__name__, *map(str, arguments)


def environment(**added):
    return variables(PYTHONPATH=os.pathsep.join(sys.path), OMP_NUM_THREADS=1, **added)


def launch(ranks, function, *arguments, flags=()):
    """Each rank calls `function(node, *arguments)`."""
    return run(TROUPE, "run", "-n", ranks, *flags, "--", *words_for(function, *arguments), env=environment())


def on_ranks(ranks, function, *arguments, flags=()):
    """The output, if all succeed."""
    done = launch(ranks, function, *arguments, flags=flags)
    assert done.returncode == 0, done.stderr
    return done.stdout


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    body = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    with troupe.join() as node:
        body(node, *sys.argv[3:])
