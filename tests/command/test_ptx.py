"""What nvcc has made of the kernels. This is as near as a machine without a GPU gets to their arithmetic."""

import os
import re
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def kernels():
    if not os.environ.get("TEST_TROUPE_PTX"):
        pytest.skip("this build has no CUDA")
    text = Path(os.environ["TEST_TROUPE_PTX"]).read_text()
    return dict(re.findall(r"\.entry (\w+)(.*?)\n}\n", text, re.S))


def those(kernels, pattern):
    found = {name: code for name, code in kernels.items() if re.search(pattern, name)}
    assert found
    return found.items()


def test_every_optimizer_is_compiled_for_both_widths(kernels):
    assert len(those(kernels, "update_body")) == 8 * 2


def test_exact_kernels_neither_fuse_nor_approximate_nor_flush(kernels):
    for name, code in those(kernels, "^(?!.*layer_)"):
        assert not re.findall(r"\bfma\.|\bmad\S*\.f\d|\.approx|\.full|\.ftz", code), name
        # Without a rounding mode, the assembler would be free to fuse these.
        assert not re.findall(r"\b(?:add|sub|mul)\.f(?:32|64)", code), name


def test_kernels_that_sweep_memory_move_16_bytes_at_once(kernels):
    wide = r"\.global\S*\.(v4\.[bufs]32|v2\.[bufs]64)"
    for name, code in those(kernels, r"\d(update|reduce|cast|scale|square_lanes)_body"):
        assert re.search("ld" + wide, code) and re.search("st" + wide, code), name


def test_no_kernel_calls_or_traps(kernels):
    for name, code in those(kernels, "body"):
        assert not re.findall(r"\b(call|trap)\b", code), name
