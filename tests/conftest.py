import contextlib

import numpy as np
import pytest
from commands import TROUPE, run, started


@pytest.fixture
def blobs(tmp_path):
    """A folder of NPY files: three classes of 40 pixels that a network can tell apart."""
    folder = tmp_path / "blobs"
    folder.mkdir()
    random = np.random.default_rng(0)
    centres = random.integers(40, 215, (3, 5, 8))
    for part, count in (("train", 301), ("test", 77)):
        labels = np.arange(count) % 3
        pixels = centres[labels] + random.integers(-40, 40, (count, 5, 8))
        np.save(folder / f"{part}_x.npy", pixels.astype(np.uint8))
        np.save(folder / f"{part}_y.npy", labels)
    return folder


@pytest.fixture(autouse=True)
def config(tmp_path_factory, monkeypatch):
    """The config folder. No test touches the user's own."""
    folder = tmp_path_factory.mktemp("config")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder))
    return folder


@pytest.fixture
def start():
    """Starts processes, which are killed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *words, **options: stack.enter_context(started(*words, **options))


@pytest.fixture
def certs(tmp_path):
    assert run(TROUPE, "certs", tmp_path / "certs").returncode == 0
    return tmp_path / "certs"
