import numpy as np
import pytest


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
