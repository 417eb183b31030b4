"""PyTorch's own distributed tests, on our backend: all that it runs on Gloo without a GPU.

Three processes go through them in turn, since each start would import PyTorch again.
"""

import contextlib
import json
import os
import sys
import unittest
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
from commands import TROUPE, run
from namespaces import hosts
from ranks import environment

torch = pytest.importorskip("torch")
dist = torch.distributed

RANKS = 3
COMPARE_THE_BACKENDS_NAME = {"test_ddp_logging_data_cpu", "test_get_backend"}


def on_our_backend(function):
    def call(*given, **named):
        ours = ["troupe" if isinstance(one, str) and one == "gloo" else one for one in given]
        return function(
            *ours, **{**named, **({"backend": "troupe"} if named.get("backend") == "gloo" else {})}
        )

    return call


class Meetings:
    """Barriers that need no group."""

    def __init__(self, folder):
        self._store = dist.FileStore(str(folder / "meetings"), -1)

    def meet(self, name, count=RANKS):
        if self._store.add(name, 1) == count:
            self._store.set(f"{name} is full", "")
        self._store.wait([f"{name} is full"], timedelta(seconds=120))


def outcome_of(case, name, folder, meetings):
    from torch.testing._internal.common_distributed import TEST_SKIPS
    from torch.testing._internal.distributed.distributed_test import CUSTOM_PG_TIMEOUT

    barriers = iter(range(1000))
    case.rank, case.file_name = int(os.environ["RANK"]), str(folder / name)
    case._barrier = lambda wait_for=RANKS, timeout=0: meetings.meet(f"{name} {next(barriers)}", wait_for)
    limit = timedelta(seconds=min(CUSTOM_PG_TIMEOUT.get(name, 60), 60))
    meetings.meet(f"{name} starts")
    dist.init_process_group("troupe", case.init_method, limit, RANKS, case.rank)
    try:
        torch.manual_seed(1)
        getattr(case, name)()
    except unittest.SkipTest:
        return "skipped"
    except SystemExit as stop:
        return "skipped" if stop.code in {skip.exit_code for skip in TEST_SKIPS.values()} else repr(stop)
    except Exception as failure:
        return repr(failure)
    finally:
        meetings.meet(f"{name} has ended")
        with contextlib.suppress(AssertionError, ValueError):  # Some destroy it themselves.
            dist.destroy_process_group()
    return "passed"


def run_all(folder):
    os.environ.update(BACKEND="gloo", TEMP_DIR=str(folder))
    from torch.testing._internal.common_utils import TestCase
    from torch.testing._internal.distributed import distributed_test

    class Case(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        __init__ = TestCase.__init__

    meetings, outcomes = Meetings(folder), {}
    redirected = {name: on_our_backend(getattr(dist, name)) for name in ("init_process_group", "new_group")}
    with mock.patch.multiple(dist, **redirected):
        for name in unittest.TestLoader().getTestCaseNames(Case):
            marks = vars(getattr(Case, name))
            if not (
                marks.get("_skipped_reason")
                or marks.get("__unittest_skip__")
                or name in COMPARE_THE_BACKENDS_NAME
            ):
                outcomes[name] = outcome_of(Case(name), name, folder, meetings)
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(outcomes))


def test_all_pass(tmp_path):
    pytest.importorskip("expecttest")
    for name in ("barrier", "test_dir", "init_dir"):
        (tmp_path / name).mkdir()
    with hosts(1) as (host,):
        words = (TROUPE, "run", "-n", RANKS, "--fail-fast", "--", sys.executable, __file__, tmp_path)
        done = run(*host.enter, *words, env=environment(GLOO_SOCKET_IFNAME="lo"))
    assert done.returncode == 0, done.stderr
    for rank in range(RANKS):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert {name: text for name, text in outcomes.items() if text not in ("passed", "skipped")} == {}
        assert list(outcomes.values()).count("passed") >= 88


if __name__ == "__main__":
    run_all(Path(sys.argv[1]))
