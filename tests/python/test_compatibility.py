"""Python programs of release 0.1, and the checkpoints that it wrote for them."""

import json
import shutil
import sys

import numpy as np
import pytest
from commands import ROOT, TROUPE, run
from ranks import environment

STORED = ROOT / "tests/compatibility"


def printed(ranks, name, folder):
    """What the program prints now, and what it printed then."""
    done = run(
        TROUPE, "run", "-n", ranks, "--", sys.executable, STORED / f"{name}.py", folder, env=environment()
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.removeprefix("[0] ")), json.loads((STORED / f"{name}.json").read_text())


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_service_resumes_to_the_same_bits(tmp_path, ranks):
    now, then = printed(ranks, "service", shutil.copytree(STORED / "service_checkpoint", tmp_path / "saved"))
    assert now == {"origin": [3, "three"], "last": then["last"]}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_compiled_models_trainer_resumes_with_all_its_state(tmp_path, ranks):
    pytest.importorskip("torch")
    folder = shutil.copytree(STORED / "torch_checkpoint", tmp_path / "saved")
    now, then = printed(ranks, "torch_trainer", folder)
    assert (now["first step"], now["saved"]) == (4, then["saved"])
    for name, values in then["last"].items():  # PyTorch's bits depend on the processor.
        np.testing.assert_allclose(now["last"][name], values, atol=1e-5, err_msg=name)
