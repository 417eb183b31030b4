"""What each folder may know of the others. The build checks that each library links alone."""

import re

import pytest
from commands import ROOT

BELOW = {
    "messages": set(),
    "kernels": {"messages"},
    "runtime": {"messages"},
    "actors": {"messages", "kernels", "runtime"},
    "python": {"messages", "kernels", "runtime", "actors", "assembly"},
}


def sources(folder):
    found = {file: file.read_text() for file in (ROOT / folder).rglob("*.[ch]pp")}
    assert found
    return found.items()


@pytest.mark.parametrize("folder", BELOW)
def test_a_layer_includes_only_those_below_it(folder):
    for file, text in sources(folder):
        # The simulator starts whole nodes.
        allowed = BELOW[folder] | {folder} | ({"assembly"} if "testing" in file.parts else set())
        assert set(re.findall(r"#include <troupe/(\w+)/", text)) <= allowed, file


@pytest.mark.parametrize("folder", ["actors", "python"])
def test_built_in_actors_stay_out_of_the_runtimes_insides(folder):
    for file, text in sources(folder):
        assert not re.findall(r"node_core|node_access|future_access|runtime/messaging/", text), file
