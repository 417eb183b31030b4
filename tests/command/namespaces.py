import hosts as tool
import pytest


def hosts(count):
    if not tool.available():
        pytest.skip("this user cannot make network namespaces")
    return tool.hosts(count)
