"""The pytest fixture `explore`. It is a package apart, so that only tests that use it load Troupe."""

from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from troupe.testing import Cluster

UNDER_WAY = pytest.StashKey["Cluster | None"]()


@pytest.fixture
def explore(request: pytest.FixtureRequest) -> Callable[..., Iterator["Cluster"]]:
    """`troupe.testing.explore`. If the test fails in its loop, the report says which seed replays that."""
    from troupe import testing

    def clusters(seeds: int, nodes: int = 1, **options: Any) -> Iterator["Cluster"]:
        for cluster in testing.explore(seeds, nodes, **options):
            request.node.stash[UNDER_WAY] = cluster
            yield cluster
        request.node.stash[UNDER_WAY] = None

    return clusters


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if (cluster := item.stash.get(UNDER_WAY, None)) is None:
        return
    item.stash[UNDER_WAY] = None
    if report.failed and call.excinfo is not None:
        messages = "" if "TROUPE_SEED=" in str(call.excinfo.value) else cluster.report().rpartition("\n")[0]
        flag = "--runxfail " if item.config.getoption("runxfail") else ""
        replay = f"TROUPE_SEED={cluster.seed} pytest {flag}'{item.nodeid}'"
        report.sections.append((f"seed {cluster.seed} has failed", f"{messages}\n{replay}".strip()))
