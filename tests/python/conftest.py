import pytest

import troupe


@pytest.fixture
def node():
    """A job of one, in this process."""
    with troupe.join() as joined:
        yield joined
