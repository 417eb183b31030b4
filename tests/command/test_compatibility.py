"""A program and a checkpoint of release 0.1."""

import shutil

import pytest
from commands import ROOT, TROUPE, program, run

TRAINED = [
    "weights 012345678 0x1.115e3p+1 0x1.735c0cp+1 0x1.aa4f8ep+1 0x1.02f226p+2 0x1.d0c956p+1 0x1.9bae6p+1",
    "rows 0x1.8a8b6ep-6 -0x1.952fe6p-6 0x1.c00afap-6 0x1.ee8c3ep-6 0x1.f4d052p-6 -0x1.7122cp-9"
    " -0x1.94886ep-5 0x1.f85cbap-6 0x1.347b86p-5",
]


def first_ranks_lines(ranks, *arguments):
    done = run(TROUPE, "run", "-n", ranks, "--", program("test_compatibility"), *arguments)
    assert done.returncode == 0, done.stderr
    return [line[4:] for line in done.stdout.splitlines() if line.startswith("[0] ")]


def test_the_program_prints_what_it_did(tmp_path):
    assert first_ranks_lines(2, tmp_path) == TRAINED
    assert first_ranks_lines(2) == ["pulled 0x1p-1 0x1p+0"]


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_checkpoint_resumes_to_the_same_bits(tmp_path, ranks):
    folder = shutil.copytree(ROOT / "tests/compatibility/checkpoint", tmp_path / "saved")
    assert first_ranks_lines(ranks, folder) == ["resumed after 0123", *TRAINED]
